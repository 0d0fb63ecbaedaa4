"""Reads what `pickle.dump` wrote, if it holds arrays or tensors. Their bytes stay in the file.

`rebuild` also serves the pickles in other formats. It gives the tree, and says what was left out.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, tensors_of
from hptio.errors import FormatError
from hptio.formats.common.reading import (
    NoArraysError,
    Omissions,
    ReadOptions,
    UnreadableError,
    errors_as_damage,
    file_checkpoint,
)
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.pickle import arrays, objects, tensors
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.objects import rebuild_object
from hptio.formats.pickle.storages import Storage, Storages
from hptio.formats.pickle.unpickle import Call, Opcodes, unpickle
from hptio.storage.source import Source

_REBUILDERS = objects.REBUILDERS | arrays.REBUILDERS | tensors.REBUILDERS
_TRAINED = {*tensors.PARAMETERS, tensors.QUANTISED}


class PickleTree(NamedTuple):
    """The tree of a pickle, and what was left out of it."""

    root: Node
    omissions: Omissions
    #: Whether reading the tree's tensors verifies all of their bytes.
    checksums: bool = False

    def checkpoint(self, source: Source, format: str) -> Checkpoint:
        checkpoint = file_checkpoint(source, self.root, format, checksums=self.checksums)
        return self.omissions.attach_to(checkpoint)


class _LeftOutValues:
    """Every value that can be reached from what was left out, and is not in the tree."""

    def __init__(self, builder: Builder, root: Node) -> None:
        self._values: dict[int, Any] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        self._covered = builder.storages.covered(tensors_of(root))
        pending = [each.value for each in builder.left_out]
        while pending:
            key = id(value := pending.pop())
            if key in self._values or key in builder.built:
                continue
            self._values[key] = value
            if isinstance(value, Call):
                value = value.args, value.state, value.items
            for child in value if isinstance(value, list | tuple) else ():
                if isinstance(child, list | tuple | Call | Storage):
                    self._holders[id(child)].append(key)
                    pending.append(child)

    def is_tensor(self, value: Any) -> bool:
        """Tell whether a value is a tensor whose data the tree lacks."""
        if isinstance(value, Storage):
            return value.length > 0 and value.key not in self._covered
        return isinstance(value, Call) and (
            value.name in (tensors.META, tensors.INLINE_STORAGE)
            or value.name.startswith("jax.")
            or arrays.is_weights(value)
        )

    def holding(self, test: Callable[[Any], bool]) -> set[int]:
        """Give the `id` of each value that passes the test, or that holds one that does."""
        found: set[int] = set()
        pending = [key for key, value in self._values.items() if test(value)]
        while pending:
            if (key := pending.pop()) not in found:
                found.add(key)
                pending += self._holders[key]
        return found


def _is_data(call: Call) -> bool:
    """Tell whether a call makes data, such as an array of text or a date, and is no user code."""
    return arrays.is_array(call) or call.name.startswith("datetime.")


def _list_omissions(builder: Builder, root: Node) -> Omissions:
    """Decide which of the values that were left out to report, and which of those are weights."""
    remains, omissions = _LeftOutValues(builder, root), Omissions()
    with_tensors = remains.holding(remains.is_tensor)
    trained = remains.holding(
        lambda value: id(value) in with_tensors and getattr(value, "name", "") in _TRAINED
    )
    # Running counts over `left_out`: the entries that are reported, and those that are weights.
    reported, with_weights = [0], [0]
    for path, why, value, role, repeats in builder.left_out:
        weights = id(value) in (trained if role == "attribute" else with_tensors)
        is_reported = role == "value" or id(value) in with_tensors
        is_data = isinstance(value, Call) and _is_data(value)
        if repeats:
            is_reported = reported[repeats.stop] > reported[repeats.start]
        if repeats and is_reported:
            weights = with_weights[repeats.stop] > with_weights[repeats.start]
            original, why = omissions.listed[reported[repeats.start]]
            is_data = original in omissions.values
        if is_reported:
            omissions.add(path, why, weights=weights, data=is_data)
        reported.append(reported[-1] + is_reported)
        with_weights.append(with_weights[-1] + weights)
    return omissions


def build_tree(
    pickled: Any,
    storages: Storages,
    opcodes: Opcodes,
    pickle_bytes: int,
    more: dict[str, Rebuilder] | None = None,
) -> PickleTree:
    """Turn what `unpickle` gave into a tree. `more` has rebuilders for further calls."""
    known = more | _REBUILDERS if more else _REBUILDERS
    builder = Builder(
        storages, opcodes, pickle_bytes, lambda call: known.get(call.name, rebuild_object)
    )
    try:
        root = builder.node(pickled, ())
    except UnreadableError as error:
        raise FormatError(
            f"{storages.where} holds one object ({error}), which hptio cannot rebuild without "
            "running code; save a state_dict() of dense tensors instead"
        ) from None
    check_tree(root, storages.where)
    return PickleTree(root, _list_omissions(builder, root) if builder.left_out else Omissions())


# Protocols 0 and 1 have no mark. They start with a container or with the name of a class.
_START = re.compile(rb"\x80[\2-\5]|\(*(\([dl]p\d+\n|[}\]]q[\0\1]|[ci][\w.]+\n\w+\n[pq(])")


def read_pickles(source: Source, opcodes: Opcodes) -> PickleTree:
    """Read all the pickles in a source. Several in a row become a list."""
    with errors_as_damage(source.name, "its pickle"):
        cursor = opcodes.cursor(source, "pickles")
        pickles = [unpickle(cursor, opcodes)]
        while cursor.position < source.size:
            pickles.append(unpickle(cursor, opcodes))
        pickled = pickles[0] if len(pickles) == 1 else pickles
        return build_tree(pickled, Storages(source.name), opcodes, cursor.position - cursor.skipped)


def checkpoint_with_arrays(source: Source, tree: PickleTree, format: str, what: str) -> Checkpoint:
    """Make a checkpoint of a tree, or refuse the file, which is `what`, if it has no arrays."""
    if not (tree.omissions.weights or tensors_of(tree.root)):
        raise NoArraysError(f"{source.name} is {what}, but no checkpoint: it holds no arrays")
    return tree.checkpoint(source, format)


def recognises(source: Source, head: bytes) -> bool:
    return bool(_START.match(head))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    return checkpoint_with_arrays(
        source, read_pickles(source, Opcodes(blobs=True)), "pickle", "a pickle"
    )
