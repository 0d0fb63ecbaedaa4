"""Writes a save from many ranks: a new file for each rank, and then the manifest.

Only the manifest is ever overwritten, so the old checkpoint loads until the new one is complete.
"""

import os
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful

from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.selection import Selection
from hptio.distributed.ranks import Ranks
from hptio.distributed.save_plan import LocalState, SavePlan, WriteTask
from hptio.errors import warn
from hptio.folders.bases import linked_base
from hptio.folders.choosing import entry_files_in
from hptio.folders.names import RANK_FILE, RANKS_MANIFEST
from hptio.folders.options import SaveOptions
from hptio.folders.plan import ExistingFiles
from hptio.folders.ranks.manifest import (
    BASE_STEP_KEY,
    Manifest,
    new_save_id,
    rank_file,
    rank_metadata,
)
from hptio.folders.ranks.reader import open_rank_file
from hptio.folders.transaction import Transaction
from hptio.formats.common.writing import Content, validate_metadata
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.access import version_of
from hptio.storage.folder import LocalFolder
from hptio.storage.locating import writable_folder
from hptio.storage.urls import is_url, writable_path
from hptio.tensor.interop.torch_shards import box_slices


def absolute_destination(folder: str | os.PathLike[str]) -> str:
    """Give a URL or an absolute path, which means the same in a background process."""
    path = writable_path(folder)
    return path if is_url(path) else platform.absolute(path)


def rank_content(local: LocalState, tasks: list[WriteTask]) -> Content:
    """Collect the pieces that go into one rank's file: a box of a tensor for each task."""
    pieces, settings, placements = {}, {}, {}
    for number, task in enumerate(tasks):
        name = task.name
        while name in pieces:
            name = f"{name}#{number}"
        piece, piece_settings = local.piece(task.tensor_index, task.box)
        pieces[name], settings[piece] = piece, piece_settings
        if piece.shape != task.shape:
            selection = Selection.everything(task.shape).select(box_slices(task.global_box))
            placements[piece] = task.shape, selection
    return Content(pieces, settings=settings, placements=placements)


class RanksWriter:
    """The file operations of a save. They need no communication between ranks."""

    def __init__(self, path: str, options: SaveOptions) -> None:
        self._folder, self._options = writable_folder(path, options.storage_options), options

    def _open_base(self) -> AbstractContextManager[BaseLink | None]:
        if self._options.base is None:
            return nullcontext()
        return linked_base(self._options.base, self._folder, self._options.storage_options)

    def _transaction(self) -> Transaction:
        return Transaction(self._folder, durable=self._options.durable, replaces_models=False)

    def check_base(self) -> dict[str, Hashable]:
        """Raise before any rank writes, if the save would remove its own base.

        Returns a stamp for each of the base's local files, by which `commit` notices a change.
        """
        with self._open_base() as base:
            if base is None:
                return {}
            change = self._transaction()
            change.add_base([RANKS_MANIFEST], base)
            change.check(
                [RANKS_MANIFEST], filter(RANK_FILE.fullmatch, ExistingFiles(self._folder).names)
            )
            paths = (file.name for file in base.files if base.location and not is_url(file.name))
            return {path: version_of(path) for path in paths}

    def write_rank(self, save_id: bytes, rank: int, content: Content) -> tuple[int, bytes]:
        """Write one rank's file, and return its size and its trailer, which identifies the file."""
        self._folder.create(durable=False)
        name = rank_file(save_id, rank)
        with (
            Workers(self._options.threads) as workers,
            self._open_base() as base,
            self._folder.new_file(name, self._options.durable) as sink,
        ):
            trailer = HPT.write(replace(content, base=base or content.base), sink, workers)
        return sink.position, trailer

    def commit(self, manifest: Manifest, base_versions: dict[str, Hashable]) -> None:
        """Write the manifest, once every rank has written, and remove other saves' files."""
        folder, ranks = self._folder, range(len(manifest.trailers))
        # Ranks with disks of their own would otherwise commit a checkpoint that none can load.
        with Workers(self._options.threads) as workers:
            workers.run(lambda rank, _: open_rank_file(folder, manifest, rank).close(), ranks)
        if self._options.durable and isinstance(folder, LocalFolder):
            platform.sync_folder(os.path.dirname(platform.resolve(folder.name)))
        current = {rank_file(manifest.save_id, rank) for rank in ranks}
        with self._open_base() as base, self._transaction() as change:
            if base:
                change.add_base(sorted(current), base)
                change.depends_on(base_versions)
            with change.new_file(RANKS_MANIFEST) as sink:
                sink.write(manifest.encode())
            for name in set(filter(RANK_FILE.fullmatch, folder.names())) - current:
                change.remove(name)
        if others := ", ".join(
            repr(name) for name in entry_files_in(folder) if name != RANKS_MANIFEST
        ):
            warn(
                f"{folder.name} also holds {others}, so name {RANKS_MANIFEST} when loading from it"
            )


def _with_state_dicts(state: Any) -> Any:
    """Replace the stateful objects at the top of a state by their state dicts, as torch does."""
    if not isinstance(state, Mapping):
        return state
    return {
        key: each.state_dict() if isinstance(each, Stateful) else each
        for key, each in state.items()
    }


class RankSave:
    """One rank's part in a save. Every rank makes one, which plans, and then calls `write`.

    Both steps are collective, and an error on one rank is raised on all.
    """

    def __init__(self, ranks: Ranks, state: Any, path: str, options: SaveOptions) -> None:
        self._ranks, self._path, self._options = ranks, path, options
        self._metadata = validate_metadata(options.metadata)
        local = ranks.on_each(
            lambda: LocalState(_with_state_dicts(state), HPT.default_compression(options.compress))
        )
        self._rank, tasks = ranks.scatter(lambda: local.tree, self._make_plan)
        self._contents = [ranks.on_each(partial(rank_content, local, tasks))]

    def take(self) -> Content:
        """Give this rank's pieces, once, so that this object keeps no tensor alive."""
        return self._contents.pop()

    def _make_plan(self, trees: list[Any]) -> list[tuple[int, list[WriteTask]]]:
        self._plan = SavePlan(trees, self._options.allow)
        return list(enumerate(self._plan.tasks))

    def write(
        self, content: Content, base_link: AbstractContextManager[BaseLink] | None = None
    ) -> None:
        """Write what `take` gave, or a copy of that, and commit the folder.

        `base_link` opens a base in place of that of the options. The metadata records its name.
        """
        ranks, metadata = self._ranks, dict(self._metadata)
        options = replace(self._options, base=None) if base_link else self._options
        writer = ranks.on_each(lambda: RanksWriter(self._path, options))
        save_id, versions = ranks.on_first(lambda: (new_save_id(), writer.check_base()))

        def write_own() -> bytes:
            with base_link or nullcontext() as link:
                if link:
                    metadata[BASE_STEP_KEY] = link.name
                own = replace(content, base=link, metadata=rank_metadata(save_id, self._rank))
                return writer.write_rank(save_id, self._rank, own)[1]

        def commit(trailers: list[bytes]) -> None:
            grids, tree = self._plan.grids, self._plan.packed_tree
            writer.commit(Manifest(save_id, trailers, grids, tree, metadata), versions)

        ranks.agree(write_own, commit)
