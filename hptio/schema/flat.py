"""Dotted names seen as the nesting that they spell, as far as a class asks for it."""

from dataclasses import dataclass

from hptio.checkpoint.tree import Node
from hptio.schema.hints import Hint
from hptio.schema.modules import is_module
from hptio.schema.records import Field, family
from hptio.schema.spelling import misspelt, near_misses
from hptio.schema.values import MismatchError, as_index

# In the numbering of one list. Each gap becomes a None, so one large number must not fill memory.
MOST_GAPS = 10_000


@dataclass
class Flat:
    """Tensors, and perhaps plain values, by the rest of their names."""

    tensors: dict[str, Node]

    def segments(self) -> dict[str, Node]:
        groups: dict[str, dict[str, Node]] = {}
        children: dict[str, Node] = {}
        for name, tensor in self.tensors.items():
            head, dot, rest = name.partition(".")
            if dot:
                groups.setdefault(head, {})[rest] = tensor
            else:
                children[head] = tensor
        if both := children.keys() & groups.keys():
            raise MismatchError(
                f"{min(both)!r} is both a tensor and a prefix; use from_safetensors"
            )
        return children | {head: Flat(group) for head, group in groups.items()}

    def fields_for(self, cls: type, fields: tuple[Field, ...]) -> dict[str, Node]:
        """A flat file has no entry for None or for an empty container, and no class names."""
        children = self.segments()
        known = {name for field in fields for name in (field.name, *field.old_names)}
        if (more := children.keys() - known) and len(family(cls)) > 1 and not is_module(cls):
            raise MismatchError(
                f"{min(more)!r} may belong to a subclass of {cls.__name__}, which only .hpt records"
            )
        for field in fields:
            if field.required and not children.keys() & {field.name, *field.old_names}:
                if near := near_misses([field.name], more):
                    raise MismatchError(f"{field.name!r} {misspelt(near[field.name])}")
                if field.hint.is_optional:
                    children[field.name] = None
                elif field.hint.is_collection or field.hint.is_mapping:
                    raise MismatchError(
                        f"{field.name!r} is not in the file; if it may be empty, give it a default"
                    )
        return children

    def shaped_for(self, hint: Hint) -> Node:
        """As the dict or the list that the hint asks for."""
        if hint.is_mapping:
            values = hint.arg(1).members
            nested = any(not value.framework and value.is_a(object) for value in values) or bool(
                hint.keys
            )
            return self.segments() if nested else self.tensors
        if not hint.is_collection:
            return self.tensors
        children = self.segments()
        indices = [index for index in map(as_index, children) if index is not None]
        if len(indices) != len(children) or max(indices, default=0) > len(indices) + MOST_GAPS:
            raise MismatchError(f"expected items numbered from 0, found {list(children)[:5]}")
        return [
            children.get(str(index))
            for index in range(max(max(indices, default=-1) + 1, hint.fixed_length or 0))
        ]
