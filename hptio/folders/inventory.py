"""The checkpoints in a tree of folders, and the other files there."""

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
    check_forms,
    heads_among,
    heads_in,
    rival_forms,
    without_external_data,
)
from hptio.folders.index import ShardIndex
from hptio.folders.manifest import PACK_MANIFEST
from hptio.folders.names import (
    MANIFEST,
    PIN,
    RANK_FILE,
    STEP_HEAD,
    ModelName,
    WeightsFile,
    is_later_part,
    is_training_state,
    keras_index_of,
    newest_step,
    parse,
    parts_of,
    unpacked,
)
from hptio.folders.opening import open_checkpoint, read_in
from hptio.folders.options import LoadOptions
from hptio.folders.sets.finding import find_set, set_in
from hptio.formats.registry import HEAD_BYTES, HPT, SAFETENSORS, detect
from hptio.storage.folder import (
    FileIn,
    Folder,
    LocalFolder,
    Src,
    StorageOptions,
    folder_at,
)
from hptio.storage.listing import Listing, names_used, scan
from hptio.storage.relative import relative_path
from hptio.storage.source import open_path
from hptio.storage.stored import is_file, stored_at


class Role(Enum):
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
    #: Of the head, relative to the tree. Empty if the source is no folder.
    path: str = ""
    name: ModelName = field(default_factory=ModelName)
    #: The head and all that belongs to it.
    files: list[str] = field(default_factory=list)
    role: Role = Role.MODEL
    #: Whether loading the tree's folder gives this one.
    is_main: bool = False
    #: Whether its name leaves no doubt that it holds weights, so that failing to open is a fault.
    is_certain: bool = True
    #: Why it cannot be opened, if its files' names tell.
    trouble: str = ""
    #: The same model in other formats.
    copies: list["Component"] = field(default_factory=list)
    #: Pairs of its forms that must agree, since either may be the stale one.
    rivals: list[tuple[str, str]] = field(default_factory=list)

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

    def check_rivals(self, options: LoadOptions) -> None:
        if self.rivals and isinstance(self.src, FileIn):
            home = self.src.folder.at(self.inside) if self.inside else self.src.folder
            check_forms(home, self.rivals, partial(read_in, home, options))

    def open(self, options: LoadOptions) -> Checkpoint:
        if self.trouble:
            raise FormatError(self.trouble)
        if not self.is_main:  # That one opens by way of its folder, which checks them.
            self.check_rivals(options)
        return open_checkpoint(self.src, options)


@dataclass
class Inventory:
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
    #: Of a local tree: the `version_of` each model's head when it was listed, by its full path.
    versions: dict[str, Hashable] = field(default_factory=dict)

    @cached_property
    def models(self) -> list[Component]:
        return [each for each in self.components if each.role is Role.MODEL]

    @cached_property
    def main(self) -> Component:
        """Where the folder has no model of its own, or several, opening this says so."""
        found = (each for each in self.components if each.is_main)
        return next(found, Component(self.src, is_main=True))

    @property
    def packed_exports(self) -> list[Component]:
        """The packed ones among `others`, such as ONNX models and their data."""
        paths = [p for p in self.others if p.endswith(HPT.suffix) and "/." not in f"/{p}"]
        # Any shard of Keras's opens them all, so the first stands for the rest.
        firsts = {(posixpath.dirname(p), keras_index_of(p) or p): p for p in paths[::-1]}
        paths = sorted(firsts.values())
        return [
            Component(FileIn(self.folder, path), path, files=[path], role=Role.EXTRA)
            for path in paths
            if self.folder
        ]

    @cached_property
    def _by_place(self) -> dict[object, Component]:
        found: dict[object, Component] = {unpacked(c.path): c for c in self.components[::-1]}
        return found | {(each.inside, each.name): each for each in self.models[::-1]}

    def counterpart(self, other: Component) -> Component | None:
        """What has the place of another tree's component here."""
        if other.role is not Role.MODEL:
            return self._by_place.get(unpacked(other.path))
        named = self._by_place.get((other.inside, other.name)) if self.folder else None
        return named or next((m for m in self.models[:1] if m.is_main and other.is_main), None)

    def src_for(self, other: Component) -> Src | None:
        """As the base of another tree's component. A file stands for every component."""
        found = self.counterpart(other)
        if self.folder is None or (other.is_main and (found is None or found.is_main)):
            return self.src
        return found.src if found else None


def _preference(file: WeightsFile, heads: list[str] | list[str | None]) -> tuple[bool, ...]:
    """What a load would choose comes first, and of two forms that it cannot rank, safetensors."""
    is_other = file.suffix != SAFETENSORS.suffix
    return file.name not in heads, file.kind == "shard", not file.is_model, is_other, file.is_packed


class _Finder:
    def __init__(self, folder: Folder, paths: list[str], sets: Sequence[Component] = ()) -> None:
        """`sets` have been found already, and their files are not among `paths`."""
        self._folder, self._sets = folder, sets
        self._names: dict[str, list[str]] = defaultdict(list)
        self._shards: dict[str, list[str]] = {}
        by_original, paths = defaultdict(list), without_external_data(folder, paths)
        for path in paths:
            by_original[unpacked(path)].append(path)
        visible = [path for path in paths if "/." not in f"/{path}"]
        for path in visible:
            inside, name = posixpath.split(path)
            if (file := parse(name)) and file.kind == "index":
                shards = ShardIndex.at(folder, path).shards
                listed = {posixpath.normpath(posixpath.join(inside, each)) for each in shards}
                self._shards[path] = [e for s in sorted(listed - {path}) for e in by_original[s]]
        claimed = {path for shards in self._shards.values() for path in shards}
        for path in visible:
            if path not in claimed:
                self._names[posixpath.dirname(path)].append(posixpath.basename(path))
        top = [path for path in paths if "/" not in path]
        heads = heads_in(folder, top + self._pins("", top))
        heads = [h for h in heads if not STEP_HEAD.fullmatch(h) or h == newest_step(paths)]
        is_free = not any(each.is_main for each in sets)
        self._main = heads[0] if len(heads) == 1 and is_free else None

    def components(self) -> list[Component]:
        found = [each for inside in sorted(self._names) for each in self._in_folder(inside)]
        found += self._sets
        if not any(each.role is Role.MODEL for each in found):
            # With no model of a usual form, the checkpoints that there are take their place.
            extras = [each for each in found if each.role is Role.EXTRA and not each.trouble]
            extras = [each for each in extras if each in self._sets] or extras
            for each in {(each.inside, each.name): each for each in extras[::-1]}.values():
                each.role = Role.MODEL
        models = [each for each in found if each.role is Role.MODEL]
        if len(models) == 1 and models[0].is_main and not models[0].name.is_usual:
            models[0].name = ModelName()
        return sorted(found, key=lambda each: not each.is_main)

    def _in_folder(self, inside: str) -> Iterator[Component]:
        names, main = self._names[inside], None if inside else self._main
        groups: dict[ModelName, list[WeightsFile]] = defaultdict(list)
        for file in filter(None, map(parse, names)):
            groups[file.model].append(file)
        for files in groups.values():
            own = [file.name for file in files]
            listed = (self._shards.get(posixpath.join(inside, name), ()) for name in own)
            shards = [posixpath.relpath(path, inside or ".") for each in listed for path in each]
            present = dict.fromkeys([*own, *shards, *self._pins(inside, own)])
            # An index without any of its shards is no rival.
            bare = {n for n in own if self._shards.get(posixpath.join(inside, n)) == []}
            heads = heads_among([name for name in present if name not in bare])
            files.sort(key=lambda file: _preference(file, [main] if main in own else heads))
            for each in self._of_one_name(inside, files, main):
                if posixpath.basename(each.path) == files[0].name:
                    each.rivals = rival_forms(heads, present)
                yield each
        if ranks := [name for name in names if name == MANIFEST or RANK_FILE.fullmatch(name)]:
            name = ModelName("ranks") if ModelName() in groups else ModelName()
            found = self._component(inside, MANIFEST, name, main)
            found.files = [posixpath.join(inside, each) for each in ranks]
            if MANIFEST not in ranks:
                found.trouble = f"{self._place(inside)} holds the files of ranks but no {MANIFEST}"
                found.role = Role.EXTRA
            yield found

    def _pins(self, inside: str, names: list[str]) -> list[str]:
        """Those that an unfinished write has left for these files. A listing leaves them out."""
        if len(names) == 1 or not isinstance(self._folder, LocalFolder):
            return []
        pins = (PIN + name for name in names if parse(name))
        return [pin for pin in pins if self._folder.has(posixpath.join(inside, pin))]

    def _of_one_name(
        self, inside: str, files: list[WeightsFile], main: str | None
    ) -> Iterator[Component]:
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
            if parts := parts_of(file.name):
                found.files = [posixpath.join(inside, name) for name in parts if name in names]
            elif file.kind == "shard" and found is model:
                found.trouble = (
                    f"{self._place(inside)} holds the shard {file.name!r} but no index; "
                    "download the rest"
                )
            yield found

    def _place(self, inside: str) -> str:
        return posixpath.join(self._folder.name, inside) if inside else self._folder.name

    def _component(self, inside: str, head: str, name: ModelName, main: str | None) -> Component:
        path, is_main = posixpath.join(inside, head), head == main
        # By way of its folder, it opens even while a save changes the head's name.
        src = FileIn(self._folder, "" if is_main else path)
        return Component(src, path, name, [path, *self._shards.get(path, ())], is_main=is_main)


def _below(paths: list[str], inside: str) -> list[str]:
    """Of sorted paths, those in a subfolder and relative to it."""
    first, end = bisect_left(paths, f"{inside}/"), bisect_left(paths, f"{inside}0")
    return [path[len(inside) + 1 :] for path in paths[first:end]] if inside else paths


def _sets_among(src: Src, folder: Folder, paths: list[str]) -> tuple[list[Component], set[str]]:
    """The checkpoints that are opened by their folders, and the files of all sets.

    A set that a whole model hides is no component.
    """
    names: dict[str, list[str]] = defaultdict(list, {"": []})
    for inside, name in map(posixpath.split, paths):
        names[inside].append(name)
    components, taken = [], set[str]()
    for inside in sorted(home for home in names if "/." not in f"/{home}"):
        free = [name for name in names[inside] if posixpath.join(inside, name) not in taken]
        asked = folder.at(inside) if inside else folder, free, partial(_below, paths, inside)
        # ZeRO's files are checkpoints of their own too, and in a subfolder count as such.
        found = set_in(*asked)
        loaded = find_set(*asked) if found or not inside else None
        if not (found := loaded or found):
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
    """For a caller that has a listing of its own."""
    return _Finder(folder, paths).components()


def may_follow(link: str) -> bool:
    """Whether a link that leaves its tree leads to weights, or to a blob of a Hub cache.

    A copy takes in nothing else from outside, since that may be private.
    """
    if stored_at(link):
        return True
    if not os.path.isfile(link):
        return False
    if any(os.path.basename(os.path.dirname(name)) == "blobs" for name in names_used(link)[1:]):
        return True
    with suppress(OSError, HptioError, ImportError), closing(open_path(link)) as source:
        return detect(source, source.read(0, HEAD_BYTES)).name not in ("gzip", "zstd")
    return False


def _listed(folder: Folder, is_copied: bool) -> tuple[list[str], Listing | None]:
    if isinstance(folder, LocalFolder):
        listing = scan(folder.name, lambda link, is_inside: is_inside or may_follow(link))
        linked = [path for path in listing.links if is_file(listing.path(path))]
        return sorted(listing.files + linked), listing
    # Without a listing, the Hub still finds the usual weights.
    known = {name for name in folder.names() if parse(name)}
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
    """Read the listing and the indexes of shards.

    `output` is the folder that the tree is to be copied to. It is passed over if it lies inside.
    """
    if (folder := folder_at(src, storage_options)) is None:
        file = parse(os.path.basename(src)) if isinstance(src, str | os.PathLike) else None
        is_sought = file and file.is_model and file.model.is_usual and file.kind != "shard"
        name = file.model if file and is_sought else ModelName()
        return Inventory(src, None, [Component(src, name=name, is_main=True)])
    paths, listing = _listed(folder, is_copied=output is not None)
    if output and (inside := relative_path(folder, output)):
        paths = [path for path in paths if not path.startswith(f"{inside}/")]
    packed = [home for home, name in map(posixpath.split, paths) if name == PACK_MANIFEST]
    paths = [path for path in paths if posixpath.basename(path) != PACK_MANIFEST]
    sets, taken = _sets_among(src, folder, paths)
    components = _Finder(folder, [path for path in paths if path not in taken], sets).components()
    owned = {path for each in components for path in each.files}
    heads = [each.path for each in components if each.role is Role.MODEL]
    versions = {listing.path(path): listing.versions.get(path) for path in heads} if listing else {}
    if not any(each.role is Role.MODEL for each in components):
        components.insert(
            0, next((c for c in components if c.is_main), Component(src, is_main=True))
        )
    others = [path for path in paths if path not in owned]
    return Inventory(src, folder, components, others, packed, listing, versions)
