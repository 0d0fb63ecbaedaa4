"""Reading the folders of `torch.distributed.checkpoint` as whole tensors.

Its `FileSystemWriter` saves chunks, each a torch file inside a `.distcp` file, and a pickle named
`.metadata` that places each chunk in its tensor. Its `HuggingFaceStorageWriter` saves slices in
safetensors files, whose metadata says where each starts; no file has a whole tensor's shape.
"""

import json
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from itertools import pairwise, product
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.dependencies import Dependencies
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import SelectedTensor, check_shape
from hptio.checkpoint.tree import Node, Path, is_flat
from hptio.errors import CorruptError, FormatError
from hptio.folders.choosing import ReadFile
from hptio.folders.multifile.parts import insert_at, join_checkpoints, open_inside
from hptio.folders.names import SLICES_FILE
from hptio.folders.packed import original_name
from hptio.folders.ranks.manifest import Grid
from hptio.folders.ranks.tensor import BandCache, JoinedTensor
from hptio.formats.common.reading import Omissions, ReadOptions, check_size, errors_as_damage
from hptio.formats.common.sources import Span
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.pickle.storages import DTYPES, check_pickled_shape
from hptio.formats.pickle.unpickle import Opcodes, fields_of, name_of, pairs_of, unpickle
from hptio.formats.registry import HEAD_BYTES, SAFETENSORS
from hptio.formats.torch.reader import read_torch_tree
from hptio.runtime import limits
from hptio.storage.folder import Folder
from hptio.storage.source import Source
from hptio.tensor.dtype import Shape

_METADATA, _OFFSETS_KEY = ".metadata", "DCP_SHARDING_INFO"

#: The offsets at which a part of a tensor starts, and that part.
_Chunk = tuple[Shape, StoredTensor]


class _ChunkJoiner:
    """Joins the chunks that ranks saved of one checkpoint's tensors, and bounds their number."""

    def __init__(self, where: str, opened: ExitStack) -> None:
        self._where, self._count = where, 0
        self._bands = BandCache()
        opened.callback(self._bands.clear)

    def count(self, chunks: int) -> None:
        """Count more chunks against the limit on tensors."""
        self._count += chunks
        limits.TENSORS.check(self._count, f"{self._where}, with every chunk,")

    def joined(self, name: str, shape: Shape, chunks: Sequence[_Chunk]) -> StoredTensor:
        """One tensor from its chunks, which must cover it exactly.

        They need not form a grid, so each is cut wherever any of them starts or ends.
        """
        edges = [{0, length} for length in shape]
        for offsets, tensor in chunks:
            for axis, start, length in zip(edges, offsets, tensor.shape, strict=True):
                axis |= {start, start + length}
        cuts = [sorted(axis) for axis in edges]
        if tuple(axis[-1] for axis in cuts) != shape:
            raise ValueError(f"a chunk reaches beyond {name!r:.200}")
        counts = [len(axis) - 1 for axis in cuts]
        self.count(max(0, math.prod(counts) - len(chunks)))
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
        first, *others = pieces = [cells[cell] for cell in sorted(cells)]
        if not others:
            return first
        if first.dtype.kind == "packed" or any(each.dtype != first.dtype for each in others):
            raise ValueError(f"the chunks of {name!r:.200} differ in dtype, or are packed")
        lengths = tuple(tuple(end - start for start, end in pairwise(axis)) for axis in cuts)
        grid = Grid(first.dtype, first.framework, lengths, np.arange(len(pieces)))
        return JoinedTensor(grid, pieces.__getitem__, self._bands)


def _slices_in(part: Checkpoint) -> dict[str, _Chunk]:
    """Each tensor of one safetensors file, with its offsets in the whole."""
    if _OFFSETS_KEY not in part.metadata:
        raise FormatError(f"{part.name} has no {_OFFSETS_KEY}, so its slices cannot be placed")
    with errors_as_damage(part.name, f"its {_OFFSETS_KEY}"):
        stated = json.loads(part.metadata[_OFFSETS_KEY])
        boxes = {name: (tuple(stated[name]["saved_offsets"]), part[name]) for name in part}
        for offsets, _ in boxes.values():
            check_shape(offsets, part.name)
    return boxes


def _join_slices(name: str, boxes: list[_Chunk], joiner: _ChunkJoiner) -> StoredTensor:
    # A rank that gets no rows of a tensor saves an empty slice.
    if not (filled := [box for box in boxes if box[1].nbytes]):
        return boxes[0][1]
    ends = [map(sum, zip(offsets, each.shape, strict=True)) for offsets, each in filled]
    return joiner.joined(name, tuple(map(max, zip(*ends, strict=True))), filled)


def read_slices(folder: Folder, names: list[str], read: ReadFile) -> Checkpoint:
    """Read the safetensors files of `HuggingFaceStorageWriter`."""
    where = f"the set of ranks' files in {folder.name or '.'}"
    names = [n for n in names if original_name(n) == n or original_name(n) not in names]
    files = [match for name in names if (match := SLICES_FILE.fullmatch(name))]
    if len(counts := {int(each["count"]) for each in files}) > 1:
        raise FormatError(f"{where} mixes several saves; move the older files away")
    with ExitStack() as opened, errors_as_damage(where, "their layout"):
        parts = [opened.enter_context(read(folder.open(name))) for name in names]
        boxes: dict[str, list[_Chunk]] = defaultdict(list)
        for part in parts:
            for name, box in _slices_in(part).items():
                boxes[name].append(box)
        joiner = _ChunkJoiner(where, opened)
        root = {name: _join_slices(name, each, joiner) for name, each in boxes.items()}
        whole = join_checkpoints(
            parts, root, folder.name, opened, without=(_OFFSETS_KEY, "DCP_VERSION")
        )
    count = counts.pop()
    if absent := set(range(1, count + 1)) - {int(each["number"]) for each in files}:
        whole.omitted[("<other shards>",)] = f"no rank's file {min(absent)} of {count} is there"
    # Whole tensors, as of a pipeline's stage, leave no gap between slices.
    ranks = {int(each["rank"]) for each in files}
    if absent := set(range(1, len(ranks) + 1)) - ranks:
        whole.omitted[("<other ranks>",)] = f"no file shard-{min(absent):05}-* is there"
    return whole


def _fields(value: Any) -> dict[str, Any]:
    """The attributes of a pickled object."""
    if len(getattr(value.state, "items", ())) > 100 or (fields := fields_of(value.state)) is None:
        raise ValueError(f"a {name_of(value)} does not have the expected fields")
    return fields


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError(f"expected a name, found {type(value).__name__}")
    return value


class _DistcpReader:
    """Builds the tree that `.metadata` describes, and opens the files that it names."""

    def __init__(self, folder: Folder, options: ReadOptions, where: str, opened: ExitStack) -> None:
        self._folder, self._options, self._where, self._opened = folder, options, where, opened
        self.files: dict[str, Source] = {}
        self.omissions, self.checksums = Omissions(), True
        self._joiner = _ChunkJoiner(where, opened)
        self._stored: dict[tuple[str, str], Any] = {}
        self._unread_bytes = 0

    def _shape(self, value: Any) -> Shape:
        check_pickled_shape(shape := value.args[0], self._where)
        return tuple(shape)

    def tree(self, metadata: dict[str, Any]) -> Node:
        for index, stored in pairs_of(metadata["storage_data"]):
            index = _fields(index)
            offsets = None if index.get("offset") is None else self._shape(index["offset"])
            self._stored[_text(index["fqn"]), repr(offsets)] = stored
        paths = fields_of(metadata.get("planner_data")) or {}
        root: dict[Any, Any] = {}
        for name, entry in pairs_of(metadata["state_dict_metadata"]):
            path = paths.get(_text(name), (name,))
            limits.NESTING.check(len(path), self._where)
            if not path or not all(type(k) is str or (type(k) is int and k >= 0) for k in path):
                raise ValueError("expected a path of names and numbers")
            self._joiner.count(
                max(0, sum(key for key in path if type(key) is int) - len(self._stored))
            )
            if name_of(entry).endswith(".BytesStorageMetadata"):
                insert_at(root, path, self._item(name, None, path))
            else:
                insert_at(root, path, self._tensor(name, _fields(entry), path))
        return root

    def _item(self, name: str, offsets: Shape | None, path: Path) -> Node:
        """Read the torch file of one chunk, or with no `offsets` of one plain value."""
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
            contents = read_torch_tree(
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
        shape, properties = self._shape(entry["size"]), entry["properties"].state
        kind = name_of(
            properties[0] if type(properties) is tuple else _fields(entry["properties"])["dtype"]
        )
        chunks: list[_Chunk] = []
        self._joiner.count(len(entry["chunks"]))
        for chunk in map(_fields, entry["chunks"]):
            offsets, sizes = self._shape(chunk["offsets"]), self._shape(chunk["sizes"])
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
    """Read the folder of `FileSystemWriter`."""
    where = f"the distributed checkpoint in {folder.name or '.'}"
    if not folder.has(_METADATA):
        raise FormatError(
            f"{where} has no {_METADATA}: its save never finished or had no collectives, or a copy "
            "passed over that hidden file"
        )
    with ExitStack() as opened, errors_as_damage(where, f"its {_METADATA}"):
        with closing(folder.open(_METADATA)) as source:
            opcodes = Opcodes()
            metadata = _fields(unpickle(opcodes.cursor(source), opcodes))
        content = _DistcpReader(folder, options, where, opened)
        root = content.tree(metadata)
        check_tree(root, where)
        checkpoint = Checkpoint(
            root,
            format="distcp",
            name=folder.name,
            stored_bytes=source.size + sum(file.size for file in content.files.values()),
            flat=is_flat(root),
            checksums=content.checksums and options.verify,
            dependencies=Dependencies(list(content.files.values())),
            close=opened.pop_all().close,
        )
        return content.omissions.attach_to(checkpoint)
