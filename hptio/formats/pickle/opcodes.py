"""A pickle's opcodes and their arguments."""

import codecs
import pickletools
import re
from collections.abc import Callable, Iterator
from functools import partial
from operator import length_hint
from typing import Any

from hptio.formats.common.parts import Cursor
from hptio.formats.common.survey import Syntax, survey
from hptio.formats.pickle.blobs import Blob, Kind, literal, python2_string
from hptio.runtime import limits
from hptio.storage.source import Source

# Only the escapes that `repr` makes: the codec warns of others. Possessive, to keep no state.
_QUOTED = re.compile(rb"""(['"])((?:(?!\1)[^\\]|\\[\\'"nrtx])*+)\1\n""")
_LEAST_BLOB_BYTES = 1024
#: The width of the length, and what follows it.
_STRINGS: dict[str, tuple[int, Kind]] = {
    "SHORT_BINSTRING": (1, "python 2"),
    "BINSTRING": (4, "python 2"),
    "SHORT_BINUNICODE": (1, "text"),
    "BINUNICODE": (4, "text"),
    "BINUNICODE8": (8, "text"),
    "SHORT_BINBYTES": (1, "bytes"),
    "BINBYTES": (4, "bytes"),
    "BINBYTES8": (8, "bytes"),
    "BYTEARRAY8": (8, "bytes"),
}


def _names(cursor: Cursor) -> tuple[str, str]:
    return cursor.readline()[:-1].decode(), cursor.readline()[:-1].decode()


def _quoted(cursor: Cursor) -> str | bytes:
    if not (quoted := _QUOTED.fullmatch(cursor.readline())):
        raise ValueError("a string is not as Python 2 wrote them")
    return python2_string(codecs.decode(quoted[2], "unicode_escape").encode("latin-1"))


def _string(width: int, kind: Kind, blobs: bool, cursor: Cursor) -> str | bytes | Blob:
    size = int.from_bytes(cursor.read(width), "little")
    if blobs and size >= _LEAST_BLOB_BYTES:
        return Blob(kind, cursor.skip(size))
    return literal(kind, cursor.read(size))


def _table(blobs: bool) -> dict[bytes, tuple[str, Any]]:
    # pickletools takes the first three for ASCII, which pickle does not.
    own: dict[str, Callable[[Cursor], Any]] = {"GLOBAL": _names, "INST": _names, "STRING": _quoted}
    own |= {name: partial(_string, *form, blobs) for name, form in _STRINGS.items()}
    return {
        op.code.encode("latin-1"): (op.name, own.get(op.name, op.arg and op.arg.reader))
        for op in pickletools.opcodes
    }


_OPCODES = {blobs: _table(blobs) for blobs in (False, True)}


class Opcodes:
    """Reads the pickles of one file, which share the limit on opcodes."""

    def __init__(self, *, blobs: bool = False) -> None:
        """With `blobs`, a long string is not read, and is no part of the index."""
        self._table = _OPCODES[blobs]
        self._allowed = iter(range(limits.PICKLE_OPCODES.most))

    def cursor(self, source: Source, syntax: Syntax = "pickle", whole: bytes = b"") -> Cursor:
        """One that surveys what is long. `whole` is all of the source, if it has been read."""
        used = limits.PICKLE_OPCODES.most - length_hint(self._allowed)
        if whole:
            survey(syntax, whole, source.name, used)
        return Cursor(source, whole, partial(survey, syntax, source, source.name, used))

    def of(self, cursor: Cursor) -> Iterator[tuple[str, Any]]:
        """The name and the argument of each, up to the end of the next pickle."""
        table = self._table
        for _ in self._allowed:
            name, read = table[cursor.read(1)]
            if name == "STOP":
                return
            yield name, read and read(cursor)
        raise limits.PICKLE_OPCODES.exceeded(cursor.source.name)
