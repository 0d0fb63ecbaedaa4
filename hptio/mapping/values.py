"""A model's plain values, put in the places of the original's for an export."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from hptio.checkpoint.tree import Node, Tagged, like, plain, plain_key, tensors_of
from hptio.compress.settings import Inherited
from hptio.errors import SchemaError
from hptio.mapping.config import Setting
from hptio.mapping.instances import Instance, defaulted, emptied
from hptio.mapping.names import join
from hptio.mapping.steps import Source
from hptio.mapping.targets import is_tensor
from hptio.schema import equinox, flax, modules, records
from hptio.schema.children import children_of, stored_key
from hptio.schema.encode import Encoder


def _prefixes(name: str) -> Iterator[str]:
    """The name, and those of all that it lies in."""
    while name:
        yield name
        name = name.rpartition(".")[0]


class Values:
    """All that a model holds besides tensors."""

    def __init__(self, is_ignored: Callable[[str], bool]) -> None:
        self._is_ignored = is_ignored
        #: By name, each part without a tensor, and the parts of that.
        self._by_name: dict[str, Any] = {}
        #: Those that are lost unless they find a place.
        self._needed: list[str] = []
        self._placed: set[str] = set()
        #: Those that a default, a constant or the config brings back.
        self._implied: set[str] = set()
        #: The records whose maps have been read.
        self._mapped: set[str] = set()
        self.settings: dict[str, Setting] = {}
        self.problems: list[str] = []

    def add_instance(self, instance: Instance) -> None:
        """Under the names that its maps give."""
        for name, value in instance.defaults.items():
            self.add(value, name, is_needed=False)
        for name, value in (instance.values | instance.empty).items():
            self.add(value, name)
        self._needed += sorted(instance.emptied)
        self._by_name |= instance.containers
        self.settings |= instance.settings

    def add(self, value: Any, name: str = "", *, is_needed: bool = True) -> bool:
        """Under the names that a save gives. Returns whether there is no tensor in it."""
        value = flax.unboxed(value)
        if is_tensor(value):
            return False
        if hasattr(value, "to_safetensors") and self._mapped.isdisjoint(["", *_prefixes(name)]):
            self._mapped.add(name)
            self._add_settings(Instance(value, name, name))
        # A module's other attributes are its architecture, which its constructor sets.
        is_module = modules.is_module(type(value)) or equinox.is_module(type(value))
        is_needed = is_needed and not is_module and name not in self._implied
        children, is_record = children_of(value), records.is_record(type(value))
        defaults = defaulted(value) if is_needed and is_record else ()
        are_plain = [
            self.add(
                child, join(name, str(stored_key(k))), is_needed=is_needed and k not in defaults
            )
            for k, child in (children or {}).items()
        ]
        if is_needed and is_record:
            self._needed += sorted({join(name, each) for each in emptied(value)} - self._implied)
        elif is_needed and children is None and value is not None:
            self._needed.append(name)
        if all(are_plain):
            self._by_name[name] = value
        return all(are_plain)

    def _add_settings(self, instance: Instance) -> None:
        self._implied |= instance.implied
        self.problems += instance.config_problems
        self.problems += [
            f"{field!r} has a Map that changes it, which remap= would pass over; use one of the two"
            for field, (step, _) in instance.tensors.items()
            if not isinstance(step, Source)
        ]
        for key, setting in instance.settings.items():
            if (first := self.settings.setdefault(key, setting)).value != setting.value:
                self.problems.append(f"{first.field!r} and {setting.field!r} differ on {key!r}")

    def rename(self, sources: Mapping[str, str]) -> None:
        """Give the values that rules have renamed their names in the original."""
        moved = {sources[n]: self._by_name.pop(n) for n in sources if n in self._by_name}
        self._by_name |= moved
        self._needed = [sources.get(name, name) for name in self._needed]

    def put_into(self, node: Node, name: str = "") -> Node:
        """The original's tree with these values. Those of which the model says nothing stay."""
        if name in self._by_name and not tensors_of(node):
            value = self._by_name[name]
            try:
                new = node if self._is_ignored(name) else Encoder().encode(value, Inherited())
            except SchemaError:
                pass  # A module's functions are no data, but what lies beside them is.
            else:
                self._placed.add(name)
                return node if repr(plain(new)) == repr(plain(node)) else new
        if isinstance(node, Tagged) and node.has_children:
            return replace(node, value=self.put_into(node.value, name))
        if isinstance(node, dict):
            inner = (self.put_into(v, join(name, str(plain_key(k)))) for k, v in node.items())
            return like(node, zip(node, inner, strict=True))
        if isinstance(node, list | tuple):
            return type(node)(self.put_into(v, join(name, str(n))) for n, v in enumerate(node))
        is_gone = name not in self._by_name and any(p in self._by_name for p in _prefixes(name))
        if is_gone and not (node is None or tensors_of(node) or self._is_ignored(name)):
            self.problems.append(f"{name!r} is a plain value of the original, but not of the model")
        return node

    def unplaced(self) -> list[str]:
        """A line for each that `put_into` has found no place for."""
        return [
            f"{name!r} is a plain value, which the original has no place for"
            for name in self._needed
            if self._placed.isdisjoint(_prefixes(name))
        ]
