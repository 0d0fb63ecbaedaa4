"""Whether a file or a folder is one of these sets. Their readers are imported only if so."""

import os
import posixpath
import re
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Literal, NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.choosing import heads_among
from hptio.folders.names import (
    OCDBT_MANIFEST,
    ORBAX_STEP,
    ORBAX_TREE,
    SLICES_FILE,
    ZARR_CHUNK,
    ZARR_HEADERS,
    array_of,
    keras_index_of,
    orbax_items,
)
from hptio.folders.options import LoadOptions
from hptio.folders.packed import original_name
from hptio.folders.sets.external import supply_external_data
from hptio.folders.sets.inside import Read
from hptio.formats.common.external import CheckpointWithExternalData
from hptio.formats.registry import with_warnings
from hptio.storage.folder import Folder

_ZERO_FILE = re.compile(r".*zero_pp_rank_\d+.*_states\.pt(\.hpt)?")
#: The whole model, as transformers' Trainer or a conversion leaves it beside the ranks' files.
_CONSOLIDATED = re.compile(
    r"(?!.*(_states\.pt|\.pkl|common\.pt)\.hpt$).*\.(safetensors|hpt|manifest)"
    r"|(pytorch|adapter)_model.*\.bin"
)
_RANK_FILE = re.compile(r"rank-[0-9]+-[0-9a-f]+\.hpt$")
_TAG = re.compile(r"\w[\w.=+-]*")
#: What Orbax writes for a tree, other than plain zarr arrays.
_ORBAX_FILE = re.compile(
    r"_(CHECKPOINT_)?METADATA|_sharding|_strings\.json|commit_success\.txt|(orbax\.)?checkpoint"
    r"|manifest\.ocdbt|(d|array_metadatas|ocdbt\.process_\w+)/.*"
)


def _has_slices(part: Checkpoint) -> bool:
    """torch states offsets in the files of a whole model too, where they are all 0."""
    if not (stated := part.metadata.get("DCP_SHARDING_INFO")):
        return False
    is_named = SLICES_FILE.fullmatch(os.path.basename(part.name))
    return bool(is_named or re.search(r'"saved_offsets":\s*\[[0,\s]*[1-9]', stated))


def _is_of_one_rank(part: Checkpoint, options: LoadOptions) -> bool:
    if part.metadata.keys() == {"save", "rank"}:
        return bool(_RANK_FILE.search(part.name))
    return not options.takes_slices and _has_slices(part)


def _with_keras_shards(shard: Checkpoint, folder: Folder, index: str, read: Read) -> Checkpoint:
    from hptio.folders.sets.keras import groups_by_shard, read_keras

    if original_name(os.path.basename(shard.name)) not in groups_by_shard(folder.open(index)):
        return shard
    shard.close()
    return read_keras(folder.open(index), folder, read)


def completed(
    checkpoint: Checkpoint, folder: Folder | None, options: LoadOptions, read: Read
) -> Checkpoint:
    """One file's checkpoint, with whatever belongs to it in other files."""
    if checkpoint.name.endswith(".distcp"):
        checkpoint.close()
        raise FormatError(
            f"{checkpoint.name} is a part of a distributed checkpoint; name its folder"
        )
    if isinstance(checkpoint, CheckpointWithExternalData):
        supply_external_data(checkpoint, folder, read)
    elif isinstance(checkpoint.root, dict) and "ds_version" in checkpoint.root:
        from hptio.folders.sets.zero import note_zero_part

        note_zero_part(checkpoint)
    elif _is_of_one_rank(checkpoint, options):
        why = "this file has only one rank's pieces; name its folder, which gives whole tensors"
        checkpoint.omitted[("<other ranks>",)] = why
    elif "split.count" in checkpoint.metadata:
        from hptio.folders.sets.split import joined

        return joined(checkpoint, folder, read)
    elif folder and (index := keras_index_of(checkpoint.name)) and folder.has(index):
        return _with_keras_shards(checkpoint, folder, index, read)
    return checkpoint


class FileSet(NamedTuple):
    """The files of a checkpoint that is opened by its folder."""

    kind: Literal["distcp", "zero", "slices", "zarr", "orbax", "orbax step"]
    folder: Folder
    #: Relative to `folder`. The first lies directly in it.
    paths: list[str]
    #: Where that folder lies in the one that was asked about.
    inside: str = ""


def _in_arrays(paths: list[str]) -> list[str]:
    """Those that lie in the folder of a zarr array, and chunks whose array has lost its header."""
    arrays = {home for home, name in map(posixpath.split, paths) if name in ZARR_HEADERS}
    return [path for path in paths if array_of(path, arrays) or ZARR_CHUNK.fullmatch(path)]


def _of_orbax_tree(paths: list[str]) -> list[str]:
    if ORBAX_TREE not in paths and OCDBT_MANIFEST not in paths:
        return []
    own = {
        *filter(_ORBAX_FILE.fullmatch, paths),
        *_in_arrays([] if OCDBT_MANIFEST in paths else paths),
    }
    return sorted(own, key=lambda path: ("/" in path, path))


def _of_orbax_step(paths: list[str]) -> list[str]:
    trees = [
        f"{item}/{path}"
        for item, below in orbax_items(paths).items()
        for path in _of_orbax_tree(below)
    ]
    return trees and [p for p in paths if "/" not in p and _ORBAX_FILE.fullmatch(p)] + trees


def set_in(folder: Folder, names: list[str], walk: Callable[[], list[str]]) -> FileSet | None:
    """The set that a folder holds, ZeRO's aside. `walk` is called only if `names` suggest one."""
    if chunks := [name for name in names if name.endswith(".distcp")]:
        return FileSet("distcp", folder, chunks + [".metadata"] * (".metadata" in names))
    if slices := list(filter(SLICES_FILE.fullmatch, names)):
        return FileSet("slices", folder, slices)
    if ORBAX_TREE in names or OCDBT_MANIFEST in names:
        return FileSet("orbax", folder, _of_orbax_tree(walk()))
    if ORBAX_STEP in names and (paths := _of_orbax_step(walk())):
        return FileSet("orbax step", folder, paths)
    is_megatrons = "metadata.json" in names and "common.pt" in map(original_name, names)
    if is_megatrons and (paths := _in_arrays(walk())):
        return FileSet("zarr", folder, ["metadata.json", *paths])
    return None


def _latest(folder: Folder) -> FileSet | None:
    """DeepSpeed names the folder of its last save in a file."""
    with closing(folder.open("latest")) as source:
        tag = source.read(0, 256).decode(errors="replace").strip()
    with suppress(FileNotFoundError, NotADirectoryError):
        if _TAG.fullmatch(tag) and (found := _zero_in(tagged := folder.at(tag), tagged.names())):
            return found._replace(inside=tag)
    return None


def _zero_in(folder: Folder, names: list[str]) -> FileSet | None:
    if not any(map(_ZERO_FILE.fullmatch, names)):
        return None
    states = [name for name in names if name.endswith(("_states.pt", "_states.pt.hpt"))]
    return FileSet("zero", folder, states)


def find_set(folder: Folder, names: list[str], walk: Callable[[], list[str]]) -> FileSet | None:
    """The set that loading the folder gives, if it gives one."""
    if any(_CONSOLIDATED.fullmatch(name) and not SLICES_FILE.fullmatch(name) for name in names):
        return None
    if found := set_in(folder, names, walk):
        return found
    if "latest" in names and not heads_among(names):
        return _latest(folder)
    return _zero_in(folder, names)


def read_set(found: FileSet, options: LoadOptions, read: Read) -> Checkpoint:
    from hptio.folders.sets import distcp, orbax, slices, zarr, zero

    kind, folder, paths, _ = found
    if kind == "distcp":
        checkpoint = distcp.read_distcp(folder, options)
    elif kind == "zero":
        checkpoint = zero.read_zero(folder, paths, options, read)
    elif kind == "slices":
        checkpoint = slices.read_slices(folder, paths, read)
    elif kind == "zarr":
        checkpoint = zarr.read_zarr(folder, paths)
    else:
        checkpoint = orbax.read_orbax(folder, paths, is_step=kind == "orbax step")
    return with_warnings(checkpoint)
