"""Field markers, written inside `Annotated`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Skip:
    """Marks a field as neither saved nor loaded. It takes its default, or `__post_init__` sets it.

    Example:
        >>> @dataclass
        ... class Net(hptio.Savable):
        ...     cache: Annotated[int, hptio.Skip()] = 0
        >>> Net(cache=5).save("net.hpt")
        >>> Net.load("net.hpt")
        Net(cache=0)
    """


@dataclass(frozen=True, init=False)
class Renamed:
    """Marks a field with its earlier names, under which old files hold it.

    Args:
        name: The latest of them.
        *older: Those before it.

    Raises:
        TypeError: If a name is no string.

    Example:
        >>> hptio.save({"n_head": 12}, "old.hpt")
        >>> @dataclass
        ... class Net(hptio.Savable):
        ...     heads: Annotated[int, hptio.Renamed("n_head")]
        >>> Net.load("old.hpt")
        Net(heads=12)
    """

    names: tuple[str, ...]

    def __init__(self, name: str, /, *older: str) -> None:
        if not all(isinstance(each, str) for each in (name, *older)):
            raise TypeError(f"Renamed takes field names, not {(name, *older)!r}")
        object.__setattr__(self, "names", (name, *older))
