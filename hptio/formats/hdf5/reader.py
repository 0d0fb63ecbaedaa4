"""Groups are dicts, datasets tensors, and the attributes of the root are metadata."""

import json
import posixpath
from contextlib import ExitStack
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import Node, Path, is_flat, tensors_of
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.file import SourceFile
from hptio.formats.common.omissions import Omissions
from hptio.formats.common.options import ReadOptions
from hptio.formats.hdf5.datasets import UnreadableError, calling, library, tensor_of
from hptio.formats.registry import KERAS_SHARD
from hptio.runtime import limits
from hptio.storage.source import Source

_MAGIC = b"\x89HDF\r\n\x1a\n"
# MATLAB puts a block of text before it.
_USER_BLOCK_BYTES = 512
OTHER_SHARDS = ("<other shards>",)


class _Walk:
    def __init__(self, source: Source) -> None:
        self._source, self.omissions = source, Omissions()
        self._tensors: dict[Any, StoredTensor] = {}
        self._groups: set[Any] = set()

    def group(self, group: Any, path: Path) -> dict[str, Node]:
        limits.NESTING.check(len(path), self._source.name)
        self._groups.add(group.id)
        members = {}
        for name in group:
            inner = (*path, name if type(name) is str else name.decode(errors="surrogateescape"))
            try:
                node = self._member(group, name, inner)
            except UnreadableError as why:
                self.omissions.add(inner, str(why), weights=True)
                continue
            if node is not None:
                members[inner[-1]] = node
        return members

    def _member(self, group: Any, name: Any, path: Path) -> Node:
        """None for what holds nothing."""
        h5py = library()
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.SoftLink):
            # Its target is in the tree, or else is another file, which must not be opened.
            target = posixpath.join(group.name, link.path)
            self.omissions.add(path, f"a link to {target!s:.200}", weights=False)
            return None
        if not isinstance(link, h5py.HardLink):
            raise UnreadableError("a link to another file")
        member = group[name]
        if isinstance(member, h5py.Group):
            if member.id in self._groups:
                self.omissions.add(path, "a second name of a group", weights=False)
                return None
            return self.group(member, path) or None
        if not isinstance(member, h5py.Dataset) or member.shape is None:
            return None
        if h5py.check_string_dtype(member.dtype):
            self.omissions.add(path, "text", weights=False, data=True)
            return None
        if member.id not in self._tensors:
            self._tensors[member.id] = tensor_of(member, self._source)
            limits.TENSORS.check(len(self._tensors), self._source.name)
        return self._tensors[member.id]


def _text(value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | int | float):
        return json.dumps(value, default=_text)
    return str(value)


def _is_keras_shard(name: str, file: Any) -> bool:
    """Rather than a whole model that is numbered for its epoch, which has the root's own group."""
    shard = KERAS_SHARD.fullmatch(name)
    return bool(shard and not file.attrs and not (int(shard["number"]) and "vars" in list(file)))


def recognises(source: Source, head: bytes) -> bool:
    return head.startswith(_MAGIC) or source.read(_USER_BLOCK_BYTES, len(_MAGIC)) == _MAGIC


def read(source: Source, options: ReadOptions) -> Checkpoint:
    walk = _Walk(source)
    with ExitStack() as opened, calling(source.name):
        opened.callback(source.close)
        file = opened.enter_context(library().File(SourceFile(source), "r", rdcc_nbytes=MIB))
        root = walk.group(file["/"], ())
        check_tree(root, source.name)
        nbytes = sum(tensor.nbytes for tensor in tensors_of(root))
        limits.DECOMPRESSED_BYTES.check(
            nbytes - limits.FREE_DECOMPRESSION * source.size, source.name
        )
        if _is_keras_shard(source.name, file):
            why = "this is one shard of Keras's; put it beside the others and their .weights.json"
            walk.omissions.weights[OTHER_SHARDS] = why
        checkpoint = Checkpoint(
            root,
            format="hdf5",
            name=source.name,
            metadata={_text(key): _text(value) for key, value in file.attrs.items()},
            stored_bytes=source.size,
            flat=is_flat(root),
            close=opened.pop_all().close,
        )
        return walk.omissions.noted_in(checkpoint)
