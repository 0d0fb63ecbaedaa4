"""The manifest of a packed folder: which files it had when it was packed, and their SHA-256."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from hptio.errors import CorruptError, FormatError
from hptio.folders.index import json_in
from hptio.storage.folder import Folder

PACK_MANIFEST = ".hptio.json"
_VERSION = 1


class Digest(NamedTuple):
    """A SHA-256 in hex: of the file's original if it `is_packed`, and otherwise of the file."""

    sha256: str
    is_packed: bool = False


def read_manifest(folder: Folder) -> dict[str, Digest] | None:
    """By the names of the files directly inside. These are only compared with a listing."""
    where = f"{folder.name or '.'}: {PACK_MANIFEST}"
    try:
        fields = json_in(folder, PACK_MANIFEST)
        version = fields["version"]
        if version == _VERSION:
            return {
                name: Digest(bytes.fromhex(sha256).hex(), key == "packed")
                for key in ("files", "packed")
                for name, sha256 in fields[key].items()
            }
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise CorruptError(f"{where} is damaged; remove it, and `hptio pack` makes one") from error
    raise FormatError(f"{where} has version {version!r:.20}, which needs a newer hptio")


def encode_manifest(digests: Mapping[str, Digest]) -> bytes:
    def section(is_packed: bool) -> dict[str, str]:
        return {name: d.sha256 for name, d in sorted(digests.items()) if d.is_packed == is_packed}

    fields = {"version": _VERSION, "packed": section(True), "files": section(False)}
    return json.dumps(fields, indent=1).encode() + b"\n"
