"""What every reader says about a file that is not as its format demands."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from hptio.errors import CorruptError, FormatError, HptioError
from hptio.runtime import limits
from hptio.runtime.text import printable
from hptio.storage.source import Source

_SIGNS_OF_DAMAGE = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    OverflowError,
    struct.error,
)


def damaged(where: str, why: str) -> CorruptError:
    return CorruptError(f"{where} is damaged: {why}. Restore it from another copy")


def cut_short(source: Source, expected: str) -> CorruptError:
    return CorruptError(
        f"{source.name} is cut short: expected {expected}, found none in its {source.size:,} "
        "bytes. Download or copy it again"
    )


def too_new(source: Source, what: str) -> FormatError:
    return FormatError(f"{source.name} uses {what}, which this release lacks; upgrade hptio")


def check_size(source: Source, expected: int, bound: str = "at least ") -> None:
    if source.size < expected:
        raise CorruptError(
            f"{source.name} is cut short: expected {bound}{expected:,} bytes, found "
            f"{source.size:,}. Download or copy it again"
        )


def read_exactly(source: Source, offset: int, size: int) -> bytes:
    check_size(source, offset + size)
    return source.read(offset, size)


@contextmanager
def parsing(where: str, what: str) -> Iterator[None]:
    """Inside, a parser may trust the layout: whatever trips over it becomes a `CorruptError`."""
    try:
        yield
    except HptioError:
        raise
    except RecursionError:
        raise limits.NESTING.exceeded(where) from None
    except _SIGNS_OF_DAMAGE as error:
        # The message may quote the file, so it is escaped.
        why = f"{what} is malformed ({type(error).__name__}: {printable(str(error)[:300])})"
        raise damaged(where, why) from error
