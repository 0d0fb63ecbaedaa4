"""From whatever names a checkpoint to a `Checkpoint`."""

import re
from contextlib import closing
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import tensors_of
from hptio.errors import FormatError, listing
from hptio.formats.ranks.manifest import MANIFEST, RANK_FILE
from hptio.formats.ranks.reader import is_manifest, read_ranks
from hptio.formats.registry import (
    DEQUANTISED_GGUF,
    GGUF,
    HEAD_BYTES,
    HPT,
    READABLE,
    SAFETENSORS,
    detect,
)
from hptio.formats.shards import INDEX_SUFFIX, read_sharded
from hptio.runtime.collector import collector_paused
from hptio.storage.folder import Folder, Src, StorageOptions, locate
from hptio.storage.source import Source
from hptio.tensor.frameworks import Framework, check_framework

_SUFFIXES = tuple(suffix for format in READABLE for suffix in format.suffixes)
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
    names = _ending(present, _SUFFIXES)
    names = (
        _ending(names, _PREFERRED) + [name for name in present if name == MANIFEST]
        or [name for name in names if _TORCH_WEIGHTS.fullmatch(name)]
        or [name for name in names if not _TRAINING_STATE.fullmatch(name)]
    )
    indexes = [name for name in names if name.lower().endswith(INDEX_SUFFIX)]
    files = [name for name in names if name not in indexes]
    return indexes + [name for name in files if not (indexes and _SHARD.search(name))]


def _open_weights(folder: Folder) -> Source:
    names = weights_in(folder)
    if not names and any(map(RANK_FILE.fullmatch, folder.names())):
        raise FormatError(
            f"{folder.name} holds the files of ranks but no {MANIFEST}: its save never finished, "
            "or this copy is incomplete"
        )
    if not names:
        raise FormatError(f"{folder.name} holds no weights: expected one of {' '.join(_SUFFIXES)}")
    if len(names) > 1:
        raise FormatError(
            listing(f"{folder.name} holds several checkpoints; name one", list(map(repr, names)))
        )
    if _SHARD.search(names[0]) and not re.search(r"-of-0*1\.", names[0]):
        raise FormatError(
            f"{folder.name} holds the shard {names[0]!r} but no index; download the rest"
        )
    return folder.open(names[0])


def _read_file(
    source: Source, folder: Folder | None = None, *, verify: bool, dequantize: bool, lazy: bool
) -> Checkpoint:
    try:
        with collector_paused():
            head = source.read(0, HEAD_BYTES)
            if is_manifest(source, head):
                return read_ranks(source, folder, verify, lazy)
            format = detect(source, head)
            if dequantize and format is GGUF:
                format = DEQUANTISED_GGUF
            return format.read(source, verify)
    except BaseException:
        source.close()
        raise


def open_checkpoint(
    src: Src,
    *,
    verify: bool = True,
    dequantize: bool = False,
    lazy: bool = False,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """With `dequantize`, the quantised tensors of a GGUF file read as float32.

    With `lazy`, the file of a rank is opened only once a read needs it.
    """
    read = partial(_read_file, verify=verify, dequantize=dequantize, lazy=lazy)
    source, folder = locate(src, storage_options)
    if source is None:
        assert folder is not None
        source = _open_weights(folder)
    if folder and source.name.lower().endswith(".json"):
        with closing(source):
            checkpoint = read_sharded(source, folder, read)
    else:
        checkpoint = read(source, folder)
    checkpoint._folder = folder
    return checkpoint


def open(
    src: Src, *, framework: Framework | None = None, storage_options: StorageOptions = None
) -> Checkpoint:
    """Open a checkpoint of any format without reading its tensors.

    with hptio.open("net.hpt") as ckpt:
        rows = ckpt["layers.0.weight"][100:200]
    """
    check_framework(framework)
    checkpoint = open_checkpoint(src, storage_options=storage_options)
    if framework:
        for tensor in tensors_of(checkpoint._root):
            tensor.framework = framework
    return checkpoint
