"""Packed files, and the manifests of packed folders.

`hptio pack` turns a file `X` into `X.hpt`. Wherever `X` is named and absent, `X.hpt` stands for it.

A manifest lists the files that a folder had when it was packed, with their SHA-256. Each folder
with weights has its own, so that it can be moved or removed by itself. The files of any other
folder are in the nearest manifest above it.
"""

import json
import os
import posixpath
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.virtual_file import Envelope
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.folders.index import json_in
from hptio.formats.registry import HPT, SUFFIXES
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, Location, Src, StorageOptions
from hptio.storage.locating import locate, locate_beside
from hptio.storage.stored import exists

T = TypeVar("T")

PACK_MANIFEST = ".hptio.json"
_MANIFEST_VERSION = 1


def packed_name(name: str) -> str:
    return name + HPT.suffix


def original_name(name: str) -> str:
    return name.removesuffix(HPT.suffix)


def envelope_of(packed: Checkpoint, sha256: str) -> Envelope:
    """The envelope of a packed file, which must be that of an original with this SHA-256."""
    if packed.envelope is None or packed.envelope.sha256.hex() != sha256:
        raise CorruptError(f"{packed.name} holds another file than its name says")
    return packed.envelope


def _open_either(open_file: Callable[[str], T], name: str, other: str) -> T:
    """Open `name`, or `other` if that is absent. If both are, the error is about the first."""
    try:
        return open_file(name)
    except FileNotFoundError:
        with suppress(FileNotFoundError, PermissionError):
            return open_file(other)
        raise


def open_or_packed(open_file: Callable[[str], T], name: str) -> T:
    """Open a file, or its packed form if it is absent."""
    if name.endswith(HPT.suffix):
        return open_file(name)
    return _open_either(open_file, name, packed_name(name))


def locate_packed(src: Src, storage_options: StorageOptions) -> Location:
    """As `locate`, but a file that is absent is looked for in its packed form."""
    if not isinstance(src, str | os.PathLike):
        return locate(src, storage_options)
    if os.path.islink(src) and not exists(src):
        # A link from elsewhere outlives the packing of its file.
        with suppress(FileNotFoundError):
            return locate(packed_name(platform.resolve(src)), storage_options)
    return open_or_packed(lambda path: locate(path, storage_options), os.fspath(src))


def locate_recorded(location: str, file: str, folder: Folder | None) -> Location:
    """Find the base or the sibling that `file` names, even if that was packed or unpacked since.

    `location` starts from the file's `folder`, or if the file is a link, from its target's.
    """
    if folder is None:
        raise FormatError("there is no folder to start from")
    other = original_name(location) if location.endswith(HPT.suffix) else packed_name(location)
    try:
        return _open_either(partial(locate_beside, folder), location, other)
    except FileNotFoundError:
        if isinstance(folder, LocalFolder) and os.path.islink(file):
            home = LocalFolder(os.path.dirname(platform.resolve(file)))
            with suppress(FileNotFoundError):
                return _open_either(partial(locate_beside, home), location, other)
        raise


# Manifests.


class Digest(NamedTuple):
    """A SHA-256 in hex: of the file's original if it `is_packed`, and otherwise of the file."""

    sha256: str
    is_packed: bool = False


def folders_above(path: str) -> Iterator[str]:
    """The folders that hold a path, from the nearest up to the root, which is ""."""
    while path:
        path = posixpath.dirname(path).strip("/")
        yield path


def weights_folders(paths: Iterable[str]) -> set[str]:
    """The folders that get a manifest: the root, and those with a file named like weights."""
    return {"", *(posixpath.dirname(path) for path in paths if path.lower().endswith(SUFFIXES))}


def manifest_folder_of(path: str, homes: Container[str]) -> str:
    """The folder whose manifest lists a file, among the folders that have one."""
    return next((inside for inside in folders_above(path) if inside in homes), "")


def read_manifest(root: Folder, inside: str) -> dict[str, Digest] | None:
    """The digests in a subfolder's manifest, by their paths from the root. None if it has none.

    The paths are not checked, so only compare them with a listing.
    """
    folder = root.at(inside) if inside else root
    where = f"{folder.name or '.'}: {PACK_MANIFEST}"
    try:
        fields = json_in(folder, PACK_MANIFEST)
        version = fields["version"]
        if version == _MANIFEST_VERSION:
            return {
                posixpath.join(inside, name): Digest(bytes.fromhex(sha256).hex(), key == "packed")
                for key in ("files", "packed")
                for name, sha256 in fields[key].items()
            }
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptError(f"{where} is damaged; remove it, and `hptio pack` makes one") from error
    raise FormatError(f"{where} has version {version!r:.20}, which needs a newer hptio")


def updated_manifests(
    root: Folder, changes: Mapping[str, Digest | None], may_start: bool
) -> dict[str, dict[str, Digest]]:
    """The new content of each manifest that these changes affect, by subfolder.

    A change to None drops its file. Only with `may_start` does a folder get its first manifest.
    """
    old: dict[str, dict[str, Digest] | None] = {}
    new: dict[str, dict[str, Digest]] = {}
    homes = weights_folders(changes)
    for path, digest in changes.items():
        for inside in folders_above(path):
            if inside not in old:
                old[inside] = None
                with suppress(PermissionError, HptioError):
                    old[inside] = read_manifest(root, inside)
                new[inside] = dict(old[inside] or {})
            new[inside].pop(path, None)
        if digest:
            home = manifest_folder_of(path, homes)
            if may_start or old[home] is not None:
                new[home][path] = digest
    return {inside: entries for inside, entries in new.items() if entries != (old[inside] or {})}


def encode_manifest(digests: Mapping[str, Digest], inside: str) -> bytes:
    """The bytes of a subfolder's manifest, from digests by their paths from the root."""
    prefix = posixpath.join(inside, "")
    packed, plain = dict[str, str](), dict[str, str]()
    for path, digest in sorted(digests.items()):
        section = packed if digest.is_packed else plain
        section[path.removeprefix(prefix)] = digest.sha256
    fields = {"version": _MANIFEST_VERSION, "packed": packed, "files": plain}
    return json.dumps(fields, indent=1).encode() + b"\n"
