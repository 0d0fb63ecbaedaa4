"""Copies one file of a tree, so that the copy opens without the files that stay behind."""

import os
import posixpath
from contextlib import closing, suppress
from dataclasses import replace

from hptio.checkpoint import Checkpoint
from hptio.compress.settings import Inherited
from hptio.errors import HptioError, warn
from hptio.folders.names import parse
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.formats.common.content import Content
from hptio.formats.packing import Packing, packable_format
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers
from hptio.storage.folder import FileIn, Folder, locate
from hptio.storage.publish.file import Sink


def _copy_bytes(origin: Folder, path: str, sink: Sink) -> None:
    with closing(origin.open(path)) as source:
        sink.copy(source)
        if (descriptor := source.descriptor) is not None and sink.preview:
            runnable = os.fstat(descriptor).st_mode & 0o111
            with suppress(OSError):
                os.chmod(sink.preview, os.stat(sink.preview).st_mode | runnable)


def _open_hpt(origin: Folder, path: str) -> Checkpoint | None:
    file = parse(posixpath.basename(path))
    # An index has the trailers of its .hpt shards, which must stay as they are.
    if path.lower().endswith(HPT.suffix) and not (
        file and file.kind == "shard" and not file.is_packed
    ):
        with suppress(HptioError):
            return open_packed(locate(FileIn(origin, path)), LoadOptions(), lambda _: None)
    return None


def _store_whole(delta: Checkpoint, sink: Sink, workers: Workers) -> None:
    if (envelope := delta.envelope) and (format := packable_format(envelope.original)):
        Packing.of(envelope.original, format).write(
            sink,
            workers,
            Inherited().settings,
            lambda new: replace(envelope, original=new, copied={}),
        )
    else:
        header = delta.safetensors_header
        HPT.write(Content(delta.root, delta.metadata, safetensors_header=header), sink, workers)


def copy_file(origin: Folder, path: str, sink: Sink, workers: Workers) -> None:
    """A delta, or a packed file that shares tensors with another, is stored whole."""
    if (found := _open_hpt(origin, path)) is not None:
        with found:
            links, siblings = found.lineage.links, found.lineage.siblings
            if not all(link.is_open for link in links):
                warn(f"{found.name} is a delta whose base cannot be opened, and is copied as it is")
            elif links or any(sibling.location for sibling in siblings):
                _store_whole(found, sink, workers)
                return
    _copy_bytes(origin, path, sink)
