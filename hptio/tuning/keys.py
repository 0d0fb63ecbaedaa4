"""Keys under which jobs of about one size share a tuning result."""

import operator
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from typing import cast, get_type_hints


@dataclass(frozen=True)
class Anchor:
    """Marks a size in an `AutotuneKey`: `Annotated[int, Anchor(maximum=1024)]`.

    Args:
        base: The size is rounded up to a power of this,
        maximum: capped at this,
        minimum: and then raised to this.

    Raises:
        ValueError: If `base` is less than 2, or a size is negative.

    Example:
        >>> hptio.Anchor(maximum=1024)(300)
        512
    """

    _: KW_ONLY
    base: int = 2
    maximum: int | None = None
    minimum: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.base, int) or self.base < 2:
            raise ValueError(f"base must be an integer of at least 2, not {self.base!r}")

    def __call__(self, size: int) -> int:
        if operator.index(size) < 0:
            raise ValueError(f"a size cannot be negative, as {size} is")
        # No logarithm: its rounding puts some exact powers, such as 5**3, one step too high.
        power = 1
        while power < size:
            power *= self.base
        return max(power if self.maximum is None else min(power, self.maximum), self.minimum)


@dataclass(frozen=True)
class AutotuneKey:
    """The base of frozen dataclasses whose `Anchor` fields are anchored as they are set.

    Example:
        >>> @dataclass(frozen=True)
        ... class Matmul(hptio.AutotuneKey):
        ...     rows: Annotated[int, hptio.Anchor()]
        >>> print(Matmul(100))
        Matmul - Rows: 128
    """

    def __post_init__(self) -> None:
        for name, anchor in _anchors(cast(type, type(self))):
            object.__setattr__(self, name, anchor(getattr(self, name)))

    def __str__(self) -> str:
        parts = ", ".join(
            f"{field.name.title().replace('_', '')}: {getattr(self, field.name)}"
            for field in fields(self)
        )
        return " - ".join(filter(None, [type(self).__name__, parts]))


@cache
def _anchors(cls: type) -> list[tuple[str, Anchor]]:
    return [
        (name, marker)
        for name, hint in get_type_hints(cls, include_extras=True).items()
        for marker in getattr(hint, "__metadata__", ())
        if isinstance(marker, Anchor)
    ]
