"""Rescue records, which repeat the index between the tensors, in case the file's end is lost."""

import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.dependencies import Dependencies
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import UnreadableTensor
from hptio.checkpoint.tree import Node, Path
from hptio.errors import CorruptError, warn
from hptio.formats.common.reading import errors_as_damage
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.hpt import framing, nodes
from hptio.formats.hpt.delta import OwnTensors
from hptio.formats.hpt.index import Index, pack_column, unpack_int64_columns
from hptio.formats.hpt.tensor import read_tables
from hptio.runtime import _core, limits
from hptio.storage.source import Source

_MAGIC = b"HPT-REC\n"
# The magic, the record's own offset, and its body's size and CRC. The offset tells a real record
# from one inside a tensor that holds the bytes of another file.
_HEAD = struct.Struct("<8sQII")
_NO_END = 2**62


def _storable(path: Path) -> Path:
    """Replace each key of a path with None, unless it is a string or an integer of 64 bits."""
    return tuple(
        step if type(step) is str or (type(step) is int and abs(step) < 2**63) else None
        for step in path
    )


def pack_record(
    offset: int, tables: dict[str, Any], paths: list[list[Path]], pack: Callable[[Any], bytes]
) -> bytes:
    """Make the record that will lie at `offset`, padded so that what follows stays aligned."""
    steps = [step for each in paths for path in each for step in path if type(step) is not str]
    if steps and (set(map(type, steps)) != {int} or max(map(abs, steps)) >= 2**63):
        paths = [list(map(_storable, each)) for each in paths]
    body = pack({**tables, "paths": paths})
    data = _HEAD.pack(_MAGIC, offset, len(body), _core.crc32c(body)) + body
    return data + bytes(-len(data) % framing.ALIGNMENT)


def _candidates(source: Source) -> Iterator[int]:
    """Yield each offset at which the file has a record's magic."""
    for start in range(0, source.size, MIB):
        block, at = source.read(start, MIB + len(_MAGIC) - 1), -1
        while (at := block.find(_MAGIC, at + 1)) >= 0:
            yield start + at


def _records(source: Source) -> Iterator[tuple[int, int, bytes]]:
    """Yield the offset, the length and the body of each intact record."""
    end = 0
    for at in _candidates(source):
        if at < end or len(head := source.read(at, _HEAD.size)) < _HEAD.size:
            continue
        _, offset, size, crc = _HEAD.unpack(head)
        if offset != at or size > min(source.size - at, limits.INDEX_BYTES.most):
            continue
        end = at + _HEAD.size + size
        if _core.crc32c(body := source.read(at + _HEAD.size, size)) == crc:
            yield at, end - at + (at - end) % framing.ALIGNMENT, body


def _put(top: dict[Any, Node], path: Path, tensor: StoredTensor) -> None:
    """Put a tensor into nested dicts. A key that is taken already gets a number."""
    *parents, last = path
    for step in parents:
        if not isinstance(top.setdefault(step, {}), dict):
            step = f"{step}#{len(top)}"
            top.setdefault(step, {})
        top = top[step]
    if last in top:
        last = f"{last}#{len(top)}"
    top[last] = tensor


def read_by_records(source: Source, damage: CorruptError) -> Checkpoint:
    """Open a file by its records, as nested dicts. Reading a tensor that is cut short raises."""
    top: dict[Any, Node] = {}
    dependencies, tables, count, own = Dependencies(), [], 0, OwnTensors()
    with errors_as_damage(source.name, "a rescue record"):
        for at, length, body in _records(source):
            fields = dict(Index(body, source.name))
            (offsets,) = unpack_int64_columns(fields["tensors"], offset="Q")
            # Tensors that follow the record were placed before its length was known.
            starts = (offsets + length * (offsets >= at)).tolist()
            fields["tensors"]["offset"] = pack_column(starts, "Q")
            own.first = nodes.expect(fields.get("first", 0), int)
            chunks, tensors = read_tables(fields, source, _NO_END, True, own)
            own.add(tensors)
            count += len(tensors)
            limits.TENSORS.check(count, source.name)
            for tensor, start, paths in zip(tensors, starts, fields["paths"], strict=True):
                is_cut = tensor.nbytes and start + tensor.meta.stored_bytes > source.size
                leaf = UnreadableTensor(str(damage)) if is_cut else tensor
                for path in paths:
                    limits.NESTING.check(len(path), source.name)
                    _put(top, ("root", *_storable(nodes.expect(path, tuple))), leaf)
            tables.append(chunks)
            dependencies.links += chunks.dependencies().links
            dependencies.siblings += chunks.dependencies().siblings
        if not top:
            raise damage
        own.check()
        root = top["root"]
        check_tree(root, source.name)
    closing = ExitStack()
    for chunks in tables:
        chunks.root = root
        closing.callback(chunks.close)
    warn(
        f"{damage}. Only the tensors that it describes along the way are read: later ones, "
        "plain values and the metadata are lost, and their names are unknown"
    )
    return Checkpoint(
        root,
        format="hpt",
        name=source.name,
        stored_bytes=source.size,
        checksums=True,
        dependencies=dependencies,
        close=closing.close,
    )
