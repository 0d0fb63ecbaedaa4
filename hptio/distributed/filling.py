"""One rank's load. Its state is matched to the checkpoint in full before any of it changes."""

import dataclasses
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.filling import fill
from hptio.checkpoint.reading import read_all
from hptio.checkpoint.tree import Node, Path, dotted, tensors_of
from hptio.devices.ring import is_linked
from hptio.distributed.parts import box_reads, part_of
from hptio.errors import Allow, SchemaError
from hptio.folders.options import LoadOptions
from hptio.folders.ranks.tensor import JoinedTensor, Read, run_reads
from hptio.runtime.workers import Workers
from hptio.schema.children import check_nesting, children_of
from hptio.schema.choices import is_stored_record
from hptio.schema.decode import Build
from hptio.schema.delivery import Loading
from hptio.schema.hints import ANY, Hint
from hptio.schema.matching import Matcher
from hptio.schema.records import is_record
from hptio.schema.values import MismatchError, describe
from hptio.tensor import DType, Tensor
from hptio.tensor.frameworks import from_bytes
from hptio.tensor.interop import torch_interop
from hptio.tensor.interop.torch_shards import Shard, local_shards


def _torch_tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    for child in (children_of(value) or {}).values():
        yield from _torch_tensors(child)


def _updated(old: Any, new: Any, done: set[int]) -> Any:
    """The caller may hold on to any container of the state, as to those of `get_state_dict`.

    One that stands at several places, as in `[{}] * 2`, can take the values of only the first.
    """
    if type(new) is not type(old) or id(old) in done:
        return new
    done.add(id(old))
    if isinstance(old, list):
        old[:] = new
    elif isinstance(old, dict):
        for key, value in new.items():
            old[key] = value
    elif dataclasses.is_dataclass(old) and not old.__dataclass_params__.frozen:  # type: ignore[union-attr]
        for name, value in (children_of(new) or {}).items():
            setattr(old, name, value)
    else:
        return new
    return old


def _in_memory(
    tensor: StoredTensor, shard: Shard, path: Path, workers: Workers, allow: Allow
) -> Any:
    """The shard's saved values, in its dtype and on its device."""
    values = torch.empty(shard.values.shape, dtype=tensor.dtype.torch, device="cpu")
    run_reads(list(box_reads(tensor, shard.box, Tensor(values).storage)), workers)
    if (dtype := DType(shard.values.dtype)) != tensor.dtype:
        # Unlike torch's cast, this one tells of an overflow.
        cast = CastTensor(MemoryTensor(values, None), dtype, dotted(path), allow)
        values = from_bytes(read_all([cast], workers)[cast], dtype, cast.shape, "torch", None)
    return values.to(shard.values.device)


def _memory(tensor: Any) -> Hashable:
    """What tied tensors have in common. One with no elements here is tied only to itself."""
    with suppress(TypeError, ValueError):
        if shards := local_shards(tensor):
            return tuple((shard.box, torch_interop.identity(shard.values)) for shard in shards)
    return id(tensor)


def _bits(values: Any) -> Any:
    return torch_interop.resolved(values).contiguous().reshape(-1).view(torch.uint8)


class Filling(Matcher):
    noun = "checkpoint"

    def __init__(self, state: dict[str, Any], checkpoint: Checkpoint, allow: Allow) -> None:
        check_nesting(state, "the state")
        self._loading = Loading(LoadOptions())
        super().__init__(self._loading)
        self._name, self._allow = checkpoint.name, allow
        # A fresh optimizer has no tensors to show that its parameters are sharded.
        self._may_be_sharded = (dist.is_initialized() and dist.get_world_size() > 1) or any(
            isinstance(each, DTensor) for each in _torch_tensors(state)
        )
        #: By their memory, so that tied tensors are filled once.
        self._targets: dict[Hashable, tuple[StoredTensor, Shard, Path]] = {}
        #: Shards that are tied to a target here, but not in the checkpoint.
        self._untied: list[tuple[StoredTensor, Shard, Path, Path]] = []
        self._updated: set[int] = set()
        #: The paths that this rank has, and those with tensors that it leaves in the checkpoint.
        self.taken: set[Path] = set()
        self.left: set[Path] = set()
        self._absent: list[tuple[Any, Path]] = []
        self._filled: set[Hashable] = set()
        self._build = self.match(checkpoint.root, state) if state else lambda: None
        # Any one of a tied tensor's names will do: safetensors files leave out the others.
        for tensor, path in self._absent:
            if _memory(tensor) not in self._filled:
                super().match_absent(tensor, path)
        self.refuse_problems(f"{self._name} does not fit the state")

    def match(self, node: Node, target: Any, path: Path = ()) -> Build:
        self.taken.add(path)
        if isinstance(target, Stateful):
            self.report(path, "has a state_dict, which is used only at the top of the state")
            return lambda: target
        build = super().match(node, target, path)
        return lambda: _updated(target, build(), self._updated)

    def match_absent(self, target: Any, path: Path) -> Build:
        if not isinstance(target, torch.Tensor):
            return super().match_absent(target, path)
        self._absent.append((target, path))
        return lambda: target

    def match_whole(self, node: Node, target: Any, path: Path) -> Build | None:
        if isinstance(target, dict) and (isinstance(node, dict) or is_stored_record(node)):
            return None if target else self.plan(node, ANY, path)
        if type(target) in (list, tuple) and isinstance(node, list | tuple):
            # A history or a queue of plain values may have any length.
            is_history = len(node) != len(target) and not list(_torch_tensors(target))
            return self.plan(node, ANY, path) if is_history else None
        if list(_torch_tensors(target)) and not is_record(type(target)):
            raise MismatchError(f"expected a {type(target).__name__}, found {describe(node)}")
        return super().match_whole(node, target, path)

    def match_extra(self, node: Node, path: Path) -> Build | None:
        # At the top, only what is asked for is loaded. Below it, tensors may be another rank's.
        if len(path) > 1 and not tensors_of(node):
            return super().match_extra(node, path)
        if len(path) > 1:
            self.left.add(path)
        return None

    def plan(self, node: Node, hint: Hint, path: Path = ()) -> Build:
        """For what the state has no tensor for, and which is therefore loaded whole."""
        self.taken.add(path)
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
        if not isinstance(target, torch.Tensor):
            return super().match_tensor(node, target, path)
        try:
            dtype, shape, shards = DType(target.dtype), tuple(target.shape), local_shards(target)
        except (TypeError, ValueError) as error:
            raise MismatchError(str(error)) from error
        if dtype.kind == "packed":
            raise MismatchError(f"{dtype} is packed, and cannot be cut; view it as uint8")
        if source := self.source_for(node, dtype, shape, path):
            self._filled.add(_memory(target))
            for shard in shards:
                key = torch_interop.identity(shard.values)
                first, aimed, first_path = self._targets.setdefault(key, (source, shard, path))
                if first is not source or aimed.box != shard.box:
                    self._untied.append((source, shard, path, first_path))
        return lambda: target

    def carry_out(self, threads: int | None) -> None:
        direct: list[Read] = []
        indirect, on_devices = [], []
        for tensor, shard, path in self._targets.values():
            values = shard.values
            is_lazy, dtype = values.is_conj() or values.is_neg(), DType(values.dtype)
            if not is_lazy and is_linked(values.device):
                part = part_of(tensor, shard.box)
                part = (
                    part
                    if dtype == part.dtype
                    else CastTensor(part, dtype, dotted(path), self._allow)
                )
                on_devices.append((part, values))
            elif not is_lazy and values.is_cpu and values.is_contiguous() and dtype == tensor.dtype:
                direct += box_reads(tensor, shard.box, Tensor(values).storage)
            else:
                indirect.append((tensor, shard, path))
            # Autograd must learn that values which it has saved are gone.
            torch.autograd.graph.increment_version(values)
        fill(on_devices, Workers(threads), "auto")
        with Workers(threads) as workers, torch.no_grad():
            run_reads(direct, workers)
            for tensor, shard, path in indirect:
                shard.values.copy_(_in_memory(tensor, shard, path, workers, self._allow))
            for tensor, shard, path, first_path in self._untied:
                saved = _in_memory(tensor, shard, path, workers, self._allow)
                if not torch.equal(_bits(saved), _bits(shard.values)):
                    raise SchemaError(
                        f"{dotted(path)!r} is tied to {dotted(first_path)!r} in the state, but "
                        f"they differ in {self._name}"
                    )
        self._loading.options = LoadOptions(threads=threads)
        self._loading.complete(self._build)
