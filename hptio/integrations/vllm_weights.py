"""Finds the weights that vLLM names, and gives them as tensors that each rank reads in part."""

import errno
import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import read_selection
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.formats import safetensors as safetensors_format
from hptio.formats.registry import HPT
from hptio.safetensors.reader import Reader
from hptio.storage.locating import folder_at


def _matches(name: str, pattern: str) -> bool:
    """Whether a glob matches the whole of a relative path."""
    path = PurePosixPath(name)
    return len(path.parts) == len(PurePosixPath(pattern).parts) and path.match(pattern)


class WeightsFolder:
    """A model's local folder, or its repository on the Hub."""

    def __init__(
        self,
        model: str,
        revision: str | None,
        hub: dict[str, Any],
        *,
        subfolder: str | None = None,
        base: str | None = None,
    ) -> None:
        if not os.path.exists(model):
            model = f"hf://{model}" + (f"@{quote(revision, safe='')}" if revision else "")
        self._folder = posixpath.join(model, subfolder or "")
        self._options = LoadOptions(base=base, storage_options={"hf": hub})

    def _names(self, patterns: Sequence[str] | None) -> list[str]:
        """Give the files that the first matching glob matches, or "" for the folder's model."""
        if not (folder := folder_at(self._folder, self._options.storage_options)):
            raise NotADirectoryError(errno.ENOTDIR, "expected a model's folder", self._folder)
        if patterns is None:
            return [""]
        names = {name.removesuffix(HPT.suffix) for name in folder.walk()}
        for pattern in patterns:
            if found := sorted(name for name in names if _matches(name, pattern)):
                return found
        raise FileNotFoundError(errno.ENOENT, f"no file matches {list(patterns)}", self._folder)

    def readers(self, patterns: Sequence[str] | None = None) -> list[Reader]:
        """Open the folder's model, or the files that the first matching glob matches."""
        as_torch = LoadOptions(framework="torch")
        return [
            Reader(open_checkpoint(self._folder + name, self._options), as_torch)
            for name in self._names(patterns)
        ]

    @contextmanager
    def headers(self, patterns: Sequence[str] | None = None) -> Iterator[str]:
        """Give a temporary folder whose safetensors file has the header, but no data."""
        entries = {
            name: safetensors_format.Entry(0, 0, tensor.dtype, tensor.shape)
            for reader in self.readers(patterns)
            for name, tensor in reader.tensors.items()
        }
        text = safetensors_format.render_header(entries, None)
        with TemporaryDirectory() as folder:
            Path(folder, "model.safetensors").write_bytes(
                safetensors_format.LENGTH.pack(len(text)) + text
            )
            yield folder


def _torch_functions(names: str) -> set[Callable[..., Any]]:
    """Give torch's methods, properties and functions of these names."""
    members = [getattr(torch.Tensor, name) for name in names.split()]
    methods = {each if callable(each) else each.__get__ for each in members}
    return methods | {vars(torch)[name] for name in names.split() if name in vars(torch)}


_SHAPE_QUERIES = _torch_functions(
    "__len__ dim dtype element_size is_contiguous is_floating_point layout nbytes ndim nelement "
    "numel requires_grad shape size stride"
)
_DEVICE_QUERIES = _torch_functions("device is_cpu is_cuda is_meta")
# Each gives views or a copy of its first argument, and changes nothing.
_REARRANGEMENTS = _torch_functions(
    "T __getitem__ chunk clone contiguous data detach flatten narrow permute reshape select split "
    "squeeze t transpose unbind unflatten unsqueeze view"
)
# Each only reads its last argument.
_COPIES = _torch_functions("__setitem__ copy_")


class _Backing:
    """The stored tensor behind some views, and its `values` once it has been read whole."""

    def __init__(self, stored: StoredTensor, owner: object) -> None:
        self.stored, self._owner = stored, owner
        self.values: Any = None

    def read(self, selection: Selection) -> Any:
        return read_selection(self.stored, selection).torch()


class DeferredTensor(torch.Tensor):  # type: ignore[misc]
    """A torch tensor that is read when it is used, and only in part if only that is copied.

    vLLM loads a rank's shard by taking a view of a whole tensor and copying it. So views stay
    unread, and a copy from one reads just its elements. Any other use reads the whole tensor once,
    and from then on its views share that memory, as real ones do.
    """

    _backing: _Backing
    _selection: Selection

    @classmethod
    def of(cls, stored: StoredTensor, owner: object = None) -> "DeferredTensor":
        """Wrap a tensor whose dtype is not packed. `owner` lives as long as any view does."""
        return cls._new_view(_Backing(stored, owner), Selection.everything(stored.shape))

    @classmethod
    def _new_view(cls, backing: _Backing, selection: Selection) -> "DeferredTensor":
        offset, shape, strides = selection
        # No hook sees `parameter.data = view`. It would take memory that is not there from a
        # tensor on the CPU, and refuses one on the meta device.
        view: DeferredTensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=backing.stored.dtype.torch, device="meta"
        )
        view._backing, view._selection = backing, selection
        return view

    def _view_of(self, tensor: Any) -> Any:
        offset, shape, strides = self._selection
        return tensor.as_strided(shape, strides, offset)

    @cached_property
    def _loaded(self) -> Any:
        backing = self._backing
        if backing.values is None:
            backing.values = backing.read(Selection.everything(backing.stored.shape))
        return self._view_of(backing.values)

    def _rearrange(self, function: Callable[..., Any]) -> Any:
        """Try a function on the meta device, and if it gives only views, leave those unread."""
        stored = self._backing.stored
        meta = torch.empty(stored.shape, dtype=stored.dtype.torch, device="meta")
        result = function(view := self._view_of(meta))
        if result is view:
            return self
        parts = tree_leaves(result)
        if any(part.untyped_storage() is not meta.untyped_storage() for part in parts):
            return function(self._backing.read(self._selection))
        if any(part.dtype != meta.dtype for part in parts):
            return function(self._loaded)

        def deferred(part: Any) -> DeferredTensor:
            selection = Selection(part.storage_offset(), tuple(part.shape), part.stride())
            return self._new_view(self._backing, selection)

        return tree_map_only(torch.Tensor, deferred, result)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and _is_unread(first := args[0]):
            if function in _DEVICE_QUERIES:
                return function(torch.empty(0, device="cpu"))
            if function in _SHAPE_QUERIES:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            others = tree_leaves((args[1:], kwargs))
            if function in _REARRANGEMENTS and not any(map(torch.is_tensor, others)):
                return first._rearrange(lambda tensor: function(tensor, *args[1:], **kwargs))
        elif function in _COPIES and _is_unread(last := args[-1]):
            args = (*args[:-1], last._backing.read(last._selection))
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda view: view._loaded, (args, kwargs or {}))
        return function(*args, **kwargs)


def _is_unread(value: Any) -> bool:
    return isinstance(value, DeferredTensor) and value._backing.values is None
