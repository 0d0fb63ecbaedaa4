import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from hptio.errors import CorruptError, FormatError, listing, warn
from hptio.folders.packed import original_name
from hptio.packing.originals import Packed, find_packed
from hptio.packing.report import FileReport, Report
from hptio.packing.transfer import Transfer, TransferOptions, stamp
from hptio.runtime.workers import Workers
from hptio.storage.folder import StorageOptions


def _is_original(path: str, packed: Packed) -> bool:
    if not os.path.isfile(path) or os.path.getsize(path) != packed.envelope.original.size:
        return False
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest() == packed.envelope.sha256


def _restore(transfer: Transfer, new: str, packed: Packed, workers: Workers) -> None:
    envelope, digest = packed.envelope, hashlib.sha256()
    with (
        transfer.new_file(new, envelope.mode, envelope.mtime) as sink,
        ThreadPoolExecutor(1, "hptio-hash") as hasher,
    ):
        for block in packed.blocks(workers):
            hashed = hasher.submit(digest.update, block)
            sink.write(block)
            hashed.result()
            workers.advance(len(block))
        if digest.digest() != envelope.sha256:
            raise CorruptError(
                f"{packed.checkpoint.name} does not give the file that was packed: its SHA-256 "
                "differs. Restore it from another copy"
            )


def _unpack(transfer: Transfer, stack: ExitStack) -> None:
    tree, options = transfer.tree, transfer.options
    packed, damaged, copied = find_packed(tree, options, stack)
    for cause in damaged.values():
        raise cause
    if not (tree.folders or packed):
        raise FormatError(
            f"{tree.path(tree.files[0])} is no packed file, which `hptio pack` makes and names "
            "X.hpt; `hptio convert` gives any checkpoint in another format"
        )
    renamed = {path: transfer.chosen or original_name(path) for path in packed}
    # What a killed run has left.
    done = {
        path: new
        for path, new in renamed.items()
        if transfer.in_place
        and not os.path.islink(tree.path(new))
        and _is_original(tree.path(new), packed[path])
    }
    made = set(renamed.values()) if transfer.in_place else set()
    others = [path for path in tree.files if path not in packed and path not in made]
    nbytes = sum(os.path.getsize(tree.path(path)) for path in others)
    nbytes += sum(each.envelope.original.size for each in packed.values())
    changed = [f"{path!r} is missing" for path in sorted(copied.keys() - set(tree.files))]
    with transfer.running(renamed, done, nbytes) as workers:
        for path in others:
            digest = transfer.carry(path, workers, hashed=path in copied)
            if copied.get(path, digest) != digest and not options.dry_run:
                changed.append(f"{path!r} has changed")
        # Those that lean on others go first, so that in place no open file takes room for long.
        for path in sorted(packed, key=lambda path: not packed[path].needs()):
            each, new = packed[path], renamed[path]
            if options.dry_run or path in done:
                workers.advance(each.envelope.original.size)
                if not options.dry_run:
                    stamp(transfer.final(new), each.envelope.mode, each.envelope.mtime)
                    transfer.settle(new)
            else:
                _restore(transfer, new, each, workers)
            sizes = each.checkpoint.stored_bytes, each.envelope.original.size
            transfer.note(FileReport(path, new, "unpacked", *sizes))
            each.checkpoint.close()
            if transfer.in_place:
                transfer.remove(path)
    if changed:
        warn(listing("these files are not as they were when the folder was packed", changed))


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
        src: A packed file, a folder or `hf://org/name`.
        dest: Where the result goes. Without it, each packed file is replaced once its original is
            on the disk and has passed its SHA-256.
        base: Stands in for the base that `pack` was given, if that has moved.
        force: Whether to replace existing files.
        dry_run: Whether only to list the files, and write nothing.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the Hub, and for the file system of a base at a URL.

    Returns:
        `source_bytes` and `stored_bytes`, and in `files` the same for each file.

    Raises:
        CorruptError: If a packed file is damaged.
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
    transfer = Transfer(src, dest, options, original_name, "Unpacking")
    with ExitStack() as stack:
        _unpack(transfer, stack)
    return transfer.report()
