"""Whether a file or a folder is one of these sets. Their readers are imported only if so."""

import re
from contextlib import closing, suppress
from typing import NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.choosing import heads_among
from hptio.folders.sets.external import supply_external_data
from hptio.folders.sets.inside import Read
from hptio.folders.sets.split import joined
from hptio.formats.common.external import CheckpointWithExternalData
from hptio.formats.common.options import ReadOptions
from hptio.formats.registry import with_warnings
from hptio.storage.folder import Folder

_ZERO_FILE = re.compile(r".*zero_pp_rank_\d+.*_states\.pt(\.hpt)?")
#: The whole model, as transformers' Trainer or a conversion leaves it beside the ranks' files.
_CONSOLIDATED = re.compile(
    r"(?!.*(_states\.pt|\.pkl)\.hpt$).*\.(safetensors|hpt|manifest)|(pytorch|adapter)_model.*\.bin"
)
_RANK_FILE = re.compile(r"rank-[0-9]+-[0-9a-f]+\.hpt$")
_TAG = re.compile(r"\w[\w.=+-]*")


def completed(checkpoint: Checkpoint, folder: Folder | None, read: Read) -> Checkpoint:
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
    elif checkpoint.metadata.keys() == {"save", "rank"} and _RANK_FILE.search(checkpoint.name):
        why = "this file has only one rank's pieces; name its folder, which gives whole tensors"
        checkpoint.omitted[("<other ranks>",)] = why
    return joined(checkpoint, folder, read)


class Ranks(NamedTuple):
    """The files of a distributed job's checkpoint."""

    folder: Folder
    names: list[str]
    #: Where that folder lies in the one that was asked about.
    inside: str = ""


def _latest(folder: Folder) -> Ranks | None:
    """DeepSpeed names the folder of its last save in a file."""
    with closing(folder.open("latest")) as source:
        tag = source.read(0, 256).decode(errors="replace").strip()
    with suppress(FileNotFoundError, NotADirectoryError):
        if _TAG.fullmatch(tag) and (found := _zero_in(tagged := folder.at(tag), tagged.names())):
            return found._replace(inside=tag)
    return None


def _zero_in(folder: Folder, names: list[str]) -> Ranks | None:
    if not any(map(_ZERO_FILE.fullmatch, names)):
        return None
    return Ranks(
        folder, [name for name in names if name.endswith(("_states.pt", "_states.pt.hpt"))]
    )


def find_set(folder: Folder, names: list[str]) -> Ranks | None:
    if any(map(_CONSOLIDATED.fullmatch, names)):
        return None
    if chunks := [name for name in names if name.endswith(".distcp")]:
        return Ranks(folder, [*chunks, ".metadata"])
    if "latest" in names and not heads_among(names):
        return _latest(folder)
    return _zero_in(folder, names)


def read_set(ranks: Ranks, options: ReadOptions, read: Read) -> Checkpoint:
    from hptio.folders.sets.distcp import METADATA, read_distcp
    from hptio.folders.sets.zero import read_zero

    if METADATA in ranks.names:
        return with_warnings(read_distcp(ranks.folder, options))
    return with_warnings(read_zero(ranks.folder, ranks.names, options, read))
