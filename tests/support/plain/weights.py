"""Chunks of the weights codec, plain or as deltas."""

import numpy as np

from tests.support.plain.modelled import Model
from tests.support.plain.planes import read_plane
from tests.support.plain.wire import Cursor

BLOCK, SPAN = 32_768, 131_072
BIAS = {1: 0, 2: 0, 4: 0x8080, 8: 0x808080808080}


def decode(stored, nbytes, base, met):
    """`base` is the same range of the base for codec 6, and None for codec 1."""
    cursor = Cursor(stored)
    head = cursor.integer(1)
    form, w = head & 0xF0, head & 15
    assert w in BIAS and (form == 0 or w > 1) and nbytes % w == 0
    assert form in (0, 16, 32) or (form == 48 and base is not None)
    met.add(("form", 1 if base is None else 6, form, w))
    # A row for each value, and a column for each of its bytes.
    planes = np.empty((nbytes // w, w), np.uint8)
    if form >= 32:
        _read_spans(cursor, form, planes, base, met)
    else:
        for number, block in enumerate(_cut(planes, BLOCK)):
            met.add(("block", number))
            part = cursor.sized()
            for byte in range(w):
                met.add(("mode", part.data[part.at], form, w))
                block[:, byte] = read_plane(part, len(block), met)
            part.finish()
    cursor.finish()
    if form == 16:
        planes[:, -2:] ^= (planes[:, -2:-1] ^ planes[:, -1:]) & 128
    if base is None:
        return planes.tobytes()
    return (np.frombuffer(base, f"<u{w}") + planes.view(f"<u{w}").ravel() - BIAS[w]).tobytes()


def _cut(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def _read_spans(cursor, form, planes, base, met):
    model = Model(cursor, form, len(planes), met)
    if base is None:
        tables, predictions = model.for_values()
    else:
        base_tops = np.frombuffer(base, "<u2").reshape(len(planes), -1)[:, -1]
        tables, predictions = model.for_differences(base_tops)
    spans = zip(_cut(planes, SPAN), _cut(tables, SPAN), _cut(predictions, SPAN), strict=True)
    for number, (span, span_tables, span_predictions) in enumerate(spans):
        met.add(("span", number))
        part = cursor.sized()
        tokens = model.tables.read_tokens(part, span_tables) if form == 32 else None
        extra_bits, symbols = part.sized().data, []
        for block in _cut(span[:, :-2], BLOCK):
            for byte in range(block.shape[1]):
                block[:, byte] = read_plane(part, len(block), met)
            if form == 48:
                symbols.append(read_plane(part, len(block), met))
        part.finish()
        if form == 48:
            tokens = (np.concatenate(symbols) + 16 * span_tables) % 256
        tops = span_predictions + model.residuals(tokens, extra_bits, met)
        span[:, -2], span[:, -1] = tops & 255, tops >> 8 & 255
