"""Trees in formats that have only names."""

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.tree import Node, Path, Tagged, dotted, leaves, plain
from hptio.errors import FormatError, warn


def flatten(root: Node, format: str) -> dict[str, StoredTensor]:
    """Tensors by dotted name. Other values are reported and left out; None is only an absence."""
    paths: dict[str, Path] = {}
    tensors, left_out = {}, []
    for path, leaf in leaves(root):
        name = dotted(path)
        if isinstance(leaf, Tagged) and leaf.kind == "scalar":
            leaf = MemoryTensor(plain(leaf), "numpy")
        if isinstance(leaf, StoredTensor):
            if name in paths:
                raise FormatError(
                    f"{format} cannot tell {paths[name]!r} from {path!r}: both would be named "
                    f"{name!r}. Rename one, or save as .hpt"
                )
            paths[name], tensors[name] = path, leaf
        elif leaf is not None:
            left_out.append(repr(name))
    if left_out:
        warn(
            f"{format} holds only tensors (.hpt holds everything); left out: {', '.join(left_out)}"
        )
    return tensors
