"""The folders of torch.distributed.checkpoint's own writer, as whole tensors.

`.metadata` is a pickle that places each chunk in its tensor and in a file. A chunk is a torch file.
"""

from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.lineage import Lineage
from hptio.checkpoint.tree import Node, Path, is_flat
from hptio.errors import FormatError
from hptio.folders.sets.inside import open_inside
from hptio.folders.sets.joining import Box, Joiner, place
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.damage import check_size, parsing
from hptio.formats.common.omissions import Omissions
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Span
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.spelling import fields_of, name_of, pairs_of
from hptio.formats.pickle.storages import DTYPES, check_pickled_shape
from hptio.formats.pickle.unpickle import unpickle
from hptio.formats.registry import HEAD_BYTES, SAFETENSORS
from hptio.formats.torch.reader import contents_of
from hptio.runtime import limits
from hptio.storage.folder import Folder
from hptio.storage.source import Source
from hptio.tensor.dtype import Shape

METADATA = ".metadata"


def _fields(value: Any) -> dict[str, Any]:
    if len(getattr(value.state, "items", ())) > 100 or (fields := fields_of(value.state)) is None:
        raise ValueError(f"a {name_of(value)} has not the fields of one")
    return fields


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError("a name is no text")
    return value


class _Folder:
    def __init__(self, folder: Folder, options: ReadOptions, where: str, opened: ExitStack) -> None:
        self._folder, self._options, self._where, self._opened = folder, options, where, opened
        self.files: dict[str, Source] = {}
        self.omissions, self.checksums = Omissions(), True
        self._joiner = Joiner(where, opened)
        self._stored: dict[tuple[str, str], Any] = {}
        self._unread_bytes = 0

    def _size(self, value: Any) -> Shape:
        check_pickled_shape(shape := value.args[0], self._where)
        return tuple(shape)

    def tree(self, metadata: dict[str, Any]) -> Node:
        for index, stored in pairs_of(metadata["storage_data"]):
            index = _fields(index)
            offsets = None if index.get("offset") is None else self._size(index["offset"])
            self._stored[_text(index["fqn"]), repr(offsets)] = stored
        paths = fields_of(metadata.get("planner_data")) or {}
        root: dict[Any, Any] = {}
        for name, entry in pairs_of(metadata["state_dict_metadata"]):
            path = paths.get(_text(name), (name,))
            limits.NESTING.check(len(path), self._where)
            if not path or not all(type(k) is str or (type(k) is int and k >= 0) for k in path):
                raise ValueError("a path is no names and numbers")
            self._joiner.count(
                max(0, sum(key for key in path if type(key) is int) - len(self._stored))
            )
            if name_of(entry).endswith(".BytesStorageMetadata"):
                place(root, path, self._item(name, None, path))
            else:
                place(root, path, self._tensor(name, _fields(entry), path))
        return root

    def _item(self, name: str, offsets: Shape | None, path: Path) -> Node:
        stored = _fields(self._stored.pop((name, repr(offsets))))
        location, start, size = _text(stored["relative_path"]), stored["offset"], stored["length"]
        if location not in self.files:
            self.files[location] = open_inside(self._folder, location, self._where)
            self._opened.callback(self.files[location].close)
            self._unread_bytes += self.files[location].size
        check_pickled_shape((start,), self._where)
        check_pickled_shape((size,), self._where)
        file = self.files[location]
        if (
            stored.get("transform_descriptors")
            or not location.endswith(".distcp")
            or SAFETENSORS.recognises(file, file.read(min(start, file.size), HEAD_BYTES))
        ):
            raise FormatError(
                f"{self._where} was written with an extension or another serialisation; save it "
                "again with the defaults of FileSystemWriter"
            )
        check_size(file, start + size)
        self._unread_bytes -= size
        if self._unread_bytes < 0:
            raise ValueError("its chunks overlap in their files")
        try:
            contents = contents_of(
                Span(file, start, size, f"{file.name}, {name!r},"), self._options
            )
        except FormatError as error:
            self.omissions.add(
                path, str(error).rpartition(", holds ")[2], weights=offsets is not None
            )
            return None
        self.omissions.include(contents.omissions, path)
        self.checksums &= contents.checksums
        return contents.root

    def _tensor(self, name: str, entry: dict[str, Any], path: Path) -> Node:
        shape, properties = self._size(entry["size"]), entry["properties"].state
        kind = name_of(
            properties[0] if type(properties) is tuple else _fields(entry["properties"])["dtype"]
        )
        chunks: list[Box] = []
        self._joiner.count(len(entry["chunks"]))
        for chunk in map(_fields, entry["chunks"]):
            offsets, sizes = self._size(chunk["offsets"]), self._size(chunk["sizes"])
            if 0 in sizes:
                continue
            tensor = self._item(name, offsets, path)
            if not isinstance(tensor, StoredTensor) or DTYPES[kind].kind == "packed":
                if sizes == shape:
                    return tensor
                self.omissions.add(path, "chunks that are no plain tensors", weights=True)
                return None
            if (tensor.dtype, tensor.shape) != (DTYPES[kind], sizes):
                raise ValueError(f"a chunk of {name!r:.200} has another dtype or shape than listed")
            chunks.append((offsets, tensor))
        if 0 in shape:
            return MemoryTensor(np.empty(shape, DTYPES[kind].numpy), "torch")
        return self._joiner.joined(name, shape, chunks)


def read_distcp(folder: Folder, options: ReadOptions) -> Checkpoint:
    where = f"the distributed checkpoint in {folder.name or '.'}"
    if not folder.has(METADATA):
        raise FormatError(
            f"{where} has no {METADATA}: its save never finished or had no collectives, or a copy "
            "passed over that hidden file"
        )
    with ExitStack() as opened, parsing(where, f"its {METADATA}"):
        with closing(folder.open(METADATA)) as source:
            opcodes = Opcodes()
            metadata = _fields(unpickle(opcodes.cursor(source), opcodes))
        content = _Folder(folder, options, where, opened)
        root = content.tree(metadata)
        check_tree(root, where)
        checkpoint = Checkpoint(
            root,
            format="distcp",
            name=folder.name,
            stored_bytes=source.size + sum(file.size for file in content.files.values()),
            flat=is_flat(root),
            checksums=content.checksums and options.verify,
            lineage=Lineage(list(content.files.values())),
            close=opened.pop_all().close,
        )
        return content.omissions.noted_in(checkpoint)
