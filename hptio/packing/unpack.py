"""`unpack`: each packed file `X.hpt` of a tree becomes its original `X` again."""

import os
from typing import Any

from hptio.errors import FormatError, warn
from hptio.folders.names import unpacked
from hptio.folders.packed import Digest, original_name
from hptio.folders.transaction import Transaction
from hptio.packing.originals import open_envelope, write_original
from hptio.packing.packed_files import PackedFiles
from hptio.packing.rewriting import FileReport, Report, Rewriter, TransferOptions
from hptio.packing.transfer import transfer
from hptio.storage.access import Access, Stamp
from hptio.storage.folder import StorageOptions

# A download must not make a file that others can write.
_DOWNLOAD_ACCESS = Access(0o755, -1, -1, {})


def files_to_unpack(packed: PackedFiles) -> list[str]:
    """The packed files, without those that were packed already when `pack` met them."""
    paths = [path for path in packed.readable if not packed.was_copied(path)]
    for path in paths:
        if os.path.basename(original_name(path)) in ("", ".", ".."):
            raise FormatError(f"{path!r} is packed, but leaves no name for its original; rename it")
    return paths


def original_mode(recorded_mode: int, packed_file_mode: int) -> int:
    """The mode for an original: as recorded, but no more public than its packed file is now."""
    return recorded_mode & (packed_file_mode | 0o711)


class _Unpacker(Rewriter):
    """Writes the originals of packed files."""

    action, progress_label = "unpacked", "Unpacking"
    rename = staticmethod(original_name)

    def choose_files(self) -> dict[str, str]:
        packed = self.packed
        for path, error in packed.damaged.items():
            if packed.was_copied(path) or path in packed.listed:
                continue
            if unpacked(path) != path or not self.is_folder:
                raise error
            warn(f"{path} is left as it is: {error}")
        if not self.options.force:
            packed.refuse_lost()
        if not (self.is_folder or packed.readable):
            raise FormatError(
                f"{self.tree.path(self.tree.files[0])} is no packed file, which `hptio pack` makes "
                "and names X.hpt; `hptio convert` gives any checkpoint in another format"
            )
        return {path: original_name(path) for path in files_to_unpack(packed)}

    def rewrite(self, path: str, change: Transaction, name: str) -> tuple[FileReport, None]:
        size = self.original_bytes(path)
        if self.options.dry_run:
            self.workers.advance(size)
        else:
            stamp, base = self.input.stamp(path), self.bases.of(path)
            access = stamp.access if stamp else _DOWNLOAD_ACCESS
            location = self.input.locate(path)
            with open_envelope(location, base, self.options.storage_options) as envelope:
                access = access._replace(mode=original_mode(envelope.mode, access.mode))
                with self.new_file(change, name, Stamp(access, envelope.mtime)) as sink:
                    write_original(envelope, sink, self.workers)
        return FileReport(path, self.new_paths[path], "unpacked", self.input.size(path), size), None

    def needs_digest(self, path: str) -> bool:
        return self.packed.was_copied(path)

    def manifest_changes(self, others: list[str]) -> dict[str, Digest | None]:
        """Remove every entry, but for the packed files that were skipped."""
        if not self.in_place:
            return {}
        skipped = {p: f.digest for p, f in self.packed.readable.items() if p not in self.new_paths}
        return {
            path: digest if skipped.get(path) == digest else None
            for path, digest in self.packed.listed.items()
        }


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
