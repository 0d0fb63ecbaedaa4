"""What every writer uses: the content to write, checks of what a format holds, and streaming."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.in_memory import scalar_as_tensor
from hptio.checkpoint.ranges import MIB, batch_ranges, view_ranges
from hptio.checkpoint.tree import Node, Path, dotted, leaves, tensors_of
from hptio.compress.codecs import WINDOW_BITS, as_on_unix
from hptio.compress.settings import InheritedSettings, Settings
from hptio.errors import Allow, FormatError, format_list, refuse_unless
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.storage.publish.sinks import Sink
from hptio.tensor import DType

if TYPE_CHECKING:
    from hptio.relatives.counterparts import Placement


@dataclass
class Content:
    """The tree, metadata and settings that a format's `write` is given."""

    root: Node
    metadata: dict[str, str] = field(default_factory=dict)
    #: The compression of the tensors that are not in `settings`.
    default: Settings = field(default_factory=lambda: InheritedSettings().settings)
    settings: Mapping[StoredTensor, Settings] = field(default_factory=dict)
    #: The header of the safetensors file that this came from.
    safetensors_header: bytes | None = None
    #: The order of data in that header. Given only if the header was made for these tensors.
    names_by_offset: list[str] | None = None
    #: An open base, to store differences from.
    base: BaseLink | None = None
    #: Where tensors lie within larger ones, which the base may hold whole.
    placements: Mapping[StoredTensor, Placement] = field(default_factory=dict)
    allow: Allow = ()
    #: Whether its records need their class names to load as they were saved.
    needs_classes: bool = False
    #: For a folder: the number of each name's shard, in place of a limit on their size.
    shards: Mapping[str, int] | None = None


def validate_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    """Copy metadata to a dict of plain strings, or raise `TypeError`."""
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata maps strings to strings, not {key!r} to {value!r}")
    return {str.__str__(key): str.__str__(value) for key, value in (metadata or {}).items()}


#: The key of the metadata that holds the outline of a tree.
OUTLINE_KEY = "hptio.tree"
# These describe only the safetensors file that has them.
_FRAMEWORK_MARKS = {("format", name) for name in ("pt", "np", "tf", "flax", "mlx")}


def flatten(root: Node, format: str, allow: Allow | None = "drop") -> dict[str, StoredTensor]:
    """Give a tree's tensors by dotted name, and drop or refuse its other values, as `allow` says.

    The default suits a view of a file, which still holds those values. With `allow=None` the caller
    keeps them elsewhere. A value of None is always left out.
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


def refuse_metadata(content: Content, format: str) -> None:
    """Drop or refuse the metadata, in a format that has no place for it."""
    if lost := [repr(item[0]) for item in content.metadata.items() if item not in _FRAMEWORK_MARKS]:
        problem = f"{format} holds no metadata, and has no place for {', '.join(lost)}"
        refuse_unless("drop", content.allow, problem, "Write .hpt or safetensors", FormatError)


def check_dtypes(root: Node, supported: Container[DType], format: str) -> None:
    """Refuse a tree that has tensors of other dtypes than the `supported` ones."""
    if all(tensor.dtype in supported for tensor in tensors_of(root)):
        return
    refused = [
        f"{dotted(path)!r}, which is {leaf.dtype}"
        for path, leaf in leaves(root)
        if isinstance(leaf, StoredTensor) and leaf.dtype not in supported
    ]
    raise FormatError(format_list(f"{format} cannot hold these tensors (.hpt can)", refused))


def write_tensors(tensors: Collection[StoredTensor], sink: Sink, workers: Workers) -> None:
    """Write the bytes of tensors end to end."""
    nbytes, copies = sum(tensor.nbytes for tensor in tensors), 2 + sink.copies
    workers.expect(nbytes)
    size = workers.batch_bytes(nbytes, MIB, copies)

    def count(parts: list[memoryview]) -> list[memoryview]:
        workers.advance(sum(map(len, parts)))
        return parts

    sink.write_batches(
        batch_ranges(tensors, MIB, gathered=size), view_ranges, count, workers, copies * size
    )


def _read_ahead(tensors: Collection[StoredTensor], workers: Workers) -> Iterator[list[memoryview]]:
    """Yield the bytes of tensors in batches, read on all threads. Each is valid until the next."""
    nbytes = sum(tensor.nbytes for tensor in tensors)
    workers.expect(nbytes)
    size = workers.batch_bytes(nbytes, MIB, copies=2)
    return workers.stream(view_ranges, batch_ranges(tensors, MIB, gathered=size), 2 * size)


class TensorStream:
    """The bytes of tensors, end to end, for a writer that puts its own bytes between them."""

    def __init__(self, tensors: Collection[StoredTensor], workers: Workers) -> None:
        self._workers = workers
        self._parts = (part for parts in _read_ahead(tensors, workers) for part in parts)
        self._rest = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        """Yield the next `size` bytes in parts. Each is valid until the next is asked for."""
        while size:
            rest = self._rest or next(self._parts)
            part, self._rest = rest[:size], rest[size:]
            size -= len(part)
            self._workers.advance(len(part))
            yield part


def compress_stream(
    parts: Iterable[bytes | memoryview], algo: str, level: int
) -> Iterator[bytes | memoryview]:
    """Compress parts into one gzip, deflate or zlib stream. With `none`, pass them on."""
    if algo == "none":
        yield from parts
    else:
        compressor = zlib.compressobj(level, wbits=WINDOW_BITS[algo])
        yield as_on_unix(compressor.compress(b""), algo)  # The header.
        yield from map(compressor.compress, parts)
        yield compressor.flush()
