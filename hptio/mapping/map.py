"""`Map`, which says how one tensor or one field comes from a checkpoint, and its checks."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hptio.mapping.names import placeholders
from hptio.mapping.pattern import Pattern
from hptio.tensor.strided import basic_index

_UNSET: Any = object()
_SOURCES = ("name", "tensor_name", "concat", "value", "config")
#: What is done to a tensor once it is found.
_CHANGES = ("split", "part", "select", "transpose", "rearrange", "sizes", "forward", "backward")
_OPTIONS = (*_SOURCES, "axis", "stack", *_CHANGES, "path", "vec_len")
_TYPES = {
    **dict.fromkeys(("name", "config", "path", "stack", "rearrange"), str),
    **dict.fromkeys(("vec_len", "part", "axis"), int),
    "transpose": bool,
}


class Map:
    """Says how a tensor comes from a checkpoint's: in a `Remap`, or on a field of a dataclass.

    The steps apply in this order: `concat`, `split` or `select`, `stack`, `transpose`, `rearrange`,
    `forward`. An export runs them backwards. A size is an integer, or a key of the `config.json`
    beside the weights.

    Args:
        name: The source's name. On a field it is relative, and "" adds no segment.
        tensor_name: An absolute name, or several of which the first present wins.
        concat: Parts to join along `axis`, each a name or a `Map`.
        split: The proportions of the parts of a fused tensor along `axis`, as sizes.
        part: Which of those to take, from 0.
        axis: For `concat` and `split`.
        stack: A placeholder in the names. Its values, from 0 on, make a new first axis.
        rearrange: A pattern in einops' notation.
        sizes: For the axes that the pattern names.
        transpose: Whether to swap the last two axes.
        select: A basic index into the tensor.
        forward: A function of a NumPy array. Floats narrower than float32 come as float32.
        backward: Its inverse, without which an export is refused.
        value: For a field: a constant.
        config: For a field: a key of the config.
        path: For a field: apply only within the dataclass at this path, or at those that match it.
        vec_len: For a field: exactly this many items.

    Raises:
        TypeError: For an argument of the wrong type.
        ValueError: For a wrong pattern, or arguments that contradict each other.

    Example:
        >>> @dataclass
        ... class Net(hptio.FromSafeTensors):
        ...     query: Annotated[np.ndarray, hptio.Map("qkv.weight", split=(1, 1, 1), part=0)]
        >>> Net.from_safetensors({"qkv.weight": np.arange(6)})
        Net(query=array([0, 1]))
    """

    # Maps compare by identity: `Annotated` caches by equality, under which 1 is True.
    __slots__ = _OPTIONS

    def __init__(
        self,
        name: str | None = None,
        *,
        tensor_name: str | tuple[str, ...] | None = None,
        concat: Sequence["str | Map"] | None = None,
        split: Sequence[int | str] | None = None,
        part: int | None = None,
        axis: int = 0,
        stack: str | None = None,
        rearrange: str | None = None,
        sizes: Mapping[str, int | str] | None = None,
        transpose: bool = False,
        select: Any = _UNSET,
        forward: Callable[[Any], Any] | None = None,
        backward: Callable[[Any], Any] | None = None,
        value: Any = _UNSET,
        config: str | None = None,
        path: str | None = None,
        vec_len: int | None = None,
    ) -> None:
        names = (tensor_name,) if isinstance(tensor_name, str) else tensor_name
        self.name, self.tensor_name = name, _checked_list("tensor_name", names, str)
        parts = _checked_list("concat", concat, str, Map)
        self.concat: tuple[Map, ...] | None = parts and tuple(map(as_map, parts))
        self.split, self.part, self.axis = _checked_list("split", split, int, str), part, axis
        self.stack, self.rearrange, self.transpose = stack, rearrange, transpose
        if not isinstance(sizes, Mapping | None):
            raise TypeError(f"sizes must be a dict, not {sizes!r}")
        self.sizes = dict(sizes) if sizes else None
        self.select = None if select is _UNSET else _checked_index(select)
        self.forward, self.backward = forward, backward
        self.value, self.config, self.path, self.vec_len = value, config, path, vec_len
        self._check_types()
        self._check_combination()

    def _check_types(self) -> None:
        for option, given in self.options().items():
            if option in _TYPES and type(given) is not _TYPES[option]:
                raise TypeError(f"{option} must be {_TYPES[option].__name__}, not {given!r}")
            if option in ("forward", "backward") and not callable(given):
                raise TypeError(f"{option} must be a function, not {given!r}")
        if self.vec_len is not None and self.vec_len < 0:
            raise ValueError(f"vec_len cannot be {self.vec_len}")
        for size in (*(self.split or ()), *(self.sizes or {}).values()):
            if not (type(size) is str or (type(size) is int and size > 0)):
                raise ValueError(f"a size is a positive integer or a key of the config: {size!r}")

    def _check_combination(self) -> None:
        """Refuse arguments that exclude each other, or that lack one which they need."""
        given = self.options()
        sources = [option for option in _SOURCES if option in given]
        if not self.reads_tensors:
            sources += [option for option in given if option not in (*_SOURCES, "path")]
        for exclusive in (sources, [option for option in ("split", "select") if option in given]):
            if len(exclusive) > 1:
                raise ValueError(f"{' and '.join(exclusive)} exclude each other")
        for option, *needed in (
            ("split", "part"),
            ("part", "split"),
            ("sizes", "rearrange"),
            ("backward", "forward"),
            ("axis", "concat", "split"),
        ):
            if option in given and not given.keys() & needed:
                raise ValueError(f"{option} needs {' or '.join(needed)}")
        if self.split and self.part not in range(len(self.split)):
            raise ValueError(f"part must be from 0 to {len(self.split) - 1}, not {self.part}")
        if self.rearrange is not None:
            names = Pattern.parse(self.rearrange).names
            if unknown := (self.sizes or {}).keys() - names:
                raise ValueError(f"sizes has {unknown.pop()!r}, which {self.rearrange!r} lacks")
        if self.stack is not None and not any(self.stack in placeholders(n) for n in self.names()):
            raise ValueError(f"stack={self.stack!r} needs {{{self.stack}}} in a name")
        for each in self.concat or ():
            each.check_names_tensors("a part of concat")

    def check_names_tensors(self, role: str) -> None:
        """Raise `ValueError` if the map can only be used on a field. `role` is for the message."""
        if only := self.options().keys() & {"value", "config", "path", "vec_len"}:
            raise ValueError(f"{role} cannot have {min(only)}, which is for a dataclass's fields")
        if not self.names():
            raise ValueError(f"{role} needs a name, tensor_name or concat")

    def options(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        defaults = {"value": _UNSET, "transpose": False, "axis": 0}
        given = {option: getattr(self, option) for option in _OPTIONS}
        return {key: value for key, value in given.items() if value is not defaults.get(key)}

    def names(self) -> list[str]:
        """The source names in the map, with those in the parts of `concat`."""
        own = [self.name] if self.name is not None else self.tensor_name or ()
        return [*own, *(name for each in self.concat or () for name in each.names())]

    @property
    def is_constant(self) -> bool:
        return self.value is not _UNSET

    @property
    def reads_tensors(self) -> bool:
        return not self.is_constant and self.config is None

    @property
    def reshapes(self) -> bool:
        """Whether it changes the tensor that it finds."""
        return bool(self.split or self.transpose or self.rearrange or self.forward) or (
            self.select is not None
        )

    def under(self, container: "Map") -> "Map":
        """The map for an item of a list or a dict, with the changes of the container's map.

        An item that has changes of its own inherits none.
        """
        if self.reshapes or self.concat or not container.reshapes:
            return self
        inherited = copy.copy(self)
        for option in ("axis", *_CHANGES):
            setattr(inherited, option, getattr(container, option))
        return inherited

    def __repr__(self) -> str:
        return f"Map({', '.join(f'{key}={value!r}' for key, value in self.options().items())})"


def as_map(rule: str | Map) -> Map:
    return Map(rule) if isinstance(rule, str) else rule


def _checked_list(option: str, items: Any, *classes: type) -> tuple[Any, ...] | None:
    """Convert a list argument to a tuple. Raises `TypeError` if it is empty or has wrong items."""
    if items is None:
        return None
    if not (
        isinstance(items, list | tuple) and items and all(isinstance(i, classes) for i in items)
    ):
        kinds = " or ".join(cls.__name__ for cls in classes)
        raise TypeError(f"{option} must be a list or a tuple of {kinds}, not {items!r}")
    return tuple(items)


def _checked_index(select: Any) -> tuple[Any, ...]:
    try:
        index = basic_index(select)
        for item in index:
            if isinstance(item, slice):
                item.indices(0)  # Raises for a step of 0, or bounds that are not integers.
    except IndexError as error:
        raise TypeError(f"select must be a basic index, as from np.s_, not {select!r}") from error
    if index.count(...) > 1:
        raise ValueError("select can hold only one ...")
    return index
