"""Chunks of the quantised codec."""

from collections import namedtuple

import numpy as np

from tests.support.plain import entropy
from tests.support.plain.modelled import Tables
from tests.support.plain.planes import read_plane
from tests.support.plain.weights import BLOCK
from tests.support.plain.wire import Cursor

Levels = namedtuple("Levels", "least most zero bits fields")
Type = namedtuple("Type", "values group nbytes halves codes factors", defaults=[None])

_SIX_BITS = Levels(0, 63, 0, 6, None)
TYPES = {
    "Q8_0": Type(32, 32, 34, [0], Levels(-127, 127, 0, 8, [(2, 8, 32)])),
    "Q4_0": Type(32, 32, 18, [0], Levels(-8, 7, 8, 4, [(2, 4, 16)])),
    "Q4_1": Type(32, 32, 20, [0, 2], Levels(0, 15, 0, 4, [(4, 4, 16)])),
    "Q5_0": Type(32, 32, 22, [0], Levels(-16, 15, 16, 5, [(6, 4, 16), (2, 1, 1)])),
    "Q5_1": Type(32, 32, 24, [0, 2], Levels(0, 31, 0, 5, [(8, 4, 16), (4, 1, 1)])),
    "Q2_K": Type(
        256, 16, 84, [80, 82], Levels(0, 3, 0, 2, [(16, 2, 32)]), Levels(0, 15, 0, 4, [(0, 4, 16)])
    ),
    "Q3_K": Type(
        *(256, 16, 110, [108]),
        Levels(-4, 3, 4, 3, [(32, 2, 32), (0, 1, 32)]),
        Levels(-32, 31, 32, 6, [(96, 4, 8), (104, 2, 4)]),
    ),
    "Q4_K": Type(256, 32, 144, [0, 2], Levels(0, 15, 0, 4, [(16, 4, 32)]), _SIX_BITS),
    "Q5_K": Type(256, 32, 176, [0, 2], Levels(0, 31, 0, 5, [(48, 4, 32), (16, 1, 32)]), _SIX_BITS),
    "Q6_K": Type(
        *(256, 16, 210, [208]),
        Levels(-32, 31, 32, 6, [(0, 4, 64), (128, 2, 32)]),
        Levels(-128, 127, 0, 8, [(192, 8, 16)]),
    ),
}


def decode(kind, stored, nbytes, lead, source, met):
    """`source` is an array of the whole blocks' values, of any float dtype."""
    block, cursor = TYPES[kind], Cursor(stored)
    count, trail = divmod(nbytes - lead, block.nbytes)
    groups, factors = block.values // block.group, block.factors
    flags = cursor.integer(1)
    assert flags < 8 and not (flags & 2 and factors)
    met.update(("quantised flag", flag, bool(flags & flag)) for flag in (1, 2, 4))
    before, after = cursor.take(lead), cursor.take(trail)
    blocks = np.zeros((count, block.nbytes), np.uint8)

    x = source.astype(np.float32).reshape(count, groups, block.group)
    x = _tamed(_half(x) if flags & 1 else x)
    wanted, halves = _steps_and_offsets(kind, x), []
    for at, each in zip(block.halves, wanted, strict=False):
        if factors:
            each = _peak(each) / np.float32(factors.least or factors.most)
        coarse, fine = _list(cursor, count, met), _list(cursor, count, met)
        miss = fine % 16 * 4096 + coarse * 16 + fine // 16 - 2056
        bits = (_half(each).view(np.uint16).ravel() + miss) % 65536
        blocks[:, at], blocks[:, at + 1] = bits % 256, bits // 256
        halves.append(_tamed(bits.astype(np.uint16).view(np.float16))[:, None])

    if factors:
        least, most, zero, bits, _ = factors
        places = np.hstack([w * _inverse(h) for w, h in zip(wanted, halves, strict=False)])
        numbers = (places + np.float32(0.5 - least)).clip(0, most - least).astype(int)
        numbers += least + zero + _list(cursor, numbers.size, met).reshape(numbers.shape)
        _put(blocks, factors, numbers % 2**bits)
        true = ((numbers - zero - least) % 2**bits + least).astype(np.float32)
        halves = [halves[0] * true[:, :groups], *(-m * true[:, groups:] for m in halves[1:])]
    scale, origin, *_ = wanted if flags & 2 else [*halves, wanted[1]]

    _, most, zero, bits, _ = block.codes
    t = ((x - origin[..., None]) * _inverse(scale)[..., None]).ravel()
    u = abs(t) + np.float32(0.5 - 2**-25) if kind == "Q8_0" else t + np.float32(zero + 0.5)
    n = (16 * u.clip(0, most + zero + 0.5)).astype(int)
    if kind == "Q8_0":
        n = np.where(np.signbit(t), 15 - n, n)
    if flags & 4:
        tables = Tables(cursor, met)
        assert tables.T == 16
        misses = tables.read_tokens(cursor, n % 16)
    else:
        misses = _planes(cursor, n.size, met)
    _put(blocks, block.codes, (((n >> 4) + misses) % 2**bits).reshape(count, block.values))
    cursor.finish()
    return bytes(before) + blocks.tobytes() + bytes(after)


def _half(x):
    with np.errstate(over="ignore", invalid="ignore"):
        return x.astype(np.float16)


def _tamed(x):
    x = x.astype(np.float32)
    return np.where((abs(x) >= 2.0**-40) & (abs(x) < 2.0**40), x, np.float32(0))


def _inverse(s):
    return np.divide(np.float32(1), s, out=np.zeros_like(s), where=s != 0)


def _peak(x):
    return np.take_along_axis(x, abs(x).argmax(-1)[..., None], -1)[..., 0]


def _steps_and_offsets(kind, x):
    least, most = map(np.float32, TYPES[kind].codes[:2])
    low, high = x.min(-1), x.max(-1)
    if least:
        return abs(_peak(x)) / most if kind == "Q8_0" else _peak(x) / least, np.zeros_like(low)
    if not TYPES[kind].factors:
        return (high - low) / most, low
    low = np.minimum(low, 0)
    return (high - low) / most, 0 - low


def _planes(cursor, n, met):
    symbols = np.zeros(n, int)
    for start in range(0, n, BLOCK):
        symbols[start : start + BLOCK] = read_plane(cursor, min(BLOCK, n - start), met)
    return symbols


def _list(cursor, n, met):
    form = cursor.integer(1) if n else 0
    met.add(("list", form))
    if form == 0:
        return _planes(cursor, n, met)
    assert form == 1
    return np.frombuffer(entropy.decode(cursor.sized().data, n, met), np.uint8).astype(int)


def _put(blocks, levels, numbers):
    numbers = numbers.astype(np.uint8)
    if levels is _SIX_BITS:
        for k in (0, 1):
            first, second = numbers[:, 8 * k : 8 * k + 4], numbers[:, 8 * k + 4 : 8 * k + 8]
            blocks[:, 4 + 4 * k : 8 + 4 * k] = first | second >> 4 << 6
            blocks[:, 12:16] |= second % 16 << 4 * k
        return
    for at, b, run in levels.fields:
        layers = 8 // b
        for i, column in enumerate(numbers.T):
            byte = at + i // (run * layers) * run + i % run
            blocks[:, byte] |= (column & 2**b - 1) << i // run % layers * b
        numbers = numbers >> b
