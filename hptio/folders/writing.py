"""Writing a tree to a destination: as one file, or as shards with the Hub's names and index."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Never

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import dict_like, leaves, tensors_of
from hptio.errors import warn
from hptio.folders.bases import linked_base, without_saved_tensors
from hptio.folders.destination import Destination
from hptio.folders.index import ShardIndex
from hptio.folders.names import ModelName
from hptio.folders.transaction import Transaction
from hptio.formats.common.writing import Content, flatten
from hptio.formats.outline import flatten_with_outline
from hptio.formats.registry import HPT, Format
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import publish
from hptio.storage.publish.sinks import Sink


def _shard_numbers(tensors: list[StoredTensor], limit: int, keeps_ties: bool) -> list[int]:
    """The shard of each tensor. They fill in order, and a tensor over the limit is by itself."""
    numbers, number, held = [], 0, 0
    placed: dict[StoredTensor, int] = {}
    for tensor in tensors:
        if not (keeps_ties and tensor in placed):
            if held and tensor.nbytes and held + tensor.nbytes > limit:
                number, held = number + 1, 0
            placed[tensor], held = number, held + tensor.nbytes
        numbers.append(placed[tensor])
    return numbers


def _split(
    content: Content,
    model: ModelName,
    format: Format,
    limit: int | None,
    rename: Callable[[str], str],
) -> tuple[dict[str, Content], dict[str, ShardIndex]]:
    """The shards and the index, by name. What fits one file keeps its tree, and has no index."""
    root, keeps_ties = content.root, format.keeps_ties
    found = [leaf for _, leaf in leaves(root) if isinstance(leaf, StoredTensor)]
    if not (content.shards or (limit and any(_shard_numbers(found, limit, keeps_ties)))):
        return {model.file(format): content}, {}
    if format.holds_metadata:
        content = flatten_with_outline(content, "a sharded checkpoint")
    tensors = flatten(content.root, "a sharded checkpoint", content.allow)
    if content.shards:
        numbers = [content.shards.get(name, 0) for name in tensors]
    else:
        numbers = _shard_numbers(list(tensors.values()), limit or 0, keeps_ties)
    last = max(numbers)
    weight_map = {
        name: rename(model.shard(format, number + 1, last + 1))
        for name, number in zip(tensors, numbers, strict=True)
    }
    kind = root if hasattr(root, "_metadata") else {}
    shards = {file: dict_like(kind, ()) for file in dict.fromkeys(weight_map.values())}
    for name, file in weight_map.items():
        shards[file][name] = tensors[name]
    stored = set(tensors.values()) if keeps_ties else tensors.values()
    index = ShardIndex(weight_map, {}, {"metadata": {"total_size": sum(t.nbytes for t in stored)}})
    files = {
        file: replace(content, root=shard, safetensors_header=None)
        for file, shard in shards.items()
    }
    return files, {model.index_file(format): index}


class _WriteStartedError(Exception):
    """Ends a dry run: the format has made its checks, and has begun to write."""


class _NoFile:
    """The file object of a dry run."""

    def write(self, data: object) -> Never:
        raise _WriteStartedError


def opened_base(dest: Destination) -> AbstractContextManager[BaseLink | None]:
    """Open the base that the destination's options name, if they name one."""
    if dest.options.base is None:
        return nullcontext()
    return linked_base(dest.options.base, dest.home, dest.options.storage_options)


def _register(
    change: Transaction, dest: Destination, names: list[str], base: BaseLink | None
) -> list[str]:
    """Tell a transaction what the files of these names keep and need. Returns their paths."""
    paths = [dest.path(name) for name in names]
    change.kept[dest.inside] |= dest.kept
    if base:
        change.add_base(paths, base)
    return paths


def _new_file(
    change: Transaction | None, dest: Destination, name: str
) -> AbstractContextManager[Sink]:
    if change is None:
        assert dest.stream is not None
        return publish(dest.stream, durable=dest.options.durable)
    return change.new_file(dest.path(name), limits=dest.limits)


def check_destination(dest: Destination, base: BaseLink | None) -> None:
    """Raise if the destination would refuse a write, before the write's files are known."""
    if change := dest.transaction():
        change.check(_register(change, dest, [dest.whole_name], base))


@contextmanager
def single_file(dest: Destination) -> Iterator[Sink]:
    """The sink of a checkpoint that has neither shards nor a base."""
    with dest.transaction() or nullcontext() as change:
        if change:
            change.check([dest.path(dest.whole_name)])
        with _new_file(change, dest, dest.whole_name) as sink:
            yield sink


def _files_to_write(
    content: Content, dest: Destination, change: Transaction | None
) -> tuple[dict[str, Content], dict[str, ShardIndex]]:
    if dest.folder is None or change is None:
        return {dest.name: content}, {}
    return _split(content, dest.model, dest.format, dest.limit, change.shard_name)


def dry_run(content: Content, dest: Destination, change: Transaction | None) -> list[str]:
    """Raise and warn as `write` would before its first byte. Returns the files' names."""
    files, index = _files_to_write(content, dest, change)
    with opened_base(dest) as base:
        paths = _register(change, dest, [*files, *index], base) if change else []
    if change:
        change.check(paths)
    for part in files.values():
        with suppress(_WriteStartedError):
            dest.format.write(part, Sink(_NoFile()), Workers(1))
    return [*files, *index]


def write(
    content: Content, dest: Destination, workers: Workers, change: Transaction | None = None
) -> dict[str, int]:
    """Write a checkpoint, as a part of `change` if that is given. Returns its files' sizes."""
    with ExitStack() as stack:
        base = content.base or stack.enter_context(opened_base(dest))
        change = change or stack.enter_context(dest.transaction() or nullcontext())
        if base:
            content = replace(content, base=without_saved_tensors(content.root, base))
        files, index = _files_to_write(content, dest, change)
        if change:
            paths = _register(change, dest, [*files, *index], base)
            # The commit checks too, so this only saves the work of a write that will be refused.
            if not content.settings or sum([each.nbytes for each in content.settings]) > MIB:
                change.check(paths)
        sizes, trailers = {}, {}
        for name, part in files.items():
            with _new_file(change, dest, name) as sink:
                trailers[name] = dest.format.write(part, sink, workers).hex()
            sizes[name] = sink.position
        if content.base and not content.base.has_counterparts and tensors_of(content.root):
            warn(f"no tensor has a counterpart in {content.base.name}, so all are whole")
        for name, fields in index.items():
            if dest.format is HPT:
                fields = fields._replace(trailers=trailers)
            with _new_file(change, dest, name) as sink:
                sink.write(fields.encode())
            sizes[name] = sink.position
        return sizes
