"""Listing the checkpoints in a tree of folders, and the other files there."""

import os
import posixpath
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property, partial

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError, HptioError, warn
from hptio.folders.choosing import (
    check_duplicates,
    duplicate_formats,
    entry_files_among,
    entry_files_in,
    without_external_data,
)
from hptio.folders.index import ShardIndex
from hptio.folders.multifile.finding import multifile_in, multifile_to_load
from hptio.folders.names import (
    ENTRY_MARKER,
    RANK_FILE,
    RANKS_MANIFEST,
    STEP_ENTRY_FILE,
    ModelName,
    WeightsFile,
    gguf_parts_of,
    is_later_part,
    is_training_state,
    keras_index_of,
    newest_step,
    parse_name,
    unpacked,
)
from hptio.folders.opening import open_checkpoint, read_in
from hptio.folders.options import LoadOptions
from hptio.folders.packed import PACK_MANIFEST
from hptio.formats.registry import HEAD_BYTES, HPT, SAFETENSORS, detect_format
from hptio.storage.folder import FileIn, Folder, LocalFolder, Src, StorageOptions
from hptio.storage.listing import Listing, link_chain, scan
from hptio.storage.locating import folder_at, relative_path
from hptio.storage.source import open_path
from hptio.storage.stored import is_file, stored_at


class Role(Enum):
    """What a checkpoint is to the tree that it lies in."""

    #: The weights of a model, or of a part of one.
    MODEL = "model"
    #: The same model in a format that loaders pass over.
    COPY = "copy"
    #: Such as a GGUF or a `.pt` file beside the models. Whatever reads it goes by that very name.
    EXTRA = "extra"
    TRAINING_STATE = "training state"


@dataclass(eq=False)
class Component:
    """One checkpoint: a file, shards with their index, or ranks with their manifest."""

    src: Src
    #: The path of its entry file in the tree. Empty if the source is not a folder.
    path: str = ""
    name: ModelName = field(default_factory=ModelName)
    #: The entry file and all that belongs to it.
    files: list[str] = field(default_factory=list)
    role: Role = Role.MODEL
    #: Whether loading the tree's folder gives this one.
    is_main: bool = False
    #: Whether its name leaves no doubt that it holds weights, so that failing to open is a fault.
    is_certain: bool = True
    #: Why it cannot be opened, if its files' names tell.
    problem: str = ""
    #: The same model in other formats.
    copies: list["Component"] = field(default_factory=list)
    #: Its `duplicate_formats`: pairs of files that must agree, since either may be stale.
    duplicates: list[tuple[str, str]] = field(default_factory=list)

    @property
    def inside(self) -> str:
        return posixpath.dirname(self.path)

    def label(self, tensor: object) -> str:
        """A tensor's name among those of the whole tree."""
        if self.is_main:
            return str(tensor)
        is_model = self.role is Role.MODEL
        where = posixpath.join(self.inside, str(self.name)) if is_model else unpacked(self.path)
        return f"{where}:{tensor}"

    def check_duplicate_formats(self, options: LoadOptions) -> None:
        if self.duplicates and isinstance(self.src, FileIn):
            home = self.src.folder.at(self.inside) if self.inside else self.src.folder
            check_duplicates(home, self.duplicates, partial(read_in, home, options))

    def open(self, options: LoadOptions) -> Checkpoint:
        if self.problem:
            raise FormatError(self.problem)
        if not self.is_main:  # That one opens by way of its folder, which checks them.
            self.check_duplicate_formats(options)
        return open_checkpoint(self.src, options)


@dataclass
class Inventory:
    """The checkpoints and the other files of a tree, or one file as a tree of its own."""

    src: Src
    #: None if the source is a file, which is then the one component.
    folder: Folder | None
    components: list[Component]
    #: The files that belong to no component.
    others: list[str] = field(default_factory=list)
    #: The subfolders that have a manifest, with "" for the top.
    packed_folders: list[str] = field(default_factory=list)
    #: Of a local tree: also its folders, and the links that are not followed.
    listing: Listing | None = None
    #: Of a local tree: the `version_of` each model's entry file when listed, by its full path.
    versions: dict[str, Hashable] = field(default_factory=dict)

    @cached_property
    def models(self) -> list[Component]:
        return [each for each in self.components if each.role is Role.MODEL]

    @cached_property
    def main(self) -> Component:
        """The folder's own model. If it has none or several, opening the result says so."""
        found = (each for each in self.components if each.is_main)
        return next(found, Component(self.src, is_main=True))

    @property
    def packed_exports(self) -> list[Component]:
        """The packed files among `others`, such as ONNX models and their data."""
        paths = [p for p in self.others if p.endswith(HPT.suffix) and not _is_hidden(p)]
        # Any shard of Keras's opens them all, so the first stands for the rest.
        firsts = {(posixpath.dirname(p), keras_index_of(p) or p): p for p in paths[::-1]}
        paths = sorted(firsts.values())
        return [
            Component(FileIn(self.folder, path), path, files=[path], role=Role.EXTRA)
            for path in paths
            if self.folder
        ]

    @cached_property
    def _by_position(self) -> dict[object, Component]:
        found: dict[object, Component] = {unpacked(c.path): c for c in self.components[::-1]}
        return found | {(each.inside, each.name): each for each in self.models[::-1]}

    def counterpart(self, other: Component) -> Component | None:
        """The component that has the same place here as `other` has in another tree."""
        if other.role is not Role.MODEL:
            return self._by_position.get(unpacked(other.path))
        named = self._by_position.get((other.inside, other.name)) if self.folder else None
        return named or next((m for m in self.models[:1] if m.is_main and other.is_main), None)

    def src_for(self, other: Component) -> Src | None:
        """What to open here as the base of another tree's component. A file serves for any."""
        found = self.counterpart(other)
        if self.folder is None or (other.is_main and (found is None or found.is_main)):
            return self.src
        return found.src if found else None


def _is_hidden(path: str) -> bool:
    return "/." in f"/{path}"


def _sort_key(file: WeightsFile, entry_files: list[str] | list[str | None]) -> tuple[bool, ...]:
    """Sorts first what a load would choose, and of two formats that tie, safetensors."""
    is_other = file.suffix != SAFETENSORS.suffix
    return (
        file.name not in entry_files,
        file.kind == "shard",
        not file.is_model,
        is_other,
        file.is_packed,
    )


class _ComponentFinder:
    """Groups the paths of a tree into components, by their names and the indexes of shards."""

    def __init__(
        self, folder: Folder, paths: list[str], multifile: Sequence[Component] = ()
    ) -> None:
        """`multifile` has been found already, and its files are not among `paths`."""
        self._folder, self._multifile = folder, multifile
        #: By subfolder: the names of the files that no index lists.
        self._names: dict[str, list[str]] = defaultdict(list)
        #: By the path of an index: the paths of those of its shards that are there.
        self._shards: dict[str, list[str]] = {}
        paths = without_external_data(folder, paths)
        by_original = defaultdict(list)
        for path in paths:
            by_original[unpacked(path)].append(path)
        visible = [path for path in paths if not _is_hidden(path)]
        for path in visible:
            inside, name = posixpath.split(path)
            if (file := parse_name(name)) and file.kind == "index":
                shards = ShardIndex.at(folder, path).shards
                listed = {posixpath.normpath(posixpath.join(inside, each)) for each in shards}
                self._shards[path] = [e for s in sorted(listed - {path}) for e in by_original[s]]
        claimed = {path for shards in self._shards.values() for path in shards}
        for path in visible:
            if path not in claimed:
                self._names[posixpath.dirname(path)].append(posixpath.basename(path))
        top = [path for path in paths if "/" not in path]
        entry_files = entry_files_in(folder, top + self._markers("", top))
        entry_files = [
            h for h in entry_files if not STEP_ENTRY_FILE.fullmatch(h) or h == newest_step(paths)
        ]
        is_free = not any(each.is_main for each in multifile)
        self._main = entry_files[0] if len(entry_files) == 1 and is_free else None

    def components(self) -> list[Component]:
        found = [each for inside in sorted(self._names) for each in self._in_folder(inside)]
        found += self._multifile
        if not any(each.role is Role.MODEL for each in found):
            # With no model of a usual form, the checkpoints that there are take their place.
            extras = [each for each in found if each.role is Role.EXTRA and not each.problem]
            extras = [each for each in extras if each in self._multifile] or extras
            for each in {(each.inside, each.name): each for each in extras[::-1]}.values():
                each.role = Role.MODEL
        models = [each for each in found if each.role is Role.MODEL]
        if len(models) == 1 and models[0].is_main and not models[0].name.is_usual:
            models[0].name = ModelName()
        return sorted(found, key=lambda each: not each.is_main)

    def _in_folder(self, inside: str) -> Iterator[Component]:
        names, main = self._names[inside], None if inside else self._main
        groups: dict[ModelName, list[WeightsFile]] = defaultdict(list)
        for file in filter(None, map(parse_name, names)):
            groups[file.model].append(file)
        for files in groups.values():
            own = [file.name for file in files]
            listed = (self._shards.get(posixpath.join(inside, name), ()) for name in own)
            shards = [posixpath.relpath(path, inside or ".") for each in listed for path in each]
            present = dict.fromkeys([*own, *shards, *self._markers(inside, own)])
            # An index without any of its shards competes with nothing.
            bare = {n for n in own if self._shards.get(posixpath.join(inside, n)) == []}
            entry_files = entry_files_among([name for name in present if name not in bare])
            files.sort(key=lambda file: _sort_key(file, [main] if main in own else entry_files))
            for each in self._of_one_model(inside, files, main):
                if posixpath.basename(each.path) == files[0].name:
                    each.duplicates = duplicate_formats(entry_files, present)
                yield each
        if ranks := [name for name in names if name == RANKS_MANIFEST or RANK_FILE.fullmatch(name)]:
            name = ModelName("ranks") if ModelName() in groups else ModelName()
            found = self._component(inside, RANKS_MANIFEST, name, main)
            found.files = [posixpath.join(inside, each) for each in ranks]
            if RANKS_MANIFEST not in ranks:
                found.problem = (
                    f"{self._where(inside)} holds the files of ranks but no {RANKS_MANIFEST}"
                )
                found.role = Role.EXTRA
            yield found

    def _markers(self, inside: str, names: list[str]) -> list[str]:
        """The entry markers that an unfinished write has left, which a tree's listing omits."""
        if len(names) == 1 or not isinstance(self._folder, LocalFolder):
            return []
        markers = (ENTRY_MARKER + name for name in names if parse_name(name))
        return [marker for marker in markers if self._folder.has(posixpath.join(inside, marker))]

    def _of_one_model(
        self, inside: str, files: list[WeightsFile], main: str | None
    ) -> Iterator[Component]:
        """The components among the sorted files of one model name: the model, copies and extras."""
        model: Component | None = None
        names = {file.name for file in files}
        for file in files:
            path = posixpath.join(inside, file.name)
            if is_later_part(file.name, names):
                continue
            # A download of one format or variant often brings the indexes of the others along.
            is_bare = self._shards.get(path) == [] and file.name != main
            if (file.kind == "shard" or is_bare) and file.is_model and model:
                model.files.append(path)
                continue
            if is_bare and file.model.variant:
                continue
            found = self._component(inside, file.name, file.model, main)
            found.is_certain = file.is_model
            if file.is_training_state:
                found.role, found.is_certain = Role.TRAINING_STATE, file.is_packed
            elif not (file.is_model or found.is_main):
                found.role, found.is_certain = Role.EXTRA, file.is_packed
            elif model:
                found.role = Role.COPY
                model.copies.append(found)
            else:
                model = found
            if parts := gguf_parts_of(file.name):
                found.files = [posixpath.join(inside, name) for name in parts if name in names]
            elif file.kind == "shard" and found is model:
                found.problem = (
                    f"{self._where(inside)} holds the shard {file.name!r} but no index; "
                    "download the rest"
                )
            yield found

    def _where(self, inside: str) -> str:
        return posixpath.join(self._folder.name, inside) if inside else self._folder.name

    def _component(
        self, inside: str, entry_file: str, name: ModelName, main: str | None
    ) -> Component:
        path, is_main = posixpath.join(inside, entry_file), entry_file == main
        # By way of its folder, it opens even while a save changes the entry file's name.
        src = FileIn(self._folder, "" if is_main else path)
        return Component(src, path, name, [path, *self._shards.get(path, ())], is_main=is_main)


def _below(paths: list[str], inside: str) -> list[str]:
    """The paths in a subfolder, relative to it. `paths` must be sorted."""
    first, end = bisect_left(paths, f"{inside}/"), bisect_left(paths, f"{inside}0")
    return [path[len(inside) + 1 :] for path in paths[first:end]] if inside else paths


def _multifile_components(
    src: Src, folder: Folder, paths: list[str]
) -> tuple[list[Component], set[str]]:
    """The components that are multi-file checkpoints, and the paths of all such checkpoints.

    One that a whole model beside it hides has its paths returned, but is not a component.
    """
    names: dict[str, list[str]] = defaultdict(list, {"": []})
    for inside, name in map(posixpath.split, paths):
        names[inside].append(name)
    components, taken = [], set[str]()
    for inside in sorted(home for home in names if not _is_hidden(home)):
        free = [name for name in names[inside] if posixpath.join(inside, name) not in taken]
        asked = folder.at(inside) if inside else folder, free, partial(_below, paths, inside)
        # ZeRO's files are checkpoints of their own too, and in a subfolder count as such.
        found = multifile_in(*asked)
        loaded = multifile_to_load(*asked) if found or not inside else None
        found = loaded or found
        if not found:
            continue
        files = [posixpath.join(inside or found.inside, path) for path in found.paths]
        taken.update(files)
        if loaded and inside:
            is_state = is_training_state(posixpath.basename(inside))
            role = Role.TRAINING_STATE if is_state else Role.EXTRA
            components.append(
                Component(FileIn(folder, f"{inside}/"), files[0], files=files, role=role)
            )
        elif loaded:
            components.append(Component(src, files[0], files=files, is_main=True))
    return components, taken


def components_among(folder: Folder, paths: list[str]) -> list[Component]:
    """The components among paths, for a caller that has a listing of its own."""
    return _ComponentFinder(folder, paths).components()


def may_follow(link: str) -> bool:
    """Whether a link that leaves its tree leads to weights, or to a blob of a Hub cache.

    A copy takes in nothing else from outside, since that may be private.
    """
    if stored_at(link):
        return True
    if not os.path.isfile(link):
        return False
    if any(os.path.basename(os.path.dirname(name)) == "blobs" for name in link_chain(link)[1:]):
        return True
    with suppress(OSError, HptioError, ImportError), closing(open_path(link)) as source:
        return detect_format(source, source.read(0, HEAD_BYTES)).name not in ("gzip", "zstd")
    return False


def _list_tree(folder: Folder, is_copied: bool) -> tuple[list[str], Listing | None]:
    """The sorted paths of a tree's files, and for a local one its `Listing`."""
    if isinstance(folder, LocalFolder):
        listing = scan(folder.name, lambda link, is_inside: is_inside or may_follow(link))
        linked = [path for path in listing.links if is_file(listing.path(path))]
        return sorted(listing.files + linked), listing
    # Without a listing, the Hub still finds the usual weights.
    known = {name for name in folder.names() if parse_name(name)}
    try:
        return sorted(known.union(folder.walk(complete=is_copied))), None
    except ConnectionError:
        if is_copied:
            raise
        warn(f"{folder.name} cannot be listed, so only its own weights are used")
        return sorted(known), None


def take_inventory(
    src: Src, storage_options: StorageOptions, output: Folder | None = None
) -> Inventory:
    """List the checkpoints that `src` holds. Only listings and indexes of shards are read.

    `output` is the folder that the tree is to be copied to. It is passed over if it lies inside.
    """
    if (folder := folder_at(src, storage_options)) is None:
        file = parse_name(os.path.basename(src)) if isinstance(src, str | os.PathLike) else None
        is_sought = file and file.is_model and file.model.is_usual and file.kind != "shard"
        name = file.model if file and is_sought else ModelName()
        return Inventory(src, None, [Component(src, name=name, is_main=True)])
    paths, listing = _list_tree(folder, is_copied=output is not None)
    if output and (inside := relative_path(folder, output)):
        paths = [path for path in paths if not path.startswith(f"{inside}/")]
    packed = [home for home, name in map(posixpath.split, paths) if name == PACK_MANIFEST]
    paths = [path for path in paths if posixpath.basename(path) != PACK_MANIFEST]
    multifile, taken = _multifile_components(src, folder, paths)
    components = _ComponentFinder(
        folder, [path for path in paths if path not in taken], multifile
    ).components()
    owned = {path for each in components for path in each.files}
    entry_files = [each.path for each in components if each.role is Role.MODEL]
    versions = (
        {listing.path(path): listing.versions.get(path) for path in entry_files} if listing else {}
    )
    if not any(each.role is Role.MODEL for each in components):
        main = next((each for each in components if each.is_main), Component(src, is_main=True))
        components.insert(0, main)
    others = [path for path in paths if path not in owned]
    return Inventory(src, folder, components, others, packed, listing, versions)
