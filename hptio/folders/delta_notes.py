"""Notes of which deltas need which base, kept in the user's state folder.

A base does not know its deltas, and may be read-only. So whenever hptio writes or opens a delta,
it notes that under the base's *key*: a fingerprint, which follows the base when it is moved or
copied. A note only says where to look: `guard` decides from the files that lie there now.
"""

import json
import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder
from hptio.storage.listing import real_name
from hptio.storage.publish import temporaries
from hptio.storage.publish.locks import folder_lock
from hptio.storage.source import Source, fingerprint, open_path
from hptio.storage.stored import is_file
from hptio.storage.urls import is_url


class Note(NamedTuple):
    """Where a delta and one file of its base lay, as real paths or URLs."""

    delta: str
    base: str
    #: The delta's own key.
    key: str

    @property
    def relative(self) -> str:
        """The path from the base's folder to the delta's, which holds when they move together."""
        delta = posixpath.join("/", posixpath.dirname(platform.slashed(self.delta)))
        base = posixpath.join("/", posixpath.dirname(platform.slashed(self.base)))
        return posixpath.relpath(delta, base)

    def for_base(self, base: str) -> list["Note"]:
        """The notes for a new form of its base, whether or not the delta has moved with that."""
        inside = posixpath.normpath(
            posixpath.join(posixpath.dirname(platform.slashed(base)), self.relative)
        )
        moved = posixpath.join(inside, os.path.basename(self.delta))
        return [self._replace(base=base), self._replace(base=base, delta=moved)]


def state_folder() -> str:
    home = os.environ.get("XDG_STATE_HOME") or platform.state_home()
    return platform.join(home, "hptio")


def _notes_folder(key: str) -> str:
    return platform.join(state_folder(), "deltas", key)


def has_any_notes() -> bool:
    """Whether the user has ever had a delta. Most have not, and need no fingerprints."""
    return os.path.isdir(_notes_folder(""))


def full_name(folder: Folder, path: str) -> str:
    """The real path or the URL of a file in a folder."""
    if isinstance(folder, RemoteFolder):
        return folder.backend.name(folder.key(path))
    return real_name(platform.join(folder.name, path))


def key_at(name: str) -> str | None:
    """The key of the file at a path or URL. None if there is no such local file to read."""
    if is_url(name):
        import hashlib

        return hashlib.blake2b(os.fsencode(name), digest_size=12).hexdigest()
    if is_file(name):
        with suppress(OSError), closing(open_path(name)) as source:
            return fingerprint(source)
    return None


def key_of(source: Source) -> str | None:
    """The key of an open file, whatever has its name now. None if it has no name or is closed."""
    if is_url(source.name):
        return key_at(source.name)
    with suppress(OSError, ValueError):
        return None if source.address is None else fingerprint(source)
    return None


def notes_on(key: str | None) -> list[Note]:
    """The notes on the deltas of the base that has this key."""
    notes = []
    with suppress(OSError):
        for path in Path(_notes_folder(key)).iterdir() if key else ():
            with suppress(OSError, ValueError, TypeError):  # A kill may cut one short.
                notes.append(Note(*map(str, json.loads(path.read_bytes()))))
    return sorted(notes)


def add_notes(key: str, notes: Iterable[Note], durable: bool) -> None:
    """Write notes on a base, each to a file named by its content. Raises `OSError` on failure."""
    import hashlib

    for text in (json.dumps(note).encode() for note in notes):
        path = platform.join(_notes_folder(key), hashlib.blake2b(text, digest_size=12).hexdigest())
        if not (os.path.isfile(path) and os.path.getsize(path) == len(text)):
            os.makedirs(state_folder(), 0o700, exist_ok=True)
            os.makedirs(_notes_folder(key), exist_ok=True)
            with open(path, "wb", buffering=0) as file:
                file.write(text)
                if durable:
                    os.fsync(file.fileno())


def note_open(delta: Source, base_files: Iterable[Source]) -> None:
    """Note a delta that has been opened, so that downloaded and moved ones become known too."""
    if key := key_of(delta):
        for file in base_files:
            if base_key := key_of(file):
                with suppress(OSError):
                    note = Note(real_name(delta.name), real_name(file.name), key)
                    add_notes(base_key, [note], durable=False)


def forget(key: str, base: str) -> None:
    """Drop the notes on a base that has gone, unless they may serve a copy of it elsewhere."""
    notes = notes_on(key)
    if notes and all(note.base == base and key_at(note.delta) != note.key for note in notes):
        temporaries.discard(_notes_folder(key))


@contextmanager
def notes_lock(folder: Folder) -> Iterator[None]:
    """Keep a delta from appearing between the check of its base and that base's replacement.

    Both hold this lock while they commit. It is taken last, and by one process of a host at a time.
    """
    with ExitStack() as stack:
        if isinstance(folder, LocalFolder):
            with suppress(OSError):
                if not os.path.isdir(home := state_folder()):
                    os.makedirs(home, 0o700, exist_ok=True)
                stack.enter_context(folder_lock(home, platform.host_name()))
        yield
