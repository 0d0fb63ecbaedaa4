"""Quantised, sparse and nested tensors, each as a dict of dense ones under torch's own names."""

from typing import Any

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.tree import Node, Path
from hptio.formats.pickle.builder import Builder, Rebuilder
from hptio.formats.pickle.spelling import UnknownError, name_of
from hptio.formats.pickle.tensors import layout_of, storage_of
from hptio.formats.pickle.unpickle import Call

QUANTISED = "torch._utils._rebuild_qtensor"
_ROWS, _COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_INDICES = {
    "torch.sparse_coo": ("indices",),
    **dict.fromkeys(("torch.sparse_csr", "torch.sparse_bsr"), _ROWS),
    **dict.fromkeys(("torch.sparse_csc", "torch.sparse_bsc"), _COLUMNS),
}


def _dense(builder: Builder, value: Any, path: Path) -> StoredTensor:
    """Numbers become tensors too, so that a format with nothing else holds them."""
    node = builder.node(value, path)
    if isinstance(node, StoredTensor):
        return node
    if not {type(each) for each in (node if isinstance(node, list | tuple) else [node])} <= {
        int,
        float,
    }:
        raise ValueError("a part of a tensor is no numbers")
    array = np.array(node)
    return MemoryTensor(array.astype(np.int64) if array.dtype == object else array, "torch")


def _parts(builder: Builder, names: tuple[str, ...], values: Any, path: Path) -> dict[str, Node]:
    return {
        name: _dense(builder, value, (*path, name))
        for name, value in zip(names, values, strict=True)
    }


def _quantised(builder: Builder, call: Call, path: Path) -> Node:
    storage, offset, shape, strides, (scheme, *parameters) = call.args[:5]
    storage, layout = storage_of(builder, storage), layout_of(builder, offset, shape, strides, path)
    if name_of(scheme) == "torch.per_tensor_affine":
        parts = _parts(builder, ("scale", "zero_point"), parameters, path)
    elif name_of(scheme).startswith("torch.per_channel_affine"):
        parts = _parts(builder, ("scale", "zero_point", "axis"), parameters, path)
    else:
        raise UnknownError(f"a tensor that is quantised as {name_of(scheme)}")
    if storage.packed_bits:
        if offset:
            raise UnknownError("a view of packed integers")
        parts |= _parts(builder, ("size", "bits"), (layout.shape, storage.packed_bits), path)
        layout = Selection.everything((storage.length,))
    return {"int_repr": builder.storages.tensor(storage, storage.dtype, layout)} | parts


def _sparse(builder: Builder, call: Call, path: Path) -> Node:
    layout, parts = call.args
    layout = layout.args[0] if isinstance(layout, Call) else name_of(layout)
    if type(layout) is not str or layout not in _INDICES:
        raise UnknownError("a sparse tensor of an unknown layout")
    names = (*_INDICES[layout], "values", "size")
    return _parts(builder, names, parts[: len(names)], path)


def _nested(builder: Builder, call: Call, path: Path) -> Node:
    return _parts(builder, ("buffer", "sizes", "strides", "offsets"), call.args, path)


REBUILDERS: dict[str, Rebuilder] = {
    QUANTISED: _quantised,
    "torch._utils._rebuild_nested_tensor": _nested,
    "torch._utils._rebuild_sparse_csr_tensor": _sparse,
    "torch._utils._rebuild_sparse_tensor": _sparse,
}
