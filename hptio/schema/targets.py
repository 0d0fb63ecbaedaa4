"""What `load_into` can fill in a caller's object."""

import operator
import sys
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from hptio.checkpoint.tree import Path, dotted
from hptio.runtime import limits
from hptio.schema import custom, equinox, flax, modules, records
from hptio.schema.children import children_of, stored_key, tensor_class
from hptio.schema.hints import ANY
from hptio.schema.optimizers import is_optimizer, load_state
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Shape
from hptio.tensor.frameworks import framework_of, identity
from hptio.tensor.interop import torch_interop

Assign = Callable[[Any], object]


@dataclass
class TensorSlot:
    tensor: Any
    dtype: DType
    shape: Shape
    #: Several for a tied tensor.
    paths: list[Path]

    @property
    def is_torch(self) -> bool:
        return framework_of(type(self.tensor)) == "torch"

    @property
    def is_meta(self) -> bool:
        return self.is_torch and bool(self.tensor.is_meta)


@dataclass
class ValueSlot:
    """A part that is loaded whole and then handed over."""

    path: Path
    template: Any
    #: None where the place cannot be changed.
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


def is_plain(value: Any, depth: int = 0) -> bool:
    """Whether nothing in it could be filled in place."""
    limits.NESTING.check(depth, "the target")
    if tensor_class(flax.unboxed(value)) or _is_stateful(value):
        return False
    return all(is_plain(child, depth + 1) for child in (children_of(value) or {}).values())


def _setter(
    parent: Any, children: dict[Any, Any], assign: Assign | None
) -> Callable[[Any, Any], object] | None:
    """Sets a child by its key. A tuple is made anew, so that takes a way to `assign` it."""
    if isinstance(parent, MutableMapping | list):
        return partial(operator.setitem, parent)
    if equinox.is_module(type(parent)):
        return partial(equinox.put, parent)
    if not isinstance(parent, tuple):
        return partial(object.__setattr__, parent) if records.is_record(type(parent)) else None
    if assign is None:
        return None

    def set_item(key: Any, value: Any) -> None:
        children[key] = value
        assign(tuple.__new__(type(parent), children.values()))

    return set_item


def overlaps_itself(shape: Shape, strides: Shape) -> bool:
    reach = 0
    for step, length in sorted(zip(map(abs, strides), shape, strict=True)):
        if length > 1 and step <= reach:
            return True
        reach += step * (length - 1)
    return False


def _writable_layout(value: Any) -> tuple[Hashable, DType, Shape]:
    """Its identity, dtype and shape. Raises `TypeError` or `ValueError` if it cannot be filled."""
    framework = framework_of(type(value))
    if framework in ("jax", None):
        raise TypeError("a JAX array cannot be changed; use hptio.load(src, template)")
    if framework == "torch":
        if sys.modules["torch"].nn.parameter.is_lazy(value):
            raise TypeError("it has no shape yet; run the lazy module once")
        dtype, shape = torch_interop.layout(value)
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
    return identity(value, framework), dtype, shape


def _memory_of(tensor: Any) -> Any:
    """Views of one storage share its Python object. Wrappers and lazy tensors have no storage."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        return id(tensor)


class Targets:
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
        """Inside a JAX model, arrays are replaced. Elsewhere the caller may hold the old ones."""
        if flax.is_variable(value):
            self._add(flax.unboxed(value), path, partial(flax.put, value), True)
        elif cls := tensor_class(value):
            if in_model and assign and framework_of(cls) == "jax":
                self.arrays.append(ArraySlot(path, value, assign))
            else:
                self._add_tensor(value, path)
        elif modules.is_module(type(value)):
            self._add_module(value, path)
        elif is_optimizer(value):
            self.values.append(ValueSlot(path, None, partial(load_state, value, self.cast)))
        elif _is_stateful(value):
            self.values.append(ValueSlot(path, None, value.load_state_dict))
        elif (children := children_of(value)) is None or (assign and is_plain(value, len(path))):
            self.values.append(ValueSlot(path, value, assign, True, in_model))
        else:
            limits.NESTING.check(len(path), "the target")
            setter = _setter(value, children, assign)
            in_model = in_model or equinox.is_module(type(value))
            for key, child in children.items():
                at, put = (*path, stored_key(key)), partial(setter, key) if setter else None
                self._add(child, at, put, in_model)

    def _add_module(self, module: Any, path: Path) -> None:
        state = modules.state_of(module)
        if modules.is_torch(type(module)):
            self._add_torch_state(module, state, path)
        else:
            self._add(state, path, None, True)
            self.finishers.append(partial(modules.give_state, module, state))
        if records.is_record(type(module)):
            in_state = {name.partition(".")[0] for name in state}
            for name, child, _ in records.saved_fields(module, ANY):
                if name.partition(".")[0] not in in_state:
                    self._add(child, (*path, name), partial(setattr, module, name), True)

    def _add_tensor(self, tensor: Any, path: Path) -> None:
        try:
            key, dtype, shape = _writable_layout(tensor)
        except (TypeError, ValueError) as error:
            self.refused[path] = str(error)
        else:
            self.tensors.setdefault(key, TensorSlot(tensor, dtype, shape, [])).paths.append(path)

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
                self.refused[*path, name] = "it is no parameter or buffer; use load_state_dict"
        saved = set(map(id, state.values()))
        self.unsaved += [
            dotted((*path, name))
            for name, buffer in module.named_buffers()
            if buffer.is_meta and id(buffer) not in saved
        ]
