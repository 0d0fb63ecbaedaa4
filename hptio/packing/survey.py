"""Which files of a tree are packed, and whether they are those that its manifests list."""

import posixpath
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import closing
from typing import NamedTuple

from hptio.errors import CorruptError, FormatError, HptioError, listing
from hptio.folders.manifest import Digest, folders_above, home_of, read_manifest, weights_folders
from hptio.folders.packed import original_name
from hptio.formats.common.options import ReadOptions
from hptio.formats.registry import HEAD_BYTES, HPT
from hptio.storage.folder import Folder
from hptio.storage.names import is_version_control


class PackedFile(NamedTuple):
    digest: Digest
    #: Of its original.
    size: int
    #: Whether it shares tensors with other files or lists them, as an earlier release made it.
    names_others: bool


def is_in_version_control(path: str) -> bool:
    """Git's large files are weights too, but only Git may change them."""
    return any(map(is_version_control, path.split("/")))


class Survey:
    """Made from the manifests and the indexes of .hpt files alone. Paths are relative."""

    def __init__(
        self,
        folder: Folder,
        paths: Iterable[str],
        homes: Collection[str],
        folders: Iterable[str] = (),
    ) -> None:
        """`homes` are the subfolders that have a manifest, and `folders` may add empty ones."""
        self._folder, self._paths, self.homes = folder, dict.fromkeys(paths), homes
        #: What the manifests say. Outdated is a folder that has gone, or has got weights.
        self.listed: dict[str, Digest] = {}
        self.outdated: dict[str, list[str]] = defaultdict(list)
        there = {*folders, *homes, *(each for path in self._paths for each in folders_above(path))}
        all_homes = weights_folders(self._paths).union(homes)
        for inside in homes:
            for path, digest in (read_manifest(folder, inside) or {}).items():
                if posixpath.dirname(path) in there and home_of(path, all_homes) == inside:
                    self.listed[path] = digest
                else:
                    self.outdated[inside].append(path)
        #: The same, and what the packed files of an earlier release say of the files copied along.
        self.expected = dict(self.listed)
        self.packed: dict[str, PackedFile] = {}
        #: The files that start like .hpt files, and do not open.
        self.damaged: dict[str, HptioError] = {}
        for path in self._paths:
            if path.endswith(HPT.suffix) and not is_in_version_control(path):
                try:
                    self._add(path)
                except (CorruptError, FormatError) as error:
                    self.damaged[path] = error

    def _add(self, path: str) -> None:
        with closing(self._folder.open(path)) as source:
            if not HPT.recognises(source, source.read(0, HEAD_BYTES)):
                return
            checkpoint = HPT.read(source, ReadOptions())
        if envelope := checkpoint.envelope:
            shares = any(sibling.location for sibling in checkpoint.lineage.siblings)
            digest, size = Digest(envelope.sha256.hex(), is_packed=True), envelope.original.size
            self.packed[path] = PackedFile(digest, size, shares or bool(envelope.copied))
            for name, sha256 in envelope.copied.items() if len(self._paths) > 1 else ():
                other = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
                if other.split("/")[0] not in ("", ".."):
                    self.expected.setdefault(other, Digest(sha256.hex()))

    def was_copied(self, path: str) -> bool:
        """Whether `pack` took the file as it was. If it is packed, it is to come back so."""
        return path in self.expected and not self.expected[path].is_packed

    def lost(self) -> dict[str, str]:
        """The packed files that are missing or destroyed, each with a sentence that says so."""
        present = {(posixpath.dirname(path), each.digest) for path, each in self.packed.items()}
        lost = {}
        for path, digest in self.listed.items():
            if not digest.is_packed or path in self.packed:
                continue
            if path in self._paths:
                lost[path] = (
                    f"{path!r} is destroyed: {self.damaged.get(path, 'it is no packed file')}"
                )
            # One that has been renamed, or unpacked by another program, is not lost.
            elif (posixpath.dirname(path), digest) not in present:
                lost |= {} if original_name(path) in self._paths else {path: f"{path!r} is missing"}
        return lost

    def require_whole(self) -> None:
        if lost := self.lost():
            why = f"{self._folder.name} has lost packed files. Restore them, or go on with --force"
            raise CorruptError(listing(why, list(lost.values())))

    def changed(self, found: dict[str, Digest], expected: dict[str, Digest]) -> list[str]:
        """A sentence for each other file that is gone, or whose digest in `found` has changed."""
        found = {path: each.digest for path, each in self.packed.items()} | found
        return [
            f"{path!r} has changed" if path in self._paths else f"{path!r} is missing"
            for path, digest in sorted(expected.items())
            if (found.get(path, digest) != digest and found[path].is_packed == digest.is_packed)
            or not (path in self._paths or digest.is_packed)
        ]
