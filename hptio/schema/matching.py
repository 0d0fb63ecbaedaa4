"""Matching a target against a checkpoint: a template, a state to fill, or a rank's shards."""

import enum
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any, cast

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import cast_floats
from hptio.checkpoint.derived import scalar_as_tensor
from hptio.checkpoint.tree import Node, Path, Tagged, dotted, is_flat, like, tensors_of
from hptio.errors import SchemaError, listing
from hptio.folders.options import LoadOptions
from hptio.formats.outline import Outline
from hptio.schema import equinox, flax, modules, omega, records
from hptio.schema.builders import MetaBuilder
from hptio.schema.children import (
    check_nesting,
    children_of,
    stored_children,
    stored_key,
    tensor_class,
)
from hptio.schema.choices import is_tagged_array
from hptio.schema.decode import Build, Decoder
from hptio.schema.flat import Flat
from hptio.schema.hints import ANY, Hint, Scope, parse
from hptio.schema.values import MismatchError, describe
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.frameworks import framework_of
from hptio.tensor.interop import jax_interop

ABSENT = object()
#: For a part of a model that a file of tensors cannot hold, and which the template supplies.
_KEPT = object()


def _is_plain_data(value: Any) -> bool:
    """Such a part of a template, a history of losses say, has nothing to add to the file."""
    if tensor_class(value) or isinstance(value, enum.Enum) or records.is_record(type(value)):
        return False
    if flax.is_variable(value) or isinstance(value, StoredTensor) or equinox.is_code(value):
        return False
    if (children := children_of(value)) is None:
        return True
    return type(value).__module__ in ("builtins", "collections") and all(
        map(_is_plain_data, [*children, *children.values()])
    )


def _is_template(value: Any) -> bool:
    return children_of(value) is not None or tensor_class(flax.unboxed(value)) is not None


class Matcher(Decoder):
    """Walks a target and a stored tree together. Every mismatch is noted before any read.

    By itself it builds new values like the target's. A subclass that fills the target overrides
    `match_tensor`, `match_absent`, `match_whole` and `match_extra`.
    """

    #: What messages call the checkpoint.
    noun = "file"

    def refuse_problems(self, heading: str) -> None:
        if self.problems:
            raise SchemaError(listing(heading, self.problems))

    def match(self, node: Node, target: Any, path: Path = ()) -> Build:
        try:
            if node is _KEPT or equinox.stands_for(node, target):
                return lambda: target
            if equinox.is_code_node(node):
                raise MismatchError(f"is the function {node.value!r:.80} in the {self.noun}")
            if node is ABSENT:
                return self.match_absent(target, path)
            if flax.is_variable(target):
                content = flax.unboxed(target)
                build = self.match(as_key_for(node, content), content, path)
                return lambda: flax.boxed_like(target, build())
            if tensor_class(target):
                return self.match_tensor(node, target, path)
            if isinstance(target, StoredTensor) or omega.is_config(type(target)):
                cls = StoredTensor if isinstance(target, StoredTensor) else type(target)
                return self.plan(node, Hint(cls), path)
            if (children := children_of(target)) is not None:
                whole = self.match_whole(node, target, path)
                return whole or self._match_children(node, target, children, path)
            if modules.has_state_dict(type(target)):
                raise MismatchError(f"a {type(target).__name__} is no template; use load_into")
        except MismatchError as error:
            expected = type(target).__name__
            self.report(path, str(error) or f"expected {expected}, found {describe(node)}")
            return lambda: None
        # A step that starts as 0 or None may have been saved as a tensor, so these say nothing.
        hint = Hint(type(target)) if isinstance(target, enum.Enum) else ANY
        return self.plan(node, hint, path)

    def match_flat(self, tensors: dict[str, Node], target: Any) -> Build:
        rest = dict(tensors)
        root = _nested(rest, target, ())
        if isinstance(root, dict):
            return self.match(rest | root, target)
        build = self.match(root, target)
        for name in rest if self._strict else ():
            self.report((name,), "is in the file, but not in the template")
        return build

    def match_absent(self, target: Any, path: Path) -> Build:
        """For a part of the target that the file lacks."""
        self.report(path, f"is not in the {self.noun}")
        return lambda: None

    def match_tensor(self, node: Node, target: Any, path: Path) -> Build:
        """Raises `MismatchError`."""
        tensor, hint = _as_tensor(node), Hint(tensor_class(target))
        if not isinstance(tensor, StoredTensor):
            raise MismatchError
        is_key = hint.framework == "jax" and jax_interop.is_key(target)
        if is_key and tensor is node:
            raise MismatchError("only .hpt records that it is a key; load jax.random.key_data(key)")
        if (found := tensor.shape[:-1] if is_key else tensor.shape) != tuple(target.shape):
            raise MismatchError(f"expected the shape {tuple(target.shape)}, found {found}")
        build = self.plan(node, hint, path)
        if modules.is_subclass(hint.origin, "torch.nn", "Parameter"):
            return build if target.requires_grad else lambda: build().requires_grad_(False)
        if hint.framework == "jax" and (sharding := _sharding_of(target)):
            return lambda: sys.modules["jax"].device_put(build(), sharding)
        return build

    def source_for(self, node: Node, dtype: DType, shape: Shape, path: Path) -> StoredTensor | None:
        """The node, if it can fill memory of this dtype and shape, perhaps after a cast."""
        node = _as_tensor(node)
        is_shaped = isinstance(node, StoredTensor) and node.shape == shape
        if is_shaped and (node.dtype == dtype or node.dtype.kind == dtype.kind == "float"):
            return cast(StoredTensor, node)
        self.report(path, f"expected a {dtype} tensor of shape {shape}, found {describe(node)}")
        return None

    def match_whole(self, node: Node, target: Any, path: Path) -> Build | None:
        """For a container that is taken from the file as it is. None to go through its parts."""
        return self.plan(node, Hint(type(target)), path) if _is_plain_data(target) else None

    def match_extra(self, node: Node, path: Path) -> Build | None:
        """For an entry that only the file's dict has. None leaves it out."""
        return self.plan(node, ANY, path)

    def _match_children(
        self, node: Node, target: Any, children: dict[Any, Any], path: Path
    ) -> Build:
        is_record = records.is_record(type(target))
        if isinstance(target, tuple | list) and not (is_record and _has_names(node)):
            if (stored := stored_children(node)) is None or isinstance(node, dict):
                raise MismatchError
            if len(stored) != len(children):
                raise MismatchError(f"expected {len(children)} items, found {len(stored)}")
            stored = dict(zip(children, stored.values(), strict=True))
        elif (stored := stored_children(node)) is None or not _has_names(node):
            raise MismatchError
        elif is_record:
            claimed, unclaimed = records.claim(records.fields_for(type(target), ANY), stored)
            stored = claimed | unclaimed
        builds = {
            key: self.match(stored.pop(stored_key(key), ABSENT), child, (*path, stored_key(key)))
            for key, child in children.items()
        }
        is_module = modules.is_module(type(target))
        for key, extra in stored.items():
            if self._strict or (is_module and tensors_of(extra)):
                self.report((*path, key), "is in the file, but not in the template")
            elif not (is_record or is_module) and (build := self.match_extra(extra, (*path, key))):
                builds[key] = build
        return lambda: self._rebuilt(target, {key: make() for key, make in builds.items()})

    def _rebuilt(self, template: Any, values: dict[Any, Any]) -> Any:
        cls: Any = type(template)
        if equinox.is_module(cls):
            return equinox.replaced(template, values)
        if records.is_record(cls):
            skipped = {
                field.name: getattr(template, field.name)
                for field in records.fields_of(cls)
                if hasattr(template, field.name) and field.is_left_out_of(template)
            }
            return self._builder.record(cls, values | skipped, "saved")
        if modules.is_module(cls):
            return modules.with_state(template, values, self._builder.holders)
        if isinstance(template, dict):
            return like(template, values.items())
        if isinstance(template, MutableMapping):
            # An `nnx.State` unwraps an inner one on assignment, but not in its constructor.
            (result := cls({})).update(values)
            return result
        return cls(values if isinstance(template, Mapping) else values.values())


def _sharding_of(template: Any) -> Any:
    """`jax.eval_shape` gives a mesh without devices, which stands for the one that is set."""
    sharding = template.sharding if getattr(template, "committed", True) else None
    jax = sys.modules["jax"]
    if not isinstance(abstract := getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    if abstract.empty:
        return None
    if (mesh := jax.sharding.get_mesh()).shape != abstract.shape:
        axes = dict(abstract.shape)
        raise MismatchError(f"its mesh has no devices; load inside jax.set_mesh, with axes {axes}")
    return sharding.update(mesh=mesh)  # type: ignore[union-attr]


def as_key_for(node: Node, template: Any) -> Node:
    """Bare data as a key of the template's generator, which in a model is part of the structure."""
    is_key = framework_of(type(template)) == "jax" and jax_interop.is_key(template)
    if is_key and isinstance(node, StoredTensor) and node.dtype is DType.uint32:
        return Tagged("custom", cast(str, jax_interop.untag(template)[1]), node)
    return node


def _as_tensor(node: Node) -> Node:
    return node.value if is_tagged_array(node) else scalar_as_tensor(node)


def _has_names(node: Node) -> bool:
    return isinstance(node, dict | Tagged)


def _nested(rest: dict[str, Node], template: Any, path: Path, absent: Node = ABSENT) -> Node:
    """Take the values that the template names out of a flat file's, nested as it is."""
    if tensor_class(flax.unboxed(template)) or dotted(path) in rest:
        return rest.pop(dotted(path), ABSENT)
    if (children := children_of(template)) is None:
        return None if template is None else absent
    if children and _is_plain_data(template):
        return absent
    # The plain values of a model are its structure, unlike the step of a run.
    if equinox.is_module(type(template)) or modules.is_module(type(template)):
        absent = _KEPT
    keys = map(stored_key, children)
    nested = {
        key: _nested(rest, child, (*path, key), absent)
        for key, child in zip(keys, children.values(), strict=True)
    }
    return list(nested.values()) if isinstance(template, list | tuple) else nested


def hint_for(cls: Any) -> Hint:
    if isinstance(cls, type) and issubclass(cls, records.Record) and not any(records.family(cls)):
        raise SchemaError(f"{cls.__qualname__} lacks the @dataclass decorator")
    return ANY if cls is None else parse(cls, Scope())


def _is_spelled(root: Node) -> bool:
    return (
        isinstance(root, dict)
        and {type(key) for key in root} == {str}
        and any("." in key for key in root)
    )


def _root_for(checkpoint: Checkpoint, root: Node, cls: Any, hint: Hint) -> tuple[Node, bool]:
    """The tree to match, with any outline's values, and whether its keys spell out the nesting."""
    if (outline := Outline.of(checkpoint, root)) is None:
        return root, checkpoint.is_flat and isinstance(root, dict)
    if cls is None:
        return {name: each for name, each in outline.by_name().items() if each is not None}, True
    wants_record = any(records.is_record(member.origin) for member in hint.members)
    # A state dict, or a module, takes the tensors by their names.
    if not wants_record and (
        outline.is_record or (_is_template(cls) and _is_spelled(children_of(cls)))
    ):
        return root, True
    tree = outline.tree()
    return (outline.by_name(), True) if tree is None else (tree, False)


def plan_load(
    checkpoint: Checkpoint, cls: Any, builder: MetaBuilder, options: LoadOptions
) -> Build:
    """`cls` is a class, a template or None. Raises one `SchemaError` for all that does not fit."""
    matcher = Matcher(
        builder,
        strict=options.strict,
        halves_as_bits=checkpoint.format == "ftz",
        unnamed="raw" if checkpoint.format == "hpt" else "unknown",
    )
    root = cast_floats(checkpoint.root, options.dtype, options.allow)
    is_template = cls is not None and _is_template(cls)
    hint = Hint(type(cls)) if is_template else hint_for(cls)
    root, has_only_names = _root_for(checkpoint, root, cls, hint)
    if is_template:
        check_nesting(cls, "the template")
        by_name = has_only_names or (is_flat(root) and _is_spelled(root))
        build = matcher.match_flat(root, cls) if by_name else matcher.match(root, cls)
        verdict = "does not fit the template"
    else:
        # No field's name has a dot, so such keys spell out the nesting in any format.
        by_name = has_only_names or (records.is_record(hint.origin) and _is_spelled(root))
        build = matcher.plan(Flat(root) if by_name else root, hint)
        verdict = "cannot be loaded" if cls is None else f"does not fit {hint}"
    matcher.refuse_problems(f"{checkpoint.name} {verdict}")
    builder.keep_open(checkpoint)
    return build
