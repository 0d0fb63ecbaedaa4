"""Walks a class over a checkpoint's names, and gives the tree that the class would have saved."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Union

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import matching
from hptio.checkpoint.tree import Node
from hptio.errors import SchemaError
from hptio.mapping.arms import DEFAULT, arm_for, name_within, step_at
from hptio.mapping.map import Map
from hptio.mapping.names import filled, join, missing_lines, prefix_fix
from hptio.mapping.steps import Findings, Forward
from hptio.runtime import limits
from hptio.schema import records
from hptio.schema.decode import Chosen, Given
from hptio.schema.flat import MOST_GAPS
from hptio.schema.hints import Hint
from hptio.schema.spelling import near_misses
from hptio.schema.values import MismatchError, as_integer

#: Stands for a field that takes its default.
ABSENT: Any = object()


class Matcher:
    def __init__(self, forward: Forward) -> None:
        self.findings = Findings()
        self._forward, self._names = forward, forward.names
        self._enclosing: list[tuple[type, str]] = []
        #: The placeholders that the enclosing structs are stacked over.
        self._stacks: list[str] = []
        self._trials: dict[tuple[Any, str, Map], tuple[Node, Findings]] = {}

    def match(self, hint: Hint, name: str, arm: Map = DEFAULT) -> Node:
        if hint.origin is Union:
            return self._union(hint, name, arm)
        is_record, first = records.is_record(hint.origin), self._first(name)
        is_prefix = not arm.concat and first not in self._names.leaves and self._names.has(first)
        is_mapping = hint.is_mapping or (hint.origin is Any and is_prefix)
        if arm.vec_len is not None and (is_record or not hint.is_collection):
            raise MismatchError(f"vec_len applies to a list, not to {hint}")
        if not (is_record or hint.is_collection or is_mapping):
            return self._leaf(name, arm)
        if arm.concat or (is_record and arm.reshapes):
            raise MismatchError(f"{arm} does not apply to a {hint}")
        outer = self._stacks
        self._stacks = [*outer, arm.stack] if arm.stack else outer
        try:
            if is_record:
                return self._record(hint, name)
            return (self._items if hint.is_collection else self._entries)(hint, name, arm)
        finally:
            self._stacks = outer

    def _first(self, name: str) -> str:
        """In a stacked struct, the first item shows which names there are."""
        return filled(name, dict.fromkeys(self._stacks, "0")) if self._stacks else name

    def missing(self, path: str) -> list[str]:
        """A line for each missing tensor, and a hint if one prefix would find them all."""
        findings = self.findings
        # Finding nothing at all is a wrong path, even if every field is optional.
        if not (missing := findings.missing or (findings.excused if findings.in_vain else [])):
            return []
        real, used = self._names.tensor_names(), set(findings.used)
        lines = missing_lines(missing, real, used)
        if fix := prefix_fix(missing if findings.missing else missing[:1], real):
            old, new = fix
            if (
                all(name.startswith(new) for name in used)
                and (new or not used)
                and old == (f"{path}." if path else "")
            ):
                lines.insert(0, f"hint: path={new.removesuffix('.')!r} would find them")
            else:
                lines.insert(0, f"hint: the missing names exist with {new!r} in place of {old!r}")
        return lines

    def misspelt(self, ignore: Iterable[str]) -> list[str]:
        """A line for each field that would take its default beside a nearly matching name."""
        used, is_ignored = set(self.findings.used), matching(ignore)
        unused = (name for name in self._names.leaves if not (name in used or is_ignored(name)))
        return [
            f"{name!r} is missing, and {other!r} is unused. Correct the name, or ignore the other"
            for name, other in near_misses(self.findings.excused, unused).items()
        ]

    def unused(self, path: str, ignore: Iterable[str]) -> list[str]:
        names = [n for n in self._names.tensor_names() if not path or n.startswith(f"{path}.")]
        return self.findings.unused(names, matching(ignore))

    def _apart(self, attempt: Callable[[], Node]) -> tuple[Node, Findings]:
        outer, self.findings = self.findings, Findings()
        try:
            return attempt(), self.findings
        finally:
            self.findings = outer

    def _unless_absent(self, attempt: Callable[[], Node], otherwise: Node) -> Node:
        node, findings = self._apart(attempt)
        if findings.in_vain:
            self.findings.excused += findings.missing + findings.excused
            return otherwise
        self.findings.add(findings)
        return node

    def _slot(
        self, hint: Hint, struct: str, label: str, *, item: Map | None = None, required: bool = True
    ) -> Node:
        """A field of the struct at this path or, with the arm of its container, an item."""
        try:
            arm = arm_for(hint, struct)
            if arm.is_constant:
                return Given(arm.value)
            if arm.config is not None:
                return self._config_value(arm.config, hint, required)
            if arm.tensor_name:
                name = next(filter(self._names.has, arm.tensor_name), arm.tensor_name[0])
            else:
                name = name_within(arm, struct, label, is_item=item is not None)
            if name in self._names.empty and (
                hint.is_optional or self._names.empty[name] is not None
            ):
                return self._names.empty[name]
            arm = arm.under(item or DEFAULT)
            if required:
                return self.match(hint, name, arm)
            return self._unless_absent(lambda: self.match(hint, name, arm), ABSENT)
        except MismatchError as error:
            self.findings.problems.append(f"{join(struct, label)!r}: {error}")
            return Given(None)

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
        return (
            int(value) if wants_int and isinstance(value, float) and value.is_integer() else value
        )

    def _leaf(self, name: str, arm: Map) -> Node:
        # A container's changes pass over the plain values in it.
        is_plain = not isinstance(self._names.leaves.get(name), StoredTensor | None)
        step = step_at(DEFAULT if is_plain and not arm.concat else arm, (name,), self._stacks)
        node = self._forward.run(step, self.findings)
        return Given(None) if node is None else node

    def _union(self, hint: Hint, name: str, arm: Map) -> Node:
        def best_member() -> Node:
            if len(hint.members) == 1:
                return self.match(hint.members[0], name, arm)
            if not any(
                records.is_record(m.origin) or m.is_collection or m.is_mapping for m in hint.members
            ):
                return self._leaf(name, arm)
            trials = [(member, *self._trial(member, name, arm)) for member in hint.members]
            scores = [
                (bool(f.used), not (f.missing or f.problems), len(f.used)) for _, _, f in trials
            ]
            member, node, findings = trials[scores.index(best := max(scores))]
            self.findings.add(findings)
            if best[0] and best[1] and scores.count(best) > 1:
                raise MismatchError(f"several members of {hint} fit equally well")
            return Chosen(member, node)

        return self._unless_absent(best_member, None) if hint.is_optional else best_member()

    def _trial(self, member: Hint, name: str, arm: Map) -> tuple[Node, Findings]:
        # Without the memo, classes that hold unions of each other would take exponential time.
        key = member.origin if not member.raw_args else member, name, arm
        if key not in self._trials:
            self._trials[key] = self._apart(partial(self.match, member, name, arm))
        return self._trials[key]

    def _record(self, hint: Hint, path: str) -> Node:
        cls = hint.origin
        # A class that contains itself ends where the names do.
        if any(
            outer is cls and (at == path or not self._names.has(self._first(path)))
            for outer, at in self._enclosing
        ):
            self.findings.missing.append(path)
            return Given(None)
        limits.NESTING.check(len(self._enclosing), repr(path[:200]))
        self._enclosing.append((cls, path))
        nodes = {
            each.name: self._slot(each.hint, path, each.name, required=each.required)
            for each in records.fields_for(cls, hint)
            if not each.skipped
        }
        self._enclosing.pop()
        return {name: node for name, node in nodes.items() if node is not ABSENT}

    def _numbers(self, path: str) -> list[int]:
        numbers = []
        for segment in self._names.segments(self._first(path)):
            if (number := as_integer(segment)) is not None:
                numbers.append(number)
            elif segment.isdigit():
                self.findings.used.append(join(path, segment))
                raise MismatchError(
                    f"{segment!r} is no plain number; declare the field as dict[str, T]"
                )
        return sorted(numbers)

    def _items(self, hint: Hint, path: str, arm: Map) -> Node:
        present = {number for number in self._numbers(path) if number >= 0}
        found = max(present, default=-1) + 1
        length = hint.fixed_length if arm.vec_len is None else arm.vec_len
        if length is None and not present:
            return self._nothing_at(hint.item(0), path, "0", arm)
        if length is not None and found > length:
            self.findings.used.append(join(path, str(found - 1)))
            raise MismatchError(f"expected {length} items, found {join(path, str(found - 1))!r}")
        if (
            length is None
            and len(present) < found
            and not (hint.item(0).is_optional and found - len(present) <= MOST_GAPS)
        ):
            self.findings.used.append(join(path, str(found - 1)))
            gap = next(index for index in range(found) if index not in present)
            raise MismatchError(
                f"{join(path, str(gap))!r} is missing, but the numbers go on to {found - 1}; "
                "declare the field as dict[int, T] or list[T | None]"
            )
        return [
            self._slot(hint.item(index), path, str(index), item=arm)
            if length is not None or index in present
            else None
            for index in range(found if length is None else length)
        ]

    def _entries(self, hint: Hint, path: str, arm: Map) -> Node:
        keys, values = hint.arg(0), hint.arg(1)
        if keys.origin is int:
            labels = list(map(str, self._numbers(path)))
        elif (
            not hint.keys
            and all(member.framework or member.origin is Any for member in values.members)
            and not any(each.name or each.concat for each in values.marked(Map))
        ):
            labels = self._names.below(self._first(path))
        else:
            labels = self._names.segments(self._first(path))
        if not labels:
            return self._nothing_at(values, path, "0" if keys.origin is int else "*", arm)
        return {label: self._slot(hint.entry(label), path, label, item=arm) for label in labels}

    def _nothing_at(self, item: Hint, path: str, label: str, arm: Map) -> Node:
        """An empty container is far more often a wrong name than a model without layers."""
        _, findings = self._apart(lambda: self._slot(item, path, label, item=arm))
        self.findings.missing += findings.missing or findings.excused or [join(path, label)]
        return Given(None)
