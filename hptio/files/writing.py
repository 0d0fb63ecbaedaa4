"""From a tree to the files of a destination."""

import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Never

from hptio.checkpoint.lineage import BaseLink
from hptio.files.bases import linked_base
from hptio.files.destination import Destination
from hptio.files.model_folder import check_rivals, new_model, with_fresh_names
from hptio.files.splitting import model_name, split
from hptio.formats.common.content import Content
from hptio.formats.hpt.delta import check_matches
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers
from hptio.storage.folder import Folder, RemoteFolder
from hptio.storage.publish.file import Sink, publish


class _AcceptedError(Exception):
    """A format made its checks and began to write."""


class _Nowhere:
    def write(self, data: object) -> Never:
        raise _AcceptedError


def opened_base(dest: Destination) -> AbstractContextManager[BaseLink | None]:
    if dest.options.base is None:
        return nullcontext()
    return linked_base(dest.options.base, dest.footprint(), dest.options.storage_options)


@contextmanager
def single_file(dest: Destination) -> Iterator[Sink]:
    name, durable = model_name(dest.format), dest.options.durable
    if dest.folder is not None:
        with new_model(dest.folder, [name], dest.format, durable) as new, new(name) as sink:
            yield sink
    elif dest.stream is not None:
        with publish(dest.stream, durable=durable) as sink:
            yield sink
    elif dest.home is not None:
        with dest.home.new_file(dest.name, durable) as sink:
            yield sink


def _files(content: Content, dest: Destination) -> tuple[dict[str, Content], dict[str, Any]]:
    if dest.folder is None:
        return {dest.name: content}, {}
    shards, index = split(content, dest.format, dest.limit)
    is_remote = isinstance(dest.folder, RemoteFolder)
    return with_fresh_names(shards, index) if is_remote and index else (shards, index)


def rehearse(content: Content, dest: Destination) -> list[str]:
    """Raise and warn as `write` would before its first byte. Returns the files' names."""
    files, index = _files(content, dest)
    if dest.folder is not None:
        check_rivals(dest.folder, [*files, *index])
    with opened_base(dest) as base:
        check_matches(content.root, base)
    for part in files.values():
        with suppress(_AcceptedError):
            dest.format.write(part, Sink(_Nowhere()), Workers(1))
    return [*files, *index]


def write(
    content: Content,
    dest: Destination,
    workers: Workers,
    companions: Iterable[tuple[Folder, str]] = (),
) -> dict[str, int]:
    """Returns the sizes of the files that make up the checkpoint. `companions` are copied."""
    with nullcontext(content.base) if content.base else opened_base(dest) as base:
        check_matches(content.root, base)
        files, index = _files(replace(content, base=base), dest)
        if dest.folder is None:
            with single_file(dest) as sink:
                dest.format.write(files[dest.name], sink, workers)
            return {dest.name: sink.position}
        sizes, trailers = {}, {}
        with new_model(dest.folder, [*files, *index], dest.format, dest.options.durable) as new:
            for origin, name in companions:
                with closing(origin.open(name)) as source, new(name) as sink:
                    sink.copy(source)
            for name, part in files.items():
                with new(name) as sink:
                    trailers[name] = dest.format.write(part, sink, workers).hex()
                sizes[name] = sink.position
            for name, fields in index.items():
                if dest.format is HPT:
                    fields["trailers"] = trailers
                with new(name) as sink:
                    sink.write(json.dumps(fields, indent=2).encode() + b"\n")
                sizes[name] = sink.position
        return sizes
