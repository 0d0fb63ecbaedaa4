"""msgpack, one token at a time."""

import struct
from typing import Any

from hptio.formats.common.damage import check_size
from hptio.formats.common.parts import Cursor
from hptio.runtime import limits

#: By first byte: the kind, and either the value or length itself, or how it follows.
_TOKENS: dict[int, tuple[str, Any]] = {
    **{byte % 256: ("plain", byte) for byte in range(-32, 128)},
    **{0x80 + count: ("map", count) for count in range(16)},
    **{0x90 + count: ("list", count) for count in range(16)},
    **{0xA0 + count: ("text", count) for count in range(32)},
    **{0xC0: ("plain", None), 0xC2: ("plain", False), 0xC3: ("plain", True)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
    **{
        first + number: (kind, struct.Struct(f">{code}"))
        for kind, first, codes in (
            ("bytes", 0xC4, "BHI"),
            ("extension", 0xC7, "BHI"),
            ("plain", 0xCA, "fdBHIQbhiq"),
            ("text", 0xD9, "BHI"),
            ("list", 0xDC, "HI"),
            ("map", 0xDE, "HI"),
        )
        for number, code in enumerate(codes)
    },
}


def token(cursor: Cursor) -> tuple[str, Any]:
    """A plain value, or the kind and the length of what follows."""
    kind, value = _TOKENS[cursor.read(1)[0]]
    if isinstance(value, struct.Struct):
        (value,) = value.unpack(cursor.read(value.size))
        if kind in ("list", "map"):
            check_size(cursor.source, cursor.position + value)
            limits.INDEX_BYTES.check(cursor.position - cursor.skipped + value, cursor.source.name)
    return kind, value
