"""A caller's model by dotted names, and a remapped checkpoint held against it."""

from collections.abc import Iterator
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import Path, dotted
from hptio.compress.settings import Inherited
from hptio.mapping.names import missing_lines
from hptio.mapping.remap import Plan, Rules, applied, as_remap, plan_for, remapped
from hptio.runtime import limits
from hptio.schema import flax, modules
from hptio.schema.children import children_of, stored_key, tensor_class
from hptio.schema.encode import Encoder
from hptio.tensor.frameworks import framework_of


def is_tensor(value: Any) -> bool:
    return isinstance(value, StoredTensor) or tensor_class(value) is not None


def _is_random_state(value: Any) -> bool:
    """An NNX model holds the keys of its dropout, which no pretrained checkpoint has."""
    return modules.is_subclass(type(value), "flax.nnx", "RngState")


def _named_leaves(value: Any, path: Path = ()) -> Iterator[tuple[str, Any]]:
    """The tensors and plain values of a module or a tree, under the names that a save gives."""
    limits.NESTING.check(len(path), "the model")
    value = value if _is_random_state(value) else flax.unboxed(value)
    if is_tensor(value) or (children := children_of(value)) is None:
        yield dotted(path), value
        return
    for key, child in children.items():
        yield from _named_leaves(child, (*path, stored_key(key)))


def named_tensors(value: Any) -> list[tuple[str, Any]]:
    return [(name, leaf) for name, leaf in _named_leaves(value) if is_tensor(leaf)]


def _misfits(plan: Plan, leaves: dict[str, Any], needs_all: bool, takes_all: bool) -> list[str]:
    """What is wrong between the rules' results and a target, in the terms of the rules."""
    wanted = {name: leaf for name, leaf in leaves.items() if is_tensor(leaf)}
    given = {name: node for name, node in plan.nodes.items() if isinstance(node, StoredTensor)}
    lines = [
        f"{name!r} has the shape {tuple(wanted[name].shape)} in the target, "
        f"but {node.shape} from {plan.steps[name]}"
        for name, node in given.items()
        if name in wanted and tuple(wanted[name].shape) != node.shape
    ]
    if needs_all:
        # Any one of a tied tensor's names will do.
        filled = {id(wanted[name]) for name in wanted.keys() & plan.steps.keys()}
        lacking = [name for name, leaf in wanted.items() if id(leaf) not in filled]
        lines += missing_lines(lacking, list(given), wanted, "is in the target, but has no rule")
    if takes_all:
        extra = [name for name in given if name not in leaves]
        lines += missing_lines(extra, list(wanted), given, "has a rule, but is not in the target")
    return lines


def remapped_for(
    source: Checkpoint,
    remap: Rules,
    target: Any = None,
    *,
    needs_all: bool = True,
    takes_all: bool = True,
) -> Checkpoint:
    """Raises one `SchemaError` for all that does not fit the rules, or a module or template."""
    plan = plan_for(as_remap(remap), source.root, source)
    leaves = dict(_named_leaves(target))
    if not any(map(is_tensor, leaves.values())):
        return remapped(plan, source, applied(plan, source))
    given = applied(plan, source, _misfits(plan, leaves, needs_all, takes_all))
    root = {n: node for n, node in given.items() if isinstance(node, StoredTensor) or n in leaves}
    own = {
        name: flax.unboxed(leaf)
        for name, leaf in leaves.items()
        if _is_random_state(leaf) and framework_of(type(flax.unboxed(leaf)))
    }
    return remapped(plan, source, Encoder().encode(own, Inherited()) | root)
