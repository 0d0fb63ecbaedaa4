"""The limits on a tree. Readers and writers make the same check, so whatever is written opens."""

from collections import Counter
from collections.abc import Collection, Iterable
from itertools import repeat

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.stored import check_shape
from hptio.checkpoint.tree import Node, Tagged, plain_key
from hptio.runtime import limits

_CONTAINERS = (dict, list, tuple, set, frozenset, Tagged)


def check_keys(keys: Collection[Node], where: str) -> None:
    """Numbers can be chosen to share a hash, which would make filling a dict quadratic."""
    if len(keys) > limits.COLLIDING_KEYS.most:
        hashes = Counter(hash(plain_key(key)) for key in keys if type(key) is not str)
        limits.COLLIDING_KEYS.check(max(hashes.values(), default=0), where)


class _Survey:
    def __init__(self, where: str) -> None:
        #: A tied tensor is here once for each of its places.
        self.tensors: list[StoredTensor] = []
        self._where, self._repeated_names = where, 0

    def visit(self, node: Node, depth: int, name_length: int) -> None:
        while isinstance(node, Tagged):
            node = node.value[1] if node.kind == "enum" else node.value
        if isinstance(node, StoredTensor):
            self.tensors.append(node)
        if hasattr(node, "_metadata"):
            self.visit(node._metadata, depth + 1, 0)
        if not (isinstance(node, _CONTAINERS) and node):
            return
        limits.NESTING.check(depth + 1, self._where)
        self._repeated_names += len(node) * max(0, name_length - limits.FREE_NAME_LENGTH)
        limits.REPEATED_NAMES.check(self._repeated_names, self._where)
        lengths: Iterable[int] = repeat(0)
        if isinstance(node, dict):
            lengths, node = self._key_lengths(node, depth + 1), node.values()
        elif isinstance(node, set | frozenset):
            check_keys(node, self._where)
        # Most containers hold only tensors or only numbers, and need no loop in Python.
        classes = set(map(type, node))
        if all(issubclass(cls, StoredTensor) for cls in classes):
            self.tensors += node
        elif any(issubclass(cls, (StoredTensor, *_CONTAINERS)) for cls in classes):
            for child, length in zip(node, lengths, strict=False):
                self.visit(child, depth + 1, name_length + length + 1)
        limits.TENSORS.check(len(self.tensors), self._where)

    def _key_lengths(self, keys: Collection[Node], depth: int) -> Iterable[int]:
        if set(map(type, keys)) == {str}:
            return map(len, keys)
        for key in keys:
            self.visit(key, depth, 0)
        check_keys(keys, self._where)
        try:
            return [len(str(plain_key(key))) for key in keys]
        except ValueError:
            raise limits.KEY_DIGITS.exceeded(self._where) from None


def check_tree(root: Node, where: str) -> list[StoredTensor]:
    """Returns the tensor at each place in the tree."""
    survey = _Survey(where)
    survey.visit(root, 0, 0)
    return survey.tensors


def check_writable(root: Node, *, keeps_ties: bool) -> None:
    """`check_tree`, and what readers check as they come to each tensor."""
    where = "the checkpoint"
    places = check_tree(root, where)
    distinct = set(places)
    for shape in {tensor.shape for tensor in distinct}:
        check_shape(shape, where)
    nbytes = sum([tensor.nbytes for tensor in distinct])
    limits.TENSOR_BYTES.check(nbytes, where)
    if not keeps_ties and len(places) > len(distinct):
        written = sum(tensor.nbytes for tensor in places)
        limits.TIED_BYTES.check(written - limits.FREE_TIES * nbytes, f"{where} (.hpt keeps ties)")
