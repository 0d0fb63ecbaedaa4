"""Recognising the multi-file checkpoints that are opened by their folder.

Their readers are imported only once one is found.
"""

import posixpath
import re
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Literal, NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.folders.choosing import ReadFile, entry_files_among
from hptio.folders.names import (
    OCDBT_MANIFEST,
    ORBAX_STEP,
    ORBAX_TREE,
    SLICES_FILE,
    ZARR_CHUNK,
    ZARR_HEADERS,
    enclosing_folder,
    orbax_items,
)
from hptio.folders.options import LoadOptions
from hptio.folders.packed import original_name
from hptio.formats.registry import warn_of_notices
from hptio.storage.folder import Folder

_ZERO_FILE = re.compile(r".*zero_pp_rank_\d+.*_states\.pt(\.hpt)?")
#: The whole model, as transformers' Trainer or a conversion leaves it beside the ranks' files.
_CONSOLIDATED = re.compile(
    r"(?!.*(_states\.pt|\.pkl|common\.pt)\.hpt$).*\.(safetensors|hpt|manifest)"
    r"|(pytorch|adapter)_model.*\.bin"
)
_TAG = re.compile(r"\w[\w.=+-]*")
#: What Orbax writes for a tree, other than plain zarr arrays.
_ORBAX_FILE = re.compile(
    r"_(CHECKPOINT_)?METADATA|_sharding|_strings\.json|commit_success\.txt|(orbax\.)?checkpoint"
    r"|manifest\.ocdbt|(d|array_metadatas|ocdbt\.process_\w+)/.*"
)


class MultiFile(NamedTuple):
    """The files of a checkpoint that is opened by its folder."""

    kind: Literal["distcp", "zero", "slices", "zarr", "orbax", "orbax step"]
    folder: Folder
    #: The paths of its files in `folder`. The first lies directly in it.
    paths: list[str]
    #: Where that folder lies in the one that was asked about.
    inside: str = ""


def _zarr_files(paths: list[str]) -> list[str]:
    """The paths that lie in a zarr array's folder, and chunks whose array has lost its header."""
    arrays = {home for home, name in map(posixpath.split, paths) if name in ZARR_HEADERS}
    return [path for path in paths if enclosing_folder(path, arrays) or ZARR_CHUNK.fullmatch(path)]


def _orbax_tree_files(paths: list[str]) -> list[str]:
    if ORBAX_TREE not in paths and OCDBT_MANIFEST not in paths:
        return []
    own = {
        *filter(_ORBAX_FILE.fullmatch, paths),
        *_zarr_files([] if OCDBT_MANIFEST in paths else paths),
    }
    return sorted(own, key=lambda path: ("/" in path, path))


def _orbax_step_files(paths: list[str]) -> list[str]:
    trees = [
        f"{item}/{path}"
        for item, below in orbax_items(paths).items()
        for path in _orbax_tree_files(below)
    ]
    return trees and [p for p in paths if "/" not in p and _ORBAX_FILE.fullmatch(p)] + trees


def multifile_in(
    folder: Folder, names: list[str], walk: Callable[[], list[str]]
) -> MultiFile | None:
    """The multi-file checkpoint in a folder, other than ZeRO's, even if a load would pass it over.

    `walk` lists the whole tree, and is called only if `names` suggest that there is one.
    """
    if chunks := [name for name in names if name.endswith(".distcp")]:
        metadata = [".metadata"] if ".metadata" in names else []
        return MultiFile("distcp", folder, chunks + metadata)
    if slices := list(filter(SLICES_FILE.fullmatch, names)):
        return MultiFile("slices", folder, slices)
    if ORBAX_TREE in names or OCDBT_MANIFEST in names:
        return MultiFile("orbax", folder, _orbax_tree_files(walk()))
    if ORBAX_STEP in names and (paths := _orbax_step_files(walk())):
        return MultiFile("orbax step", folder, paths)
    is_megatrons = "metadata.json" in names and "common.pt" in map(original_name, names)
    if is_megatrons and (paths := _zarr_files(walk())):
        return MultiFile("zarr", folder, ["metadata.json", *paths])
    return None


def _latest_zero(folder: Folder) -> MultiFile | None:
    """The ZeRO checkpoint in the subfolder that DeepSpeed's file `latest` names."""
    with closing(folder.open("latest")) as source:
        tag = source.read(0, 256).decode(errors="replace").strip()
    if not _TAG.fullmatch(tag):
        return None
    with suppress(FileNotFoundError, NotADirectoryError):
        tagged = folder.at(tag)
        if found := _zero_in(tagged, tagged.names()):
            return found._replace(inside=tag)
    return None


def _zero_in(folder: Folder, names: list[str]) -> MultiFile | None:
    if not any(map(_ZERO_FILE.fullmatch, names)):
        return None
    states = [name for name in names if name.endswith(("_states.pt", "_states.pt.hpt"))]
    return MultiFile("zero", folder, states)


def multifile_to_load(
    folder: Folder, names: list[str], walk: Callable[[], list[str]]
) -> MultiFile | None:
    """The multi-file checkpoint that a load of the folder gives. A whole model beside it wins."""
    if any(_CONSOLIDATED.fullmatch(name) and not SLICES_FILE.fullmatch(name) for name in names):
        return None
    if found := multifile_in(folder, names, walk):
        return found
    if "latest" in names and not entry_files_among(names):
        return _latest_zero(folder)
    return _zero_in(folder, names)


def read_multifile(found: MultiFile, options: LoadOptions, read: ReadFile) -> Checkpoint:
    """Read a multi-file checkpoint, by the reader for its kind."""
    from hptio.folders.multifile import distcp, orbax, zarr, zero

    kind, folder, paths, _ = found
    if kind == "distcp":
        checkpoint = distcp.read_distcp(folder, options)
    elif kind == "zero":
        checkpoint = zero.read_zero(folder, paths, options, read)
    elif kind == "slices":
        checkpoint = distcp.read_slices(folder, paths, read)
    elif kind == "zarr":
        checkpoint = zarr.read_zarr(folder, paths)
    else:
        checkpoint = orbax.read_orbax(folder, paths, is_step=kind == "orbax step")
    return warn_of_notices(checkpoint)
