"""The one check before hptio replaces or removes a file: nothing that stays may need it."""

import errno
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, lru_cache
from itertools import chain, islice
from typing import NamedTuple

from hptio.errors import FormatError, HptioError
from hptio.folders.links import follow
from hptio.folders.names import parse
from hptio.folders.opening import open_base
from hptio.folders.registry import Note, is_in_use, key_at, name_in, notes_on
from hptio.formats.hpt.container import MAGIC
from hptio.formats.hpt.heading import read_heading
from hptio.formats.registry import HPT
from hptio.storage import platform
from hptio.storage.access import is_write_protected, version_of
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.listing import leads_to_file, leads_to_folder, names_used
from hptio.storage.publish.journal import settle
from hptio.storage.urls import is_url

# Where no note leads, a search ends after so many entries, to keep many saves linear.
_MOST_NEIGHBOURS = 200

#: A file that may be a dependent: its folder and its name.
_Candidate = tuple[Folder, str]


def _read_locations(folder: Folder, name: str) -> tuple[str | None, ...]:
    with suppress(OSError, HptioError), closing(folder.open(name)) as source:
        if source.read(0, len(MAGIC)) == MAGIC:
            return read_heading(source).needs
    return ()


@lru_cache(4096)
def _local_locations(path: str, version: object) -> tuple[str | None, ...]:
    return (
        _read_locations(LocalFolder(os.path.dirname(path)), os.path.basename(path))
        if os.path.isfile(path)
        else ()
    )


def _locations(folder: Folder, name: str) -> tuple[str | None, ...]:
    """Where a file says that those lie which it needs."""
    if not isinstance(folder, LocalFolder):
        return _read_locations(folder, name)
    with suppress(OSError):
        path = platform.join(folder.name, name)
        return _local_locations(path, (version_of(path), os.stat(path).st_ctime_ns))
    return ()


class _Target(NamedTuple):
    """The entries that make up what a location names."""

    names: list[str]
    #: Whether it names that very file, and not its folder or its form before packing.
    is_exact: bool = True


def _target(location: str | None, delta: str, folder: Folder) -> _Target | None:
    """None if the location leads nowhere."""
    if location is None:
        return None
    try:
        source, _ = place = follow(location, delta, folder)
        is_exact = bool(source and os.path.basename(source.name) == posixpath.basename(location))
        if source and source.name.endswith(HPT.suffix):
            with closing(source):
                return _Target(names_used(source.name), is_exact)
        with open_base(place, None) as base:
            paths = [base.name, *(file.name for file in base.lineage.files)]
            return _Target([name for path in paths for name in names_used(path)], is_exact)
    except (OSError, UnicodeError, HptioError):
        return None


def _entries(folder: Folder, most: int | None) -> tuple[list[str], list[Folder]]:
    """The names of its files, and on a local disk its subfolders."""
    with suppress(OSError, HptioError):
        if not isinstance(folder, LocalFolder):
            return folder.names(), []
        settle(folder.name)  # A delta may be on its way in.
        with os.scandir(folder.name or ".") as found:
            entries = [each for each in islice(found, most) if not each.name.startswith(".hptio-")]
        entries.sort(key=lambda entry: entry.name)
        folders: list[Folder] = [folder.at(each.name) for each in entries if leads_to_folder(each)]
        return [each.name for each in entries if leads_to_file(each)], folders
    return [], []


def _files_in(
    folder: Folder, most: int | None = None, unless: Collection[str] = ()
) -> Iterator[_Candidate]:
    names = _entries(folder, most)[0]
    return ((folder, name) for name in names if name.endswith(HPT.suffix) and name not in unless)


def _files_in_subfolders(folder: Folder) -> Iterator[_Candidate]:
    for inner in _entries(folder, _MOST_NEIGHBOURS)[1]:
        yield from _files_in(inner, _MOST_NEIGHBOURS)


def _files_under(folder: Folder) -> Iterator[_Candidate]:
    at = cache(folder.at)  # So that the deltas of one subfolder open their base once.
    with suppress(OSError, HptioError):
        for path in folder.walk():
            inside, name = posixpath.split(path)
            if name.endswith(HPT.suffix) or not inside:
                yield at(inside), name


def _parent(folder: Folder) -> str:
    return os.path.dirname(platform.resolve(folder.name))


def _noted_places(folder: Folder, note: Note) -> Iterator[Folder]:
    """Where a delta lay, and where it lies if it has moved together with its base."""
    if not is_url(note.delta):
        yield LocalFolder(os.path.dirname(note.delta))
    if is_url(note.delta) == is_url(note.base):
        with suppress(FileNotFoundError):
            yield folder.at(note.relative)


def _candidates(asked: Iterable[tuple[Folder, set[str], list[Note]]]) -> Iterator[_Candidate]:
    """For folders, each with the names that go and the notes on them. No place is listed twice."""
    homes: dict[str, Folder] = {}
    #: The folders whose subfolders are searched.
    parents: set[str] = set()
    for folder, going, notes in asked:
        own = name_in(folder, "_") if notes else None
        for note in notes:
            for home in _noted_places(folder, note):
                yield (
                    homes.setdefault(key := name_in(home, "_"), home),
                    os.path.basename(note.delta),
                )
                if key != own and isinstance(home, LocalFolder):
                    parents.add(_parent(home))
        if isinstance(folder, LocalFolder):
            yield from _files_in(folder, _MOST_NEIGHBOURS, unless=going)
            files = [file for file in map(parse, going) if file]
            # A model's relatives lie in the folders beside its own, as a run's checkpoints do.
            if any(file.is_packed or file.model.is_usual for file in files):
                parents.add(_parent(folder))
            if any(file.is_packed for file in files):
                parents.add(platform.resolve(folder.name))
    for home in homes.values():
        yield from _files_in(home)
    for parent in parents:
        yield from _files_in_subfolders(LocalFolder(parent))


def dependents(
    folder: Folder,
    paths: Iterable[str],
    hidden: Iterable[str] = (),
    search: bool = False,
    noted_keys: dict[str, str] | None = None,
) -> dict[str, str]:
    """For each of the paths that a file outside them needs, the name of one such file.

    Files in `hidden` stay, but a load will pass them over. With `search`, the whole folder is
    looked through, for deltas that hptio has never seen. `noted_keys` gets the key of each file
    that goes and has notes, by its name.
    """
    going, staying = ({name_in(folder, path): path for path in each} for each in (paths, hidden))
    asked, seen, has_notes = staying | going, set(going), is_in_use()
    by_home: dict[str, tuple[set[str], list[Note]]] = {}
    #: By the key of a delta: what it needs, if it cannot say so itself.
    noted: dict[str | None, _Target] = {}
    for name, path in asked.items():
        bare, notes = by_home.setdefault(posixpath.dirname(path), (set(), []))
        bare.update([posixpath.basename(path)] if name in going else [])
        for note in notes_on(key := key_at(name) if has_notes else None):
            notes.append(note)
            if noted_keys is not None and key and name in going:
                noted_keys[name] = key
            # A copy of a base is free while the base itself is where it was.
            if note.base == name or (key_at(note.base) != key and not os.path.islink(name)):
                noted.setdefault(note.key, _Target([])).names.append(name)
    near = _candidates((folder.at(inside), *each) for inside, each in by_home.items())
    found, target_of = dict[str, str](), cache(_target)
    for home, name in chain(near, _files_under(folder) if search and asked else ()):
        if (locations := _locations(home, name)) and (delta := name_in(home, name)) not in seen:
            seen.add(delta)
            for location in locations:
                target = target_of(location, delta if os.path.islink(delta) else "", home)
                names, is_exact = target or noted.get(key_at(delta), _Target([]))
                for needed in (n for n in names if n in (going if is_exact else asked)):
                    found.setdefault(asked[needed], delta)
    return found


def base_in_use(path: str, delta: str) -> FormatError:
    return FormatError(
        f"this would replace or remove {path}, which {delta} needs as its base. Write somewhere "
        "else, or first make that independent with `hptio convert`, or remove it"
    )


def check_replaceable(
    folder: Folder, paths: Collection[str], hidden: Collection[str] = ()
) -> dict[str, str]:
    """Raise if a file is write-protected, is held or has `dependents`. Returns `noted_keys`."""
    for path in paths if isinstance(folder, LocalFolder) else ():
        if is_write_protected(name := platform.join(folder.name, path)):
            raise PermissionError(errno.EACCES, "it is write-protected; `chmod u+w` it first", name)
        platform.refuse_held(name)
    keys: dict[str, str] = {}
    for path, delta in dependents(folder, paths, hidden, noted_keys=keys).items():
        raise base_in_use(name_in(folder, path), delta)
    return keys
