"""What the rescue records of a file give, without its index."""

import re

import msgpack
import numpy as np

from tests.support.plain.container import read_tensors
from tests.support.plain.wire import Cursor, crc32c


def read_records(data):
    """Tensors by path. Each record must be whole, with all that it describes."""
    found = {}
    for match in re.finditer(b"HPT-REC\n", data):
        cursor = Cursor(data[match.end() :])
        if cursor.integer(8) != match.start():
            continue
        size, crc = cursor.integer(4), cursor.integer(4)
        body = cursor.take(size)
        assert crc32c(body) == crc
        length = -(-(24 + size) // 64) * 64
        assert not any(cursor.take(length - 24 - size))
        fields = msgpack.unpackb(body)
        offsets = np.frombuffer(fields["tensors"]["offset"], "<u8").copy()
        offsets[offsets >= match.start()] += length
        fields["tensors"]["offset"] = offsets.tobytes()
        tensors = read_tensors(data, fields, len(data), [], set())
        for tensor, paths in zip(tensors, fields["paths"], strict=True):
            found |= dict.fromkeys(map(tuple, paths), tensor)
    return found
