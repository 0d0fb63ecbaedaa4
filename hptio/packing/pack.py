"""`pack`: each weights file `X` of a tree becomes a smaller `X.hpt`."""

import os
import time
from contextlib import ExitStack, closing
from typing import Any

from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.compress import Compress
from hptio.errors import CorruptError, HptioError, warn
from hptio.folders.bases import linked_base
from hptio.folders.packed import Digest, packed_name
from hptio.folders.transaction import Transaction
from hptio.formats.common.reading import ReadOptions
from hptio.formats.packing import Packing, external_layout, reparse_packed
from hptio.formats.registry import HPT
from hptio.packing.originals import SkipFileError, decodes_to, open_envelope, write_packed
from hptio.packing.packed_files import is_in_version_control
from hptio.packing.rewriting import FileReport, Report, Rewriter, TransferOptions, has_manifest
from hptio.packing.transfer import transfer
from hptio.runtime.memory import Scratch
from hptio.storage.folder import LocalFolder, Location, StorageOptions
from hptio.storage.source import Source, open_path

_DISK_BLOCK_BYTES = 4096


def _is_intact(packing: Packing) -> bool:
    """Whether every tensor can be read. A zip archive's checksums are compared only then."""
    scratch = Scratch()
    try:
        for tensor in packing.regions.values():
            for start in range(0, tensor.nbytes, MIB):
                with scratch.borrowed():
                    tensor.view(start, min(MIB, tensor.nbytes - start), scratch)
    except CorruptError:
        return False
    return True


def _disk_blocks(nbytes: int) -> int:
    return -(-nbytes // _DISK_BLOCK_BYTES)


class _Packer(Rewriter):
    """Packs originals, and packs again the packed files whose dependencies are to change."""

    action, progress_label = "packed", "Packing"
    rename = staticmethod(packed_name)

    def __init__(self, src: Any, dest: Any, options: TransferOptions, compress: Any) -> None:
        self._settings = HPT.default_compression(compress).settings
        super().__init__(src, dest, options)
        self.has_delta = False

    def _is_packable(self, path: str) -> bool:
        if path in self.packed.readable or is_in_version_control(path):
            return False
        try:
            with self.input.parse(path, self._layouts, header_only=True) as packing:
                return packing is not None
        except (HptioError, ImportError) as error:
            warn(f"{path} is not packed: {error}")
            return False

    def choose_files(self) -> dict[str, str]:
        self._layouts = self.input.layouts(self.tree)
        chosen = {path: packed_name(path) for path in self.tree.files if self._is_packable(path)}
        self._has_originals, taken = bool(chosen), set(chosen.values())
        for path, file in self.packed.readable.items():
            should_change = file.refers_to_others or self.bases.of(path) is not None
            if should_change and path not in taken and not self.packed.was_copied(path):
                chosen[path] = path
        return chosen

    def reason_to_skip(self, hard_links: list[str]) -> str | None:
        full_path = self.tree.path(hard_links[0])
        has_other_name = os.lstat(full_path).st_nlink > len(hard_links) or os.path.islink(full_path)
        if has_other_name and hard_links[0] not in self.packed.readable:
            return "it has another name outside, so packing it would free no space"
        return super().reason_to_skip(hard_links)

    def _open_base(self, path: str, stack: ExitStack) -> BaseLink | None:
        """The base for a file. None if there is none, or the file is itself a part of it."""
        if (src := self.bases.of(path)) is None:
            return None
        folder = self.target.at(os.path.dirname(self.new_paths[path]))
        base = stack.enter_context(linked_base(src, folder, self.options.storage_options))
        own = self.input.address(path)
        return None if any(file.address == own for file in base.files) else base

    def _open_original(self, path: str, stack: ExitStack) -> tuple[Packing, int, int, bytes | None]:
        """Parse a file, or a packed file's original. Also gives its mode, time and any SHA-256."""
        if path in self.packed.readable:
            opened = open_envelope(self.input.locate(path), None, self.options.storage_options)
            envelope = stack.enter_context(opened)
            with closing(self.input.folder.open(path)) as source:
                layout = external_layout(HPT.read(source, ReadOptions()))
            parsed = reparse_packed(envelope.original, layout)
            return parsed, envelope.mode, envelope.mtime, envelope.sha256
        stamp = self.input.stamp(path)
        packing = stack.enter_context(self.input.parse(path, self._layouts, header_only=False))
        if packing is None:
            raise SkipFileError("it has changed")
        mode, mtime = (stamp.access.mode, stamp.mtime) if stamp else (0o644, time.time_ns())
        return packing, mode, mtime, bytes(32) if self.options.dry_run else None

    def rewrite(self, path: str, change: Transaction, name: str) -> tuple[FileReport, Digest]:
        stamp, size = self.input.stamp(path), self.input.size(path)
        already_packed = self.packed.readable.get(path)
        becomes_independent = already_packed and already_packed.refers_to_others
        with ExitStack() as stack:
            base = self._open_base(path, stack)
            if already_packed and base is None and not becomes_independent:
                raise SkipFileError
            packing, mode, mtime, sha256 = self._open_original(path, stack)
            try:
                with self.new_file(change, name, stamp) as sink:
                    digest, needed = write_packed(
                        packing,
                        sink,
                        self.workers,
                        self._settings,
                        mode,
                        mtime,
                        bases=[base] if base else [],
                        sha256=sha256,
                    )
                    grows = _disk_blocks(sink.position) > _disk_blocks(size)
                    if grows and self.in_place and not becomes_independent:
                        raise SkipFileError
            except CorruptError as error:
                if already_packed or _is_intact(packing):
                    raise
                # Packed, its wrong values would have right checksums.
                raise SkipFileError(str(error)) from error
            self.has_delta |= bool(needed)
            if not self.options.dry_run:
                if base and needed:
                    change.add_base([name], base)
                if self.in_place:
                    self._check_round_trip(path, change.staged(name), packing.source, bool(needed))
        needs = [each.location or each.name for each in needed]
        return FileReport(path, self.new_paths[path], "packed", size, sink.position, needs), digest

    def _check_round_trip(self, path: str, staged: str, original: Source, is_delta: bool) -> None:
        """Before an original is removed, decode its packed form and compare the two."""
        full_path, base = self.tree.path(path), self.bases.of(path) if is_delta else None
        location = Location(open_path(staged), LocalFolder(os.path.dirname(full_path)))
        with open_envelope(location, base, self.options.storage_options) as envelope:
            if not decodes_to(envelope.original, original, self.options.threads):
                raise CorruptError(
                    f"{full_path} stays, since its packed form does not give it back"
                )

    def needs_digest(self, path: str) -> bool:
        has_packed_files = bool(self.new_paths or self.packed.readable)
        if not (has_packed_files and self.is_folder and has_manifest(path)):
            return False
        if path not in self.packed.readable or self.packed.was_copied(path):
            return True
        # The input had it packed among originals, so `unpack` is to give it back packed.
        return self._has_originals and not self.in_place and path not in self.packed.listed

    def manifest_changes(self, others: list[str]) -> dict[str, Digest | None]:
        if not self.is_folder:
            return {}
        readable = self.packed.readable
        gone = self.packed.listed.keys() - self.new_paths.values()
        changes: dict[str, Digest | None] = dict.fromkeys(gone)
        for path in filter(has_manifest, others):
            from_index = readable[path].digest if path in readable else None
            changes[path] = self.other_digests.get(path) or from_index
        # A packed file that is lost stays listed, until the user says otherwise.
        lost = {} if self.options.force else self.packed.lost()
        return {path: digest for path, digest in changes.items() if path not in lost}


def pack(
    src: str | os.PathLike[str],
    dest: str | os.PathLike[str] | None = None,
    *,
    base: Any = None,
    compress: Compress | str | None = None,
    force: bool = False,
    dry_run: bool = False,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Report:
    """Shrink a file or a whole tree of folders, so that `unpack` gives every byte back.

    Each file `X` whose tensors are ranges of its bytes becomes `X.hpt`, which loads as `X` did:
    safetensors, torch, GGUF, ONNX and its data, Flax, HDF5, NumPy and more. All else is copied.
    Each file stands alone, unless `base` makes it a delta.

    Args:
        src: A file or a folder, by its path or URL.
        dest: The path or URL of the result. Without it, each local original is replaced once its
            packed form is on the disk and has been compared with it.
        base: A folder or a file. A file is a delta over its counterpart there, if that saves 1%.
        compress: An algorithm's name, or a `Compress`.
        force: Whether to replace existing files.
        dry_run: Whether only to work out the sizes, and write nothing.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the file systems of the URLs.

    Returns:
        `source_bytes` and `stored_bytes`, and in `files` the same for each file.

    Raises:
        FileExistsError: If a file is in the way, and `force` is not given.
        FormatError: For work in place at a URL or in a Hub cache, and for what cannot be copied.

    Example:
        >>> hptio.save({"w": np.ones(9)}, "model/", format="safetensors")
        >>> [file.new_path for file in hptio.pack("model").files]
        ['model.safetensors.hpt']
        >>> hptio.load("model")["w"].shape
        (9,)
    """
    options = TransferOptions(
        base=base,
        force=force,
        dry_run=dry_run,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )
    packer = _Packer(src, dest, options, compress)
    report = transfer(packer)
    if base is not None and packer.new_paths and not packer.has_delta:
        warn("no file gains from a counterpart in the base, so all are whole")
    return report
