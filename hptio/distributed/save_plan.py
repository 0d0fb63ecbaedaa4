"""Plans a save from many ranks: which rank writes which piece of each tensor.

Each rank describes its state as a `LocalState`. The first rank gathers those descriptions, which
hold no values, and makes the `SavePlan`. A *box* is a (start, stop) for each axis of a tensor.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import chain, pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.in_memory import wrap_tensor
from hptio.checkpoint.ranges import TASK_BYTES
from hptio.checkpoint.tree import Node, Path, Tagged, dict_like, dotted, map_tensors, plain_key
from hptio.compress.settings import InheritedSettings, Settings
from hptio.errors import Allow, SchemaError, format_list, refuse_unless
from hptio.folders.ranks.manifest import Grid
from hptio.formats.common.tree_limits import check_writable
from hptio.formats.hpt import nodes
from hptio.gpu.ring import StagingRings
from hptio.runtime import _core, limits
from hptio.runtime.memory import Scratch, gc_paused
from hptio.schema.encode import Encoder
from hptio.schema.records import children_of
from hptio.schema.values import describe
from hptio.tensor import DType
from hptio.tensor.dtype import Shape
from hptio.tensor.frameworks import Framework
from hptio.tensor.interop import torch_interop
from hptio.tensor.interop.torch_shards import (
    Box,
    Shard,
    box_shape,
    box_slices,
    local_shards,
    whole_box,
)

#: Replicas up to this size, such as generators' states and running statistics, come from one rank.
_SMALL_BYTES = 64 << 10


class LocalShard(NamedTuple):
    """A box of a tensor that one rank holds."""

    box: Box
    #: Which of the rank's local tensors has its values. Tied tensors have the same.
    tensor_index: int
    #: Set if the rank holds the whole tensor, and its copy must be compared with the others'.
    checksums: tuple[int, ...] | None


class TensorLayout(StoredTensor):
    """A whole tensor's dtype and shape, and the shards of it that one rank holds."""

    __slots__ = ("shards",)

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        framework: Framework | None,
        shards: tuple[LocalShard, ...],
    ) -> None:
        self.dtype, self.shape, self.framework, self.shards = dtype, shape, framework, shards
        self.nbytes = dtype.nbytes(shape)


class _TorchTensor(StoredTensor):
    """A torch tensor, perhaps sharded. It is checked later, when errors can name its path."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class _ShardEncoder(Encoder):
    """An encoder that leaves torch's tensors as they are, since they may be sharded."""

    def tensor(self, value: Any, framework: Framework, compress: InheritedSettings) -> Node:
        if framework != "torch":
            return super().tensor(value, framework, compress)
        pending = _TorchTensor(value)
        self.settings[pending] = compress.settings
        return pending


def torch_tensors(value: Any, depth: int = 0) -> Iterator[Any]:
    """Yield the torch tensors of a state. It calls no `state_dict`, which may be collective."""
    limits.NESTING.check(depth, "the state")
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        yield from chain(value.parameters(), value.buffers())
    elif isinstance(value, torch.optim.Optimizer):
        yield from torch_tensors(value.param_groups, depth)
    else:
        for child in (children_of(value) or {}).values():
            yield from torch_tensors(child, depth + 1)


def is_sharded(state: Any) -> bool:
    return any(isinstance(each, DTensor | ShardedTensor) for each in torch_tensors(state))


class LocalState:
    """One rank's tensors, and its `tree`, which has a `TensorLayout` in the place of each."""

    def __init__(self, state: Any, compress: InheritedSettings) -> None:
        encoder = _ShardEncoder()
        root = encoder.encode(state, compress)
        self._settings, self._rings = encoder.settings, StagingRings()
        self._indices: dict[Hashable, int] = {}
        #: By index: a shard of a torch tensor, or any other tensor whole.
        self._local_tensors: list[tuple[Any, Settings]] = []
        self._is_alone = not dist.is_initialized() or dist.get_world_size() == 1
        self.tree = map_tensors(root, self._describe)

    def piece(self, index: int, box: Box) -> tuple[StoredTensor, Settings]:
        """Give a box of a local tensor, in that tensor's coordinates, and how to compress it."""
        values, settings = self._local_tensors[index]
        if isinstance(values, StoredTensor):
            return values, settings
        return wrap_tensor(values[box_slices(box)], "torch", self._rings), settings

    def _describe(self, path: Path, tensor: StoredTensor) -> TensorLayout:
        try:
            if isinstance(tensor, _TorchTensor):
                dtype, shape = DType(tensor.value.dtype), tuple(tensor.value.shape)
                framework: Framework | None = "torch"
                shards = local_shards(tensor.value)
            else:
                dtype, shape, framework = tensor.dtype, tensor.shape, tensor.framework
                shards = [Shard(whole_box(shape), tensor)] if tensor.nbytes else []
            if dtype.kind == "packed":
                raise TypeError(f"{dtype} is packed, and cannot be cut; view it as uint8")
        except (TypeError, ValueError) as error:
            raise SchemaError(f"cannot save {dotted(path)!r}: {error}") from error
        # Only a DTensor says that its copies are replicas. Others may be each rank's own experts.
        is_dtensor = isinstance(tensor, _TorchTensor) and isinstance(tensor.value, DTensor)
        is_trusted = self._is_alone or (is_dtensor and dtype.nbytes(shape) > _SMALL_BYTES)
        described = []
        for box, values in shards:
            index = self._local_index(values, self._settings[tensor])
            is_compared = box_shape(box) == shape and not is_trusted
            checksums = self._checksums(index, box) if is_compared else None
            described.append(LocalShard(box, index, checksums))
        return TensorLayout(dtype, shape, framework, tuple(described))

    def _local_index(self, values: Any, settings: Settings) -> int:
        """Add a local tensor, unless one with the same memory is there, and give its index."""
        key = values if isinstance(values, StoredTensor) else torch_interop.memory_key(values)
        index = self._indices.setdefault(key, len(self._indices))
        if index == len(self._local_tensors):
            self._local_tensors.append((values, settings))
        return index

    def _checksums(self, index: int, box: Box) -> tuple[int, ...]:
        tensor, _ = self.piece(index, box)
        scratch, found = Scratch(), []
        for start in range(0, tensor.nbytes, TASK_BYTES):
            with scratch.borrowed():
                size = min(TASK_BYTES, tensor.nbytes - start)
                found.append(_core.crc32c(tensor.view(start, size, scratch)))
        return tuple(found)


class WriteTask(NamedTuple):
    """A piece for a rank to write: a box of one of its local tensors."""

    name: str
    tensor_index: int
    box: Box
    #: The shape of the whole tensor, and where the piece lies in it.
    shape: Shape
    global_box: Box


def _stored_form(node: Node) -> Hashable:
    """Give a key that is equal just for values stored alike: 1 is not True, NaN is NaN."""
    return node if type(node) is str else nodes.dumps(nodes.pack_tree(node, {}))


def _signature(node: Node) -> Hashable:
    """Give what all ranks that have a node must agree on."""
    if isinstance(node, TensorLayout):
        return node.dtype, node.shape, node.framework
    if isinstance(node, Tagged) and node.has_children:
        return node.kind, node.tag
    if isinstance(node, list | tuple):
        return type(node), len(node)
    return dict if isinstance(node, dict) else _stored_form(node)


class SavePlan:
    """The union of all ranks' trees, and each rank's `tasks`.

    Dicts are united key by key. Raises `SchemaError` where the ranks contradict each other.
    """

    def __init__(self, trees: list[Node], allow: Allow) -> None:
        #: For each tensor, how it is cut into pieces and which rank writes each.
        self.grids: list[Grid] = []
        #: For each rank, in the order of the grids.
        self.tasks: list[list[WriteTask]] = [[] for _ in trees]
        self._bytes_by_rank = [0] * len(trees)
        self._indices: dict[StoredTensor, int] = {}
        self._tied: dict[Hashable, TensorLayout] = {}
        self._problems: list[str] = []
        self._differing: list[str] = []
        with gc_paused():
            self.root = self._join(dict(enumerate(trees)), ())
        if self._problems:
            raise SchemaError(format_list("the ranks' states do not fit together", self._problems))
        check_writable(self.root, keeps_ties=True)
        if self._differing:
            problem = (
                "these tensors are not sharded, yet differ between ranks, and there is room only "
                f"for the lowest rank's: {', '.join(self._differing)}"
            )
            refuse_unless("drop", allow, problem, "Give each rank's tensor a key of its own")
        self.packed_tree = nodes.pack_tree(self.root, self._indices)

    def _join(self, by_rank: dict[int, Node], path: Path) -> Node:
        (lowest, first), *others = by_rank.items()
        form = _signature(first)
        for rank, other in others:
            if _signature(other) != form:
                self._problems.append(
                    f"{dotted(path)!r}: rank {lowest} has {describe(first)}, and rank {rank} has "
                    f"{describe(other)}; to keep both, give each a key of its own"
                )
                return None
        if isinstance(first, TensorLayout):
            return self._join_tensors(by_rank, path)
        if isinstance(first, Tagged) and first.has_children:
            return replace(first, value=self._join({r: n.value for r, n in by_rank.items()}, path))
        if isinstance(first, list | tuple):
            return type(first)(
                self._join({rank: node[index] for rank, node in by_rank.items()}, (*path, index))
                for index in range(len(first))
            )
        return self._join_dicts(by_rank, first, path) if isinstance(first, dict) else first

    def _join_dicts(self, by_rank: dict[int, Node], first: dict[Any, Any], path: Path) -> Node:
        entries: dict[Hashable, tuple[Node, dict[int, Node]]] = {}
        for rank, node in by_rank.items():
            for key, value in node.items():
                entries.setdefault(_stored_form(key), (key, {}))[1][rank] = value
        items = []
        for key, values in entries.values():
            items.append((key, self._join(values, (*path, plain_key(key)))))
        joined = dict_like(first, items)
        if len(joined) != len(entries):
            self._problems.append(f"{dotted(path)!r}: the ranks give one key different types")
        return joined

    def _join_tensors(self, by_rank: dict[int, TensorLayout], path: Path) -> TensorLayout:
        first = next(iter(by_rank.values()))
        shards = tuple((rank, shard) for rank, layout in by_rank.items() for shard in layout.shards)
        # Tensors are tied if every rank holds them in the same memory.
        if shards and (tied := self._tied.get((first.shape, shards))):
            return tied
        self._tied[first.shape, shards] = first
        self._indices[first] = len(self.grids)
        differ = len({shard.checksums for _, shard in shards} - {None}) > 1
        if differ:
            self._differing.append(repr(dotted(path)))
        is_balanced = first.nbytes > _SMALL_BYTES and not differ
        self.grids.append(self._assign_pieces(first, shards, dotted(path), is_balanced))
        return first

    def _assign_pieces(
        self,
        tensor: TensorLayout,
        shards: tuple[tuple[int, LocalShard], ...],
        name: str,
        is_balanced: bool,
    ) -> Grid:
        """Cut the tensor wherever a shard ends, and give each piece to a rank that holds it.

        That is the rank with the fewest bytes so far if `is_balanced`, or else the lowest.
        """
        edges = [
            sorted({0, length}.union(*(shard.box[axis] for _, shard in shards)))
            for axis, length in enumerate(tensor.shape)
        ]
        holders: dict[Box, list[tuple[int, LocalShard]]] = defaultdict(list)
        for rank, shard in shards:
            covered = (
                pairwise(axis[bisect_left(axis, start) : bisect_left(axis, stop) + 1])
                for axis, (start, stop) in zip(edges, shard.box, strict=True)
            )
            for box in product(*covered):
                holders[box].append((rank, shard))
        ranks = []
        for box in product(*map(pairwise, edges)):
            axes = zip(box, tensor.shape, strict=True)
            is_inside = all(0 <= start < stop <= length for (start, stop), length in axes)
            if not (holders[box] and is_inside):
                where = ", ".join(f"{start}:{stop}" for start, stop in box)
                self._problems.append(
                    f"{name!r}: the shards do not make up the shape {tensor.shape}, at [{where}]; "
                    "every rank of its mesh must save it"
                )
                break
            rank, shard = holders[box][0]
            if is_balanced:
                rank, shard = min(holders[box], key=lambda each: self._bytes_by_rank[each[0]])
            inside = tuple(
                (start - corner, stop - corner)
                for (start, stop), (corner, _) in zip(box, shard.box, strict=True)
            )
            self.tasks[rank].append(WriteTask(name, shard.tensor_index, inside, tensor.shape, box))
            self._bytes_by_rank[rank] += tensor.dtype.nbytes(box_shape(box))
            ranks.append(rank)
        cuts = tuple(tuple(stop - start for start, stop in pairwise(axis)) for axis in edges)
        return Grid(tensor.dtype, tensor.framework, cuts, np.array(ranks, np.uint32))
