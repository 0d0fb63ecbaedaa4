"""Loads one rank's shards. Its whole state is matched to the checkpoint before any changes."""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.ranges import read_all
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import dummy_buffer
from hptio.checkpoint.tree import Node, Path, dotted, leaves, tensors_of
from hptio.distributed.save_plan import is_sharded, torch_tensors
from hptio.errors import Allow, CorruptError, SchemaError, refuse_unless
from hptio.folders.options import LoadOptions
from hptio.folders.ranks.reader import RanksCheckpoint
from hptio.folders.ranks.tensor import JoinedTensor, WindowRead, reads_of_box, run_reads
from hptio.formats.common.rearranged import RearrangedTensor
from hptio.formats.outline import Outline
from hptio.gpu.ring import has_staging_ring
from hptio.mapping.remap import Rules, remap_checkpoint
from hptio.runtime import _core
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.schema import modules, patching
from hptio.schema.builders import TensorBuilder
from hptio.schema.decode import Build
from hptio.schema.hints import ANY, Hint
from hptio.schema.in_place import overlaps_itself
from hptio.schema.matching import ABSENT, Matcher
from hptio.schema.modules import is_optimizer, load_optimizer_state
from hptio.schema.records import (
    children_of,
    is_record,
    is_stored_record,
    stored_children,
    stored_key,
    tensor_class,
)
from hptio.schema.values import MismatchError, describe
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array
from hptio.tensor.frameworks import from_bytes
from hptio.tensor.interop import torch_interop
from hptio.tensor.interop.torch_shards import Box, Shard, box_shape, box_slices, local_shards
from hptio.tensor.strided import boxes


def _box_reads(tensor: StoredTensor, box: Box, out: Array) -> Iterator[WindowRead]:
    """Give the reads that fill a contiguous array with a box of a tensor, and no others."""
    if isinstance(tensor, RearrangedTensor):
        selection = Selection.everything(tensor.shape).select(box_slices(box))
        return (WindowRead(*each) for each in tensor.reads(selection, out))
    return reads_of_box(tensor, box_slices(box), out)


class _ShardView(StoredTensor):
    """A box of a stored tensor, as a tensor. It reads no saved piece outside the box."""

    __slots__ = ("_box", "_whole")

    def __init__(self, whole: StoredTensor, box: Box) -> None:
        self._whole, self._box = whole, box
        self.dtype, self.shape, self.framework = whole.dtype, box_shape(box), whole.framework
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
            size = math.prod(box_shape(box))
            for piece, window in _box_reads(
                self._whole, box, target[:size].reshape(box_shape(box))
            ):
                window.read(piece, scratch)
            target = target[size:]


def stored_shard(tensor: StoredTensor, box: Box) -> StoredTensor:
    """Give a box of a tensor. If it was saved as one piece, give that, which reads faster."""
    part = _ShardView(tensor, box)
    if isinstance(tensor, RearrangedTensor):  # What it reads from is in another order.
        return tensor if part.shape == tensor.shape else part
    buffer = np.ndarray(part.shape, part.dtype.storage, dummy_buffer(part.nbytes))
    pieces = {read.tensor for read in reads_of_box(tensor, box_slices(box), buffer)}
    if len(pieces) != 1:
        return part
    (piece,) = pieces
    return piece if piece.shape == part.shape else part


class LoadReport(NamedTuple):
    """What a rank tells the first: which save it found, and which tensors it takes."""

    name: str
    save_id: bytes | None
    taken: set[str]
    unused: set[str]


def unexpected_keys(ranks: list[LoadReport], options: LoadOptions) -> list[str]:
    """Give the names of the tensors that no rank takes, or raise if the load must stop."""
    if len({each.save_id for each in ranks}) > 1:
        raise CorruptError(
            f"the ranks found different checkpoints at {ranks[0].name}: it is being saved to, "
            "or they do not share it"
        )
    unused = set[str]().union(*(each.unused for each in ranks))
    names = sorted(unused.difference(*(each.taken for each in ranks)))
    if names and options.strict:
        listed = ", ".join(map(repr, names))
        problem = f"the checkpoint has tensors that no rank has: {listed}"
        refuse_unless("drop", options.allow, problem, "Add them to the state")
    return names


def _is_mutable_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not value.__dataclass_params__.frozen  # type: ignore[union-attr]


def _is_container(value: Any) -> bool:
    return isinstance(value, Stateful) or children_of(value) is not None


def _prefixes(name: str) -> list[str]:
    """Give `a` and `a.b` for `a.b.c`."""
    return list(accumulate(name.split(".")[:-1], lambda head, part: f"{head}.{part}"))


def _renest_like(node: Node, target: Any) -> Node:
    """Join or split a stored dict's keys at their dots, so that they match the target's."""
    if not (isinstance(node, dict) or is_stored_record(node)):
        return node
    stored, children = stored_children(node) or {}, children_of(target) or {}
    wanted = {str(stored_key(key)): key for key in children if stored_key(key) not in stored}
    stems = {prefix for name in wanted for prefix in _prefixes(name)}
    groups: dict[str, dict[Any, Node]] = {}
    result: dict[Any, Node] = {}

    def place(key: Any, child: Node) -> None:
        name, into = str(key), result
        heads = [head for head in _prefixes(name) if head in wanted]
        if name in wanted:
            key = stored_key(wanted[name])
        elif heads and _is_container(children[wanted[heads[-1]]]):
            head = heads[-1]
            key, into = name[len(head) + 1 :], groups.setdefault(head, {})
        elif name in stems and (inner := stored_children(child)):
            for inner_key, each in inner.items():
                place(f"{name}.{inner_key}", each)
            return
        if key in into:
            raise MismatchError(f"the checkpoint has two values for {name!r}")
        into[key] = child

    own = set(map(stored_key, children))
    for key, child in stored.items():
        if key in own:
            result[key] = child
        else:
            place(key, child)
    for head, group in groups.items():
        place(head, group)
    if type(target) in (list, tuple) and result.keys() == children.keys():
        return [result[key] for key in children]
    return node if result.keys() == stored.keys() else result


def _update_in_place(old: Any, new: Any, done: set[int]) -> Any:
    """Put the new values into the old container, which the caller may hold, and give that.

    A container that stands at several places, as in `[{}] * 2`, takes the values of only the first.
    """
    if new is old or id(old) in done:
        return new
    done.add(id(old))
    if isinstance(old, list) and isinstance(new, list | tuple):
        old[:] = new
    elif isinstance(old, MutableMapping) and isinstance(new, Mapping):
        for key, value in new.items():
            old[key] = value
    elif type(new) is not type(old):
        return new
    elif modules.is_module(type(old)):
        modules.set_state(old, modules.state_of(new))
    elif _is_mutable_record(old):
        _copy_fields(old, new)
    else:
        return new
    return old if type(new) is type(old) else new


def _copy_fields(old: Any, new: Any) -> None:
    for name, value in (children_of(new) or {}).items():
        object.__setattr__(old, name, value)


def _torch_view(array: Any) -> Any:
    """Give a torch tensor through which a NumPy array can be filled, or None."""
    if isinstance(array, np.ndarray | Tensor):
        with suppress(TypeError, ValueError):
            storage, view = Tensor(array).storage, Tensor(array).torch()
            if storage.flags.writeable and view.data_ptr() == _core.address(storage):
                return view
    return None


def _read_shard(
    tensor: StoredTensor, shard: Shard, path: Path, workers: Workers, allow: Allow
) -> Any:
    """Read a shard's saved values into a new tensor of its dtype, on its device."""
    values = torch.empty(shard.values.shape, dtype=tensor.dtype.torch, device="cpu")
    run_reads(list(_box_reads(tensor, shard.box, Tensor(values).storage)), workers)
    if (dtype := DType(shard.values.dtype)) != tensor.dtype:
        # Unlike torch's cast, this one tells of an overflow.
        cast = CastTensor(MemoryTensor(values, None), dtype, dotted(path), allow)
        values = from_bytes(read_all([cast], workers)[cast], dtype, cast.shape, "torch", None)
    return values.to(shard.values.device)


def _tie_key(tensor: Any) -> Hashable:
    """Give a key that is equal for tied tensors. One with no local elements is tied to none."""
    with suppress(TypeError, ValueError):
        if shards := local_shards(tensor):
            return tuple((shard.box, torch_interop.memory_key(shard.values)) for shard in shards)
    return id(tensor)


def _as_bytes(values: Any) -> Any:
    return torch_interop.resolve_lazy(values).contiguous().reshape(-1).view(torch.uint8)


class RankLoad(Matcher):
    """One rank's load. Making it matches the state; `read` and then `assign` change it.

    Without `options.device`, tensors on the meta device are refused.
    """

    noun = "checkpoint"

    def __init__(
        self, state: Any, checkpoint: Checkpoint, options: LoadOptions, remap: Rules | None
    ) -> None:
        if not (_is_container(state) or tensor_class(state)):
            raise TypeError(f"expected a module or a tree of tensors, not a {type(state).__name__}")
        list(torch_tensors(state))  # Refuses a state that contains itself.
        self._tensor_builder = TensorBuilder(LoadOptions())
        super().__init__(self._tensor_builder)
        self._whole_state, self._name, self._options = state, checkpoint.name, options
        self._save_id = checkpoint.save_id if isinstance(checkpoint, RanksCheckpoint) else None
        if remap is not None:
            checkpoint = remap_checkpoint(
                checkpoint, remap, state, needs_all=options.strict, takes_all=False
            )
        checkpoint.refuse_omitted(options.allow)
        outline = Outline.of(checkpoint, checkpoint.root)
        self._root = (outline.tree() or outline.by_name()) if outline else checkpoint.root
        self._selects_top_keys = isinstance(state, Mapping) and remap is None
        # A fresh optimizer's state dict has no tensors to show that its parameters are sharded.
        self._may_be_sharded = is_sharded(state) or (
            dist.is_initialized() and dist.get_world_size() > 1
        )
        #: The shards to fill, with their sources. By memory, so that tied ones are filled once.
        self._targets: dict[Hashable, tuple[StoredTensor, Shard, Path]] = {}
        #: Shards that are tied to a target here, but not in the checkpoint.
        self._untied: list[tuple[StoredTensor, Shard, Path, Path]] = []
        #: By id, each tensor on the meta device, and the memory that it will get.
        self._on_meta: dict[int, tuple[Any, Any]] = {}
        #: The ids of the containers that have taken their new values.
        self._updated: set[int] = set()
        #: The tensors that this rank takes, and those under keys that it did not ask for.
        self._taken: set[StoredTensor] = set()
        self._unrequested: set[StoredTensor] = set()
        #: The tensors of the state that the checkpoint lacks under these names.
        self._absent: list[tuple[Any, Path]] = []
        #: The tie keys of the tensors that are filled, and of those that are cast on the way.
        self._filled: set[Hashable] = set()
        self._cast: set[Hashable] = set()
        self.missing: list[str] = []
        is_empty = isinstance(state, Mapping) and not state
        self._build: Build = (lambda: state) if is_empty else self.match(self._root, state)
        if is_empty:
            self._unrequested.update(tensors_of(self._root))
        # Any one of a tied tensor's names will do: safetensors files leave out the others.
        for tensor, path in self._absent:
            if _tie_key(tensor) not in self._filled:
                self._add_missing(path)
        self._refuse_immutable(state, ())
        self.refuse_problems(f"{self._name} does not fit the state")

    def _refuse_immutable(self, value: Any, path: Path) -> None:
        """Report each value that must be replaced, but has no mutable container above it."""
        if isinstance(value, tuple | Mapping) and not isinstance(value, MutableMapping):
            for key, child in (children_of(value) or {}).items():
                self._refuse_immutable(child, (*path, stored_key(key)))
        elif not (
            isinstance(value, torch.Tensor | Stateful | MutableMapping | list)
            or modules.is_module(type(value))
            or (_is_mutable_record(value) if path else is_record(type(value)))
            or _torch_view(value) is not None
        ):
            self.report(path, "cannot be changed where it is; put it in a dict or a list")

    def summarise(self) -> LoadReport:
        """Tell which of the checkpoint's tensors this rank takes, and which it leaves unused."""
        stored = [(dotted(at), t) for at, t in leaves(self._root) if isinstance(t, StoredTensor)]
        taken = {name for name, tensor in stored if tensor in self._taken}
        unused = {name for name, tensor in stored if tensor not in self._unrequested} - taken
        return LoadReport(self._name, self._save_id, taken, unused)

    def match(self, node: Node, target: Any, path: Path = ()) -> Build:
        if node is ABSENT:
            return self.match_absent(target, path)
        if isinstance(target, Stateful):
            return self._match_stateful(node, target, path)
        try:
            node = _renest_like(node, target) if _is_container(target) else node
        except MismatchError as error:
            self.report(path, str(error))
        build = super().match(node, target, path)
        return lambda: _update_in_place(target, build(), self._updated)

    def _match_stateful(self, node: Node, target: Any, path: Path) -> Build:
        """Match a module, an optimizer or the like by way of its state dict."""
        is_module = isinstance(target, torch.nn.Module)
        # Memory must go to the parameters themselves. Some classes take no arguments here.
        is_meta = is_module and any(t.is_meta for t in torch_tensors(target))
        state = modules.state_of(target) if is_meta else target.state_dict()
        names = set(state) if is_module else None
        if names is not None and not names:
            return lambda: target
        build = self.match(node, state, path)

        def load_into_target() -> Any:
            saved = build()
            if names is not None:
                for name in saved.keys() - names:
                    del saved[name]  # A field of the module's class.
            if is_optimizer(target):
                parameters = (each for group in target.param_groups for each in group["params"])
                load_optimizer_state(
                    target, {id(p) for p in parameters if _tie_key(p) in self._cast}, saved
                )
            else:
                target.load_state_dict(saved)
            return target

        return load_into_target

    def _add_missing(self, path: Path) -> None:
        self.missing.append(dotted(path))
        if self._options.strict:
            super().match_absent(None, path)

    def match_absent(self, target: Any, path: Path) -> Build:
        if isinstance(target, torch.Tensor):
            self._absent.append((target, path))
        elif isinstance(target, torch.nn.Module) or (
            isinstance(target, dict) and list(torch_tensors(target))
        ):
            return self.match({}, target, path)
        else:
            self._add_missing(path)
        return lambda: target

    def match_whole(self, node: Node, target: Any, path: Path) -> Build | None:
        if isinstance(target, dict) and (isinstance(node, dict) or is_stored_record(node)):
            return None if target else self.plan(node, ANY, path)
        if type(target) in (list, tuple) and isinstance(node, list | tuple):
            # A history or a queue of plain values may have any length.
            is_history = len(node) != len(target) and not list(torch_tensors(target))
            return self.plan(node, ANY, path) if is_history else None
        if list(torch_tensors(target)) and not is_record(type(target)):
            raise MismatchError(f"expected a {type(target).__name__}, found {describe(node)}")
        return super().match_whole(node, target, path)

    def match_extra(self, node: Node, path: Path) -> Build | None:
        # At the top, only what is asked for is loaded. Below it, tensors may be another rank's.
        if len(path) == 1 and self._selects_top_keys:
            self._unrequested.update(tensors_of(node))
        elif not tensors_of(node) and (len(path) > 1 or isinstance(self._whole_state, Stateful)):
            return super().match_extra(node, path)
        return None

    def plan(self, node: Node, hint: Hint, path: Path = ()) -> Build:
        """Plan to load a node whole, since the state has no tensor for it."""
        self._taken.update(tensors_of(node))
        if self._may_be_sharded and any(
            isinstance(each, JoinedTensor) and each.piece_count > 1 for each in tensors_of(node)
        ):
            self.report(
                path,
                "was saved in shards, but has no tensors here to say which part is this rank's; "
                "for an optimizer, use torch.distributed.checkpoint.state_dict.get_state_dict",
            )
            return lambda: None
        return super().plan(node, hint, path)

    def match_tensor(self, node: Node, target: Any, path: Path) -> Build:
        """Check a tensor of the state against its node, and record its shards for `read`."""
        values = target if isinstance(target, torch.Tensor) else _torch_view(target)
        if values is None:
            return super().match_tensor(node, target, path)
        self._taken.update(tensors_of(node))
        try:
            if values.is_meta:
                values = self._allocate(values)
            dtype, shape, shards = DType(values.dtype), tuple(values.shape), local_shards(values)
        except (TypeError, ValueError) as error:
            raise MismatchError(str(error)) from error
        if dtype.kind == "packed":
            raise MismatchError(f"{dtype} is packed, and cannot be cut; view it as uint8")
        if any(overlaps_itself(each.values.shape, each.values.stride()) for each in shards):
            raise MismatchError("it is broadcast or overlapping; pass a copy")
        if source := self.source_for(node, dtype, shape, path):
            self._filled.add(_tie_key(target if isinstance(target, torch.Tensor) else values))
            if source.dtype != dtype:
                self._cast.add(_tie_key(values))
            for shard in shards:
                key = torch_interop.memory_key(shard.values)
                self._targets.setdefault(key, (source, shard, path))
                first, first_shard, first_path = self._targets[key]
                if first is not source or first_shard.box != shard.box:
                    self._untied.append((source, shard, path, first_path))
        return lambda: target

    def _allocate(self, tensor: Any) -> Any:
        """Give the memory that a tensor on the meta device will get, or raise `TypeError`."""
        if isinstance(tensor, DTensor) or self._options.device is None:
            raise TypeError("it is on the meta device; call the module's to_empty first")
        torch_interop.check_plain(tensor)
        if id(tensor) not in self._on_meta:
            memory = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._options.device)
            self._on_meta[id(tensor)] = tensor, memory
        return self._on_meta[id(tensor)][1]

    def read(self, options: LoadOptions) -> None:
        """Fill the tensors. Nothing else in the state changes yet."""
        allow = self._options.allow
        # `whole` tensors are read as by `load_into`, `direct` ones piece by piece into their own
        # memory, and `indirect` ones by way of a buffer.
        direct: list[WindowRead] = []
        indirect, whole = [], []
        for tensor, shard, path in self._targets.values():
            values, part = shard.values, stored_shard(tensor, shard.box)
            is_lazy, dtype = values.is_conj() or values.is_neg(), DType(values.dtype)
            is_on_host = values.is_cpu and not is_lazy
            is_on_gpu = has_staging_ring(values.device) and not is_lazy
            if is_on_gpu or (is_on_host and not isinstance(part, _ShardView)):
                cast = part if dtype == part.dtype else CastTensor(part, dtype, dotted(path), allow)
                whole.append((cast, values))
            elif is_on_host and values.is_contiguous() and dtype == tensor.dtype:
                direct += _box_reads(tensor, shard.box, Tensor(values).storage)
            else:
                indirect.append((tensor, shard, path))
            # Autograd must learn that values which it has saved are gone.
            torch.autograd.graph.increment_version(values)
        patching.FillPlan(whole, options).run()
        with Workers(options.threads) as workers, torch.no_grad():
            run_reads(direct, workers)
            for tensor, shard, path in indirect:
                shard.values.copy_(_read_shard(tensor, shard, path, workers, allow))
            for tensor, shard, path, first_path in self._untied:
                saved = _read_shard(tensor, shard, path, workers, allow)
                if not torch.equal(_as_bytes(saved), _as_bytes(shard.values)):
                    raise SchemaError(
                        f"{dotted(path)!r} is tied to {dotted(first_path)!r} in the state, but "
                        f"they differ in {self._name}"
                    )
        self._tensor_builder.options = LoadOptions(threads=options.threads)
        self._tensor_builder.complete(lambda: None)

    def assign(self) -> None:
        """After `read`, hand over the plain values, and the states of modules and optimizers."""
        for tensor, memory in self._on_meta.values():
            modules.replace_data(tensor, memory, tensor.requires_grad)
        result = self._build()
        if is_record(type(self._whole_state)) and not isinstance(self._whole_state, tuple):
            _copy_fields(self._whole_state, result)
