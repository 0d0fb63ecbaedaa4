import os
from typing import Any

from hptio.errors import FormatError, warn
from hptio.folders.manifest import Digest
from hptio.folders.names import unpacked
from hptio.folders.packed import original_name
from hptio.folders.staging import Stamp
from hptio.folders.transaction import Transaction
from hptio.packing.originals import opened_original, write_original
from hptio.packing.report import FileReport, Report
from hptio.packing.rewriting import Rewriter, Rewritten, TransferOptions
from hptio.packing.survey import Survey
from hptio.packing.transfer import transfer
from hptio.storage.access import Access
from hptio.storage.folder import StorageOptions

# A download must not make a file that others can write.
_FROM_A_STORE = Access(0o755, -1, -1, {})


def to_unpack(survey: Survey) -> list[str]:
    paths = [path for path in survey.packed if not survey.was_copied(path)]
    for path in paths:
        if os.path.basename(original_name(path)) in ("", ".", ".."):
            raise FormatError(f"{path!r} is packed, but leaves no name for its original; rename it")
    return paths


def original_mode(packed_with: int, mode_now: int) -> int:
    """The mode of an original, less what its packed file has been closed to since."""
    return packed_with & (mode_now | 0o711)


class _Unpacker(Rewriter):
    action, activity = "unpacked", "Unpacking"
    rename = staticmethod(original_name)

    def choose(self) -> dict[str, str]:
        survey = self.survey
        for path, error in survey.damaged.items():
            if survey.was_copied(path) or path in survey.listed:
                continue
            if unpacked(path) != path or not self.is_folder:
                raise error
            warn(f"{path} is left as it is: {error}")
        if not self.options.force:
            survey.require_whole()
        if not (self.is_folder or survey.packed):
            raise FormatError(
                f"{self.tree.path(self.tree.files[0])} is no packed file, which `hptio pack` makes "
                "and names X.hpt; `hptio convert` gives any checkpoint in another format"
            )
        return {path: original_name(path) for path in to_unpack(survey)}

    def raw_bytes(self, path: str) -> int:
        return self.survey.packed[path].size if path in self.renamed else super().raw_bytes(path)

    def rewrite(self, path: str, new: str, change: Transaction, name: str) -> Rewritten:
        size = self.survey.packed[path].size
        if self.options.dry_run:
            self.workers.advance(size)
        else:
            stamp, base = self.origin.stamp(path), self.bases.of(path)
            access = stamp.access if stamp else _FROM_A_STORE
            place = self.origin.locate(path)
            with opened_original(place, base, self.options.storage_options) as envelope:
                access = access._replace(mode=original_mode(envelope.mode, access.mode))
                with self.new_file(change, name, Stamp(access, envelope.mtime)) as sink:
                    write_original(envelope, sink, self.workers)
        return Rewritten(FileReport(path, new, "unpacked", self.origin.size(path), size), None)

    def is_hashed(self, path: str) -> bool:
        return self.survey.was_copied(path)

    def manifest_entries(self, others: list[str]) -> dict[str, Digest | None]:
        """None is left, but for the packed files that could not be replaced."""
        left = {p: each.digest for p, each in self.survey.packed.items() if p not in self.renamed}
        listed = self.survey.listed.items() if self.in_place else ()
        return {path: digest if left.get(path) == digest else None for path, digest in listed}


def unpack(
    src: str | os.PathLike[str],
    dest: str | os.PathLike[str] | None = None,
    *,
    base: Any = None,
    force: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Report:
    """Give back what `pack` took: every file byte for byte, with its mode and its time.

    Args:
        src: A packed file or a folder, by its path or URL.
        dest: The path or URL of the result. Without it, each local packed file is replaced once
            its original is on the disk and has passed its SHA-256.
        base: Stands in for the base that `pack` was given, if that has moved.
        force: Whether to replace existing files.
        dry_run: Whether only to list the files, and write nothing.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the file systems of the URLs.

    Returns:
        `source_bytes` and `stored_bytes`, and in `files` the same for each file.

    Raises:
        CorruptError: If a packed file is damaged, or is missing and `force` is not given.
        BaseMismatchError: If a file that it needs is missing, or has changed.
        FileExistsError: If a file is in the way, and `force` is not given.

    Example:
        >>> hptio.save({"w": np.ones(9)}, "model.safetensors")
        >>> _ = hptio.pack("model.safetensors")
        >>> [file.new_path for file in hptio.unpack("model.safetensors.hpt").files]
        ['model.safetensors']
    """
    options = TransferOptions(
        base=base,
        force=force,
        dry_run=dry_run,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )
    return transfer(_Unpacker(src, dest, options))
