"""The files that are copied along with converted weights: configs, tokenizers and the rest."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError, format_list
from hptio.folders.choosing import entry_files_in
from hptio.folders.config import ConfigEdits
from hptio.folders.inventory import Component, Inventory, Role, may_follow
from hptio.folders.names import is_config
from hptio.folders.transaction import Transaction
from hptio.packing.copying import Copier, indexes_last
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.access import Access, Stamp, access_if_any
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.locating import relative_path
from hptio.storage.stored import is_file


def access_limits(folder: Folder | None, path: str) -> list[Access]:
    """The access of a local folder and of a path in it, which nothing made from that may exceed."""
    if not isinstance(folder, LocalFolder):
        return []
    return [*filter(None, (access_if_any(platform.join(folder.name, p)) for p in ("", path)))]


class SidecarFiles:
    """All of a tree but the weights that are converted, or the configs beside a single file."""

    def __init__(self, tree: Inventory, dest: Folder | None) -> None:
        self._tree, self._folder, self._dest = tree, tree.folder, dest
        self.is_in_place = bool(dest and tree.folder and relative_path(dest, tree.folder) == ".")
        #: What is copied.
        self._paths: list[str] = []
        #: The text of each link that is copied as a link.
        self._links: dict[str, str] = {}
        #: By subfolder, the names of the weights files that the destination gets or keeps as is.
        self.weights: dict[str, set[str]] = defaultdict(set)
        #: In place: the files to remove, since they no longer fit the weights.
        self.stale: list[str] = []
        if dest and not self.is_in_place:
            self._paths += tree.others
            if tree.listing:
                self._links = {p: link.portable_text for p, link in tree.listing.links.items()}
                self._paths += [p for p in self._links if not is_file(tree.listing.path(p))]
        for component in tree.components:
            if component.role in (Role.EXTRA, Role.TRAINING_STATE):
                self.add_weights(component)

    def add_weights(self, component: Component) -> None:
        """Copy a checkpoint as it is, in all its formats."""
        if not self._dest:
            return
        for each in (component, *component.copies):
            if not self.is_in_place:
                self._paths += each.files
            for subfolder, name in map(posixpath.split, each.files):
                self.weights[subfolder].add(name)

    def add_configs_beside(self, source: Checkpoint) -> None:
        """If the source was named as a file, and is its folder's model, copy the configs there."""
        folder, dest = source.folder, self._dest
        if self._tree.folder or not (folder and dest) or relative_path(dest, folder) == ".":
            return
        names = folder.names()
        if os.path.basename(source.name.partition("::")[0]) not in entry_files_in(folder, names):
            return
        self._folder, self._paths = folder, list(filter(is_config, names))
        if isinstance(folder, LocalFolder):
            for name in self._paths:
                path = platform.join(folder.name, name)
                real = platform.resolve(path)
                if os.path.dirname(real) != platform.resolve(folder.name) and not may_follow(path):
                    self._links[name] = real

    def refuse_clashes(self, converted: list[str]) -> None:
        """Raise if a converted file would get the path of weights that are copied."""
        clashes = [
            p for p in converted if posixpath.basename(p) in self.weights[posixpath.dirname(p)]
        ]
        if clashes:
            heading = "converted weights would take the name of others"
            raise FormatError(format_list(heading, list(map(repr, clashes))))

    def apply_config_edits(self, configs: ConfigEdits) -> dict[str, bytes]:
        """Leave out the files that have become stale. Returns the new text of each edited one."""
        if self.is_in_place:
            self.stale = sorted(configs.stale.intersection(self._tree.others))
        self._paths = [path for path in self._paths if path not in configs.stale]
        in_dest = set(self._tree.others if self.is_in_place else self._paths)
        return {path: text for path, text in configs.changed().items() if path in in_dest}

    def paths(self, replacements: Mapping[str, bytes]) -> list[str]:
        """The paths that `copy` writes."""
        return sorted({*self._paths, *(replacements if self._dest else ())})

    def copy(
        self, change: Transaction, replacements: Mapping[str, bytes], workers: Workers
    ) -> None:
        """Add the files to a transaction. `replacements` has other content for some paths."""
        folder, entries = self._folder, self._tree.listing
        copier = Copier(folder, workers) if folder else None
        for path in indexes_last(self.paths(replacements)):
            if path in self._links and path not in replacements:
                change.add_entry(path, partial(platform.symlink, self._links[path]))
                continue
            limits = access_limits(folder, path)
            with change.new_file(path, limits=limits) as sink:
                if path in replacements or copier is None:
                    sink.write(replacements[path])
                else:
                    copier.copy(path, sink)
                if len(limits) > 1 and sink.preview:
                    executable_bits = limits[1].mode & 0o111
                    with suppress(OSError):
                        os.chmod(sink.preview, os.stat(sink.preview).st_mode | executable_bits)
        for path in self.stale:
            change.remove(path)
        if entries and folder and not self.is_in_place:
            output = relative_path(folder, change.folder)
            for path in entries.folders:
                if not f"{path}/".startswith(f"{output}/"):
                    access, mtime = Stamp.of(entries.path(path)).for_copy()
                    change.add_folder(path, Stamp(access._replace(mode=access.mode | 0o700), mtime))
