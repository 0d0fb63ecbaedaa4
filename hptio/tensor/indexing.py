"""NumPy's basic indexing."""

import operator
from typing import Any

from hptio.runtime.lazy import np
from hptio.tensor.dtype import Shape


def basic_index(index: Any) -> tuple[Any, ...]:
    """The index as a tuple of integers, slices, `...` and `None`."""

    def basic(item: Any) -> Any:
        if item is None or item is ... or isinstance(item, slice):
            return item
        if isinstance(item, bool | np.bool_) or np.ndim(item) > 0 or not hasattr(item, "__index__"):
            raise IndexError(
                f"expected integers, slices, ... or None, found {type(item).__name__}; "
                "read the tensor first for other kinds of index"
            )
        return operator.index(item)

    return tuple(map(basic, index if isinstance(index, tuple) else (index,)))


def keeping_rank(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """With a `...`, under which NumPy gives an array of rank 0 instead of a scalar."""
    return items if ... in items else (*items, ...)


def shape_after(shape: Shape, items: tuple[Any, ...]) -> Shape:
    # NumPy judges the index, on an array that takes no memory.
    result: Shape = np.broadcast_to(np.empty((), bool), shape)[keeping_rank(items)].shape
    return result


def broadcasts(shape: Shape, into: Shape) -> bool:
    return len(shape) <= len(into) and all(
        length in (1, other) for length, other in zip(shape[::-1], into[::-1], strict=False)
    )
