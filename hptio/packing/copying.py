"""Copies the files of a tree, so that each copy opens without the files that stay behind."""

import posixpath
from collections.abc import Iterable
from contextlib import closing, suppress

from hptio.checkpoint import Checkpoint
from hptio.compress.settings import InheritedSettings
from hptio.errors import HptioError, warn
from hptio.folders.index import ShardIndex
from hptio.folders.names import RANKS_MANIFEST, parse_name
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.packed import Digest
from hptio.folders.ranks.manifest import Manifest, rank_file, read_manifest
from hptio.formats.common.writing import Content
from hptio.formats.packing import external_layout, reparse_packed
from hptio.formats.registry import HPT
from hptio.packing.originals import write_packed
from hptio.packing.packed_files import is_in_version_control
from hptio.runtime.workers import Workers
from hptio.storage.folder import FileIn, Folder
from hptio.storage.locating import locate
from hptio.storage.prefetch import PrefetchPlan
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import sha256_of


def _is_index(path: str) -> bool:
    """Whether a file lists a model's shards, or its ranks' files."""
    name = posixpath.basename(path)
    file = parse_name(name)
    return file.kind == "index" if file else name == RANKS_MANIFEST


def indexes_last(paths: Iterable[str]) -> list[str]:
    """Sort paths into the order in which a `Copier` needs them."""
    return sorted(paths, key=_is_index)


class Copier:
    """Copies files out of a folder. An .hpt file that depends on others is rewritten to need none.

    With `copies_whole_tree`, a base inside the tree arrives too, so its deltas stay deltas.
    """

    def __init__(self, folder: Folder, workers: Workers, copies_whole_tree: bool = False) -> None:
        self._folder, self._workers, self._copies_whole_tree = folder, workers, copies_whole_tree
        #: The trailers of the rewritten files, for the indexes that name them.
        self._trailers: dict[str, str] = {}
        #: The files that were copied as deltas.
        self.deltas: list[str] = []

    def copy(self, path: str, sink: Sink, hashed: bool = False) -> Digest | None:
        """Copy one file. Returns a rewritten packed file's digest, or if `hashed` the copy's."""
        if (checkpoint := self._open_hpt(path)) is not None:
            with checkpoint:
                if self._needs_files_left_behind(path, checkpoint):
                    return self._rewrite(path, checkpoint, sink)
                if checkpoint.dependencies.links:
                    self.deltas.append(path)
        if self._trailers and _is_index(path) and (index := self._updated_index(path)):
            sink.write(index.encode())
            return None

        def write(block: bytes) -> None:
            sink.write(block)
            self._workers.advance(len(block))

        with (
            closing(self._folder.open(path)) as source,
            closing(PrefetchPlan(source.extents(0, source.size))),
        ):
            if hashed:
                return Digest(sha256_of(source, write))
            sink.copy(source)
            self._workers.advance(source.size)
        return None

    def _open_hpt(self, path: str) -> Checkpoint | None:
        if path.lower().endswith(HPT.suffix) and not is_in_version_control(path):
            with suppress(HptioError):
                location = locate(FileIn(self._folder, path))
                return open_packed(location, LoadOptions(), lambda _: None)
        return None

    def _needs_files_left_behind(self, path: str, checkpoint: Checkpoint) -> bool:
        if not all(link.is_open for link in checkpoint.dependencies.links):
            warn(
                f"{checkpoint.name} is a delta whose base cannot be opened, and is copied as it is"
            )
            return False
        for link in checkpoint.dependencies.links:
            base = posixpath.normpath(posixpath.join(posixpath.dirname(path), link.location or ""))
            if base.split("/")[0] == ".." or not self._copies_whole_tree:
                return True
        return any(sibling.location for sibling in checkpoint.dependencies.siblings)

    def _rewrite(self, path: str, old: Checkpoint, sink: Sink) -> Digest | None:
        """Write an .hpt file with all of its data. Returns the digest if it is a packed file."""
        if envelope := old.envelope:
            packing = reparse_packed(envelope.original, external_layout(old))
            settings = InheritedSettings().settings
            mode, mtime, sha256 = envelope.mode, envelope.mtime, envelope.sha256
            digest, _ = write_packed(
                packing, sink, self._workers, settings, mode, mtime, sha256=sha256
            )
            return digest
        content = Content(old.root, old.metadata, safetensors_header=old.safetensors_header)
        self._trailers[path] = HPT.write(content, sink, self._workers).hex()
        return None

    def _updated_index(self, path: str) -> ShardIndex | Manifest | None:
        """The index with the trailers of its rewritten files. None if it can be copied as it is."""
        subfolder, name = posixpath.split(path)
        if name == RANKS_MANIFEST:
            with closing(self._folder.open(path)) as source:
                manifest = read_manifest(source)
            for rank in range(len(manifest.trailers)):
                file = posixpath.join(subfolder, rank_file(manifest.save_id, rank))
                if file in self._trailers:
                    manifest.trailers[rank] = bytes.fromhex(self._trailers[file])
            return manifest
        index = ShardIndex.at(self._folder, path)
        files = {shard: posixpath.join(subfolder, shard) for shard in index.trailers}
        new = {shard: self._trailers[f] for shard, f in files.items() if f in self._trailers}
        return index._replace(trailers=index.trailers | new) if new else None
