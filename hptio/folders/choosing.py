"""Which of a folder's files a load goes by. A head is a single file, an index or a manifest."""

import errno
import posixpath
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing, suppress
from typing import TypeAlias

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import leaves
from hptio.errors import FormatError, HptioError, listing
from hptio.folders.names import (
    KERAS_INDEX,
    MANIFEST,
    PIN,
    RANK_FILE,
    SLICES_FILE,
    STEP_HEAD,
    ModelName,
    WeightsFile,
    is_export,
    is_later_part,
    keras_index_of,
    newest_step,
    parse,
    parts_of,
    unpacked,
)
from hptio.folders.packed import packed_name
from hptio.formats.common.external import EXTERNAL_DATA
from hptio.formats.common.options import ReadOptions
from hptio.formats.registry import HPT, ONNX, SAFETENSORS, SUFFIXES
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder
from hptio.storage.source import Source
from hptio.storage.stored import status_of

Read: TypeAlias = Callable[[Source], Checkpoint]

_MOST_ATTEMPTS, _MOST_PROBED = 10, 8


def _current(names: Collection[str]) -> list[WeightsFile]:
    """Without what an unfinished save or pack has left, and without shards that have a head."""
    files = {name: file for name in names if (file := parse(name))}
    pinned = {file.model: file for name, file in files.items() if PIN + name in names}
    kept = [
        file
        for name, file in files.items()
        if pinned.get(file.model, file) is file
        and (file.model in pinned or not (file.is_packed and name[: -len(".hpt")] in files))
    ]
    headed = {file.model for file in kept if file.kind != "shard" and file.is_saved}
    # Merging shards into one file often leaves their index behind.
    merged = {file.model for file in kept if file.kind == "whole" and file.is_model}
    merged -= {file.model for file in files.values() if file.is_numbered}
    has_whole = any(file.is_model and file.model.is_usual for file in kept)
    return [
        file
        for file in kept
        if not (file.kind == "shard" and file.model in headed)
        and not (file.kind == "index" and file.model in merged)
        and not is_later_part(file.name, files)
        and not (has_whole and SLICES_FILE.fullmatch(file.name))
    ]


def _without_lesser(chosen: list[WeightsFile], has_config: bool) -> list[WeightsFile]:
    """As transformers would pass them over, and steps before the newest."""
    if len(chosen) > 1 and all(STEP_HEAD.fullmatch(file.name) for file in chosen):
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


def heads_among(names: Collection[str]) -> list[str]:
    """Several are rivals. Shards are among them only where their model has no head.

    safetensors, .hpt and ranks hide every other format, `pytorch_model.bin` and its like hide the
    rest, and a model hides its variants. Beside a config, `model` hides the unusual names too.
    """
    files, manifest = _current(dict.fromkeys(names)), [MANIFEST] * (MANIFEST in names)
    if manifest or any(file.is_model and not file.is_training_state for file in files):
        files = [file for file in files if not file.is_training_state]
    chosen = [file for file in files if file.is_preferred]
    if not (chosen or manifest):
        chosen = [file for file in files if file.is_model]
        chosen = chosen or [file for file in files if not file.is_training_state]
    chosen = _without_lesser(chosen, "config.json" in names)
    if any(file.kind == "index" for file in chosen):  # It may name shards of any stem.
        chosen = [file for file in chosen if not file.is_numbered]
    chosen.sort(key=lambda file: file.kind != "index")
    return [file.name for file in chosen] + manifest


def _packed_file(folder: Folder, name: str) -> Checkpoint | None:
    """The index of a packed file, which is closed again. None for any other file."""
    with suppress(OSError, HptioError), closing(folder.open(name)) as source:
        checkpoint = HPT.read(source, ReadOptions())
        return checkpoint if checkpoint.envelope else None
    return None


def _envelope_time(folder: Folder, name: str) -> int | None:
    """When the original of a packed file was last modified. None for any other file."""
    packed = _packed_file(folder, name)
    return packed.envelope.mtime if packed is not None and packed.envelope else None


def without_external_data(folder: Folder, paths: list[str]) -> list[str]:
    """Leave out the packed data of ONNX models, which may have any name and is no model."""
    if not any(unpacked(path).lower().endswith(ONNX.suffix) for path in paths):
        return paths
    files = ((path, parse(posixpath.basename(path))) for path in paths)
    probed = (path for path, file in files if file and path.endswith(HPT.suffix))
    data = {
        path
        for path in probed
        if not path.endswith(packed_name(SAFETENSORS.suffix))
        if (packed := _packed_file(folder, path)) is not None and EXTERNAL_DATA in packed.metadata
    }
    return [path for path in paths if path not in data]


def heads_in(folder: Folder, names: list[str] | None = None) -> list[str]:
    """As `heads_among`, but `old.backup` is not among the weights, packed or not."""
    names = without_external_data(folder, folder.names() if names is None else names)
    heads = heads_among(names)
    if sum(1 for name in names if parse(name)) == 1 or len(heads) > _MOST_PROBED:
        return heads
    files = filter(None, map(parse, heads))
    odd = [file.name for file in files if file.suffix == HPT.suffix and not file.model.is_usual]
    packed = {name for name in odd if _envelope_time(folder, name) is not None}
    return heads_among(sorted(set(names) - packed)) or heads


def _outline(checkpoint: Checkpoint) -> object:
    values = {
        path: (leaf.dtype, leaf.shape) if isinstance(leaf, StoredTensor) else repr(leaf)
        for path, leaf in leaves(checkpoint.root)
    }
    return values, checkpoint.metadata | {"format": ""}


def hold_the_same(a: Checkpoint, b: Checkpoint) -> bool:
    from hptio.checkpoint.blocks import all_same_bits  # It imports NumPy.

    return _outline(a) == _outline(b) and all_same_bits((a[name], b[name]) for name in a)


def _was_written_after_packing(folder: Folder, name: str) -> bool:
    """Whether the times prove that `X` was written when `X.hpt` lay there already.

    They prove nothing once a copy has given the packed file another time than its original's.
    """
    if not isinstance(folder, LocalFolder):
        return False
    plain, packed = (status_of(platform.join(folder.name, n)) for n in (name, packed_name(name)))
    is_later = packed.st_mtime_ns < plain.st_mtime_ns >= packed.st_ctime_ns
    return is_later and packed.st_mtime_ns == _envelope_time(folder, packed_name(name))


def rival_forms(heads: list[str], names: Collection[str]) -> list[tuple[str, str]]:
    """The pairs among the forms of one model of which either may be the stale one.

    These are `X` beside `X.hpt`, and safetensors beside the .hpt that a conversion has left.
    """
    files = [file for file in map(parse, heads) if file]
    by_suffix = {file.suffix: file for file in files if file.kind != "shard"}
    pairs = []
    if len(heads) == 2 and by_suffix.keys() == {SAFETENSORS.suffix, HPT.suffix}:
        first, second = by_suffix[SAFETENSORS.suffix], by_suffix[HPT.suffix]
        pairs += [(first.name, second.name)] * (first.model == second.model)
    forms = {(file.model, file.suffix) for file in files}
    if not any(PIN + head in names for head in heads):
        for file in filter(None, (parse(name) for name in names if packed_name(name) in names)):
            pairs += [(file.name, packed_name(file.name))] * ((file.model, file.suffix) in forms)
    return pairs


def check_forms(folder: Folder, pairs: Collection[tuple[str, str]], read: Read) -> None:
    """Refuse to choose between two forms of a model that differ."""
    for first, second in pairs:
        if second == packed_name(first) and _was_written_after_packing(folder, first):
            continue
        with ExitStack() as stack:
            a, b = (stack.enter_context(read(folder.open(name))) for name in (first, second))
            if not hold_the_same(a, b):
                why = f"{folder.name} holds several checkpoints, which differ; name one"
                raise FormatError(listing(why, [repr(first), repr(second)]))


def exports_among(names: Collection[str]) -> list[str]:
    """The files that a folder without a model of a usual form gives."""
    exports = [name for name in names if is_export(name) or name.endswith(KERAS_INDEX)]
    indexes = {name for name in exports if name.endswith(KERAS_INDEX)}
    visible = (name for name in exports if not name.startswith((".", "random_states")))
    return [name for name in visible if keras_index_of(name) not in indexes]


def read_model(folder: Folder, present: list[str], read: Read) -> Checkpoint:
    """The folder's one model, or an error that says why it has none."""
    names = heads_in(folder, present)
    pairs = rival_forms(names, dict.fromkeys(present))
    # A sharded step is a subfolder, and so is not among the names.
    is_run = names and all(map(STEP_HEAD.fullmatch, names))
    if is_run and (step := newest_step(folder.walk())) and "/" in step:
        raise FormatError(
            f"the newest step of {folder.name} is sharded; name its folder {step.split('/')[0]!r}"
        )
    if not names and any(map(RANK_FILE.fullmatch, present)):
        raise FormatError(
            f"{folder.name} holds the files of ranks but no {MANIFEST}: its save never finished, "
            "or this copy is incomplete"
        )
    if not names:
        exports = set(names := exports_among(present))
        pairs = [(name, packed_name(name)) for name in names if packed_name(name) in exports]
    seconds = {second for _, second in pairs}
    if not (names := [name for name in names if name not in seconds]):
        raise FormatError(f"{folder.name} holds no weights: expected one of {' '.join(SUFFIXES)}")
    if len(names) > 1:
        raise FormatError(
            listing(f"{folder.name} holds several checkpoints; name one", list(map(repr, names)))
        )
    if missing := [name for name in parts_of(names[0]) if not folder.has(name)]:
        raise FormatError(f"{folder.name} lacks the shard {missing[0]!r}; download the rest")
    if (file := parse(names[0])) and file.kind == "shard" and not parts_of(file.name):
        raise FormatError(
            f"{folder.name} holds the shard {names[0]!r} but no index; download the rest"
        )
    check_forms(folder, pairs, read)
    return read(folder.open(names[0]))


def read_steadily(folder: Folder, read: Callable[[list[str]], Checkpoint]) -> Checkpoint:
    """Give `read` the folder's names, and start again if a write changes the folder meanwhile."""
    names = folder.names()
    for _ in range(_MOST_ATTEMPTS - 1 if isinstance(folder, LocalFolder) else 0):
        try:
            return read(names)
        except (OSError, HptioError) as error:
            is_gone = getattr(error, "errno", None) in (errno.ENOENT, errno.ESTALE)
            if names == (names := folder.names()) and not is_gone:
                raise
    return read(names)
