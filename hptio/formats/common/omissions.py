"""What a reader has to leave out."""

from dataclasses import dataclass, field

from hptio.checkpoint.tree import Path, dotted
from hptio.errors import warn
from hptio.runtime.text import printable

_MOST_LISTED = 100


@dataclass
class Omissions:
    #: Everything, with the reason.
    listed: list[tuple[Path, str]] = field(default_factory=list)
    #: Those that are weights, or hold some. A conversion fails unless it excludes them.
    weights: dict[Path, str] = field(default_factory=dict)

    def add(self, path: Path, why: str, *, weights: bool) -> None:
        self.listed.append((path, why := printable(why)))
        if weights:
            self.weights[path] = why

    def include(self, other: "Omissions", prefix: Path = ()) -> None:
        for path, why in other.listed:
            self.add((*prefix, *path), why, weights=path in other.weights)

    def report(self, where: str) -> dict[Path, str]:
        """Warns of all, and returns `weights`."""
        if self.listed:
            names = [f"{dotted(at)!r:.200} ({why})" for at, why in self.listed[:_MOST_LISTED]]
            if more := len(self.listed) - len(names):
                names.append(f"and {more:,} more")
            warn(f"{where}: left out: {', '.join(names)}")
        return self.weights
