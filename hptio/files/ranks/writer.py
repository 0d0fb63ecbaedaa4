"""Writing a folder of ranks. No file is ever overwritten but the manifest, which comes last."""

import os
from contextlib import AbstractContextManager, suppress

from hptio.errors import warn
from hptio.files.ranks.manifest import MANIFEST, RANK_FILE, Manifest, rank_file
from hptio.files.ranks.reader import open_rank_file
from hptio.files.weights import weights_in
from hptio.formats.common.content import Content
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder, StorageOptions
from hptio.storage.publish.file import Sink, publish, sync_folder
from hptio.storage.remote import store_at
from hptio.storage.remote.publishing import upload
from hptio.storage.urls import is_url, writable_path


def writable_place(folder: str | os.PathLike[str]) -> str:
    """A URL or an absolute path, which means the same in a background process."""
    path = writable_path(folder)
    return path if is_url(path) else os.path.join(os.getcwd(), path)


class RanksWriter:
    def __init__(self, place: str, durable: bool, storage_options: StorageOptions) -> None:
        self._durable = durable
        self._folder: Folder = (
            RemoteFolder(*store_at(place, storage_options)) if is_url(place) else LocalFolder(place)
        )

    def write_rank(
        self, save_id: bytes, rank: int, content: Content, workers: Workers
    ) -> tuple[int, bytes]:
        """Returns the file's size and its trailer."""
        folder, name = self._folder, rank_file(save_id, rank)
        if isinstance(folder, RemoteFolder):
            folder.store.make_folder(folder.path)
        else:
            os.makedirs(folder.name, exist_ok=True)
        with self._new_file(name) as sink:
            trailer = HPT.write(content, sink, workers)
        return sink.position, trailer

    def commit(self, manifest: Manifest, workers: Workers) -> None:
        """Once every rank has written its file. Then the files of all other saves are removed."""
        folder, ranks = self._folder, range(len(manifest.trailers))
        # Ranks with disks of their own would otherwise commit a checkpoint that none can load.
        workers.run(lambda rank, _: open_rank_file(folder, manifest, rank).close(), ranks)
        if self._durable and isinstance(folder, LocalFolder):
            sync_folder(os.path.dirname(os.path.realpath(folder.name)))
        with self._new_file(MANIFEST) as sink:
            sink.write(manifest.encode())
        current = {rank_file(manifest.save_id, rank) for rank in ranks}
        stale = set(filter(RANK_FILE.fullmatch, folder.names())) - current
        workers.run(lambda name, _: self._discard(name), stale)
        if rivals := ", ".join(repr(name) for name in weights_in(folder) if name != MANIFEST):
            warn(f"{folder.name} also holds {rivals}, so name {MANIFEST} when loading from it")

    def _new_file(self, name: str) -> AbstractContextManager[Sink]:
        folder = self._folder
        if isinstance(folder, RemoteFolder):
            return upload(folder.store, folder.store.join(folder.path, name))
        return publish(os.path.join(folder.name, name), durable=self._durable)

    def _discard(self, name: str) -> None:
        folder = self._folder
        # The checkpoint is committed, and the next save tries again.
        with suppress(OSError):
            if isinstance(folder, RemoteFolder):
                folder.store.remove(folder.store.join(folder.path, name))
            else:
                os.unlink(os.path.join(folder.name, name))
