"""The `Compress` option, and how nested ones combine into the settings of a tensor."""

import sys
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import NamedTuple


class Levels(NamedTuple):
    """The range of an algorithm's levels, and its default."""

    lowest: int
    default: int
    highest: int


LEVELS = {
    "auto": Levels(1, 1, 9),
    "weights": Levels(1, 1, 9),
    "zstd": Levels(1, 3, 22),
    "gzip": Levels(0, 6, 9),
    "deflate": Levels(0, 6, 9),
    "zlib": Levels(0, 6, 9),
    "none": Levels(0, 0, 0),
}
ENDIANS = ("little", "big", "native")


class Settings(NamedTuple):
    """The algorithm, level and byte order of one tensor, with every default filled in."""

    algo: str
    level: int
    endian: str


def _one_of(value: object, choices: tuple[str, ...], what: str) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise ValueError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return value.lower()


@dataclass(frozen=True)
class Compress:
    """How to store the tensors of a call, or those beneath a field.

    Each setting that is left out is inherited on its own, and the innermost one wins.

    Args:
        algo: One of auto, weights, zstd, gzip, deflate, zlib and none.
        level: For auto, 1 is the fastest and 9 the smallest.
        endian: One of little, big and native.

    Raises:
        ValueError: For an unknown name, or a level that the algorithm lacks.

    Example:
        >>> hptio.save({"w": np.ones(9)}, "model.hpt", compress=hptio.Compress("zstd", level=19))
        >>> with hptio.open("model.hpt") as checkpoint:
        ...     checkpoint["w"].meta.level
        19
    """

    algo: str | None = None
    _: KW_ONLY
    level: int | None = None
    endian: str | None = None

    def __post_init__(self) -> None:
        if self.algo is not None:
            object.__setattr__(self, "algo", _one_of(self.algo, tuple(LEVELS), "algo"))
        if self.endian is not None:
            object.__setattr__(self, "endian", _one_of(self.endian, ENDIANS, "endian"))
        if self.level is not None and type(self.level) is not int:
            raise TypeError(f"level must be an integer, not {self.level!r}")
        if self.algo is not None and self.level is not None:
            lowest, _, highest = LEVELS[self.algo]
            if not lowest <= self.level <= highest:
                raise ValueError(f"{self.algo} has levels {lowest} to {highest}, not {self.level}")


@dataclass(frozen=True)
class InheritedSettings:
    """The combination of all `Compress` markers above a tensor. Inner ones override outer ones."""

    algo: str = "auto"
    level: int | None = None
    endian: str = "little"

    def overridden_by(self, inner: Compress | str | None) -> "InheritedSettings":
        """Apply a marker that lies further in."""
        if inner is None:
            return self
        if not isinstance(inner, Compress):
            inner = Compress(inner)
        level = self.level if inner.level is None else inner.level
        return InheritedSettings(inner.algo or self.algo, level, inner.endian or self.endian)

    @cached_property
    def settings(self) -> Settings:
        """The final settings, with the level clamped to the algorithm's range."""
        lowest, default, highest = LEVELS[self.algo]
        level = default if self.level is None else min(max(self.level, lowest), highest)
        return Settings(self.algo, level, sys.byteorder if self.endian == "native" else self.endian)
