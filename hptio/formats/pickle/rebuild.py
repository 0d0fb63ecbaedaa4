"""An inert pickle as a tree, and an account of what has no place in it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from hptio.checkpoint.tree import Node, tensors_of
from hptio.errors import FormatError
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.omissions import Omissions
from hptio.formats.pickle import arrays, composite, containers, standard, tensors
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.objects import rebuild_object
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.spelling import UnknownError
from hptio.formats.pickle.storages import Storage, Storages
from hptio.formats.pickle.unpickle import Call

_REBUILDERS = (
    containers.REBUILDERS
    | arrays.REBUILDERS
    | tensors.REBUILDERS
    | composite.REBUILDERS
    | standard.REBUILDERS
)
_TRAINED = {*tensors.PARAMETERS, composite.QUANTISED}


class Rebuilt(NamedTuple):
    root: Node
    omissions: Omissions


class _Remains:
    """All that can be reached from what was left out, and is not in the tree."""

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
        if isinstance(value, Storage):
            return value.length > 0 and value.key not in self._covered
        return isinstance(value, Call) and (
            value.name in (tensors.META, tensors.INLINE_STORAGE)
            or value.name.startswith("jax.")
            or arrays.is_weights(value)
        )

    def holding(self, test: Callable[[Any], bool]) -> set[int]:
        """The identities of the values that pass the test, and of all that lead to one."""
        found: set[int] = set()
        pending = [key for key, value in self._values.items() if test(value)]
        while pending:
            if (key := pending.pop()) not in found:
                found.add(key)
                pending += self._holders[key]
        return found


def _is_data(call: Call) -> bool:
    """Whether it makes an array of text or dates, or a time, rather than running a user's code."""
    return arrays.is_array(call) or call.name.startswith("datetime.")


def _account(builder: Builder, root: Node) -> Omissions:
    remains, omissions = _Remains(builder, root), Omissions()
    with_tensors = remains.holding(remains.is_tensor)
    trained = remains.holding(
        lambda value: id(value) in with_tensors and getattr(value, "name", "") in _TRAINED
    )
    # Before each of what was left out, how many were reported, and how many of those were weights.
    reported, weighty = [0], [0]
    for path, why, value, rank, repeats in builder.left_out:
        weights = id(value) in (trained if rank == "attribute" else with_tensors)
        is_reported = rank == "value" or id(value) in with_tensors
        is_data = isinstance(value, Call) and _is_data(value)
        if repeats and (is_reported := reported[repeats.stop] > reported[repeats.start]):
            weights = weighty[repeats.stop] > weighty[repeats.start]
            original, why = omissions.listed[reported[repeats.start]]
            is_data = original in omissions.values
        if is_reported:
            omissions.add(path, why, weights=weights, data=is_data)
        reported.append(reported[-1] + is_reported)
        weighty.append(weighty[-1] + weights)
    return omissions


def rebuild(
    pickled: Any,
    storages: Storages,
    opcodes: Opcodes,
    pickle_bytes: int,
    more: dict[str, Rebuilder] | None = None,
) -> Rebuilt:
    """`more` gives a meaning to calls that have none in other files."""
    known = more | _REBUILDERS if more else _REBUILDERS
    builder = Builder(
        storages, opcodes, pickle_bytes, lambda call: known.get(call.name, rebuild_object)
    )
    try:
        root = builder.node(pickled, ())
    except UnknownError as unknown:
        raise FormatError(
            f"{storages.where} holds one object ({unknown}), which hptio cannot rebuild without "
            "running code; save a state_dict() of dense tensors instead"
        ) from None
    check_tree(root, storages.where)
    return Rebuilt(root, _account(builder, root) if builder.left_out else Omissions())
