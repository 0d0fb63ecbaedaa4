"""The folders of torch.distributed.checkpoint's own writer, as whole tensors.

`.metadata` is a pickle that places each chunk in its tensor and in a file. A chunk is a torch file.
"""

import math
from bisect import bisect_left
from contextlib import ExitStack, closing
from functools import lru_cache
from itertools import pairwise, product
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import MemoryTensor, SelectedTensor
from hptio.checkpoint.lineage import Lineage
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, is_flat
from hptio.errors import CorruptError, FormatError
from hptio.folders.ranks.manifest import Grid
from hptio.folders.ranks.tensor import Band, JoinedTensor
from hptio.folders.sets.inside import open_inside
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.damage import check_size, parsing
from hptio.formats.common.omissions import Omissions
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Span
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.spelling import fields_of, name_of, pairs_of
from hptio.formats.pickle.storages import DTYPES, check_pickled_shape
from hptio.formats.pickle.unpickle import unpickle
from hptio.formats.torch.reader import contents_of
from hptio.runtime import limits
from hptio.storage.folder import Folder
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape

METADATA = ".metadata"
_KEPT_BANDS = 4


def _fields(value: Any) -> dict[str, Any]:
    if len(getattr(value.state, "items", ())) > 100 or (fields := fields_of(value.state)) is None:
        raise ValueError(f"a {name_of(value)} has not the fields of one")
    return fields


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError("a name is no text")
    return value


def _place(root: dict[Any, Any], path: Path, value: Node) -> None:
    """A number in a path stands for a list, whose gaps are None."""
    node: Any = root
    for key, following in zip(path, [*path[1:], None], strict=True):
        child = value if following is None else {} if type(following) is str else []
        if isinstance(node, list):
            node += [None] * (key + 1 - len(node))
        if (node[key] if isinstance(node, list) else node.get(key)) is None:
            node[key] = child
        elif following is None:
            raise ValueError("two values have one place")
        node = node[key]


class _Folder:
    def __init__(self, folder: Folder, options: ReadOptions, where: str, opened: ExitStack) -> None:
        self._folder, self._options, self._where, self._opened = folder, options, where, opened
        self.files: dict[str, Source] = {}
        self.omissions, self.checksums = Omissions(), True
        self._band = lru_cache(_KEPT_BANDS)(Band)
        opened.callback(self._band.cache_clear)
        self._stored: dict[tuple[str, str], Any] = {}
        self._places = self._unread_bytes = 0

    def _count(self, places: int) -> None:
        self._places += places
        limits.TENSORS.check(self._places, f"{self._where}, with every chunk,")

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
            self._count(max(0, sum(key for key in path if type(key) is int) - len(self._stored)))
            if name_of(entry).endswith(".BytesStorageMetadata"):
                _place(root, path, self._item(name, None, path))
            else:
                _place(root, path, self._tensor(name, _fields(entry), path))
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
        check_size(file := self.files[location], start + size)
        self._unread_bytes -= size
        if self._unread_bytes < 0:
            raise ValueError("its chunks overlap in their files")
        if stored.get("transform_descriptors") or not location.endswith(".distcp"):
            raise FormatError(
                f"{self._where} was written with an extension or another serialisation; convert it "
                "with torch.distributed.checkpoint.format_utils"
            )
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
        chunks: list[tuple[Shape, StoredTensor]] = []
        self._count(len(entry["chunks"]))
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
        return self._joined(name, DTYPES[kind], shape, chunks)

    def _joined(
        self, name: str, dtype: DType, shape: Shape, chunks: list[tuple[Shape, StoredTensor]]
    ) -> StoredTensor:
        """Chunks need not form a grid, so each is cut wherever any of them starts or ends."""
        edges = [{0, length} for length in shape]
        for offsets, tensor in chunks:
            for axis, start, length in zip(edges, offsets, tensor.shape, strict=True):
                axis |= {start, start + length}
        cuts = [sorted(axis) for axis in edges]
        if tuple(axis[-1] for axis in cuts) != shape:
            raise ValueError(f"a chunk reaches beyond {name!r:.200}")
        counts = [len(axis) - 1 for axis in cuts]
        self._count(max(0, math.prod(counts) - len(chunks)))
        cells: dict[Shape, StoredTensor] = {}
        for offsets, tensor in chunks:
            spans = [
                range(bisect_left(axis, start), bisect_left(axis, start + length))
                for axis, start, length in zip(cuts, offsets, tensor.shape, strict=True)
            ]
            for cell in product(*spans):
                if cell in cells:
                    raise ValueError(f"chunks of {name!r:.200} overlap")
                box = tuple(
                    slice(axis[at] - start, axis[at + 1] - start)
                    for axis, at, start in zip(cuts, cell, offsets, strict=True)
                )
                part = Selection.everything(tensor.shape).select(box)
                cells[cell] = tensor if part.shape == tensor.shape else SelectedTensor(tensor, part)
        if len(cells) < math.prod(counts):
            raise CorruptError(f"{self._where} lacks a part of {name!r:.200}: no rank saved it")
        pieces = [cells[cell] for cell in sorted(cells)]
        if len(pieces) == 1:
            return pieces[0]
        lengths = tuple(tuple(end - start for start, end in pairwise(axis)) for axis in cuts)
        grid = Grid(dtype, "torch", lengths, np.arange(len(pieces)))
        return JoinedTensor(grid, pieces.__getitem__, self._band)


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
