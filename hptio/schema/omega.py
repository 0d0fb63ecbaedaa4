"""OmegaConf's configs, which are stored as their resolved values."""

import re
import sys
from typing import Any

from hptio.checkpoint.tree import Node, Tagged
from hptio.schema.modules import is_subclass

TAG = "hptio.omegaconf"


def is_config(cls: Any) -> bool:
    return is_subclass(cls, "omegaconf", "Container")


def is_config_node(node: Node) -> bool:
    return isinstance(node, Tagged) and (node.kind, node.tag) == ("custom", TAG)


def values_of(config: Any) -> Any:
    """The config as dicts and lists. Raises `ValueError` if an interpolation fails."""
    omegaconf = sys.modules["omegaconf"]
    try:
        return omegaconf.OmegaConf.to_container(config, resolve=True)
    except omegaconf.errors.OmegaConfBaseException as error:
        raise ValueError(f"an interpolation fails: {' '.join(str(error).split())}") from error


def _escaped(value: Any) -> Any:
    """The values with each `${` as mere text, so that a file can call no resolver."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_escaped, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def config_of(values: Any) -> Any:
    """A config of these values, or just them in a program that has not imported OmegaConf."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or not isinstance(values, dict | list | tuple):
        return values
    return omegaconf.OmegaConf.create(_escaped(values), flags={"allow_objects": True})
