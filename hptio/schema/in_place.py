"""`load_into`: everything is matched first, and only then is anything changed."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.blocks import all_same_bits
from hptio.checkpoint.computed import CastTensor, read_through
from hptio.checkpoint.tree import Node, Path, by_name, dotted, is_flat, leaves, plain, tensors_of
from hptio.errors import losses_in, warn
from hptio.folders.options import LoadOptions
from hptio.formats.outline import Outline
from hptio.gpu.ring import is_linked
from hptio.runtime.extras import require
from hptio.runtime.scratch import allocate
from hptio.schema.builders import TensorBuilder
from hptio.schema.children import stored_children, stored_key
from hptio.schema.decode import Build
from hptio.schema.hints import Hint
from hptio.schema.matching import Matcher, as_key_for
from hptio.schema.modules import give_memory
from hptio.schema.patching import Filling
from hptio.schema.targets import ArraySlot, Assign, Targets, TensorSlot, ValueSlot
from hptio.schema.values import describe
from hptio.tensor import DType
from hptio.tensor.frameworks import from_bytes
from hptio.tensor.interop import jax_interop, torch_interop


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
        self._by_name = by_name([(path, path) for path in self._by_path])
        self._claimed: set[Path] = set()

    def claim(self, path: Path) -> list[Node]:
        """The one node for this path, or none."""
        found = path if path in self._by_path else self._by_name.get(dotted(path))
        if found is None:
            return []
        self._claimed.add(found)
        return [self._by_path[found]]

    def unclaimed(self) -> list[str]:
        return [
            dotted(path)
            for path, leaf in leaves(self._root)
            if isinstance(leaf, StoredTensor)
            and not any(path[:length] in self._claimed for length in range(len(path) + 1))
        ]


class InPlace(Matcher):
    """Targets are looked up by name, so that a module's dotted keys fit a nested file."""

    def __init__(self, targets: Targets, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._builder: TensorBuilder = TensorBuilder(LoadOptions(threads=options.threads))
        super().__init__(self._builder, strict=options.strict)
        outline = Outline.of(checkpoint, checkpoint.root)
        root = outline.tree() or outline.by_name() if outline else checkpoint.root
        self._stored, self._options = _Stored(root), options
        self._has_only_tensors, self._unsaved = is_flat(root), targets.unsaved
        self._cast, self._finishers = targets.cast, targets.finishers
        self._missing: list[str] = []
        self._tensors: list[tuple[StoredTensor, TensorSlot]] = []
        self._values: list[tuple[Assign, Build]] = []
        for path, why in targets.refused.items():
            self._stored.claim(path)
            self.report(path, why)
        for tensor_slot in targets.tensors.values():
            self._match_slot(tensor_slot)
        for array_slot in targets.arrays:
            self._match_array(array_slot)
        for value_slot in targets.values:
            self._match_value(value_slot)
        self._unmatched = Unmatched(self._missing, self._stored.unclaimed())
        if options.strict:
            self.problems += [f"{name!r}: is not in the file" for name in self._missing]
            self.problems += [
                f"{name!r}: is in the file, but not in the target"
                for name in self._unmatched.unexpected_keys
            ]
        self.refuse_problems(f"{checkpoint.name} does not fit the target")

    def _match_slot(self, slot: TensorSlot) -> None:
        # Any one of a tied tensor's names will do: safetensors files leave out the others.
        found = [(path, node) for path in slot.paths for node in self._stored.claim(path)]
        if not found:
            self._missing += map(dotted, slot.paths)
        fitting = {
            path: self._as_dtype(each, slot.dtype, path)
            for path, node in {id(node): (path, node) for path, node in found}.values()
            if (each := self.source_for(node, slot.dtype, slot.shape, path))
        }
        if fitting:
            (first_path, first), *others = fitting.items()
            self._tensors.append((first, slot))
            if all(getattr(node, "dtype", None) != slot.dtype for _, node in found):
                self._cast.add(id(slot.tensor))
            for path, other in others:
                if not all_same_bits([(first, other)], self._options.threads):
                    tie = dotted(first_path)
                    self.report(path, f"is tied to {tie!r} in the target, but not in the file")

    def _as_dtype(self, tensor: StoredTensor, dtype: DType, path: Path) -> StoredTensor:
        if tensor.dtype == dtype:
            return tensor
        return CastTensor(tensor, dtype, dotted(path), self._options.allow)

    def _match_array(self, slot: ArraySlot) -> None:
        if not (found := self._stored.claim(slot.path)):
            self._missing.append(dotted(slot.path))
            return
        node, template = as_key_for(found[0], slot.template), slot.template
        if not jax_interop.is_key(template):
            dtype = DType(template.dtype)
            if not (source := self.source_for(node, dtype, tuple(template.shape), slot.path)):
                return
            node = node if source.dtype == dtype else self._as_dtype(source, dtype, slot.path)
        self._values.append((slot.assign, self.match(node, template, slot.path)))

    def _match_value(self, slot: ValueSlot) -> None:
        if not (found := self._stored.claim(slot.path)):
            may_lack = slot.is_optional or self._has_only_tensors or slot.template is None
            if not (slot.is_plain and may_lack):
                self._missing.append(dotted(slot.path))
        elif slot.assign:
            node = found[0]
            if not slot.is_plain and isinstance(node, StoredTensor) and not node.framework:
                # A module's extra state, from a format that records no kind of tensor.
                build = self.plan(node, Hint(require("torch", "torch").Tensor), slot.path)
            else:
                build = self.match(node, slot.template, slot.path)
            self._values.append((slot.assign, build))
        elif tensors_of(found) or plain(found[0]) != stored_key(slot.template):
            self.report(slot.path, f"cannot become {describe(found[0])} in an immutable container")

    def _check_casts(self) -> None:
        """Read the tensors that are likely to overflow, so that a refusal changes nothing."""
        if "overflow" in losses_in(self._options.allow):
            return
        casts = [t for t, _ in self._tensors if isinstance(t, CastTensor) and t.narrows_range]
        # Meta tensors get their values only once all has been read.
        if casts and not all(slot.is_meta for _, slot in self._tensors):
            with self._options.workers("Checking") as workers:
                read_through(casts, workers)

    def carry_out(self) -> Unmatched:
        # What can fail without touching the target comes first.
        values = self._builder.complete(lambda: [(assign, make()) for assign, make in self._values])
        self._check_casts()
        device = self._options.device
        slots = [slot for _, slot in self._tensors]
        places = _places(slots, device)
        pairs = zip((source for source, _ in self._tensors), places, strict=True)
        filling = Filling(pairs, self._options)
        try:
            filling.carry_out()
        finally:
            # Autograd must learn that values which it has saved are gone.
            if changed := [slot.tensor for slot in slots if slot.is_torch and not slot.is_meta]:
                require("torch", "torch").autograd.graph.increment_version(changed)
        for slot, place in zip(slots, places, strict=True):
            if slot.is_meta:
                give_memory(slot.tensor, place.to(device), slot.tensor.requires_grad)
            elif place is not slot.tensor:
                slot.tensor.detach().copy_(place)
        for assign, value in values:
            assign(value)
        for finish in self._finishers:
            finish()
        if names := ", ".join(map(repr, self._unsaved)):
            warn(f"no checkpoint holds the buffers {names}, so they are still on the meta device")
        return self._unmatched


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
