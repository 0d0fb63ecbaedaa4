"""Fingerprints of tensors and of their slices, which do not depend on the order of the elements.

A fingerprint is the sum, modulo 2**64, of a hash of each element's bits. So it is the same after
any transposition or reordering, and that of a fused tensor is the sum of its parts'. Equal
fingerprints only propose a counterpart: they are neither a proof nor a checksum.

Tensors are read a megabyte at a time, whatever their size.
"""

import math
from collections.abc import Collection, Iterator
from functools import cache

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.scan import TensorGroup, scan_groups
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Array
from hptio.tensor.strided import boxes

MODULUS = 1 << 64
# The slices of a longer axis get no fingerprints, since each takes 8 bytes.
_MAX_AXIS_LENGTH = 1 << 20
# Short enough for the hashes to stay in the cache.
_BLOCK = 1 << 16


def _mix(words: Array) -> Array:
    """Hash each word with SplitMix64's finaliser. Zero does not give zero, so padding counts."""
    mixed: Array = np.add(words, np.uint64(0x9E3779B97F4A7C15), dtype=np.uint64)
    for factor, shift in (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(shift)
    return mixed


@cache
def _table_for_16_bits() -> Array:
    return _mix(np.arange(1 << 16, dtype=np.uint64))


def _hashes(data: memoryview, dtype: DType) -> Iterator[Array]:
    """The hash of each element, a block at a time."""
    width = dtype.storage.itemsize
    words = np.frombuffer(data, f"u{min(width, 8)}")
    if width > 8:
        words = _mix(words[::2]) ^ words[1::2]
    for first in range(0, words.size, _BLOCK):
        block = words[first : first + _BLOCK]
        yield _table_for_16_bits().take(block, mode="wrap") if width <= 2 else _mix(block)


def fingerprints(tensors: Collection[StoredTensor], workers: Workers) -> dict[StoredTensor, int]:
    """The fingerprint of each tensor."""

    def measure(group: TensorGroup, data: list[memoryview]) -> int:
        return sum(int(block.sum()) for block in _hashes(data[0], group[0].dtype))

    found = dict.fromkeys(tensors, 0)
    for (tensor,), sums in scan_groups(measure, [(tensor,) for tensor in found], workers):
        found[tensor] = sum(sums) % MODULUS
    return found


def constant_fingerprint(tensor: StoredTensor) -> int:
    """The fingerprint that a tensor would have if all its elements equalled the first."""
    width = tensor.dtype.storage.itemsize
    (first,) = _hashes(tensor.view(0, width, Scratch()), tensor.dtype)
    return int(first[0]) * (tensor.nbytes // width) % MODULUS


def slice_fingerprints(tensor: StoredTensor, workers: Workers) -> dict[int, Array]:
    """By axis, the fingerprint of the slice at each index. A range of slices has their sum."""
    shape = tensor.shape
    axes = [axis for axis, length in enumerate(shape) if 1 < length <= _MAX_AXIS_LENGTH]
    sums = {axis: np.zeros(shape[axis], np.uint64) for axis in axes}

    def add(hashes: Array, box: tuple[slice, ...]) -> None:
        for axis in range(len(shape)):
            indices = box[axis] if axis < len(box) else slice(0, shape[axis])
            rows = hashes.reshape(indices.stop - indices.start, -1)
            if axis in sums:
                sums[axis][indices] += rows.sum(axis=1)
            hashes = rows.sum(axis=0)

    done = 0
    for _, pieces in scan_groups(lambda _, data: data[0], [(tensor,)] if sums else [], workers):
        for hashes in (block for data in pieces for block in _hashes(data, tensor.dtype)):
            for box in boxes(shape, done, done + hashes.size):
                size = math.prod([*(each.stop - each.start for each in box), *shape[len(box) :]])
                add(hashes[:size], box)
                hashes, done = hashes[size:], done + size
    return sums


def prefix_sums(slice_prints: Array, groups: int) -> Array:
    """At each index, the fingerprint of all slices before it, in each of `groups` equal parts."""
    sums = np.zeros(slice_prints.size // groups + 1, np.uint64)
    np.cumsum(slice_prints.reshape(groups, -1).sum(axis=0), out=sums[1:])
    return sums
