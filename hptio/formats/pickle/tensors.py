"""Rebuilds torch's tensors.

A quantised, sparse or nested tensor becomes a dict of dense ones, under torch's own names.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import CastTensor
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path, Size, dotted
from hptio.formats.common.reading import UnreadableError
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.objects import rebuild_object
from hptio.formats.pickle.storages import DTYPES, Storage, Storages, read_legacy
from hptio.formats.pickle.unpickle import Blob, Call, bytes_in, bytes_literal, name_of
from hptio.storage.source import BytesSource

INLINE_STORAGE = "torch.storage._load_from_bytes"
PARAMETERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch.nn.parameter.Parameter",
)
META = "torch._utils._rebuild_meta_tensor_no_storage"
_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_ONE_RANKS_PART = (
    "one rank's part of a {}; save it with torch.distributed.checkpoint, or gather it first"
)


def _inline_storage(builder: Builder, value: Any) -> Storage:
    """Read a storage that a plain pickle holds as bytes, which are a whole legacy torch file."""
    content, _ = bytes_literal(value)
    key = f"/{id(content)}"
    if key not in builder.storages.declared:
        file = content.data if isinstance(content, Blob) else BytesSource(bytes_in(value))
        file.name, inner = builder.where, Storages(builder.where)
        storage = read_legacy(file, inner, builder.opcodes).pickled
        if not isinstance(storage, Storage):
            raise ValueError(f"expected a pickled storage, found {name_of(storage)}")
        builder.storages.supply(key, inner.data[storage.key])
        builder.storages.declared[key] = replace(storage, key=key)
    return builder.storages.declared[key]


def _storage_of(builder: Builder, value: Any) -> Storage:
    if isinstance(value, Call) and value.name == INLINE_STORAGE:
        return _inline_storage(builder, value.args[0])
    if not isinstance(value, Storage):
        raise UnreadableError(f"a tensor over {name_of(value)}")
    return value


def _layout_of(builder: Builder, offset: Any, shape: Any, strides: Any, path: Path) -> Selection:
    shape, strides = (
        _size(builder, axes, path) if isinstance(axes, Call) else tuple(axes)
        for axes in (shape, strides)
    )
    return Selection(offset, shape, strides)


def _size(builder: Builder, call: Call, path: Path) -> Node:
    return Size(builder.integers(call.args[0], path))


def _storage(builder: Builder, call: Call, path: Path) -> Node:
    return builder.node(_storage_of(builder, call), path)


def _tensor(builder: Builder, call: Call, path: Path) -> Node:
    storage, offset, shape, strides, *rest = call.args[:8]
    storage = _storage_of(builder, storage)
    dtype, rest = storage.dtype, rest[2:]  # Past requires_grad and the backward hooks.
    if call.name.endswith("v3"):
        if (name := name_of(rest.pop(0))) not in DTYPES:
            raise UnreadableError(f"a tensor of {name}")
        dtype = DTYPES[name]
    flags = builder.node(rest[0], (*path, "flags")) if rest and rest[0] is not None else {}
    if flags.keys() - {"conj", "neg"}:
        raise UnreadableError("a tensor with unknown flags")
    layout = _layout_of(builder, offset, shape, strides, path)
    # torch looks only at whether a flag is there.
    return builder.storages.tensor(storage, dtype, layout, "conj" in flags, "neg" in flags)


def _wrapped(builder: Builder, inner: Any, state: Any, path: Path) -> Node:
    """Rebuild the tensor inside a parameter or a subclass, and leave out its attributes."""
    if not name_of(inner).startswith("torch."):
        raise UnreadableError(name_of(inner))
    tensor = builder.node(inner, path)
    if state is not None and not (isinstance(state, Call) and not state.items):
        builder.leave_out(path, "only the attributes of the tensor", state)
    return tensor


def _parameter(builder: Builder, call: Call, path: Path) -> Node:
    with_state = call.name.endswith("with_state")
    return _wrapped(builder, call.args[0], call.args[3] if with_state else None, path)


def _dtensor(builder: Builder, fields: dict[str, Any], path: Path) -> Node:
    """Rebuild a DTensor whose local part is the whole tensor. Any other is unreadable."""
    spec = builder.fields(fields["_spec"].state) or {}
    placements = [name_of(placement).rpartition(".")[2] for placement in spec["placements"]]
    local = builder.node(fields["_local_tensor"], path)
    shape = builder.integers(spec["tensor_meta"].args[0], path)
    if set(placements) - {"Replicate", "Shard"} or getattr(local, "shape", None) != shape:
        raise UnreadableError(_ONE_RANKS_PART.format("DTensor"))
    return local


def _subclass(builder: Builder, call: Call, path: Path) -> Node:
    """Rebuild an instance of a subclass of `torch.Tensor`."""
    function, cls, args, state = call.args
    if name_of(function) == _WRAPPER:  # It has no values but those of its fields.
        fields = builder.fields(state) or {}
        if {"_local_tensor", "_spec"} <= fields.keys():
            return _dtensor(builder, fields, path)
        if name_of(cls).endswith(".ShardedTensor"):
            raise UnreadableError(_ONE_RANKS_PART.format("ShardedTensor"))
        return rebuild_object(builder, Call(name_of(cls), (), state), path)
    tensor = _wrapped(builder, Call(name_of(function), args), state, path)
    if name_of(cls) != "torch.Tensor":
        builder.leave_out(path, f"only the class {name_of(cls)} of the tensor", None)
    return tensor


def _from_device(builder: Builder, call: Call, path: Path) -> Node:
    """Rebuild a tensor from a device without storages, which saved a copy in a nearby dtype."""
    data, name = builder.node(call.args[0], (*path, "data")), name_of(call.args[1])
    if not isinstance(data, StoredTensor) or (dtype := DTYPES.get(name)) is None:
        raise UnreadableError(f"a tensor of {name}")
    data.framework = "torch"
    if dtype is not data.dtype and not dtype.kind == data.dtype.kind == "float":
        raise UnreadableError(f"a tensor that is yet to be cast to {name}")
    return data if dtype is data.dtype else CastTensor(data, dtype, dotted(path))


def _meta(builder: Builder, call: Call, path: Path) -> Node:
    raise UnreadableError("a placeholder on the meta device, without values")


QUANTISED = "torch._utils._rebuild_qtensor"
_ROWS, _COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    "torch.sparse_coo": ("indices",),
    **dict.fromkeys(("torch.sparse_csr", "torch.sparse_bsr"), _ROWS),
    **dict.fromkeys(("torch.sparse_csc", "torch.sparse_bsc"), _COLUMNS),
}


def _dense(builder: Builder, value: Any, path: Path) -> StoredTensor:
    """Build one part of a composite tensor. Numbers become tensors, which any format can hold."""
    node = builder.node(value, path)
    if isinstance(node, StoredTensor):
        return node
    numbers = node if isinstance(node, list | tuple) else [node]
    if not set(map(type, numbers)) <= {int, float}:
        raise ValueError("expected numbers in a part of a quantised, sparse or nested tensor")
    array = np.array(node)
    return MemoryTensor(array.astype(np.int64) if array.dtype == object else array, "torch")


def _parts(builder: Builder, names: tuple[str, ...], values: Any, path: Path) -> dict[str, Node]:
    return {
        name: _dense(builder, value, (*path, name))
        for name, value in zip(names, values, strict=True)
    }


def _quantised(builder: Builder, call: Call, path: Path) -> Node:
    storage, offset, shape, strides, (scheme, *parameters) = call.args[:5]
    storage = _storage_of(builder, storage)
    layout = _layout_of(builder, offset, shape, strides, path)
    if name_of(scheme) == "torch.per_tensor_affine":
        parts = _parts(builder, ("scale", "zero_point"), parameters, path)
    elif name_of(scheme).startswith("torch.per_channel_affine"):
        parts = _parts(builder, ("scale", "zero_point", "axis"), parameters, path)
    else:
        raise UnreadableError(f"a tensor that is quantised as {name_of(scheme)}")
    if storage.packed_bits:
        if offset:
            raise UnreadableError("a view of packed integers")
        parts |= _parts(builder, ("size", "bits"), (layout.shape, storage.packed_bits), path)
        layout = Selection.everything((storage.length,))
    return {"int_repr": builder.storages.tensor(storage, storage.dtype, layout)} | parts


def _sparse(builder: Builder, call: Call, path: Path) -> Node:
    layout, parts = call.args
    layout = layout.args[0] if isinstance(layout, Call) else name_of(layout)
    if type(layout) is not str or layout not in _INDICES:
        raise UnreadableError("a sparse tensor of an unknown layout")
    names = (*_INDICES[layout], "values", "size")
    return _parts(builder, names, parts[: len(names)], path)


def _nested(builder: Builder, call: Call, path: Path) -> Node:
    return _parts(builder, ("buffer", "sizes", "strides", "offsets"), call.args, path)


REBUILDERS: dict[str, Rebuilder] = {
    **dict.fromkeys(PARAMETERS, _parameter),
    INLINE_STORAGE: _storage,
    META: _meta,
    QUANTISED: _quantised,
    "torch.Size": _size,
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _from_device,
    "torch._utils._rebuild_device_tensor_from_numpy": _from_device,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_xla_tensor": _from_device,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_sparse_tensor": _sparse,
}
