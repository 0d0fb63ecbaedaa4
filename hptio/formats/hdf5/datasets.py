"""Datasets as tensors. Those in one piece are read from the file directly, and others by h5py."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import check_shape
from hptio.errors import CorruptError
from hptio.formats.common.damage import check_size, damaged, parsing
from hptio.formats.common.dtypes import BY_NAME, dtype_of
from hptio.formats.common.raw import DenseTensor
from hptio.runtime import limits
from hptio.runtime.extras import require
from hptio.runtime.scratch import Scratch
from hptio.runtime.text import printable
from hptio.storage.source import Source
from hptio.tensor import DType
from hptio.tensor.strided import boxes

# For any other filter, the library would look for a plug-in and load it.
_FILTERS = {1: "deflate", 2: "", 3: "", 4: "szip", 5: "nbit", 6: "scaleoffset", 32000: "lzf"}


class UnreadableError(Exception):
    """Why a dataset is left out."""


def library() -> Any:
    return require("h5py", "hdf5")


@contextmanager
def calling(where: str) -> Iterator[None]:
    """The library reports damage as `OSError` and `RuntimeError`, but with no `errno`."""
    try:
        with parsing(where, "its HDF5 structure"):
            yield
    except (OSError, RuntimeError) as error:
        if getattr(error, "errno", None) is not None:
            raise
        if "truncated file" in str(error):
            raise CorruptError(
                f"{where} is cut short ({error}). Download or copy it again"
            ) from error
        raise damaged(where, printable(str(error)[:300])) from error


class _Dataset(StoredTensor):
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
            with calling(self._where):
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


def tensor_of(dataset: Any, source: Source) -> StoredTensor:
    h5py, layout = library(), dataset.id.get_create_plist()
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
