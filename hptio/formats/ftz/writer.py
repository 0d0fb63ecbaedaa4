"""A dict of tensors is written in the saver flavour, unless it was read from a struct. Any other
tree is written in the struct flavour."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, Tagged, dotted, is_flat, plain, plain_key
from hptio.errors import FormatError, refuse_unless, warn
from hptio.formats.common.content import Content
from hptio.formats.common.feed import Feed, compressed
from hptio.formats.common.flat import check_dtypes, check_metadata
from hptio.formats.ftz import records
from hptio.formats.ftz.records import HptTensor
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import Sink

_DTYPE_NAMES = {dtype: name for name, dtype in records.DTYPES.items()}
_ALGO_NAMES = {algo: name for name, algo in records.ALGOS.items()}
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass
class _Entry:
    """A tensor at one of its places. Its record is complete once the chunks are written."""

    tensor: StoredTensor
    algo: str
    level: int
    record: dict[str, Any]


@dataclass
class _Document:
    content: Content
    saver: bool
    entries: list[_Entry] = field(default_factory=list)
    nulled: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    halves: list[tuple[Path, str]] = field(default_factory=list)

    def value(self, node: Node, path: Path) -> Any:
        if isinstance(node, StoredTensor):
            return self._record(node, path)
        if isinstance(node, Tagged):
            return self.value(self._untagged(node, path), path)
        if isinstance(node, dict):
            return self._object(node, path)
        if isinstance(node, list | tuple):
            return [self.value(item, (*path, index)) for index, item in enumerate(node)]
        if (
            node is None
            or (isinstance(node, int) and -(2**63) <= node < 2**64)
            or (isinstance(node, float) and math.isfinite(node))
            or (isinstance(node, str) and not _SURROGATE.search(node))
        ):
            return node
        self.nulled.append(repr(dotted(path)))
        return None

    def _untagged(self, node: Tagged, path: Path) -> Node:
        if node.kind == "scalar" and node.tag in records.HALVES:
            self.halves.append((path, node.tag))
            return int.from_bytes(node.value, "little")
        if node.kind == "scalar":
            return plain(node).item()
        if node.kind in ("dtype", "path", "standard"):
            self.changed.append(f"{dotted(path)!r} as a string")
        if node.kind == "standard":
            return str(plain(node))
        return node.value[1] if node.kind == "enum" else node.value

    def _object(self, node: dict[Any, Node], path: Path) -> dict[str, Any]:
        fields = {}
        for key, child in node.items():
            name = str(plain_key(key))
            where = repr(dotted((*path, name)))
            if name in fields or _SURROGATE.search(name):
                raise FormatError(f"ftz cannot hold {where}: it is repeated, or no valid Unicode")
            if type(key) is not str:
                self.changed.append(f"the key of {where} as a string")
            fields[name] = self.value(child, (*path, name))
        if records.is_record(fields):
            raise FormatError(f"ftz cannot hold {dotted(path)!r}: it would be taken for a tensor")
        return fields

    def _record(self, tensor: StoredTensor, path: Path) -> dict[str, Any]:
        algo, level, _ = self.content.settings.get(tensor, self.content.default)
        algo = algo if algo in _ALGO_NAMES else "none"
        shape = tensor.shape or (1,)
        record: dict[str, Any] = {
            "begin": 0,
            **({"name": path[0]} if self.saver else {}),
            "shape": shape,
            "strides": Selection.everything(shape).strides,
            "size": math.prod(shape),
            "dtype": tensor.type_name
            if isinstance(tensor, HptTensor)
            else _DTYPE_NAMES[tensor.dtype],
            records.SAVER_ALGO_KEY if self.saver else records.STRUCT_ALGO_KEY: _ALGO_NAMES[algo],
            "endian": "Little",
            "indices": [],
            **({"sizeof": tensor.dtype.storage.itemsize} if self.saver else {"phantom": None}),
            **({} if tensor.shape else {records.SCALAR_KEY: True}),
        }
        if (not tensor.nbytes) if self.saver else tensor.dtype.kind == "bool":
            self.unreadable.append(repr(dotted(path)))
        self.entries.append(_Entry(tensor, algo, level, record))
        return record

    def mark_halves(self, root: Any) -> None:
        """Hpt ignores unknown keys in an object, so that is where hptio finds their types again."""
        if not self.halves:
            return
        if not isinstance(holder := self.entries[0].record if self.entries else root, dict):
            raise FormatError("ftz cannot tell these halves from integers; put them in a dict")
        holder[records.HALVES_KEY] = self.halves

    def report(self) -> None:
        if names := ", ".join(self.nulled):
            problem = f"ftz holds only what JSON does, and has only null for {names}"
            refuse_unless("drop", self.content.allow, problem, "Write .hpt", FormatError)
        if self.changed:
            warn(
                f"ftz holds only what JSON does (.hpt holds all); stored {', '.join(self.changed)}"
            )
        if self.unreadable:
            what = "empty tensors in a flat file" if self.saver else "bool tensors in a struct"
            warn(f"Hpt cannot load {what}, though hptio can: {', '.join(self.unreadable)}")


def _is_struct(root: dict[str, StoredTensor]) -> bool:
    """Whether these were the fields of a struct, and still have names that fields can have."""
    stored = (tensor.underlying for tensor in root.values())
    are_fields = all(isinstance(each, HptTensor) and each.is_field for each in stored)
    return bool(root) and are_fields and all(map(str.isidentifier, root))


def _chunks(tensor: StoredTensor) -> Iterator[tuple[int, int]]:
    """The first row and the length in bytes of each. All but the last hold the same rows."""
    if not tensor.nbytes:
        yield 0, 0
        return
    row = tensor.dtype.nbytes(tensor.shape[-1:])
    step = max(MIB // row, 1) * row
    for start in range(0, tensor.nbytes, step):
        yield start // row, min(step, tensor.nbytes - start)


def _write_chunks(entries: list[_Entry], sink: Sink, workers: Workers) -> None:
    feed = Feed([entry.tensor for entry in entries], workers)
    shift = records.DATA_START - sink.position
    for entry in entries:
        entry.record["begin"] = sink.position + shift
        for first_row, size in _chunks(entry.tensor):
            start = sink.position
            for part in compressed(feed.take(size), entry.algo, entry.level):
                sink.write(part)
            entry.record["indices"].append((first_row, start + shift, sink.position - start, size))


def _preamble(data_bytes: int) -> bytes:
    return records.MAGIC + f"{records.DATA_START + data_bytes:>{records.OFFSET_DIGITS}}".encode()


def write(content: Content, sink: Sink, workers: Workers) -> None:
    check_dtypes(content.root, _DTYPE_NAMES, "ftz")
    check_metadata(content, "ftz")
    document = _Document(content, saver=is_flat(content.root) and not _is_struct(content.root))
    root, entries = document.value(content.root, ()), document.entries
    document.mark_halves(root)
    document.report()
    if all(entry.algo == "none" for entry in entries):
        sink.write(_preamble(sum(entry.tensor.nbytes for entry in entries)))
        _write_chunks(entries, sink, workers)
    else:
        # The file starts with the length of its data, so compressed chunks wait in a spool.
        with temporaries.spool(sink.folder) as spool:
            _write_chunks(entries, Sink(spool), workers)
            sink.write(_preamble(spool.tell()))
            spool.seek(0)
            while data := spool.read(MIB):
                sink.write(data)
    index = json.dumps(root, ensure_ascii=False, separators=(",", ":")).encode()
    limits.INDEX_BYTES.check(len(index), "the ftz index")
    sink.write(index)
