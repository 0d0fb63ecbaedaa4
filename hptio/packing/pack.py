import os
import re
from collections.abc import Hashable
from contextlib import ExitStack, closing
from typing import Any

from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.envelope import Envelope
from hptio.checkpoint.ranges import MIB
from hptio.compress import Compress
from hptio.errors import CorruptError, HptioError, warn
from hptio.folders.bases import Footprint, linked_base
from hptio.folders.packed import packed_name
from hptio.formats.hpt.tensor import HptTensor
from hptio.formats.packing import Packing, packable_format
from hptio.formats.registry import HPT, SAFETENSORS, Format
from hptio.packing.bases import Bases
from hptio.packing.equal import EqualTensors, Holder
from hptio.packing.originals import Packed, hashing, open_if_packed
from hptio.packing.report import FileReport, Report
from hptio.packing.transfer import Transfer, TransferOptions
from hptio.packing.tree import is_in_version_control
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.folder import LocalFolder, StorageOptions
from hptio.storage.source import open_path


def _turn(path: str, format: Format) -> tuple[object, ...]:
    """Equal tensors stay with the file that people are likeliest to keep: the top one, the one
    that loaders prefer, and of numbered checkpoints the latest."""
    folder, name = os.path.split(path)
    numbers = [-int(digits) for digits in re.findall(r"[0-9]{1,18}", folder)]
    return path.count("/"), numbers, format is not SAFETENSORS, len(name), path


def _version(path: str) -> Hashable:
    status = os.stat(path)
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_mode


def _check_unchanged(path: str, version: Hashable) -> None:
    if _version(path) != version:
        raise HptioError(f"{path} changed while it was being packed, and is left as it is")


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


class _Packer:
    def __init__(self, transfer: Transfer, compress: Compress | str | None, stack: ExitStack):
        self._transfer, self._tree, self._stack = transfer, transfer.tree, stack
        self._settings = HPT.outermost(compress).settings
        self._bases = Bases(self._tree, transfer.options)
        self._equal = EqualTensors()
        #: Digests that no envelope holds yet.
        self._copied: dict[str, bytes] = {}
        self._has_base = False

    def _format(self, path: str) -> Format | None:
        if is_in_version_control(path):
            return None
        with closing(open_path(self._tree.path(path))) as source:
            try:
                if format := packable_format(source):
                    Packing.of(source, format)
            except (HptioError, ImportError) as error:
                warn(f"{path} is not packed: {error}")
                return None
        return format

    def _open(self, path: str) -> Packed | None:
        options = self._transfer.options
        return open_if_packed(self._tree, path, self._bases, options.storage_options, self._stack)

    def run(self) -> None:
        transfer, tree = self._transfer, self._tree
        formats = {path: format for path in tree.files if (format := self._format(path))}
        renamed = {path: packed_name(path) for path in formats}
        # What a killed run has left. Its original still has to be compared with it.
        left = {
            path: packed
            for path, new in renamed.items()
            if transfer.in_place and (packed := self._try(new)) and self._holds(packed, path)
        }
        others = [path for path in tree.files if path not in formats]
        if transfer.in_place:
            others = sorted(set(others) - set(renamed.values()))
        weights = sum(os.path.getsize(tree.path(path)) for path in formats)
        nbytes = weights + sum(os.path.getsize(tree.path(path)) for path in others)
        with transfer.running(renamed, left, nbytes) as workers:
            for path in others:
                packed = self._try(path) if formats else None
                # In place, a file that is packed already is taken for this command's own work.
                vouches = len(formats) > len(left) and not (packed and transfer.in_place)
                digest = transfer.carry(path, workers, hashed=vouches)
                if vouches:
                    self._copied[path] = digest
                if packed:
                    self._offer(path, packed)
            for path in sorted(formats, key=lambda path: _turn(path, formats[path])):
                if packed := left.get(path):
                    self._finish_earlier(path, packed, workers)
                else:
                    self._pack(path, formats[path], workers)
        if transfer.options.base is not None and len(formats) > len(left) and not self._has_base:
            warn("no file has a counterpart in the base, so all are whole")

    def _try(self, path: str) -> Packed | None:
        try:
            return self._open(path)
        except (FileNotFoundError, IsADirectoryError, HptioError):
            return None

    def _holds(self, packed: Packed, path: str) -> bool:
        try:
            with closing(open_path(self._tree.path(path))) as source:
                return packed.gives(source, self._transfer.options.threads)
        except HptioError:
            return False

    def _offer(self, path: str, packed: Packed) -> None:
        original = packed.envelope.original
        offset, sizes = 0, {}
        for tensor, _, size in original.ranges:
            if size == tensor.nbytes and isinstance(tensor, HptTensor) and not tensor.is_shared:
                sizes[offset] = size
            offset += size
        try:
            self._equal.offer(Holder(path, original, packed.needs()), original, sizes)
        except HptioError as error:
            warn(f"no tensor is shared with {path}: {error}")

    def _finish_earlier(self, path: str, packed: Packed, workers: Workers) -> None:
        size, new = packed.envelope.original.size, packed_name(path)
        self._transfer.settle(new)
        self._transfer.remove(path)
        self._transfer.note(FileReport(path, new, "packed", size, packed.checkpoint.stored_bytes))
        self._offer(new, packed)
        workers.advance(size)

    def _pack(self, path: str, format: Format, workers: Workers) -> None:
        transfer, where = self._transfer, self._tree.path(path)
        new, version = transfer.chosen or packed_name(path), _version(where)
        with ExitStack() as stack:
            source = stack.enter_context(closing(open_path(where)))
            packing = Packing.of(source, format)
            try:
                report, holder, own = self._write(path, new, packing, workers, version)
            except CorruptError as error:
                if _is_intact(packing):
                    raise
                # Packed, its wrong values would have right checksums.
                warn(f"{path} is not packed: {error}")
                self._copied[path] = transfer.carry(path, workers, hashed=True)
                return
            transfer.note(report)
            self._equal.offer(holder, source, own)
            if not transfer.in_place or transfer.options.dry_run:
                self._stack.enter_context(stack.pop_all())
                return
            if not ((packed := self._try(new)) and self._holds(packed, path)):
                transfer.remove(new)
                raise CorruptError(f"{where} stays, since its packed form does not give it back")
            holder.original = packed.envelope.original
            _check_unchanged(where, version)
            transfer.remove(path)

    def _write(
        self, path: str, new: str, packing: Packing, workers: Workers, version: Hashable
    ) -> tuple[FileReport, Holder, dict[int, int]]:
        """Also returns the sizes of the tensors that it stores itself, by their offsets."""
        transfer, source = self._transfer, packing.source
        status, home = os.stat(source.name), os.path.dirname(new) or "."
        mode, mtime = status.st_mode & 0o777, status.st_mtime_ns
        copied = {os.path.relpath(each, home): sha for each, sha in self._copied.items()}
        with ExitStack() as stack:
            base, needs = None, []
            if (over := self._bases.of(path)) is not None:
                folder, name = os.path.split(transfer.final(new))
                going = [name, os.path.basename(path)] if transfer.in_place else [name]
                footprint = Footprint(LocalFolder(folder), going)
                options = transfer.options.storage_options
                base = stack.enter_context(linked_base(over, footprint, options))
            digest = stack.enter_context(hashing(source, workers, transfer.options.dry_run))
            shares = self._equal.shares(new, source, packing.regions, workers)
            sink = stack.enter_context(transfer.new_file(new, mode, mtime))

            def seal(original: Assembled) -> Envelope:
                return Envelope(original, digest(), mode, mtime, copied=copied)

            if packing.write(sink, workers, self._settings, seal, base=base, shares=shares):
                assert base is not None
                self._has_base, needs = True, [base.location or base.name]
            _check_unchanged(source.name, version)
        self._copied = {}
        needs += dict.fromkeys(share.location for share in shares.values() if share.location)
        own = {at: each.nbytes for at, each in packing.regions.items() if each not in shares}
        holder = Holder(new, source, {file.address for file in base.files} if base else ())
        return FileReport(path, new, "packed", source.size, sink.position, needs), holder, own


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

    Each safetensors, torch and GGUF file `X` becomes `X.hpt`, which loads as `X` did. All else is
    copied. Equal tensors are stored once, so the files of a tree belong together afterwards.

    Args:
        src: A file, a folder or `hf://org/name`.
        dest: Where the result goes. Without it, each original is replaced once its packed form is
            on the disk and has been compared with it.
        base: A folder or a file. Each file is stored as a delta over its counterpart there.
        compress: An algorithm's name, or a `Compress`.
        force: Whether to replace existing files.
        dry_run: Whether only to work out the sizes, and write nothing.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the Hub, and for the file system of a base at a URL.

    Returns:
        `source_bytes` and `stored_bytes`, and in `files` the same for each file.

    Raises:
        FileExistsError: If a file is in the way, and `force` is not given.
        FormatError: For work in place in a Hub cache, and for what cannot be copied.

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
    HPT.outermost(compress)
    transfer = Transfer(src, dest, options, packed_name, "Packing")
    with ExitStack() as stack:
        _Packer(transfer, compress, stack).run()
    return transfer.report()
