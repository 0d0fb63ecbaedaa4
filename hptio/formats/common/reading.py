"""What every reader uses: its options, its errors, and the record of what it had to leave out."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, Path, dotted, is_flat
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.runtime import limits
from hptio.runtime.terminal import printable
from hptio.storage.source import Source


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options of a format's `read`."""

    #: Whether checksums are compared.
    verify: bool = True
    #: Whether quantised blocks read as float32.
    dequantize: bool = False
    #: Whether a file that is cut short gives the tensors that are whole, with a warning.
    rescue: bool = False


_SIGNS_OF_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    struct.error,
)


def damage_error(where: str, why: str) -> CorruptError:
    """Make the error for a file that breaks the rules of its format."""
    return CorruptError(f"{where} is damaged: {why}. Restore it from another copy")


def truncation_error(source: Source, expected: str) -> CorruptError:
    """Make the error for a file that ends before the `expected` part."""
    return CorruptError(
        f"{source.name} is cut short: expected {expected}, found none in its {source.size:,} "
        "bytes. Download or copy it again"
    )


def too_new_error(source: Source, what: str) -> FormatError:
    """Make the error for a file that needs a later release of hptio."""
    return FormatError(f"{source.name} uses {what}, which this release lacks; upgrade hptio")


def check_size(source: Source, expected: int, bound: str = "at least ") -> None:
    """Raise `CorruptError` if the file is shorter than `expected`."""
    if source.size < expected:
        raise CorruptError(
            f"{source.name} is cut short: expected {bound}{expected:,} bytes, found "
            f"{source.size:,}. Download or copy it again"
        )


def read_exactly(source: Source, offset: int, size: int) -> bytes:
    """Read `size` bytes, or raise `CorruptError` if the file ends before them."""
    check_size(source, offset + size)
    return source.read(offset, size)


@contextmanager
def errors_as_damage(where: str, what: str) -> Iterator[None]:
    """Turn the errors that malformed data causes in a parser into `CorruptError`.

    Inside this block, a parser may trust the layout, and raise `ValueError` where that is wrong.
    `where` names the file, and `what` the part of it.
    """
    try:
        yield
    except HptioError:
        raise
    except RecursionError:
        raise limits.NESTING.exceeded(where) from None
    except _SIGNS_OF_DAMAGE as error:
        # The message may quote the file, so it is escaped.
        why = f"{what} is malformed ({type(error).__name__}: {printable(str(error)[:300])})"
        raise damage_error(where, why) from error


_MOST_LISTED = 100
C = TypeVar("C", bound=Checkpoint)


class NoArraysError(FormatError):
    """A file parses, but holds no arrays, and so is no checkpoint."""


class UnreadableError(Exception):
    """A value cannot be read, and is to be left out. The message says what the value is."""


@dataclass
class Omissions:
    """What a reader left out of a checkpoint, by path, with the reasons."""

    #: Everything that was left out.
    listed: list[tuple[Path, str]] = field(default_factory=list)
    #: The entries that are weights, or hold some. A conversion fails unless it excludes them.
    weights: dict[Path, str] = field(default_factory=dict)
    #: The entries that are other data, such as text, and not code. They stop a conversion too.
    values: dict[Path, str] = field(default_factory=dict)
    #: Bytes at the end of the file that belong to nothing.
    stray_bytes: int = 0

    def add(self, path: Path, why: str, *, weights: bool, data: bool = False) -> None:
        why = printable(why)
        self.listed.append((path, why))
        if weights:
            self.weights[path] = why
        elif data:
            self.values[path] = why

    def include(self, other: "Omissions", prefix: Path = ()) -> None:
        """Add the omissions of a part of the checkpoint, which lies under `prefix`."""
        for path, why in other.listed:
            self.add(
                (*prefix, *path), why, weights=path in other.weights, data=path in other.values
            )

    def attach_to(self, checkpoint: C) -> C:
        """Record the omissions and their warnings in a checkpoint, and return it."""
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


def file_checkpoint(
    source: Source,
    root: Node,
    format: str,
    *,
    metadata: dict[str, str] | None = None,
    checksums: bool = False,
) -> Checkpoint:
    """Make the checkpoint of one file. Closing it closes the file."""
    return Checkpoint(
        root,
        format=format,
        name=source.name,
        metadata=metadata,
        stored_bytes=source.size,
        flat=is_flat(root),
        checksums=checksums,
        close=source.close,
    )
