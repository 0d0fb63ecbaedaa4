"""The coordinator's work: one tree from those of all ranks, and a writer for every piece."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, Path, Tagged, dotted, like, plain_key
from hptio.distributed.holdings import SMALL_BYTES, Held, Part
from hptio.errors import Allow, SchemaError, listing, refuse_unless
from hptio.folders.ranks.manifest import Grid
from hptio.formats.common.bounds import check_writable
from hptio.formats.hpt import nodes
from hptio.runtime.collector import collector_paused
from hptio.schema.values import describe
from hptio.tensor.dtype import Shape
from hptio.tensor.interop.torch_shards import Box, shape_of


class Task(NamedTuple):
    """A piece for a rank to write: a box of one of its local tensors."""

    name: str
    number: int
    box: Box
    #: The shape of the whole tensor, and where the piece lies in it.
    shape: Shape
    place: Box


def _spelling(node: Node) -> Hashable:
    """Equal just for values that would be stored alike: 1 is not True, and NaN is NaN."""
    return node if type(node) is str else nodes.dumps(nodes.pack_tree(node, {}))


def _form(node: Node) -> Hashable:
    """What all ranks that have a node must agree on."""
    if isinstance(node, Held):
        return node.dtype, node.shape, node.framework
    if isinstance(node, Tagged) and node.has_children:
        return node.kind, node.tag
    if isinstance(node, list | tuple):
        return type(node), len(node)
    return dict if isinstance(node, dict) else _spelling(node)


class Joined:
    """Dicts are united key by key. Raises `SchemaError` where the ranks contradict each other."""

    def __init__(self, trees: list[Node], allow: Allow) -> None:
        self.grids: list[Grid] = []
        #: For each rank, in the order of the grids.
        self.tasks: list[list[Task]] = [[] for _ in trees]
        self._loads = [0] * len(trees)
        self._numbers: dict[StoredTensor, int] = {}
        self._tied: dict[Hashable, Held] = {}
        self._problems: list[str] = []
        self._unequal: list[str] = []
        with collector_paused():
            self.root = self._join(dict(enumerate(trees)), ())
        if self._problems:
            raise SchemaError(listing("the states of the ranks do not make one", self._problems))
        check_writable(self.root, keeps_ties=True)
        if self._unequal:
            problem = (
                "these tensors are not sharded, yet differ between ranks, and there is room only "
                f"for the lowest rank's: {', '.join(self._unequal)}"
            )
            refuse_unless("drop", allow, problem, "Put the rank in the key")
        self.packed_tree = nodes.pack_tree(self.root, self._numbers)

    def _join(self, by_rank: dict[int, Node], path: Path) -> Node:
        (lowest, first), *others = by_rank.items()
        form = _form(first)
        for rank, other in others:
            if _form(other) != form:
                self._problems.append(
                    f"{dotted(path)!r}: rank {lowest} has {describe(first)}, and rank {rank} has "
                    f"{describe(other)}; to keep both, put the rank in the key"
                )
                return None
        if isinstance(first, Held):
            return self._tensor(by_rank, path)
        if isinstance(first, Tagged) and first.has_children:
            return replace(first, value=self._join({r: n.value for r, n in by_rank.items()}, path))
        if isinstance(first, list | tuple):
            return type(first)(
                self._join({rank: node[index] for rank, node in by_rank.items()}, (*path, index))
                for index in range(len(first))
            )
        return self._dict(by_rank, first, path) if isinstance(first, dict) else first

    def _dict(self, by_rank: dict[int, Node], first: dict[Any, Any], path: Path) -> Node:
        entries: dict[Hashable, tuple[Node, dict[int, Node]]] = {}
        for rank, node in by_rank.items():
            for key, value in node.items():
                entries.setdefault(_spelling(key), (key, {}))[1][rank] = value
        joined = like(
            first, [(key, self._join(of, (*path, plain_key(key)))) for key, of in entries.values()]
        )
        if len(joined) != len(entries):
            self._problems.append(f"{dotted(path)!r}: the ranks give one key different types")
        return joined

    def _tensor(self, by_rank: dict[int, Held], path: Path) -> Held:
        first = next(iter(by_rank.values()))
        parts = tuple((rank, part) for rank, held in by_rank.items() for part in held.parts)
        # Tensors are tied if every rank holds them in the same memory.
        if parts and (tied := self._tied.get((first.shape, parts))):
            return tied
        self._tied[first.shape, parts], self._numbers[first] = first, len(self.grids)
        if differ := len({part.checksums for _, part in parts} - {None}) > 1:
            self._unequal.append(repr(dotted(path)))
        is_spread = first.nbytes > SMALL_BYTES and not differ
        self.grids.append(self._share_out(first, parts, dotted(path), is_spread))
        return first

    def _share_out(
        self, tensor: Held, parts: tuple[tuple[int, Part], ...], name: str, is_spread: bool
    ) -> Grid:
        """Cut the tensor wherever a part ends, and give each piece to one rank that holds it."""
        edges = [
            sorted({0, length}.union(*(part.box[axis] for _, part in parts)))
            for axis, length in enumerate(tensor.shape)
        ]
        holders: dict[Box, list[tuple[int, Part]]] = defaultdict(list)
        for rank, part in parts:
            covered = (
                pairwise(axis[bisect_left(axis, start) : bisect_left(axis, stop) + 1])
                for axis, (start, stop) in zip(edges, part.box, strict=True)
            )
            for box in product(*covered):
                holders[box].append((rank, part))
        ranks = []
        for box in product(*map(pairwise, edges)):
            if not holders[box] or any(
                not 0 <= start < stop <= length
                for (start, stop), length in zip(box, tensor.shape, strict=True)
            ):
                where = ", ".join(f"{start}:{stop}" for start, stop in box)
                self._problems.append(
                    f"{name!r}: the shards do not make up the shape {tensor.shape}, at [{where}]; "
                    "every rank of its mesh must save it"
                )
                break
            rank, part = min(
                holders[box], key=lambda each: self._loads[each[0]] if is_spread else 0
            )
            inside = tuple(
                (start - corner, stop - corner)
                for (start, stop), (corner, _) in zip(box, part.box, strict=True)
            )
            self.tasks[rank].append(Task(name, part.number, inside, tensor.shape, box))
            self._loads[rank] += tensor.dtype.nbytes(shape_of(box))
            ranks.append(rank)
        cuts = tuple(tuple(stop - start for start, stop in pairwise(axis)) for axis in edges)
        return Grid(tensor.dtype, tensor.framework, cuts, np.array(ranks, np.uint32))
