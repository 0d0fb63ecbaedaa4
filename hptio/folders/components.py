"""The checkpoints in a tree of folders, and the other files there."""

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from enum import Enum

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError, HptioError, warn
from hptio.folders.names import (
    MANIFEST,
    PIN,
    RANK_FILE,
    ModelName,
    WeightsFile,
    is_later_part,
    parse,
    parts_of,
)
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.sets.finding import find_set
from hptio.folders.shards import read_json
from hptio.folders.weights import weights_in
from hptio.storage.folder import FileIn, Folder, LocalFolder, Src, StorageOptions, folder_at
from hptio.storage.relative import relative_path

# As transformers chooses.
_BY_PREFERENCE = (".safetensors", ".hpt", ".bin")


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

    def open(self, options: LoadOptions) -> Checkpoint:
        if self.trouble:
            raise FormatError(self.trouble)
        return open_checkpoint(self.src, options)


@dataclass
class Tree:
    src: Src
    #: None if the source is a file, which is then the one component.
    folder: Folder | None
    components: list[Component]
    #: The files that belong to no component.
    others: list[str] = field(default_factory=list)

    @property
    def models(self) -> list[Component]:
        return [each for each in self.components if each.role is Role.MODEL]

    @property
    def main(self) -> Component:
        """Where the folder has no model of its own, or several, opening this says so."""
        found = (each for each in self.components if each.is_main)
        return next(found, Component(self.src, is_main=True))

    def counterpart(self, other: Component) -> Component | None:
        """What has the place of another tree's component here."""
        if other.role is not Role.MODEL:
            path = unpacked(other.path)
            return next((each for each in self.components if unpacked(each.path) == path), None)
        named = (m for m in self.models if (m.inside, m.name) == (other.inside, other.name))
        main = (each for each in self.models if each.is_main and other.is_main)
        return next(named if self.folder else main, None) or next(main, None)

    def src_for(self, other: Component) -> Src | None:
        """As the base of another tree's component. A file stands for every component."""
        found = self.counterpart(other)
        if self.folder is None or (other.is_main and (found is None or found.is_main)):
            return self.src
        return found.src if found else None


def unpacked(path: str) -> str:
    file = parse(posixpath.basename(path))
    return path[: -len(".hpt")] if file and file.is_packed else path


def _listed_shards(folder: Folder, index: str) -> set[str]:
    """An index that cannot be read lists nothing. Opening it gives the reason."""
    with suppress(HptioError, LookupError, TypeError, AttributeError):
        with closing(folder.open(index)) as source:
            shards = set(read_json(source)["weight_map"].values())
        inside = posixpath.dirname(index)
        return {posixpath.normpath(posixpath.join(inside, shard)) for shard in shards}
    return set()


def _preference(file: WeightsFile, first: str | None) -> tuple[bool, bool, int, bool, bool]:
    rank = _BY_PREFERENCE.index(file.suffix) if file.is_model else len(_BY_PREFERENCE)
    return file.name != first, file.kind == "shard", rank, file.kind == "index", file.is_packed


class _Finder:
    def __init__(self, folder: Folder, paths: list[str], top: list[str]) -> None:
        self._folder = folder
        self._names: dict[str, list[str]] = defaultdict(list)
        self._shards: dict[str, list[str]] = {}
        by_original = defaultdict(list)
        for path in paths:
            by_original[unpacked(path)].append(path)
        visible = [path for path in paths if "/." not in f"/{path}"]
        for path in visible:
            if (file := parse(posixpath.basename(path))) and file.kind == "index":
                listed = sorted(_listed_shards(folder, path) - {path})
                self._shards[path] = [each for shard in listed for each in by_original[shard]]
        claimed = {path for shards in self._shards.values() for path in shards}
        for path in visible:
            if path not in claimed:
                self._names[posixpath.dirname(path)].append(posixpath.basename(path))
        heads = weights_in(folder, top)
        self._main = heads[0] if len(heads) == 1 else None

    def components(self) -> list[Component]:
        found = [each for inside in sorted(self._names) for each in self._in_folder(inside)]
        if not any(each.role is Role.MODEL for each in found):
            # With no model of a usual form, the checkpoints that there are take their place.
            extras = [each for each in found if each.role is Role.EXTRA and not each.trouble]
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
            first = self._pinned(inside, files) or main
            files.sort(key=lambda file: _preference(file, first))
            yield from self._of_one_name(inside, files, main)
        if ranks := [name for name in names if name == MANIFEST or RANK_FILE.fullmatch(name)]:
            name = ModelName("ranks") if ModelName() in groups else ModelName()
            found = self._component(inside, MANIFEST, name, main)
            found.files = [posixpath.join(inside, each) for each in ranks]
            if MANIFEST not in ranks:
                found.trouble = f"{self._place(inside)} holds the files of ranks but no {MANIFEST}"
                found.role = Role.EXTRA
            yield found

    def _pinned(self, inside: str, files: list[WeightsFile]) -> str | None:
        """The head that an unfinished save has chosen among several. Only a local one does."""
        if len(files) == 1 or not isinstance(self._folder, LocalFolder):
            return None
        names = (file.name for file in files)
        return next((n for n in names if self._folder.has(posixpath.join(inside, PIN + n))), None)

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


def components_among(folder: Folder, paths: list[str]) -> list[Component]:
    """For a caller that has a listing of its own."""
    return _Finder(folder, paths, [path for path in paths if "/" not in path]).components()


def _paths(folder: Folder, top: list[str]) -> list[str]:
    if isinstance(folder, LocalFolder):
        return folder.walk()
    # Without a listing, the Hub still finds the usual weights.
    known = {name for name in top if parse(name)}
    try:
        return sorted(known | set(folder.walk()))
    except ConnectionError:
        warn(f"{folder.name} cannot be listed, so only its own weights are used")
        return sorted(known)


def find_components(
    src: Src, storage_options: StorageOptions, output: Folder | None = None
) -> Tree:
    """Reads the listing and the indexes of shards. `output` is passed over if it lies inside."""
    if (folder := folder_at(src, storage_options)) is None:
        file = parse(os.path.basename(src)) if isinstance(src, str | os.PathLike) else None
        is_sought = file and file.is_model and file.model.is_usual and file.kind != "shard"
        name = file.model if file and is_sought else ModelName()
        return Tree(src, None, [Component(src, name=name, is_main=True)])
    top = folder.names()
    paths = _paths(folder, top)
    if output and (inside := relative_path(folder, output)):
        paths = [path for path in paths if not path.startswith(f"{inside}/")]
    if ranks := find_set(folder, top):
        files = [posixpath.join(ranks.inside, name) for name in ranks.names]
        whole = Component(src, files[0], files=files, is_main=True)
        return Tree(src, folder, [whole], sorted(set(paths) - set(files)))
    components = _Finder(folder, paths, top).components()
    owned = {path for each in components for path in each.files}
    tree = Tree(src, folder, components, [path for path in paths if path not in owned])
    if not tree.models:
        tree.components.insert(0, tree.main)
    return tree
