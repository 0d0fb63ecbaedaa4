"""Dates, durations, ranges, devices, deques and namespaces."""

from datetime import date, datetime, time, timedelta, timezone
from typing import Any

from hptio.checkpoint.standard import DEVICE, STANDARD, check_parts
from hptio.checkpoint.tree import NAMESPACES, Node, Path, Tagged, deque_node, plain
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.objects import rebuild_object
from hptio.formats.pickle.spelling import UnknownError
from hptio.formats.pickle.unpickle import Call

# Each is given only plain values, and what it makes is taken apart and checked again.
_CLASSES: dict[str, Any] = {
    **{f"datetime.{cls.__name__}": cls for cls in (date, datetime, time, timedelta, timezone)},
    "builtins.range": range,
}


def _value(builder: Builder, call: Call, path: Path) -> Node:
    name = call.name.replace("xrange", "range")
    reported = len(builder.left_out)
    args = builder.plain(call.args, path, name)
    if len(builder.left_out) > reported:  # A time must not lose its zone.
        raise UnknownError(f"a {name} with a {builder.left_out[reported].why}")
    try:
        if name == DEVICE:
            parts = (*args, None)[:2]
        else:
            parts = STANDARD[name].parts_of(_CLASSES[name](*plain(args)))
        check_parts(name, parts)
    except (TypeError, ValueError, OverflowError):
        raise UnknownError(name) from None
    return Tagged("standard", name, parts)


def _deque(builder: Builder, call: Call, path: Path) -> Node:
    first, maxlen = (*call.args, None, None)[:2]
    if type(first) not in (list, tuple, type(None)):
        raise UnknownError(call.name)
    return deque_node(builder.node([*(first or ()), *call.items], path), maxlen)


def _namespace(builder: Builder, call: Call, path: Path) -> Node:
    is_empty = call.state is None or builder.fields(call.state) == {}
    return {} if is_empty else rebuild_object(builder, call, path)


REBUILDERS: dict[str, Rebuilder] = {
    **dict.fromkeys([*STANDARD, "builtins.xrange"], _value),
    **dict.fromkeys(NAMESPACES, _namespace),
    "collections.deque": _deque,
}
