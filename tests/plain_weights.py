"""A slow decoder of the weights codec that follows docs/format.md and shares no code with hptio."""

import io

import numpy as np


def number(stream, size):
    return int.from_bytes(stream.read(size), "little")


def bitmap(stream, count):
    return np.unpackbits(
        np.frombuffer(stream.read(-(-count // 8)), np.uint8), count=count, bitorder="little"
    )


def code_words(stream):
    """Each symbol's code as a string of bits."""
    first, last = stream.read(2)
    halves = [
        half for byte in stream.read((last - first) // 2 + 1) for half in (byte & 15, byte >> 4)
    ]
    lengths = sorted(
        (length, place)
        for place, length in zip(range(first, last + 1), halves, strict=False)
        if length
    )
    words, word, previous = {}, 0, 0
    for length, place in lengths:
        word <<= length - previous
        words[place >> 1 | (place & 1) << 7] = format(word, f"0{length}b")
        word, previous = word + 1, length
    return words


def tree_node(stream, words, count):
    depths = {len(word) for word in words.values()}
    if len(depths) == 1 and (depth := depths.pop()) <= 4:
        leaf = sum(
            (bitmap(stream, count) << bit for bit in range(depth)), np.zeros(count, np.uint8)
        )
        return np.array(list(words), np.uint8)[leaf]
    sides, symbols = bitmap(stream, count), np.empty(count, np.uint8)
    for side in (0, 1):
        below = {symbol: word[1:] for symbol, word in words.items() if word[0] == str(side)}
        symbols[sides == side] = tree_node(stream, below, int((sides == side).sum()))
    return symbols


def plane(stream, count, modes):
    modes.add(mode := number(stream, 1))
    if mode == 0:
        return np.frombuffer(stream.read(count), np.uint8)
    if mode == 1:
        return np.full(count, number(stream, 1), np.uint8)
    if mode == 2:
        return tree_node(stream, code_words(stream), count)
    commonest, others = list(stream.read(3)), number(stream, 2)
    groups = np.frombuffer(stream.read(-(-count // 128) * 32), np.uint8).reshape(-1, 1, 32)
    digits = (groups >> np.uint8([[0], [2], [4], [6]]) & 3).ravel()[:count]
    symbols = np.uint8([*commonest, 0])[digits]
    symbols[digits == 3] = plane(stream, others, modes)
    return symbols


def decode(chunk, raw_size, modes):
    """Adds the modes of the planes that it meets to `modes`."""
    stream = io.BytesIO(chunk)
    moved, width = divmod(number(stream, 1), 16)
    counts = [min(32768, raw_size // width - first) for first in range(0, raw_size // width, 32768)]
    blocks = [io.BytesIO(stream.read(number(stream, 4))) for _ in counts]
    values = np.concatenate(
        [
            np.stack([plane(block, count, modes) for _ in range(width)], 1)
            for block, count in zip(blocks, counts, strict=True)
        ]
    )
    if moved:
        values[:, -2:] = values[:, -2:] & 0x7F | values[:, :-3:-1] & 0x80
    return values.tobytes()
