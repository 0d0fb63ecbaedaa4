"""Plans a load: matches a checkpoint to a class or a template, before any tensor is read."""

import enum
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any, cast

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import cast_floats
from hptio.checkpoint.in_memory import scalar_as_tensor
from hptio.checkpoint.tree import Node, Path, Tagged, dict_like, dotted, is_flat, tensors_of
from hptio.errors import SchemaError, format_list
from hptio.folders.options import LoadOptions
from hptio.formats.outline import Outline
from hptio.schema import custom, modules, records
from hptio.schema.builders import MetaBuilder
from hptio.schema.custom import is_tagged_array
from hptio.schema.decode import Build, Decoder
from hptio.schema.flat import FlatGroup
from hptio.schema.hints import ANY, Hint, Scope, is_subclass, parse
from hptio.schema.records import (
    children_of,
    stored_children,
    stored_key,
    tensor_class,
)
from hptio.schema.values import MismatchError, describe
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.frameworks import framework_of
from hptio.tensor.interop import jax_interop

#: The node for a part of the target that the file lacks.
ABSENT = object()
#: The node for a part of a model that a flat file cannot hold, and that the template supplies.
_KEPT = object()


def plan_load(
    checkpoint: Checkpoint, cls: Any, builder: MetaBuilder, options: LoadOptions
) -> Build:
    """Match a checkpoint to `cls`, which is a class, a template or None.

    Returns:
        A function that makes the result, once `builder` has read the tensors.

    Raises:
        SchemaError: For all that does not fit.
    """
    matcher = Matcher(
        builder,
        strict=options.strict,
        halves_as_bits=checkpoint.format == "ftz",
        unnamed="raw" if checkpoint.format == "hpt" else "unknown",
    )
    root = cast_floats(checkpoint.root, options.dtype, options.allow)
    is_template = cls is not None and _is_template(cls)
    hint = Hint(type(cls)) if is_template else hint_for(cls)
    root, is_dotted = _root_for(checkpoint, root, cls, hint)
    if is_template:
        list(records.walk(cls, "the template"))  # Refuses one that contains itself.
        is_dotted = is_dotted or (is_flat(root) and _has_dotted_keys(root))
        build = matcher.match_flat(root, cls) if is_dotted else matcher.match(root, cls)
        verdict = "does not fit the template"
    else:
        # No field's name has a dot, so such keys stand for nesting in any format.
        is_dotted = is_dotted or (records.is_record(hint.origin) and _has_dotted_keys(root))
        build = matcher.plan(FlatGroup(root) if is_dotted else root, hint)
        verdict = "cannot be loaded" if cls is None else f"does not fit {hint}"
    matcher.refuse_problems(f"{checkpoint.name} {verdict}")
    builder.keep_open(checkpoint)
    return build


def hint_for(cls: Any) -> Hint:
    """The hint for the class that a caller passed to a load. None allows anything."""
    if (
        isinstance(cls, type)
        and issubclass(cls, records.MixinBase)
        and not any(records.with_subclasses(cls))
    ):
        raise SchemaError(f"{cls.__qualname__} lacks the @dataclass decorator")
    return ANY if cls is None else parse(cls, Scope())


def _root_for(checkpoint: Checkpoint, root: Node, cls: Any, hint: Hint) -> tuple[Node, bool]:
    """The tree to match, and whether it is a flat dict whose dotted names stand for nesting.

    A flat file may have an outline in its metadata, which holds its plain values and structure.
    """
    if (outline := Outline.of(checkpoint, root)) is None:
        return root, checkpoint.is_flat and isinstance(root, dict)
    if cls is None:
        return {name: each for name, each in outline.by_name().items() if each is not None}, True
    wants_record = any(records.is_record(member.origin) for member in hint.members)
    # A state dict, or a module, takes the tensors by their names.
    if not wants_record and (
        outline.is_record or (_is_template(cls) and _has_dotted_keys(children_of(cls)))
    ):
        return root, True
    tree = outline.tree()
    return (outline.by_name(), True) if tree is None else (tree, False)


def _has_dotted_keys(root: Node) -> bool:
    return (
        isinstance(root, dict)
        and {type(key) for key in root} == {str}
        and any("." in key for key in root)
    )


def _is_template(value: Any) -> bool:
    return children_of(value) is not None or tensor_class(modules.unbox(value)) is not None


class Matcher(Decoder):
    """Walks a template and a stored tree together, and collects all mismatches.

    By itself it builds new values like the template's. A subclass that fills the template overrides
    `match_tensor`, `match_absent`, `match_whole` and `match_extra`.
    """

    #: What messages call the checkpoint.
    noun = "file"

    def refuse_problems(self, heading: str) -> None:
        """Raise one `SchemaError` for all the mismatches, if there are any."""
        if self.problems:
            raise SchemaError(format_list(heading, self.problems))

    def match(self, node: Node, target: Any, path: Path = ()) -> Build:
        """Plan a value like `target` from a node. This is `plan`, for an instance."""
        try:
            if node is _KEPT or modules.names_function(node, target):
                return lambda: target
            if modules.is_code_node(node):
                raise MismatchError(f"is the function {node.value!r:.80} in the {self.noun}")
            if node is ABSENT:
                return self.match_absent(target, path)
            if modules.is_nnx_variable(target):
                content = modules.unbox(target)
                build = self.match(as_key_for(node, content), content, path)
                return lambda: modules.box_like(target, build())
            if tensor_class(target):
                return self.match_tensor(node, target, path)
            if isinstance(target, StoredTensor) or custom.is_omegaconf(type(target)):
                cls = StoredTensor if isinstance(target, StoredTensor) else type(target)
                return self.plan(node, Hint(cls), path)
            if (children := children_of(target)) is not None:
                whole = self.match_whole(node, target, path)
                return whole or self._match_children(node, target, children, path)
            if modules.has_state_dict(type(target)):
                raise MismatchError(f"{type(target).__name__} cannot be a template; use load_into")
        except MismatchError as error:
            expected = type(target).__name__
            self.report(path, str(error) or f"expected {expected}, found {describe(node)}")
            return lambda: None
        # A step that starts as 0 or None may have been saved as a tensor, so these say nothing.
        hint = Hint(type(target)) if isinstance(target, enum.Enum) else ANY
        return self.plan(node, hint, path)

    def match_flat(self, tensors: dict[str, Node], target: Any) -> Build:
        """Plan a value like `target` from entries with dotted names."""
        rest = dict(tensors)
        root = _nest_like(rest, target, ())
        if isinstance(root, dict):
            return self.match(rest | root, target)
        build = self.match(root, target)
        if self._strict:
            for name in rest:
                self.report((name,), "is in the file, but not in the template")
        return build

    def match_absent(self, target: Any, path: Path) -> Build:
        """Deal with a part of the target that the file lacks."""
        self.report(path, f"is not in the {self.noun}")
        return lambda: None

    def match_tensor(self, node: Node, target: Any, path: Path) -> Build:
        """Plan a tensor of the target's class, shape and sharding. Raises `MismatchError`."""
        tensor, hint = _as_tensor(node), Hint(tensor_class(target))
        if not isinstance(tensor, StoredTensor):
            raise MismatchError
        is_key = hint.framework == "jax" and jax_interop.is_key(target)
        if is_key and tensor is node:
            raise MismatchError(
                "expected a JAX random key, found a plain tensor, since only .hpt records keys; "
                "put jax.random.key_data(key) in the template"
            )
        if (found := tensor.shape[:-1] if is_key else tensor.shape) != tuple(target.shape):
            raise MismatchError(f"expected the shape {tuple(target.shape)}, found {found}")
        build = self.plan(node, hint, path)
        if is_subclass(hint.origin, "torch.nn", "Parameter"):
            return build if target.requires_grad else lambda: build().requires_grad_(False)
        if hint.framework == "jax" and (sharding := _sharding_of(target)):
            return lambda: sys.modules["jax"].device_put(build(), sharding)
        return build

    def source_for(self, node: Node, dtype: DType, shape: Shape, path: Path) -> StoredTensor | None:
        """The node's tensor, if it fits this dtype and shape, perhaps by a cast. Else a problem."""
        node = _as_tensor(node)
        is_shaped = isinstance(node, StoredTensor) and node.shape == shape
        if is_shaped and (node.dtype == dtype or node.dtype.kind == dtype.kind == "float"):
            return cast(StoredTensor, node)
        self.report(path, f"expected a {dtype} tensor of shape {shape}, found {describe(node)}")
        return None

    def match_whole(self, node: Node, target: Any, path: Path) -> Build | None:
        """Plan a container that is taken whole from the file. None to match its parts instead."""
        return self.plan(node, Hint(type(target)), path) if _is_plain_data(target) else None

    def match_extra(self, node: Node, path: Path) -> Build | None:
        """Plan an entry that only the file's dict has. None leaves it out."""
        return self.plan(node, ANY, path)

    def _match_children(
        self, node: Node, target: Any, children: dict[Any, Any], path: Path
    ) -> Build:
        is_record = records.is_record(type(target))
        stored, has_names = stored_children(node), isinstance(node, dict | Tagged)
        if stored is None:
            raise MismatchError
        if isinstance(target, tuple | list) and not (is_record and has_names):
            if isinstance(node, dict):
                raise MismatchError
            if len(stored) != len(children):
                raise MismatchError(f"expected {len(children)} items, found {len(stored)}")
            stored = dict(zip(children, stored.values(), strict=True))
        elif not has_names:
            raise MismatchError
        elif is_record:
            matched, unmatched = records.match_fields(records.fields_for(type(target), ANY), stored)
            stored = matched | unmatched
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
        return lambda: self._rebuild(target, {key: make() for key, make in builds.items()})

    def _rebuild(self, template: Any, values: dict[Any, Any]) -> Any:
        """Make a container, a record or a module like the template, with these parts."""
        cls: Any = type(template)
        if modules.is_equinox_module(cls):
            return modules.equinox_replace(template, values)
        if records.is_record(cls):
            skipped = {
                field.name: getattr(template, field.name)
                for field in records.fields_of(cls)
                if hasattr(template, field.name) and field.is_left_out_of(template)
            }
            return self._builder.record(cls, values | skipped, "saved")
        if modules.is_module(cls):
            return modules.with_state(template, values, self._builder.tied)
        if isinstance(template, dict):
            return dict_like(template, values.items())
        if isinstance(template, MutableMapping):
            # An `nnx.State` unwraps an inner one on assignment, but not in its constructor.
            (result := cls({})).update(values)
            return result
        return cls(values if isinstance(template, Mapping) else values.values())


def _is_plain_data(value: Any) -> bool:
    """Whether a part of a template is only built-in values, such as a history of losses.

    Such a part is loaded as it was saved, with whatever length it had.
    """
    if tensor_class(value) or isinstance(value, enum.Enum) or records.is_record(type(value)):
        return False
    if modules.is_nnx_variable(value) or isinstance(value, StoredTensor) or modules.is_code(value):
        return False
    if (children := children_of(value)) is None:
        return True
    return type(value).__module__ in ("builtins", "collections") and all(
        map(_is_plain_data, [*children, *children.values()])
    )


def _nest_like(rest: dict[str, Node], template: Any, path: Path, absent: Node = ABSENT) -> Node:
    """Take the entries that the template names out of `rest`, and nest them as the template is."""
    if tensor_class(modules.unbox(template)) or dotted(path) in rest:
        return rest.pop(dotted(path), ABSENT)
    if (children := children_of(template)) is None:
        return None if template is None else absent
    if children and _is_plain_data(template):
        return absent
    # The plain values of a model are its structure, unlike the step of a run.
    if modules.is_equinox_module(type(template)) or modules.is_module(type(template)):
        absent = _KEPT
    keys = map(stored_key, children)
    nested = {
        key: _nest_like(rest, child, (*path, key), absent)
        for key, child in zip(keys, children.values(), strict=True)
    }
    return list(nested.values()) if isinstance(template, list | tuple) else nested


def _sharding_of(template: Any) -> Any:
    """The sharding that a JAX array must get to be like the template, if any."""
    sharding = template.sharding if getattr(template, "committed", True) else None
    jax = sys.modules["jax"]
    if not isinstance(abstract := getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        return sharding
    # `jax.eval_shape` gives a mesh without devices, which stands for the one that is set.
    if abstract.empty:
        return None
    if (mesh := jax.sharding.get_mesh()).shape != abstract.shape:
        axes = dict(abstract.shape)
        raise MismatchError(f"its mesh has no devices; load inside jax.set_mesh, with axes {axes}")
    return sharding.update(mesh=mesh)  # type: ignore[union-attr]


def as_key_for(node: Node, template: Any) -> Node:
    """Tag a plain tensor as a JAX random key, if the template has such a key in its place."""
    is_key = framework_of(type(template)) == "jax" and jax_interop.is_key(template)
    if is_key and isinstance(node, StoredTensor) and node.dtype is DType.uint32:
        return Tagged("custom", cast(str, jax_interop.untag(template)[1]), node)
    return node


def _as_tensor(node: Node) -> Node:
    return node.value if is_tagged_array(node) else scalar_as_tensor(node)
