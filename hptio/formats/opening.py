"""From whatever names a checkpoint to a `Checkpoint`."""

import re
from contextlib import closing
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import tensors_of
from hptio.errors import FormatError, listing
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
    """The files that each stand for a checkpoint: single files, and indexes in place of shards.

    safetensors and .hpt hide every other format, and `pytorch_model.bin` hides the rest.
    """
    names = _ending([name for name in folder.names() if not name.startswith(".")], _SUFFIXES)
    names = (
        _ending(names, _PREFERRED)
        or [name for name in names if _TORCH_WEIGHTS.fullmatch(name)]
        or [name for name in names if not _TRAINING_STATE.fullmatch(name)]
    )
    indexes = [name for name in names if name.lower().endswith(INDEX_SUFFIX)]
    files = [name for name in names if name not in indexes]
    return indexes + [name for name in files if not (indexes and _SHARD.search(name))]


def _open_weights(folder: Folder) -> Source:
    names = weights_in(folder)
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


def _read_file(source: Source, verify: bool, dequantize: bool) -> Checkpoint:
    try:
        with collector_paused():
            format = detect(source, source.read(0, HEAD_BYTES))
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
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """With `dequantize`, the quantised tensors of a GGUF file read as float32."""
    read = partial(_read_file, verify=verify, dequantize=dequantize)
    source, folder = locate(src, storage_options)
    if source is None:
        assert folder is not None
        source = _open_weights(folder)
    if folder and source.name.lower().endswith(".json"):
        with closing(source):
            checkpoint = read_sharded(source, folder, read)
    else:
        checkpoint = read(source)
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
