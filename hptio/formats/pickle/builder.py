"""The walk from an inert pickle to a tree, within the limits."""

import importlib.util
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, Tagged, tensors_of
from hptio.formats.common.bounds import check_keys
from hptio.formats.pickle.blobs import Blob
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.spelling import UnknownError, fields_of, name_of
from hptio.formats.pickle.storages import DTYPES, Storage, Storages
from hptio.formats.pickle.unpickle import Call, Global
from hptio.runtime import limits

Rebuilder: TypeAlias = Callable[["Builder", Call, Path], Node]
#: A `value` is always reported, a `detail` if it holds weights, and a module's `attribute` too.
Rank: TypeAlias = Literal["value", "detail", "attribute"]

# A string, bytes or an integer counts as one more value for each so many bytes.
VALUE_BYTES = 16


class LeftOut(NamedTuple):
    path: Path
    why: str
    value: Any = None
    rank: Rank = "value"
    #: For a container at its second place: the numbers of what it lost at the first.
    repeats: range = range(0)


class _Built(NamedTuple):
    #: Kept so that no other takes its identity.
    value: Any
    node: Node
    cost: int
    height: int
    left_out: range


class _BackReferenceError(UnknownError):
    """From inside an object to something that holds it. Nothing is lost without it."""


class Builder:
    def __init__(
        self,
        storages: Storages,
        opcodes: Opcodes,
        pickle_bytes: int,
        rebuilder_of: Callable[[Call], Rebuilder],
    ) -> None:
        self.storages, self.opcodes, self.where = storages, opcodes, storages.where
        self.left_out: list[LeftOut] = []
        #: What has a place in the tree, by identity.
        self.built: dict[int, _Built] = {}
        #: How many objects the walk is inside. Their graphs have cycles, and any size.
        self.objects = 0
        self._rebuilder_of = rebuilder_of
        # No pickle spells out more values than it has bytes.
        self._repeated = -pickle_bytes
        self._index_bytes, self._blobs = pickle_bytes, set[Blob]()
        self._unfinished: set[int] = set()
        self._deepest = 0

    def spend(self, values: int) -> None:
        self._repeated += values
        limits.REPEATED_VALUES.check(self._repeated, self.where)

    def node(self, value: Any, path: Path) -> Node:
        """Raises `UnknownError`."""
        if len(path) > self._deepest:
            self._reach(len(path))
        self.spend(1)
        if isinstance(value, str | bytes):
            self.spend(len(value) // VALUE_BYTES)
        elif isinstance(value, int):
            self.spend(value.bit_length() // 8 // VALUE_BYTES)
        elif isinstance(value, list | tuple | Call):
            return self._once(value, path)
        elif isinstance(value, Blob):
            return self.node(self._loaded(value), path)
        elif isinstance(value, Storage):
            whole = Selection.everything((value.length,))
            return self.storages.tensor(value, value.dtype, whole)
        elif isinstance(value, Global) and value.name in DTYPES:
            form = "torch" if importlib.util.find_spec("torch") else "hptio"
            return Tagged("dtype", form, DTYPES[value.name].value)
        elif isinstance(value, Global):
            raise UnknownError(name_of(value))
        return value

    def _loaded(self, blob: Blob) -> str | bytes:
        if blob not in self._blobs:
            self._blobs.add(blob)
            self._index_bytes += blob.stored.size
            self._repeated -= blob.stored.size
            limits.INDEX_BYTES.check(self._index_bytes, self.where)
        return blob.value

    def _reach(self, depth: int) -> None:
        # An empty container counts as one level more.
        if self.objects and depth >= limits.NESTING.most:
            raise UnknownError("nested too deeply")
        limits.NESTING.check(depth, self.where)
        self._deepest = max(self._deepest, depth)

    def _once(self, value: list[Any] | tuple[Any, ...] | Call, path: Path) -> Node:
        if built := self.built.get(key := id(value)):
            return self._again(built, path)
        if self.objects and key in self._unfinished:
            raise _BackReferenceError("a cycle")
        spent, reported, known = self._repeated, len(self.left_out), len(self.built)
        deepest, self._deepest = self._deepest, len(path)
        self._unfinished.add(key)
        try:
            if isinstance(value, Call):
                node = self._rebuilder_of(value)(self, value, path)
            else:
                node = type(value)([self.item(item, (*path, at)) for at, item in enumerate(value)])
        except UnknownError:
            self._forget(reported, known)
            raise
        finally:
            self._unfinished.discard(key)
            height, self._deepest = self._deepest - len(path), max(deepest, self._deepest)
        cost = self._repeated - spent
        if isinstance(node, StoredTensor):
            cost = height = 0
        self.built[key] = _Built(value, node, cost, height, range(reported, len(self.left_out)))
        return node

    def _again(self, built: _Built, path: Path) -> Node:
        """A repeat is charged in full without being built again, so a limit is met at once."""
        if self.objects and self._repeated + built.cost > limits.REPEATED_VALUES.most // 2:
            raise UnknownError("repeated too often")
        self._reach(len(path) + built.height)
        self.spend(built.cost)
        if built.left_out:
            self.left_out.append(LeftOut((*path, "*"), "", None, "detail", built.left_out))
        return built.node

    def _forget(self, reported: int, known: int) -> None:
        """What was built since then has no place in the tree after all."""
        del self.left_out[reported:]
        while len(self.built) > known:
            self.built.popitem()

    def leave_out(self, path: Path, why: str, value: Any, rank: Rank = "value") -> None:
        self.left_out.append(LeftOut(path, why, value, rank))

    def _failed(self, path: Path, unknown: UnknownError, value: Any) -> None:
        is_cycle = isinstance(unknown, _BackReferenceError)
        self.leave_out(path, str(unknown), value, "detail" if is_cycle else "value")

    def item(self, value: Any, path: Path) -> Node:
        """None holds the place of what is left out, so that later items keep their numbers."""
        try:
            return self.node(value, path)
        except UnknownError as unknown:
            self._failed(path, unknown, value)
            return None

    def plain(self, value: Any, path: Path, what: str) -> Node:
        """A node without tensors, or `UnknownError`."""
        reported, known = len(self.left_out), len(self.built)
        node = self.node(value, path)
        if type(node) is not str and tensors_of(node):
            self._forget(reported, known)
            raise UnknownError(what)
        return node

    def key(self, value: Any, path: Path) -> Node:
        if type(value) is str:
            return self.node(value, (*path, value))
        what, reported, known = "a key that is no plain value", len(self.left_out), len(self.built)
        key = self.plain(value, (*path, "<key>"), what)
        if len(self.left_out) > reported or not _can_be_key(key):
            self._forget(reported, known)
            raise UnknownError(what)
        return key

    def entries(self, pairs: Iterable[Any], path: Path) -> list[tuple[Node, Node]]:
        entries = []
        for key, value in pairs:
            try:
                name = self.key(key, path)
            except UnknownError as unknown:
                self.leave_out((*path, "<key>"), str(unknown), (key, value))
                continue
            try:
                entries.append((name, self.node(value, (*path, name))))
            except UnknownError as unknown:
                self._failed((*path, name), unknown, value)
        check_keys([key for key, _ in entries], self.where)
        return entries

    def fields(self, state: Any) -> dict[str, Any] | None:
        """`fields_of`, at a cost, since many objects can share one state."""
        for part in state[:2] if type(state) is tuple else [state]:
            if isinstance(part, Call):
                first = part.args[0] if part.args else ()
                self.spend(len(part.items) // 2 + (len(first) if type(first) is list else 0))
        return fields_of(state)

    def integers(self, value: Any, path: Path) -> tuple[int, ...]:
        # A tensor can be iterated too, which would read it.
        items = self.node(value, path)
        if not isinstance(items, list | tuple) or set(map(type, items)) - {int}:
            raise ValueError("a size or an order of axes is no list of integers")
        return tuple(items)


def _can_be_key(node: Node) -> bool:
    """An object can be a key, but the dict of its fields cannot."""
    if isinstance(node, tuple):
        return all(map(_can_be_key, node))
    return not isinstance(node, dict | list | set)
