"""Fingerprints of tensors that do not depend on the order of their elements.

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
from hptio.checkpoint.blocks import Group, by_group
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.tensor import DType
from hptio.tensor.dtype import Array
from hptio.tensor.strided import boxes

MODULUS = 1 << 64
#: A profile takes 8 bytes for each index, so a longer axis has none.
LONGEST_AXIS = 1 << 20
# Short enough for the hashes to stay in the cache.
_BLOCK = 1 << 16


def _mixed(words: Array) -> Array:
    """SplitMix64's finaliser, of each word. Zero does not give zero, so padding counts."""
    mixed: Array = np.add(words, np.uint64(0x9E3779B97F4A7C15), dtype=np.uint64)
    for factor, shift in (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31):
        mixed *= np.uint64(factor)
        mixed ^= mixed >> np.uint64(shift)
    return mixed


@cache
def _table() -> Array:
    return _mixed(np.arange(1 << 16, dtype=np.uint64))


def _hashes(data: memoryview, dtype: DType) -> Iterator[Array]:
    """The hash of each element, a block at a time."""
    width = dtype.storage.itemsize
    words = np.frombuffer(data, f"u{min(width, 8)}")
    if width > 8:
        words = _mixed(words[::2]) ^ words[1::2]
    for first in range(0, words.size, _BLOCK):
        block = words[first : first + _BLOCK]
        yield _table().take(block, mode="wrap") if width <= 2 else _mixed(block)


def fingerprints(tensors: Collection[StoredTensor], workers: Workers) -> dict[StoredTensor, int]:
    """The fingerprint of each tensor."""

    def measure(group: Group, data: list[memoryview]) -> int:
        return sum(int(block.sum()) for block in _hashes(data[0], group[0].dtype))

    found = dict.fromkeys(tensors, 0)
    for (tensor,), sums in by_group(measure, [(tensor,) for tensor in found], workers):
        found[tensor] = sum(sums) % MODULUS
    return found


def if_constant(tensor: StoredTensor) -> int:
    """The fingerprint that a tensor would have if all its elements equalled the first."""
    width = tensor.dtype.storage.itemsize
    (first,) = _hashes(tensor.view(0, width, Scratch()), tensor.dtype)
    return int(first[0]) * (tensor.nbytes // width) % MODULUS


def profile(tensor: StoredTensor, workers: Workers) -> dict[int, Array]:
    """By axis, the fingerprint of the slice at each index. A run of slices has their sum."""
    shape = tensor.shape
    sums = {axis: np.zeros(n, np.uint64) for axis, n in enumerate(shape) if 1 < n <= LONGEST_AXIS}

    def measure(group: Group, data: list[memoryview]) -> memoryview:
        return data[0]

    def add(hashes: Array, box: tuple[slice, ...]) -> None:
        for axis in range(len(shape)):
            place = box[axis] if axis < len(box) else slice(0, shape[axis])
            rows = hashes.reshape(place.stop - place.start, -1)
            if axis in sums:
                sums[axis][place] += rows.sum(axis=1)
            hashes = rows.sum(axis=0)

    done = 0
    for _, stretches in by_group(measure, [(tensor,)] if sums else [], workers):
        for hashes in (block for data in stretches for block in _hashes(data, tensor.dtype)):
            for box in boxes(shape, done, done + hashes.size):
                size = math.prod([*(each.stop - each.start for each in box), *shape[len(box) :]])
                add(hashes[:size], box)
                hashes, done = hashes[size:], done + size
    return sums
