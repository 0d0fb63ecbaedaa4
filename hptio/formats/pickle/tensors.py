"""torch's dense tensors, and what wraps them."""

from dataclasses import replace
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, Size, dotted
from hptio.formats.pickle.blobs import Blob
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.legacy import read_legacy
from hptio.formats.pickle.objects import rebuild_object
from hptio.formats.pickle.spelling import UnknownError, binary, bytes_in, name_of
from hptio.formats.pickle.storages import DTYPES, Storage, Storages
from hptio.formats.pickle.unpickle import Call
from hptio.storage.source import BytesSource

INLINE_STORAGE = "torch.storage._load_from_bytes"
PARAMETERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
)
META = "torch._utils._rebuild_meta_tensor_no_storage"
_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_A_PART = "one rank's part of a {}; save it with torch.distributed.checkpoint, or gather it first"


def _inline_storage(builder: Builder, value: Any) -> Storage:
    """A plain pickle has no identifiers: each storage is a whole legacy file."""
    content, _ = binary(value)
    if (key := f"/{id(content)}") not in builder.storages.declared:
        file = content.data if isinstance(content, Blob) else BytesSource(bytes_in(value))
        file.name, inner = builder.where, Storages(builder.where)
        storage = read_legacy(file, inner, builder.opcodes).pickled
        if not isinstance(storage, Storage):
            raise ValueError("the bytes of a storage hold something else")
        builder.storages.supply(key, inner.data[storage.key])
        builder.storages.declared[key] = replace(storage, key=key)
    return builder.storages.declared[key]


def storage_of(builder: Builder, value: Any) -> Storage:
    if isinstance(value, Call) and value.name == INLINE_STORAGE:
        return _inline_storage(builder, value.args[0])
    if not isinstance(value, Storage):
        raise UnknownError(f"a tensor over {name_of(value)}")
    return value


def layout_of(builder: Builder, offset: Any, shape: Any, strides: Any, path: Path) -> Selection:
    shape, strides = (
        _size(builder, axes, path) if isinstance(axes, Call) else tuple(axes)
        for axes in (shape, strides)
    )
    return Selection(offset, shape, strides)


def _size(builder: Builder, call: Call, path: Path) -> Node:
    return Size(builder.integers(call.args[0], path))


def _storage(builder: Builder, call: Call, path: Path) -> Node:
    return builder.node(storage_of(builder, call), path)


def _tensor(builder: Builder, call: Call, path: Path) -> Node:
    storage, offset, shape, strides, *rest = call.args[:8]
    storage = storage_of(builder, storage)
    dtype, rest = storage.dtype, rest[2:]  # Past requires_grad and the backward hooks.
    if call.name.endswith("v3"):
        if (name := name_of(rest.pop(0))) not in DTYPES:
            raise UnknownError(f"a tensor of {name}")
        dtype = DTYPES[name]
    flags = builder.node(rest[0], (*path, "flags")) if rest and rest[0] is not None else {}
    if flags.keys() - {"conj", "neg"}:
        raise UnknownError("a tensor with unknown flags")
    layout = layout_of(builder, offset, shape, strides, path)
    # torch looks only at whether a flag is there.
    return builder.storages.tensor(storage, dtype, layout, "conj" in flags, "neg" in flags)


def _wrapped(builder: Builder, inner: Any, state: Any, path: Path) -> Node:
    if not name_of(inner).startswith("torch."):
        raise UnknownError(name_of(inner))
    tensor = builder.node(inner, path)
    if state is not None and not (isinstance(state, Call) and not state.items):
        builder.leave_out(path, "only the attributes of the tensor", state)
    return tensor


def _parameter(builder: Builder, call: Call, path: Path) -> Node:
    with_state = call.name.endswith("with_state")
    return _wrapped(builder, call.args[0], call.args[3] if with_state else None, path)


def _distributed(builder: Builder, fields: dict[str, Any], path: Path) -> Node:
    """A DTensor is whole on each axis of its mesh that it is replicated on, or that is 1 long."""
    spec = builder.fields(fields["_spec"].state) or {}
    placements = [name_of(placement).rpartition(".")[2] for placement in spec["placements"]]
    local = builder.node(fields["_local_tensor"], path)
    shape = builder.integers(spec["tensor_meta"].args[0], path)
    if set(placements) - {"Replicate", "Shard"} or getattr(local, "shape", None) != shape:
        raise UnknownError(_A_PART.format("DTensor"))
    return local


def _subclass(builder: Builder, call: Call, path: Path) -> Node:
    function, cls, args, state = call.args
    if name_of(function) == _WRAPPER:  # It has no values but those of its fields.
        fields = builder.fields(state) or {}
        if {"_local_tensor", "_spec"} <= fields.keys():
            return _distributed(builder, fields, path)
        if name_of(cls).endswith(".ShardedTensor"):
            raise UnknownError(_A_PART.format("ShardedTensor"))
        return rebuild_object(builder, Call(name_of(cls), (), state), path)
    tensor = _wrapped(builder, Call(name_of(function), args), state, path)
    if name_of(cls) != "torch.Tensor":
        builder.leave_out(path, f"only the class {name_of(cls)} of the tensor", None)
    return tensor


def _from_device(builder: Builder, call: Call, path: Path) -> Node:
    """Devices without storages save a copy, in the nearest dtype that the copy can have."""
    data, name = builder.node(call.args[0], (*path, "data")), name_of(call.args[1])
    if not isinstance(data, StoredTensor) or (dtype := DTYPES.get(name)) is None:
        raise UnknownError(f"a tensor of {name}")
    data.framework = "torch"
    if dtype is not data.dtype and not dtype.kind == data.dtype.kind == "float":
        raise UnknownError(f"a tensor that is yet to be cast to {name}")
    return data if dtype is data.dtype else CastTensor(data, dtype, dotted(path))


def _meta(builder: Builder, call: Call, path: Path) -> Node:
    raise UnknownError("a placeholder on the meta device, without values")


REBUILDERS: dict[str, Rebuilder] = {
    **dict.fromkeys(PARAMETERS, _parameter),
    INLINE_STORAGE: _storage,
    META: _meta,
    "torch.Size": _size,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_xla_tensor": _from_device,
}
