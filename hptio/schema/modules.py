"""Objects that are saved as their state: torch and NNX modules, optimizers and their like."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from hptio.errors import SchemaError, listing
from hptio.schema import custom, flax

EXTRA_STATE = "_extra_state"
#: Within one load, the tensor of a module that took each loaded one: as a parameter, or not.
Holders: TypeAlias = dict[tuple[Any, bool], Any]


class State(NamedTuple):
    """What a file holds for a module that a constructor has yet to make."""

    values: Any


def is_subclass(cls: Any, library: str, name: str) -> bool:
    """Whether `cls` derives from a library's class. The library is not imported."""
    base = getattr(sys.modules.get(library), name, None)
    return base is not None and isinstance(cls, type) and issubclass(cls, base)


def is_torch(cls: Any) -> bool:
    return is_subclass(cls, "torch.nn", "Module")


def is_nnx(cls: Any) -> bool:
    """Whether it is an NNX module, optimizer or stream of keys."""
    return is_subclass(cls, "flax.nnx", "Pytree") or is_subclass(cls, "flax.nnx", "Module")


def is_equinox_state(cls: Any) -> bool:
    return is_subclass(cls, "equinox.nn", "State")


def _is_module(cls: Any) -> bool:
    return is_torch(cls) or is_nnx(cls) or is_equinox_state(cls)


#: Whether a class's state is a tree of tensors, whose names and shapes an instance shows.
is_module: Callable[[Any], bool] = lru_cache(maxsize=1024)(_is_module)


def has_state_dict(cls: Any) -> bool:
    return hasattr(cls, "load_state_dict") and cls not in custom.BY_CLASS


def state_of(value: Any) -> Any:
    """The state of a module, or of anything with a state dict. No tensor is copied."""
    if is_nnx(cls := type(value)):
        return sys.modules["flax.nnx"].state(value)
    if is_equinox_state(cls):
        return dict(zip(*reversed(value.tree_flatten()), strict=True))
    return value.state_dict(keep_vars=True) if is_torch(cls) else value.state_dict()


def with_state(template: Any, state: Mapping[Any, Any], holders: Holders | None = None) -> Any:
    """A module like the template, with this state."""
    if is_equinox_state(cls := type(template)):
        _, keys = template.tree_flatten()
        return cls.tree_unflatten(keys, [state[key] for key in keys])
    module = sys.modules["flax.nnx"].clone(template) if is_nnx(cls) else copy.deepcopy(template)
    give_state(module, state, holders)
    return module


def give_state(module: Any, state: Any, holders: Holders | None = None) -> None:
    """Make a module equal to the saved one, in dtypes and ties too. It keeps the tensors."""
    if is_equinox_state(cls := type(module)):
        vars(module).update(vars(with_state(module, state)))
        return
    if not is_module(cls):
        module.load_state_dict(state)
        return
    own = state_of(module)
    _check_fit(cls, dict(_shapes(own)), dict(_shapes(state)))
    if is_nnx(cls):
        sys.modules["flax.nnx"].update(module, state)
        return
    torch, taken = sys.modules["torch"], dict[int, str]()
    held = set(map(id, [*module.parameters(), *module.buffers()]))
    holders, ties = {} if holders is None else holders, {}
    for name, old in own.items():
        new = state.get(name)
        if id(old) not in held:
            own[name] = new
        elif (first := taken.setdefault(id(old), name)) == name:
            is_trained = isinstance(new, torch.nn.Parameter) and isinstance(old, type(new))
            give_memory(old, new, (new if is_trained else old).requires_grad)
            holder = holders.setdefault((new, isinstance(old, torch.nn.Parameter)), old)
            if holder is not old:
                ties[id(old)] = holder
        elif new is not state[first] and not torch.equal(new, state[first]):
            raise SchemaError(f"{cls.__name__} ties {name!r} to {first!r}, but the file does not")
    # For the extra state and the hooks. A tensor is not copied onto itself.
    module.load_state_dict(own)
    # Two parameters on one memory would each get a part of the gradient, and a step of their own.
    for layer in module.modules() if ties else ():
        for name, old in (layer._parameters | layer._buffers).items():
            if id(old) in ties:
                setattr(layer, name, ties[id(old)])


def give_memory(tensor: Any, values: Any, requires_grad: bool) -> None:
    """Put other values behind a torch tensor. It stays one object, so ties and optimizers hold."""
    # The last step of torch.utils.swap_tensors, which itself refuses the weights of an RNN, since
    # that keeps weak references to them.
    new = values.detach().requires_grad_(requires_grad)
    sys.modules["torch"]._C._swap_tensor_impl(tensor, new)


def _shapes(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in state.items():
        if str(key).endswith(EXTRA_STATE):
            yield f"{prefix}{key}", ()
        elif isinstance(value, Mapping):
            yield from _shapes(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", tuple(getattr(flax.unboxed(value), "shape", ()))


def _check_fit(cls: type, own: dict[str, object], stored: dict[str, object]) -> None:
    problems = [
        f"{name!r}: expected the shape {shape}, found {stored[name]}"
        if name in stored
        else f"{name!r}: is not in the file"
        for name, shape in own.items()
        if stored.get(name) != shape
    ]
    problems += [f"{name!r}: is only in the file" for name in stored if name not in own]
    if problems:
        raise SchemaError(listing(f"the weights do not fit a new {cls.__name__}", problems))
