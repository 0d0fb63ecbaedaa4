"""`verify`: reading and checking every byte of a checkpoint or a tree."""

import time
from dataclasses import dataclass, field
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.dependencies import ChangedBaseError
from hptio.checkpoint.ranges import MIB, ByteRange, batch_ranges
from hptio.checkpoint.tree import tensors_of
from hptio.commands.reading import ComponentOpener, require_any_weights
from hptio.errors import BaseMismatchError, CorruptError, FormatError, format_list
from hptio.folders.inventory import Component, Inventory, take_inventory
from hptio.folders.options import LoadOptions
from hptio.folders.packed import Digest
from hptio.packing.packed_files import PackedFiles
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.folder import Src, StorageOptions
from hptio.storage.source import file_sha256

_MAX_CAUSES = 3


@dataclass(frozen=True)
class Verified:
    """A checkpoint without damage. Without `checksums`, only its structure could be checked."""

    format: str
    checksums: bool
    tensors: int
    nbytes: int
    seconds: float
    #: By path, if a folder holds several. The totals above count its models, in one format each.
    components: dict[str, "Verified"] = field(default_factory=dict)
    #: The files that have the suffix of weights, but are none.
    skipped: list[str] = field(default_factory=list)


class _DamagedBaseError(CorruptError, BaseMismatchError):
    """A base that is damaged or is the wrong one, which cannot be told apart."""


def find_damage(checkpoint: Checkpoint, workers: Workers) -> CorruptError | None:
    """Read and decode everything, and return any error. Its `tensors` are the checkpoint's keys."""
    tensors = tensors_of(checkpoint.root)
    stored = dict.fromkeys(tensors + checkpoint.dependencies.packed)
    workers.expect(sum(tensor.nbytes for tensor in stored))
    causes: dict[StoredTensor, str] = {}
    error_type = CorruptError

    def check(batch: list[ByteRange[StoredTensor]], scratch: Scratch) -> None:
        nonlocal error_type
        for tensor, start, size in batch:
            try:
                if tensor not in causes:
                    tensor.view(start, size, scratch)
            except CorruptError as error:
                causes[tensor] = str(error)
            except ChangedBaseError as error:
                causes[tensor], error_type = str(error), _DamagedBaseError
            workers.advance(size)

    workers.run(check, batch_ranges(stored, MIB, any_order=True))
    if not causes:
        return None
    names: list[Any] = [name for name, tensor in checkpoint.items() if tensor in causes]
    if not names:  # Only what lies between the tensors of an original.
        return error_type(next(iter(causes.values())))
    fault = "is damaged" if error_type is CorruptError else "has a wrong or damaged base"
    count = len(causes.keys() & tensors)
    heading = f"{checkpoint.name} {fault}, in {count} of its {len(tensors)} tensors"
    first_causes = list(dict.fromkeys(causes[checkpoint[name]] for name in names))[:_MAX_CAUSES]
    return error_type(
        "\n".join([format_list(heading, list(map(repr, names))), *first_causes]), names
    )


def _verify_checkpoint(checkpoint: Checkpoint, workers: Workers) -> Verified:
    started = time.perf_counter()
    with checkpoint:
        if damage := find_damage(checkpoint, workers):
            raise damage
    tensors = tensors_of(checkpoint.root)
    return Verified(
        checkpoint.format,
        checkpoint.has_checksums,
        len(tensors),
        sum(tensor.nbytes for tensor in tensors),
        time.perf_counter() - started,
    )


def _compare_with_manifests(tree: Inventory) -> tuple[set[str], list[str]]:
    """The packed files that are destroyed beyond reading, and a line for each fault."""
    if not (tree.folder and tree.packed_folders):
        return set(), []
    paths = [*tree.others, *(path for each in tree.components for path in each.files)]
    folders = tree.listing.folders if tree.listing else ()
    packed = PackedFiles(tree.folder, paths, tree.packed_folders, folders)
    copied = filter(packed.was_copied, set(paths).intersection(packed.listed))
    digests = {path: Digest(file_sha256(tree.folder.open, path)) for path in copied}
    lost = packed.lost()
    faults = [*lost.values(), *packed.changes(digests, packed.listed)]
    return set(lost) - packed.damaged.keys(), faults


def _combined_error(damaged: dict[Component, CorruptError], faults: list[str]) -> CorruptError:
    if len(damaged) == 1 and next(iter(damaged)).is_main and not faults:
        return next(iter(damaged.values()))
    of_base = any(isinstance(error, _DamagedBaseError) for error in damaged.values())
    return (_DamagedBaseError if of_base else CorruptError)(
        "\n".join([*faults, *map(str, damaged.values())]),
        [each.label(name) for each, error in damaged.items() for name in error.tensors],
    )


def verify(
    src: Src,
    *,
    base: Any = None,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Verified:
    """Read, check and decode everything. In a folder, that is every weights file at any depth.

    A packed folder must also have each file that it was packed with, unchanged.

    Args:
        src: A file or a tree of folders, by path, URL or `hf://org/name`; bytes; a binary file.
        base: Stands in for the base that a delta records.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the file system of a URL.

    Returns:
        What was checked. Without `checksums`, the format allowed only its structure to be.

    Raises:
        FormatError: If `src` is no checkpoint that this release reads.
        CorruptError: If it is damaged. One error names every damaged tensor.

    Example:
        >>> hptio.save({"w": np.ones(2)}, "model.hpt")
        >>> hptio.verify("model.hpt").checksums
        True
    """
    started = time.perf_counter()
    options = LoadOptions(base=base, dequantize=True, salvage=True, storage_options=storage_options)
    workers = Workers(threads, "Verifying" if progress else None)
    tree, opener = take_inventory(src, storage_options), ComponentOpener(options)
    intact: dict[Component, Verified] = {}
    damaged: dict[Component, CorruptError] = {}
    lost, faults = _compare_with_manifests(tree)
    # A folder without a model of a usual form has one component that stands for its exports.
    exports = tree.packed_exports
    components = [each for each in tree.components if each.files or not exports] + exports
    with workers:
        for each in components:
            try:
                checkpoint = opener.open(each, tree) if lost.isdisjoint(each.files) else None
                if checkpoint is not None:
                    intact[each] = _verify_checkpoint(checkpoint, workers)
            except CorruptError as error:
                damaged[each] = error
            except FormatError as error:
                if not faults and (each.is_certain or each.is_main or each.problem):
                    raise
                if each.path:
                    faults.append(str(error))
    if damaged or faults:
        raise _combined_error(damaged, faults)
    require_any_weights(intact, tree)
    models = [intact[each] for each in tree.models if each in intact] or list(intact.values())
    return Verified(
        models[0].format,
        all(each.checksums for each in models),
        sum(each.tensors for each in models),
        sum(each.nbytes for each in models),
        time.perf_counter() - started,
        {each.path: intact[each] for each in intact} if len(components) > 1 else {},
        [each.path for each in components if each not in intact],
    )
