"""What `pack`, `unpack` and `mount` read: a local or remote tree, its links, and its bases."""

import errno
import os
import posixpath
import tempfile
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import cache

from hptio.errors import FormatError
from hptio.folders.choosing import exports_among
from hptio.folders.inventory import may_follow, take_inventory
from hptio.folders.names import unpacked
from hptio.folders.options import CommonOptions
from hptio.folders.packed import PACK_MANIFEST, folders_above
from hptio.formats.common.sources import ExternalLayout
from hptio.formats.packing import Packing
from hptio.packing.originals import external_layouts, open_packing, parse_original, remote_layouts
from hptio.packing.packed_files import PackedFiles, is_in_version_control
from hptio.schema.sources import as_base
from hptio.storage import hub, platform
from hptio.storage.access import Stamp, version_of
from hptio.storage.folder import (
    FileIn,
    Folder,
    LocalFolder,
    Location,
    RemoteFolder,
    Src,
    StorageOptions,
)
from hptio.storage.listing import Link, Listing, link_chain, real_name, scan
from hptio.storage.names import safe_paths
from hptio.storage.prefetch import PrefetchPlan
from hptio.storage.publish.folder import finish_pending_commit
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import FileSource, Source, address_of, open_path
from hptio.storage.stored import is_file, size_of, status_of
from hptio.storage.urls import as_path, is_chain, is_url, redacted


def entry_key(folder: Folder, path: str) -> Hashable:
    """Identify an entry of any folder, however its path is spelled. A link is not followed."""
    if isinstance(folder, RemoteFolder):
        return folder.backend.identity, folder.backend.join(folder.path, path)
    return real_name(platform.join(folder.name, path))


def _with_packed_files(folder: Folder, tree: Listing) -> tuple[Listing, PackedFiles]:
    """Take the manifests out of a listing, and read them."""
    with_manifest = [each for each, name in map(os.path.split, tree.files) if name == PACK_MANIFEST]
    tree.files = [path for path in tree.files if os.path.basename(path) != PACK_MANIFEST]
    packed = PackedFiles(folder, tree.files, with_manifest, tree.folders)
    # A file that has become a link does not count as lost, whatever the link leads to.
    packed.listed = {path: each for path, each in packed.listed.items() if path not in tree.links}
    return tree, packed


class LocalInput:
    """A local tree or file. Paths are relative to `folder`: the tree, or the file's folder."""

    def __init__(self, path: str) -> None:
        self.src, self.is_folder = path, os.path.isdir(path)
        self.folder = LocalFolder(path if self.is_folder else os.path.dirname(path))

    def _full_path(self, path: str) -> str:
        return platform.join(self.folder.name, path) or "."

    def list(self, follows_outer_links: bool, keeps_links: bool) -> tuple[Listing, PackedFiles]:
        """List the entries. A link that is followed is listed as a file.

        `follows_outer_links` applies to links that leave the tree, and `keeps_links` to the others.
        """

        def follows(link: str, is_inside: bool) -> bool:
            return not keeps_links if is_inside else follows_outer_links and may_follow(link)

        if self.is_folder:
            tree = scan(self.src, follows, with_version_control=True)
        else:
            finish_pending_commit(self.folder.name)
            if status_of(self.src) and not is_file(self.src):
                raise FormatError(f"{self.src} is neither a file nor a folder")
            name = os.path.basename(self.src)
            tree = Listing(self.folder.name, [name], versions={name: version_of(self.src)})
        return _with_packed_files(self.folder, tree)

    def size(self, path: str) -> int:
        return size_of(self._full_path(path))

    def stamp(self, path: str) -> Stamp | None:
        return Stamp.of(self._full_path(path))

    def address(self, path: str) -> Hashable:
        """What a `Source` of this file has as its address."""
        return address_of(status_of(self._full_path(path)))

    def entry_keys(self, path: str) -> Iterable[Hashable]:
        """The `entry_key` of a file, and of each link that it is read through."""
        return link_chain(self._full_path(path))

    def layouts(self, tree: Listing) -> dict[str, ExternalLayout]:
        """The layouts of ONNX data files. A single file's model lies beside it."""
        names = tree.files if self.is_folder else os.listdir(tree.root or ".")
        return external_layouts(map(tree.path, [*names, *tree.links]))

    def parse(
        self, path: str, layouts: dict[str, ExternalLayout], header_only: bool
    ) -> AbstractContextManager[Packing | None]:
        """Find a file's tensors, as `parse_original` does."""
        return open_packing(self._full_path(path), layouts)

    def locate(self, path: str) -> Location:
        """Open a file that is to be read whole."""
        full_path = self._full_path(path)
        return Location(open_path(full_path), LocalFolder(os.path.dirname(full_path)))


class RemoteInput:
    """The same for a URL, which has only files: no links, modes or times."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        from hptio.storage.remote import HttpBackend, backend_at

        store, path = backend_at(url, storage_options)
        kind = store.kind(path)
        self.src, self.is_folder = url, kind == "directory"
        if isinstance(store, HttpBackend):
            store.keeps_download = True
            if self.is_folder:
                raise FormatError(
                    f"{redacted(url)} cannot be listed, so a copy might lack files; name one file"
                )
        elif kind == "file" and url.endswith("/") and not is_chain(url):
            # An object may have the name of a folder, and would be copied instead of that.
            why = "expected a folder, found a file"
            raise NotADirectoryError(errno.ENOTDIR, why, redacted(url))
        folder, self._name = (path, "") if self.is_folder else posixpath.split(path)
        self.folder = RemoteFolder(store, folder)
        self.size = cache(self._size)

    def list(self, follows_outer_links: bool, keeps_links: bool) -> tuple[Listing, PackedFiles]:
        folder = self.folder
        if not self.is_folder:
            self.size(self._name)  # It raises if there is no such file.
            return _with_packed_files(folder, Listing(folder.name, [self._name]))
        files = folder.walk(complete=True)
        everything = folder.backend.walk(folder.path, with_version_control=True)
        history = [path for path in everything if is_in_version_control(path)]
        safe_paths(folder.name, history, complete=True)  # It raises for a path that is not plain.
        files = sorted(files + history)
        subfolders = sorted({"", *(each for path in files for each in folders_above(path))})
        return _with_packed_files(folder, Listing(folder.name, files, subfolders))

    def _size(self, path: str) -> int:
        with closing(self.folder.open(path)) as source:
            return source.size

    def stamp(self, path: str) -> None:
        return None

    def address(self, path: str) -> Hashable:
        return entry_key(self.folder, path)

    def entry_keys(self, path: str) -> Iterable[Hashable]:
        return [self.address(path)]

    def layouts(self, tree: Listing) -> dict[str, ExternalLayout]:
        names = tree.files
        if not self.is_folder:
            with suppress(PermissionError):
                names = self.folder.names()
        return remote_layouts(self.folder, names)

    def _download(self, path: str) -> Source:
        """Copy a file to a temporary one, since it is read out of order and more than once."""
        with closing(self.folder.open(path)) as source, ExitStack() as on_failure:
            temporary = on_failure.enter_context(tempfile.TemporaryFile())
            with closing(PrefetchPlan(source.extents(0, source.size))):
                Sink(temporary).copy(source)
            temporary.flush()
            on_failure.pop_all()
        copy = FileSource(temporary, source.name)
        copy.address = source.address
        return copy

    def parse(
        self, path: str, layouts: dict[str, ExternalLayout], header_only: bool
    ) -> AbstractContextManager[Packing | None]:
        source = self.folder.open(path) if header_only else self._download(path)
        return parse_original(source, layouts.get(path))

    def locate(self, path: str) -> Location:
        return Location(self._download(path), self.folder.at(posixpath.dirname(path)))


def input_at(
    src: str | os.PathLike[str], storage_options: StorageOptions
) -> LocalInput | RemoteInput:
    """The input at a path or URL. A repository of the Hub is downloaded into its cache."""
    path = as_path(src)
    if hub.is_repo_url(path):
        return LocalInput(hub.snapshot(path, storage_options))
    return RemoteInput(path, storage_options) if is_url(path) else LocalInput(path)


def renamed_links(
    tree: Listing, renamed: Mapping[str, str], rename: Callable[[str], str], resuming: bool = False
) -> dict[str, tuple[str, Link]]:
    """The new path and text of each link that leads to a renamed file, directly or not.

    When `X` becomes `X.hpt`, a link `Y` to it becomes `Y.hpt`. With `resuming`, so do the links to
    files that an interrupted run has renamed.
    """

    def is_renamed(path: str) -> bool:
        if renamed.get(path, path) != path:
            return True
        old, new = tree.path(path), tree.path(rename(path))
        return resuming and os.path.lexists(new) and not os.path.lexists(old)

    by_target = defaultdict(list)
    for path, link in tree.links.items():
        if link.target is not None:
            by_target[link.target].append(path)
    waiting = list(filter(is_renamed, by_target))
    links: dict[str, tuple[str, Link]] = {}
    while waiting:
        target = waiting.pop()
        for path in by_target.pop(target, ()):
            text, portable_text, _ = tree.links[path]
            links[path] = rename(path), Link(rename(text), rename(portable_text), rename(target))
            if rename(path) != path:
                waiting.append(path)
    return links


class FileBases:
    """Chooses, for each file of a tree, the checkpoint in `options.base` that it is stored over."""

    def __init__(self, src: str, tree: Listing, options: CommonOptions) -> None:
        self._default = given = as_base(options.base)
        self._by_file: dict[str, Src | None] = {}
        #: The base's ONNX models and the like, by subfolder and by the names of their originals.
        self._exports: dict[str, dict[str, Src]] = defaultdict(dict)
        if given is None or not tree.folders:
            return
        base = take_inventory(given, options.storage_options)
        self._by_file = {
            unpacked(path): base.src_for(component)
            for component in take_inventory(src, options.storage_options).components
            for path in component.files
        }
        if base.folder:
            for path in base.others:
                subfolder, name = posixpath.split(path)
                if exports_among([name]):
                    self._exports[subfolder].setdefault(unpacked(name), FileIn(base.folder, path))
            self._default = given if base.main.files or len(self._exports[""]) == 1 else None

    def _export_for(self, path: str) -> Src | None:
        """The export whose name starts this one: `model.onnx`, also for `model.onnx_data`."""
        subfolder, name = posixpath.split(path)
        exports = self._exports.get(subfolder, {})
        prefixes = (name[:end] for end in range(len(name), 0, -1))
        return next((exports[prefix] for prefix in prefixes if prefix in exports), None)

    def of(self, path: str) -> Src | None:
        """The base of a file, packed or not: its model's counterpart, or else the main model."""
        return self._by_file.get(unpacked(path)) or self._export_for(path) or self._default
