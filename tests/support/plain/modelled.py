"""The model of a modelled chunk, and the tokens and residuals of its spans."""

import numpy as np

from tests.support.plain.planes import read_plane

# The middle and the number of extra bits of each band, by form.
BANDS = {
    32: ([0, 32768, 0, 32768, 0, 0, 0, 0], [7, 7, 5, 5, 4, 3, 2, 0]),
    48: ([32768, 0, 0, 0, 0, 0, 0, 0], [7, 7, 6, 5, 4, 3, 2, 0]),
}


class Tokens:
    def __init__(self, form):
        self.form = form

    def residuals(self, tokens, packed, met):
        middles = np.array([8192 * band for band in range(8)] + BANDS[self.form][0])
        bands = tokens // 16
        met.update(("band", self.form, band) for band in np.unique(bands).tolist())
        k = np.array([9] * 8 + BANDS[self.form][1])[bands]
        total = k.sum()
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").astype(int)
        assert len(packed) == -(-total // 8) and not bits[total:].any()
        residuals, starts = middles[bands] + (tokens % 16 - 8) * 2**k, np.cumsum(k) - k
        for j in range(9):
            residuals[k > j] += bits[starts[k > j] + j] << j
        return residuals


class Tables:
    def __init__(self, cursor, met):
        self.T, self.P = cursor.take(2)
        assert 1 <= self.T <= 16 and 9 <= self.P <= 11
        met.add(("precision", self.P))
        grades = read_plane(cursor, 256 * self.T, met).reshape(self.T, 256)
        self.slots = [_slots(table, 1 << self.P) for table in grades.tolist()]

    def read_tokens(self, cursor, tables):
        states = [cursor.integer(4) for _ in range(32)]
        words, tokens = cursor.sized(), []
        for i, table in enumerate(tables.tolist()):
            x = states[i % 32]
            token, f, p = self.slots[table][x % (1 << self.P)]
            x = f * (x >> self.P) + p
            states[i % 32] = x * 65_536 + words.integer(2) if x < 65_536 else x
            tokens.append(token)
        words.finish()
        assert states == [65_536] * 32
        return np.array(tokens)


class Model(Tokens):
    def __init__(self, cursor, form, count, met):
        super().__init__(form)
        self.m = cursor.integer(1)
        origin, columns, first = (cursor.integer(2) for _ in range(3))
        rows = -(-(first + count) // columns)
        assert 1 <= self.m <= 12 and 32 <= columns <= 32_768 and first < columns and rows <= 32_768
        met.add(("starts within a row", first > 0))
        row_terms = read_plane(cursor, rows, met).astype(int)
        column_terms = read_plane(cursor, columns, met).astype(int)
        row, column = np.divmod(first + np.arange(count), columns)
        scales = origin + row_terms[row] + column_terms[column]
        self.scales = (scales + 32_768) % 65_536 - 32_768

        if form == 48:
            self.T = 7
            return
        self.tables = Tables(cursor, met)
        self.T = self.tables.T

    def for_values(self):
        """The table and the prediction of each value."""
        return np.minimum(self.scales % 4, self.T - 1), (self.scales >> 2) << self.m

    def for_differences(self, base_tops):
        e = (base_tops.astype(int) % 32_768) >> self.m
        return np.clip(e - (self.scales >> 2), 0, self.T - 1), np.zeros_like(e)


def _slots(grades, count):
    """The token, its frequency and the place among its slots, for each slot."""
    assert grades.count(255) == 1
    frequencies = [g if g < 8 else (8 + g % 8) << (g // 8 - 1) for g in grades]
    rest = grades.index(255)
    frequencies[rest] += count - sum(frequencies)
    assert frequencies[rest] >= 1
    return [(token, f, p) for token, f in enumerate(frequencies) for p in range(f)]
