"""Python's own containers and values."""

import os
import pathlib
from collections import Counter, OrderedDict, defaultdict
from typing import Any

from hptio.checkpoint.tree import DEFAULT_FACTORIES, Node, Path, Tagged
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.spelling import (
    UnknownError,
    binary,
    bytes_in,
    name_of,
    pairs_of,
)
from hptio.formats.pickle.unpickle import Call

_MAPPINGS: dict[str, type] = {
    "builtins.dict": dict,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": defaultdict,
}
_FACTORIES = {f"{cls.__module__}.{name}": cls for name, cls in DEFAULT_FACTORIES.items() if cls} | {
    "builtins.long": int,
    "builtins.unicode": str,
}
_PATHS = {
    "PosixPath": "local",
    "PurePosixPath": "posix",
    "WindowsPath": "local" if os.name == "nt" else "windows",
    "PureWindowsPath": "windows",
}


def set_metadata(builder: Builder, state: OrderedDict[Any, Any], value: Any, path: Path) -> None:
    """The versions of a state dict's modules."""
    path = (*path, "_metadata")
    try:
        state._metadata = builder.plain(value, path, "an attribute that holds tensors")  # type: ignore[attr-defined]
    except UnknownError as unknown:
        builder.leave_out(path, str(unknown), value)


def _mapping(builder: Builder, call: Call, path: Path) -> Node:
    cls, pairs = _MAPPINGS[call.name], pairs_of(call)
    result = cls()
    if cls is defaultdict:
        result.default_factory = _FACTORIES.get(name_of(call.args[0])) if call.args else None
    elif call.args:
        (initial,) = call.args
        pairs = (pairs_of(initial) if isinstance(initial, Call) else list(initial)) + pairs
    for key, value in builder.entries(pairs, path):
        result[key] = value
    if (fields := builder.fields(call.state)) is None and call.state is not None:
        builder.leave_out(path, "only the attributes of the dict", call.state)
    for name, value in (fields or {}).items():
        if cls is OrderedDict and name == "_metadata":
            set_metadata(builder, result, value, path)
        else:
            builder.leave_out((*path, name), "an attribute", value)
    return result


def _set(builder: Builder, call: Call, path: Path) -> Node:
    members = [*(call.args[0] if call.args else ()), *call.items]
    entries = builder.entries(((member, None) for member in members), path)
    return (set if call.name == "builtins.set" else frozenset)(key for key, _ in entries)


def _complex(builder: Builder, call: Call, path: Path) -> Node:
    real, imaginary = call.args
    return complex(real, imaginary)


def _binary(builder: Builder, call: Call, path: Path) -> Node:
    content, encoding = binary(call)
    content = builder.node(content, path)
    return content.encode(encoding) if isinstance(content, str) else content


def _buffer(builder: Builder, call: Call, path: Path) -> Node:
    if type(content := builder.node(call.state[0], path)) not in (bytes, str):
        raise ValueError("a BytesIO holds no bytes")
    return bytes_in(content)


def _path(builder: Builder, call: Call, path: Path) -> Node:
    form = _PATHS[name := call.name.rpartition(".")[2]]
    cls = pathlib.PureWindowsPath if "Windows" in name else pathlib.PurePosixPath
    value = cls(*builder.node(call.args, path))
    return Tagged("path", form, value.as_posix() if form == "local" else str(value))


REBUILDERS: dict[str, Rebuilder] = {
    **dict.fromkeys(_MAPPINGS, _mapping),
    **{f"{module}.{name}": _path for module in ("pathlib", "pathlib._local") for name in _PATHS},
    **dict.fromkeys(("_codecs.encode", "builtins.bytearray", "builtins.bytes"), _binary),
    "_io.BytesIO": _buffer,
    "builtins.complex": _complex,
    "builtins.frozenset": _set,
    "builtins.set": _set,
}
