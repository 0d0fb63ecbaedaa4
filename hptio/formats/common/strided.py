"""Tensors that a file holds in another order than C's: stepped, broadcast or transposed.

A transposed tensor is put in order one band at a time. A band is `BAND_BYTES` of the result.
"""

import math
import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor, TensorMeta
from hptio.checkpoint.ranges import MIB, TASK_BYTES
from hptio.checkpoint.selection import Selection
from hptio.formats.common.raw import DenseTensor
from hptio.runtime.memory import Scratch, allocate
from hptio.storage.prefetch import Extent
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import FileSource
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import boxes, bytes_of, copy_into

BAND_BYTES = 16 * MIB
_MOST_BANDS = 3
# Each band takes a pass over the source. After so many, a temporary file is used.
_MOST_PASSES = 2
# How many bytes may be read and dropped for each one needed, to save requests.
_MOST_WASTE = 64

# A block of a tensor, as a range on each axis.
_Box = tuple[range, ...]


def span(shape: Shape, strides: tuple[int, ...]) -> int:
    """Count the elements from the first to the last of a view that is not empty."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


def _long_axes(layout: Selection) -> list[tuple[int, int]]:
    """Give the stride and the length of each axis that is longer than 1."""
    return [axis for axis in zip(layout.strides, layout.shape, strict=True) if axis[1] > 1]


def _are_in_c_order(axes: list[tuple[int, int]]) -> bool:
    lengths = tuple(length for _, length in axes)
    return tuple(stride for stride, _ in axes) == Selection.everything(lengths).strides


def is_contiguous(layout: Selection) -> bool:
    """Tell whether a view's elements lie side by side, in C order."""
    return 0 in layout.shape or _are_in_c_order(_long_axes(layout))


def is_dense(layout: Selection) -> bool:
    """Tell whether a view holds each element of its span once, in any order of axes."""
    return 0 in layout.shape or _are_in_c_order(sorted(_long_axes(layout), reverse=True))


def _boxes(shape: Shape, start: int, stop: int) -> Iterator[_Box]:
    """Yield the boxes that make up the elements from `start` to `stop`, in C order."""
    for box in boxes(shape, start, stop):
        padded = box + (slice(None),) * (len(shape) - len(box))
        yield tuple(range(length)[part] for length, part in zip(shape, padded, strict=True))


def _gather(
    base: StoredTensor, offset: int, strides: tuple[int, ...], out: Array, scratch: Scratch
) -> None:
    """Fill `out` with a view of `base`, halving it until each part is one short range."""
    size = span(out.shape, strides) * out.itemsize
    if size <= min(TASK_BYTES, base.granule + _MOST_WASTE * out.nbytes):
        with scratch.borrowed():
            covered = base.view(offset * out.itemsize, size, scratch)
            steps = [stride * out.itemsize for stride in strides]
            copy_into(out, np.ndarray(out.shape, out.dtype, covered, strides=steps))
        return
    axis = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
    half = out.shape[axis] // 2
    first, second = np.split(out, [half], axis)
    _gather(base, offset, strides, first, scratch)
    _gather(base, offset + half * strides[axis], strides, second, scratch)


class _Slab(NamedTuple):
    """A box of a tensor, and where its elements lie in `base`."""

    box: _Box
    base: StoredTensor
    offset: int
    strides: tuple[int, ...]

    def copy_overlap(self, box: _Box, out: Array, scratch: Scratch) -> None:
        """Copy what this slab holds of `box` into `out`, which is the array for that box."""
        offset = self.offset
        inside: list[Any] = []
        for held, wanted, stride in zip(self.box, box, self.strides, strict=True):
            start, stop = max(held.start, wanted.start), min(held.stop, wanted.stop)
            if start >= stop:
                return
            offset += (start - held.start) * stride
            inside.append(slice(start - wanted.start, stop - wanted.start))
        _gather(self.base, offset, self.strides, out[(*inside, ...)], scratch)


class StridedTensor(StoredTensor):
    """A view, with strides that are not negative, of the elements of `base`."""

    __slots__ = ("_slabs", "_whole")

    def __init__(self, base: StoredTensor, layout: Selection) -> None:
        self.dtype, self.shape, self.framework = base.dtype, layout.shape, base.framework
        self.nbytes = self.dtype.nbytes(self.shape)
        strides = tuple(
            stride if length > 1 else 0
            for length, stride in zip(layout.shape, layout.strides, strict=True)
        )
        self._whole = _Slab(tuple(map(range, self.shape)), base, layout.offset, strides)
        self._slabs = [self._whole]

    @property
    def meta(self) -> TensorMeta:
        meta = replace(self._whole.base.meta, shape=self.shape, nbytes=self.nbytes)
        return replace(meta, stored_bytes=min(meta.stored_bytes, self.nbytes))

    def extents(self, start: int, size: int) -> Iterable[Extent]:
        # Only the whole of a dense view is sure to read all that it spans.
        base = self._whole.base
        return base.extents(0, size) if size == self.nbytes == base.nbytes else ()

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self._assemble(self._slabs, start, out, scratch)

    def _assemble(self, slabs: list[_Slab], start: int, out: memoryview, scratch: Scratch) -> None:
        rest = np.frombuffer(out, self.dtype.storage)
        first = start // rest.itemsize
        for box in _boxes(self.shape, first, first + rest.size):
            shape = tuple(map(len, box))
            part, rest = np.split(rest, [math.prod(shape)])
            for slab in slabs:
                slab.copy_overlap(box, part.reshape(shape), scratch)

    @property
    def underlying(self) -> StoredTensor:
        return self._whole.base


class TransposeCache:
    """A cache of the few bands that the transposed tensors of one file keep in memory."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # A band may be made of others.
        #: By tensor and band number: the bytes, and how many of them have not been read yet.
        self.held: dict[tuple[object, int], tuple[memoryview, int]] = {}


class TransposedTensor(StridedTensor):
    """A view in which each range of bytes has elements from all over the base.

    Reads are served from bands. If many bands are needed, the base is read once from front to back,
    and each slab of it goes to a temporary file in C order. A band then takes one run from each
    slab.
    """

    __slots__ = (
        "__weakref__",
        "_bands",
        "_discard_spool",
        "_key",
        "_most_passes",
        "_passes",
        "_served",
    )

    def __init__(
        self,
        base: StoredTensor,
        layout: Selection,
        bands: TransposeCache,
        passes: int = _MOST_PASSES,
    ) -> None:
        super().__init__(base, layout)
        self._bands, self._key, self._most_passes = bands, object(), passes
        self._passes = self._served = 0
        self._discard_spool: weakref.finalize[[], TransposedTensor] | None = None

    @property
    def granule(self) -> int:
        return self.nbytes

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        if len(out) == self.nbytes:
            return self._assemble([self._whole], 0, out, scratch)
        held = self._bands.held
        with self._bands.lock:
            self._served += len(out)
            while out:
                number, inside = divmod(start, BAND_BYTES)
                key = self._key, number
                band, unread = held.pop(key) if key in held else self._band(number)
                size = min(len(out), len(band) - inside)
                out[:size] = band[inside : inside + size]
                if unread > size:
                    held[key] = band, unread - size
                start, out = start + size, out[size:]
            if self._served >= self.nbytes:
                self._slabs, self._passes, self._served = [self._whole], 0, 0
                if self._discard_spool:
                    self._discard_spool()

    def _band(self, number: int) -> tuple[memoryview, int]:
        """Make a band, and return it with the number of its unread bytes."""
        held = self._bands.held
        while len(held) >= _MOST_BANDS:
            del held[next(iter(held))]
        if self._passes == self._most_passes:
            self._slabs = self._spool(Scratch())
        self._passes += 1
        start = number * BAND_BYTES
        # Not from malloc, which would keep a freed band for each thread that ever made one.
        band = memoryview(
            mmap.mmap(-1, min(BAND_BYTES, self.nbytes - start), access=mmap.ACCESS_COPY)
        )
        # With the caller's scratch, that of every waiting job would grow to the size of a read.
        self._assemble(self._slabs, start, band, Scratch())
        return band, len(band)

    def _spool(self, scratch: Scratch) -> list[_Slab]:
        """Copy the base to a temporary file, as slabs that are each in C order."""
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._discard_spool = weakref.finalize(self, file.close)
        sink, storage = Sink(file), self.dtype.storage
        order = sorted(range(len(self.shape)), key=lambda axis: -self._whole.strides[axis])
        count, step = math.prod(self.shape), 2 * BAND_BYTES // storage.itemsize
        source = FileSource(file, "a temporary file")
        spooled = DenseTensor(source, 0, self.dtype, (count,))
        slabs, room = [], allocate([step * storage.itemsize])[0]
        for start in range(0, count, step):
            shape = tuple(self.shape[axis] for axis in order)
            for in_stored_order in _boxes(shape, start, min(start + step, count)):
                box = tuple(in_stored_order[order.index(axis)] for axis in range(len(order)))
                part = np.ndarray(tuple(map(len, box)), storage, room)
                self._whole.copy_overlap(box, part, scratch)
                strides = Selection.everything(part.shape).strides
                slabs.append(_Slab(box, spooled, sink.position // storage.itemsize, strides))
                sink.write(bytes_of(part))
        source.size = sink.position
        return slabs


def view_of(base: StoredTensor, layout: Selection, bands: TransposeCache) -> StoredTensor:
    """Make the tensor that `layout` selects from `base`, of the class that suits its strides."""
    steps = [stride for stride, _ in _long_axes(layout) if stride]
    if steps == sorted(steps, reverse=True):
        return StridedTensor(base, layout)
    return TransposedTensor(base, layout, bands)
