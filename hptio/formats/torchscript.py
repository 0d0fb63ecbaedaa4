"""Reads the archives of `torch.jit.save`, as state dicts.

Only the archive's code says which fields of a module are its state. The code is searched, and never
run.
"""

import re
from collections.abc import Iterator
from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, Path
from hptio.formats.common.reading import ReadOptions, errors_as_damage
from hptio.formats.containers.zip import ZIP_MAGICS, first_member_name, has_member
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.objects import Module, rebuild_object, state_dict
from hptio.formats.pickle.unpickle import Call, name_of
from hptio.formats.torch.reader import TorchArchive
from hptio.storage.source import Source

_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?",
    re.MULTILINE,
)
_NAME = re.compile(r'"([^"]*)", ')


def _modules_in(member: str, code: bytes) -> Iterator[tuple[str, list[str] | None, list[str]]]:
    """Yield each module class's dotted name, buffers and parameters.

    Before torch 1.5 no buffers were listed, and they are None.
    """
    package = member.removeprefix("code/").removesuffix(".py").replace("/", ".")
    for found in _CLASS.finditer(code.decode()):
        name, parameters, buffers = found.groups()
        listed = None if buffers is None else _NAME.findall(buffers)
        yield f"{package[:200]}.{name[:200]}", listed, _NAME.findall(parameters)


# Functions that only attach a type to their first argument.
_TYPED = (
    "restore_type_tag",
    *(f"build_{kind}list" for kind in ("int", "double", "bool", "tensor")),
)
_ROOT = "the archive"


def _untyped(builder: Builder, call: Call, path: Path) -> Node:
    return builder.node(call.args[0], path)


def _module(
    classes: dict[str, Rebuilder],
    buffers: list[str] | None,
    parameters: list[str],
    builder: Builder,
    call: Call,
    path: Path,
) -> Node:
    """Rebuild an instance of one of the archive's module `classes` as its state dict."""
    if (fields := builder.fields(call.state)) is None:  # The class has its own __getstate__.
        return rebuild_object(builder, call, path)
    if buffers is None:
        buffers = [name for name, value in fields.items() if "_rebuild_" in name_of(value)]
    builder.spend(len(parameters) + len(buffers))
    state = {name: fields[name] for name in parameters + buffers}
    children = {name: value for name, value in fields.items() if name_of(value) in classes}
    others = {name: fields[name] for name in fields if name not in state and name not in children}
    return state_dict(builder, call.name, Module(state, children, others), path)


def _with_constants(builder: Builder, call: Call, path: Path) -> Node:
    """Rebuild the root module, and add the tensors that tracing or freezing made constants."""
    module, constants = call.args
    named = [(f"CONSTANTS.c{number}", value) for number, value in enumerate(constants)]
    root = builder.node(module, path)
    if not isinstance(root, dict):
        root = {"state": root}
    return type(root)([*root.items(), *builder.entries(named, path)])


def recognises(source: Source, head: bytes) -> bool:
    if not head.startswith(ZIP_MAGICS):
        return False
    # torch.save starts with its pickle, which spares most files a second look at the directory.
    starts_with_pickle = first_member_name(source).endswith(b"/data.pkl")
    is_uncompressed = head[8:9] == b"\0"
    if starts_with_pickle and is_uncompressed and b"\x80\2c__torch__" not in head:
        return False
    return has_member(source, b"/constants.pkl")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    with errors_as_damage(source.name, "its pickle"):
        archive = TorchArchive(source, options.verify)
        classes: dict[str, Rebuilder] = {}
        for member in archive.members:
            if member.startswith("code/") and member.endswith(".py"):
                for name, buffers, parameters in _modules_in(member, archive.read(member)):
                    classes[name] = partial(_module, classes, buffers, parameters)
        pickled = Call(_ROOT, (archive.unpickle("data"), archive.unpickle("constants")))
        more = classes | {f"torch.jit._pickle.{name}": _untyped for name in _TYPED}
        more[_ROOT] = _with_constants
        rebuilt = archive.build_tree(pickled, more)
    return rebuilt.checkpoint(source, "torchscript")
