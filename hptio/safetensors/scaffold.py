"""Writes the Python source of dataclasses that fit a checkpoint.

Text from the file reaches the source only as an ASCII string literal or a cleaned identifier.
"""

import builtins
import keyword
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.mapping.names import NameIndex
from hptio.schema.values import as_index
from hptio.storage.folder import Src, StorageOptions

_DEEPEST = 24
_FROM_HPTIO = {"FromSafeTensors", "Map", "Savable", "Tensor"}
_IMPORTED = _FROM_HPTIO | {"Annotated", "dataclass", "np"}
_NOT_FOR_FIELDS = _IMPORTED | {
    "list",
    "dict",
    "int",
    "self",
    "mro",
    "save",
    "load",
    "read_meta",
    "from_safetensors",
    "to_safetensors",
}
_NOT_FOR_CLASSES = _IMPORTED | {"Model", *dir(builtins)}


@dataclass(frozen=True)
class _TensorType:
    """The type of a tensor."""

    annotation: str


@dataclass(frozen=True)
class _ListType:
    """The type of numbered items: a list, or a dict by number if there are gaps."""

    item: "_Type"
    gaps: bool


@dataclass(frozen=True)
class _FieldType:
    """A field for one segment of the names, or with `absolute` for one whole name."""

    segment: str
    type: "_Type"
    optional: bool = False
    absolute: bool = False


@dataclass(frozen=True)
class _ClassType:
    """The type of a group of named fields. Equal ones become one dataclass."""

    members: tuple[_FieldType, ...]


_Type: TypeAlias = _TensorType | _ListType | _ClassType
#: The tensors under one prefix, by the remaining segments of their names. None stands for an entry
#: that gets no field here, but that a list would stumble over.
_Group: TypeAlias = list[tuple[list[str], StoredTensor | None]]


def _leaf(tensors: list[StoredTensor]) -> _TensorType:
    packed = any(tensor.dtype.kind == "packed" for tensor in tensors)
    return _TensorType("Tensor" if packed else "np.ndarray")


def _infer_type(instances: list[_Group]) -> _Type:
    """Find one type that fits each of these groups. What only some of them have is optional."""
    leaves: dict[str, list[StoredTensor]] = {}
    groups: dict[str, list[_Group]] = {}
    labels: list[set[str]] = []
    may_be_list = True
    for instance in instances:
        inside: dict[str, _Group] = {}
        for (head, *rest), tensor in instance:
            if rest:
                inside.setdefault(head, []).append((rest, tensor))
            elif tensor is not None:
                leaves.setdefault(head, []).append(tensor)
        for head, group in inside.items():
            if any(tensor is not None for _, tensor in group):
                groups.setdefault(head, []).append(group)
        labels.append({segments[0] for segments, tensor in instance if tensor is not None})
        may_be_list &= all(segments[0] in labels[-1] for segments, _ in instance)

    if (
        may_be_list
        and not (leaves and groups)
        and all(as_index(label) is not None for label in (*leaves, *groups))
    ):
        gaps = any(max(map(int, each)) >= len(each) for each in labels)
        if leaves:
            return _ListType(_leaf([tensor for each in leaves.values() for tensor in each]), gaps)
        return _ListType(_infer_type([group for each in groups.values() for group in each]), gaps)
    members = [
        _FieldType(head, _leaf(found), len(found) < len(instances))
        for head, found in leaves.items()
    ]
    members += [
        _FieldType(head, _infer_type(found), len(found) < len(instances))
        for head, found in groups.items()
    ]
    return _ClassType(tuple(sorted(members, key=lambda member: member.segment)))


def _unique(name: str, taken: set[str], counts: dict[str, int]) -> str:
    """Take a free identifier: `name`, with a number if needed. `counts` has the last numbers."""
    candidate = name
    while candidate in taken or keyword.iskeyword(candidate):
        counts[name] = counts.get(name, 1) + 1
        candidate = f"{name}{counts[name]}"
    taken.add(candidate)
    return candidate


def _words(text: str) -> list[str]:
    return re.findall(r"[A-Za-z0-9]+", text[:80])


def _literal(text: str) -> str:
    return '"' + text.encode("unicode_escape").decode().replace('"', '\\"') + '"'


class _SourceWriter:
    """Collects the source of the dataclasses, each after those that it uses."""

    def __init__(self) -> None:
        self.blocks: list[str] = []
        self._names: dict[_ClassType, str] = {}
        self._taken = set(_NOT_FOR_CLASSES)
        self._counts: dict[str, int] = {}

    def annotation(self, of: _Type, label: str) -> str:
        """The annotation for a type, which is declared first if it is a new class."""
        if isinstance(of, _TensorType):
            return of.annotation
        if isinstance(of, _ListType):
            item = self.annotation(of.item, label[:-1] if label.endswith("s") else f"{label}_item")
            return f"dict[int, {item}]" if of.gaps else f"list[{item}]"
        if of not in self._names:
            self._names[of] = name = _unique(_class_name(of, label), self._taken, self._counts)
            self.declare(of, name)
        return self._names[of]

    def declare(self, struct: _ClassType, name: str, bases: str = "") -> None:
        """Add the source of one dataclass."""
        annotations = [self.annotation(member.type, member.segment) for member in struct.members]
        # A field with a default would hide a class of the same name from the annotations after it.
        taken = _NOT_FOR_FIELDS | {
            word for each in annotations for word in re.findall(r"\w+", each)
        }
        counts: dict[str, int] = {}
        lines = []
        for member, annotation in zip(struct.members, annotations, strict=True):
            identifier = "_".join(_words(member.segment)) or (
                "items" if isinstance(member.type, _ListType) else "tensor"
            )
            identifier = _unique(
                f"item_{identifier}" if identifier[0].isdigit() else identifier, taken, counts
            )
            annotation += " | None" * member.optional
            if member.absolute or identifier != member.segment:
                argument = "tensor_name=" * member.absolute + _literal(member.segment)
                annotation = f"Annotated[{annotation}, Map({argument})]"
            lines.append(f"    {identifier}: {annotation}{' = None' * member.optional}")
        body = "\n".join(lines or ["    pass"])
        self.blocks.append(f"@dataclass(kw_only=True)\nclass {name}{bases}:\n{body}")

    def source(self) -> str:
        body = "\n\n\n".join(self.blocks)
        # String literals could spell anything, so they are left out of the search for names.
        used = set(re.findall(r"\w+", re.sub(r'"(?:[^"\\]|\\.)*"', "", body)))
        imports = "from dataclasses import dataclass\n"
        if "Annotated" in used:
            imports += "from typing import Annotated\n"
        if "np" in used:
            imports += "\nimport numpy as np\n"
        imports += f"\nfrom hptio import {', '.join(sorted(used & _FROM_HPTIO))}\n"
        return f"{imports}\n\n{body}\n"


def _class_name(struct: _ClassType, label: str) -> str:
    # These two shapes are shared by all sorts of layers, so no one layer's name suits them.
    segments = [member.segment for member in struct.members]
    if segments in (["weight"], ["bias", "weight"]):
        return "Weight" if len(segments) == 1 else "WeightAndBias"
    name = "".join(word[0].upper() + word[1:] for word in _words(label))
    if not name[:1].isalpha() or name in _NOT_FOR_CLASSES:
        return f"Inner{name}"
    return f"{name}Module" if name == label else name


def _root(entries: Iterable[tuple[str, object]]) -> _ClassType:
    """The type of the whole model. Names that are too deep, or have empty segments, stay whole."""
    regular: _Group = []
    irregular = []
    for name, entry in entries:
        segments, tensor = name.split("."), entry if isinstance(entry, StoredTensor) else None
        is_regular = all(segments) and len(segments) <= _DEEPEST
        regular.append((segments[:_DEEPEST], tensor if is_regular else None))
        if tensor is not None and not is_regular:
            irregular.append(_FieldType(name, _leaf([tensor]), absolute=True))
    described = _infer_type([regular]) if regular else _ClassType(())
    if isinstance(described, _ClassType):
        return _ClassType((*described.members, *irregular))
    return _ClassType((_FieldType("", described), *irregular))


def scaffold(src: Src, storage_options: StorageOptions = None) -> str:
    """Write a module whose class `Model` loads every tensor of `src` with `from_safetensors`."""
    with open_checkpoint(src, LoadOptions(storage_options=storage_options)) as checkpoint:
        names = NameIndex(checkpoint.root)
    module = _SourceWriter()
    root = _root((name, names[name]) for name in names.leaves)
    module.declare(root, "Model", "(Savable, FromSafeTensors)")
    return module.source()
