import copy
from fnmatch import fnmatchcase
from typing import Any, Union

from hptio.schema.hints import Hint
from hptio.schema.values import MismatchError
from hptio.tensor.indexing import basic_index

_UNSET: Any = object()


class Map:
    """Marks where `from_safetensors` finds a field. Without one, it is at `{path}.{field}`.

    Maps compare by identity: `Annotated` caches by equality, under which 1 is True.

    Args:
        name: A relative name in place of the field's. Dots are allowed, and "" adds no segment.
        tensor_name: An absolute name, or several of which the first present wins.
        value: A constant.
        config: A key of the `config.json` beside the weights.
        path: Apply only within the struct at this path, or at paths that match this glob.
        vec_len: Exactly this many items.
        transpose: Whether to swap the last two axes, after `select`.
        select: A basic index into the tensor.

    Raises:
        TypeError: For an argument of the wrong type, or two that contradict each other.

    Example:
        >>> @dataclass
        ... class Net(hptio.FromSafeTensors):
        ...     query: Annotated[np.ndarray, hptio.Map("qkv.weight", select=np.s_[:2])]
        >>> Net.from_safetensors({"qkv.weight": np.arange(6)})
        Net(query=array([0, 1]))
    """

    __slots__ = ("config", "name", "path", "select", "tensor_name", "transpose", "value", "vec_len")

    def __init__(
        self,
        name: str | None = None,
        *,
        tensor_name: str | tuple[str, ...] | None = None,
        value: Any = _UNSET,
        config: str | None = None,
        path: str | None = None,
        vec_len: int | None = None,
        transpose: bool = False,
        select: Any = _UNSET,
    ) -> None:
        names = (tensor_name,) if isinstance(tensor_name, str) else tensor_name
        if names is not None and not (
            isinstance(names, tuple) and names and all(isinstance(n, str) for n in names)
        ):
            raise TypeError(f"tensor_name must be a string or a tuple of them, not {tensor_name!r}")
        for option, given, cls in (
            ("name", name, str),
            ("config", config, str),
            ("path", path, str),
            ("vec_len", vec_len, int),
            ("transpose", transpose, bool),
        ):
            if given is not None and type(given) is not cls:
                raise TypeError(f"{option} must be {cls.__name__}, not {given!r}")
        if vec_len is not None and vec_len < 0:
            raise ValueError(f"vec_len cannot be {vec_len}")
        self.name, self.tensor_name, self.value, self.config = name, names, value, config
        self.path, self.vec_len, self.transpose = path, vec_len, transpose
        self.select = None if select is _UNSET else _checked_index(select)

        sources = [
            option for option in ("name", "tensor_name", "value", "config") if self._has(option)
        ]
        if not self.reads_tensors:
            sources += [
                option for option in ("vec_len", "transpose", "select") if self._has(option)
            ]
        if len(sources) > 1:
            raise ValueError(f"{' and '.join(sources)} exclude each other")

    def _has(self, option: str) -> bool:
        given = getattr(self, option)
        return (
            given is not _UNSET if option == "value" else given is not None and given is not False
        )

    @property
    def is_constant(self) -> bool:
        return self._has("value")

    @property
    def reads_tensors(self) -> bool:
        return not self.is_constant and self.config is None

    @property
    def reshapes(self) -> bool:
        return self.transpose or self.select is not None

    def name_within(self, path: str, label: str, *, is_item: bool) -> str:
        """A relative name replaces a field's label, but follows an item's."""
        if is_item:
            return join(join(path, label), self.name or "")
        return join(path, label if self.name is None else self.name)

    def under(self, container: "Map") -> "Map":
        """An item is selected and transposed as its container says, unless it says so itself."""
        if self.reshapes or not container.reshapes:
            return self
        inherited = copy.copy(self)
        inherited.transpose, inherited.select = container.transpose, container.select
        return inherited

    def __repr__(self) -> str:
        options = (
            f"{option}={getattr(self, option)!r}" for option in self.__slots__ if self._has(option)
        )
        return f"Map({', '.join(options)})"


def _checked_index(select: Any) -> tuple[Any, ...]:
    try:
        index = basic_index(select)
        for item in index:
            if isinstance(item, slice):
                item.indices(0)
    except IndexError as error:
        raise TypeError(f"select must be a basic index, as from np.s_, not {select!r}") from error
    if index.count(...) > 1:
        raise ValueError("select can hold only one ...")
    return index


DEFAULT = Map()


def arm_for(hint: Hint, path: str) -> Map:
    """The one of a field's maps that applies within the struct at `path`."""
    if hint.origin is Union and any(member.marked(Map) for member in hint.members):
        raise MismatchError("a Map goes on a whole union, not on one of its members")
    arms = hint.marked(Map)
    if not arms:
        return DEFAULT
    applying = (
        [arm for arm in arms if arm.path == path]
        or [arm for arm in arms if arm.path is not None and fnmatchcase(path, arm.path)]
        or [arm for arm in arms if arm.path is None]
    )
    if len(applying) != 1:
        listed = ", ".join(map(repr, applying or arms))
        raise MismatchError(
            f"at the path {path!r}, {'several' if applying else 'none'} of these apply: {listed}"
        )
    return applying[0]


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
