"""From whatever names a checkpoint to a `Checkpoint`."""

import re
from contextlib import closing
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import tensors_of
from hptio.errors import FormatError, listing
from hptio.formats.registry import FORMATS, HEAD_BYTES, detect
from hptio.formats.shards import INDEX_SUFFIX, read_sharded
from hptio.runtime.collector import collector_paused
from hptio.storage.folder import Folder, Src, locate
from hptio.storage.source import Source
from hptio.tensor.frameworks import Framework, check_framework

_SUFFIXES = tuple(format.suffix for format in FORMATS.values())
_SHARD = re.compile(r"-\d+-of-\d+\.\w+$")


def weights_in(folder: Folder) -> list[str]:
    """The files that each stand for a checkpoint: single files, and indexes in place of shards."""
    names = [name for name in folder.names() if not name.startswith(".")]
    indexes = [
        name for name in names if name.lower().endswith(tuple(s + INDEX_SUFFIX for s in _SUFFIXES))
    ]
    files = [name for name in names if name.lower().endswith(_SUFFIXES)]
    return indexes + [name for name in files if not (indexes and _SHARD.search(name))]


def _open_weights(folder: Folder) -> Source:
    names = weights_in(folder)
    if not names:
        raise FormatError(f"{folder.name} holds no {' or '.join(_SUFFIXES)} file")
    if len(names) > 1:
        raise FormatError(
            listing(f"{folder.name} holds several checkpoints; name one", list(map(repr, names)))
        )
    if _SHARD.search(names[0]) and not re.search(r"-of-0*1\.", names[0]):
        raise FormatError(
            f"{folder.name} holds the shard {names[0]!r} but no index; download the rest"
        )
    return folder.open(names[0])


def _read_file(source: Source, verify: bool) -> Checkpoint:
    try:
        with collector_paused():
            return detect(source, source.read(0, HEAD_BYTES)).read(source, verify)
    except BaseException:
        source.close()
        raise


def open_checkpoint(src: Src, *, verify: bool = True) -> Checkpoint:
    source, folder = locate(src)
    if source is None:
        assert folder is not None
        source = _open_weights(folder)
    if folder and source.name.lower().endswith(".json"):
        with closing(source):
            checkpoint = read_sharded(source, folder, partial(_read_file, verify=verify))
    else:
        checkpoint = _read_file(source, verify)
    checkpoint._folder = folder
    return checkpoint


def open(src: Src, *, framework: Framework | None = None) -> Checkpoint:
    """Open a checkpoint of any format without reading its tensors.

    with hptio.open("net.hpt") as ckpt:
        rows = ckpt["layers.0.weight"][100:200]
    """
    check_framework(framework)
    checkpoint = open_checkpoint(src)
    if framework:
        for tensor in tensors_of(checkpoint._root):
            tensor.framework = framework
    return checkpoint
