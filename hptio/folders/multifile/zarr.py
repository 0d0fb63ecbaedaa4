"""Reading zarr arrays, as Orbax and Megatron keep them: in plain files, or in an OCDBT database.

TensorStore does the decoding, of bytes that it is handed in memory. It opens no file and no URL,
so every path that a checkpoint names is checked here, and any folder's file system serves.
"""

import math
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any
from urllib.parse import unquote

from hptio.checkpoint import Checkpoint, StoredTensor, TensorMeta
from hptio.checkpoint.dependencies import Dependencies
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Path, is_flat
from hptio.errors import CorruptError
from hptio.folders.multifile.parts import open_inside
from hptio.folders.names import OCDBT_MANIFEST, ZARR_CHUNK, ZARR_HEADERS, enclosing_folder
from hptio.folders.ranks.tensor import BandCache
from hptio.formats.common.numpy_dtypes import BY_NAME
from hptio.formats.common.reading import Omissions, check_size, errors_as_damage
from hptio.formats.common.sources import Span
from hptio.formats.common.tree_limits import check_tree
from hptio.runtime import limits
from hptio.runtime.lazy import require
from hptio.runtime.memory import Scratch
from hptio.storage.folder import Folder
from hptio.storage.source import BytesSource, Source
from hptio.tensor.strided import bytes_of

#: An array's header and chunks, by their keys below it.
Entries = dict[str, Source]
_CHUNK_KEY = re.compile(r"c|(?:c[./])?([0-9]+)(?:[./][0-9]+)*")
# How many decoded bands of chunks an array keeps. A read may span the edge between two.
_KEPT_BANDS = 2
#: The id of the process that first used TensorStore.
_first_process = cache(os.getpid)


def _tensorstore() -> Any:
    if _first_process() != os.getpid():  # The library would abort the process.
        raise RuntimeError("TensorStore does not work after a fork; start this process by spawn")
    return require("tensorstore", "orbax")


def _in_memory(entries: Entries) -> Any:
    """A TensorStore key-value store in memory, with the bytes of these sources."""
    store = _tensorstore().KvStore.open({"driver": "memory"}).result()
    for key, source in entries.items():
        store[key] = source.read(0, source.size)
    return store


def _open_array(entries: Entries, is_dense: bool) -> Any:
    """Open an array in TensorStore. Unless it `is_dense`, an absent chunk means its fill value."""
    driver = "zarr" if ".zarray" in entries else "zarr3"
    spec = {"driver": driver, "fill_missing_data_reads": not is_dense}
    return _tensorstore().open(spec, kvstore=_in_memory(entries), read=True).result()


class _ZarrTensor(StoredTensor):
    """A zarr array, which is decoded by bands: whole rows of chunks, of about 1 MiB or more."""

    __slots__ = ("_bands", "_chunks_by_band", "_open", "_rows", "_stored_bytes", "_where")

    def __init__(
        self, open: Callable[[Entries], Any], chunks: Entries, where: str, bands: BandCache
    ) -> None:
        """`open` gives the library's array, with only the chunks that it is given."""
        self._open, self._where, self._bands = open, where, bands
        array = open({})
        self.dtype, self.shape, self.framework = BY_NAME[array.dtype.name], array.shape, None
        self.nbytes = self.dtype.nbytes(self.shape)
        self._stored_bytes = sum(each.size for each in chunks.values())
        rows = array.chunk_layout.write_chunk.shape[0] if self.shape else 1
        together = max(1, MIB // max(1, self.dtype.nbytes((rows, *self.shape[1:]))))
        self._rows = rows * together
        self._chunks_by_band: dict[int, Entries] = defaultdict(dict)
        for key, chunk in chunks.items():
            if match := _CHUNK_KEY.fullmatch(key):
                self._chunks_by_band[int(match[1] or 0) // together][key] = chunk

    @property
    def granule(self) -> int:
        return max(1, self.dtype.nbytes((self._rows, *self.shape[1:])))

    @property
    def meta(self) -> TensorMeta:
        return replace(super().meta, stored_bytes=self._stored_bytes, algo="zarr")

    def _decode_band(self, number: int) -> memoryview:
        with errors_as_damage(self._where, "a chunk"):
            array = self._open(self._chunks_by_band.get(number, {}))
            if self.shape:
                array = array[number * self._rows : min((number + 1) * self._rows, self.shape[0])]
            return bytes_of(array.read().result().view(self.dtype.storage))

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        while out:
            number, skip = divmod(start, self.granule)
            is_all = not skip and len(out) >= min(self.granule, self.nbytes - start)
            decode = partial(self._decode_band, number)
            data = decode() if is_all else self._bands.get((self, number), decode)
            part = data[skip : skip + len(out)]
            out[: len(part)] = part
            start, out = start + len(part), out[len(part) :]


class ZarrArrays:
    """The arrays below one folder, and the files that have been opened for them."""

    def __init__(self, folder: Folder, where: str, opened: ExitStack) -> None:
        self._folder, self._where, self._opened = folder, where, opened
        self._files: dict[str, Source] = {}
        self._bands = BandCache(_KEPT_BANDS)
        self._stored_bytes = self._decoded_bytes = 0
        opened.callback(self._bands.clear)
        self.omissions = Omissions()

    def file(self, path: str) -> Source:
        """Open a file of the checkpoint, once."""
        if path not in self._files:
            self._files[path] = open_inside(self._folder, path, self._where)
            self._opened.callback(self._files[path].close)
            self._stored_bytes += self._files[path].size
        return self._files[path]

    def _span(self, inside: str, location: str) -> Source:
        """The bytes that a location in an OCDBT database names."""
        _, base, path, offset, size = location.split(":")
        file = self.file(inside + unquote(base) + unquote(path))
        check_size(file, int(offset) + int(size))
        return Span(file, int(offset), int(size), file.name)

    def _database(self, inside: str) -> Iterator[tuple[str, Source]]:
        """The keys and values of the latest version of an OCDBT database."""
        dump = _tensorstore().ocdbt.dump
        manifest = dump(_in_memory({OCDBT_MANIFEST: self.file(inside + OCDBT_MANIFEST)})).result()
        root = manifest["versions"][-1]["root"]
        waiting, seen = [(b"", root["location"])] if "location" in root else [], set()
        while waiting:
            prefix, location = waiting.pop()
            if location in seen:
                raise ValueError("a node of its database has two parents")
            seen.add(location)
            # The paths in a node are relative to the base of its own.
            node, base = self._span(inside, location), location.split(":")[1]
            store = _in_memory({f"{unquote(base)}node": node})
            for entry in dump(store, f"btreenode:{base}:node:0:{node.size}").result()["entries"]:
                if "location" in entry:
                    waiting.append((prefix + entry["subtree_common_prefix"], entry["location"]))
                elif "inline_value" in entry:
                    yield (prefix + entry["key"]).decode(), BytesSource(entry["inline_value"])
                else:
                    value = self._span(inside, entry["indirect_value"])
                    yield (prefix + entry["key"]).decode(), value

    def entries(self, inside: str, paths: list[str]) -> dict[str, Entries]:
        """The header and the chunks of each array, by its name.

        `inside` is empty or ends in a slash, and `paths` start below it.
        """
        values = dict(self._database(inside)) if OCDBT_MANIFEST in paths else None
        keys = paths if values is None else list(values)
        splits = map(posixpath.split, keys)
        arrays: dict[str, Entries] = {at: {} for at, name in splits if name in ZARR_HEADERS}
        limits.TENSORS.check(len(arrays), self._where)
        for key in keys:
            if name := enclosing_folder(key, arrays):
                source = self.file(inside + key) if values is None else values[key]
                arrays[name][key[len(name) + 1 :]] = source
            elif ZARR_CHUNK.fullmatch(key):
                raise CorruptError(
                    f"{self._where} has the chunk {key!r:.200} without its array's header; "
                    "copy the whole folder, with its hidden files"
                )
        return arrays

    def tensor(self, name: str, entries: Entries, path: Path, is_dense: bool) -> Node:
        """One array, or None if it is left out."""
        where = f"{self._where}, in {name!r:.200},"
        header = {key: entries[key] for key in ZARR_HEADERS if key in entries}
        limits.INDEX_BYTES.check(sum(each.size for each in header.values()), where)
        array = _open_array(header, is_dense)
        if array.dtype.name not in BY_NAME:
            self.omissions.add(path, f"an array of {array.dtype.name}", weights=True)
            return None
        check_shape(array.shape, where)
        sides = array.chunk_layout.write_chunk.shape or ()
        counts = [-(-length // side) for length, side in zip(array.shape, sides, strict=True)]
        chunks = {key: each for key, each in entries.items() if _CHUNK_KEY.fullmatch(key)}
        if is_dense and (lacking := math.prod(counts) - len(chunks)) > 0:
            raise CorruptError(f"{where} lacks {lacking:,} of its chunks; copy the whole folder")
        dtype = BY_NAME[array.dtype.name]
        self._decoded_bytes += math.prod(counts) * dtype.nbytes(sides)
        return _ZarrTensor(
            lambda some: _open_array(header | some, is_dense), chunks, where, self._bands
        )

    def check_sizes(self) -> None:
        """Check what the arrays decode to against the limit, before any is decoded."""
        free = limits.FREE_DECOMPRESSION * self._stored_bytes
        limits.DECOMPRESSED_BYTES.check(self._decoded_bytes - free, self._where)

    def checkpoint(self, root: Node, format: str) -> Checkpoint:
        check_tree(root, self._where)
        self.check_sizes()
        checkpoint = Checkpoint(
            root,
            format=format,
            name=self._folder.name,
            stored_bytes=self._stored_bytes,
            flat=is_flat(root),
            dependencies=Dependencies(list(self._files.values())),
            close=self._opened.pop_all().close,
        )
        return self.omissions.attach_to(checkpoint)


def read_zarr(folder: Folder, paths: list[str]) -> Checkpoint:
    """Read Megatron's and NeMo's folder, in which each array is named for its weight."""
    where = f"the zarr checkpoint in {folder.name or '.'}"
    with ExitStack() as opened, errors_as_damage(where, "an array's header"):
        arrays = ZarrArrays(folder, where, opened)
        found = arrays.entries("", paths).items()
        root = {name: arrays.tensor(name, each, (name,), is_dense=True) for name, each in found}
        return arrays.checkpoint({k: v for k, v in root.items() if v is not None}, "zarr")
