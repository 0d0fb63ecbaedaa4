"""One rank's load. Its state is matched to the checkpoint in full before any of it changes."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.ranges import read_all
from hptio.checkpoint.tree import Node, Path, dotted, like, tensors_of
from hptio.distributed.shards import Shard, local_shards, slices
from hptio.errors import SchemaError, listing
from hptio.files.ranks.tensor import JoinedTensor, Read, reads, run_reads
from hptio.runtime.workers import Workers
from hptio.schema.choices import is_stored_record
from hptio.schema.decode import Build
from hptio.schema.delivery import Loading
from hptio.schema.hints import ANY, Hint
from hptio.schema.matching import Imitator, check_nesting, children_of, stored_children, stored_key
from hptio.schema.records import is_record
from hptio.schema.values import describe
from hptio.tensor import DType, Tensor
from hptio.tensor.frameworks import from_bytes
from hptio.tensor.interop import torch_interop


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


def _in_memory(tensor: StoredTensor, shard: Shard, path: Path, workers: Workers) -> Any:
    """The shard's saved values, in its dtype and on its device."""
    values = torch.empty(shard.values.shape, dtype=tensor.dtype.torch, device="cpu")
    run_reads(list(reads(tensor, slices(shard.box), Tensor(values).storage)), workers)
    if (dtype := DType(shard.values.dtype)) != tensor.dtype:
        # Unlike torch's cast, this one tells of an overflow.
        cast = CastTensor(MemoryTensor(values, None), dtype, dotted(path))
        values = from_bytes(read_all([cast], workers)[cast], dtype, cast.shape, "torch", None)
    return values.to(shard.values.device)


def _bits(values: Any) -> Any:
    return torch_interop.resolved(values).contiguous().reshape(-1).view(torch.uint8)


class Filling(Imitator):
    def __init__(self, state: dict[str, Any], checkpoint: Checkpoint) -> None:
        check_nesting(state, "the state")
        self._loading = Loading(None, None)
        super().__init__(self._loading)
        self._name = checkpoint._name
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
        self._build = self.imitate(checkpoint._root, state) if state else lambda: None
        if self.problems:
            raise SchemaError(listing(f"{self._name} does not fit the state", self.problems))

    def imitate(self, node: Node, template: Any, path: Path = ()) -> Build:
        self.taken.add(path)
        if isinstance(template, torch.Tensor):
            self._aim(node, template, path)
            return lambda: template
        if isinstance(template, Stateful):
            self._report(path, "has a state_dict, which is used only at the top of the state")
            return lambda: template
        if isinstance(template, dict) and (isinstance(node, dict) or is_stored_record(node)):
            build = (
                self._fill_dict(node, template, path) if template else self.plan(node, ANY, path)
            )
        elif type(template) in (list, tuple) and isinstance(node, list | tuple):
            build = self._fill_sequence(node, template, path)
        elif is_record(type(template)) or not list(_torch_tensors(template)):
            build = super().imitate(node, template, path)
        else:
            self._report(path, f"expected a {type(template).__name__}, found {describe(node)}")
            return lambda: template
        return lambda: _updated(template, build(), self._updated)

    def plan(self, node: Node, hint: Hint, path: Path = ()) -> Build:
        """For what the state has no tensor for, and which is therefore loaded whole."""
        self.taken.add(path)
        if self._may_be_sharded and any(
            isinstance(each, JoinedTensor) and each.piece_count > 1 for each in tensors_of(node)
        ):
            self._report(
                path,
                "was saved in shards, but has no tensors here to say which part is this rank's; "
                "for an optimizer, use torch.distributed.checkpoint.state_dict.get_state_dict",
            )
            return lambda: None
        return super().plan(node, hint, path)

    def _fill_dict(self, node: Node, template: dict[Any, Any], path: Path) -> Build:
        stored, builds = stored_children(node) or {}, {}
        for key, child in template.items():
            inner = (*path, stored_key(key))
            if inner[-1] in stored:
                builds[key] = self.imitate(stored.pop(inner[-1]), child, inner)
            else:
                self._report(inner, "is not in the checkpoint")
        # At the top, only what is asked for is loaded. Below it, tensors may be another rank's.
        for key, child in stored.items() if path else ():
            if tensors_of(child):
                self.left.add((*path, key))
            else:
                builds[key] = self.plan(child, ANY, (*path, key))
        return lambda: like(template, [(key, build()) for key, build in builds.items()])

    def _fill_sequence(self, node: Sequence[Node], template: Sequence[Any], path: Path) -> Build:
        if len(node) != len(template):
            # A history or a queue of plain values may have any length.
            if list(_torch_tensors(template)):
                self._report(path, f"expected {len(template)} items, found {len(node)}")
                return lambda: template
            return self.plan(node, ANY, path)
        builds = [self.imitate(node[at], child, (*path, at)) for at, child in enumerate(template)]
        cls: Any = type(template)
        return lambda: cls(build() for build in builds)

    def _aim(self, node: Node, target: Any, path: Path) -> None:
        try:
            dtype, shape, shards = DType(target.dtype), tuple(target.shape), local_shards(target)
        except (TypeError, ValueError) as error:
            return self._report(path, str(error))
        if not (
            isinstance(node, StoredTensor)
            and node.shape == shape
            and dtype.kind != "packed"
            and (node.dtype == dtype or node.dtype.kind == dtype.kind == "float")
        ):
            expected = f"a {dtype} tensor of shape {shape}"
            return self._report(path, f"expected {expected}, found {describe(node)}")
        for shard in shards:
            key = torch_interop.identity(shard.values)
            first, aimed, first_path = self._targets.setdefault(key, (node, shard, path))
            if first is not node or aimed.box != shard.box:
                self._untied.append((node, shard, path, first_path))

    def carry_out(self, threads: int | None) -> None:
        direct: list[Read] = []
        indirect = []
        for tensor, shard, path in self._targets.values():
            values = shard.values
            is_plain = values.is_cpu and not (values.is_conj() or values.is_neg())
            if is_plain and values.is_contiguous() and values.dtype == tensor.dtype.torch:
                direct += reads(tensor, slices(shard.box), Tensor(values).storage)
                # Autograd must learn that values which it has saved are gone.
                torch.autograd.graph.increment_version(values)
            else:
                indirect.append((tensor, shard, path))
        with Workers(threads) as workers, torch.no_grad():
            run_reads(direct, workers)
            for tensor, shard, path in indirect:
                shard.values.copy_(_in_memory(tensor, shard, path, workers))
            for tensor, shard, path, first_path in self._untied:
                saved = _in_memory(tensor, shard, path, workers)
                if not torch.equal(_bits(saved), _bits(shard.values)):
                    raise SchemaError(
                        f"{dotted(path)!r} is tied to {dotted(first_path)!r} in the state, but "
                        f"they differ in {self._name}"
                    )
        self._loading.complete(self._build, threads=threads, progress=False, mmap=False)
