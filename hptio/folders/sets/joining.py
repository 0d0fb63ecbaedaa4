"""Builds one checkpoint from parts: files into a whole, values into a tree, boxes into a tensor."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import pairwise, product
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import SelectedTensor
from hptio.checkpoint.lineage import Lineage
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, is_flat
from hptio.errors import CorruptError
from hptio.folders.ranks.manifest import Grid
from hptio.folders.ranks.tensor import Band, JoinedTensor
from hptio.runtime import limits
from hptio.runtime.lazy import np
from hptio.tensor.dtype import Shape

#: A part of a tensor, after the offsets at which it starts.
Box = tuple[Shape, StoredTensor]
_KEPT_BANDS = 4


def whole_of(
    parts: Sequence[Checkpoint],
    root: Node,
    name: str,
    opened: ExitStack,
    without: Sequence[str] = (),
) -> Checkpoint:
    """The checkpoint that several files make, `without` these metadata keys. It takes `opened`."""
    metadata = {key: value for each in parts[::-1] for key, value in each.metadata.items()}
    return Checkpoint(
        root,
        format=parts[0].format,
        name=name,
        metadata={key: value for key, value in metadata.items() if key not in without},
        stored_bytes=sum(each.stored_bytes for each in parts),
        flat=is_flat(root),
        checksums=all(each.has_checksums for each in parts),
        lineage=Lineage(
            [file for each in parts for file in each.lineage.files],
            [link for each in parts for link in each.lineage.links],
            siblings=[link for each in parts for link in each.lineage.siblings],
            packed=[file for each in parts for file in each.lineage.packed],
        ),
        omitted={path: why for each in parts for path, why in each.omitted.items()},
        close=opened.pop_all().close,
    )


def place(root: Any, path: Path, value: Node) -> int:
    """Put a value into a tree, and count the places that its lists gain.

    A number in the path stands for a list, whose gaps are None.
    """
    node, gained = root, 0
    for key, following in zip(path, [*path[1:], None], strict=True):
        child = value if following is None else {} if type(following) is str else []
        if isinstance(node, list):
            gained += (more := max(0, key + 1 - len(node)))
            node += [None] * more
        if (node[key] if isinstance(node, list) else node.get(key)) is None:
            node[key] = child
        elif following is None:
            raise ValueError("two values have one place")
        node = node[key]
    return gained


class Joiner:
    """Joins the boxes that ranks saved of one checkpoint's tensors, and bounds their number."""

    def __init__(self, where: str, opened: ExitStack) -> None:
        self._where, self._places = where, 0
        band = lru_cache(_KEPT_BANDS)(Band)
        opened.callback(band.cache_clear)
        self._band: Callable[[JoinedTensor, int], Band] = band

    def count(self, places: int) -> None:
        self._places += places
        limits.TENSORS.check(self._places, f"{self._where}, with every chunk,")

    def joined(self, name: str, shape: Shape, chunks: Sequence[Box]) -> StoredTensor:
        """Chunks need not form a grid, so each is cut wherever any of them starts or ends."""
        edges = [{0, length} for length in shape]
        for offsets, tensor in chunks:
            for axis, start, length in zip(edges, offsets, tensor.shape, strict=True):
                axis |= {start, start + length}
        cuts = [sorted(axis) for axis in edges]
        if tuple(axis[-1] for axis in cuts) != shape:
            raise ValueError(f"a chunk reaches beyond {name!r:.200}")
        counts = [len(axis) - 1 for axis in cuts]
        self.count(max(0, math.prod(counts) - len(chunks)))
        cells: dict[Shape, StoredTensor] = {}
        for offsets, tensor in chunks:
            spans = [
                range(bisect_left(axis, start), bisect_left(axis, start + length))
                for axis, start, length in zip(cuts, offsets, tensor.shape, strict=True)
            ]
            for cell in product(*spans):
                if cell in cells:
                    raise ValueError(f"chunks of {name!r:.200} overlap")
                box = tuple(
                    slice(axis[at] - start, axis[at + 1] - start)
                    for axis, at, start in zip(cuts, cell, offsets, strict=True)
                )
                part = Selection.everything(tensor.shape).select(box)
                cells[cell] = tensor if part.shape == tensor.shape else SelectedTensor(tensor, part)
        if len(cells) < math.prod(counts):
            raise CorruptError(f"{self._where} lacks a part of {name!r:.200}: no rank saved it")
        first, *others = pieces = [cells[cell] for cell in sorted(cells)]
        if not others:
            return first
        if first.dtype.kind == "packed" or any(each.dtype != first.dtype for each in others):
            raise ValueError(f"the chunks of {name!r:.200} differ in dtype, or are packed")
        lengths = tuple(tuple(end - start for start, end in pairwise(axis)) for axis in cuts)
        grid = Grid(first.dtype, first.framework, lengths, np.arange(len(pieces)))
        return JoinedTensor(grid, pieces.__getitem__, self._band)
