"""A rank's box of a stored tensor, as a tensor of its own."""

import math
from collections.abc import Iterator

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import untouched
from hptio.checkpoint.selection import Selection
from hptio.folders.ranks.tensor import Read, reads
from hptio.formats.common.arranged import Arranged
from hptio.runtime.scratch import Scratch
from hptio.tensor.dtype import Array
from hptio.tensor.interop.torch_shards import Box, shape_of, slices
from hptio.tensor.strided import boxes


def box_reads(tensor: StoredTensor, box: Box, out: Array) -> Iterator[Read]:
    """What fills a contiguous array with a box, and reads nothing else."""
    if isinstance(tensor, Arranged):
        selection = Selection.everything(tensor.shape).select(slices(box))
        return (Read(*each) for each in tensor.reads(selection, out))
    return reads(tensor, slices(box), out)


class Cut(StoredTensor):
    """Touches no saved piece that lies outside its box."""

    __slots__ = ("_box", "_whole")

    def __init__(self, whole: StoredTensor, box: Box) -> None:
        self._whole, self._box = whole, box
        self.dtype, self.shape, self.framework = whole.dtype, shape_of(box), whole.framework
        self.nbytes = self.dtype.nbytes(self.shape)

    @property
    def granule(self) -> int:
        # Each range of a transposed tensor costs a pass over all of it.
        return min(self._whole.granule, max(1, self.nbytes))

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        target = np.frombuffer(out, self.dtype.storage)
        first = start // target.itemsize
        for inside in boxes(self.shape, first, first + target.size):
            axes = [range(*ends) for ends in self._box]
            axes[: len(inside)] = [axis[cut] for axis, cut in zip(axes, inside, strict=False)]
            box = tuple((axis.start, axis.stop) for axis in axes)
            size = math.prod(shape_of(box))
            for piece, window in box_reads(self._whole, box, target[:size].reshape(shape_of(box))):
                window.read(piece, scratch)
            target = target[size:]


def part_of(tensor: StoredTensor, box: Box) -> StoredTensor:
    """Where the box was saved as one piece, that piece, which the core can upload by itself."""
    part = Cut(tensor, box)
    if isinstance(tensor, Arranged):  # What it reads from is in another order.
        return tensor if part.shape == tensor.shape else part
    room = np.ndarray(part.shape, part.dtype.storage, untouched(part.nbytes))
    pieces = {read.tensor for read in reads(tensor, slices(box), room)}
    return piece if len(pieces) == 1 and (piece := pieces.pop()).shape == part.shape else part
