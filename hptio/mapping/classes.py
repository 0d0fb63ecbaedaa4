"""Loading by the maps on a dataclass's fields: finds the tensor for each field.

The result is the tree that an instance would have saved, which `schema.decode` then loads.
"""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, Union

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import glob_matcher
from hptio.checkpoint.tree import Node
from hptio.errors import SchemaError
from hptio.mapping.map import Map
from hptio.mapping.names import fill_placeholders, join, missing_lines, placeholders, prefix_fix
from hptio.mapping.steps import Findings, Forward, Stack, Step, step_for
from hptio.runtime import limits
from hptio.schema import records
from hptio.schema.decode import Constant, UnionMember
from hptio.schema.flat import MOST_GAPS, find_typos
from hptio.schema.hints import Hint
from hptio.schema.values import MismatchError, as_integer

DEFAULT_MAP = Map()


#: Stands for a field that takes its default.
ABSENT: Any = object()


class ClassMatcher:
    """Walks a class and a checkpoint's names together, and notes in `findings` what is wrong."""

    def __init__(self, forward: Forward) -> None:
        self.findings = Findings()
        self._forward, self._names = forward, forward.names
        self._enclosing: list[tuple[type, str]] = []
        #: The placeholders that the enclosing records are stacked over.
        self._stacks: list[str] = []
        self._trials: dict[tuple[Any, str, Map], tuple[Node, Findings]] = {}

    def match(self, hint: Hint, name: str, rule: Map = DEFAULT_MAP) -> Node:
        """Return the node for a value of this type, found at a name or under that prefix."""
        if hint.origin is Union:
            return self._union(hint, name, rule)
        is_record, first = records.is_record(hint.origin), self._in_first_item(name)
        is_prefix = not rule.concat and first not in self._names.leaves and self._names.has(first)
        is_mapping = hint.is_mapping or (hint.origin is Any and is_prefix)
        if rule.vec_len is not None and (is_record or not hint.is_collection):
            raise MismatchError(f"vec_len applies to a list, not to {hint}")
        if not (is_record or hint.is_collection or is_mapping):
            return self._leaf(name, rule)
        if rule.concat or (is_record and rule.reshapes):
            raise MismatchError(f"{rule} does not apply to a {hint}")
        outer = self._stacks
        self._stacks = [*outer, rule.stack] if rule.stack else outer
        try:
            if is_record:
                return self._record(hint, name)
            if hint.is_collection:
                return self._items(hint, name, rule)
            return self._entries(hint, name, rule)
        finally:
            self._stacks = outer

    def _in_first_item(self, name: str) -> str:
        """Fill in 0 for the enclosing stacks: their first item shows which names there are."""
        return fill_placeholders(name, dict.fromkeys(self._stacks, "0")) if self._stacks else name

    def missing(self, path: str) -> list[str]:
        """A problem for each missing tensor, and a hint if another prefix would find them all."""
        findings = self.findings
        missing = findings.missing
        if not missing and findings.found_nothing:
            # Finding nothing at all means a wrong path, even if every field is optional.
            missing = findings.missing_optional
        if not missing:
            return []
        real, used = self._names.tensor_names(), set(findings.used)
        lines = missing_lines(missing, real, used)
        if fix := prefix_fix(missing if findings.missing else missing[:1], real):
            old, new = fix
            keeps_found = all(name.startswith(new) for name in used) and (new or not used)
            if keeps_found and old == (f"{path}." if path else ""):
                lines.insert(0, f"hint: path={new.removesuffix('.')!r} would find them")
            else:
                lines.insert(0, f"hint: the missing names exist with {new!r} in place of {old!r}")
        return lines

    def typos(self, ignore: Iterable[str]) -> list[str]:
        """A problem for each field that would take its default beside a nearly equal name."""
        used, is_ignored = set(self.findings.used), glob_matcher(ignore)
        unused = (name for name in self._names.leaves if not (name in used or is_ignored(name)))
        return [
            f"{name!r} is missing, and {other!r} is unused. Correct the name, or ignore the other"
            for name, other in find_typos(self.findings.missing_optional, unused).items()
        ]

    def unused(self, path: str, ignore: Iterable[str]) -> list[str]:
        """A problem for each tensor under `path` that no field has taken."""
        names = [n for n in self._names.tensor_names() if not path or n.startswith(f"{path}.")]
        return self.findings.unused(names, glob_matcher(ignore))

    def _try(self, attempt: Callable[[], Node]) -> tuple[Node, Findings]:
        """Run an attempt with findings of its own, which the caller may keep or drop."""
        outer, self.findings = self.findings, Findings()
        try:
            return attempt(), self.findings
        finally:
            self.findings = outer

    def _unless_absent(self, attempt: Callable[[], Node], otherwise: Node) -> Node:
        """Return the attempt's node, or `otherwise` if none of its tensors exists."""
        node, findings = self._try(attempt)
        if findings.found_nothing:
            self.findings.missing_optional += findings.missing + findings.missing_optional
            return otherwise
        self.findings.add(findings)
        return node

    def _child(
        self, hint: Hint, parent: str, label: str, *, item: Map | None = None, required: bool = True
    ) -> Node:
        """Match a field of the record at `parent`, or an item, if `item` is its container's map."""
        try:
            rule = map_for(hint, parent)
            if rule.is_constant:
                return Constant(rule.value)
            if rule.config is not None:
                return self._config_value(rule.config, hint, required)
            if rule.tensor_name:
                name = next(filter(self._names.has, rule.tensor_name), rule.tensor_name[0])
            else:
                name = child_name(rule, parent, label, is_item=item is not None)
            empty = self._names.empty
            if name in empty and (hint.is_optional or empty[name] is not None):
                return empty[name]
            rule = rule.under(item or DEFAULT_MAP)
            if required:
                return self.match(hint, name, rule)
            return self._unless_absent(lambda: self.match(hint, name, rule), ABSENT)
        except MismatchError as error:
            self.findings.problems.append(f"{join(parent, label)!r}: {error}")
            return Constant(None)

    def _config_value(self, key: str, hint: Hint, required: bool) -> Node:
        try:
            value = self._forward.config[key]
        except MismatchError as error:
            raise SchemaError(f"Map(config={key!r}): {error}") from None
        except KeyError:
            if required:
                raise MismatchError(f"the config has no key {key!r}") from None
            return ABSENT
        # JSON has one kind of number, and some writers spell 2048 as 2048.0.
        wants_int = all(member.origin is int for member in hint.members)
        if wants_int and isinstance(value, float) and value.is_integer():
            return int(value)
        return value

    def _leaf(self, name: str, rule: Map) -> Node:
        # A container's changes do not apply to the plain values in it.
        is_plain = not isinstance(self._names.leaves.get(name), StoredTensor | None)
        step = field_step(
            DEFAULT_MAP if is_plain and not rule.concat else rule, (name,), self._stacks
        )
        node = self._forward.run(step, self.findings)
        return Constant(None) if node is None else node

    def _union(self, hint: Hint, name: str, rule: Map) -> Node:
        attempt = partial(self._best_member, hint, name, rule)
        return self._unless_absent(attempt, None) if hint.is_optional else attempt()

    def _best_member(self, hint: Hint, name: str, rule: Map) -> Node:
        """Match the member of a union that fits without problems, and uses the most tensors."""
        members = hint.members
        if len(members) == 1:
            return self.match(members[0], name, rule)
        if not any(records.is_record(m.origin) or m.is_collection or m.is_mapping for m in members):
            return self._leaf(name, rule)
        trials = [self._trial(member, name, rule) for member in members]
        scores = [(bool(f.used), not (f.missing or f.problems), len(f.used)) for _, f in trials]
        best = scores.index(max(scores))
        node, findings = trials[best]
        self.findings.add(findings)
        uses_tensors, fits, _ = scores[best]
        if uses_tensors and fits and scores.count(scores[best]) > 1:
            raise MismatchError(f"several members of {hint} fit equally well")
        return UnionMember(members[best], node)

    def _trial(self, member: Hint, name: str, rule: Map) -> tuple[Node, Findings]:
        # Without the memo, classes that hold unions of each other would take exponential time.
        key = member.origin if not member.raw_args else member, name, rule
        if key not in self._trials:
            self._trials[key] = self._try(partial(self.match, member, name, rule))
        return self._trials[key]

    def _record(self, hint: Hint, path: str) -> Node:
        cls = hint.origin
        # A class that contains itself ends where the names do.
        if any(
            outer is cls and (at == path or not self._names.has(self._in_first_item(path)))
            for outer, at in self._enclosing
        ):
            self.findings.missing.append(path)
            return Constant(None)
        limits.NESTING.check(len(self._enclosing), repr(path[:200]))
        self._enclosing.append((cls, path))
        nodes = {
            each.name: self._child(each.hint, path, each.name, required=each.required)
            for each in records.fields_for(cls, hint)
            if not each.skipped
        }
        self._enclosing.pop()
        return {name: node for name, node in nodes.items() if node is not ABSENT}

    def _numbers(self, path: str) -> list[int]:
        """The numbers that follow a prefix in the checkpoint's names, in order."""
        numbers = []
        for segment in self._names.segments(self._in_first_item(path)):
            if (number := as_integer(segment)) is not None:
                numbers.append(number)
            elif segment.isdigit():
                self.findings.used.append(join(path, segment))
                raise MismatchError(
                    f"{segment!r} is not a plain number; declare the field as dict[str, T]"
                )
        return sorted(numbers)

    def _items(self, hint: Hint, path: str, rule: Map) -> Node:
        """Match a list or a tuple, whose length the class or else the checkpoint gives."""
        present = {number for number in self._numbers(path) if number >= 0}
        found = max(present, default=-1) + 1
        last = join(path, str(found - 1))
        length = hint.fixed_length if rule.vec_len is None else rule.vec_len
        if length is not None:
            if found > length:
                self.findings.used.append(last)
                raise MismatchError(f"expected {length} items, found {last!r}")
            return [self._child(hint.item(i), path, str(i), item=rule) for i in range(length)]
        if not present:
            return self._report_empty(hint.item(0), path, "0", rule)
        gaps = found - len(present)
        if gaps and not (hint.item(0).is_optional and gaps <= MOST_GAPS):
            self.findings.used.append(last)
            gap = next(index for index in range(found) if index not in present)
            raise MismatchError(
                f"{join(path, str(gap))!r} is missing, but the numbers go on to {found - 1}; "
                "declare the field as dict[int, T] or list[T | None]"
            )
        return [
            self._child(hint.item(i), path, str(i), item=rule) if i in present else None
            for i in range(found)
        ]

    def _entries(self, hint: Hint, path: str, rule: Map) -> Node:
        """Match a dict. One of tensors takes all names under the prefix, with their dots."""
        keys, values = hint.arg(0), hint.arg(1)
        if keys.origin is int:
            labels = list(map(str, self._numbers(path)))
        elif (
            not hint.keys
            and all(member.framework or member.origin is Any for member in values.members)
            and not any(each.name or each.concat for each in values.marked(Map))
        ):
            labels = self._names.below(self._in_first_item(path))
        else:
            labels = self._names.segments(self._in_first_item(path))
        if not labels:
            return self._report_empty(values, path, "0" if keys.origin is int else "*", rule)
        return {label: self._child(hint.entry(label), path, label, item=rule) for label in labels}

    def _report_empty(self, item: Hint, path: str, label: str, rule: Map) -> Node:
        """Report a container without items as missing, since its name is most likely wrong."""
        _, findings = self._try(lambda: self._child(item, path, label, item=rule))
        self.findings.missing += (
            findings.missing or findings.missing_optional or [join(path, label)]
        )
        return Constant(None)


def map_for(hint: Hint, path: str) -> Map:
    """Choose the map of a field that applies within the record at `path`."""
    if hint.origin is Union and any(member.marked(Map) for member in hint.members):
        raise MismatchError("a Map goes on a whole union, not on one of its members")
    rules = hint.marked(Map)
    if not rules:
        return DEFAULT_MAP
    applying = (
        [rule for rule in rules if rule.path == path]
        or [rule for rule in rules if rule.path is not None and fnmatchcase(path, rule.path)]
        or [rule for rule in rules if rule.path is None]
    )
    if len(applying) != 1:
        listed = ", ".join(map(repr, applying or rules))
        raise MismatchError(
            f"at the path {path!r}, {'several' if applying else 'none'} of these apply: {listed}"
        )
    return applying[0]


def child_name(rule: Map, path: str, label: str, *, is_item: bool) -> str:
    """The full name for a field or an item, which `label` names in its parent at `path`.

    A map's relative name replaces a field's label, but follows an item's. For `concat`, the result
    is the prefix of the parts' names.
    """
    if is_item:
        return join(join(path, label), rule.name or "")
    return path if rule.concat else join(path, label if rule.name is None else rule.name)


def field_step(rule: Map, names: tuple[str, ...], stacks: Sequence[str]) -> Step:
    """The step for a field's tensor, which has one of these names.

    `stacks` are the placeholders that the enclosing records are stacked over.
    """
    step = step_for(rule, lambda own: tuple(join(n, own) if rule.concat else n for n in names))
    for placeholder in reversed(stacks):
        if any(placeholder in placeholders(name) for name in step.templates()):
            step = Stack((step,), placeholder)
    return step
