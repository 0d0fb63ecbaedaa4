"""Reading a checkpoint whose shards are listed in the Hub's JSON index."""

import errno
import os
import posixpath
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing
from functools import partial

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.stored import UnreadableTensor
from hptio.checkpoint.tree import Node, dotted, leaves
from hptio.errors import CorruptError, FormatError, HptioError, format_list, warn
from hptio.folders.index import ShardIndex
from hptio.folders.multifile.parts import joined_lineage
from hptio.folders.packed import open_or_packed
from hptio.formats.hpt.framing import END_MAGIC, read_trailer
from hptio.runtime.workers import run_into_future
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder
from hptio.storage.prefetch import IN_FLIGHT, in_background
from hptio.storage.source import Source

_MOST_ATTEMPTS = 10
_NO_SUCH_FILE = (errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)

_ReadShard = Callable[[Source, Folder], Checkpoint]


def _plain_values(index: Source, shards: Iterable[Checkpoint]) -> dict[str, Node]:
    """The shards' values other than tensors, by dotted name. Only other programs put any there."""
    found: dict[str, Node] = {}
    for shard in shards:
        for path, leaf in () if shard.is_flat else leaves(shard.root):
            if leaf is None or isinstance(leaf, StoredTensor):
                continue
            if repr(found.setdefault(name := dotted(path), leaf)) != repr(leaf):
                raise FormatError(f"the shards of {index.name} disagree on {name!r}; name one")
    return found


def _as_state_dict(tensors: dict[str, Node], shards: Iterable[Checkpoint]) -> Node:
    """The tensors, with the shards' `_metadata` if they are torch state dicts that have some."""
    parts = [getattr(shard.root, "_metadata", None) for shard in shards]
    metadata = OrderedDict(
        item for part in parts if isinstance(part, dict) for item in part.items()
    )
    if not metadata:
        return tensors
    state = OrderedDict(tensors)
    state._metadata = metadata  # type: ignore[attr-defined]
    return state


def _open_shard(
    index: Source, folder: Folder, read: _ReadShard, trailers: dict[str, str], name: str
) -> Checkpoint:
    """Open a shard, and check that it is the one that the index was saved with."""
    try:
        source = open_or_packed(folder.open, name)
    except OSError as error:
        if error.errno not in _NO_SUCH_FILE and not isinstance(error, FileNotFoundError):
            raise
        raise CorruptError(
            f"{index.name} names the shard {name!r}, which is missing; download it"
        ) from error
    with ExitStack() as failing:
        inner = posixpath.dirname(name)
        shard = failing.enter_context(read(source, folder.at(inner) if inner else folder))
        # One that has lost its trailer opens only to be rescued.
        trailer = read_trailer(source) if name in trailers else b""
        is_cut = shard.format == "hpt" and not trailer.endswith(END_MAGIC)
        if name in trailers and trailer.hex() != trailers[name] and not is_cut:
            raise CorruptError(
                f"{source.name} is not the shard that {index.name} was saved with; "
                "copy all the files of one save"
            )
        failing.pop_all()
    return shard


def _close_if_opened(opening: Future[Checkpoint]) -> None:
    if not opening.exception():
        opening.result().close()


def _start_opening(
    names: list[str], open_shard: Callable[[str], Checkpoint], is_remote: bool, stack: ExitStack
) -> Iterator[tuple[str, Future[Checkpoint]]]:
    """Give each shard's name and future. Remote shards are opened several at a time.

    When `stack` closes, so do the shards, even those that are still being opened.
    """
    start, step = (in_background, IN_FLIGHT) if is_remote else (_on_this_thread, 1)
    for first in range(0, len(names), step):
        group = {name: start(partial(open_shard, name)) for name in names[first : first + step]}
        for opening in group.values():
            stack.callback(opening.add_done_callback, _close_if_opened)
        yield from group.items()


def _on_this_thread(call: Callable[[], Checkpoint]) -> Future[Checkpoint]:
    opening: Future[Checkpoint] = Future()
    run_into_future(opening, call)
    return opening


def _join(index: Source, folder: Folder, read: _ReadShard, salvage: bool) -> Checkpoint:
    """Open the shards, check them against the index, and make one checkpoint of them."""
    weight_map, trailers, _ = ShardIndex.read(index)
    with ExitStack() as opened:
        shards: dict[str, Checkpoint] = {}
        lost: dict[str, str] = {}
        names = sorted(set(weight_map.values()))
        open_shard = partial(_open_shard, index, folder, read, trailers)
        for name, opening in _start_opening(
            names, open_shard, isinstance(folder, RemoteFolder), opened
        ):
            try:
                shards[name] = opening.result()
            except (CorruptError, FormatError) as error:
                if not salvage:
                    raise
                lost[name] = str(error)
        held = {(name, shard) for shard, checkpoint in shards.items() for name in checkpoint}
        listed = {(name, shard) for name, shard in weight_map.items() if shard in shards}
        problems = [f"{shard!r} lacks {name!r}" for name, shard in sorted(listed - held)]
        unlisted = sorted((pair for pair in held if pair[0] not in weight_map), key=repr)
        extras = {name: shard for name, shard in unlisted if type(name) is str}
        # transformers loads those too. Beside a name that is lacking, one is a sign of damage.
        if extras and not (problems or lost or trailers) and len(extras) == len(unlisted):
            warn(f"{index.name} does not list {', '.join(map(repr, extras))}, read all the same")
            weight_map |= extras
        else:
            problems += [f"{shard!r} holds the unlisted {name!r}" for name, shard in unlisted]
        why = format_list(f"{index.name} does not describe its shards", problems)
        # Only a lost tensor would carry the news to a salvager.
        if problems and not (salvage and listed - held):
            raise CorruptError(why)
        tensors = {
            name: shards[shard][name]
            if (name, shard) in held
            else UnreadableTensor(lost.get(shard, why))
            for name, shard in weight_map.items()
        }
        values = _plain_values(index, shards.values())
        return Checkpoint(
            _as_state_dict(values | tensors, shards.values()),
            format=next((shard.format for shard in shards.values()), "safetensors"),
            name=index.name,
            metadata={
                key: value for shard in shards.values() for key, value in shard.metadata.items()
            },
            stored_bytes=sum(shard.stored_bytes for shard in shards.values()),
            flat=not values,
            checksums=all(shard.has_checksums for shard in shards.values()),
            dependencies=joined_lineage(list(shards.values())),
            omitted={at: why for shard in shards.values() for at, why in shard.omitted.items()},
            close=opened.pop_all().close,
        )


def _was_replaced(index: Source, folder: Folder) -> bool:
    """Whether a local index has been replaced since it was opened, as every save does."""
    try:
        descriptor = index.descriptor if isinstance(folder, LocalFolder) else None
    except OSError as error:
        return error.errno == errno.ESTALE
    return descriptor is not None and not platform.is_at(descriptor, index.name)


def read_sharded(index: Source, folder: Folder, read: _ReadShard, salvage: bool) -> Checkpoint:
    """Open the shards of one save, and start again if another save replaces them meanwhile."""
    with ExitStack() as reopened:
        for _ in range(_MOST_ATTEMPTS):
            try:
                checkpoint = _join(index, folder, read, salvage)
            except (HptioError, OSError):
                if not _was_replaced(index, folder):
                    raise
            else:
                if not _was_replaced(index, folder):
                    return checkpoint
                checkpoint.close()
            try:
                index = reopened.enter_context(closing(folder.open(os.path.basename(index.name))))
            except FileNotFoundError:
                break
    raise OSError(errno.ESTALE, "it was replaced while being opened; open it again", index.name)
