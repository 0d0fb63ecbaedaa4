"""Chunks of the entropy codec."""

import numpy as np

from tests.support.plain.modelled import Tables
from tests.support.plain.planes import read_plane
from tests.support.plain.weights import BLOCK
from tests.support.plain.wire import Cursor


def decode(stored, nbytes, met):
    cursor = Cursor(stored)
    tables = Tables(cursor, met)
    assert tables.T == 1
    raw = tables.read_tokens(cursor, np.zeros(nbytes, int)).astype(np.uint8)
    places, count = np.flatnonzero(raw == cursor.integer(1)), cursor.integer(4)
    assert len(places) == count
    for start in range(0, count, BLOCK):
        raw[places[start : start + BLOCK]] = read_plane(cursor, min(BLOCK, count - start), met)
    cursor.finish()
    return raw.tobytes()
