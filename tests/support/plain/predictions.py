"""Predictions: casts, views and joins of other tensors."""

import math

import numpy as np

from tests.support.plain import quantised
from tests.support.plain.wire import require_known

# The bits of a value and of its mantissa, the exponent's bias, and the code that overflow gives.
FLOATS = {
    "float32": (32, 23, 127, 0x7F800000),
    "bfloat16": (16, 7, 127, 0x7F80),
    "float16": (16, 10, 15, 0x7C00),
    "float8_e4m3fn": (8, 3, 7, 0x7F),
    "float8_e5m2": (8, 2, 15, 0x7C),
}


def _magnitudes(codes, dtype):
    _, mantissa_bits, bias, _ = FLOATS[dtype]
    exponent, mantissa = np.divmod(codes, 1 << mantissa_bits)
    whole = mantissa + np.where(exponent > 0, 1 << mantissa_bits, 0)
    return np.ldexp(whole, np.maximum(exponent, 1) - bias - mantissa_bits)


def _widened(bits, dtype):
    """The bits of the same values in float32."""
    width, mantissa_bits, _, beyond = FLOATS[dtype]
    sign, code = np.divmod(bits.astype(np.int64), 1 << width - 1)
    finite = _magnitudes(np.minimum(code, beyond - 1), dtype).astype("<f4").view("<u4")
    other = 0x7F800000 | (code - beyond) << 23 - mantissa_bits
    if width == 8:
        other = np.where((code == beyond) & (dtype == "float8_e5m2"), 0x7F800000, 0x7FC00000)
    return np.where(code < beyond, finite, other) | sign << 31


def _narrowed(wide, dtype):
    width, _, _, beyond = FLOATS[dtype]
    sign, code = np.divmod(wide, 1 << 31)
    # The code beyond the largest takes part in the rounding, as if it were a number.
    grid = _magnitudes(np.arange(beyond + 1), dtype)
    value = np.minimum(_magnitudes(code, "float32"), grid[-1])
    above = np.searchsorted(grid, value)
    up, down = grid[above] - value, value - grid[np.maximum(above - 1, 0)]
    nearest = np.where((up < down) | ((up == down) & (above % 2 == 0)), above, above - 1)
    nan = {
        "bfloat16": 0x7FC0,
        "float16": 0x7C00 | np.maximum(code >> 13 & 0x3FF, 1),
        "float8_e4m3fn": 0x7F,
        "float8_e5m2": 0x7E,
    }[dtype]
    return np.where(code > 0x7F800000, nan, nearest) | sign << width - 1


def cast(data, source, target):
    if source == target:
        return data
    wide = _widened(np.frombuffer(data, f"<u{FLOATS[source][0] // 8}"), source)
    bits = wide if target == "float32" else _narrowed(wide, target)
    return bits.astype(f"<u{FLOATS[target][0] // 8}").tobytes()


def _elements(node, dtype, source, met):
    """An array with a row of bytes for each element."""
    kind, *parts = node
    require_known("prediction", kind, ["tensor", "view", "concat", "zeros"])
    met.add(("prediction", kind))
    if kind == "tensor":
        base, key, their_dtype, size = parts
        found = source(base, key)
        assert (found.dtype, math.prod(found.shape)) == (their_dtype, size)
        met.update([("cast", their_dtype, dtype), ("source", base)])
        return np.frombuffer(cast(found.data, their_dtype, dtype), np.uint8).reshape(size, -1)
    if kind == "zeros":
        return np.zeros((parts[0], 1), np.uint8)  # It is widened where it is joined.
    if kind == "view":
        inner, offset, lengths, strides = parts
        places = offset + np.tensordot(strides, np.indices(lengths), 1).reshape(-1)
        return _elements(inner, dtype, source, met)[places]
    inner, rows = parts
    pieces = [_elements(each, dtype, source, met) for each in inner]
    width = max(each.shape[1] for each in pieces)
    wide = [np.broadcast_to(each, (len(each), width)).reshape(rows, -1) for each in pieces]
    return np.concatenate(wide, axis=1).reshape(-1, width)


def counterpart(entry, layout, source, met):
    """The bytes that are predicted for a tensor."""
    if isinstance(entry, str):
        found = source(0, entry)
        assert (found.dtype, list(found.shape)) == (layout["dtype"], layout["shape"])
        return found.data
    elements = _elements(entry, layout["dtype"], source, met)
    assert len(elements) == math.prod(layout["shape"])
    return elements.tobytes()


def blocks(entry, stored, part, source, met):
    """The bytes `part` of a tensor of quantised blocks."""
    name, inner, kind, dtype = entry
    assert name == "quantised"
    met.update([("prediction", name), ("blocks", kind), ("made of", dtype)])
    data = cast(_elements(inner, dtype, source, met).tobytes(), dtype, "float32")
    block, nbytes = quantised.TYPES[kind], part.stop - part.start
    lead = min(-part.start % block.nbytes, nbytes)
    first, count = (part.start + lead) // block.nbytes, (nbytes - lead) // block.nbytes
    values = np.frombuffer(data, "<f4")[first * block.values :][: count * block.values]
    return quantised.decode(kind, stored, nbytes, lead, values, met)
