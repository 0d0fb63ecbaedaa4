"""The files that go along with converted weights, as they are."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError, listing
from hptio.folders.choosing import heads_in
from hptio.folders.config import Configs
from hptio.folders.inventory import Component, Inventory, Role, may_follow
from hptio.folders.names import is_config
from hptio.folders.staging import Stamp
from hptio.folders.transaction import Transaction
from hptio.packing.copying import Copier, indexes_last
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.access import Access, access_if_any
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.relative import relative_path
from hptio.storage.stored import is_file


def limits_from(folder: Folder | None, paths: list[str]) -> list[Access]:
    """The access of local files and of their folder, which nothing made from them may exceed."""
    if not isinstance(folder, LocalFolder):
        return []
    return [*filter(None, (access_if_any(platform.join(folder.name, p)) for p in ("", *paths)))]


class Carried:
    """From a tree, everything but the weights that are replaced. From a file, its companions."""

    def __init__(self, tree: Inventory, dest: Folder | None) -> None:
        self._tree, self._origin, self._dest = tree, tree.folder, dest
        self.is_from_folder = tree.folder is not None
        self.is_in_place = bool(dest and tree.folder and relative_path(dest, tree.folder) == ".")
        #: What is copied, and the weights that the destination holds as they were.
        self._paths = list(tree.others) if dest and not self.is_in_place else []
        self.weights: dict[str, set[str]] = defaultdict(set)
        #: What each link says that is copied as a link.
        self._links: dict[str, str] = {}
        if dest and tree.listing and not self.is_in_place:
            self._links = {p: link.portable_text for p, link in tree.listing.links.items()}
            self._paths += [path for path in self._links if not is_file(tree.listing.path(path))]
        #: In place: the files that are no longer true.
        self.stale: list[str] = []
        for each in tree.components:
            if each.role in (Role.EXTRA, Role.TRAINING_STATE):
                self.add(each)

    @property
    def origin_name(self) -> str:
        return self._origin.name if self._origin else "the source"

    def add(self, component: Component) -> None:
        for each in (component, *component.copies) if self._dest else ():
            self._paths += [] if self.is_in_place else each.files
            for inside, name in map(posixpath.split, each.files):
                self.weights[inside].add(name)

    def check_names(self, converted: list[str]) -> None:
        parts = zip(converted, map(posixpath.split, converted), strict=True)
        if clashes := [
            repr(path) for path, (inside, name) in parts if name in self.weights[inside]
        ]:
            raise FormatError(listing("converted weights would take the name of others", clashes))

    def add_companions(self, source: Checkpoint) -> None:
        """If the source was named as a file, and is the model of another folder."""
        folder, dest = source.folder, self._dest
        if self.is_from_folder or not (folder and dest) or relative_path(dest, folder) == ".":
            return
        if os.path.basename(source.name.partition("::")[0]) in heads_in(
            folder, names := folder.names()
        ):
            self._origin, self._paths = folder, list(filter(is_config, names))
            for name in self._paths if isinstance(folder, LocalFolder) else ():
                real = platform.resolve(path := platform.join(folder.name, name))
                if os.path.dirname(real) != platform.resolve(folder.name) and not may_follow(path):
                    self._links[name] = real

    def follow(self, configs: Configs) -> dict[str, bytes]:
        """Leave out the files that are no longer true, and give the configs that changed."""
        if self.is_in_place:
            self.stale = sorted(configs.stale.intersection(self._tree.others))
        self._paths = [path for path in self._paths if path not in configs.stale]
        along = set(self._tree.others if self.is_in_place else self._paths)
        return {path: text for path, text in configs.changed().items() if path in along}

    def paths(self, replacements: Mapping[str, bytes]) -> list[str]:
        return sorted({*self._paths, *(replacements if self._dest else ())})

    def copy(
        self, change: Transaction, replacements: Mapping[str, bytes], workers: Workers
    ) -> None:
        origin, listed = self._origin, self._tree.listing
        copier = Copier(origin, workers) if origin else None
        for path in indexes_last(self.paths(replacements)):
            if path in self._links and path not in replacements:
                change.add_entry(path, partial(platform.symlink, self._links[path]))
                continue
            limits = limits_from(origin, [path])
            with change.new_file(path, limits=limits) as sink:
                if path in replacements or copier is None:
                    sink.write(replacements[path])
                else:
                    copier.copy(path, sink)
                if len(limits) > 1 and sink.preview:
                    with suppress(OSError):
                        os.chmod(
                            sink.preview, os.stat(sink.preview).st_mode | limits[1].mode & 0o111
                        )
        for path in self.stale:
            change.remove(path)
        if listed and self._origin and not self.is_in_place:
            output = relative_path(self._origin, change.folder)
            for path in listed.folders:
                if not f"{path}/".startswith(f"{output}/"):
                    access, mtime = Stamp.of(listed.path(path)).for_copy()
                    change.add_folder(path, Stamp(access._replace(mode=access.mode | 0o700), mtime))
