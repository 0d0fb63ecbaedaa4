"""Keeps the tree of a typed object in a format that has only named tensors, such as safetensors.

The outline is that tree without its tensors: its classes and its plain values. It is stored as JSON
in the metadata, under `OUTLINE_KEY`.
"""

import base64
import json
import math
import struct
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.in_memory import scalar_as_tensor
from hptio.checkpoint.stored import UnreadableTensor
from hptio.checkpoint.tree import (
    Node,
    Path,
    Tagged,
    dotted,
    is_flat,
    leaves,
    map_tensors,
    plain_key,
)
from hptio.errors import FormatError
from hptio.formats.common.reading import errors_as_damage
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.common.writing import OUTLINE_KEY, Content, flatten
from hptio.formats.hpt.nodes import UnknownIdError, Unpacker, pack_tree
from hptio.tensor.frameworks import Framework

#: A tensor's number in an outline is the position of its framework here.
_FRAMEWORKS: tuple[Framework | None, ...] = (None, "numpy", "torch", "jax", "hptio")
_FLOAT = struct.Struct("<d")


def _is_record(node: Node) -> bool:
    return isinstance(node, Tagged) and node.kind == "record"


def _is_tensor(node: Node) -> bool:
    return isinstance(scalar_as_tensor(node), StoredTensor)


def _children(node: Node) -> Iterator[tuple[Any, Node]]:
    while isinstance(node, Tagged) and node.has_children:
        node = node.value
    if isinstance(node, dict):
        yield from ((plain_key(key), child) for key, child in node.items())
    elif isinstance(node, list | tuple):
        yield from enumerate(node)


def _values(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node]]:
    """Yield the path and the value of each largest subtree that holds no tensor."""
    for key, child in _children(node):
        if any(_is_tensor(leaf) for _, leaf in leaves(child)):
            yield from _values(child, (*path, key))
        else:
            yield (*path, key), child


def _outside_records(node: Node) -> Iterator[Node]:
    """Yield the outermost records, and the leaves that are in no record."""
    if _is_record(node) or not (children := list(_children(node))):
        yield node
    else:
        for _, child in children:
            yield from _outside_records(child)


def _to_json(item: Any) -> Any:
    """Turn a packed tree into JSON values. Bytes, NaN and the infinities become objects."""
    if isinstance(item, list | tuple):
        return list(map(_to_json, item))
    if isinstance(item, bytes):
        return {"binary": base64.b64encode(item).decode()}
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": _FLOAT.pack(item).hex()}
    return item


def _from_json(item: Any) -> Any:
    if isinstance(item, list):
        return tuple(map(_from_json, item))
    if not isinstance(item, dict):
        return item
    if "binary" in item:
        return base64.b64decode(item["binary"], validate=True)
    return _FLOAT.unpack(bytes.fromhex(item["float"]))[0]


def outline_metadata(root: Node) -> dict[str, str]:
    """Give the metadata entry that holds a tree's outline."""
    tensors = (leaf for _, leaf in leaves(root) if isinstance(leaf, StoredTensor))
    packed = pack_tree(root, {tensor: _FRAMEWORKS.index(tensor.framework) for tensor in tensors})
    return {OUTLINE_KEY: json.dumps(_to_json(packed), separators=(",", ":"))}


def flatten_with_outline(content: Content, format: str) -> Content:
    """Flatten the content to tensors by dotted name, with an outline if its records need one.

    Raises:
        FormatError: If there are plain values outside the records, which may not be dropped.
    """
    if is_flat(content.root):
        return content
    metadata = {key: text for key, text in content.metadata.items() if key != OUTLINE_KEY}
    parts = list(_outside_records(content.root))
    records = list(filter(_is_record, parts))
    values = [each for each in parts if not (each is None or _is_record(each))]
    has_loose_values = any(not _is_tensor(leaf) for _, leaf in leaves(values))
    needs_outline = content.needs_classes or any(True for each in records for _ in _values(each))
    if has_loose_values or not (records and needs_outline):
        root = flatten(content.root, format, content.allow)
        return replace(content, root=root, metadata=metadata)
    root = flatten(content.root, format, None)
    return replace(content, root=root, metadata=metadata | outline_metadata(content.root))


class Outline:
    """The outline of a flat checkpoint, and the tensors that fill it, which may have been cast."""

    def __init__(self, checkpoint: Checkpoint, tensors: dict[str, StoredTensor]) -> None:
        self._tensors, where = tensors, checkpoint.name
        placeholders = [UnreadableTensor(where) for _ in _FRAMEWORKS]
        for placeholder, framework in zip(placeholders, _FRAMEWORKS, strict=True):
            placeholder.framework = framework
        try:
            with errors_as_damage(where, f"its metadata {OUTLINE_KEY!r}"):
                packed = _from_json(json.loads(checkpoint.metadata[OUTLINE_KEY]))
                self.root = Unpacker(placeholders, where).node(packed)
        except UnknownIdError as error:
            raise FormatError(
                f"{where} uses {error}, which this release lacks; upgrade hptio"
            ) from None
        check_tree(self.root, where)
        self.is_record = _is_record(self.root)

    @classmethod
    def of(cls, checkpoint: Checkpoint, root: Node) -> "Outline | None":
        """Read a checkpoint's outline. None if it has none, or if `root` is a tree already."""
        if OUTLINE_KEY in checkpoint.metadata and is_flat(root):
            return cls(checkpoint, root)
        return None

    def by_name(self) -> dict[str, Node]:
        """Give the plain values and the tensors, by dotted name."""
        return {dotted(path): value for path, value in _values(self.root)} | self._tensors

    def tree(self) -> Node | None:
        """Rebuild the saved tree. None if tensors have since been renamed, added or removed."""
        names = {dotted(path) for path, leaf in leaves(self.root) if _is_tensor(leaf)}
        return map_tensors(self.root, self._tensor) if names == self._tensors.keys() else None

    def _tensor(self, path: Path, placeholder: StoredTensor) -> StoredTensor:
        tensor = self._tensors[dotted(path)]
        tensor.framework = tensor.framework or placeholder.framework
        return tensor


def with_outline_values(checkpoint: Checkpoint, root: Node) -> Node:
    """Add the plain values of the checkpoint's outline, if any, to `root`, by dotted name."""
    outline = Outline.of(checkpoint, root)
    return outline.by_name() if outline else root


def was_saved_from_class(checkpoint: Checkpoint) -> bool:
    """Tell whether the checkpoint was saved from an instance of a class."""
    outline = Outline.of(checkpoint, checkpoint.root)
    return outline.is_record if outline else _is_record(checkpoint.root)
