"""The modules and optimizers of torch, Flax NNX and Equinox: getting and setting their state.

None of those libraries is imported here: a program that has their objects has imported them.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

from hptio.checkpoint.tree import Node, Tagged, class_name
from hptio.errors import SchemaError, format_list
from hptio.schema import custom
from hptio.schema.hints import is_subclass
from hptio.tensor.frameworks import framework_of

#: How the key ends under which a torch module's state dict holds its `get_extra_state()`.
EXTRA_STATE = "_extra_state"
#: Keeps ties across the modules of one load. For a loaded tensor, and whether it is wanted as a
#: parameter, this gives the module's tensor that took it first.
TiedTensors: TypeAlias = dict[tuple[Any, bool], Any]


class PendingState(NamedTuple):
    """The loaded state of a module that a constructor has yet to make."""

    values: Any


def is_torch_module(cls: Any) -> bool:
    return is_subclass(cls, "torch.nn", "Module")


def is_nnx_module(cls: Any) -> bool:
    """Whether it is the class of an NNX module, optimizer or stream of random keys."""
    return is_subclass(cls, "flax.nnx", "Pytree") or is_subclass(cls, "flax.nnx", "Module")


def is_equinox_module(cls: Any) -> bool:
    return is_subclass(cls, "equinox", "Module")


def is_equinox_state(cls: Any) -> bool:
    return is_subclass(cls, "equinox.nn", "State")


def _is_module(cls: Any) -> bool:
    return is_torch_module(cls) or is_nnx_module(cls) or is_equinox_state(cls)


#: Whether a class's instances are saved as a dict of tensors. An Equinox module is a record.
is_module: Callable[[Any], bool] = lru_cache(maxsize=1024)(_is_module)


def has_state_dict(cls: Any) -> bool:
    """Whether instances are loaded through `load_state_dict`, as optimizers and schedulers are."""
    return hasattr(cls, "load_state_dict") and cls not in custom.BY_CLASS


def state_of(value: Any) -> Any:
    """The state of a module, or of anything with a state dict. No tensor is copied."""
    cls = type(value)
    if is_nnx_module(cls):
        return sys.modules["flax.nnx"].state(value)
    if is_equinox_state(cls):
        values, keys = value.tree_flatten()
        return dict(zip(keys, values, strict=True))
    return value.state_dict(keep_vars=True) if is_torch_module(cls) else value.state_dict()


def with_state(template: Any, state: Mapping[Any, Any], tied: TiedTensors | None = None) -> Any:
    """Make a copy of a module, with this state."""
    cls = type(template)
    if is_equinox_state(cls):
        _, keys = template.tree_flatten()
        return cls.tree_unflatten(keys, [state[key] for key in keys])
    clone = sys.modules["flax.nnx"].clone if is_nnx_module(cls) else copy.deepcopy
    module = clone(template)
    set_state(module, state, tied)
    return module


def set_state(module: Any, state: Any, tied: TiedTensors | None = None) -> None:
    """Give a module a loaded state, with its dtypes and ties. The tensors are not copied."""
    cls = type(module)
    if is_equinox_state(cls):
        vars(module).update(vars(with_state(module, state)))
    elif is_module(cls):
        own = state_of(module)
        _check_fit(cls, dict(_shapes(own)), dict(_shapes(state)))
        if is_nnx_module(cls):
            sys.modules["flax.nnx"].update(module, state)
        else:
            _set_torch_state(module, own, state, {} if tied is None else tied)
    else:
        module.load_state_dict(state)


def _set_torch_state(module: Any, own: Any, state: Any, tied: TiedTensors) -> None:
    """Put the tensors of `state` behind those of `own`, which is the module's state dict."""
    torch = sys.modules["torch"]
    registered = set(map(id, [*module.parameters(), *module.buffers()]))
    first_names: dict[int, str] = {}
    replacements: dict[int, Any] = {}
    for name, old in own.items():
        new = state.get(name)
        if id(old) not in registered:
            own[name] = new
            continue
        first = first_names.setdefault(id(old), name)
        if first == name:
            are_parameters = isinstance(new, torch.nn.Parameter) and isinstance(old, type(new))
            replace_data(old, new, (new if are_parameters else old).requires_grad)
            holder = tied.setdefault((new, isinstance(old, torch.nn.Parameter)), old)
            if holder is not old:
                replacements[id(old)] = holder
        elif new is not state[first] and not torch.equal(new, state[first]):
            raise SchemaError(
                f"{type(module).__name__} ties {name!r} to {first!r}, but the file does not"
            )
    # This sets the extra state and runs the hooks. torch copies no tensor onto itself.
    module.load_state_dict(own)
    if not replacements:
        return
    # Two parameters on one memory would each get a part of the gradient, and a step of their own.
    for layer in module.modules():
        for name, old in (layer._parameters | layer._buffers).items():
            if id(old) in replacements:
                setattr(layer, name, replacements[id(old)])


def replace_data(tensor: Any, values: Any, requires_grad: bool) -> None:
    """Put other values behind a torch tensor. It stays one object, so ties and optimizers hold."""
    # The last step of torch.utils.swap_tensors, which itself refuses the weights of an RNN, since
    # that keeps weak references to them.
    new = values.detach().requires_grad_(requires_grad)
    sys.modules["torch"]._C._swap_tensor_impl(tensor, new)


def _shapes(state: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, object]]:
    """The dotted name and the shape of each entry of a state."""
    for key, value in state.items():
        if str(key).endswith(EXTRA_STATE):
            yield f"{prefix}{key}", ()
        elif isinstance(value, Mapping):
            yield from _shapes(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", tuple(getattr(unbox(value), "shape", ()))


def _check_fit(cls: type, own: dict[str, object], stored: dict[str, object]) -> None:
    """Raise `SchemaError` unless a module and a file have the same names and shapes."""
    problems = [
        f"{name!r}: expected the shape {shape}, found {stored[name]}"
        if name in stored
        else f"{name!r}: is not in the file"
        for name, shape in own.items()
        if stored.get(name) != shape
    ]
    problems += [f"{name!r}: is only in the file" for name in stored if name not in own]
    if problems:
        raise SchemaError(format_list(f"the weights do not fit a new {cls.__name__}", problems))


def is_optimizer(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def load_optimizer_state(optimizer: Any, cast: Container[int], saved: Any) -> None:
    """Load a torch optimizer's state in the dtypes that it was saved in.

    `load_state_dict` gives every state its parameter's dtype, which rounds a wider one. That is
    undone, except for the parameters that were cast themselves, whose ids are in `cast`.
    """
    optimizer.load_state_dict(saved)
    if not (isinstance(saved, dict) and saved.keys() >= {"state", "param_groups"}):
        return  # A subclass with a layout of its own.
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, number in zip(group["params"], saved_group["params"], strict=False):
            state = optimizer.state.get(parameter)
            _restore_dtypes(state, saved["state"].get(number), id(parameter) in cast)


def _restore_dtypes(loaded: Any, saved: Any, casts_floats: bool) -> Any:
    """Undo the casts that an optimizer has made to its loaded state."""
    tensor = sys.modules["torch"].Tensor
    if isinstance(loaded, tensor) and isinstance(saved, tensor):
        may_stay = loaded.dtype == saved.dtype or (casts_floats and saved.is_floating_point())
        return loaded if may_stay else saved.to(loaded.device)
    if isinstance(loaded, dict) and isinstance(saved, dict):
        # The dtype of the count of steps is the optimizer's choice.
        for key in loaded.keys() & saved.keys() - {"step"}:
            loaded[key] = _restore_dtypes(loaded[key], saved[key], casts_floats)
    elif type(loaded) is type(saved) and type(saved) in (list, tuple) and len(loaded) == len(saved):
        pairs = zip(loaded, saved, strict=True)
        return type(saved)(_restore_dtypes(*pair, casts_floats) for pair in pairs)
    return loaded


def is_nnx_variable(value: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, getattr(nnx, "Variable", ()))


def is_random_state(value: Any) -> bool:
    """Whether it is an NNX variable for the keys of dropout, which pretrained models lack."""
    return is_subclass(type(value), "flax.nnx", "RngState")


def unbox(value: Any) -> Any:
    """The value of an `nnx.Variable`, and anything else as it is."""
    if not is_nnx_variable(value):
        return value
    (content,) = sys.modules["jax"].tree.leaves(value, is_leaf=lambda each: each is not value)
    return content


def box_like(variable: Any, content: Any) -> Any:
    """Make an `nnx.Variable` with this value, and with the class and metadata of another."""
    tree = sys.modules["jax"].tree
    return tree.map(lambda _: content, variable, is_leaf=lambda each: each is not variable)


def set_variable(variable: Any, content: Any) -> None:
    variable.update_from_state(box_like(variable, content))


def is_static_field(field: "dataclasses.Field[Any]") -> bool:
    """Whether Flax or JAX marks a dataclass's field as part of the structure, and not as a leaf."""
    return field.metadata.get("pytree_node") is False or field.metadata.get("static") is True


def is_function(value: Any) -> bool:
    """Whether it is a function, or a tuple of functions such as an Optax optimizer."""
    if isinstance(value, tuple):
        return bool(value) and all(map(is_function, value))
    # A dtype is a class, and a layer may be a dataclass: both can be called, and saved.
    return callable(value) and not (isinstance(value, type) or dataclasses.is_dataclass(value))


def set_equinox_field(module: Any, name: str, value: Any) -> None:
    """Set a field, unless it would only repeat the class's default: JAX would gain a leaf."""
    old = getattr(module, name, None)
    is_same = old is value or (type(old) is type(value) in (int, float, str) and old == value)
    if name in vars(module) or not is_same:
        object.__setattr__(module, name, value)


def equinox_replace(module: Any, values: dict[str, Any]) -> Any:
    """Make a copy of an Equinox module, with these values in its fields."""
    new = object.__new__(type(module))
    vars(new).update(vars(module))
    for name, value in values.items():
        set_equinox_field(new, name, value)
    return new


def is_code(value: Any) -> bool:
    """Whether it is a part of an Equinox module that is saved only by its name.

    Those are the functions that hold no weights, and the markers of `StateIndex` and `Shared`.
    A load takes them from the template.
    """
    if type(value) is object or class_name(type(value)) == "equinox.nn._shared.SharedNode":
        return True
    if isinstance(value, tuple) or is_module(type(value)) or not is_function(value):
        return False
    bound = (value.args, value.keywords) if isinstance(value, partial) else ()
    jax = sys.modules.get("jax")
    parts = jax.tree.leaves([value, bound, getattr(value, "__dict__", ())]) if jax else ()
    return not any(framework_of(type(part)) for part in parts)


def code_node(value: Any) -> Tagged:
    """The node that is saved in place of a function."""
    while isinstance(value, partial):
        value = value.func
    return Tagged("custom", custom.CODE, str(getattr(value, "__name__", type(value).__name__)))


def is_code_node(node: Node) -> bool:
    return isinstance(node, Tagged) and node.tag == custom.CODE and node.kind == "custom"


def code_in(node: Node) -> Iterator[Tagged]:
    """Find the functions' names in a tree."""
    if is_code_node(node):
        yield node
    elif isinstance(node, Tagged):
        yield from code_in(node.value)
    elif isinstance(node, dict | list | tuple):
        for child in node.values() if isinstance(node, dict) else node:
            yield from code_in(child)


def names_function(node: Node, value: Any) -> bool:
    """Whether the node was saved from a function with the same name as `value`."""
    return is_code_node(node) and is_code(value) and node.value == code_node(value).value
