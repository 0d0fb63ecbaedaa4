"""The planes of the weights codec."""

import numpy as np


def read_plane(cursor, n, met):
    mode = cursor.integer(1)
    return (_stored, _constant, _tree, _sifted, _sparse, _cut)[mode](cursor, n, met)


def _stored(cursor, n, met):
    return np.frombuffer(cursor.take(n), np.uint8)


def _constant(cursor, n, met):
    return np.full(n, cursor.integer(1), np.uint8)


def _sparse(cursor, n, met):
    symbols, at = _constant(cursor, n, met), 0
    for _ in range(cursor.integer(2)):
        gap = cursor.integer(1)
        met.add(("gap", "long" if gap == 255 else "short"))
        at += cursor.integer(2) if gap == 255 else gap
        symbols[at] = cursor.integer(1)
        at += 1
    return symbols


def _sifted(cursor, n, met):
    common = np.array([*cursor.take(3), 0], np.uint8)
    m = cursor.integer(2)
    groups = _stored(cursor, -(-n // 128) * 32, met).reshape(-1, 1, 32)
    digits = (groups >> np.array([[0], [2], [4], [6]]) & 3).ravel()
    assert not digits[n:].any() and (digits == 3).sum() == m
    assert cursor.data[cursor.at] not in (3, 5)
    met.add(("inner mode", cursor.data[cursor.at]))
    symbols = common[digits]
    symbols[digits == 3] = read_plane(cursor, m, met)
    return symbols[:n]


def _cut(cursor, n, met):
    rotation, k = cursor.take(2)
    assert rotation < 8 and 1 <= k <= 4
    low = sum(_bitmap(cursor, n).astype(int) << j for j in range(k))
    assert cursor.data[cursor.at] != 5
    met.update([("cut", k), ("mode inside a cut", cursor.data[cursor.at])])
    rotated = (read_plane(cursor, n, met).astype(int) << k | low) % 256
    return ((rotated >> rotation | rotated << (8 - rotation)) % 256).astype(np.uint8)


def _tree(cursor, n, met):
    first, last = cursor.take(2)
    assert first < last
    halves = [
        half for byte in cursor.take((last - first) // 2 + 1) for half in (byte & 15, byte >> 4)
    ]
    assert not any(halves[last - first + 1 :])
    places = sorted((length, place) for place, length in enumerate(halves, first) if length)
    leaves, share = [], 0
    for length, place in places:
        code = format(share >> (15 - length), f"0{length}b")
        leaves.append((code, place >> 1 | (place & 1) << 7))
        share += 1 << (15 - length)
    assert share == 1 << 15
    return _node(cursor, n, leaves, met)


def _node(cursor, k, leaves, met):
    """`leaves` has the rest of the code and the symbol of each leaf beneath, from the left."""
    depth = len(leaves[0][0])
    if depth <= 4 and all(len(code) == depth for code, _ in leaves):
        met.add(("flat", depth))
        numbers = np.zeros(k, int)
        for j in range(depth):
            numbers += _bitmap(cursor, k) << j
        return np.array([symbol for _, symbol in leaves], np.uint8)[numbers]
    bits, symbols = _bitmap(cursor, k), np.empty(k, np.uint8)
    for side in (0, 1):
        beneath = [(code[1:], symbol) for code, symbol in leaves if int(code[0]) == side]
        symbols[bits == side] = _node(cursor, int((bits == side).sum()), beneath, met)
    return symbols


def _bitmap(cursor, k):
    bits = np.unpackbits(np.frombuffer(cursor.take(-(-k // 8)), np.uint8), bitorder="little")
    assert not bits[k:].any()
    return bits[:k]
