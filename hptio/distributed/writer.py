"""Writing a folder of ranks. No file is ever overwritten but the manifest, which comes last."""

import os
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.selection import Selection
from hptio.distributed.holdings import Holdings
from hptio.distributed.joining import Task
from hptio.errors import warn
from hptio.folders.bases import linked_base
from hptio.folders.choosing import heads_in
from hptio.folders.names import MANIFEST, RANK_FILE
from hptio.folders.plan import Present
from hptio.folders.ranks.manifest import Manifest, rank_file
from hptio.folders.ranks.reader import open_rank_file
from hptio.folders.transaction import Transaction
from hptio.formats.common.content import Content
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.access import version_of
from hptio.storage.folder import (
    LocalFolder,
    StorageOptions,
    writable_folder,
)
from hptio.storage.urls import is_url, writable_path
from hptio.tensor.interop.torch_shards import slices


def writable_place(folder: str | os.PathLike[str]) -> str:
    """A URL or an absolute path, which means the same in a background process."""
    path = writable_path(folder)
    return path if is_url(path) else platform.absolute(path)


def content_of(holdings: Holdings, tasks: list[Task]) -> Content:
    """The pieces of one rank's file."""
    pieces, settings, placements = {}, {}, {}
    for place, task in enumerate(tasks):
        name = task.name
        while name in pieces:
            name = f"{name}#{place}"
        piece, piece_settings = holdings.piece(task.number, task.box)
        pieces[name], settings[piece] = piece, piece_settings
        if piece.shape != task.shape:
            selection = Selection.everything(task.shape).select(slices(task.place))
            placements[piece] = task.shape, selection
    return Content(pieces, settings=settings, placements=placements)


class RanksWriter:
    def __init__(
        self, place: str, base: Any, durable: bool, storage_options: StorageOptions
    ) -> None:
        self._durable, self._folder = durable, writable_folder(place, storage_options)
        self._base, self._storage_options = base, storage_options

    def _opened_base(self) -> AbstractContextManager[BaseLink | None]:
        if self._base is None:
            return nullcontext()
        return linked_base(self._base, self._folder, self._storage_options)

    def _transaction(self) -> Transaction:
        return Transaction(self._folder, durable=self._durable, replaces_models=False)

    def check_base(self) -> dict[str, Hashable]:
        """Raise before any rank writes, if the save would remove its own base.

        Returns the `version_of` the base's local files, which must be the same at the commit.
        """
        with self._opened_base() as base:
            if base is None:
                return {}
            (change := self._transaction()).add_base([MANIFEST], base)
            change.check([MANIFEST], filter(RANK_FILE.fullmatch, Present(self._folder).names))
            paths = (file.name for file in base.files if base.location and not is_url(file.name))
            return {path: version_of(path) for path in paths}

    def write_rank(
        self, save_id: bytes, rank: int, content: Content, workers: Workers
    ) -> tuple[int, bytes]:
        """Returns the file's size and its trailer."""
        self._folder.create(durable=False)
        name = rank_file(save_id, rank)
        with self._opened_base() as base, self._folder.new_file(name, self._durable) as sink:
            trailer = HPT.write(replace(content, base=base or content.base), sink, workers)
        return sink.position, trailer

    def commit(
        self, manifest: Manifest, base_versions: dict[str, Hashable], workers: Workers
    ) -> None:
        """Once every rank has written its file. Then the files of all other saves are removed."""
        folder, ranks = self._folder, range(len(manifest.trailers))
        # Ranks with disks of their own would otherwise commit a checkpoint that none can load.
        workers.run(lambda rank, _: open_rank_file(folder, manifest, rank).close(), ranks)
        if self._durable and isinstance(folder, LocalFolder):
            platform.sync_folder(os.path.dirname(platform.resolve(folder.name)))
        current = {rank_file(manifest.save_id, rank) for rank in ranks}
        with self._opened_base() as base, self._transaction() as change:
            if base:
                change.add_base(sorted(current), base)
                change.depends_on(base_versions)
            with change.new_file(MANIFEST) as sink:
                sink.write(manifest.encode())
            for name in set(filter(RANK_FILE.fullmatch, folder.names())) - current:
                change.remove(name)
        if rivals := ", ".join(repr(name) for name in heads_in(folder) if name != MANIFEST):
            warn(f"{folder.name} also holds {rivals}, so name {MANIFEST} when loading from it")
