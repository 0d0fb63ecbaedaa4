"""What `base=` takes beyond files: a module, a tree of tensors or an open checkpoint."""

import os
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import MemoryTensor, callers_tensor
from hptio.checkpoint.held import HeldBase
from hptio.checkpoint.reading import read_all
from hptio.checkpoint.tree import Node, Path, dotted, map_tensors, tensors_of
from hptio.errors import SchemaError
from hptio.folders.order import anchored
from hptio.gpu.ring import Rings
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.schema import custom, flax, modules
from hptio.schema.children import children_of, stored_key
from hptio.storage.folder import FileIn
from hptio.tensor import Tensor
from hptio.tensor.frameworks import framework_of
from hptio.tensor.interop import jax_interop

_READY = str, os.PathLike, bytes, bytearray, memoryview, FileIn, HeldBase


def _tensors_in(value: Any, path: Path, rings: Rings) -> Node:
    """Under the names that a save gives them. Nothing else in a base matters."""
    limits.NESTING.check(len(path), "the base")
    if framework := framework_of(type(value)):
        try:
            elements = jax_interop.untag(value)[0] if framework == "jax" else value
            return callers_tensor(elements, framework, rings)
        except (TypeError, ValueError) as error:
            raise SchemaError(f"{dotted(path)!r} cannot be a base: {error}") from error
    if isinstance(value, StoredTensor):
        return value
    if registered := custom.BY_CLASS.get(type(value)):
        return _tensors_in(registered.encode(value), path, rings)
    if flax.is_variable(value):
        return _tensors_in(flax.unboxed(value), path, rings)
    if modules.has_state_dict(type(value)) and not modules.is_module(type(value)):
        value = value.state_dict()
    if (children := children_of(value)) is None:
        return None
    keys = map(stored_key, children)
    return {
        key: _tensors_in(child, (*path, key), rings)
        for key, child in zip(keys, children.values(), strict=True)
    }


def as_base(base: Any) -> Any:
    """As the packages below take it: None, whatever names a file, or a `HeldBase`."""
    if base is None or isinstance(base, _READY):
        return base
    if isinstance(base, Checkpoint):
        return HeldBase(base.root, os.path.basename(base.name), base.lineage)
    if hasattr(base, "read") or (root := _tensors_in(base, (), Rings())) is None:
        return base
    return HeldBase(root)


def as_copies(data: dict[StoredTensor, memoryview]) -> dict[StoredTensor, StoredTensor]:
    return {
        old: MemoryTensor(Tensor.frombuffer(data[old], old.dtype, old.shape), old.framework)
        for old in data
    }


def lasting_base(base: Any, threads: int | None) -> Any:
    """The same base, whatever becomes of the caller's tensors and of the working folder."""
    if not isinstance(base := as_base(base), HeldBase):
        return anchored(base)
    with Workers(threads) as workers:
        copies = as_copies(read_all(tensors_of(base.root), workers))
    return HeldBase(map_tensors(base.root, lambda _, old: copies[old]), base.name, base.lineage)
