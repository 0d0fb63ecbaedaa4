"""Which files of a tree are packed, and whether they are those that its manifests list.

`pack` turns each weights file `X`, the original, into `X.hpt`, and copies the other files. It lists
them all with their SHA-256 in manifests, one for each folder with weights.
"""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import closing
from typing import NamedTuple

from hptio.errors import CorruptError, FormatError, HptioError, format_list
from hptio.folders.packed import (
    Digest,
    folders_above,
    manifest_folder_of,
    original_name,
    read_manifest,
    weights_folders,
)
from hptio.formats.common.reading import ReadOptions
from hptio.formats.registry import HEAD_BYTES, HPT
from hptio.storage.folder import Folder
from hptio.storage.names import is_version_control


class PackedFile(NamedTuple):
    """What a packed file's index says of its original."""

    digest: Digest
    original_bytes: int
    #: Whether it shares tensors with other files or lists them, as older files may.
    refers_to_others: bool


def is_in_version_control(path: str) -> bool:
    """Whether a path lies in `.git` or the like, whose files are never packed."""
    return any(map(is_version_control, path.split("/")))


class PackedFiles:
    """The state of a tree, from its manifests and the indexes of its .hpt files alone.

    All paths are relative to the tree's folder.
    """

    def __init__(
        self,
        folder: Folder,
        paths: Iterable[str],
        manifest_folders: Collection[str] = (),
        subfolders: Iterable[str] = (),
    ) -> None:
        """`paths` are the tree's files, and `manifest_folders` its folders that have a manifest.

        `subfolders` needs to name only those without files, since `paths` imply the others.
        """
        self._folder, self._paths = folder, dict.fromkeys(paths)
        self.manifest_folders = manifest_folders
        #: The digests that the manifests list.
        self.listed: dict[str, Digest] = {}
        #: By manifest folder, its entries for subfolders that are gone or need their own manifest.
        self.outdated: dict[str, list[str]] = defaultdict(list)
        self._read_manifests(subfolders)
        #: `listed`, and the digests that older packed files hold for the files beside them.
        self.expected = dict(self.listed)
        #: The packed files that open.
        self.readable: dict[str, PackedFile] = {}
        #: The files that start like .hpt files, and do not open.
        self.damaged: dict[str, HptioError] = {}
        for path in self._paths:
            if path.endswith(HPT.suffix) and not is_in_version_control(path):
                try:
                    self._read_index(path)
                except (CorruptError, FormatError) as error:
                    self.damaged[path] = error

    def _read_manifests(self, subfolders: Iterable[str]) -> None:
        existing = {*subfolders, *self.manifest_folders}
        existing.update(each for path in self._paths for each in folders_above(path))
        owners = weights_folders(self._paths).union(self.manifest_folders)
        for owner in self.manifest_folders:
            for path, digest in (read_manifest(self._folder, owner) or {}).items():
                if (
                    posixpath.dirname(path) in existing
                    and manifest_folder_of(path, owners) == owner
                ):
                    self.listed[path] = digest
                else:
                    self.outdated[owner].append(path)

    def _read_index(self, path: str) -> None:
        with closing(self._folder.open(path)) as source:
            if not HPT.recognises(source, source.read(0, HEAD_BYTES)):
                return
            checkpoint = HPT.read(source, ReadOptions())
        if not (envelope := checkpoint.envelope):
            return
        shares = any(sibling.location for sibling in checkpoint.dependencies.siblings)
        digest, size = Digest(envelope.sha256.hex(), is_packed=True), envelope.original.size
        self.readable[path] = PackedFile(digest, size, shares or bool(envelope.copied))
        if len(self._paths) > 1:
            for name, sha256 in envelope.copied.items():
                other = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
                if other.split("/")[0] not in ("", ".."):
                    self.expected.setdefault(other, Digest(sha256.hex()))

    def was_copied(self, path: str) -> bool:
        """Whether `pack` copied the file unchanged, so that `unpack` must too."""
        return path in self.expected and not self.expected[path].is_packed

    def lost(self) -> dict[str, str]:
        """The packed files that are missing or destroyed, each with a sentence that says so."""
        present = {(posixpath.dirname(path), each.digest) for path, each in self.readable.items()}
        lost = {}
        for path, digest in self.listed.items():
            if not digest.is_packed or path in self.readable:
                continue
            is_renamed = (posixpath.dirname(path), digest) in present
            is_unpacked = original_name(path) in self._paths
            if path in self._paths:
                why = self.damaged.get(path, "it is no packed file")
                lost[path] = f"{path!r} is destroyed: {why}"
            elif not (is_renamed or is_unpacked):
                lost[path] = f"{path!r} is missing"
        return lost

    def refuse_lost(self) -> None:
        if lost := self.lost():
            why = f"{self._folder.name} has lost packed files. Restore them, or go on with --force"
            raise CorruptError(format_list(why, list(lost.values())))

    def changes(self, actual: dict[str, Digest], expected: dict[str, Digest]) -> list[str]:
        """A sentence for each file whose digest has changed, and each copied file that is gone.

        `actual` has the digests of the copied files that were hashed. `expected` is `self.listed`
        or `self.expected`.
        """
        actual = {path: each.digest for path, each in self.readable.items()} | actual
        sentences = []
        for path, digest in sorted(expected.items()):
            now = actual.get(path, digest)
            is_changed = now != digest and now.is_packed == digest.is_packed
            if path in self._paths and is_changed:
                sentences.append(f"{path!r} has changed")
            elif path not in self._paths and (is_changed or not digest.is_packed):
                sentences.append(f"{path!r} is missing")
        return sentences
