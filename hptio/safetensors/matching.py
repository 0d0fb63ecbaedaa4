"""Walks a class over a checkpoint's names, and gives the tree that the class would have saved."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Union

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import SelectedTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node
from hptio.errors import SchemaError
from hptio.runtime import limits
from hptio.safetensors.map import DEFAULT, Map, arm_for, join
from hptio.safetensors.names import Names
from hptio.schema import records
from hptio.schema.decode import Chosen, Given
from hptio.schema.flat import MOST_GAPS
from hptio.schema.hints import Hint
from hptio.schema.values import MismatchError, as_integer

#: Stands for a field that takes its default.
ABSENT: Any = object()


@dataclass
class Findings:
    used: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    #: Looked for and not found, but allowed to be absent.
    excused: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def add(self, other: "Findings") -> None:
        self.used += other.used
        self.missing += other.missing
        self.excused += other.excused
        self.problems += other.problems

    @property
    def in_vain(self) -> bool:
        """Whether tensors were looked for, and none of them exists."""
        return not self.used and bool(self.missing or self.excused)


class Matcher:
    def __init__(self, names: Names, config: Callable[[], Mapping[str, Any]]) -> None:
        self.findings = Findings()
        self._names, self._config = names, config
        self._enclosing: list[tuple[type, str]] = []
        self._trials: dict[tuple[Any, str, Map], tuple[Node, Findings]] = {}
        self._selected: dict[tuple[StoredTensor, Selection], StoredTensor] = {}

    def match(self, hint: Hint, name: str, arm: Map = DEFAULT) -> Node:
        if hint.origin is Union:
            return self._union(hint, name, arm)
        if records.is_record(hint.origin):
            node = self._record(hint, name)
            if arm.reshapes or arm.vec_len is not None:
                raise MismatchError(f"{arm} does not apply to a {hint}")
            return node
        if hint.is_collection:
            return self._items(hint, name, arm)
        if arm.vec_len is not None:
            raise MismatchError(f"vec_len applies to a list, not to {hint}")
        if hint.is_mapping or (
            hint.origin is Any and name not in self._names.leaves and self._names.has(name)
        ):
            return self._entries(hint, name, arm)
        return self._leaf(name, arm)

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
                name = arm.name_within(struct, label, is_item=item is not None)
            arm = arm.under(item or DEFAULT)
            if required:
                return self.match(hint, name, arm)
            return self._unless_absent(lambda: self.match(hint, name, arm), ABSENT)
        except MismatchError as error:
            self.findings.problems.append(f"{join(struct, label)!r}: {error}")
            return Given(None)

    def _config_value(self, key: str, hint: Hint, required: bool) -> Node:
        try:
            value: Any = self._config()
        except MismatchError as error:
            raise SchemaError(f"Map(config={key!r}): {error}") from None
        for part in [key] if key in value else key.split("."):
            if not isinstance(value, Mapping) or part not in value:
                if required:
                    raise MismatchError(f"the config has no key {key!r}")
                return ABSENT
            value = value[part]
        # JSON has one kind of number, and some writers spell 2048 as 2048.0.
        wants_int = all(member.origin is int for member in hint.members)
        return (
            int(value) if wants_int and isinstance(value, float) and value.is_integer() else value
        )

    def _leaf(self, name: str, arm: Map) -> Node:
        if name not in self._names.leaves:
            self.findings.missing.append(name)
            return Given(None)
        self.findings.used.append(name)
        node = self._names[name]
        return (
            self._reshaped(node, arm) if arm.reshapes and isinstance(node, StoredTensor) else node
        )

    def _reshaped(self, tensor: StoredTensor, arm: Map) -> StoredTensor:
        try:
            selection = Selection.everything(tensor.shape).select(arm.select or ...)
            if arm.transpose:
                if len(selection.shape) < 2:
                    raise IndexError("a transpose needs two axes")
                selection = selection.transposed()
            if tensor.nbytes and 0 in selection.shape:
                raise IndexError("it selects nothing")
            return self._selected.setdefault((tensor, selection), SelectedTensor(tensor, selection))
        except (IndexError, TypeError) as error:
            raise MismatchError(f"{arm} does not fit the shape {tensor.shape}: {error}") from error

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
            outer is cls and (at == path or not self._names.has(path))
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
        for segment in self._names.segments(path):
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
            and not any(each.name for each in values.marked(Map))
        ):
            labels = self._names.below(path)
        else:
            labels = self._names.segments(path)
        if not labels:
            return self._nothing_at(values, path, "0" if keys.origin is int else "*", arm)
        return {label: self._slot(hint.entry(label), path, label, item=arm) for label in labels}

    def _nothing_at(self, item: Hint, path: str, label: str, arm: Map) -> Node:
        """An empty container is far more often a wrong name than a model without layers."""
        _, findings = self._apart(lambda: self._slot(item, path, label, item=arm))
        self.findings.missing += findings.missing or findings.excused or [join(path, label)]
        return Given(None)
