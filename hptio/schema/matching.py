"""Loading in the image of an instance, for trees that no annotation describes, such as Optax's."""

import enum
import sys
from collections.abc import Mapping
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import scalar_as_tensor
from hptio.checkpoint.tree import Node, Path, Tagged, dotted, like, plain_key
from hptio.runtime import limits
from hptio.schema import custom, records
from hptio.schema.choices import is_stored_record, is_tagged_array
from hptio.schema.decode import Build, Decoder
from hptio.schema.hints import ANY, Hint
from hptio.schema.values import MismatchError, describe
from hptio.tensor.frameworks import framework_of
from hptio.tensor.interop import jax_interop

_ABSENT = object()


def _tensor_class(value: Any) -> type | None:
    if (jax := sys.modules.get("jax")) and isinstance(value, jax.ShapeDtypeStruct):
        return jax.Array  # type: ignore[no-any-return]
    return type(value) if framework_of(type(value)) else None


def children_of(value: Any) -> dict[Any, Any] | None:
    """What is saved of a container or a record, by key. None for anything else."""
    cls = type(value)
    if cls in custom.BY_CLASS:
        return None
    if records.is_record(cls):
        return {name: child for name, child, _ in records.saved_fields(value, ANY)}
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else None


def check_nesting(value: Any, where: str, depth: int = 0) -> None:
    """Raises `LimitError` for one that contains itself, so that other walks need not count."""
    limits.NESTING.check(depth, where)
    for child in (children_of(value) or {}).values():
        check_nesting(child, where, depth + 1)


def stored_children(node: Node) -> dict[Any, Node] | None:
    node = node.value if is_stored_record(node) else node
    if isinstance(node, dict):
        return {plain_key(key): child for key, child in node.items()}
    return dict(enumerate(node)) if isinstance(node, list | tuple) else None


def stored_key(key: Any) -> Any:
    """A key of an instance as `stored_children` gives it."""
    return key.value if isinstance(key, enum.Enum) else key


def _is_plain_data(value: Any) -> bool:
    """Such a part of a template, a history of losses say, has nothing to add to the file."""
    if _tensor_class(value) or isinstance(value, enum.Enum) or records.is_record(type(value)):
        return False
    if (children := children_of(value)) is None:
        return True
    return type(value).__module__ in ("builtins", "collections") and all(
        map(_is_plain_data, [*children, *children.values()])
    )


def is_template(value: Any) -> bool:
    return children_of(value) is not None or _tensor_class(value) is not None


class Imitator(Decoder):
    """The template gives the containers, the classes, the kinds of tensor and their shapes."""

    def imitate(self, node: Node, template: Any, path: Path = ()) -> Build:
        try:
            if node is _ABSENT:
                raise MismatchError("is not in the file")
            if cls := _tensor_class(template):
                return self._tensor_like(node, template, Hint(cls), path)
            if (children := children_of(template)) is not None:
                return self._container_like(node, template, children, path)
        except MismatchError as error:
            expected = type(template).__name__
            self._report(path, str(error) or f"expected {expected}, found {describe(node)}")
            return lambda: None
        # A step that starts as 0 or None may have been saved as a tensor, so these say nothing.
        hint = Hint(type(template)) if isinstance(template, enum.Enum) else ANY
        return self.plan(node, hint, path)

    def imitate_flat(self, tensors: dict[str, StoredTensor], template: Any) -> Build:
        rest = dict(tensors)
        root = _nested(rest, template, ())
        if isinstance(root, dict):
            return self.imitate(rest | root, template)
        build = self.imitate(root, template)
        for name in rest if self._strict else ():
            self._report((name,), "is in the file, but not in the template")
        return build

    def _tensor_like(self, node: Node, template: Any, hint: Hint, path: Path) -> Build:
        tensor = node.value if is_tagged_array(node) else scalar_as_tensor(node)
        if not isinstance(tensor, StoredTensor):
            raise MismatchError
        is_key = hint.framework == "jax" and jax_interop.is_key(template)
        if is_key and tensor is node:
            raise MismatchError("only .hpt records that it is a key; load jax.random.key_data(key)")
        if (found := tensor.shape[:-1] if is_key else tensor.shape) != tuple(template.shape):
            raise MismatchError(f"expected the shape {tuple(template.shape)}, found {found}")
        build = self.plan(node, hint, path)
        if hint.framework == "jax" and getattr(template, "committed", True) and template.sharding:
            return lambda: sys.modules["jax"].device_put(build(), template.sharding)
        return build

    def _container_like(
        self, node: Node, template: Any, children: dict[Any, Any], path: Path
    ) -> Build:
        cls: Any = type(template)
        is_record = records.is_record(cls)
        if _is_plain_data(template):
            return self.plan(node, Hint(cls), path)
        if isinstance(template, tuple | list) and not (is_record and _has_names(node)):
            if (stored := stored_children(node)) is None or isinstance(node, dict):
                raise MismatchError
            if len(stored) != len(children):
                raise MismatchError(f"expected {len(children)} items, found {len(stored)}")
            stored = dict(zip(children, stored.values(), strict=True))
        elif (stored := stored_children(node)) is None or not _has_names(node):
            raise MismatchError
        elif is_record:
            claimed, unclaimed = records.claim(records.fields_of(cls), stored)
            stored = claimed | unclaimed
        builds = {
            key: self.imitate(stored.pop(stored_key(key), _ABSENT), child, (*path, key))
            for key, child in children.items()
        }
        for key, extra in stored.items():
            if self._strict:
                self._report((*path, key), "is in the file, but not in the template")
            elif not is_record:
                builds[key] = self.plan(extra, ANY, (*path, key))
        return lambda: self._rebuilt(template, {key: make() for key, make in builds.items()})

    def _rebuilt(self, template: Any, values: dict[Any, Any]) -> Any:
        cls: Any = type(template)
        if records.is_record(cls):
            skipped = {
                field.name: getattr(template, field.name)
                for field in records.fields_of(cls)
                if field.skipped and hasattr(template, field.name)
            }
            return self._delivery.record(cls, values | skipped, True)
        if isinstance(template, dict):
            return like(template, values.items())
        return cls(values if isinstance(template, Mapping) else values.values())


def _has_names(node: Node) -> bool:
    return isinstance(node, dict | Tagged)


def _nested(rest: dict[str, StoredTensor], template: Any, path: Path) -> Node:
    """Take the tensors that the template names out of a flat file's, nested as it is."""
    if (children := children_of(template)) is None:
        return rest.pop(dotted(path), None if template is None else _ABSENT)
    if children and _is_plain_data(template):
        return _ABSENT
    keys = map(stored_key, children)
    nested = {
        key: _nested(rest, child, (*path, key))
        for key, child in zip(keys, children.values(), strict=True)
    }
    return list(nested.values()) if isinstance(template, list | tuple) else nested
