"""From a tree to the files of a destination."""

import os
import posixpath
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Never

from hptio.checkpoint.lineage import BaseLink
from hptio.errors import warn
from hptio.folders.bases import linked_base
from hptio.folders.destination import Destination
from hptio.folders.names import with_save_id
from hptio.folders.splitting import encoded_index, split, with_shards_renamed
from hptio.folders.staging import NewModel, Staging, staging
from hptio.formats.common.content import Content
from hptio.formats.hpt.delta import check_matches
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers
from hptio.storage.folder import RemoteFolder
from hptio.storage.publish.file import Sink, publish
from hptio.storage.remote.publishing import NewFile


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
def _new_model(
    dest: Destination,
    names: list[str],
    shared: Staging | None = None,
    expected: Collection[str] = (),
) -> Iterator[NewFile]:
    """The files that are made inside take the old model's place together."""
    assert dest.folder is not None
    if foreign := ", ".join(dest.slot.check(names, expected)):
        warn(f"the new model in {dest.folder.name} replaces one of another format: {foreign}")
    with ExitStack() as stack:
        new = shared or stack.enter_context(
            staging(dest.folder, dest.options.durable, dest.replace)
        )
        new.announce(NewModel(dest.inside, dest.slot, names))
        yield lambda name: new.new_file(posixpath.join(dest.inside, name))


@contextmanager
def single_file(dest: Destination) -> Iterator[Sink]:
    name, durable = dest.model.file(dest.format), dest.options.durable
    if dest.folder is not None:
        with _new_model(dest, [name]) as new, new(name) as sink:
            yield sink
    elif dest.stream is not None:
        with publish(dest.stream, durable=durable) as sink:
            yield sink
    elif dest.home is not None:
        with dest.home.new_file(dest.name, durable, dest.replace) as sink:
            yield sink


def _files(content: Content, dest: Destination) -> tuple[dict[str, Content], dict[str, Any]]:
    if dest.folder is None:
        return {dest.name: content}, {}
    shards, index = split(content, dest.model, dest.format, dest.limit)
    if not (index and isinstance(dest.folder, RemoteFolder)):
        return shards, index
    # No remote shard is ever overwritten, so an index can only name those of its own save.
    save_id = os.urandom(8).hex()
    fresh = {name: with_save_id(name, save_id) for name in shards}
    return (
        {fresh[name]: shard for name, shard in shards.items()},
        {name: with_shards_renamed(fields, fresh) for name, fields in index.items()},
    )


def rehearse(content: Content, dest: Destination, expected: Collection[str] = ()) -> list[str]:
    """Raise and warn as `write` would before its first byte. Returns the files' names."""
    files, index = _files(content, dest)
    if dest.folder is not None:
        dest.slot.check([*files, *index], expected)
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
    shared: Staging | None = None,
    expected: Collection[str] = (),
) -> dict[str, int]:
    """Returns the sizes of the files that make up the checkpoint.

    A folder's files join `shared`, if there is one. `expected` is as for `Slot.check`.
    """
    with nullcontext(content.base) if content.base else opened_base(dest) as base:
        check_matches(content.root, base)
        files, index = _files(replace(content, base=base), dest)
        if dest.folder is None:
            with single_file(dest) as sink:
                dest.format.write(files[dest.name], sink, workers)
            return {dest.name: sink.position}
        sizes, trailers = {}, {}
        with _new_model(dest, [*files, *index], shared, expected) as new:
            for name, part in files.items():
                with new(name) as sink:
                    trailers[name] = dest.format.write(part, sink, workers).hex()
                sizes[name] = sink.position
            for name, fields in index.items():
                if dest.format is HPT:
                    fields["trailers"] = trailers
                with new(name) as sink:
                    sink.write(encoded_index(fields))
                sizes[name] = sink.position
        return sizes
