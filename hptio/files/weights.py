"""Which of a folder's files are its weights."""

import re

from hptio.errors import FormatError, listing
from hptio.files.names import INDEX_SUFFIX, MANIFEST, RANK_FILE
from hptio.formats.registry import HPT, SAFETENSORS, SUFFIXES
from hptio.storage.folder import Folder
from hptio.storage.source import Source

_PREFERRED = (HPT.suffix, SAFETENSORS.suffix)
_SHARD = re.compile(r"-\d+-of-\d+\.\w+$")
_TORCH_WEIGHTS = re.compile(r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?")
# What transformers' Trainer and Accelerate leave beside the weights.
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.(bin|pt|pth)"
)


def _ending(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    return [name for name in names if name.lower().removesuffix(INDEX_SUFFIX).endswith(suffixes)]


def weights_in(folder: Folder) -> list[str]:
    """The files that each stand for a checkpoint: single files, indexes and manifests.

    safetensors, .hpt and ranks hide every other format, and `pytorch_model.bin` hides the rest.
    """
    present = [n for n in folder.names() if not (n.startswith(".") or RANK_FILE.fullmatch(n))]
    names = _ending(present, SUFFIXES)
    names = (
        _ending(names, _PREFERRED) + [name for name in present if name == MANIFEST]
        or [name for name in names if _TORCH_WEIGHTS.fullmatch(name)]
        or [name for name in names if not _TRAINING_STATE.fullmatch(name)]
    )
    indexes = [name for name in names if name.lower().endswith(INDEX_SUFFIX)]
    files = [name for name in names if name not in indexes]
    return indexes + [name for name in files if not (indexes and _SHARD.search(name))]


def open_weights(folder: Folder) -> Source:
    names = weights_in(folder)
    if not names and any(map(RANK_FILE.fullmatch, folder.names())):
        raise FormatError(
            f"{folder.name} holds the files of ranks but no {MANIFEST}: its save never finished, "
            "or this copy is incomplete"
        )
    if not names:
        raise FormatError(f"{folder.name} holds no weights: expected one of {' '.join(SUFFIXES)}")
    if len(names) > 1:
        raise FormatError(
            listing(f"{folder.name} holds several checkpoints; name one", list(map(repr, names)))
        )
    if _SHARD.search(names[0]) and not re.search(r"-of-0*1\.", names[0]):
        raise FormatError(
            f"{folder.name} holds the shard {names[0]!r} but no index; download the rest"
        )
    return folder.open(names[0])
