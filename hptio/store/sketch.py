"""A small summary of a file's values, to find its relatives by and to estimate what they save."""

import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import combinations

import numpy as np

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import paths_by_tensor
from hptio.errors import HptioError
from hptio.relatives.samples import first_sample
from hptio.tensor.dtype import Array

_MAX_TENSORS, _KEPT_VALUES = 256, 64
# A peak is one of the largest magnitudes in a sample. The first three make a search key, and a
# relative has them among its own first five.
_KEY_PEAKS, _PROBED_PEAKS = 3, 5
# The fewest values that share a scale in a quantised block.
_SCALE_GROUP = 16
# What the sign and the magnitude of an error cost, beyond its digits.
_ERROR_BITS = 3

# What is kept of one tensor.
_ROW = np.dtype(
    [
        ("values", "<f4", _KEPT_VALUES),
        # The indices of the peaks, counted from 1, and negative where the value is.
        ("peaks", "<i2", _PROBED_PEAKS),
        ("size", "<f8"),
        ("is_quantised", "?"),
    ]
)


def _rows(checkpoint: Checkpoint) -> Iterator[tuple[Array, Array, int, bool]]:
    tensors = sorted(paths_by_tensor(checkpoint.root), key=lambda each: -math.prod(each.shape))
    for tensor in tensors[:_MAX_TENSORS]:
        # Such as a tensor whose data lies in another file, or an unknown kind of block.
        with suppress(HptioError, ImportError):
            values = first_sample(tensor)
            if values is not None and values.min() < values.max():
                indices = np.argsort(-np.abs(values), kind="stable")[:_PROBED_PEAKS]
                peaks = np.where(values[indices] < 0, -1 - indices, 1 + indices)
                is_quantised = tensor.blocks is not None
                yield values[:_KEPT_VALUES], peaks, math.prod(tensor.shape), is_quantised


class Sketch:
    """The first values of a file's largest tensors, whatever their names, dtypes and format."""

    def __init__(self, rows: Array | None = None, is_export: bool = False) -> None:
        self._rows = rows = np.empty(0, _ROW) if rows is None else rows
        #: Whether its format is one that weights are converted to, and seldom from.
        self.is_export = is_export
        self._values = rows["values"].astype(np.float64)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Sketch":
        rows = np.array(list(_rows(checkpoint)), _ROW)
        return cls(rows, checkpoint.format in ("gguf", "onnx"))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Sketch":
        data = zlib.decompress(data)
        return cls(np.frombuffer(data, _ROW, offset=1), bool(data[0]))

    def to_bytes(self) -> bytes:
        return zlib.compress(bytes([self.is_export]) + self._rows.tobytes(), 1)

    def search_keys(self, is_query: bool = False) -> set[int]:
        """The keys to index this file under, or with `is_query` all that a relative may be under.

        Peaks survive casts, quantising and fine-tuning. The first values, rounded to bfloat16, tell
        the copies of one fine-tune from the others.
        """
        keys = set()
        for peaks in self._rows["peaks"][:, : _PROBED_PEAKS if is_query else _KEY_PEAKS].tolist():
            for some in combinations(sorted(peaks), _KEY_PEAKS):
                keys.add(sum(peak << 10 * number for number, peak in enumerate(some)))
        bits = self._rows["values"][:, :_SCALE_GROUP].view("<u4")
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return keys | {1 << 32 | zlib.crc32(row.tobytes()) for row in rounded}

    def sort_key(self, nbytes: int) -> tuple[int, ...]:
        """A key that sorts this file, of `nbytes`, before the copies that were made from it."""
        # Bits for each value: about 10 for bfloat16, 13 for float16 and 26 for float32.
        bits = 8 * float(self.sizes_alone.sum()) / max(1.0, float(self._rows["size"].sum()))
        return (1, -nbytes) if self.is_export else (0, -int(bits / 4), nbytes)

    @cached_property
    def sizes_alone(self) -> Array:
        """The estimated bytes of each tensor, with no base."""
        return self._estimate_sizes(self._values)

    def sizes_over(self, base: "Sketch") -> Array:
        """The estimated bytes of each tensor, as a delta over the nearest one of `base`."""
        ours, theirs, alone = self._values, base._values, self.sizes_alone
        if not (len(ours) and len(theirs)):
            return alone
        nearest = (np.square(theirs).sum(axis=1) - 2 * ours @ theirs.T).argmin(axis=1)
        errors = ours - theirs[nearest]
        is_near = 2 * np.square(errors).sum(axis=1) < np.square(ours).sum(axis=1)
        # Quantised blocks predict nothing but themselves.
        is_near &= ~(base._rows["is_quantised"][nearest] & errors.any(axis=1))
        return np.where(is_near, np.minimum(self._estimate_sizes(errors), alone), alone)

    def _estimate_sizes(self, errors: Array) -> Array:
        """The bytes that each tensor takes, if its prediction has errors like these."""
        ulps = np.rint(np.abs(errors) / self._ulp)
        bits = np.log2(1 + ulps) + _ERROR_BITS * np.minimum(ulps, 1)
        sizes: Array = bits.mean(axis=1) * self._rows["size"] / 8
        return sizes

    @cached_property
    def _ulp(self) -> Array:
        """For each value, the distance to the next one that its tensor could hold."""
        # By the bits that are in use, so that a float32 copy of bfloat16 counts as bfloat16.
        used = np.bitwise_or.reduce(self._rows["values"].view("<u4"), axis=1) | 1 << 23
        lowest_bit = (used & -used)[:, None].astype(np.float64)
        exponents = np.frexp(np.maximum(np.abs(self._values), 2.0**-126))[1]
        ulp: Array = np.ldexp(lowest_bit, exponents - 24)
        # In a quantised block, it is the smallest gap between two of the values.
        gaps = np.diff(np.sort(self._values.reshape(-1, _SCALE_GROUP)))
        smallest = np.where(gaps > 0, gaps, np.inf).min(axis=1).repeat(_SCALE_GROUP)
        is_quantised = self._rows["is_quantised"]
        ulp[is_quantised] = smallest.reshape(ulp.shape)[is_quantised]
        return ulp
