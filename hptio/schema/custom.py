"""Types that the program has taught us."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_RESERVED = ("hptio.", "jax.")


class Custom(NamedTuple):
    cls: type
    tag: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


BY_CLASS: dict[type, Custom] = {}
BY_TAG: dict[str, Custom] = {}


def register(
    cls: type[T], *, tag: str, encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Make instances of exactly this class savable.

    Args:
        cls: The class.
        tag: What files call it, which should therefore never change.
        encode: Gives anything that can be saved, tensors included.
        decode: Gets that back as a plain tree.

    Raises:
        ValueError: If the class is built in, or the tag is reserved or belongs to another class.

    Example:
        >>> from ipaddress import IPv4Address
        >>> hptio.register(IPv4Address, tag="ipv4", encode=str, decode=IPv4Address)
        >>> hptio.save({"host": IPv4Address("127.0.0.1")}, "run.hpt")
        >>> hptio.load("run.hpt")
        {'host': IPv4Address('127.0.0.1')}
    """
    if not isinstance(cls, type) or not isinstance(tag, str):
        raise TypeError(f"register takes a class and a string tag, not {cls!r} and {tag!r}")
    if cls in (type(None), bool, int, float, complex, str, bytes, list, tuple, dict):
        raise ValueError(f"{cls.__name__} is built in and cannot be registered")
    if tag.startswith(_RESERVED):
        raise ValueError(f"the tag {tag!r} is reserved, like all under {' and '.join(_RESERVED)}")
    # The same class may come again, as when a notebook's cell is run twice.
    taken = BY_TAG.get(tag)
    if taken and (taken.cls.__module__, taken.cls.__qualname__) != (
        cls.__module__,
        cls.__qualname__,
    ):
        raise ValueError(f"the tag {tag!r} already belongs to {taken.cls.__qualname__}")
    BY_CLASS[cls] = BY_TAG[tag] = Custom(cls, str.__str__(tag), encode, decode)
