"""Walks the inert values of a pickle into a tree, within the limits.

A pickle can refer to one value many times, so a small file can stand for a huge tree. Each value
therefore counts against `limits.REPEATED_VALUES`, wherever it appears.
"""

import importlib.util
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, TypeAlias

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, Tagged, tensors_of
from hptio.formats.common.reading import UnreadableError
from hptio.formats.common.tree_limits import check_keys
from hptio.formats.pickle.storages import DTYPES, Storage, Storages
from hptio.formats.pickle.unpickle import (
    Blob,
    Call,
    Global,
    Opcodes,
    fields_of,
    name_of,
)
from hptio.runtime import limits

#: Turns a call that it knows into a node, or raises `UnreadableError`.
Rebuilder: TypeAlias = Callable[["Builder", Call, Path], Node]
#: What was left out. A `value` is always reported. A `detail`, or an `attribute` of a module, is
#: reported only if it holds tensors.
Role: TypeAlias = Literal["value", "detail", "attribute"]

# A string, bytes or an integer counts as one more value for each so many bytes.
VALUE_BYTES = 16


class LeftOut(NamedTuple):
    """A value that has no place in the tree, and why."""

    path: Path
    why: str
    value: Any = None
    role: Role = "value"
    #: For a container that appears again: the positions in `left_out` of what it lost before.
    repeats: range = range(0)


class _Built(NamedTuple):
    """A container or a call that has been built: its node, and what it took of the limits."""

    #: Kept alive, so that no other value gets its `id`.
    value: Any
    node: Node
    cost: int
    height: int
    left_out: range


class _BackReferenceError(UnreadableError):
    """An object refers to something that holds it. Leaving that reference out loses nothing."""


class Builder:
    """Builds the tree of one pickle, and lists what it leaves out."""

    def __init__(
        self,
        storages: Storages,
        opcodes: Opcodes,
        pickle_bytes: int,
        rebuilder_of: Callable[[Call], Rebuilder],
    ) -> None:
        self.storages, self.opcodes, self.where = storages, opcodes, storages.where
        self.left_out: list[LeftOut] = []
        #: The values that are in the tree, by `id`.
        self.built: dict[int, _Built] = {}
        #: How many objects the walk is inside. Their graphs have cycles, and any size.
        self.object_depth = 0
        self._rebuilder_of = rebuilder_of
        # Without repeats, a pickle has no more values than bytes. That many are free.
        self._repeated = -pickle_bytes
        self._index_bytes, self._blobs = pickle_bytes, set[Blob]()
        self._unfinished: set[int] = set()
        self._deepest = 0

    def spend(self, values: int) -> None:
        """Count so many values against the limit on repeats."""
        self._repeated += values
        limits.REPEATED_VALUES.check(self._repeated, self.where)

    def node(self, value: Any, path: Path) -> Node:
        """Build the node for a value, or raise `UnreadableError`."""
        if len(path) > self._deepest:
            self._check_depth(len(path))
        self.spend(1)
        if isinstance(value, str | bytes):
            self.spend(len(value) // VALUE_BYTES)
        elif isinstance(value, int):
            self.spend(value.bit_length() // 8 // VALUE_BYTES)
        elif isinstance(value, list | tuple | Call):
            return self._build_once(value, path)
        elif isinstance(value, Blob):
            return self.node(self._load(value), path)
        elif isinstance(value, Storage):
            whole = Selection.everything((value.length,))
            return self.storages.tensor(value, value.dtype, whole)
        elif isinstance(value, Global) and value.name in DTYPES:
            form = "torch" if importlib.util.find_spec("torch") else "hptio"
            return Tagged("dtype", form, DTYPES[value.name].value)
        elif isinstance(value, Global):
            raise UnreadableError(name_of(value))
        return value

    def _load(self, blob: Blob) -> str | bytes:
        if blob not in self._blobs:
            self._blobs.add(blob)
            self._index_bytes += blob.stored.size
            self._repeated -= blob.stored.size
            limits.INDEX_BYTES.check(self._index_bytes, self.where)
        return blob.value

    def _check_depth(self, depth: int) -> None:
        # An empty container counts as one level more.
        if self.object_depth and depth >= limits.NESTING.most:
            raise UnreadableError("nested too deeply")
        limits.NESTING.check(depth, self.where)
        self._deepest = max(self._deepest, depth)

    def _build_once(self, value: list[Any] | tuple[Any, ...] | Call, path: Path) -> Node:
        """Build a container or a call, or reuse its node if it has been built before."""
        if built := self.built.get(key := id(value)):
            return self._reuse(built, path)
        if self.object_depth and key in self._unfinished:
            raise _BackReferenceError("a cycle")
        spent, reported, known = self._repeated, len(self.left_out), len(self.built)
        deepest, self._deepest = self._deepest, len(path)
        self._unfinished.add(key)
        try:
            if isinstance(value, Call):
                node = self._rebuilder_of(value)(self, value, path)
            else:
                node = type(value)([self.item(item, (*path, at)) for at, item in enumerate(value)])
        except UnreadableError:
            self._roll_back(reported, known)
            raise
        finally:
            self._unfinished.discard(key)
            height, self._deepest = self._deepest - len(path), max(deepest, self._deepest)
        cost = self._repeated - spent
        if isinstance(node, StoredTensor):
            cost = height = 0
        self.built[key] = _Built(value, node, cost, height, range(reported, len(self.left_out)))
        return node

    def _reuse(self, built: _Built, path: Path) -> Node:
        """Give a node again. It counts in full against the limits, without being built again."""
        if self.object_depth and self._repeated + built.cost > limits.REPEATED_VALUES.most // 2:
            raise UnreadableError("repeated too often")
        self._check_depth(len(path) + built.height)
        self.spend(built.cost)
        if built.left_out:
            self.left_out.append(LeftOut((*path, "*"), "", None, "detail", built.left_out))
        return built.node

    def _roll_back(self, reported: int, known: int) -> None:
        """Forget what was built and left out since there were `known` and `reported` of those."""
        del self.left_out[reported:]
        while len(self.built) > known:
            self.built.popitem()

    def leave_out(self, path: Path, why: str, value: Any, role: Role = "value") -> None:
        self.left_out.append(LeftOut(path, why, value, role))

    def _leave_out_unreadable(self, path: Path, error: UnreadableError, value: Any) -> None:
        is_cycle = isinstance(error, _BackReferenceError)
        self.leave_out(path, str(error), value, "detail" if is_cycle else "value")

    def item(self, value: Any, path: Path) -> Node:
        """Build an item of a list. One that is left out becomes None, to keep later positions."""
        try:
            return self.node(value, path)
        except UnreadableError as error:
            self._leave_out_unreadable(path, error, value)
            return None

    def plain(self, value: Any, path: Path, what: str) -> Node:
        """Build a node that holds no tensors, or raise `UnreadableError(what)`."""
        reported, known = len(self.left_out), len(self.built)
        node = self.node(value, path)
        if type(node) is not str and tensors_of(node):
            self._roll_back(reported, known)
            raise UnreadableError(what)
        return node

    def key(self, value: Any, path: Path) -> Node:
        """Build a dict's key, or raise `UnreadableError`."""
        if type(value) is str:
            return self.node(value, (*path, value))
        what, reported, known = "a key that is no plain value", len(self.left_out), len(self.built)
        key = self.plain(value, (*path, "<key>"), what)
        if len(self.left_out) > reported or not _can_be_key(key):
            self._roll_back(reported, known)
            raise UnreadableError(what)
        return key

    def entries(self, pairs: Iterable[Any], path: Path) -> list[tuple[Node, Node]]:
        """Build keys and values, and leave out the pairs that are unreadable."""
        entries = []
        for key, value in pairs:
            try:
                name = self.key(key, path)
            except UnreadableError as error:
                self.leave_out((*path, "<key>"), str(error), (key, value))
                continue
            try:
                entries.append((name, self.node(value, (*path, name))))
            except UnreadableError as error:
                self._leave_out_unreadable((*path, name), error, value)
        check_keys([key for key, _ in entries], self.where)
        return entries

    def fields(self, state: Any) -> dict[str, Any] | None:
        """Call `fields_of`, and count its work, since many objects can share one state."""
        for part in state[:2] if type(state) is tuple else [state]:
            if isinstance(part, Call):
                first = part.args[0] if part.args else ()
                self.spend(len(part.items) // 2 + (len(first) if type(first) is list else 0))
        return fields_of(state)

    def integers(self, value: Any, path: Path) -> tuple[int, ...]:
        """Build a list of integers, such as a shape."""
        # A tensor can be iterated too, which would read it.
        items = self.node(value, path)
        if not isinstance(items, list | tuple) or set(map(type, items)) - {int}:
            raise ValueError("expected a list of integers for a size or an order of axes")
        return tuple(items)


def _can_be_key(node: Node) -> bool:
    """Tell whether a node is hashable, which the dict of an object's fields is not."""
    if isinstance(node, tuple):
        return all(map(_can_be_key, node))
    return not isinstance(node, dict | list | set)
