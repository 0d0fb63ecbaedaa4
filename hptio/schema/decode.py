"""Matches a stored tree to a class, and plans how to make the instance. No tensor is read."""

import copy
import sys
from collections import abc, defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import product
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias, Union

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.in_memory import scalar_as_tensor
from hptio.checkpoint.tree import (
    SCALARS,
    Node,
    Path,
    Size,
    Tagged,
    dict_like,
    dotted,
    leaves,
    maxlen_of,
    plain_key,
    tensors_of,
    to_plain,
)
from hptio.runtime.terminal import printable
from hptio.schema import custom, modules, records
from hptio.schema.builders import MetaBuilder, Provenance
from hptio.schema.custom import is_tagged_array
from hptio.schema.dimensions import NamedAxis, Owner, axes_of, disagreements
from hptio.schema.flat import FlatGroup, find_typos, typo_message
from hptio.schema.hints import ANY, Hint, is_subclass
from hptio.schema.records import is_stored_record
from hptio.schema.values import (
    MismatchError,
    as_integer,
    check_dtype,
    choose_class,
    describe,
    fit_value,
    half_from_bits,
    has_record_class,
    is_exact_type,
)
from hptio.tensor.frameworks import Framework

#: Makes a value, once the tensors have been read.
Build: TypeAlias = Callable[[], Any]


class Constant(NamedTuple):
    """A node that a `Map` puts in a tree, for a value to be taken as it is."""

    value: Any


class UnionMember(NamedTuple):
    """A node for which the class's maps have already chosen the member of a union."""

    hint: Hint
    node: Node


class Decoder:
    """Walks a tree and a hint together, collects all mismatches, and returns a `Build`."""

    def __init__(
        self,
        builder: MetaBuilder,
        *,
        strict: bool = False,
        halves_as_bits: bool = False,
        unnamed: Provenance = "raw",
    ) -> None:
        """Start with no problems.

        Args:
            builder: Is told which tensors are needed, and later makes the values.
            strict: Whether a stored entry that no field takes is a problem.
            halves_as_bits: Whether the format stores a float16 or bfloat16 field as an integer.
            unnamed: Where the values of a record come from if the file names no class.
        """
        self.problems: list[str] = []
        self._builder, self._strict = builder, strict
        # While a union looks for the member that was saved, nothing may be converted or left over.
        self._exact = False
        self._halves_as_bits, self._unnamed = halves_as_bits, unnamed
        # jaxtyping's named axes are compared when the outermost `plan` ends.
        self._axes: list[NamedAxis] = []
        self._owners: tuple[Owner, ...] = ()
        self._depth = 0

    # Every layer of a model asks the same two questions, and both search the subclasses.
    _has_record_class = cached_property(lambda _: cache(has_record_class))
    _choose_class = cached_property(lambda _: cache(choose_class))

    def plan(self, node: Node, hint: Hint, path: Path = ()) -> Build:
        """Plan a node's value. If that adds to `problems`, the result must not be called."""
        self._depth += 1
        try:
            return self._plan(node, hint, path)
        except MismatchError as error:
            found = "a group of tensors" if isinstance(node, FlatGroup) else describe(node)
            self.report(path, str(error) or f"expected {hint}, found {found}")
            return lambda: None
        finally:
            self._depth -= 1
            if self._axes and not self._depth:
                for at, problem in disagreements(self._axes):
                    self.report(at, problem)
                self._axes.clear()

    def report(self, path: Path, problem: str) -> None:
        self.problems.append(f"{dotted(path)!r}: {problem}" if path else problem)

    def _plan(self, node: Node, hint: Hint, path: Path) -> Build:
        """Choose the rule for this node and hint. Raises `MismatchError`."""
        # Most nodes are leaves of the very class that is asked for.
        if isinstance(node, StoredTensor) and hint.framework and hint.array is None:
            return self._tensor(node, hint)
        if type(node) is hint.origin and type(node) in SCALARS and hint.array is None:
            return lambda: node
        if isinstance(node, Constant):
            return lambda: copy.deepcopy(node.value)
        if isinstance(node, UnionMember):
            return self.plan(node.node, node.hint, path)

        # Hints that stand for other hints.
        if hint.array is not None:
            tensor = node if is_tagged_array(node) else scalar_as_tensor(node)
            if not (is_tagged_array(tensor) or isinstance(tensor, StoredTensor)):
                raise MismatchError(f"expected {hint.array.__name__}, found {describe(node)}")
            self._axes += axes_of(tensor, hint.array, path, self._owners)
            return self._plan(node, replace(hint, array=None), path)
        if hint.origin is Any:
            if self._owners and (code := next(modules.code_in(node), None)):
                raise MismatchError(_needs_template(code))
            if hint.unbound and is_stored_record(node) and not node.container_class:
                raise MismatchError(
                    "its type is a type variable; give it, as in hptio.load(src, Box[Layer])"
                )
            return self._untyped(node.tensors if isinstance(node, FlatGroup) else node, path)
        if hint.origin is Union:
            return self._union(node, hint, path)
        if hint.is_protocol and not is_stored_record(node):
            return self._plan(node, ANY, path)
        if is_subclass(hint.origin, "flax.nnx", "Variable"):
            content = self._untyped(node, path, "jax")
            return lambda: hint.origin(content())

        # Values that were stored under a tag.
        if is_tagged_array(node):
            build = self._plan(node.value, hint, path)
            return lambda: self._builder.custom(node.tag, build())
        if custom.is_omegaconf(hint.origin):
            return self._omegaconf(node, hint, path)
        if custom.is_omegaconf_node(node):
            return self._plan(node.value, hint, path)
        if isinstance(node, Tagged) and node.kind == "custom":
            return self._custom(node, hint, path)

        # Tensors, records and modules.
        if hint.origin is StoredTensor and isinstance(node, StoredTensor):
            lazy = self._builder.lazy_tensor(node)
            return lambda: lazy
        if is_stored_record(node) and hint.origin is node.container_class:
            return self._untyped(node, path)
        if hint.framework:
            return self._tensor(node, hint)
        if is_stored_record(node) and self._has_record_class(hint):
            return self._stored_record(node, hint, path)
        if hint.is_protocol:
            raise MismatchError(f"{node.tag!r:.80} must inherit from {hint} to be found by it")
        if records.is_record(hint.origin):
            return self._unnamed_record(node, hint, path)
        if _is_stateful(hint):
            raise MismatchError(
                f"a {hint} cannot be made from its state. Fill one with load_into, or pass a "
                "template"
            )
        if is_subclass(hint.origin, "flax.nnx", "State") and isinstance(node, dict):
            state = self._untyped(node, path, "jax")
            return lambda: hint.origin(state())

        # Containers and plain values.
        if isinstance(node, FlatGroup):
            node = node.shaped_for(hint)
        if hint.is_mapping:
            return self._mapping(node.value if is_stored_record(node) else node, hint, path)
        if hint.is_collection and hint.origin is not range:
            return self._collection(node, hint, path)
        if self._halves_as_bits and type(node) is int and not hint.is_a(Integral):
            node = half_from_bits(node, hint)
        value = fit_value(node, hint)
        if self._exact and not is_exact_type(node, hint):
            raise MismatchError
        return lambda: value

    def _untyped(self, node: Node, path: Path, framework: Framework | None = None) -> Build:
        """Plan a node as plain containers, values and tensors."""
        builder = self._builder
        for tensor in tensors_of(node):
            try:
                builder.request(tensor, framework)
            except MismatchError as error:
                inner = next(at for at, leaf in leaves(node) if leaf is tensor)
                self.report(path + inner, str(error))
                break
        make_tensor = partial(builder.tensor, framework=framework) if framework else builder.tensor
        return lambda: to_plain(node, make_tensor, builder.custom)

    def _omegaconf(self, node: Node, hint: Hint, path: Path) -> Build:
        node = node.value if custom.is_omegaconf_node(node) or is_stored_record(node) else node
        if not isinstance(node, dict if hint.is_mapping else list | tuple):
            raise MismatchError
        return self._untyped(Tagged("custom", custom.OMEGACONF, node), path)

    def _module_state(self, node: Node, cls: Any, path: Path, provenance: Provenance) -> Build:
        """Plan the state for a module that a constructor will make. It is checked only then."""
        node = node.tensors if isinstance(node, FlatGroup) else node
        if not modules.is_torch_module(cls):
            return self._untyped(node, path, "jax" if modules.is_nnx_module(cls) else None)
        if not isinstance(node, dict):
            raise MismatchError
        # Only a file that names the class says which parameters were frozen.
        hint = (
            records.parameter_hint() if provenance == "saved" else Hint(sys.modules["torch"].Tensor)
        )
        builds = {
            name: self._untyped(each, (*path, name), "torch")
            if str(name).endswith(modules.EXTRA_STATE)
            else self.plan(each, hint, (*path, name))
            for name, each in node.items()
        }
        return lambda: {name: make() for name, make in builds.items()}

    def _tensor(self, node: Node, hint: Hint) -> Build:
        # Arithmetic on a NumPy array of rank 0 gives a scalar.
        if not self._exact and isinstance(node, Tagged):
            node = scalar_as_tensor(node)
        if not isinstance(node, StoredTensor):
            raise MismatchError
        self._builder.request(node, hint.framework)
        check_dtype(node.dtype, hint)
        return lambda: self._builder.typed_tensor(node, hint)

    def _custom(self, node: Tagged, hint: Hint, path: Path) -> Build:
        if modules.is_code_node(node):
            raise MismatchError(_needs_template(node))
        if node.tag not in custom.BY_TAG:
            raise MismatchError(
                f"the type {node.tag!r:.80} is not registered; call hptio.register first"
            )
        if hint.origin not in custom.BY_TAG[node.tag].cls.__mro__:
            raise MismatchError
        return self._untyped(node, path)

    def _union(self, node: Node, hint: Hint, path: Path) -> Build:
        """Plan a node as the member that it was saved from, or else as the first that fits."""
        if node is None and hint.is_optional:
            return lambda: None
        if len(hint.members) == 1:
            return self._plan(node, hint.members[0], path)
        same_type = [member for member in hint.members if is_exact_type(node, member)]
        if not same_type and is_stored_record(node) and self._has_record_class(hint):
            return self._stored_record(node, hint, path)
        if len(same_type) == 1:
            return self._plan(node, same_type[0], path)
        # Try each member exactly, and then each with conversions. A failed try leaves no trace.
        reported, axes, requested = len(self.problems), len(self._axes), self._builder.mark()
        was_exact = self._exact
        passes = [True] if was_exact else [True, False]
        for exact, member in product(passes, same_type or hint.members):
            self._exact = exact
            build = self.plan(node, member, path)
            self._exact = was_exact
            if len(self.problems) == reported:
                return build
            del self.problems[reported:], self._axes[axes:]
            self._builder.rewind(requested)
        raise MismatchError

    def _stored_record(self, node: Tagged, hint: Hint, path: Path) -> Build:
        """Plan a record whose class the file names."""
        cls, member = self._choose_class(node.tag, node.bases, hint)
        return self._record(cls, records.fields_for(cls, member), node.value, path, "saved")

    def _unnamed_record(self, node: Node, hint: Hint, path: Path) -> Build:
        """Plan a record from a dict, a list or dotted names, where the file names no class."""
        cls, fields = hint.origin, records.fields_for(hint.origin, hint)
        if isinstance(node, FlatGroup):
            node = node.fields_for(cls, fields)
        elif (
            records.is_pydantic(cls)
            and _is_plain_node(node)
            and not any(field.old_names for field in fields)
            and not (isinstance(node, dict) and _typos(fields, *records.match_fields(fields, node)))
        ):
            # Plain data is left to pydantic, with its own conversions and aliases.
            return _validate_now(lambda: cls.model_validate(to_plain(node), by_name=True))
        elif (
            records.is_named_tuple(cls)
            and isinstance(node, list | tuple)
            and len(node) <= len(fields)
        ):
            node = {field.name: item for field, item in zip(fields, node, strict=False)}
        if not isinstance(node, dict):
            raise MismatchError
        return self._record(cls, fields, node, path, self._unnamed)

    def _record(
        self,
        cls: Any,
        fields: tuple[records.Field, ...],
        stored: dict[Any, Node],
        path: Path,
        provenance: Provenance,
    ) -> Build:
        """Plan an instance of `cls` from the entries that are stored for it."""
        reported, requested = len(self.problems), self._builder.mark()
        nodes, unmatched = records.match_fields(fields, stored)
        builds = {}
        outer, self._owners = self._owners, (*self._owners, Owner(cls, path))
        for field in fields:
            if field.name in nodes and not field.hint.is_skipped:
                builds[field.name] = self._field(nodes[field.name], field, path, provenance)
            elif field.required:
                why = "is skipped" if field.skipped else "is not in the file"
                self.report((*path, field.name), f"{why}, and {cls.__name__} gives it no default")
        self._owners = outer

        # The entries that are not fields: a module's own weights, typos, and extras.
        weights = _take_weights(unmatched) if modules.is_module(cls) else {}
        state = self._module_state(weights, cls, path, provenance) if weights else dict
        for name, other in _typos(fields, nodes, unmatched).items():
            self.report((*path, name), typo_message(other))
        for name, node in unmatched.items():
            if records.is_pydantic(cls) and cls.model_config.get("extra") == "allow":
                builds[name] = self.plan(node, ANY, (*path, name))
            elif self._strict or self._exact:
                problem = f"is in the file, but {cls.__name__} has no such field"
                self.report((*path, plain_key(name)), problem)

        def build() -> Any:
            values = {name: make() for name, make in builds.items()}
            return self._builder.record(cls, values | state(), provenance)

        fits = len(self.problems) == reported
        has_tensors = self._builder.mark() > requested
        if records.is_pydantic(cls) and fits and not has_tensors:
            return _validate_now(build)
        return build

    def _field(self, node: Node, field: records.Field, path: Path, provenance: Provenance) -> Build:
        path, members = (*path, field.name), field.hint.members
        if modules.names_function(node, field.default):
            return lambda: field.default
        is_group = isinstance(node, (dict, FlatGroup))
        if is_group and not field.required and len(members) == 1 and _is_stateful(members[0]):
            # The constructor makes this field's module, which then gets the stored state.
            state = self._module_state(node, members[0].origin, path, provenance)
            return lambda: self._builder.state(state())
        return self.plan(node, field.hint, path)

    def _mapping(self, node: Node, hint: Hint, path: Path) -> Build:
        if not isinstance(node, dict) or not (isinstance(node, hint.origin) or hint.is_a(dict)):
            raise MismatchError
        reported = len(self.problems)
        keys = [self._key(key, hint.arg(0), (*path, plain_key(key))) for key in node]
        values = [
            self.plan(value, hint.entry(key), (*path, plain_key(key)))
            for key, value in node.items()
        ]
        if len(self.problems) == reported and len({key() for key in keys}) < len(keys):
            raise MismatchError(f"two keys are the same {hint.arg(0)}")

        def build() -> Any:
            result = dict_like(
                node, ((key(), value()) for key, value in zip(keys, values, strict=True))
            )
            if isinstance(result, hint.origin):
                return result
            return defaultdict(None, result) if hint.origin is defaultdict else hint.origin(result)

        return build

    def _key(self, node: Node, hint: Hint, path: Path) -> Build:
        """Plan a key of a mapping, or a member of a set."""
        if hint.origin is Any:
            return lambda: plain_key(node, self._builder.custom)
        # JSON and dotted names hold an integer key as a string.
        if hint.origin is int and not self._exact and (index := as_integer(node)) is not None:
            node = index
        return self.plan(node, hint, path)

    def _collection(self, node: Node, hint: Hint, path: Path) -> Build:
        if isinstance(node, Tagged) and node.kind == "namedtuple":
            node = tuple(node.value.values())
        maxlen = None
        if isinstance(node, Tagged) and node.kind == "deque":
            node, maxlen = node.value, maxlen_of(node)
        is_set = isinstance(node, set | frozenset)
        if not (is_set or isinstance(node, list | tuple)) or (is_set and hint.is_a(abc.Sequence)):
            raise MismatchError
        if hint.fixed_length not in (None, len(node)):
            raise MismatchError(f"expected {hint.fixed_length} items, found {len(node)}")
        if is_set or hint.is_a(abc.Set):
            if tensors_of(list(node)):
                raise MismatchError
            items = [self._key(item, hint.item(0), path) for item in node]
        else:
            items = [
                self.plan(item, hint.item(index), (*path, index)) for index, item in enumerate(node)
            ]
        cls = hint.origin
        if cls.__module__ == abc.__name__:  # An abstract class, such as Sequence, cannot be made.
            fallback = set if hint.is_a(abc.Set) else list
            cls = type(node) if isinstance(node, cls) else fallback
            cls = tuple if cls is Size else cls
        if cls is deque:
            return lambda: deque([item() for item in items], maxlen)
        return lambda: cls([item() for item in items])


def _is_stateful(hint: Hint) -> bool:
    """Whether the hint names a class that is saved as its state, as a module or an optimizer is."""
    cls = hint.origin
    if records.is_record(cls):
        return False
    return modules.is_module(cls) or (modules.has_state_dict(cls) and not hint.is_mapping)


def _needs_template(node: Tagged) -> str:
    return f"is the function {node.value!r:.80}, which no file holds; pass a template"


def _take_weights(unmatched: dict[Any, Node]) -> dict[Any, Node]:
    """Remove a module's own state from the stored entries that are not its fields."""
    weights: dict[Any, Node] = {}
    for name, node in list(unmatched.items()):
        if isinstance(node, FlatGroup):
            weights |= {
                f"{name}.{rest}": each for rest, each in unmatched.pop(name).tensors.items()
            }
        elif tensors_of(node) or str(name).endswith(modules.EXTRA_STATE):
            weights[name] = unmatched.pop(name)
    return weights


def _typos(
    fields: tuple[records.Field, ...], matched: dict[str, Node], unmatched: dict[Any, Node]
) -> dict[str, str]:
    """For each field that would take its default, an unused name that looks like a typo for it."""
    if not unmatched:
        return {}
    absent = (f.name for f in fields if not (f.required or f.skipped or f.name in matched))
    return find_typos(absent, unmatched)


def _is_plain_node(node: Node) -> bool:
    children = node.values() if isinstance(node, dict) else [node]
    return not tensors_of(node) and not any(
        isinstance(child, Constant | UnionMember) for child in children
    )


def _validate_now(build: Build) -> Build:
    """Make a pydantic model at once, so that its errors join the other mismatches."""
    try:
        value = build()
    except ValueError as error:
        raise MismatchError(printable(" ".join(str(error).split()))) from error
    return lambda: value
