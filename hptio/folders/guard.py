"""The check before hptio replaces or removes a file: no delta that stays may need it.

A *dependent* is a file that needs another, as its base or as a sibling that holds shared tensors.
Dependents are looked for nearby, and wherever `delta_notes` points.
"""

import errno
import os
import posixpath
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from functools import cache, lru_cache
from itertools import chain, islice
from typing import NamedTuple

from hptio.errors import FormatError, HptioError
from hptio.folders.delta_notes import Note, full_name, has_any_notes, key_at, notes_on
from hptio.folders.names import parse_name
from hptio.folders.opening import open_base
from hptio.folders.packed import locate_recorded
from hptio.formats.hpt.framing import MAGIC
from hptio.formats.hpt.reader import read_index_summary
from hptio.formats.registry import HPT
from hptio.storage import platform
from hptio.storage.access import is_write_protected, version_of
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.listing import leads_to_file, leads_to_folder, link_chain
from hptio.storage.names import is_internal
from hptio.storage.publish.folder import finish_pending_commit
from hptio.storage.urls import is_url

# Where no note leads, a search ends after so many entries, to keep many saves linear.
_MOST_NEIGHBOURS = 200

#: A file that may be a dependent: its folder and its name.
_Candidate = tuple[Folder, str]


def _read_needs(folder: Folder, name: str) -> tuple[str | None, ...]:
    with suppress(OSError, HptioError), closing(folder.open(name)) as source:
        if source.read(0, len(MAGIC)) == MAGIC:
            return read_index_summary(source).needs
    return ()


@lru_cache(4096)
def _cached_needs(path: str, version: object) -> tuple[str | None, ...]:
    if not os.path.isfile(path):
        return ()
    return _read_needs(LocalFolder(os.path.dirname(path)), os.path.basename(path))


def _needs(folder: Folder, name: str) -> tuple[str | None, ...]:
    """The locations of the files that a file needs, as it records them."""
    if not isinstance(folder, LocalFolder):
        return _read_needs(folder, name)
    with suppress(OSError):
        path = platform.join(folder.name, name)
        return _cached_needs(path, (version_of(path), os.stat(path).st_ctime_ns))
    return ()


class _Target(NamedTuple):
    """The files and the links that a recorded location leads to."""

    names: list[str]
    #: Whether it names that very file, and not its folder or its form before packing.
    is_exact: bool = True


def _resolve_target(location: str | None, delta: str, folder: Folder) -> _Target | None:
    """Follow a location that a delta records. None if it leads nowhere."""
    if location is None:
        return None
    try:
        source, _ = located = locate_recorded(location, delta, folder)
        is_exact = bool(source and os.path.basename(source.name) == posixpath.basename(location))
        if source and source.name.endswith(HPT.suffix):
            with closing(source):
                return _Target(link_chain(source.name), is_exact)
        with open_base(located, None) as base:
            paths = [base.name, *(file.name for file in base.dependencies.files)]
            return _Target([name for path in paths for name in link_chain(path)], is_exact)
    except (OSError, UnicodeError, HptioError):
        return None


def _entries(folder: Folder, most: int | None) -> tuple[list[str], list[Folder]]:
    """The names of a folder's files, and on a local disk its subfolders: at most `most` in all."""
    with suppress(OSError, HptioError):
        if not isinstance(folder, LocalFolder):
            return folder.names(), []
        finish_pending_commit(folder.name)  # A delta may be on its way in.
        with os.scandir(folder.name or ".") as found:
            entries = [each for each in islice(found, most) if not is_internal(each.name)]
        entries.sort(key=lambda entry: entry.name)
        folders: list[Folder] = [folder.at(each.name) for each in entries if leads_to_folder(each)]
        return [each.name for each in entries if leads_to_file(each)], folders
    return [], []


def _files_in(
    folder: Folder, most: int | None = None, unless: Collection[str] = ()
) -> Iterator[_Candidate]:
    """The .hpt files directly in a folder."""
    names = _entries(folder, most)[0]
    return ((folder, name) for name in names if name.endswith(HPT.suffix) and name not in unless)


def _files_in_subfolders(folder: Folder) -> Iterator[_Candidate]:
    for inner in _entries(folder, _MOST_NEIGHBOURS)[1]:
        yield from _files_in(inner, _MOST_NEIGHBOURS)


def _files_under(folder: Folder) -> Iterator[_Candidate]:
    """The .hpt files at any depth of a folder, and every file at its top."""
    at = cache(folder.at)  # So that the deltas of one subfolder open their base once.
    with suppress(OSError, HptioError):
        for path in folder.walk():
            inside, name = posixpath.split(path)
            if name.endswith(HPT.suffix) or not inside:
                yield at(inside), name


def _parent(folder: Folder) -> str:
    return os.path.dirname(platform.resolve(folder.name))


def _noted_folders(folder: Folder, note: Note) -> Iterator[Folder]:
    """The folder in which a delta lay, and the one where it lies if it has moved with its base."""
    if not is_url(note.delta):
        yield LocalFolder(os.path.dirname(note.delta))
    if is_url(note.delta) == is_url(note.base):
        with suppress(FileNotFoundError):
            yield folder.at(note.relative)


def _candidates(asked: Iterable[tuple[Folder, set[str], list[Note]]]) -> Iterator[_Candidate]:
    """The files that may be dependents: noted ones, their neighbours, and those nearby.

    `asked` has folders, each with the names that go and the notes on them.
    """
    homes: dict[str, Folder] = {}
    # The folders whose subfolders are searched.
    parents: set[str] = set()
    for folder, going, notes in asked:
        own = full_name(folder, "_") if notes else None
        for note in notes:
            for home in _noted_folders(folder, note):
                key = full_name(home, "_")  # Any name serves to compare folders.
                yield homes.setdefault(key, home), os.path.basename(note.delta)
                if key != own and isinstance(home, LocalFolder):
                    parents.add(_parent(home))
        if isinstance(folder, LocalFolder):
            yield from _files_in(folder, _MOST_NEIGHBOURS, unless=going)
            files = [file for file in map(parse_name, going) if file]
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
    looked through, for deltas that hptio has never seen. `noted_keys` is filled with the key of
    each file that goes and has notes, by its full name.
    """
    going = {full_name(folder, path): path for path in paths}
    asked = {full_name(folder, path): path for path in hidden} | going
    has_notes = has_any_notes()
    by_folder: dict[str, tuple[set[str], list[Note]]] = {}
    # By the key of a delta: what the notes say that it needs, in case its own record leads nowhere.
    noted: dict[str | None, _Target] = {}
    for name, path in asked.items():
        going_there, notes = by_folder.setdefault(posixpath.dirname(path), (set(), []))
        if name in going:
            going_there.add(posixpath.basename(path))
        key = key_at(name) if has_notes else None
        for note in notes_on(key):
            notes.append(note)
            if noted_keys is not None and key and name in going:
                noted_keys[name] = key
            # A copy of a base is free while the base itself is where it was.
            if note.base == name or (key_at(note.base) != key and not os.path.islink(name)):
                noted.setdefault(note.key, _Target([])).names.append(name)

    candidates = _candidates((folder.at(inside), *each) for inside, each in by_folder.items())
    if search and asked:
        candidates = chain(candidates, _files_under(folder))
    found: dict[str, str] = {}
    seen, resolve = set(going), cache(_resolve_target)
    for home, name in candidates:
        locations = _needs(home, name)
        if not locations or (delta := full_name(home, name)) in seen:
            continue
        seen.add(delta)
        for location in locations:
            target = resolve(location, delta if os.path.islink(delta) else "", home)
            target = target or noted.get(key_at(delta), _Target([]))
            for needed in target.names:
                if needed in (going if target.is_exact else asked):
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
    """Raise if a file is write-protected, in use or has `dependents`. Returns the `noted_keys`."""
    for path in paths if isinstance(folder, LocalFolder) else ():
        if is_write_protected(name := platform.join(folder.name, path)):
            raise PermissionError(errno.EACCES, "it is write-protected; `chmod u+w` it first", name)
        platform.refuse_if_in_use(name)
    keys: dict[str, str] = {}
    for path, delta in dependents(folder, paths, hidden, noted_keys=keys).items():
        raise base_in_use(full_name(folder, path), delta)
    return keys
