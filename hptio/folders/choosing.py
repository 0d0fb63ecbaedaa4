"""Choosing the model that a load of a folder gives, by the names of its files.

An *entry file* is a model's only file, its index of shards, or its manifest of ranks.
"""

import errno
import posixpath
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from typing import TypeAlias

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import leaves
from hptio.errors import FormatError, HptioError, format_list
from hptio.folders.names import (
    ENTRY_MARKER,
    KERAS_INDEX,
    RANK_FILE,
    RANKS_MANIFEST,
    SLICES_FILE,
    STEP_ENTRY_FILE,
    ModelName,
    WeightsFile,
    gguf_parts_of,
    is_export,
    is_later_part,
    keras_index_of,
    newest_step,
    parse_name,
    unpacked,
)
from hptio.folders.packed import packed_name
from hptio.formats.common.reading import ReadOptions
from hptio.formats.common.sources import EXTERNAL_DATA
from hptio.formats.registry import HPT, ONNX, SAFETENSORS, SUFFIXES
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.source import Source
from hptio.storage.stored import status_of

#: Reads one file of any format, and owns its source from then on.
ReadFile: TypeAlias = Callable[[Source], Checkpoint]

_MOST_ATTEMPTS, _MOST_PROBED = 10, 8


def _current_files(names: Collection[str]) -> list[WeightsFile]:
    """The weights files, without leftovers and the shards that another file stands for."""
    files = {name: file for name in names if (file := parse_name(name))}
    marked = {file.model: file for name, file in files.items() if ENTRY_MARKER + name in names}

    def is_leftover(file: WeightsFile) -> bool:
        if file.model in marked:  # A save is unfinished.
            return marked[file.model] is not file
        return file.is_packed and file.name[: -len(HPT.suffix)] in files  # Or a pack is.

    kept = [file for file in files.values() if not is_leftover(file)]
    with_entry = {file.model for file in kept if file.kind != "shard" and file.is_saved}
    # Merging shards into one file often leaves their index behind.
    merged = {file.model for file in kept if file.kind == "whole" and file.is_model}
    merged -= {file.model for file in files.values() if file.is_numbered}
    has_whole = any(file.is_model and file.model.is_usual for file in kept)
    return [
        file
        for file in kept
        if not (file.kind == "shard" and file.model in with_entry)
        and not (file.kind == "index" and file.model in merged)
        and not is_later_part(file.name, files)
        and not (has_whole and SLICES_FILE.fullmatch(file.name))
    ]


def _without_lower_priority(chosen: list[WeightsFile], has_config: bool) -> list[WeightsFile]:
    """Leave out the files that transformers would pass over, and the steps before the newest."""
    if len(chosen) > 1 and all(STEP_ENTRY_FILE.fullmatch(file.name) for file in chosen):
        return [max(chosen, key=lambda file: (len(file.name), file.name))]
    models = {file.model for file in chosen}
    is_clear = has_config and ModelName() in {f.model for f in chosen if f.is_model}
    return [
        file
        for file in chosen
        if not (file.model.variant and ModelName(file.model.stem) in models)
        and not (file.model.stem == "consolidated" and ModelName() in models)
        and not (is_clear and not file.model.is_usual)
    ]


def entry_files_among(names: Collection[str]) -> list[str]:
    """The entry files of the models that a load could choose. More than one is ambiguous.

    safetensors, .hpt and ranks hide every other format, `pytorch_model.bin` and its like hide the
    rest, and a model hides its variants. Beside a config, `model` hides the unusual names too.
    Shards are among the results only where their model has no entry file.
    """
    files = _current_files(dict.fromkeys(names))
    manifest = [RANKS_MANIFEST] if RANKS_MANIFEST in names else []
    if manifest or any(file.is_model and not file.is_training_state for file in files):
        files = [file for file in files if not file.is_training_state]
    chosen = [file for file in files if file.is_preferred]
    if not (chosen or manifest):
        chosen = [file for file in files if file.is_model]
        chosen = chosen or [file for file in files if not file.is_training_state]
    chosen = _without_lower_priority(chosen, "config.json" in names)
    if any(file.kind == "index" for file in chosen):  # It may name shards of any stem.
        chosen = [file for file in chosen if not file.is_numbered]
    chosen.sort(key=lambda file: file.kind != "index")
    return [file.name for file in chosen] + manifest


def _packed_index(folder: Folder, name: str) -> Checkpoint | None:
    """The index of a packed file, which is closed again. None for any other file."""
    with suppress(OSError, HptioError), closing(folder.open(name)) as source:
        checkpoint = HPT.read(source, ReadOptions())
        return checkpoint if checkpoint.envelope else None
    return None


def _original_mtime(folder: Folder, name: str) -> int | None:
    """When the original of a packed file was last modified. None for any other file."""
    packed = _packed_index(folder, name)
    return packed.envelope.mtime if packed is not None and packed.envelope else None


def without_external_data(folder: Folder, paths: list[str]) -> list[str]:
    """Leave out the packed data of ONNX models, which may be named like any weights file."""
    if not any(unpacked(path).lower().endswith(ONNX.suffix) for path in paths):
        return paths

    def is_external_data(path: str) -> bool:
        if not path.endswith(HPT.suffix) or path.endswith(packed_name(SAFETENSORS.suffix)):
            return False
        packed = _packed_index(folder, path) if parse_name(posixpath.basename(path)) else None
        return packed is not None and EXTERNAL_DATA in packed.metadata

    return [path for path in paths if not is_external_data(path)]


def entry_files_in(folder: Folder, names: list[str] | None = None) -> list[str]:
    """As `entry_files_among`, but look into files such as `notes.hpt`, and omit packed ones."""
    names = without_external_data(folder, folder.names() if names is None else names)
    entries = entry_files_among(names)
    if sum(1 for name in names if parse_name(name)) == 1 or len(entries) > _MOST_PROBED:
        return entries
    files = filter(None, map(parse_name, entries))
    odd = [file.name for file in files if file.suffix == HPT.suffix and not file.model.is_usual]
    packed = {name for name in odd if _original_mtime(folder, name) is not None}
    return entry_files_among(sorted(set(names) - packed)) or entries


def _outline(checkpoint: Checkpoint) -> object:
    values = {
        path: (leaf.dtype, leaf.shape) if isinstance(leaf, StoredTensor) else repr(leaf)
        for path, leaf in leaves(checkpoint.root)
    }
    return values, checkpoint.metadata | {"format": ""}


def _have_same_content(a: Checkpoint, b: Checkpoint) -> bool:
    from hptio.checkpoint.scan import all_same_bits  # It imports NumPy.

    return _outline(a) == _outline(b) and all_same_bits((a[name], b[name]) for name in a)


def _was_written_after_packing(folder: Folder, name: str) -> bool:
    """Whether the times prove that `X` was written when `X.hpt` lay there already.

    They prove nothing once a copy has given the packed file another time than its original's.
    """
    if not isinstance(folder, LocalFolder):
        return False
    plain, packed = (status_of(platform.join(folder.name, n)) for n in (name, packed_name(name)))
    is_later = packed.st_mtime_ns < plain.st_mtime_ns >= packed.st_ctime_ns
    return is_later and packed.st_mtime_ns == _original_mtime(folder, packed_name(name))


def duplicate_formats(entries: list[str], names: Collection[str]) -> list[tuple[str, str]]:
    """The pairs of files that hold one model in two formats, of which either may be stale.

    These are `X` beside `X.hpt`, and safetensors beside the .hpt that a conversion has left.
    """
    files = [file for file in map(parse_name, entries) if file]
    by_suffix = {file.suffix: file for file in files if file.kind != "shard"}
    pairs = []
    if len(entries) == 2 and by_suffix.keys() == {SAFETENSORS.suffix, HPT.suffix}:
        first, second = by_suffix[SAFETENSORS.suffix], by_suffix[HPT.suffix]
        if first.model == second.model:
            pairs.append((first.name, second.name))
    if not any(ENTRY_MARKER + entry in names for entry in entries):
        chosen = {(file.model, file.suffix) for file in files}
        for name in names:
            file = parse_name(name) if packed_name(name) in names else None
            if file and (file.model, file.suffix) in chosen:
                pairs.append((name, packed_name(name)))
    return pairs


def check_duplicates(folder: Folder, pairs: Collection[tuple[str, str]], read: ReadFile) -> None:
    """Raise if the two files of any pair from `duplicate_formats` differ in content."""
    for first, second in pairs:
        if second == packed_name(first) and _was_written_after_packing(folder, first):
            continue
        with ExitStack() as stack:
            a, b = (stack.enter_context(read(folder.open(name))) for name in (first, second))
            if not _have_same_content(a, b):
                why = f"{folder.name} holds several checkpoints, which differ; name one"
                raise FormatError(format_list(why, [repr(first), repr(second)]))


def exports_among(names: Collection[str]) -> list[str]:
    """The files in formats that are only read, such as ONNX, for a folder with no other model."""
    exports = [name for name in names if is_export(name) or name.endswith(KERAS_INDEX)]
    indexes = {name for name in exports if name.endswith(KERAS_INDEX)}
    visible = (name for name in exports if not name.startswith((".", "random_states")))
    return [name for name in visible if keras_index_of(name) not in indexes]


def read_model(folder: Folder, present: list[str], read: ReadFile) -> Checkpoint:
    """Open the folder's one model, or raise an error that says why it has none or several."""
    names = entry_files_in(folder, present)
    pairs = duplicate_formats(names, dict.fromkeys(present))
    # A sharded step is a subfolder, and so is not among the names.
    is_run = names and all(map(STEP_ENTRY_FILE.fullmatch, names))
    if is_run and (step := newest_step(folder.walk())) and "/" in step:
        raise FormatError(
            f"the newest step of {folder.name} is sharded; name its folder {step.split('/')[0]!r}"
        )
    if not names and any(map(RANK_FILE.fullmatch, present)):
        raise FormatError(
            f"{folder.name} holds the files of ranks but no {RANKS_MANIFEST}: its save never "
            "finished, or this copy is incomplete"
        )
    if not names:
        names = exports_among(present)
        exports = set(names)
        pairs = [(name, packed_name(name)) for name in names if packed_name(name) in exports]
    seconds = {second for _, second in pairs}
    names = [name for name in names if name not in seconds]
    if not names:
        raise FormatError(f"{folder.name} holds no weights: expected one of {' '.join(SUFFIXES)}")
    if len(names) > 1:
        raise FormatError(
            format_list(
                f"{folder.name} holds several checkpoints; name one", list(map(repr, names))
            )
        )
    if missing := [name for name in gguf_parts_of(names[0]) if not folder.has(name)]:
        raise FormatError(f"{folder.name} lacks the shard {missing[0]!r}; download the rest")
    if (file := parse_name(names[0])) and file.kind == "shard" and not gguf_parts_of(file.name):
        raise FormatError(
            f"{folder.name} holds the shard {names[0]!r} but no index; download the rest"
        )
    check_duplicates(folder, pairs, read)
    return read(folder.open(names[0]))


def read_with_retries(folder: Folder, read: Callable[[list[str]], Checkpoint]) -> Checkpoint:
    """Call `read` with the folder's names, and again if a write changes the folder meanwhile."""
    names = folder.names()
    for _ in range(_MOST_ATTEMPTS - 1 if isinstance(folder, LocalFolder) else 0):
        try:
            return read(names)
        except (OSError, HptioError) as error:
            is_gone = getattr(error, "errno", None) in (errno.ENOENT, errno.ESTALE)
            before, names = names, folder.names()
            if names == before and not is_gone:
                raise
    return read(names)
