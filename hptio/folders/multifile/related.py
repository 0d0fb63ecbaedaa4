"""Files that need others beside them: ONNX's external data, GGUF's parts and Keras's shards.

A file that holds only one rank's share of a model is marked as incomplete here too.
"""

import os
import re
from contextlib import ExitStack, closing
from pathlib import PurePosixPath

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, leaves
from hptio.errors import CorruptError, FormatError, warn
from hptio.folders.choosing import ReadFile
from hptio.folders.index import read_json
from hptio.folders.multifile.parts import insert_at, join_checkpoints, path_inside
from hptio.folders.names import SLICES_FILE, gguf_parts_of, keras_index_of
from hptio.folders.options import LoadOptions
from hptio.folders.packed import original_name
from hptio.formats.common.reading import check_size, errors_as_damage
from hptio.formats.common.sources import CheckpointWithExternalData, external_files
from hptio.storage.folder import Folder
from hptio.storage.source import Source

_RANK_FILE = re.compile(r"rank-[0-9]+-[0-9a-f]+\.hpt$")
# The metadata of a GGUF model that llama.cpp has split.
_SPLIT_NUMBER, _SPLIT_COUNT, _SPLIT_TENSORS = "split.no", "split.count", "split.tensors.count"


def with_related_files(
    checkpoint: Checkpoint, folder: Folder | None, options: LoadOptions, read: ReadFile
) -> Checkpoint:
    """Complete one file's checkpoint with whatever belongs to it in other files."""
    if checkpoint.name.endswith(".distcp"):
        checkpoint.close()
        raise FormatError(
            f"{checkpoint.name} is a part of a distributed checkpoint; name its folder"
        )
    if isinstance(checkpoint, CheckpointWithExternalData):
        _open_external_data(checkpoint, folder, read)
    elif isinstance(checkpoint.root, dict) and "ds_version" in checkpoint.root:
        from hptio.folders.multifile.zero import note_zero_part

        note_zero_part(checkpoint)
    elif _is_of_one_rank(checkpoint, options):
        why = "this file has only one rank's pieces; name its folder, which gives whole tensors"
        checkpoint.omitted[("<other ranks>",)] = why
    elif _SPLIT_COUNT in checkpoint.metadata:
        return _join_gguf_parts(checkpoint, folder, read)
    elif folder and (index := keras_index_of(checkpoint.name)) and folder.has(index):
        name = original_name(os.path.basename(checkpoint.name))
        if name in _groups_by_shard(folder.open(index)):
            checkpoint.close()
            return read_keras(folder.open(index), folder, read)
    return checkpoint


def _is_of_one_rank(part: Checkpoint, options: LoadOptions) -> bool:
    """Whether a file is a rank's own: one of hptio's, or torch's safetensors file of slices."""
    if part.metadata.keys() == {"save", "rank"}:
        return bool(_RANK_FILE.search(part.name))
    stated = part.metadata.get("DCP_SHARDING_INFO")
    if options.takes_slices or not stated:
        return False
    # torch states offsets in the files of a whole model too, where they are all 0.
    is_named = SLICES_FILE.fullmatch(os.path.basename(part.name))
    return bool(is_named or re.search(r'"saved_offsets":\s*\[[0,\s]*[1-9]', stated))


def _packed_external_data(model: Checkpoint, packed: Checkpoint) -> Source:
    """The original bytes of packed external data, whose bases and siblings become the model's."""
    if packed.envelope is None:
        raise FormatError(f"{packed.name} is not a packed file, so {model.name} lacks its weights")
    model.dependencies.links += packed.dependencies.links
    model.dependencies.siblings += packed.dependencies.siblings
    model.dependencies.packed += packed.dependencies.packed
    return packed.envelope.original


def _open_external_data(checkpoint: Checkpoint, folder: Folder | None, read: ReadFile) -> None:
    """Open the files in which an ONNX model keeps its weights. They close with the model."""
    with ExitStack() as opened:
        opened.callback(checkpoint.on_close)
        for file in external_files(checkpoint):
            if folder is None:
                raise FormatError(
                    f"{checkpoint.name} keeps its weights in {file.location!r:.200}; open it by "
                    "its path, so that its folder is known"
                )
            path = path_inside(folder, file.location, checkpoint.name, or_packed=True)
            source = folder.open(path)
            if path != str(PurePosixPath(file.location)):
                file.found = _packed_external_data(checkpoint, opened.enter_context(read(source)))
            else:
                file.found, checkpoint.has_checksums = source, False
                opened.callback(source.close)
            check_size(file.found, file.size)
            checkpoint.stored_bytes += source.size
            checkpoint.dependencies.files.append(source)
        checkpoint.on_close = opened.pop_all().close


def _lone_gguf_part(part: Checkpoint, count: int, missing: list[str]) -> Checkpoint:
    """Mark a part of a split GGUF model whose other parts cannot be found."""
    warn(f"{part.name} is one of {count} parts of a model, and has only its own tensors")
    why = f"it is one of {count} parts, which must lie in one folder under their own names"
    part.omitted[("<other parts>",)] = f"{missing[0]!r} is missing" if missing else why
    return part


def _join_gguf_parts(part: Checkpoint, folder: Folder | None, read: ReadFile) -> Checkpoint:
    """The whole GGUF model if this is one of its parts, and otherwise the file as it is."""
    stated = part.metadata.get(_SPLIT_COUNT, "")
    if not re.fullmatch(r"[0-9]{1,5}", stated) or (count := int(stated)) < 2:
        return part
    # The names follow from the name of one part, and never from its content.
    names = gguf_parts_of(os.path.basename(part.name))
    names = names if len(names) == count else []
    if not (names or part.format.startswith("gguf")):
        return part
    missing = next(([name] for name in names if folder and not folder.has(name)), [])
    if folder is None or missing or not names:
        return _lone_gguf_part(part, count, missing)
    with ExitStack() as opened:
        opened.enter_context(part)
        own = os.path.basename(part.name)
        parts = [
            part if name == own else opened.enter_context(read(folder.open(name))) for name in names
        ]
        tensors = {name: each[name] for each in parts for name in each}
        for number, each in enumerate(parts):
            found = [
                each.metadata.get(key) for key in (_SPLIT_NUMBER, _SPLIT_COUNT, _SPLIT_TENSORS)
            ]
            if found != [str(number), stated, str(len(tensors))] or (
                number == 0 and len(tensors) != sum(map(len, parts))
            ):
                raise CorruptError(
                    f"{each.name} is not part {number + 1} of {count} of a model with these "
                    f"{len(tensors):,} tensors; copy all the parts of one split"
                )
        return join_checkpoints(
            parts, tensors, parts[0].name, opened, (_SPLIT_NUMBER, _SPLIT_COUNT, _SPLIT_TENSORS)
        )


def _groups_by_shard(index: Source) -> dict[str, set[str]]:
    """The HDF5 groups that each shard holds, from Keras's JSON index. The index is closed."""
    shards: dict[str, set[str]] = {}
    with closing(index), errors_as_damage(index.name, "its weight_map"):
        for group, names in read_json(index)["weight_map"].items():
            for name in names if isinstance(names, list) else [names]:
                shards.setdefault(str(name), set()).add(group)
    return shards


def read_keras(index: Source, folder: Folder, read: ReadFile) -> Checkpoint:
    """Read Keras's sharded weights, which are HDF5 files, by their index."""
    from hptio.formats.hdf5 import OTHER_SHARDS

    root: dict[str, Node] = {}
    with ExitStack() as opened, errors_as_damage(index.name, "the tree of its shards"):
        parts = []
        for name, groups in sorted(_groups_by_shard(index).items()):
            source = folder.open(path_inside(folder, name, index.name, or_packed=True))
            part = opened.enter_context(read(source))
            parts.append(part)
            part.omitted.pop(OTHER_SHARDS, None)
            found = dict(leaves(part.root))
            for path, leaf in found.items():
                insert_at(root, path, leaf)
            held = (*found, *part.omitted, *part.omitted_values)
            if lacking := groups - {"/".join(("", *path[:-1])) for path in held}:
                raise CorruptError(
                    f"{part.name} lacks {min(lacking)!r:.200}, which {index.name} places there; "
                    "copy all the files of one save"
                )
        whole = join_checkpoints(parts, root, index.name, opened)
    whole.omitted_values = {at: why for each in parts for at, why in each.omitted_values.items()}
    return whole
