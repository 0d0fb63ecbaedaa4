"""torch's storages, which hold a file's bytes, and the tensors that are views of them."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import check_shape
from hptio.errors import FormatError
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.reading import check_size, read_exactly
from hptio.formats.common.sources import Span
from hptio.formats.common.strided import TransposeCache, is_contiguous, is_dense, span, view_of
from hptio.formats.pickle.unpickle import Call, Global, Opcodes, unpickle
from hptio.runtime import limits
from hptio.runtime.memory import Scratch
from hptio.storage.source import Source
from hptio.tensor import DType

#: torch's storage class for each dtype. Newer dtypes have none, and use `UntypedStorage`.
STORAGE_CLASSES = {
    DType.bool: "BoolStorage",
    DType.int8: "CharStorage",
    DType.int16: "ShortStorage",
    DType.int32: "IntStorage",
    DType.int64: "LongStorage",
    DType.uint8: "ByteStorage",
    DType.float16: "HalfStorage",
    DType.bfloat16: "BFloat16Storage",
    DType.float32: "FloatStorage",
    DType.float64: "DoubleStorage",
    DType.complex64: "ComplexFloatStorage",
    DType.complex128: "ComplexDoubleStorage",
}
DTYPES = {
    f"torch.{dtype}": dtype
    for dtype in DType
    if dtype.kind != "packed" or dtype is DType.float4_e2m1fn_x2
}

_DTYPE_OF_CLASS = {name: dtype for dtype, name in STORAGE_CLASSES.items()} | {
    "UntypedStorage": DType.uint8,
    "QInt32Storage": DType.int32,
    "QInt8Storage": DType.int8,
    **dict.fromkeys(("QUInt8Storage", "QUInt4x2Storage", "QUInt2x4Storage"), DType.uint8),
}
_PACKED_BITS = {"QUInt4x2Storage": 4, "QUInt2x4Storage": 2}
# Protocol 0 stores a persistent identifier as its repr.
_IDENTIFIER_REPR = re.compile(
    r"\('storage', <class '([\w.]+)'>, '(\w+)', '[\w:]+', (\d+)(, None)?\)"
)
# A pickle can repeat an identifier for two bytes, so the work on each must be bounded.
_LONGEST_TEXT = 1000


@dataclass(frozen=True, slots=True)
class Storage:
    """A storage as a pickle declares it: a flat array of one dtype, known by its key."""

    key: str
    dtype: DType
    #: In elements. Only the oldest files have storages that start inside another.
    start: int
    length: int
    #: The bits of each quantised integer, if a byte holds several.
    packed_bits: int = 0

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes((self.length,))


class StorageData(NamedTuple):
    """Where the bytes of a storage are, and how they are stored."""

    source: Source
    algo: str = "none"
    stored_bytes: int = 0
    big_endian: bool = False


class _Reinterpreted(StoredTensor):
    """A tensor with torch's lazy conjugation or negation applied, or seen as 4-bit floats."""

    __slots__ = ("_base", "_conjugated", "_negated", "inputs")

    def __init__(self, base: StoredTensor, dtype: DType, conjugated: bool, negated: bool) -> None:
        self._base, self._conjugated, self._negated = base, conjugated, negated
        self.inputs = (base,)
        self.dtype, self.shape, self.nbytes = dtype, base.shape, base.nbytes
        if dtype.kind == "packed":
            self.shape = (*base.shape[:-1], 2 * math.prod(base.shape[-1:]))
        if negated and dtype.kind in ("bool", "packed"):
            raise ValueError(f"{dtype} cannot be negated")

    @property
    def granule(self) -> int:
        return self._base.granule

    @property
    def meta(self) -> TensorMeta:
        return replace(self._base.meta, dtype=self.dtype, shape=self.shape)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self._base.read_into(start, out, scratch)
        words = np.frombuffer(out, f"u{self.dtype.word}")
        sign = words.dtype.type(1 << 8 * self.dtype.word - 1)
        if self._negated and self.dtype.kind in ("int", "uint"):
            np.negative(words, out=words)
        elif self._negated:
            words ^= sign
        if self._conjugated and self.dtype.kind == "complex":
            words[1::2] ^= sign


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError("expected an integer from 0 to 2**63 for a length, a stride or an offset")
    return value


def check_pickled_shape(shape: Any, where: str) -> None:
    """Check a shape as `check_shape` does, but quote no item, which could be endless to print."""
    for length in shape:
        _count(length)
    check_shape(shape, where)


def part_of(storage: Storage, start: Any, length: Any) -> Storage:
    """Give the storage that is a range of another's elements."""
    if _count(start) + _count(length) > storage.length:
        raise ValueError("a view reaches beyond its storage")
    return replace(storage, start=storage.start + start, length=length)


class Storages:
    """The storages of a pickle. The reader supplies their data before any tensor is made."""

    def __init__(self, where: str) -> None:
        self.declared: dict[str, Storage] = {}
        self.data: dict[str, StorageData] = {}
        self.where = where
        self._tensors: dict[tuple[Any, ...], StoredTensor] = {}
        self._bands = TransposeCache()
        #: The tensors that hold all of a storage, and its key.
        self._covers: dict[StoredTensor, str] = {}
        #: The bytes of all views, less the allowance for the size of their storages.
        self._view_bytes = 0
        self._arrays: set[Source] = set()

    def supply(self, key: str, data: StorageData) -> None:
        if self.data.setdefault(key, data) is data:
            self._view_bytes -= limits.FREE_VIEWS * data.source.size

    def declare(self, identifier: Any, folder: str = "") -> Storage | Call:
        """Register the storage that a persistent identifier names, and return it.

        Old files also name the classes of modules so, and those are returned as they are.
        """
        if type(identifier) is str and (
            found := _IDENTIFIER_REPR.fullmatch(identifier[:_LONGEST_TEXT])
        ):
            identifier = "storage", Global(found[1]), found[2], "", int(found[3])
        if identifier[0] == "module":
            return identifier[1]  # type: ignore[no-any-return]
        kind, cls, key, _, length, *view = identifier[:6]
        if kind != "storage" or type(key) is not str or len(key) > _LONGEST_TEXT:
            raise ValueError("expected a storage in a persistent identifier")
        key, name = folder + key, cls.name.rpartition(".")[2]
        if name not in _DTYPE_OF_CLASS:
            raise FormatError(f"{self.where} has a storage of the class {name}, which hptio lacks")
        storage = Storage(key, _DTYPE_OF_CLASS[name], 0, _count(length), _PACKED_BITS.get(name, 0))
        # Only storages with no bytes may be seen as several types.
        if self.declared.setdefault(key, storage) != storage and length:
            raise ValueError(f"the storage {key!r:.40} is declared in two ways")
        if view and view[0] is not None:
            _, start, length = view[0]
            return part_of(storage, start, length)
        return storage

    def covered(self, tensors: Iterable[StoredTensor]) -> set[str | None]:
        """Give the keys of the storages that one of these tensors holds whole."""
        return {self._covers.get(tensor) for tensor in tensors}

    def covered_by(self, tensors: Iterable[StoredTensor]) -> bool:
        """Tell whether reading these tensors reads every byte of every storage."""
        covered = self.covered(tensors)
        return all(key in covered or not data.source.size for key, data in self.data.items())

    def tensor(
        self,
        storage: Storage,
        dtype: DType,
        layout: Selection,
        conjugated: bool = False,
        negated: bool = False,
    ) -> StoredTensor:
        """Make a torch tensor over a storage. Equal views give the same object, and so are tied."""
        check_pickled_shape(layout.shape, self.where)
        if len(layout.strides) != len(layout.shape):
            raise ValueError("a tensor's shape and strides differ in length")
        layout = Selection(_count(layout.offset), layout.shape, tuple(map(_count, layout.strides)))
        # The layout is text here, since numbers can be chosen to share a hash.
        identity = storage.key, repr((storage.start, *layout)), dtype, conjugated, negated
        if identity in self._tensors:
            return self._tensors[identity]
        stored_dtype = DType.uint8 if dtype.kind == "packed" else dtype
        tensor = self._view(self.data[storage.key], storage, stored_dtype, layout)
        if conjugated or negated or dtype.kind == "packed":
            tensor = _Reinterpreted(tensor, dtype, conjugated, negated)
        tensor.framework = "torch"
        if tensor.nbytes == self.data[storage.key].source.size and is_dense(layout):
            self._covers[tensor] = storage.key
        if tensor.nbytes:
            self._tensors[identity] = tensor
        return tensor

    def array(
        self, source: Source, dtype: DType, layout: Selection, big_endian: bool
    ) -> StoredTensor:
        """Make a NumPy array whose bytes are all of `source`."""
        if dtype.nbytes(layout.shape) != source.size:
            raise ValueError("an array's shape and bytes disagree")
        if source not in self._arrays:
            self._arrays.add(source)
            self._view_bytes -= limits.FREE_VIEWS * source.size
        storage = Storage("", dtype, 0, math.prod(layout.shape))
        tensor = self._view(StorageData(source, big_endian=big_endian), storage, dtype, layout)
        tensor.framework = "numpy"
        return tensor

    def _view(
        self, data: StorageData, storage: Storage, dtype: DType, layout: Selection
    ) -> StoredTensor:
        source, algo, stored_bytes, big_endian = data
        width, nbytes = dtype.storage.itemsize, dtype.nbytes(layout.shape)
        length = span(layout.shape, layout.strides) if nbytes else 0
        if nbytes and (layout.offset + length) * width > storage.nbytes:
            raise ValueError("a tensor reaches beyond its storage")
        self._view_bytes += nbytes
        limits.VIEW_BYTES.check(self._view_bytes, self.where)
        contiguous = is_contiguous(layout)
        dense = DenseTensor(
            source,
            storage.dtype.nbytes((storage.start,)) + layout.offset * width if nbytes else 0,
            dtype,
            layout.shape if contiguous else (length,),
            big_endian=big_endian,
            algo=algo,
            stored_bytes=stored_bytes * length * width // max(source.size, 1),
        )
        return dense if contiguous else view_of(dense, layout._replace(offset=0), self._bands)


_LEGACY_VERSION = 1001


class LegacyFile(NamedTuple):
    """What `read_legacy` found."""

    pickled: Any
    pickle_bytes: int
    #: Where the last storage ends.
    end: int


def read_legacy(source: Source, storages: Storages, opcodes: Opcodes) -> LegacyFile:
    """Read a torch file from before 1.6: five pickles, then each storage's length and data.

    A plain pickle of a tensor still holds its storage as such a file.
    """
    cursor = opcodes.cursor(source, "legacy torch")
    _magic, version, _system = (unpickle(cursor, opcodes) for _ in range(3))
    if version != _LEGACY_VERSION:
        raise ValueError(f"expected version {_LEGACY_VERSION} of torch's legacy format")
    pickled = unpickle(cursor, opcodes, storages.declare)
    keys = unpickle(cursor, opcodes)
    if {type(key) for key in keys} - {str} or sorted(keys) != sorted(storages.declared):
        raise ValueError("the storages that it lists are not those that it uses")
    sizes = [storages.declared[key].nbytes for key in keys]
    position = cursor.position
    check_size(source, position + 8 * len(keys) + sum(sizes))
    for key, size in zip(keys, sizes, strict=True):
        length = int.from_bytes(read_exactly(source, position, 8), "little")
        if length != storages.declared[key].length:
            raise ValueError(f"the storage {key!r:.40} does not have its declared length")
        storages.supply(key, StorageData(Span(source, position + 8, size, source.name)))
        position += 8 + size
    return LegacyFile(pickled, cursor.position, position)
