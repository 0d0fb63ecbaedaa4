"""Keys under which jobs of about one size share a tuning result."""

import operator
from dataclasses import KW_ONLY, dataclass, fields
from functools import cache
from typing import cast, get_type_hints


@dataclass(frozen=True)
class Anchor:
    """Marks a size: `Annotated[int, Anchor(maximum=1024)]`.

    It is rounded up to a power of `base`, capped at `maximum`, and then raised to `minimum`.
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
    """The base of frozen dataclasses whose `Anchor` fields are anchored as they are set."""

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
