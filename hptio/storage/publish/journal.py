"""What a folder and its twin held when they were swapped, and so what others have added since.

Whichever of the two is set aside lies in a work folder, under its own name, beside the journal.
"""

import json
import os
import stat
from contextlib import suppress
from typing import NamedTuple, TypeAlias

_FILE = ".hptio-journal"

#: A path inside the folder, with a file's inode and time of change. Both are 0 for a subfolder.
Mark: TypeAlias = tuple[str, int, int]


def mark(root: str, inside: str) -> Mark:
    found = os.lstat(os.path.join(root, inside))
    if stat.S_ISDIR(found.st_mode):
        return inside, 0, 0
    return inside, found.st_ino, found.st_mtime_ns


class Journal(NamedTuple):
    name: str
    #: Of the work folder. In a copy of that, the marks mean nothing.
    inode: int
    marks: set[Mark]


def write(work: str, name: str, marks: set[Mark], durable: bool) -> None:
    def opener(path: str, flags: int) -> int:
        return os.open(path, flags | (os.O_SYNC if durable else 0), 0o600)

    with open(os.path.join(work, _FILE), "w", opener=opener) as file:
        file.write(json.dumps([name, os.stat(work).st_ino, list(marks)]))


def read(work: str) -> Journal | None:
    """None without a whole journal, in which case nothing was swapped."""
    try:
        with open(os.path.join(work, _FILE), "rb") as file:
            name, inode, marks = json.load(file)
    except (FileNotFoundError, ValueError):
        return None
    return Journal(name, inode, {(path, number, time) for path, number, time in marks})


def _rescue(aside: str, folder: str, inside: str, marks: set[Mark]) -> None:
    path, target = os.path.join(aside, inside), os.path.join(folder, inside)
    found = mark(aside, inside)
    present = mark(folder, inside) if os.path.lexists(target) else None
    is_spare = found in marks or (present is not None and found[1] == present[1])
    if is_spare and not found[1]:
        with suppress(PermissionError):
            os.chmod(path, stat.S_IRWXU)
        for name in os.listdir(path):
            _rescue(aside, folder, os.path.join(inside, name), marks)
        os.rmdir(path)
    elif is_spare:
        os.unlink(path)
    else:
        if present and not (present in marks and present[1] and found[1]):
            target += f".recovered-{os.urandom(4).hex()}"
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(path, target)


def dissolve_aside(work: str) -> None:
    """Remove the folder that is set aside, moving what others wrote there to the one in place."""
    if journal := read(work):
        if journal.inode != os.stat(work).st_ino:
            raise FileExistsError(f"{work} is a copy, which may hold anything")
        aside, folder = (os.path.join(home, journal.name) for home in (work, os.path.dirname(work)))
        if os.path.isdir(aside):
            for name in os.listdir(aside):
                _rescue(aside, folder, name, journal.marks)
            os.rmdir(aside)
