"""`load_into`: finds what can be filled in an object, matches it all, and only then changes it."""

import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import CastTensor, check_readable
from hptio.checkpoint.scan import all_same_bits
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import (
    Node,
    Path,
    dotted,
    index_by_name,
    is_flat,
    leaves,
    tensors_of,
    to_plain,
)
from hptio.errors import parse_allow, warn
from hptio.folders.options import LoadOptions
from hptio.formats.common.rearranged import RangeCache, ViewTensor
from hptio.formats.outline import Outline
from hptio.gpu.ring import has_staging_ring
from hptio.runtime import limits
from hptio.runtime.lazy import require
from hptio.runtime.memory import allocate
from hptio.schema import custom, modules, records
from hptio.schema.builders import TensorBuilder
from hptio.schema.decode import Build
from hptio.schema.hints import ANY, Hint
from hptio.schema.matching import ABSENT, Matcher, as_key_for
from hptio.schema.patching import FillPlan
from hptio.schema.records import children_of, stored_children, stored_key, tensor_class
from hptio.schema.values import describe
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Shape
from hptio.tensor.frameworks import framework_of, from_bytes, memory_key
from hptio.tensor.interop import jax_interop, torch_interop

Assign = Callable[[Any], object]


@dataclass
class TensorSlot:
    """A tensor of the target, whose memory is filled."""

    tensor: Any
    dtype: DType
    shape: Shape
    #: Several for a tied tensor.
    paths: list[Path]
    #: For a `DTensor`: where this rank's part lies. `tensor` is that part, and `shape` the whole's.
    shard: tuple[slice, ...] | None = None
    #: The `DTensor`. It is kept, since ties are found by its id, which a new one could reuse.
    whole: Any = None

    @property
    def local_shape(self) -> Shape:
        return self.shape if self.shard is None else tuple(self.tensor.shape)

    @property
    def is_torch(self) -> bool:
        return framework_of(type(self.tensor)) == "torch"

    @property
    def is_meta(self) -> bool:
        return self.is_torch and bool(self.tensor.is_meta)


@dataclass
class ValueSlot:
    """A part of the target that is loaded as a new value, and then assigned."""

    path: Path
    template: Any
    #: None inside an immutable container.
    assign: Assign | None
    #: Whether it is only plain values, which a flat format leaves out.
    is_plain: bool = False
    #: Whether a file may lack it, as a state dict lacks the fields of its module.
    is_optional: bool = False


@dataclass
class ArraySlot:
    """A JAX array in a model. It cannot be changed, so a new one takes its place."""

    path: Path
    template: Any
    assign: Assign


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "load_state_dict") and type(value) not in custom.BY_CLASS


def has_nothing_to_fill(value: Any, depth: int = 0) -> bool:
    """Whether a value holds no tensor in memory, and nothing with a state dict."""
    parts = records.walk(value, "the target", depth)
    return not any(tensor_class(modules.unbox(part)) or _is_stateful(part) for part in parts)


def refuse_source_in_memory(src: Any) -> None:
    """Refuse tensors in memory as a source: they might be the target's own, and be overwritten."""
    if isinstance(src, Mapping) and not has_nothing_to_fill(src):
        raise TypeError("expected a checkpoint or a part of its .tree, found tensors in memory")


def _setter(
    parent: Any, children: dict[Any, Any], assign: Assign | None
) -> Callable[[Any, Any], object] | None:
    """A function that sets a child by its key, or None if the parent cannot be changed.

    A tuple is replaced as a whole, through `assign`.
    """
    if isinstance(parent, MutableMapping | list):
        return partial(operator.setitem, parent)
    if modules.is_equinox_module(type(parent)):
        return partial(modules.set_equinox_field, parent)
    if not isinstance(parent, tuple):
        return partial(object.__setattr__, parent) if records.is_record(type(parent)) else None
    if assign is None:
        return None

    def set_item(key: Any, value: Any) -> None:
        children[key] = value
        assign(tuple.__new__(type(parent), children.values()))

    return set_item


def overlaps_itself(shape: Shape, strides: Shape) -> bool:
    """Whether several elements of a strided tensor may share memory."""
    reach = 0
    for step, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and step <= reach:
            return True
        reach += step * (length - 1)
    return False


def _writable_layout(value: Any) -> tuple[Hashable, DType, Shape]:
    """A tensor's identity, dtype and shape. Raises `TypeError` or `ValueError` if unwritable."""
    framework = framework_of(type(value))
    if framework in ("jax", None):
        raise TypeError("a JAX array cannot be changed; use hptio.load(src, template)")
    if framework == "torch":
        if sys.modules["torch"].nn.parameter.is_lazy(value):
            raise TypeError("it has no shape yet; run the lazy module once")
        dtype, shape = torch_interop.dtype_and_shape(value)
        if value.is_meta:
            torch_interop.check_plain(value)
            return id(value), dtype, shape
        torch_interop.check_dense(value)
        held, strides = tuple(value.shape), value.stride()
        writable = not (value.is_conj() or value.is_neg() or value._is_zerotensor())
    else:
        tensor = Tensor(value)
        dtype, shape = tensor.dtype, tensor.shape
        held, strides = tensor.storage.shape, tensor.storage.strides
        writable = tensor.storage.flags.writeable
    if 0 in shape:
        return id(value), dtype, shape
    if not writable or overlaps_itself(held, strides):
        raise TypeError("it is read-only, broadcast, overlapping or a lazy view; pass a copy")
    return memory_key(value, framework), dtype, shape


def _is_dtensor(value: Any) -> bool:
    library = sys.modules.get("torch.distributed.tensor")
    return library is not None and isinstance(value, library.DTensor)


def _shard_slot(tensor: Any) -> TensorSlot:
    """The slot for this rank's part of a `DTensor`. Raises `TypeError` or `ValueError`."""
    from hptio.tensor.interop.torch_shards import box_slices, local_shards

    if tensor.is_meta:
        raise TypeError("it is sharded and on the meta device; call the module's to_empty first")
    if shards := local_shards(tensor):
        index, part = box_slices(shards[0].box), shards[0].values
    else:
        index, part = (slice(0),), tensor.to_local().new_empty(0, *tensor.shape[1:])
    return TensorSlot(part, DType(part.dtype), tuple(tensor.shape), [], index, tensor)


def _memory_of(tensor: Any) -> Any:
    """An object that is the same for all views of one torch storage."""
    try:
        return (tensor.to_local() if _is_dtensor(tensor) else tensor).untyped_storage()
    except (RuntimeError, ValueError):  # Wrappers and lazy tensors have no storage.
        return id(tensor)


class Targets:
    """All that can be filled or assigned in a caller's object."""

    def __init__(self, root: Any) -> None:
        self.tensors: dict[Hashable, TensorSlot] = {}
        self.values: list[ValueSlot] = []
        self.arrays: list[ArraySlot] = []
        #: To be called once all values have been assigned.
        self.finishers: list[Callable[[], object]] = []
        #: Buffers on the meta device that no state dict holds.
        self.unsaved: list[str] = []
        #: Why a part cannot be filled, by its path.
        self.refused: dict[Path, str] = {}
        #: The ids of the tensors whose dtype is not the file's, once they have been matched.
        self.cast: set[int] = set()
        if not (framework_of(type(root)) or _is_stateful(root) or children_of(root) is not None):
            raise TypeError(
                f"load_into fills a module or a tree of tensors, not a {type(root).__name__}"
            )
        self._add(root, (), None)

    def _add(self, value: Any, path: Path, assign: Assign | None, in_model: bool = False) -> None:
        """Add the slots for a value, which `assign` can replace in its parent.

        JAX arrays are replaced only inside a model. Elsewhere the caller may hold the old ones.
        """
        if modules.is_nnx_variable(value):
            self._add(modules.unbox(value), path, partial(modules.set_variable, value), True)
        elif cls := tensor_class(value):
            if in_model and assign and framework_of(cls) == "jax":
                self.arrays.append(ArraySlot(path, value, assign))
            else:
                self._add_tensor(value, path)
        elif modules.is_module(type(value)):
            self._add_module(value, path)
        elif modules.is_optimizer(value):
            load_state = partial(modules.load_optimizer_state, value, self.cast)
            self.values.append(ValueSlot(path, None, load_state))
        elif _is_stateful(value):
            self.values.append(ValueSlot(path, None, value.load_state_dict))
        else:
            self._add_container(value, path, assign, in_model)

    def _add_container(self, value: Any, path: Path, assign: Assign | None, in_model: bool) -> None:
        """Add the slots for a container's parts, or one slot for a value that is all plain."""
        children = children_of(value)
        if children is None or (assign and has_nothing_to_fill(value, len(path))):
            self.values.append(ValueSlot(path, value, assign, is_plain=True, is_optional=in_model))
            return
        limits.NESTING.check(len(path), "the target")
        setter = _setter(value, children, assign)
        in_model = in_model or modules.is_equinox_module(type(value))
        for key, child in children.items():
            assign_child = partial(setter, key) if setter else None
            self._add(child, (*path, stored_key(key)), assign_child, in_model)

    def _add_module(self, module: Any, path: Path) -> None:
        state = modules.state_of(module)
        if modules.is_torch_module(type(module)):
            self._add_torch_state(module, state, path)
        else:
            self._add(state, path, None, True)
            self.finishers.append(partial(modules.set_state, module, state))
        if records.is_record(type(module)):
            in_state = {name.partition(".")[0] for name in state}
            for name, child, _ in records.saved_fields(module, ANY):
                if name.partition(".")[0] not in in_state:
                    self._add(child, (*path, name), partial(setattr, module, name), True)

    def _add_tensor(self, tensor: Any, path: Path) -> None:
        key: Hashable
        try:
            if _is_dtensor(tensor):
                key, slot = id(tensor), _shard_slot(tensor)
            else:
                key, dtype, shape = _writable_layout(tensor)
                slot = TensorSlot(tensor, dtype, shape, [])
        except (TypeError, ValueError) as error:
            self.refused[path] = str(error)
        else:
            self.tensors.setdefault(key, slot).paths.append(path)

    def _add_torch_state(self, module: Any, state: dict[str, Any], path: Path) -> None:
        skipped = records.skipped_names(type(module))
        owners = {
            f"{name}.{modules.EXTRA_STATE}".removeprefix("."): owner
            for name, owner in module.named_modules(remove_duplicate=False)
        }
        own = [*module.parameters(), *module.buffers()]
        objects, memory = set(map(id, own)), set(map(_memory_of, own))
        for name, value in state.items():
            if name.partition(".")[0] in skipped:
                continue
            if name in owners:
                self.values.append(ValueSlot((*path, name), None, owners[name].set_extra_state))
            elif id(value) in objects or (
                framework_of(type(value)) == "torch"
                and not value.is_meta
                and _memory_of(value) in memory
            ):
                self._add_tensor(value, (*path, name))
            else:
                # Filling what a state-dict hook has computed would leave the module as it was.
                self.refused[*path, name] = "it is not a parameter or buffer; use load_state_dict"
        saved = set(map(id, state.values()))
        self.unsaved += [
            dotted((*path, name))
            for name, buffer in module.named_buffers()
            if buffer.is_meta and id(buffer) not in saved
        ]


class _StoredIndex:
    """Looks up a file's nodes by exact path, or else by dotted name, and notes which were taken."""

    def __init__(self, root: Node) -> None:
        self._root, self._by_path = root, dict(_nodes(root))
        self._by_name = index_by_name([(path, path) for path in self._by_path])
        self._taken: set[Path] = set()

    def take(self, path: Path) -> Node:
        """The node for a path of the target, or `ABSENT`."""
        found = path if path in self._by_path else self._by_name.get(dotted(path))
        if found is None:
            return ABSENT
        self._taken.add(found)
        return self._by_path[found]

    def unmatched_names(self) -> list[str]:
        """Name the tensors that were not taken, by themselves or with a container."""
        return [
            dotted(path)
            for path, leaf in leaves(self._root)
            if isinstance(leaf, StoredTensor)
            and not any(path[:length] in self._taken for length in range(len(path) + 1))
        ]


def _nodes(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yield every node of a tree with its path, the containers too."""
    yield path, node
    for key, child in (stored_children(node) or {}).items():
        yield from _nodes(child, (*path, key))


class Unmatched(NamedTuple):
    """The names that only the target has, and those of the tensors that only the file has."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class InPlaceLoad(Matcher):
    """One `load_into`. Making it checks everything and raises `SchemaError`; `run` then fills.

    Each slot is looked up by name, so that a module's dotted keys also fit a nested file.
    """

    def __init__(self, targets: Targets, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._builder: TensorBuilder = TensorBuilder(LoadOptions(threads=options.threads))
        super().__init__(self._builder, strict=options.strict)
        root = checkpoint.root
        if outline := Outline.of(checkpoint, root):
            root = outline.tree() or outline.by_name()
        self._targets, self._stored, self._options = targets, _StoredIndex(root), options
        self._has_only_tensors, self._cache = is_flat(root), RangeCache()
        self._missing: list[str] = []
        self._tensors: list[tuple[StoredTensor, TensorSlot]] = []
        self._values: list[tuple[Assign, Build]] = []

        for path, why in targets.refused.items():
            self._stored.take(path)
            self.report(path, why)
        for tensor_slot in targets.tensors.values():
            self._match_slot(tensor_slot)
        for array_slot in targets.arrays:
            self._match_array(array_slot)
        for value_slot in targets.values:
            self._match_value(value_slot)

        unexpected = self._stored.unmatched_names()
        self._unmatched = Unmatched(self._missing, unexpected)
        if options.strict:
            self.problems += [f"{name!r}: is not in the file" for name in self._missing]
            self.problems += [f"{n!r}: is in the file, but not in the target" for n in unexpected]
        self.refuse_problems(f"{checkpoint.name} does not fit the target")

    def _match_slot(self, slot: TensorSlot) -> None:
        # Any one of a tied tensor's names will do: safetensors files leave out the others.
        found: dict[int, tuple[Path, Node]] = {}
        for path in slot.paths:
            if (node := self._stored.take(path)) is not ABSENT:
                found[id(node)] = path, node
        if not found:
            self._missing += map(dotted, slot.paths)
        sources = []
        for path, node in found.values():
            if source := self.source_for(node, slot.dtype, slot.shape, path):
                if slot.shard is not None:
                    selection = Selection.everything(source.shape).select(slot.shard)
                    source = ViewTensor(source, selection, selection.shape, self._cache)
                sources.append((path, self._as_dtype(source, slot.dtype, path)))
        if not sources:
            return
        (first_path, first), *others = sources
        self._tensors.append((first, slot))
        if all(getattr(node, "dtype", None) != slot.dtype for _, node in found.values()):
            self._targets.cast.add(id(slot.tensor))
        for path, other in others:
            if not all_same_bits([(first, other)], self._options.threads):
                tie = dotted(first_path)
                self.report(path, f"is tied to {tie!r} in the target, but not in the file")

    def _as_dtype(self, tensor: StoredTensor, dtype: DType, path: Path) -> StoredTensor:
        if tensor.dtype == dtype:
            return tensor
        return CastTensor(tensor, dtype, dotted(path), self._options.allow)

    def _match_array(self, slot: ArraySlot) -> None:
        if (node := self._stored.take(slot.path)) is ABSENT:
            self._missing.append(dotted(slot.path))
            return
        node, template = as_key_for(node, slot.template), slot.template
        if not jax_interop.is_key(template):
            dtype = DType(template.dtype)
            if not (source := self.source_for(node, dtype, tuple(template.shape), slot.path)):
                return
            node = node if source.dtype == dtype else self._as_dtype(source, dtype, slot.path)
        self._values.append((slot.assign, self.match(node, template, slot.path)))

    def _match_value(self, slot: ValueSlot) -> None:
        if (node := self._stored.take(slot.path)) is ABSENT:
            may_lack = slot.is_optional or self._has_only_tensors or slot.template is None
            if not (slot.is_plain and may_lack):
                self._missing.append(dotted(slot.path))
        elif slot.assign:
            if not slot.is_plain and isinstance(node, StoredTensor) and not node.framework:
                # A module's extra state, from a format that records no kind of tensor.
                build = self.plan(node, Hint(require("torch", "torch").Tensor), slot.path)
            else:
                build = self.match(node, slot.template, slot.path)
            self._values.append((slot.assign, build))
        elif tensors_of(node) or to_plain(node) != stored_key(slot.template):
            self.report(slot.path, f"cannot become {describe(node)} in an immutable container")

    def _check_casts(self) -> None:
        """Read the tensors that are likely to overflow, so that a refusal changes nothing."""
        if "overflow" in parse_allow(self._options.allow):
            return
        casts = [t for t, _ in self._tensors if isinstance(t, CastTensor) and t.narrows_range]
        # Meta tensors get their values only once all has been read.
        if casts and not all(slot.is_meta for _, slot in self._tensors):
            with self._options.workers("Checking") as workers:
                check_readable(casts, workers)

    def run(self) -> Unmatched:
        """Fill the target."""
        # What can fail without touching the target comes first.
        values = self._builder.complete(lambda: [(assign, make()) for assign, make in self._values])
        self._check_casts()
        device = self._options.device
        slots = [slot for _, slot in self._tensors]
        destinations = _destinations(slots, device)
        pairs = zip((source for source, _ in self._tensors), destinations, strict=True)
        plan = FillPlan(pairs, self._options)
        try:
            plan.run()
        finally:
            # Autograd must learn that values which it has saved are gone.
            if changed := [slot.tensor for slot in slots if slot.is_torch and not slot.is_meta]:
                require("torch", "torch").autograd.graph.increment_version(changed)
        for slot, destination in zip(slots, destinations, strict=True):
            if slot.is_meta:
                modules.replace_data(slot.tensor, destination.to(device), slot.tensor.requires_grad)
            elif destination is not slot.tensor:
                slot.tensor.detach().copy_(destination)
        for assign, value in values:
            assign(value)
        for finish in self._targets.finishers:
            finish()
        if names := ", ".join(map(repr, self._targets.unsaved)):
            warn(f"no checkpoint holds the buffers {names}, so they are still on the meta device")
        return self._unmatched


def _destinations(slots: list[TensorSlot], device: Any) -> list[Any]:
    """For each slot, the memory to read into: its own if possible, or else a new tensor."""
    destinations, on_host = [slot.tensor for slot in slots], []
    for number, slot in enumerate(slots):
        if slot.is_meta and has_staging_ring(device):
            destinations[number] = torch_interop.empty(slot.dtype, slot.shape, device)
        elif slot.is_torch and not (slot.tensor.is_cpu or has_staging_ring(slot.tensor.device)):
            on_host.append((number, slot))
    buffers = allocate([slot.dtype.nbytes(slot.local_shape) for _, slot in on_host])
    for (number, slot), buffer in zip(on_host, buffers, strict=True):
        destinations[number] = from_bytes(buffer, slot.dtype, slot.local_shape, "torch", None)
    return destinations
