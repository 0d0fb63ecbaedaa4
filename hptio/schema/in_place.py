"""`load_into`: everything is matched first, and only then is anything changed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.derived import scalar_as_tensor
from hptio.checkpoint.filling import fill
from hptio.checkpoint.ranges import MIB, batches
from hptio.checkpoint.tree import Node, Path, dotted, is_flat, leaves, plain, tensors_of
from hptio.devices.ring import is_linked
from hptio.errors import SchemaError, listing, warn
from hptio.files.opening import open_checkpoint
from hptio.runtime.extras import require
from hptio.runtime.scratch import Scratch, allocate
from hptio.runtime.workers import Workers
from hptio.safetensors.sources import open_source
from hptio.schema.choices import is_tagged_array
from hptio.schema.decode import Build
from hptio.schema.delivery import Loading
from hptio.schema.hints import Hint
from hptio.schema.matching import Imitator, stored_children, stored_key
from hptio.schema.targets import Assign, Targets, TensorSlot, ValueSlot, is_plain
from hptio.schema.values import describe
from hptio.storage.folder import Src, StorageOptions
from hptio.tensor.frameworks import from_bytes
from hptio.tensor.interop import torch_interop


class Unmatched(NamedTuple):
    """The names that only the target has, and those of the tensors that only the file has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _nodes(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    yield path, node
    for key, child in (stored_children(node) or {}).items():
        yield from _nodes(child, (*path, key))


class _Stored:
    """A file's nodes by exact path, or else by dotted name, so that nesting may differ."""

    def __init__(self, root: Node) -> None:
        self._root, self._by_path = root, dict(_nodes(root))
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for path in self._by_path:
            self._by_name[dotted(path)].append(path)
        self._claimed: set[Path] = set()

    def claim(self, path: Path) -> list[Node]:
        """The one node for this path, or none."""
        found = [path] if path in self._by_path else self._by_name.get(dotted(path), [])
        if len(found) != 1:
            return []
        self._claimed.add(found[0])
        return [self._by_path[found[0]]]

    def unclaimed(self) -> list[str]:
        return [
            dotted(path)
            for path, leaf in leaves(self._root)
            if isinstance(leaf, StoredTensor)
            and not any(path[:length] in self._claimed for length in range(len(path) + 1))
        ]


def _are_equal(first: StoredTensor, second: StoredTensor, threads: int | None) -> bool:
    def compare(batch: list[tuple[StoredTensor, int, int]], scratch: Scratch) -> bool:
        ((_, start, size),) = batch
        return np.array_equal(first.view(start, size, scratch), second.view(start, size, scratch))

    with Workers(threads) as workers:
        return all(workers.stream(compare, batches([first], MIB)))


class _Plan:
    def __init__(
        self, targets: Targets, checkpoint: Checkpoint, strict: bool, threads: int | None
    ) -> None:
        self._stored, self._threads = _Stored(checkpoint._root), threads
        self._has_only_tensors = is_flat(checkpoint._root)
        self._loading = Loading(None, None)
        self._decoder = Imitator(self._loading, strict=strict)
        self._missing: list[str] = []
        self._tensors: list[tuple[StoredTensor, TensorSlot]] = []
        self._values: list[tuple[Assign, Build]] = []
        self.problems = self._decoder.problems
        for path, why in targets.refused.items():
            self._stored.claim(path)
            self._report(path, why)
        for tensor_slot in targets.tensors.values():
            self._match_tensor(tensor_slot)
        for value_slot in targets.values:
            self._match_value(value_slot)
        self.unmatched = Unmatched(self._missing, self._stored.unclaimed())
        if strict:
            self.problems += [f"{name!r}: is not in the file" for name in self._missing]
            self.problems += [
                f"{name!r}: is in the file, but not in the target"
                for name in self.unmatched.unexpected_keys
            ]

    def _report(self, path: Path, problem: str) -> None:
        self.problems.append(f"{dotted(path)!r}: {problem}")

    def _match_tensor(self, slot: TensorSlot) -> None:
        # Any one of a tied tensor's names will do: safetensors files leave out the others.
        found = [(path, node) for path in slot.paths for node in self._stored.claim(path)]
        if not found:
            self._missing += map(dotted, slot.paths)
        distinct = {id(node): (path, node) for path, node in found}.values()
        fitting = [
            (path, source) for path, node in distinct if (source := self._fitted(node, slot, path))
        ]
        for path, other in fitting[1:]:
            if not _are_equal(fitting[0][1], other, self._threads):
                self._report(
                    path, f"is tied to {dotted(fitting[0][0])!r} in the target, but not in the file"
                )
        if fitting:
            self._tensors.append((fitting[0][1], slot))

    def _fitted(self, node: Node, slot: TensorSlot, path: Path) -> StoredTensor | None:
        node = node.value if is_tagged_array(node) else scalar_as_tensor(node)
        if isinstance(node, StoredTensor) and node.shape == slot.shape:
            if node.dtype == slot.dtype:
                return node
            if node.dtype.kind == slot.dtype.kind == "float":
                return CastTensor(node, slot.dtype, dotted(path))
        self._report(
            path, f"expected a {slot.dtype} tensor of shape {slot.shape}, found {describe(node)}"
        )
        return None

    def _match_value(self, slot: ValueSlot) -> None:
        if not (found := self._stored.claim(slot.path)):
            if not (slot.is_plain and (self._has_only_tensors or slot.template is None)):
                self._missing.append(dotted(slot.path))
        elif slot.assign:
            node = found[0]
            if not slot.is_plain and isinstance(node, StoredTensor) and not node.framework:
                # A module's extra state, from a format that records no kind of tensor.
                build = self._decoder.plan(node, Hint(require("torch", "torch").Tensor), slot.path)
            else:
                build = self._decoder.imitate(node, slot.template, slot.path)
            self._values.append((slot.assign, build))
        elif tensors_of(found) or plain(found[0]) != stored_key(slot.template):
            self._report(slot.path, f"cannot become {describe(found[0])} in an immutable container")

    def carry_out(self, device: Any, progress: bool) -> None:
        # What can fail without touching the target comes first.
        values = self._loading.complete(
            lambda: [(assign, build()) for assign, build in self._values],
            threads=self._threads,
            progress=False,
            mmap=False,
        )
        slots = [slot for _, slot in self._tensors]
        places = _places(slots, device)
        try:
            pairs = zip((source for source, _ in self._tensors), places, strict=True)
            fill(pairs, threads=self._threads, progress=progress)
        finally:
            # Autograd must learn that values which it has saved are gone.
            if changed := [slot.tensor for slot in slots if slot.is_torch and not slot.is_meta]:
                require("torch", "torch").autograd.graph.increment_version(changed)
        for slot, place in zip(slots, places, strict=True):
            if slot.is_meta:
                _materialise(slot.tensor, place.to(device))
            elif place is not slot.tensor:
                slot.tensor.detach().copy_(place)
        for assign, value in values:
            assign(value)


def _places(slots: list[TensorSlot], device: Any) -> list[Any]:
    """For each slot, the memory to read into: its own wherever that can be reached."""
    places, on_host = [slot.tensor for slot in slots], []
    for number, slot in enumerate(slots):
        if slot.is_meta and is_linked(device):
            places[number] = torch_interop.empty(slot.dtype, slot.shape, device)
        elif slot.is_torch and not (slot.tensor.is_cpu or is_linked(slot.tensor.device)):
            on_host.append((number, slot))
    buffers = allocate([slot.dtype.nbytes(slot.shape) for _, slot in on_host])
    for (number, slot), buffer in zip(on_host, buffers, strict=True):
        places[number] = from_bytes(buffer, slot.dtype, slot.shape, "torch", None)
    return places


def _materialise(meta: Any, values: Any) -> None:
    """The object stays the same one, so ties hold, and so does an optimizer that was given it."""
    # The last step of torch.utils.swap_tensors, which itself refuses the weights of an RNN, since
    # that keeps weak references to them.
    new = values.detach().requires_grad_(meta.requires_grad)
    require("torch", "torch")._C._swap_tensor_impl(meta, new)


def load_into(
    target: Any,
    src: Src | Mapping[Any, Any],
    *,
    strict: bool = True,
    device: Any = "cpu",
    base: Src | None = None,
    verify: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Unmatched:
    """Fill a `torch.nn.Module`, or a tree of tensors and modules, in place.

    One `SchemaError` lists every mismatch before anything is changed. Without `strict`, names that
    only one side has are returned instead. Floating tensors are cast to the target's dtype, and
    those on the meta device get memory on `device`. A damaged file leaves the target partly filled.
    """
    if isinstance(src, Mapping) and not is_plain(src):
        # They might be the target's own, and be overwritten before they are read.
        raise TypeError("expected a checkpoint or a part of its .tree, found tensors in memory")
    targets = Targets(target)
    with (
        open_source(src, verify)
        if isinstance(src, Mapping)
        else open_checkpoint(src, base=base, verify=verify, storage_options=storage_options)
    ) as checkpoint:
        plan = _Plan(targets, checkpoint, strict, threads)
        if plan.problems:
            raise SchemaError(listing(f"{checkpoint._name} does not fit the target", plan.problems))
        plan.carry_out(device, progress)
    if targets.unsaved:
        names = ", ".join(map(repr, targets.unsaved))
        warn(f"no checkpoint holds the buffers {names}, so they are still on the meta device")
    return plan.unmatched
