"""Checks tensors against jaxtyping's annotations, such as `Float[Array, "vocab d"]`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, Path, Tagged, dotted
from hptio.schema.values import MismatchError
from hptio.tensor.interop import jax_interop


class Owner(NamedTuple):
    """A record in a model: its class, and where it is."""

    cls: Any
    path: Path


class NamedAxis(NamedTuple):
    """A named axis of one tensor. `dim` is jaxtyping's description of it."""

    dim: Any
    #: A tuple for a name such as `*batch`.
    length: Any
    path: Path
    #: The records around the tensor, outermost first.
    owners: tuple[Owner, ...]


def axes_of(node: Node, annotation: Any, path: Path, owners: tuple[Owner, ...]) -> list[NamedAxis]:
    """Check a tensor's dtype, rank and fixed lengths, and give its other axes.

    Raises:
        MismatchError: If it does not fit.
    """
    is_key = isinstance(node, Tagged) and jax_interop.is_key_tag(node.tag)
    tensor: StoredTensor = node.value if isinstance(node, Tagged) else node
    dtype = "prng_key" if is_key else tensor.dtype.value
    shape = tensor.shape[:-1] if is_key else tensor.shape
    dims, star = annotation.dims, annotation.index_variadic
    lengths: list[Any] = list(shape)
    if star is not None and len(shape) >= len(dims) - 1:
        # A name such as `*batch` takes all the axes that the other names leave.
        end = star + len(shape) - len(dims) + 1
        lengths[star:end] = [shape[star:end]]
    axes = [
        NamedAxis(dim, length, path, owners)
        for dim, length in zip(dims, lengths, strict=False)
        if not (getattr(dim, "broadcastable", False) and (length == 1 or type(length) is tuple))
    ]
    dtypes = annotation.dtypes if isinstance(annotation.dtypes, tuple | list) else [dtype]
    if (
        len(lengths) != len(dims)
        or not any(re.fullmatch(each, dtype) for each in dtypes)
        or any(disagreements(axes))
        or any(getattr(axis.dim, "size", axis.length) != axis.length for axis in axes)
    ):
        raise MismatchError(
            f"expected {annotation.dtype.__name__}[{annotation.dim_str!r}], "
            f"found a {dtype} tensor of shape {shape}"
        )
    return axes


def _declarer(axis: NamedAxis) -> Owner:
    """The record whose field has this axis."""
    return axis.owners[-1] if axis.owners else Owner(None, ())


class _Lengths:
    """The length that each name of an axis stands for.

    A name that several classes use has one length in the whole model. One that a single class uses,
    like the "in" of a linear layer, has one in each instance.
    """

    def __init__(self, named: list[NamedAxis]) -> None:
        self._classes: dict[str, set[Any]] = defaultdict(set)
        for axis in named:
            if not axis.dim.treepath:
                self._classes[axis.dim.name].add(_declarer(axis).cls)
        self._first: dict[tuple[str, Path | None], NamedAxis] = {}

    def bind(self, axis: NamedAxis) -> NamedAxis:
        """Record an axis, and return the first one that must have the same length."""
        name, scope = axis.dim.name, _declarer(axis).path
        if axis.dim.treepath:
            # "?n" is private to the instance, and to one position of its containers.
            return self._first.setdefault((f"?{name}", scope + axis.path[len(scope) + 1 :]), axis)
        is_shared = len(self._classes[name]) > 1
        return self._first.setdefault((name, None if is_shared else scope), axis)

    def evaluate(self, axis: NamedAxis) -> Any:
        """The length of an axis such as "3*d", or None if not all of its names are known."""
        names = {}
        for name in re.findall(r"[^\W\d]\w*", axis.dim.elem):
            scopes = [None, *(owner.path for owner in axis.owners)]
            for found in filter(None, (self._first.get((name, scope)) for scope in scopes)):
                names[name] = found.length
        try:
            # The text is an annotation in the program's own source, never anything from a file.
            return None if "{" in axis.dim.elem else eval(axis.dim.elem, names)
        except (NameError, ZeroDivisionError):
            return None


def disagreements(axes: list[NamedAxis]) -> Iterator[tuple[Path, str]]:
    """Find the axes whose lengths contradict those of earlier tensors."""
    named = [axis for axis in axes if hasattr(axis.dim, "name")]
    lengths = _Lengths(named)
    for axis in named:
        if (first := lengths.bind(axis)).length != axis.length:
            name, is_own = axis.dim.name, _declarer(first) == _declarer(axis)
            advice = "" if is_own else f"; if they may differ, write '?{name}'"
            found = f"its axis {name!r} is {axis.length}"
            yield axis.path, f"{found}, but is {first.length} in {dotted(first.path)!r}{advice}"
    for axis in axes:
        wanted = lengths.evaluate(axis) if hasattr(axis.dim, "elem") else None
        if wanted not in (None, axis.length):
            yield axis.path, f"its axis {axis.dim.elem!r} is {axis.length}, but should be {wanted}"
