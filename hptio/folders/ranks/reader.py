"""Opening a folder of ranks. No piece is used before its file is known to be the right one."""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, TypeAlias

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.dependencies import BaseLink, Dependencies
from hptio.errors import CorruptError, FormatError
from hptio.folders.names import RANKS_MANIFEST
from hptio.folders.options import LoadOptions
from hptio.folders.ranks import manifest as manifests
from hptio.folders.ranks.manifest import MAGIC, Grid, Manifest
from hptio.formats.common.reading import damage_error, errors_as_damage, too_new_error
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.hpt import nodes
from hptio.formats.hpt.framing import read_trailer
from hptio.formats.registry import HPT
from hptio.runtime.lazy import np
from hptio.runtime.workers import Workers
from hptio.storage.folder import Folder, RemoteFolder
from hptio.storage.prefetch import IN_FLIGHT
from hptio.storage.source import Source

#: Opens the bases that a file needs.
_OpenBases: TypeAlias = Callable[[Checkpoint, Source], None]


def is_manifest(source: Source, head: bytes) -> bool:
    # The name will do too, so that damage to the magic is reported as damage.
    return head.startswith(MAGIC) or os.path.basename(source.name) == RANKS_MANIFEST


def open_rank_file(folder: Folder, manifest: Manifest, rank: int) -> Source:
    """Open a rank's file. Raises `CorruptError` unless it is the one that the manifest lists."""
    name = manifests.rank_file(manifest.save_id, rank)
    try:
        source = folder.open(name)
    except FileNotFoundError as error:
        raise CorruptError(
            f"{folder.name or '.'} lacks {name!r}, the file of rank {rank}. Every rank must write "
            "to one shared folder, a copy needs all of its files, and a later save removes them"
        ) from error
    with ExitStack() as failing:
        failing.callback(source.close)
        if read_trailer(source) != manifest.trailers[rank]:
            raise _wrong_file(source, rank)
        failing.pop_all()
    return source


def _wrong_file(source: Source, rank: int) -> CorruptError:
    return damage_error(
        source.name,
        f"it is not what rank {rank} wrote for {RANKS_MANIFEST}: it is cut short, changed, or from "
        "another rank or save",
    )


class _RankFiles:
    """The files of one save, each opened when it is first needed."""

    def __init__(
        self, manifest: Manifest, folder: Folder, options: LoadOptions, link: _OpenBases
    ) -> None:
        self._link = link
        self._manifest, self._folder, self._options = manifest, folder, options
        self._lock, self._opened, self._closed = threading.Lock(), ExitStack(), False
        self._rank_locks = [threading.Lock() for _ in manifest.trailers]
        self._pieces: dict[int, list[StoredTensor]] = {}
        self._errors: dict[int, str] = {}
        self.sources: list[Source] = []
        self.links: list[BaseLink] = []
        # A file holds its pieces in the order in which the manifest lists them.
        ranks = np.concatenate([np.empty(0, np.int64), *(grid.ranks for grid in manifest.grids)])
        self._counts = counts = np.bincount(ranks, minlength=len(manifest.trailers))
        self._indexes = np.empty_like(ranks)
        self._indexes[np.argsort(ranks, kind="stable")] = np.arange(len(ranks)) - np.repeat(
            np.cumsum(counts) - counts, counts
        )

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._opened.close()

    def pieces_of(self, rank: int) -> list[StoredTensor]:
        with self._rank_locks[rank]:
            self._check_open()
            if rank in self._errors:
                raise CorruptError(self._errors[rank])
            if rank not in self._pieces:
                try:
                    self._pieces[rank] = self._open(rank)
                except CorruptError as error:
                    self._errors[rank] = str(error)
                    raise
            return self._pieces[rank]

    def _check_open(self) -> None:
        if self._closed:
            raise ValueError("I/O operation on closed file")

    def open_all(self) -> None:
        def open_rank(rank: int, _: object) -> None:
            try:
                self.pieces_of(rank)
            except CorruptError:
                # A salvage leaves it to the reads, but none would report a file without pieces.
                if not (self._options.salvage and self._counts[rank]):
                    raise

        with Workers(IN_FLIGHT if isinstance(self._folder, RemoteFolder) else 1) as workers:
            workers.run(open_rank, range(len(self._counts)))

    def _open(self, rank: int) -> list[StoredTensor]:
        source = open_rank_file(self._folder, self._manifest, rank)
        with self._lock, ExitStack() as late:
            late.callback(source.close)
            self._check_open()
            self._opened.push(late.pop_all())
        file = HPT.read(source, self._options)
        pieces: list[Any] = list(file.root.values()) if isinstance(file.root, dict) else [None]
        if not (
            manifests.rank_metadata(self._manifest.save_id, rank).items() <= file.metadata.items()
            and len(pieces) == self._counts[rank]
            and all(isinstance(piece, StoredTensor) for piece in pieces)
        ):
            raise _wrong_file(source, rank)
        self._link(file, source)
        self.sources.append(source)
        self.links += file.dependencies.links
        return pieces

    def piece(self, grid: Grid, first: int, number: int) -> StoredTensor:
        """Piece `number` of a tensor. `first` counts the pieces of the tensors before it."""
        rank = int(grid.ranks[number])
        piece = self.pieces_of(rank)[int(self._indexes[first + number])]
        shape: tuple[int, ...] = ()
        for lengths in reversed(grid.cuts):
            number, stretch = divmod(number, len(lengths))
            shape = (lengths[stretch], *shape)
        if (piece.dtype, piece.shape) != (grid.dtype, shape):
            raise damage_error(
                f"the checkpoint in {self._folder.name or '.'}",
                f"expected a {grid.dtype} piece of shape {shape} from rank {rank}, found "
                f"{piece.dtype} of shape {piece.shape}",
            )
        return piece


class RanksCheckpoint(Checkpoint):
    """A checkpoint of many ranks, which knows the id of its save."""

    save_id: bytes


def read_ranks(
    source: Source, folder: Folder | None, options: LoadOptions, link: _OpenBases
) -> Checkpoint:
    """Read the checkpoint whose manifest is `source`.

    Unless `lazy`, every file is opened at once, and so outlasts a later save to the folder.
    """
    from hptio.folders.ranks.tensor import BandCache, JoinedTensor

    with closing(source):
        if folder is None:
            raise FormatError(f"{source.name} is only the manifest of a folder; name the folder")
        manifest = manifests.read_manifest(source)
    files, bands = _RankFiles(manifest, folder, options, link), BandCache()
    tensors, first = [], 0
    for grid in manifest.grids:
        tensors.append(JoinedTensor(grid, partial(files.piece, grid, first), bands))
        first += len(grid.ranks)
    try:
        with errors_as_damage(source.name, "its tree"):
            root = nodes.Unpacker(tensors, source.name).node(manifest.packed_tree)
            check_tree(root, source.name)
    except nodes.UnknownIdError as error:
        raise too_new_error(source, str(error)) from None
    with ExitStack() as opened:
        opened.callback(files.close)
        opened.callback(bands.clear)
        if not options.lazy:
            files.open_all()
        if not (options.lazy or options.salvage):
            for tensor in tensors:
                tensor.pieces()
        checkpoint = RanksCheckpoint(
            root,
            format=HPT.name,
            name=source.name,
            metadata=manifest.metadata,
            stored_bytes=source.size + sum(file.size for file in files.sources),
            checksums=True,
            dependencies=Dependencies(files.sources, files.links),
            close=opened.pop_all().close,
        )
    checkpoint.save_id = manifest.save_id
    return checkpoint
