"""The manifest of a packed folder: which files it had when it was packed, and their SHA-256.

Each folder with weights has its own, so that it can be moved or removed by itself. The files of
any other folder are in the nearest manifest above it.
"""

import json
import posixpath
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from hptio.errors import CorruptError, FormatError, HptioError
from hptio.folders.index import json_in
from hptio.formats.registry import SUFFIXES
from hptio.storage.folder import Folder

PACK_MANIFEST = ".hptio.json"
_VERSION = 1


class Digest(NamedTuple):
    """A SHA-256 in hex: of the file's original if it `is_packed`, and otherwise of the file."""

    sha256: str
    is_packed: bool = False


def folders_above(path: str) -> Iterator[str]:
    """From the folder of a file up to the root, which is ""."""
    while path:
        yield (path := posixpath.dirname(path).strip("/"))


def weights_folders(paths: Iterable[str]) -> set[str]:
    """The folders that get a manifest: the root, and those with a file named like weights."""
    return {"", *(posixpath.dirname(path) for path in paths if path.lower().endswith(SUFFIXES))}


def home_of(path: str, homes: Container[str]) -> str:
    """The folder whose manifest lists a file."""
    return next((inside for inside in folders_above(path) if inside in homes), "")


def read_manifest(root: Folder, inside: str) -> dict[str, Digest] | None:
    """That of a subfolder, by paths from the root. These are only compared with a listing."""
    folder = root.at(inside) if inside else root
    where = f"{folder.name or '.'}: {PACK_MANIFEST}"
    try:
        fields = json_in(folder, PACK_MANIFEST)
        version = fields["version"]
        if version == _VERSION:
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
    """By subfolder, the manifests that differ once these files have new digests, or none."""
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
        if digest and (may_start or old[home_of(path, homes)] is not None):
            new[home_of(path, homes)][path] = digest
    return {inside: entries for inside, entries in new.items() if entries != (old[inside] or {})}


def encode_manifest(digests: Mapping[str, Digest], inside: str) -> bytes:
    def section(is_packed: bool) -> dict[str, str]:
        return {
            path.removeprefix(posixpath.join(inside, "")): digest.sha256
            for path, digest in sorted(digests.items())
            if digest.is_packed == is_packed
        }

    fields = {"version": _VERSION, "packed": section(True), "files": section(False)}
    return json.dumps(fields, indent=1).encode() + b"\n"
