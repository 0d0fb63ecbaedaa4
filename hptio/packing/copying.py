"""Copies the files of a tree, so that each copy opens without the files that stay behind."""

import posixpath
from collections.abc import Iterable
from contextlib import closing, suppress

from hptio.checkpoint import Checkpoint
from hptio.compress.settings import Inherited
from hptio.errors import HptioError, warn
from hptio.folders.index import ShardIndex
from hptio.folders.manifest import Digest
from hptio.folders.names import MANIFEST, parse
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.ranks.manifest import Manifest, rank_file, read_manifest
from hptio.formats.common.content import Content
from hptio.formats.packing import external_layout, repacking
from hptio.formats.registry import HPT
from hptio.packing.originals import write_packed
from hptio.packing.survey import is_in_version_control
from hptio.runtime.workers import Workers
from hptio.storage.digests import sha256_of
from hptio.storage.folder import FileIn, Folder, locate
from hptio.storage.prefetch import Plan
from hptio.storage.publish.file import Sink


def _is_index(path: str) -> bool:
    file = parse(name := posixpath.basename(path))
    return file.kind == "index" if file else name == MANIFEST


def indexes_last(paths: Iterable[str]) -> list[str]:
    """The order in which a `Copier` needs its files."""
    return sorted(paths, key=_is_index)


class Copier:
    """A delta, or a packed file that shares tensors with another, is stored whole.

    With `keeps_tree`, every file of the tree arrives in some form, so a base in it is no obstacle.
    """

    def __init__(self, origin: Folder, workers: Workers, keeps_tree: bool = False) -> None:
        self._origin, self._workers, self._keeps_tree = origin, workers, keeps_tree
        #: Of the files that were stored anew, for the indexes that name them.
        self._trailers: dict[str, str] = {}
        #: The files that are still deltas.
        self.deltas: list[str] = []

    def _needs_others(self, path: str, found: Checkpoint) -> bool:
        if not all(link.is_open for link in found.lineage.links):
            warn(f"{found.name} is a delta whose base cannot be opened, and is copied as it is")
            return False
        for link in found.lineage.links:
            base = posixpath.normpath(posixpath.join(posixpath.dirname(path), link.location or ""))
            if base.split("/")[0] == ".." or not self._keeps_tree:
                return True
        return any(sibling.location for sibling in found.lineage.siblings)

    def _store_whole(self, path: str, found: Checkpoint, sink: Sink) -> Digest | None:
        if envelope := found.envelope:
            packing = repacking(envelope.original, external_layout(found))
            settings = Inherited().settings
            mode, mtime, sha256 = envelope.mode, envelope.mtime, envelope.sha256
            return write_packed(packing, sink, self._workers, settings, mode, mtime, sha256=sha256)[
                0
            ]
        content = Content(found.root, found.metadata, safetensors_header=found.safetensors_header)
        self._trailers[path] = HPT.write(content, sink, self._workers).hex()
        return None

    def _updated_manifest(self, path: str) -> Manifest:
        with closing(self._origin.open(path)) as source:
            manifest = read_manifest(source)
        for rank in range(len(manifest.trailers)):
            name = posixpath.join(posixpath.dirname(path), rank_file(manifest.save_id, rank))
            if name in self._trailers:
                manifest.trailers[rank] = bytes.fromhex(self._trailers[name])
        return manifest

    def _updated_index(self, path: str) -> ShardIndex | Manifest | None:
        if posixpath.basename(path) == MANIFEST:
            return self._updated_manifest(path)
        index, inside = ShardIndex.at(self._origin, path), posixpath.dirname(path)
        paths = {shard: posixpath.join(inside, shard) for shard in index.trailers}
        new = {
            shard: self._trailers[each] for shard, each in paths.items() if each in self._trailers
        }
        return index._replace(trailers=index.trailers | new) if new else None

    def copy(self, path: str, sink: Sink, hashed: bool = False) -> Digest | None:
        """Returns the digest of a packed file that was stored anew, or if asked that of a copy."""
        if path.lower().endswith(HPT.suffix) and not is_in_version_control(path):
            found = None
            with suppress(HptioError):
                found = open_packed(
                    locate(FileIn(self._origin, path)), LoadOptions(), lambda _: None
                )
            if found is not None:
                with found:
                    if self._needs_others(path, found):
                        return self._store_whole(path, found, sink)
                    if found.lineage.links:
                        self.deltas.append(path)
        if self._trailers and _is_index(path) and (index := self._updated_index(path)):
            sink.write(index.encode())
            return None

        def write(block: bytes) -> None:
            sink.write(block)
            self._workers.advance(len(block))

        with (
            closing(self._origin.open(path)) as source,
            closing(Plan(source.extents(0, source.size))),
        ):
            if hashed:
                return Digest(sha256_of(source, write))
            sink.copy(source)
            self._workers.advance(source.size)
        return None
