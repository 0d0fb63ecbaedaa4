"""From a tree to the files of a destination."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Never

from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import tensors_of
from hptio.errors import warn
from hptio.folders.bases import linked_base, unless_saved
from hptio.folders.destination import Destination
from hptio.folders.index import ShardIndex
from hptio.folders.splitting import split
from hptio.folders.transaction import Transaction
from hptio.formats.common.content import Content
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink, publish


class _AcceptedError(Exception):
    """A format made its checks and began to write."""


class _Nowhere:
    def write(self, data: object) -> Never:
        raise _AcceptedError


def opened_base(dest: Destination) -> AbstractContextManager[BaseLink | None]:
    if dest.options.base is None:
        return nullcontext()
    return linked_base(dest.options.base, dest.home, dest.options.storage_options)


def _announce(
    change: Transaction | None, dest: Destination, names: list[str], base: BaseLink | None
) -> None:
    if change:
        change.kept[dest.inside] |= dest.kept
        if base:
            change.add_base([dest.path(name) for name in names], base)


def _check(change: Transaction | None, dest: Destination, names: list[str]) -> None:
    if change:
        change.check(map(dest.path, names))


def check_destination(dest: Destination, base: BaseLink | None) -> None:
    """Raise what a write would, for one whose files are not known yet."""
    _announce(change := dest.transaction(), dest, [dest.whole_name], base)
    _check(change, dest, [dest.whole_name])


def _new_file(
    change: Transaction | None, dest: Destination, name: str
) -> AbstractContextManager[Sink]:
    if change is None:
        assert dest.stream is not None
        return publish(dest.stream, durable=dest.options.durable)
    if dest.folder is None:
        return change.only_file(name, dest.limits)
    return change.new_file(dest.path(name), limits=dest.limits)


@contextmanager
def single_file(dest: Destination) -> Iterator[Sink]:
    """The sink of a checkpoint that has neither shards nor a base."""
    with dest.transaction() or nullcontext() as change:
        _check(change, dest, [dest.whole_name])
        with _new_file(change, dest, dest.whole_name) as sink:
            yield sink


def _files(
    content: Content, dest: Destination, change: Transaction | None
) -> tuple[dict[str, Content], dict[str, ShardIndex]]:
    if dest.folder is None or change is None:
        return {dest.name: content}, {}
    return split(content, dest.model, dest.format, dest.limit, change.shard_name)


def dry_run(content: Content, dest: Destination, change: Transaction | None) -> list[str]:
    """Raise and warn as `write` would before its first byte. Returns the files' names."""
    files, index = _files(content, dest, change)
    with opened_base(dest) as base:
        _announce(change, dest, [*files, *index], base)
    _check(change, dest, [*files, *index])
    for part in files.values():
        with suppress(_AcceptedError):
            dest.format.write(part, Sink(_Nowhere()), Workers(1))
    return [*files, *index]


def write(
    content: Content, dest: Destination, workers: Workers, change: Transaction | None = None
) -> dict[str, int]:
    """Write a checkpoint, as a part of `change` if that is given. Returns its files' sizes."""
    with ExitStack() as stack:
        base = content.base or stack.enter_context(opened_base(dest))
        change = change or stack.enter_context(dest.transaction() or nullcontext())
        if base:
            content = replace(content, base=unless_saved(content.root, base))
        files, index = _files(content, dest, change)
        _announce(change, dest, [*files, *index], base)
        # The commit checks too, so this only saves the work of a write that will be refused.
        if not content.settings or sum([each.nbytes for each in content.settings]) > MIB:
            _check(change, dest, [*files, *index])
        sizes, trailers = {}, {}
        for name, part in files.items():
            with _new_file(change, dest, name) as sink:
                trailers[name] = dest.format.write(part, sink, workers).hex()
            sizes[name] = sink.position
        if content.base and not content.base.has_counterparts and tensors_of(content.root):
            warn(f"no tensor has a counterpart in {content.base.name}, so all are whole")
        for name, fields in index.items():
            with _new_file(change, dest, name) as sink:
                sink.write(
                    fields._replace(trailers=trailers if dest.format is HPT else {}).encode()
                )
            sizes[name] = sink.position
        return sizes
