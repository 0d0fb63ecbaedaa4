"""Trees in formats that have only names."""

from collections.abc import Container, Mapping

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import scalar_as_tensor
from hptio.checkpoint.tree import Node, Path, dotted, leaves, tensors_of
from hptio.errors import FormatError, listing, warn
from hptio.runtime import limits
from hptio.tensor import DType


def flatten(root: Node, format: str) -> dict[str, StoredTensor]:
    """Tensors by dotted name. Other values are reported and left out; None is only an absence."""
    paths: dict[str, Path] = {}
    tensors, left_out = {}, []
    for path, leaf in leaves(root):
        name = dotted(path)
        leaf = scalar_as_tensor(leaf)
        if isinstance(leaf, StoredTensor):
            if name in paths:
                raise FormatError(
                    f"{format} cannot tell {paths[name]!r} from {path!r}: both would be named "
                    f"{name!r}. Rename one, or save as .hpt"
                )
            paths[name], tensors[name] = path, leaf
        elif leaf is not None:
            left_out.append(repr(name))
    limits.TENSORS.check(len(tensors), "the checkpoint, with its NumPy scalars")
    if left_out:
        names = ", ".join(left_out)
        warn(f"{format} holds only tensors (one .hpt file holds everything); left out: {names}")
    return tensors


def report_metadata(metadata: Mapping[str, str], format: str) -> None:
    """For formats that have no place for it. `format=pt` describes only a safetensors file."""
    if lost := [repr(key) for key, value in metadata.items() if (key, value) != ("format", "pt")]:
        warn(f"{format} holds no metadata (.hpt and safetensors do); left out: {', '.join(lost)}")


def check_dtypes(root: Node, held: Container[DType], format: str) -> None:
    if all(tensor.dtype in held for tensor in tensors_of(root)):
        return
    refused = [
        f"{dotted(path)!r}, which is {leaf.dtype}"
        for path, leaf in leaves(root)
        if isinstance(leaf, StoredTensor) and leaf.dtype not in held
    ]
    raise FormatError(listing(f"{format} cannot hold these tensors (.hpt can)", refused))
