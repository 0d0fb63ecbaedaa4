from functools import partial

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, Path
from hptio.formats.common.damage import parsing
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.zip.reader import ZIP_MAGICS, first_name, lists
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.objects import Module, rebuild_object, state_dict
from hptio.formats.pickle.rebuild import rebuild
from hptio.formats.pickle.spelling import name_of
from hptio.formats.pickle.unpickle import Call
from hptio.formats.torch.archive import TorchArchive
from hptio.formats.torch.reader import as_checkpoint
from hptio.formats.torchscript.classes import modules_in
from hptio.storage.source import Source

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
    """Tracing and freezing turn tensors into constants, which the code calls by these names."""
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
    is_state_dict = first_name(source).endswith(b"/data.pkl") and b"\x80\2c__torch__" not in head
    return not (is_state_dict and head[8] == 0) and lists(source, b"/constants.pkl")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    with parsing(source.name, "its pickle"):
        archive = TorchArchive(source, options.verify)
        classes: dict[str, Rebuilder] = {}
        for member in archive.members:
            if member.startswith("code/") and member.endswith(".py"):
                for name, buffers, parameters in modules_in(member, archive.read(member)):
                    classes[name] = partial(_module, classes, buffers, parameters)
        pickled = Call(_ROOT, (archive.unpickle("data"), archive.unpickle("constants")))
        more = classes | {f"torch.jit._pickle.{name}": _untyped for name in _TYPED}
        more[_ROOT] = _with_constants
        rebuilt = rebuild(pickled, archive.storages, archive.opcodes, archive.index_bytes, more)
    return as_checkpoint(source, archive.contents(rebuilt), "torchscript")
