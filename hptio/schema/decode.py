"""A tree as an object. The whole tree is matched to the class before any tensor is read."""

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
from hptio.checkpoint.derived import scalar_as_tensor
from hptio.checkpoint.tree import (
    SCALARS,
    Node,
    Path,
    Size,
    Tagged,
    dotted,
    leaves,
    like,
    maxlen_of,
    plain,
    plain_key,
    tensors_of,
)
from hptio.runtime.text import printable
from hptio.schema import custom, equinox, modules, omega, records
from hptio.schema.builders import MetaBuilder
from hptio.schema.choices import (
    choose_class,
    has_record_class,
    is_own_type,
    is_stored_record,
    is_tagged_array,
)
from hptio.schema.construction import Origin
from hptio.schema.dimensions import Axis, Owner, axes_of, disagreements
from hptio.schema.flat import Flat
from hptio.schema.hints import ANY, Hint
from hptio.schema.spelling import misspelt, near_misses
from hptio.schema.values import (
    MismatchError,
    as_integer,
    check_dtype,
    describe,
    fit_value,
    half_from_bits,
)
from hptio.tensor.frameworks import Framework

#: Makes a value, once the tensors have been read.
Build: TypeAlias = Callable[[], Any]


class Given(NamedTuple):
    """In a tree: a value that is to be taken as it is."""

    value: Any


class Chosen(NamedTuple):
    """In a tree: a node whose member of a union is already known."""

    hint: Hint
    node: Node


class Decoder:
    def __init__(
        self,
        builder: MetaBuilder,
        *,
        strict: bool = False,
        halves_as_bits: bool = False,
        unnamed: Origin = "raw",
    ) -> None:
        """`unnamed` says where the values of a record come from if the file names no class."""
        self.problems: list[str] = []
        self._builder, self._strict = builder, strict
        # While a union looks for the member that was saved, nothing may be converted or left over.
        self._exact = False
        self._halves_as_bits, self._unnamed = halves_as_bits, unnamed
        self._axes: list[Axis] = []
        self._owners: tuple[Owner, ...] = ()
        self._depth = 0

    # Every layer of a model asks the same two questions, and both search the subclasses.
    _has_record_class = cached_property(lambda _: cache(has_record_class))
    _choose_class = cached_property(lambda _: cache(choose_class))

    def plan(self, node: Node, hint: Hint, path: Path = ()) -> Build:
        """Every mismatch is added to `problems`, and then the result must not be called."""
        self._depth += 1
        try:
            return self._plan(node, hint, path)
        except MismatchError as error:
            found = "a group of tensors" if isinstance(node, Flat) else describe(node)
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
        # Most nodes are leaves of the very class that is asked for.
        if isinstance(node, StoredTensor) and hint.framework and hint.array is None:
            return self._tensor(node, hint)
        if type(node) is hint.origin and type(node) in SCALARS and hint.array is None:
            return lambda: node
        if isinstance(node, Given):
            return lambda: copy.deepcopy(node.value)
        if isinstance(node, Chosen):
            return self.plan(node.node, node.hint, path)
        if hint.array is not None:
            tensor = node if is_tagged_array(node) else scalar_as_tensor(node)
            if not (is_tagged_array(tensor) or isinstance(tensor, StoredTensor)):
                raise MismatchError(f"expected {hint.array.__name__}, found {describe(node)}")
            self._axes += axes_of(tensor, hint.array, path, self._owners)
            return self._plan(node, replace(hint, array=None), path)
        if hint.origin is Any:
            if self._owners and (code := next(equinox.code_in(node), None)):
                raise MismatchError(_needs_template(code))
            if hint.unbound and is_stored_record(node) and not node.standard_class:
                raise MismatchError(
                    "its type is a type variable; give it, as in hptio.load(src, Box[Layer])"
                )
            return self._untyped(node.tensors if isinstance(node, Flat) else node, path)
        if hint.origin is Union:
            return self._union(node, hint, path)
        if hint.is_protocol and not is_stored_record(node):
            return self._plan(node, ANY, path)
        if modules.is_subclass(hint.origin, "flax.nnx", "Variable"):
            content = self._untyped(node, path, "jax")
            return lambda: hint.origin(content())
        if is_tagged_array(node):
            build = self._plan(node.value, hint, path)
            return lambda: self._builder.custom(node.tag, build())
        if omega.is_config(hint.origin):
            return self._config(node, hint, path)
        if omega.is_config_node(node):
            return self._plan(node.value, hint, path)
        if isinstance(node, Tagged) and node.kind == "custom":
            return self._custom(node, hint, path)
        if hint.origin is StoredTensor and isinstance(node, StoredTensor):
            lazy = self._builder.lazy_tensor(node)
            return lambda: lazy
        if is_stored_record(node) and hint.origin is node.standard_class:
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
        if modules.is_subclass(hint.origin, "flax.nnx", "State") and isinstance(node, dict):
            state = self._untyped(node, path, "jax")
            return lambda: hint.origin(state())
        if isinstance(node, Flat):
            node = node.shaped_for(hint)
        if hint.is_mapping:
            return self._mapping(node.value if is_stored_record(node) else node, hint, path)
        if hint.is_collection and hint.origin is not range:
            return self._collection(node, hint, path)
        if self._halves_as_bits and type(node) is int and not hint.is_a(Integral):
            node = half_from_bits(node, hint)
        value = fit_value(node, hint)
        if self._exact and not is_own_type(node, hint):
            raise MismatchError
        return lambda: value

    def _untyped(self, node: Node, path: Path, framework: Framework | None = None) -> Build:
        builder = self._builder
        for tensor in tensors_of(node):
            try:
                builder.request(tensor, framework)
            except MismatchError as error:
                self.report(
                    path + next(at for at, leaf in leaves(node) if leaf is tensor), str(error)
                )
                break
        deliver = partial(builder.tensor, framework=framework) if framework else builder.tensor
        return lambda: plain(node, deliver, builder.custom)

    def _config(self, node: Node, hint: Hint, path: Path) -> Build:
        node = node.value if omega.is_config_node(node) or is_stored_record(node) else node
        if not isinstance(node, dict if hint.is_mapping else list | tuple):
            raise MismatchError
        return self._untyped(Tagged("custom", omega.TAG, node), path)

    def _state(self, node: Node, cls: Any, path: Path, origin: Origin) -> Build:
        """Plan the state of a module that a constructor makes. Its fit shows only then."""
        node = node.tensors if isinstance(node, Flat) else node
        if not modules.is_torch(cls):
            return self._untyped(node, path, "jax" if modules.is_nnx(cls) else None)
        if not isinstance(node, dict):
            raise MismatchError
        # Only a file that names the class says which parameters were frozen.
        hint = records.parameter_hint() if origin == "saved" else Hint(sys.modules["torch"].Tensor)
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
        if equinox.is_code_node(node):
            raise MismatchError(_needs_template(node))
        if node.tag not in custom.BY_TAG:
            raise MismatchError(
                f"the type {node.tag!r:.80} is not registered; call hptio.register first"
            )
        if hint.origin not in custom.BY_TAG[node.tag].cls.__mro__:
            raise MismatchError
        return self._untyped(node, path)

    def _union(self, node: Node, hint: Hint, path: Path) -> Build:
        if node is None and hint.is_optional:
            return lambda: None
        if len(hint.members) == 1:
            return self._plan(node, hint.members[0], path)
        own = [member for member in hint.members if is_own_type(node, member)]
        if not own and is_stored_record(node) and self._has_record_class(hint):
            return self._stored_record(node, hint, path)
        if len(own) == 1:
            return self._plan(node, own[0], path)
        reported, requested, was_exact = len(self.problems), self._builder.mark(), self._exact
        axes = len(self._axes)
        for exact, member in product(dict.fromkeys([True, was_exact]), own or hint.members):
            self._exact = exact
            build = self.plan(node, member, path)
            self._exact = was_exact
            if len(self.problems) == reported:
                return build
            del self.problems[reported:], self._axes[axes:]
            self._builder.rewind(requested)
        raise MismatchError

    def _stored_record(self, node: Tagged, hint: Hint, path: Path) -> Build:
        cls, member = self._choose_class(node.tag, node.bases, hint)
        return self._record(cls, records.fields_for(cls, member), node.value, path, "saved")

    def _unnamed_record(self, node: Node, hint: Hint, path: Path) -> Build:
        cls, fields = hint.origin, records.fields_for(hint.origin, hint)
        if isinstance(node, Flat):
            node = node.fields_for(cls, fields)
        elif (
            records.is_model(cls)
            and _is_plain_data(node)
            and not any(field.old_names for field in fields)
            and not (isinstance(node, dict) and _misspelt(fields, *records.claim(fields, node)))
        ):
            return _now(lambda: cls.model_validate(plain(node), by_name=True))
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
        origin: Origin,
    ) -> Build:
        reported, requested = len(self.problems), self._builder.mark()
        nodes, unclaimed = records.claim(fields, stored)
        builds = {}
        outer, self._owners = self._owners, (*self._owners, Owner(cls, path))
        for field in fields:
            if field.name in nodes and not field.hint.is_skipped:
                builds[field.name] = self._field(nodes[field.name], field, path, origin)
            elif field.required:
                why = "is skipped" if field.skipped else "is not in the file"
                self.report((*path, field.name), f"{why}, and {cls.__name__} gives it no default")
        self._owners = outer
        weights = _take_weights(unclaimed) if modules.is_module(cls) else {}
        state = self._state(weights, cls, path, origin) if weights else dict
        for name, other in _misspelt(fields, nodes, unclaimed).items():
            self.report((*path, name), misspelt(other))
        for name, node in unclaimed.items():
            if records.is_model(cls) and cls.model_config.get("extra") == "allow":
                builds[name] = self.plan(node, ANY, (*path, name))
            elif self._strict or self._exact:
                self.report(
                    (*path, plain_key(name)),
                    f"is in the file, but {cls.__name__} has no such field",
                )

        def build() -> Any:
            values = {name: make() for name, make in builds.items()}
            return self._builder.record(cls, values | state(), origin)

        is_sound = len(self.problems) == reported
        has_tensors = self._builder.mark() > requested
        return _now(build) if records.is_model(cls) and is_sound and not has_tensors else build

    def _field(self, node: Node, field: records.Field, path: Path, origin: Origin) -> Build:
        path, members = (*path, field.name), field.hint.members
        if equinox.stands_for(node, field.default):
            return lambda: field.default
        is_state = isinstance(node, (dict, Flat)) and len(members) == 1 and _is_stateful(members[0])
        if is_state and not field.required:
            state = self._state(node, members[0].origin, path, origin)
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
            result = like(node, ((key(), value()) for key, value in zip(keys, values, strict=True)))
            if isinstance(result, hint.origin):
                return result
            return defaultdict(None, result) if hint.origin is defaultdict else hint.origin(result)

        return build

    def _key(self, node: Node, hint: Hint, path: Path) -> Build:
        if hint.origin is Any:
            return lambda: plain_key(node, self._builder.custom)
        # JSON and dotted names can only spell an integer key.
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
        if cls.__module__ == abc.__name__:
            fallback = set if hint.is_a(abc.Set) else list
            cls = type(node) if isinstance(node, cls) else fallback
            cls = tuple if cls is Size else cls
        if cls is deque:
            return lambda: deque([item() for item in items], maxlen)
        return lambda: cls([item() for item in items])


def _is_stateful(hint: Hint) -> bool:
    cls = hint.origin
    if records.is_record(cls):
        return False
    return modules.is_module(cls) or (modules.has_state_dict(cls) and not hint.is_mapping)


def _needs_template(node: Tagged) -> str:
    return f"is the function {node.value!r:.80}, which no file holds; pass a template"


def _take_weights(unclaimed: dict[Any, Node]) -> dict[Any, Node]:
    """Remove a module's own state from the stored entries that are not its fields."""
    weights: dict[Any, Node] = {}
    for name, node in list(unclaimed.items()):
        if isinstance(node, Flat):
            weights |= {
                f"{name}.{rest}": each for rest, each in unclaimed.pop(name).tensors.items()
            }
        elif tensors_of(node) or str(name).endswith(modules.EXTRA_STATE):
            weights[name] = unclaimed.pop(name)
    return weights


def _misspelt(
    fields: tuple[records.Field, ...], claimed: dict[str, Node], unclaimed: dict[Any, Node]
) -> dict[str, str]:
    """For fields that would take their default, an unused name that nearly matches."""
    if not unclaimed:
        return {}
    absent = (f.name for f in fields if not (f.required or f.skipped or f.name in claimed))
    return near_misses(absent, unclaimed)


def _is_plain_data(node: Node) -> bool:
    children = node.values() if isinstance(node, dict) else [node]
    return not tensors_of(node) and not any(isinstance(child, Given | Chosen) for child in children)


def _now(build: Build) -> Build:
    """Run a model's validation while mismatches are still being collected."""
    try:
        value = build()
    except ValueError as error:
        raise MismatchError(printable(" ".join(str(error).split()))) from error
    return lambda: value
