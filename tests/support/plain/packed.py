"""Packed files: their originals, and the tensors that they share."""

import hashlib

from tests.support.plain.wire import Cursor


def _rows(table, **widths):
    columns = [Cursor(table[name]) for name in widths]
    while columns[0].at < len(columns[0].data):
        yield [each.integer(width) for each, width in zip(columns, widths.values(), strict=True)]
    for each in columns:
        each.finish()


def original_of(index, tensors):
    envelope, cursors = index["envelope"], [Cursor(tensor.data) for tensor in tensors]
    pieces = _rows(envelope["pieces"], tensor=4, size=8)
    original = b"".join(cursors[number].take(size) for number, size in pieces)
    for cursor in cursors:
        cursor.finish()
    assert len(original) == envelope["size"]
    assert hashlib.sha256(original).digest() == envelope["sha256"]
    return original


def sharing(index, original_at, met):
    """For `read_tensors`. `original_at` gives the original of another file."""

    def shared(wanted, size, tensor):
        rows = _rows(index["shared"], tensor=4, file=4, offset=8)
        ((file, offset),) = (place for number, *place in rows if number == wanted)
        location = index["shared"]["files"][file]
        met.add(("shared", "own" if location is None else "other"))
        if location is not None:
            return original_at(location)[offset : offset + size]
        for number, length in _rows(index["envelope"]["pieces"], tensor=4, size=8):
            if offset == 0:
                assert length == size
                return tensor(number).data
            offset -= length
        raise AssertionError("no piece starts there")

    return shared
