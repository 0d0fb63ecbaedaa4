"""The file or the tree that `pack` and `unpack` read: on a disk, or in a store."""

import errno
import os
import posixpath
import tempfile
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import cache

from hptio.errors import FormatError
from hptio.folders.inventory import may_follow
from hptio.folders.manifest import PACK_MANIFEST, folders_above
from hptio.folders.staging import Stamp
from hptio.formats.common.external import Layout
from hptio.formats.packing import Packing
from hptio.packing.finding import external_layouts, open_packing, packing_in, remote_layouts
from hptio.packing.survey import Survey, is_in_version_control
from hptio.storage import hub, platform
from hptio.storage.access import version_of
from hptio.storage.folder import (
    Folder,
    LocalFolder,
    Location,
    RemoteFolder,
    StorageOptions,
)
from hptio.storage.listing import Listing, names_used, real_name, scan
from hptio.storage.names import content_of
from hptio.storage.prefetch import Plan
from hptio.storage.publish.file import Sink
from hptio.storage.publish.journal import settle
from hptio.storage.source import FileSource, Source, address_of, open_path
from hptio.storage.stored import is_file, size_of, status_of
from hptio.storage.urls import as_path, is_chain, is_url, redacted


def entry_in(folder: Folder, path: str) -> Hashable:
    """One value for an entry of any folder, however it is spelled. A link is not followed."""
    if isinstance(folder, RemoteFolder):
        return folder.store.identity, folder.store.join(folder.path, path)
    return real_name(platform.join(folder.name, path))


def _surveyed(folder: Folder, tree: Listing) -> tuple[Listing, Survey]:
    homes = [home for home, name in map(os.path.split, tree.files) if name == PACK_MANIFEST]
    tree.files = [path for path in tree.files if os.path.basename(path) != PACK_MANIFEST]
    # A link is no loss, whatever it leads to.
    survey = Survey(folder, tree.files, homes, tree.folders)
    survey.listed = {path: each for path, each in survey.listed.items() if path not in tree.links}
    return tree, survey


class LocalOrigin:
    """Paths are relative to `folder`: the tree itself, or the folder of a single file."""

    def __init__(self, path: str) -> None:
        self.src, self.is_folder = path, os.path.isdir(path)
        self.folder = LocalFolder(path if self.is_folder else os.path.dirname(path))

    def _where(self, path: str) -> str:
        return platform.join(self.folder.name, path) or "."

    def list(self, follows_out: bool, keeps_links: bool = True) -> tuple[Listing, Survey]:
        """The entries without the manifests, and what those say."""

        def follows(link: str, is_inside: bool) -> bool:
            return not keeps_links if is_inside else follows_out and may_follow(link)

        if self.is_folder:
            return _surveyed(self.folder, scan(self.src, follows, with_version_control=True))
        settle(self.folder.name)
        if status_of(self.src) and not is_file(self.src):
            raise FormatError(f"{self.src} is neither a file nor a folder")
        name = os.path.basename(self.src)
        tree = Listing(self.folder.name, [name], versions={name: version_of(self.src)})
        return _surveyed(self.folder, tree)

    def size(self, path: str) -> int:
        return size_of(self._where(path))

    def stamp(self, path: str) -> Stamp | None:
        return Stamp.of(self._where(path))

    def address(self, path: str) -> Hashable:
        return address_of(status_of(self._where(path)))

    def entries(self, path: str) -> Iterable[Hashable]:
        """What a file is read through, as `entry_in` gives it."""
        return names_used(self._where(path))

    def layouts(self, tree: Listing) -> dict[str, Layout]:
        near = tree.files if self.is_folder else os.listdir(tree.root or ".")
        return external_layouts(map(tree.path, [*near, *tree.links]))

    def packing(
        self, path: str, layouts: dict[str, Layout], whole: bool
    ) -> AbstractContextManager[Packing | None]:
        """`whole` says whether more than its header will be read."""
        return open_packing(self._where(path), layouts)

    def locate(self, path: str) -> Location:
        """Open a file that is to be read whole."""
        where = self._where(path)
        return Location(open_path(where), LocalFolder(os.path.dirname(where)))


class RemoteOrigin:
    """The same for a URL. A store has only files, and no modes or times that a copy could keep."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        from hptio.storage.remote import HttpStore, store_at

        store, path = store_at(url, storage_options)
        self.src, self.is_folder = url, (kind := store.kind(path)) == "directory"
        if isinstance(store, HttpStore):
            store.keeps_download = True
            if self.is_folder:
                raise FormatError(
                    f"{redacted(url)} cannot be listed, so a copy might lack files; name one file"
                )
        elif kind == "file" and url.endswith("/") and not is_chain(url):
            # An object may have the name of a folder, and would be copied in its stead.
            raise NotADirectoryError(
                errno.ENOTDIR, "expected a folder, found a file", redacted(url)
            )
        home, self._name = (path, "") if self.is_folder else posixpath.split(path)
        self.folder = RemoteFolder(store, home)
        self.size = cache(self._size)

    def list(self, follows_out: bool, keeps_links: bool = True) -> tuple[Listing, Survey]:
        folder = self.folder
        if not self.is_folder:
            self.size(self._name)  # It raises if there is no such file.
            return _surveyed(folder, Listing(folder.name, [self._name]))
        files = folder.walk(complete=True)
        listed = folder.store.walk(folder.path, with_version_control=True)
        history = [path for path in listed if is_in_version_control(path)]
        content_of(folder.name, history, complete=True)  # It raises for a path that is not plain.
        files = sorted(files + history)
        folders = sorted({"", *(each for path in files for each in folders_above(path))})
        return _surveyed(folder, Listing(folder.name, files, folders))

    def _size(self, path: str) -> int:
        with closing(self.folder.open(path)) as source:
            return source.size

    def stamp(self, path: str) -> None:
        return None

    def address(self, path: str) -> Hashable:
        return entry_in(self.folder, path)

    def entries(self, path: str) -> Iterable[Hashable]:
        return [self.address(path)]

    def layouts(self, tree: Listing) -> dict[str, Layout]:
        near = tree.files
        with suppress(PermissionError):
            near = near if self.is_folder else self.folder.names()
        return remote_layouts(self.folder, near)

    def _download(self, path: str) -> Source:
        """A file is read out of order, and for its SHA-256 again, but should travel only once."""
        with closing(self.folder.open(path)) as source, ExitStack() as on_failure:
            spool = on_failure.enter_context(tempfile.TemporaryFile())
            with closing(Plan(source.extents(0, source.size))):
                Sink(spool).copy(source)
            spool.flush()
            on_failure.pop_all()
        copy = FileSource(spool, source.name)
        copy.address = source.address
        return copy

    def packing(
        self, path: str, layouts: dict[str, Layout], whole: bool
    ) -> AbstractContextManager[Packing | None]:
        source = self._download(path) if whole else self.folder.open(path)
        return packing_in(source, layouts.get(path))

    def locate(self, path: str) -> Location:
        return Location(self._download(path), self.folder.at(posixpath.dirname(path)))


def origin_at(
    src: str | os.PathLike[str], storage_options: StorageOptions
) -> LocalOrigin | RemoteOrigin:
    """A repository of the Hub is downloaded into its cache."""
    if hub.is_repo_url(path := as_path(src)):
        return LocalOrigin(hub.snapshot(path, storage_options))
    return RemoteOrigin(path, storage_options) if is_url(path) else LocalOrigin(path)
