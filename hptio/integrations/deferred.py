"""A torch tensor that is read when it is used, and only in part where that is all that is copied.

Code that loads a rank's share takes a view of a whole tensor and copies it. So views stay unread,
and a copy from one reads just its elements. Any other use reads the whole tensor once, and from
then on its views share that memory, as real ones do.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import read_selection


def _functions(names: str) -> set[Callable[..., Any]]:
    """torch's methods, properties and functions of these names."""
    members = [getattr(torch.Tensor, name) for name in names.split()]
    methods = {each if callable(each) else each.__get__ for each in members}
    return methods | {vars(torch)[name] for name in names.split() if name in vars(torch)}


_DESCRIPTIONS = _functions(
    "__len__ dim dtype element_size is_contiguous is_floating_point layout nbytes ndim nelement "
    "numel requires_grad shape size stride"
)
_PLACEMENTS = _functions("device is_cpu is_cuda is_meta")
# Each gives views or a copy of its first argument, and changes nothing.
_REARRANGEMENTS = _functions(
    "T __getitem__ chunk clone contiguous data detach flatten narrow permute reshape select split "
    "squeeze t transpose unbind unflatten unsqueeze view"
)
# Each only reads its last argument.
_COPIES = _functions("__setitem__ copy_")


class _Whole:
    """What the views of one stored tensor have in common."""

    def __init__(self, stored: StoredTensor, owner: object) -> None:
        self.stored, self._owner = stored, owner
        self.values: Any = None

    def read(self, selection: Selection) -> Any:
        return read_selection(self.stored, selection).torch()


class Deferred(torch.Tensor):  # type: ignore[misc]
    _whole: _Whole
    _selection: Selection

    @classmethod
    def of(cls, stored: StoredTensor, owner: object = None) -> "Deferred":
        """`owner` lives as long as any view does. The dtype must not be a packed one."""
        return cls._viewing(_Whole(stored, owner), Selection.everything(stored.shape))

    @classmethod
    def _viewing(cls, whole: _Whole, selection: Selection) -> "Deferred":
        offset, shape, strides = selection
        # No hook sees `parameter.data = view`. It would take memory that is not there from a
        # tensor on the CPU, and refuses one on the meta device.
        view: Deferred = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=whole.stored.dtype.torch, device="meta"
        )
        view._whole, view._selection = whole, selection
        return view

    def _selected_from(self, tensor: Any) -> Any:
        offset, shape, strides = self._selection
        return tensor.as_strided(shape, strides, offset)

    @cached_property
    def _real(self) -> Any:
        whole = self._whole
        if whole.values is None:
            whole.values = whole.read(Selection.everything(whole.stored.shape))
        return self._selected_from(whole.values)

    def _rearranged(self, function: Callable[..., Any]) -> Any:
        stored = self._whole.stored
        twin = torch.empty(stored.shape, dtype=stored.dtype.torch, device="meta")
        result = function(view := self._selected_from(twin))
        if result is view:
            return self
        parts = tree_leaves(result)
        if any(part.untyped_storage() is not twin.untyped_storage() for part in parts):
            return function(self._whole.read(self._selection))
        if any(part.dtype != twin.dtype for part in parts):
            return function(self._real)

        def deferred(part: Any) -> Deferred:
            selection = Selection(part.storage_offset(), tuple(part.shape), part.stride())
            return self._viewing(self._whole, selection)

        return tree_map_only(torch.Tensor, deferred, result)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and _is_unread(first := args[0]):
            if function in _PLACEMENTS:
                return function(torch.empty(0, device="cpu"))
            if function in _DESCRIPTIONS:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            others = tree_leaves((args[1:], kwargs))
            if function in _REARRANGEMENTS and not any(map(torch.is_tensor, others)):
                return first._rearranged(lambda tensor: function(tensor, *args[1:], **kwargs))
        elif function in _COPIES and _is_unread(last := args[-1]):
            args = (*args[:-1], last._whole.read(last._selection))
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, lambda view: view._real, (args, kwargs or {}))
        return function(*args, **kwargs)


def _is_unread(value: Any) -> bool:
    return isinstance(value, Deferred) and value._whole.values is None
