"""Which files of a folder a new model replaces. All others stay."""

import posixpath
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

from hptio.errors import FormatError, HptioError, listing, warn
from hptio.folders.bases import Footprint
from hptio.folders.heads import heads_among
from hptio.folders.names import MANIFEST, PIN, ModelName, WeightsFile, parse
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.formats.registry import SUFFIXES, Format
from hptio.storage.folder import FileIn, Folder

_ENDINGS = (*SUFFIXES, ".json", MANIFEST)


def present(folder: Folder) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError):
        return folder.names()
    return []


class Slot(NamedTuple):
    """The place of one model in a folder."""

    folder: Folder
    name: ModelName
    format: Format
    #: The files there that the new model is made from, and that are to stay.
    spared: Collection[str] = ()

    def names(self) -> list[str]:
        """Those in the folder that may bear on a load. Any other costs only its listing."""
        return [name for name in present(self.folder) if name.lower().endswith(_ENDINGS)]

    def _is_earlier(self, file: WeightsFile) -> bool:
        if file.model != self.name:
            return False
        if file.suffix == ".bin" and not self.name.is_usual:
            return self.name.file(self.format).endswith(".bin")
        return file.is_saved

    def earlier(self, names: Iterable[str] | None = None) -> list[str]:
        """The weights that some loader would take for the new ones. Heads come first."""
        files = filter(None, map(parse, self.names() if names is None else names))
        found = [file for file in files if self._is_earlier(file) and file.name not in self.spared]
        found.sort(key=lambda file: file.is_numbered)
        return [file.name for file in found]

    def pins(self, names: Iterable[str]) -> list[str]:
        pinned = (parse(name.removeprefix(PIN)) for name in names if name.startswith(PIN))
        return [PIN + file.name for file in pinned if file and file.model == self.name]

    def check(self, new: list[str], expected: Collection[str]) -> list[str]:
        """Before the files `new` are written. Returns the earlier ones that are of other formats.

        The weights in `expected` lay beside the model in its source too, and so are no rivals.
        """
        names = self.names()
        earlier = self.earlier(names)
        self._check_rivals(new, set(names) - {*earlier, *self.pins(names), *expected})
        self._check_packed(earlier)
        files = filter(None, map(parse, earlier))
        return [file.name for file in files if file.suffix not in self.format.suffixes]

    def _check_rivals(self, new: list[str], kept: set[str]) -> None:
        """Weights under other names are not ours to remove, but must not pass for the new ones."""
        where = self.folder.name
        if self.name.variant:  # Whoever wants a variant names it.
            kept = {name for name in kept if (file := parse(name)) and file.model == self.name}
        found = heads_among(kept | set(new))
        rivals = [repr(name) for name in sorted(found) if name not in new]
        if rivals and len(rivals) == len(found):
            raise FormatError(listing(f"{where} holds weights that would hide the new", rivals))
        if rivals:
            warn(f"{where} also holds {', '.join(rivals)}, so name the file when loading from it")

    def _check_packed(self, earlier: list[str]) -> None:
        """Packing stores equal tensors once, so files that stay may lean on a packed model."""
        if not any(map(_is_packed, earlier)):
            return
        footprint = Footprint(self.folder, earlier)
        for path in self.folder.walk():
            if _is_packed(path) and path not in earlier:
                try:
                    other = open_checkpoint(FileIn(self.folder, path), LoadOptions())
                except HptioError:
                    continue
                with other:
                    footprint.spare(other.lineage.base_files, needed_by=repr(path))


def _is_packed(path: str) -> bool:
    file = parse(posixpath.basename(path))
    return file is not None and file.is_packed
