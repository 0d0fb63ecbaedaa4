"""Field markers, written inside `Annotated`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Skip:
    """The field is neither saved nor loaded. It takes its default, or `__post_init__` sets it."""


@dataclass(frozen=True, init=False)
class Renamed:
    """Earlier names of a field, under which old files hold it."""

    names: tuple[str, ...]

    def __init__(self, name: str, /, *older: str) -> None:
        if not all(isinstance(each, str) for each in (name, *older)):
            raise TypeError(f"Renamed takes field names, not {(name, *older)!r}")
        object.__setattr__(self, "names", (name, *older))
