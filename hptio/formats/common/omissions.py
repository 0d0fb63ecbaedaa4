"""What a reader has to leave out."""

from dataclasses import dataclass, field
from typing import TypeVar

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Path, dotted
from hptio.errors import FormatError
from hptio.runtime.text import printable

_MOST_LISTED = 100
C = TypeVar("C", bound=Checkpoint)


class NoArraysError(FormatError):
    """A file was read to its end, and is no checkpoint."""


@dataclass
class Omissions:
    #: Everything, with the reason.
    listed: list[tuple[Path, str]] = field(default_factory=list)
    #: Those that are weights, or hold some. A conversion fails unless it excludes them.
    weights: dict[Path, str] = field(default_factory=dict)
    #: Those that are other data, such as text, rather than code. They too stop a conversion.
    values: dict[Path, str] = field(default_factory=dict)
    #: Bytes at the end of the file that belong to nothing.
    stray_bytes: int = 0

    def add(self, path: Path, why: str, *, weights: bool, data: bool = False) -> None:
        self.listed.append((path, why := printable(why)))
        if weights:
            self.weights[path] = why
        elif data:
            self.values[path] = why

    def include(self, other: "Omissions", prefix: Path = ()) -> None:
        for path, why in other.listed:
            self.add(
                (*prefix, *path), why, weights=path in other.weights, data=path in other.values
            )

    def noted_in(self, checkpoint: C) -> C:
        """The checkpoint, once it has been told what it lacks."""
        checkpoint.omitted, checkpoint.omitted_values = self.weights, self.values
        where = checkpoint.name or "."
        if stray := self.stray_bytes:
            checkpoint.notices.append(f"{where}: ignoring {stray:,} bytes after the last tensor")
        if self.listed:
            names = [f"{dotted(at)!r:.200} ({why})" for at, why in self.listed[:_MOST_LISTED]]
            if more := len(self.listed) - len(names):
                names.append(f"and {more:,} more")
            checkpoint.notices.append(f"{where}: left out: {', '.join(names)}")
        return checkpoint
