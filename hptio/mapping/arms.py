"""Which of a field's maps applies, and the names and the step that it stands for there."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Union

from hptio.mapping.map import Map
from hptio.mapping.names import join, placeholders
from hptio.mapping.steps import Stack, Step, step_for
from hptio.schema.hints import Hint
from hptio.schema.values import MismatchError

DEFAULT = Map()


def arm_for(hint: Hint, path: str) -> Map:
    """The one of a field's maps that applies within the struct at `path`."""
    if hint.origin is Union and any(member.marked(Map) for member in hint.members):
        raise MismatchError("a Map goes on a whole union, not on one of its members")
    arms = hint.marked(Map)
    if not arms:
        return DEFAULT
    applying = (
        [arm for arm in arms if arm.path == path]
        or [arm for arm in arms if arm.path is not None and fnmatchcase(path, arm.path)]
        or [arm for arm in arms if arm.path is None]
    )
    if len(applying) != 1:
        listed = ", ".join(map(repr, applying or arms))
        raise MismatchError(
            f"at the path {path!r}, {'several' if applying else 'none'} of these apply: {listed}"
        )
    return applying[0]


def name_within(arm: Map, path: str, label: str, *, is_item: bool) -> str:
    """A relative name replaces a field's label, but follows an item's.

    For `concat`, it is the prefix of the parts' names.
    """
    if is_item:
        return join(join(path, label), arm.name or "")
    return path if arm.concat else join(path, label if arm.name is None else arm.name)


def step_at(arm: Map, names: tuple[str, ...], stacks: Sequence[str]) -> Step:
    """For a tensor under one of these names, inside structs that are stacked over `stacks`."""
    step = step_for(arm, lambda own: tuple(join(n, own) if arm.concat else n for n in names))
    for placeholder in reversed(stacks):
        if any(placeholder in placeholders(name) for name in step.templates()):
            step = Stack((step,), placeholder)
    return step
