"""The files that go along with converted weights, as they are."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError, listing, warn
from hptio.folders.bases import Footprint
from hptio.folders.components import Component, Role, Tree
from hptio.folders.config import Configs
from hptio.folders.destination import Destination
from hptio.folders.model_folder import present
from hptio.folders.names import parse
from hptio.folders.staging import Staging
from hptio.folders.weights import weights_in
from hptio.output.copying import copy_file
from hptio.runtime.workers import Workers
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.names import is_ignored
from hptio.storage.relative import relative_path

# What a model's file takes along from its folder: the configuration and the tokenizer.
_COMPANION = re.compile(
    r"""(\w+_)?config(_\w+)?\.json
    | (tokenizer|vocab|merges|special_tokens|added_tokens|normalizer|chat_template|tekken)
      [\w.-]*\.(json|txt|jinja)
    | \w[\w.-]*\.(model(\.v\d+)?|spm|tiktoken|codes)
    | (configuration|modeling|tokenization|(\w+_)?processing)_\w+\.py""",
    re.VERBOSE,
)


def _empty_folders(root: str) -> list[str]:
    found = []
    for path, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not is_ignored(name)]
        found += [] if folders or files else [os.path.relpath(path, root)]
    return found


class Carried:
    """From a tree, everything but the weights that are replaced. From a file, its companions."""

    def __init__(self, tree: Tree, dest: Folder | None) -> None:
        self._tree, self._origin, self._dest = tree, tree.folder, dest
        self.is_from_folder = tree.folder is not None
        self.is_in_place = bool(dest and tree.folder and relative_path(dest, tree.folder) == ".")
        #: What is copied, and the weights that the destination holds as they were.
        self._paths = list(tree.others) if dest and not self.is_in_place else []
        self._weights: dict[str, list[str]] = defaultdict(list)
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
                self._weights[inside].append(name)

    def weights_in(self, inside: str) -> list[str]:
        return self._weights[inside]

    def check_names(self, converted: list[str]) -> None:
        parts = zip(converted, map(posixpath.split, converted), strict=True)
        if clashes := [
            repr(path) for path, (inside, name) in parts if name in self._weights[inside]
        ]:
            raise FormatError(listing("converted weights would take the name of others", clashes))

    def add_companions(self, source: Checkpoint) -> None:
        """If the source was named as a file, and is the model of another folder."""
        folder, dest = source.folder, self._dest
        if self.is_from_folder or not (folder and dest) or relative_path(dest, folder) == ".":
            return
        if os.path.basename(source.name.partition("::")[0]) in weights_in(folder):
            self._origin = folder
            self._paths = list(filter(_COMPANION.fullmatch, folder.all_names()))

    def follow(self, configs: Configs) -> dict[str, bytes]:
        """Leaves out the files that are no longer true, and gives the configs that changed."""
        if self.is_in_place:
            for path in sorted(configs.stale.intersection(self._tree.others)):
                warn(f"{path!r} describes a quantisation that is gone; remove it")
        self._paths = [path for path in self._paths if path not in configs.stale]
        along = self._tree.others if self.is_in_place else self._paths
        return {path: text for path, text in configs.changed().items() if path in along}

    def paths(self, replacements: Mapping[str, bytes]) -> list[str]:
        return sorted({*self._paths, *(replacements if self._dest else ())})

    def footprint(self) -> Footprint:
        return Footprint(self._dest, self._paths)

    def existing(self) -> list[str]:
        if not (dest := self._dest):
            return []
        there = {
            posixpath.join(inside, name)
            for inside in set(map(posixpath.dirname, self._paths))
            for name in present(dest.at(inside) if inside else dest)
        }
        return [os.path.join(dest.name, path) for path in self._paths if path in there]

    def neighbours(self, component: Component, place: Destination) -> list[str]:
        """The weights at the model's new place that lay beside it in the source too."""
        beside = {
            each.name
            for each in self._tree.components
            if each.inside == component.inside and each.name != component.name
        }
        files = filter(None, map(parse, present(place.folder))) if beside and place.folder else ()
        return [file.name for file in files if file.model in beside]

    def copy(self, new: Staging, replacements: Mapping[str, bytes], workers: Workers) -> None:
        origin = self._origin
        for path in self.paths(replacements):
            with new.new_file(path) as sink:
                if path in replacements or origin is None:
                    sink.write(replacements[path])
                else:
                    copy_file(origin, path, sink, workers)
        if isinstance(folder := self._tree.folder, LocalFolder) and not self.is_in_place:
            output = self._dest and relative_path(folder, self._dest)
            empty = _empty_folders(folder.name)
            new.folders += [path for path in empty if not f"{path}/".startswith(f"{output}/")]

    def report_left_out(self) -> None:
        models = self._tree.models
        if self._dest is None:
            if left := [repr(each.path) for each in models if not each.is_main]:
                why = f"one file holds one model, so these in {self.origin_name} are left out"
                warn(listing(f"{why}; write to a folder for all", left))
            return
        for model in () if self.is_in_place else models:
            for each in model.copies:
                # A load ranks it as high as the model, so nothing says that they are the same.
                file = parse(name := posixpath.basename(each.path))
                is_rival = file and file.is_preferred and not file.is_packed
                if is_rival and name not in self._weights[each.inside]:
                    warn(f"{each.path!r} is left out: its model was read from {model.path!r}")
