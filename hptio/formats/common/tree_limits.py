"""Checks a tree against the limits. Readers and writers both do, so whatever is written opens."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import repeat

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import SCALARS, Node, Tagged, plain_key
from hptio.runtime import limits

_COLLECTIONS = list, tuple, set, frozenset
_HASHED = dict, set, frozenset


def check_keys(keys: Collection[Node], where: str) -> None:
    """Refuse too many keys that share a hash, with which filling a dict takes quadratic time."""
    if len(keys) > limits.COLLIDING_KEYS.most and set(map(type, keys)) != {str}:
        hashes = Counter(hash(plain_key(key)) for key in keys if type(key) is not str)
        limits.COLLIDING_KEYS.check(max(hashes.values(), default=0), where)


class _TreeChecker:
    """Walks a tree, checks the limits on the way, and collects the tensors."""

    def __init__(self, where: str) -> None:
        #: A tied tensor is here once for each of its paths.
        self.tensors: list[StoredTensor] = []
        self._where, self._repeated_names = where, 0

    def visit(self, node: Node, depth: int, name_length: int) -> None:
        while type(node) is Tagged:
            node = node.value[1] if node.kind == "enum" else node.value
        if isinstance(node, dict):
            self._entries(node.items(), depth + 1, name_length)
            if hasattr(node, "_metadata"):
                self.visit(node._metadata, depth + 1, 0)
        elif isinstance(node, _COLLECTIONS):
            self._entries(zip(repeat(""), node), depth + 1, name_length)
        else:
            if isinstance(node, StoredTensor):
                self.tensors.append(node)
            return
        limits.TENSORS.check(len(self.tensors), self._where)
        if isinstance(node, _HASHED):
            check_keys(node, self._where)
        if name_length > limits.FREE_NAME_LENGTH:
            self._repeated_names += len(node) * (name_length - limits.FREE_NAME_LENGTH)
            limits.REPEATED_NAMES.check(self._repeated_names, self._where)

    def _entries(self, entries: Iterable[tuple[Node, Node]], depth: int, name_length: int) -> None:
        limits.NESTING.check(depth, self._where)
        for key, child in entries:
            name = key if type(key) is str else self._name(key, depth)
            if isinstance(child, StoredTensor):
                self.tensors.append(child)
            elif type(child) not in SCALARS:
                self.visit(child, depth, name_length + len(name) + 1)

    def _name(self, key: Node, depth: int) -> str:
        self.visit(key, depth, 0)
        try:
            return str(key if type(key) is int else plain_key(key))
        except ValueError:
            raise limits.KEY_DIGITS.exceeded(self._where) from None


def check_tree(root: Node, where: str) -> list[StoredTensor]:
    """Raise `LimitError` if a tree exceeds a limit. Return its tensors, once for each path."""
    checker = _TreeChecker(where)
    checker.visit(root, 0, 0)
    return checker.tensors


def check_writable(root: Node, *, keeps_ties: bool) -> None:
    """Make the checks on a tree that a reader will make on the file, before writing it."""
    where = "the checkpoint"
    tensors = check_tree(root, where)
    distinct = set(tensors)
    for shape in {tensor.shape for tensor in distinct}:
        check_shape(shape, where)
    nbytes = sum([tensor.nbytes for tensor in distinct])
    limits.TENSOR_BYTES.check(nbytes, where)
    if not keeps_ties and len(tensors) > len(distinct):
        written = sum(tensor.nbytes for tensor in tensors)
        limits.TIED_BYTES.check(written - limits.FREE_TIES * nbytes, f"{where} (.hpt keeps ties)")
