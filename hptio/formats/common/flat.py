"""Trees in formats that have only names."""

from collections.abc import Container

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import scalar_as_tensor
from hptio.checkpoint.tree import Node, Path, dotted, leaves, tensors_of
from hptio.errors import Allow, FormatError, listing, refuse_unless
from hptio.formats.common.content import Content
from hptio.runtime import limits
from hptio.tensor import DType

#: The key of the metadata that holds the outline of a tree.
OUTLINE_KEY = "hptio.tree"
# These describe only the safetensors file that has them.
_FRAMEWORK_MARKS = {("format", name) for name in ("pt", "np", "tf", "flax", "mlx")}


def flatten(root: Node, format: str, allow: Allow | None = "drop") -> dict[str, StoredTensor]:
    """Tensors by dotted name. Other values are dropped or refused; None is only an absence.

    The default is for a view of a file, which still holds them. With `allow=None` the caller keeps
    them elsewhere.
    """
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
    if left_out and allow is not None:
        problem = f"{format} holds only tensors, and has no place for {', '.join(left_out)}"
        remedy = "Write one .hpt file, which holds everything"
        refuse_unless("drop", allow, problem, remedy, FormatError)
    return tensors


def check_metadata(content: Content, format: str) -> None:
    """Drop or refuse the metadata, in a format that has no place for it."""
    if lost := [repr(item[0]) for item in content.metadata.items() if item not in _FRAMEWORK_MARKS]:
        problem = f"{format} holds no metadata, and has no place for {', '.join(lost)}"
        refuse_unless("drop", content.allow, problem, "Write .hpt or safetensors", FormatError)


def check_dtypes(root: Node, held: Container[DType], format: str) -> None:
    if all(tensor.dtype in held for tensor in tensors_of(root)):
        return
    refused = [
        f"{dotted(path)!r}, which is {leaf.dtype}"
        for path, leaf in leaves(root)
        if isinstance(leaf, StoredTensor) and leaf.dtype not in held
    ]
    raise FormatError(listing(f"{format} cannot hold these tensors (.hpt can)", refused))
