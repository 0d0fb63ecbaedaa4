"""Reads HDF5, in which Keras saves weights, through h5py.

Groups become dicts, datasets become tensors, and the root's attributes become metadata. A
contiguous dataset is read straight from the file, and any other by h5py.
"""

import json
import math
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor, TensorMeta
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, tensors_of
from hptio.errors import CorruptError
from hptio.formats.common.numpy_dtypes import BY_NAME, dtype_of
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.reading import (
    Omissions,
    ReadOptions,
    UnreadableError,
    check_size,
    damage_error,
    errors_as_damage,
    file_checkpoint,
)
from hptio.formats.common.sources import SourceFile
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.registry import KERAS_SHARD
from hptio.runtime import limits
from hptio.runtime.lazy import require
from hptio.runtime.memory import Scratch
from hptio.runtime.terminal import printable
from hptio.storage.source import Source
from hptio.tensor import DType
from hptio.tensor.strided import boxes

# The built-in filters, by number. For any other, the library would find a plug-in and load it.
_FILTERS = {1: "deflate", 2: "", 3: "", 4: "szip", 5: "nbit", 6: "scaleoffset", 32000: "lzf"}


def _h5py() -> Any:
    return require("h5py", "hdf5")


@contextmanager
def _hdf5_errors(where: str) -> Iterator[None]:
    """Turn h5py's reports of damage, which have no `errno`, into `CorruptError`."""
    try:
        with errors_as_damage(where, "its HDF5 structure"):
            yield
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None) is not None:
            raise
        if "truncated file" in str(error):
            raise CorruptError(
                f"{where} is cut short ({error}). Download or copy it again"
            ) from error
        raise damage_error(where, printable(str(error)[:300])) from error


class _Dataset(StoredTensor):
    """A dataset that only h5py can read, such as a chunked or compressed one."""

    __slots__ = ("_algo", "_dataset", "_granule", "_stored_bytes", "_where")

    def __init__(self, dataset: Any, dtype: DType, algo: str, where: str) -> None:
        self._dataset, self._algo, self._where = dataset, algo, where
        self.dtype, self.shape, self.framework = dtype, dataset.shape, None
        self.nbytes, self._stored_bytes = dtype.nbytes(self.shape), dataset.id.get_storage_size()
        rows = dataset.chunks[0] if dataset.chunks else 1
        self._granule = max(MIB, dtype.nbytes((rows, *self.shape[1:])))

    @property
    def granule(self) -> int:
        return self._granule

    @property
    def meta(self) -> TensorMeta:
        return replace(super().meta, stored_bytes=self._stored_bytes, algo=self._algo)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        rest = np.frombuffer(out, self.dtype.storage)
        first = start // rest.itemsize
        for box in boxes(self.shape, first, first + rest.size):
            with _hdf5_errors(self._where):
                values = np.asarray(self._dataset[box]).reshape(-1)
            part, rest = np.split(rest, [values.size])
            # Only a change of byte order, which keeps the payload of a NaN.
            part[:] = (values if values.dtype.isnative else values.byteswap()).view(part.dtype)


def _dtype(dataset: Any) -> DType:
    stored = dataset.dtype
    if stored.kind == "V" and not stored.names:
        # Keras stores bfloat16 as opaque bytes, and names it.
        name = dataset.attrs.get("dtype")
        if type(name) is str and name in BY_NAME and BY_NAME[name].bits == 8 * stored.itemsize:
            return BY_NAME[name]
    if (dtype := dtype_of(stored.str)) is None:
        raise UnreadableError(f"a dataset of {stored!s:.80}")
    return dtype


def _tensor(dataset: Any, source: Source) -> StoredTensor:
    """Make the tensor for a dataset, or raise `UnreadableError`."""
    h5py, layout = _h5py(), dataset.id.get_create_plist()
    if layout.get_external_count() or layout.get_layout() == h5py.h5d.VIRTUAL:
        raise UnreadableError("a dataset whose values lie in other files")
    filters = [layout.get_filter(number)[0] for number in range(layout.get_nfilters())]
    if unknown := set(filters) - _FILTERS.keys():
        raise UnreadableError(f"a dataset that needs the HDF5 plug-in {min(unknown)}")
    check_shape(dataset.shape, source.name)
    dtype = _dtype(dataset)
    # An unwritten dataset has no offset, or in a file with a user block a false one.
    offset = dataset.id.get_offset() if dataset.id.get_storage_size() else None
    if offset is not None and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype):
        check_size(source, offset + dtype.nbytes(dataset.shape))
        big_endian = not dataset.dtype.isnative
        return DenseTensor(source, offset, dtype, dataset.shape, big_endian=big_endian)
    chunk_bytes = math.prod(dataset.chunks or ()) * dataset.dtype.itemsize
    free = limits.FREE_DECOMPRESSION * source.size
    limits.DECOMPRESSED_BYTES.check(chunk_bytes - free, source.name)
    algo = "".join(_FILTERS[number] for number in filters) or "none"
    return _Dataset(dataset, dtype, algo, source.name)


_MAGIC = b"\x89HDF\r\n\x1a\n"
# MATLAB puts a block of text before the magic.
_USER_BLOCK_BYTES = 512
#: The path under which a lone shard of a Keras model reports the others as missing.
OTHER_SHARDS = ("<other shards>",)


class _GroupReader:
    """Builds the tree from the groups, and follows no link to another file."""

    def __init__(self, source: Source) -> None:
        self._source, self.omissions = source, Omissions()
        self._tensors: dict[Any, StoredTensor] = {}
        self._groups: set[Any] = set()

    def group(self, group: Any, path: Path) -> dict[str, Node]:
        limits.NESTING.check(len(path), self._source.name)
        self._groups.add(group.id)
        members = {}
        for name in group:
            inner = (*path, name if type(name) is str else name.decode(errors="surrogateescape"))
            try:
                node = self._member(group, name, inner)
            except UnreadableError as why:
                self.omissions.add(inner, str(why), weights=True)
                continue
            if node is not None:
                members[inner[-1]] = node
        return members

    def _member(self, group: Any, name: Any, path: Path) -> Node:
        """Give the node for a member of a group, or None if it holds no data."""
        h5py = _h5py()
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.SoftLink):
            # Its target is in the tree, or else is another file, which must not be opened.
            target = posixpath.join(group.name, link.path)
            self.omissions.add(path, f"a link to {target!s:.200}", weights=False)
            return None
        if not isinstance(link, h5py.HardLink):
            raise UnreadableError("a link to another file")
        member = group[name]
        if isinstance(member, h5py.Group):
            if member.id in self._groups:
                self.omissions.add(path, "a second name of a group", weights=False)
                return None
            return self.group(member, path) or None
        if not isinstance(member, h5py.Dataset) or member.shape is None:
            return None
        if h5py.check_string_dtype(member.dtype):
            self.omissions.add(path, "text", weights=False, data=True)
            return None
        if member.id not in self._tensors:
            self._tensors[member.id] = _tensor(member, self._source)
            limits.TENSORS.check(len(self._tensors), self._source.name)
        return self._tensors[member.id]


def _text(value: Any) -> str:
    """Turn an attribute into a string: text as it is, and numbers as JSON."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | int | float):
        return json.dumps(value, default=_text)
    return str(value)


def _is_keras_shard(name: str, file: Any) -> bool:
    """Tell a shard from a whole model with its epoch in its name, which has a `vars` group."""
    shard = KERAS_SHARD.fullmatch(name)
    return bool(shard and not file.attrs and not (int(shard["number"]) and "vars" in list(file)))


def recognises(source: Source, head: bytes) -> bool:
    return head.startswith(_MAGIC) or source.read(_USER_BLOCK_BYTES, len(_MAGIC)) == _MAGIC


def read(source: Source, options: ReadOptions) -> Checkpoint:
    reader = _GroupReader(source)
    with ExitStack() as opened, _hdf5_errors(source.name):
        opened.callback(source.close)
        file = opened.enter_context(_h5py().File(SourceFile(source), "r", rdcc_nbytes=MIB))
        root = reader.group(file["/"], ())
        check_tree(root, source.name)
        nbytes = sum(tensor.nbytes for tensor in tensors_of(root))
        limits.DECOMPRESSED_BYTES.check(
            nbytes - limits.FREE_DECOMPRESSION * source.size, source.name
        )
        if _is_keras_shard(source.name, file):
            why = "this is one shard of Keras's; put it beside the others and their .weights.json"
            reader.omissions.weights[OTHER_SHARDS] = why
        metadata = {_text(key): _text(value) for key, value in file.attrs.items()}
        checkpoint = file_checkpoint(source, root, "hdf5", metadata=metadata)
        checkpoint.on_close = opened.pop_all().close
        return reader.omissions.attach_to(checkpoint)
