"""The inverse of matching: an instance as flat names."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.errors import SchemaError, listing
from hptio.runtime import limits
from hptio.safetensors.fusing import Part, fuse, same_bits
from hptio.safetensors.map import DEFAULT, Map, arm_for, join
from hptio.schema import records
from hptio.schema.hints import ANY, Hint
from hptio.schema.values import MismatchError
from hptio.tensor.frameworks import framework_of, identity


class _Walk:
    def __init__(self) -> None:
        #: Each tensor, with the names that it may go under.
        self.parts: list[tuple[tuple[str, ...], Part]] = []
        #: Plain values that no default would bring back.
        self.values: dict[str, Any] = {}
        self.problems: list[str] = []

    def visit(self, value: Any, hint: Hint, names: tuple[str, ...], arm: Map, field: str) -> None:
        limits.NESTING.check(field.count(".") // 2, repr(field[:200]))
        if isinstance(value, StoredTensor):
            value = value.read()
        if framework_of(type(value)):
            self.parts.append((names, Part(field, value, arm)))
            return
        slots = _slots(value, hint.narrowed(value))
        if slots is None:
            self.values[names[0]] = value
            return
        if arm.vec_len not in (None, len(slots)):
            self.problems.append(f"{field!r}: expected {arm.vec_len} items, found {len(slots)}")
        is_item = not records.is_record(type(value))
        for label, child, child_hint in slots:
            try:
                inner = arm_for(child_hint, names[0])
                if "." in label and _slots(child, ANY) is not None:
                    raise MismatchError("a key with a dot could not be found again")
            except MismatchError as error:
                self.problems.append(f"{join(field, label)!r}: {error}")
                continue
            if inner.reads_tensors:
                within = tuple(inner.name_within(name, label, is_item=is_item) for name in names)
                self.visit(
                    child,
                    child_hint,
                    inner.tensor_name or within,
                    inner.under(arm) if is_item else inner,
                    join(field, label),
                )


def _is_default(value: Any, default: Any) -> bool:
    """Such a field needs no entry. Containers may hold tensors, which do not compare."""
    if isinstance(value, list | tuple):
        return (
            type(value) is type(default)
            and len(value) == len(default)
            and all(map(_is_default, value, default))
        )
    return (
        isinstance(value, int | float | str | bytes | Enum)
        and type(value) is type(default)
        and value == default
    )


def _slots(value: Any, hint: Hint) -> list[tuple[str, Any, Hint]] | None:
    if records.is_record(type(value)):
        defaults = records.assemble(type(value), {})
        return [
            (field.name, child, field.hint)
            for field in records.fields_for(type(value), hint)
            if not field.skipped
            and not _is_default(
                child := getattr(value, field.name, None), getattr(defaults, field.name, None)
            )
        ]
    if isinstance(value, Mapping):
        return [
            (str(key.value if isinstance(key, Enum) else key), item, hint.entry(key))
            for key, item in value.items()
        ]
    if isinstance(value, list | tuple):
        return [(str(index), item, hint.item(index)) for index, item in enumerate(value)]
    return None


def _identity(part: Part) -> tuple[Any, ...]:
    framework = framework_of(type(part.value))
    return framework and identity(part.value, framework), part.arm.transpose, repr(part.arm.select)


def _is_tied(part: Part, other: Part) -> bool:
    if part.arm.transpose != other.arm.transpose and part.arm.select is other.arm.select is None:
        return same_bits(part.untransposed().storage, other.untransposed().storage)
    return _identity(part) == _identity(other)


def _grouped(found: list[tuple[tuple[str, ...], Part]]) -> dict[str, list[Part]]:
    """A tensor with alternative names takes the first, unless it is tied to one under another."""
    groups: dict[str, list[Part]] = {}
    for names, part in sorted(found, key=lambda each: len(each[0]) > 1):
        if not any(_is_tied(part, other) for name in names for other in groups.get(name, ())):
            groups.setdefault(names[0], []).append(part)
    return groups


def flat_tensors(instance: Any, path: str) -> tuple[dict[str, Any], bool]:
    """The instance's values by name, and whether any of them belongs to torch."""
    walk = _Walk()
    walk.visit(instance, ANY, (path,), DEFAULT, "")
    tensors = {}
    for name, parts in _grouped(walk.parts).items():
        try:
            tensors[name] = fuse(parts)
        except (MismatchError, TypeError) as error:
            walk.problems.append(
                f"{name!r}, from {', '.join(repr(part.field) for part in parts)}: {error}"
            )
    if walk.problems:
        raise SchemaError(
            listing(f"cannot write this {type(instance).__name__} as flat tensors", walk.problems)
        )
    return walk.values | tensors, any(
        framework_of(type(part.value)) == "torch" for _, part in walk.parts
    )
