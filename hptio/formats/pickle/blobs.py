"""The long strings of a pickle, which stay in the file until they are read."""

from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from hptio.formats.common.damage import damaged
from hptio.formats.common.parts import Part
from hptio.storage.prefetch import Extent
from hptio.storage.source import Source

Kind: TypeAlias = Literal["bytes", "text", "python 2"]

_BLOCK_BYTES = 256 << 10


def python2_string(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def literal(kind: Kind, data: bytes) -> str | bytes:
    if kind == "text":
        return data.decode("utf-8", "surrogatepass")
    return data if kind == "bytes" else python2_string(data)


class _Latin1(Part):
    """Bytes as protocols 1 and 2 hold them: a character for each, in UTF-8."""

    def __init__(self, text: Source) -> None:
        self._source, self.name = text, text.name
        #: Where each block starts, in the text and in the bytes.
        self._stored, self._starts = [0], [0]
        while (at := self._stored[-1]) < text.size:
            block = np.frombuffer(text.read(at, _BLOCK_BYTES), np.uint8)
            if block[-1] >= 0xC0 and len(block) > 1:  # The first half of a character.
                block = block[:-1]
            self._stored.append(at + len(block))
            self._starts.append(self._starts[-1] + int(np.count_nonzero(block >> 6 != 2)))
        self.size = self._starts[-1]

    def _read_some(self, offset: int, out: memoryview) -> int:
        number = bisect_right(self._starts, offset) - 1
        start, end = self._stored[number : number + 2]
        try:
            block = self._source.read(start, end - start).decode().encode("latin-1")
        except UnicodeError as error:
            raise damaged(self.name, "the text of an array stands for no bytes") from error
        part = block[offset - self._starts[number] :][: len(out)]
        out[: len(part)] = part
        return len(part)

    def extents(self, offset: int, size: int) -> tuple[Extent, ...]:
        return ()


@dataclass(eq=False, repr=False)
class Blob:
    kind: Kind
    stored: Source

    @cached_property
    def data(self) -> Source:
        """The bytes that it stands for as the content of an array."""
        return _Latin1(self.stored) if self.kind == "text" else self.stored

    @cached_property
    def value(self) -> str | bytes:
        return literal(self.kind, self.stored.read(0, self.stored.size))
