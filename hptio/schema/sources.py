"""Converts what callers pass as a source or a base, beyond files, to checkpoints and trees."""

import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.checkpoint import LoadedBase
from hptio.checkpoint.in_memory import MemoryTensor, wrap_tensor
from hptio.checkpoint.ranges import read_all
from hptio.checkpoint.tree import Node, Path, dotted, map_tensors, tensors_of
from hptio.errors import FormatError, SchemaError
from hptio.folders.index import read_json
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.save_queue import absolute_location
from hptio.formats.safetensors import DTYPES
from hptio.gpu.ring import StagingRings
from hptio.runtime import limits
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.schema import custom, modules
from hptio.schema.encode import as_tree
from hptio.schema.records import children_of, stored_key
from hptio.schema.values import MismatchError
from hptio.storage.folder import FileIn
from hptio.tensor import Tensor
from hptio.tensor.frameworks import framework_of
from hptio.tensor.interop import jax_interop


class _HandleTensor(StoredTensor):
    """A tensor of an open `safetensors.safe_open` handle."""

    __slots__ = ("_handle", "_name")

    def __init__(self, handle: Any, name: str) -> None:
        self._handle, self._name = handle, name
        part = handle.get_slice(name)
        self.dtype, self.shape = DTYPES[part.get_dtype()], tuple(part.get_shape())
        self.framework = None
        self.nbytes = self.dtype.nbytes(self.shape)

    @property
    def granule(self) -> int:
        return self.nbytes

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        if self.dtype.kind == "float":
            _ = self.dtype.numpy  # A NumPy handle knows bfloat16 only once ml_dtypes is imported.
        MemoryTensor(self._handle.get_tensor(self._name), None).read_into(start, out, scratch)


def _is_handle(src: Any) -> bool:
    library = sys.modules.get("safetensors")
    return library is not None and isinstance(src, library.safe_open)


def open_source(src: Any, options: LoadOptions) -> AbstractContextManager[Checkpoint]:
    """Open a file, a dict of tensors or a `safe_open` handle. An open checkpoint stays open."""
    if isinstance(src, Checkpoint):
        return nullcontext(src)
    if isinstance(src, Mapping):
        return Checkpoint(as_tree(src), format="dict", name="the dict")
    if _is_handle(src):
        names = src.keys()
        return Checkpoint(
            {name: _HandleTensor(src, name) for name in names},
            format="safetensors",
            name="the handle",
            metadata=src.metadata() or {},
        )
    return open_checkpoint(src, options)


def read_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    """Read the config.json beside the weights. Raises `MismatchError` if there is none."""
    try:
        if checkpoint.folder is None:
            raise FileNotFoundError
        source = checkpoint.folder.open("config.json")
    except FileNotFoundError:
        raise MismatchError("there is no config.json beside the weights; pass config=") from None
    with closing(source):
        config = read_json(source)
    if not isinstance(config, dict):
        raise FormatError(f"{source.name}: expected a JSON object, found {type(config).__name__}")
    return config


_NEEDS_NO_CONVERSION = str, os.PathLike, bytes, bytearray, memoryview, FileIn, LoadedBase


def as_base(base: Any) -> Any:
    """Convert a `base=` argument. A module, a tree or an open checkpoint becomes a `LoadedBase`."""
    if base is None or isinstance(base, _NEEDS_NO_CONVERSION):
        return base
    if isinstance(base, Checkpoint):
        return LoadedBase(base.root, os.path.basename(base.name), base.dependencies)
    if hasattr(base, "read") or (root := _tensors_in(base, (), StagingRings())) is None:
        return base
    return LoadedBase(root)


def _tensors_in(value: Any, path: Path, rings: StagingRings) -> Node:
    """The tensors of a base as a tree, under the names that a save gives them."""
    limits.NESTING.check(len(path), "the base")
    if framework := framework_of(type(value)):
        try:
            elements = jax_interop.untag(value)[0] if framework == "jax" else value
            return wrap_tensor(elements, framework, rings)
        except (TypeError, ValueError) as error:
            raise SchemaError(f"{dotted(path)!r} cannot be a base: {error}") from error
    if isinstance(value, StoredTensor):
        return value
    if registered := custom.BY_CLASS.get(type(value)):
        return _tensors_in(registered.encode(value), path, rings)
    if modules.is_nnx_variable(value):
        return _tensors_in(modules.unbox(value), path, rings)
    if modules.has_state_dict(type(value)) and not modules.is_module(type(value)):
        value = value.state_dict()
    if (children := children_of(value)) is None:
        return None
    keys = map(stored_key, children)
    return {
        key: _tensors_in(child, (*path, key), rings)
        for key, child in zip(keys, children.values(), strict=True)
    }


def snapshot_base(base: Any, threads: int | None) -> Any:
    """Convert a base for a background save: copy its tensors, or make its path absolute."""
    if not isinstance(base := as_base(base), LoadedBase):
        return absolute_location(base)
    with Workers(threads) as workers:
        copies = as_memory_tensors(read_all(tensors_of(base.root), workers))
    return LoadedBase(
        map_tensors(base.root, lambda _, old: copies[old]), base.name, base.dependencies
    )


def as_memory_tensors(data: dict[StoredTensor, memoryview]) -> dict[StoredTensor, StoredTensor]:
    """For each tensor whose data has been read, a tensor over that data."""
    return {
        old: MemoryTensor(Tensor.frombuffer(data[old], old.dtype, old.shape), old.framework)
        for old in data
    }
