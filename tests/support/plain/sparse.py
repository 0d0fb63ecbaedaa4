"""A chunk of sparse changes."""

import numpy as np

from tests.support.plain.modelled import Tables, Tokens
from tests.support.plain.wire import Cursor


def decode(stored, old, met):
    cursor, values = Cursor(stored), np.frombuffer(old, "<u2").astype(int)
    m, bound, listed = cursor.integer(1), cursor.integer(1), cursor.integer(4)
    assert 1 <= m <= 12 and bound << m < 32_768
    code = Tables(cursor, met)
    small_tables = code.T - 2
    assert small_tables >= (bound > 0)
    exponents = values % 32_768 >> m
    small = np.flatnonzero(exponents < bound)
    tables = np.maximum(exponents[small] - bound + small_tables, 0)
    tokens = code.read_tokens(
        cursor, np.append(tables, [code.T - 2, code.T - 1] * listed).astype(int)
    )
    residuals = Tokens(32).residuals(tokens.astype(int), cursor.sized().data, set()) % 65_536
    cursor.finish()
    values[small] += residuals[: len(small)]
    gaps, changes = residuals[len(small) :].reshape(-1, 2).T
    values[np.cumsum(gaps + 1) - 1] += changes
    met.update([("sparse", m, len(small) > 0, listed > 0), ("bridge", bool(np.any(changes == 0)))])
    return values.astype("<u2").tobytes()
