"""Python source for dataclasses that fit a checkpoint.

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
from hptio.mapping.names import Names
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
class _Leaf:
    annotation: str


@dataclass(frozen=True)
class _Repeat:
    item: "_Type"
    gaps: bool


@dataclass(frozen=True)
class _Member:
    segment: str
    type: "_Type"
    optional: bool = False
    absolute: bool = False


@dataclass(frozen=True)
class _Struct:
    members: tuple[_Member, ...]


_Type: TypeAlias = _Leaf | _Repeat | _Struct
#: The tensors under one prefix, by the remaining segments of their names. None stands for an entry
#: that gets no field here, but that a list would stumble over.
_Group: TypeAlias = list[tuple[list[str], StoredTensor | None]]


def _leaf(tensors: list[StoredTensor]) -> _Leaf:
    packed = any(tensor.dtype.kind == "packed" for tensor in tensors)
    return _Leaf("Tensor" if packed else "np.ndarray")


def _describe(places: list[_Group]) -> _Type:
    """One type that fits each of these places. What only some of them have is optional."""
    leaves: dict[str, list[StoredTensor]] = {}
    groups: dict[str, list[_Group]] = {}
    labels: list[set[str]] = []
    may_repeat = True
    for place in places:
        inside: dict[str, _Group] = {}
        for (head, *rest), tensor in place:
            if rest:
                inside.setdefault(head, []).append((rest, tensor))
            elif tensor is not None:
                leaves.setdefault(head, []).append(tensor)
        for head, group in inside.items():
            if any(tensor is not None for _, tensor in group):
                groups.setdefault(head, []).append(group)
        labels.append({segments[0] for segments, tensor in place if tensor is not None})
        may_repeat &= all(segments[0] in labels[-1] for segments, _ in place)

    if (
        may_repeat
        and not (leaves and groups)
        and all(as_index(label) is not None for label in (*leaves, *groups))
    ):
        gaps = any(max(map(int, each)) >= len(each) for each in labels)
        if leaves:
            return _Repeat(_leaf([tensor for each in leaves.values() for tensor in each]), gaps)
        return _Repeat(_describe([group for each in groups.values() for group in each]), gaps)
    members = [
        _Member(head, _leaf(found), len(found) < len(places)) for head, found in leaves.items()
    ]
    members += [
        _Member(head, _describe(found), len(found) < len(places)) for head, found in groups.items()
    ]
    return _Struct(tuple(sorted(members, key=lambda member: member.segment)))


def _unique(name: str, taken: set[str], counts: dict[str, int]) -> str:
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


class _Module:
    def __init__(self) -> None:
        self.blocks: list[str] = []
        self._names: dict[_Struct, str] = {}
        self._taken = set(_NOT_FOR_CLASSES)
        self._counts: dict[str, int] = {}

    def annotation(self, of: _Type, label: str) -> str:
        if isinstance(of, _Leaf):
            return of.annotation
        if isinstance(of, _Repeat):
            item = self.annotation(of.item, label[:-1] if label.endswith("s") else f"{label}_item")
            return f"dict[int, {item}]" if of.gaps else f"list[{item}]"
        if of not in self._names:
            self._names[of] = name = _unique(_class_name(of, label), self._taken, self._counts)
            self.declare(of, name)
        return self._names[of]

    def declare(self, struct: _Struct, name: str, bases: str = "") -> None:
        annotations = [self.annotation(member.type, member.segment) for member in struct.members]
        # A field with a default would hide a class of the same name from the annotations after it.
        taken = _NOT_FOR_FIELDS | {
            word for each in annotations for word in re.findall(r"\w+", each)
        }
        counts: dict[str, int] = {}
        lines = []
        for member, annotation in zip(struct.members, annotations, strict=True):
            identifier = "_".join(_words(member.segment)) or (
                "items" if isinstance(member.type, _Repeat) else "tensor"
            )
            identifier = _unique(
                f"item_{identifier}" if identifier[0].isdigit() else identifier, taken, counts
            )
            annotation += " | None" * member.optional
            if member.absolute or identifier != member.segment:
                argument = "tensor_name=" * member.absolute + _literal(member.segment)
                annotation = f"Annotated[{annotation}, Map({argument})]"
            lines.append(f"    {identifier}: {annotation}{' = None' * member.optional}")
        self.blocks.append(
            "\n".join(
                ["@dataclass(kw_only=True)", f"class {name}{bases}:", *(lines or ["    pass"])]
            )
        )

    def source(self) -> str:
        body = "\n\n\n".join(self.blocks)
        # String literals could spell anything, so they are left out of the search for names.
        used = set(re.findall(r"\w+", re.sub(r'"(?:[^"\\]|\\.)*"', "", body)))
        sections = [
            "from dataclasses import dataclass"
            + "\nfrom typing import Annotated" * ("Annotated" in used),
            *["import numpy as np"] * ("np" in used),
            f"from hptio import {', '.join(sorted(used & _FROM_HPTIO))}",
        ]
        return "\n\n".join(sections) + f"\n\n\n{body}\n"


def _class_name(struct: _Struct, label: str) -> str:
    # These two shapes are shared by all sorts of layers, so no one layer's name suits them.
    segments = [member.segment for member in struct.members]
    if segments in (["weight"], ["bias", "weight"]):
        return "Weight" if len(segments) == 1 else "WeightAndBias"
    name = "".join(word[0].upper() + word[1:] for word in _words(label))
    if not name[:1].isalpha() or name in _NOT_FOR_CLASSES:
        return f"Inner{name}"
    return f"{name}Module" if name == label else name


def _root(entries: Iterable[tuple[str, object]]) -> _Struct:
    regular: _Group = []
    odd = []
    for name, entry in entries:
        segments, tensor = name.split("."), entry if isinstance(entry, StoredTensor) else None
        is_regular = all(segments) and len(segments) <= _DEEPEST
        regular.append((segments[:_DEEPEST], tensor if is_regular else None))
        if tensor is not None and not is_regular:
            odd.append(_Member(name, _leaf([tensor]), absolute=True))
    described = _describe([regular]) if regular else _Struct(())
    return _Struct(
        (*(described.members if isinstance(described, _Struct) else [_Member("", described)]), *odd)
    )


def scaffold(src: Src, storage_options: StorageOptions = None) -> str:
    """A module whose class `Model` loads every tensor of `src` with `from_safetensors`."""
    with open_checkpoint(src, LoadOptions(storage_options=storage_options)) as checkpoint:
        names = Names(checkpoint.root)
    module = _Module()
    module.declare(
        _root((name, names[name]) for name in names.leaves),
        "Model",
        "(Savable, FromSafeTensors)",
    )
    return module.source()
