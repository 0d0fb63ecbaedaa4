"""Values of Python's and torch's own classes that are no more than a few numbers and names."""

import importlib.util
import re
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any, NamedTuple, TypeAlias

from hptio.errors import SchemaError
from hptio.runtime.lazy import require

Parts: TypeAlias = tuple[Any, ...]

DEVICE = "torch.device"
_MICROSECOND = timedelta(microseconds=1)


class Standard(NamedTuple):
    parts_of: Callable[[Any], Parts]
    make: Callable[..., Any]


def _zone_parts(zone: tzinfo) -> Parts:
    # The rules of a named zone lie in files, which a checkpoint must not choose.
    if type(zone) is not timezone:
        raise TypeError(f"the time zone {zone} is no fixed offset; use .astimezone(datetime.UTC)")
    offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
    return offset // _MICROSECOND, *name


def _zone(offset: int, *name: str) -> timezone:
    return timezone(timedelta(microseconds=offset), *name)


def _time_parts(value: time | datetime) -> Parts:
    zone = value.tzinfo and _zone_parts(value.tzinfo)
    return value.hour, value.minute, value.second, value.microsecond, value.fold, zone


def _time(hour: int, minute: int, second: int, micro: int, fold: int, zone: Parts | None) -> time:
    return time(hour, minute, second, micro, _zone(*zone) if zone else None, fold=fold)


def _date_parts(value: date) -> Parts:
    return value.year, value.month, value.day


def _device(kind: str, index: int | None) -> Any:
    name = kind if index is None else f"{kind}:{index}"
    if not importlib.util.find_spec("torch"):
        return name
    try:
        return require("torch", "torch").device(name)
    except RuntimeError:
        raise SchemaError(f"this torch has no device {name!r}") from None


#: By the name of the class, as a pickle spells it.
STANDARD = {
    "builtins.range": Standard(lambda value: (value.start, value.stop, value.step), range),
    "datetime.date": Standard(_date_parts, date),
    "datetime.time": Standard(_time_parts, _time),
    "datetime.datetime": Standard(
        lambda value: _date_parts(value) + _time_parts(value),
        lambda *parts: datetime.combine(date(*parts[:3]), _time(*parts[3:])),
    ),
    "datetime.timedelta": Standard(
        lambda value: (value.days, value.seconds, value.microseconds), timedelta
    ),
    "datetime.timezone": Standard(_zone_parts, _zone),
    DEVICE: Standard(lambda value: (value.type, value.index), _device),
}


def class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def check_parts(name: str, parts: Parts) -> None:
    """Raises `ValueError` or `TypeError` unless they are those of a value. Never imports torch."""
    if name == DEVICE:
        kind, index = parts
        is_numbered = type(index) is int and 0 <= index < 128
        is_sound = re.fullmatch(r"\w{1,64}", kind) and (index is None or is_numbered)
    else:
        parts_of, make = STANDARD[name]
        try:
            is_sound = parts_of(make(*parts)) == parts
        except OverflowError:
            is_sound = False
    if not is_sound:
        raise ValueError(f"these are not the parts of a {name}")
