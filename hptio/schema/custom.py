"""Values that a file stores under a tag: registered types, OmegaConf configs, special arrays."""

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, Tagged
from hptio.schema.hints import is_subclass
from hptio.tensor.interop import jax_interop

T = TypeVar("T")

# These tags are stored in files.
OMEGACONF = "hptio.omegaconf"
#: A torch parameter that needs no gradient.
FROZEN = "hptio.frozen"
#: The name of a function in an Equinox module.
CODE = "hptio.code"
_RESERVED = ("hptio.", "jax.")


class Custom(NamedTuple):
    """A type that `register` has made savable."""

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
    if taken and _full_name(taken.cls) != _full_name(cls):
        raise ValueError(f"the tag {tag!r} already belongs to {taken.cls.__qualname__}")
    BY_CLASS[cls] = BY_TAG[tag] = Custom(cls, str.__str__(tag), encode, decode)


def _full_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def is_tagged_array(node: Node) -> bool:
    """Whether the node is a JAX random key, a weakly typed JAX array or a frozen parameter."""
    return (
        isinstance(node, Tagged)
        and node.kind == "custom"
        and (node.tag == FROZEN or jax_interop.is_tag(node.tag))
        and isinstance(node.value, StoredTensor)
    )


def is_omegaconf(cls: Any) -> bool:
    return is_subclass(cls, "omegaconf", "Container")


def is_omegaconf_node(node: Node) -> bool:
    return isinstance(node, Tagged) and (node.kind, node.tag) == ("custom", OMEGACONF)


def omegaconf_values(config: Any) -> Any:
    """The config as dicts and lists. Raises `ValueError` if an interpolation fails."""
    omegaconf = sys.modules["omegaconf"]
    try:
        return omegaconf.OmegaConf.to_container(config, resolve=True)
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ValueError(f"an interpolation fails: {' '.join(str(error).split())}") from error


def _escaped(value: Any) -> Any:
    """Escape each `${` in the values, so that a file cannot make OmegaConf call a resolver."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def make_omegaconf(values: Any) -> Any:
    """Make a config of these values. They stay as they are if OmegaConf has not been imported."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not isinstance(values, dict | list | tuple):
        return values
    return omegaconf.OmegaConf.create(_escaped(values), flags={"allow_objects": True})
