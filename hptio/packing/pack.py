import os
import time
from contextlib import ExitStack
from typing import Any

from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.compress import Compress
from hptio.errors import CorruptError, HptioError, warn
from hptio.folders.bases import linked_base
from hptio.folders.manifest import Digest
from hptio.folders.packed import packed_name
from hptio.folders.transaction import Transaction
from hptio.formats.packing import Packing, repacking
from hptio.formats.registry import HPT
from hptio.packing.finding import layout_in
from hptio.packing.originals import gives_back, opened_original, write_packed
from hptio.packing.report import FileReport, Report
from hptio.packing.rewriting import LeftAsItIsError, Rewriter, Rewritten, TransferOptions
from hptio.packing.survey import is_in_version_control
from hptio.packing.transfer import transfer
from hptio.runtime.scratch import Scratch
from hptio.storage.folder import LocalFolder, Location, StorageOptions
from hptio.storage.source import open_path

_DISK_BLOCK = 4096


def _is_intact(packing: Packing) -> bool:
    """A zip archive's checksums are compared only as its tensors are read."""
    scratch = Scratch()
    try:
        for tensor in packing.regions.values():
            for start in range(0, tensor.nbytes, MIB):
                with scratch.borrowed():
                    tensor.view(start, min(MIB, tensor.nbytes - start), scratch)
    except CorruptError:
        return False
    return True


def _blocks(nbytes: int) -> int:
    return -(-nbytes // _DISK_BLOCK)


class _Packer(Rewriter):
    action, activity = "packed", "Packing"
    rename = staticmethod(packed_name)

    def __init__(self, src: Any, dest: Any, options: TransferOptions, compress: Any) -> None:
        self._settings = HPT.outermost(compress).settings
        super().__init__(src, dest, options)
        self.has_delta = False

    def _is_packable(self, path: str) -> bool:
        if is_in_version_control(path):
            return False
        try:
            with self.origin.packing(path, self._layouts, whole=False) as packing:
                return packing is not None
        except (HptioError, ImportError) as error:
            warn(f"{path} is not packed: {error}")
            return False

    def choose(self) -> dict[str, str]:
        """The originals, and the packed files that need others or are to become deltas."""
        packed, self._layouts = self.survey.packed, self.origin.layouts(self.tree)
        originals = {
            p: packed_name(p) for p in self.tree.files if p not in packed and self._is_packable(p)
        }
        taken = set(originals.values())
        self._has_originals = bool(originals)
        return originals | {
            path: path
            for path, file in packed.items()
            if path not in taken and not self.survey.was_copied(path)
            if file.names_others or self.bases.of(path) is not None
        }

    def raw_bytes(self, path: str) -> int:
        is_repacked = path in self.renamed and path in self.survey.packed
        return self.survey.packed[path].size if is_repacked else super().raw_bytes(path)

    def why_left(self, paths: list[str]) -> str | None:
        status = os.lstat(where := self.tree.path(paths[0]))
        has_other_name = os.path.islink(where) or status.st_nlink > len(paths)
        if has_other_name and paths[0] not in self.survey.packed:
            return "it has another name outside, so its packed form would take room besides it"
        return super().why_left(paths)

    def _base(self, path: str, new: str, stack: ExitStack) -> BaseLink | None:
        """None also for a file that is a part of the base, which is packed whole."""
        if (over := self.bases.of(path)) is None:
            return None
        home = self.target.at(os.path.dirname(new))
        base = stack.enter_context(linked_base(over, home, self.options.storage_options))
        own = self.origin.address(path)
        return None if any(file.address == own for file in base.files) else base

    def rewrite(self, path: str, new: str, change: Transaction, name: str) -> Rewritten:
        where, options = self.tree.path(path), self.options
        stamp, before = self.origin.stamp(path), self.origin.size(path)
        mode, mtime = (stamp.access.mode, stamp.mtime) if stamp else (0o644, time.time_ns())
        sha256 = bytes(32) if options.dry_run else None
        with ExitStack() as stack:
            base = self._base(path, new, stack)
            if path in self.survey.packed:
                if base is None and not self.survey.packed[path].names_others:
                    raise LeftAsItIsError
                envelope = stack.enter_context(
                    opened_original(self.origin.locate(path), None, options.storage_options)
                )
                layout = layout_in(self.origin.folder, path)
                packing: Packing | None = repacking(envelope.original, layout)
                mode, mtime, sha256 = envelope.mode, envelope.mtime, envelope.sha256
            else:
                packing = stack.enter_context(self.origin.packing(path, self._layouts, whole=True))
            if packing is None:
                raise LeftAsItIsError("it has changed")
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
                    # Only to stand alone may a file grow where it lies.
                    is_freed = path in self.survey.packed and self.survey.packed[path].names_others
                    if self.in_place and _blocks(sink.position) > _blocks(before) and not is_freed:
                        raise LeftAsItIsError
            except CorruptError as error:
                if path in self.survey.packed or _is_intact(packing):
                    raise
                # Packed, its wrong values would have right checksums.
                raise LeftAsItIsError(str(error)) from error
            needs, is_delta = [each.location or each.name for each in needed], bool(needed)
            self.has_delta |= is_delta
            if base and is_delta and not options.dry_run:
                change.add_base([name], base)
            if self.in_place and not options.dry_run:
                given = self.bases.of(path) if is_delta else None
                home = LocalFolder(os.path.dirname(where))
                staged = Location(open_path(change.staged(name)), home)
                with opened_original(staged, given, options.storage_options) as written:
                    if not gives_back(written.original, packing.source, options.threads):
                        raise CorruptError(
                            f"{where} stays, since its packed form does not give it back"
                        )
        return Rewritten(FileReport(path, new, "packed", before, sink.position, needs), digest)

    def _stays_packed(self, path: str) -> bool:
        """Whether `unpack` is to give a packed file back as it is, since the source had it so."""
        is_among_originals = self._has_originals and not self.in_place
        return self.survey.was_copied(path) or (
            is_among_originals and path not in self.survey.listed
        )

    def is_hashed(self, path: str) -> bool:
        has_packed = bool(self.renamed or self.survey.packed)
        is_plain = path not in self.survey.packed or self._stays_packed(path)
        return has_packed and is_plain and self.is_folder and self.has_manifest(path)

    def manifest_entries(self, others: list[str]) -> dict[str, Digest | None]:
        if not self.is_folder:
            return {}
        survey = self.survey
        # A packed file that is lost stays listed, until the user says otherwise.
        kept = {} if self.options.force else survey.lost()
        gone = survey.listed.keys() - self.renamed.values()
        entries: dict[str, Digest | None] = dict.fromkeys(gone)
        for path in filter(self.has_manifest, others):
            entries[path] = self.found.get(path) or (
                survey.packed[path].digest if path in survey.packed else None
            )
        return {path: digest for path, digest in entries.items() if path not in kept}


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
    report = transfer(packer := _Packer(src, dest, options, compress))
    if base is not None and packer.renamed and not packer.has_delta:
        warn("no file gains from a counterpart in the base, so all are whole")
    return report
