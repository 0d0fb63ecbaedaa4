"""The frame of a file, its tables and its chunks."""

import functools
import math
import struct
import zlib
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import zstandard

from tests.support.plain import entropy, predictions, sparse, weights
from tests.support.plain.wire import Cursor, crc32c, require_known, unpack_map

BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "float4_e2m1fn_x2",
        6: "float6_e2m3fn_x4 float6_e3m2fn_x4",
        8: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz"
        " float8_e8m0fnu",
        16: "int16 uint16 float16 bfloat16",
        32: "int32 uint32 float32",
        64: "int64 uint64 float64 complex64",
        128: "complex128",
    }.items()
    for dtype in dtypes.split()
}
ALGOS = ("auto", "weights", "zstd", "gzip", "deflate", "zlib", "none")
FRAMEWORKS = ("numpy", "torch", "jax", "hptio")
WINDOW_BITS = {3: 31, 4: -15, 5: 15}


@dataclass(frozen=True)
class Tensor:
    dtype: str
    shape: tuple
    data: bytes  # in C order and little-endian


Chunk = namedtuple("Chunk", "number codec stored crc part")


def read_index(data):
    """The index, and its offset."""
    preamble, trailer = Cursor(data), Cursor(data[-32:])
    assert preamble.take(8) == bytes.fromhex("89 48 50 54 0D 0A 1A 0A")
    version = preamble.integer(4)
    preamble.check_crc()
    require_known("version", version, [1])
    offset, length, crc = trailer.integer(8), trailer.integer(8), trailer.integer(4)
    trailer.check_crc()
    assert trailer.take(8) == b"HPT-END\n" and offset + length == len(data) - 32
    assert crc32c(data[offset:-32]) == crc
    return unpack_map(data[offset:-32]), offset


def read_tensors(data, index, index_offset, bases, met, shared=None):
    """`bases` has the tensors of each base by their dotted names.

    `shared` gives the bytes of a shared tensor from its number, its size and the other tensors.
    """
    step, chunks = index["chunk_bytes"], index["chunks"]
    assert step in [1 << bits for bits in range(12, 21)]
    met.add(("chunk_bytes", step))
    numbers, offsets = Cursor(index["tensors"]["layout"]), Cursor(index["tensors"]["offset"])
    codecs, sizes, crcs = (Cursor(chunks[column]) for column in ("codec", "size", "crc"))
    stored, end = [], 16
    for _ in range(len(numbers.data) // 4):
        layout, offset = index["layouts"][numbers.integer(4)], offsets.integer(8)
        nbytes, own = _nbytes(layout, met), []
        for start in range(0, nbytes, step):
            codec, size, raw_size = codecs.integer(1), sizes.integer(4), min(step, nbytes - start)
            require_known("codec", codec, range(13))
            met.update([("codec", codec, layout["endian"]), ("chunk", start // step)])
            assert end <= offset and offset + size <= index_offset and size <= 2 << 20
            assert start or codec or offset % 64 == 0
            part = slice(start, start + raw_size)
            own.append(Chunk(codecs.at - 1, codec, data[offset:][:size], crcs.integer(4), part))
            end = offset = offset + size
        stored.append((layout, own))
    for column in (numbers, offsets, codecs, sizes, crcs):
        column.finish()

    tables = dict(index.get("blocks", []))

    def source(base, key):
        return tensor(key - index.get("first", 0)) if base is None else bases[base][key]

    @functools.cache
    def tensor(n):
        (layout, own), pieces = stored[n], []
        entry = index["base"]["tensors"][n] if "base" in index else None
        for number, codec, stored_bytes, crc, part in own:
            old, raw_size = None, part.stop - part.start
            if codec == 8:
                old = shared(n, own[-1].part.stop, tensor)[part]
            assert crc32c(old if codec == 8 else stored_bytes) == crc
            if codec in (6, 7, 10):
                old = predictions.counterpart(entry, layout, source, met)[part]
            if codec == 11:
                new = old = predictions.blocks(entry, stored_bytes, part, source, met)
            else:
                new = _decode(codec, stored_bytes, raw_size, old, layout, met)
            if codec in (6, 7, 10, 11):
                assert crc32c(old) == np.frombuffer(index["base"]["crc"], "<u4")[number]
            if number in tables:
                assert codec in (1, 12) and tables[number] == _table_of_blocks(stored_bytes)
                met.add(("blocks listed", stored_bytes[0]))
            assert len(new) == raw_size
            pieces.append(new)
        return Tensor(layout["dtype"], tuple(layout["shape"]), b"".join(pieces))

    return [tensor(n) for n in range(len(stored))]


def _table_of_blocks(stored):
    cursor = Cursor(stored)
    table = cursor.take(1)
    while cursor.at < len(stored):
        cursor.take(cursor.integer(4))
        table += struct.pack("<II", cursor.at, crc32c(stored[: cursor.at]))
    return table


def _nbytes(layout, met):
    require_known("dtype", layout["dtype"], BITS)
    require_known("algorithm", layout["algo"], ALGOS)
    assert layout["endian"] in ("little", "big") and len(layout["shape"]) <= 64
    met.add(("dtype", layout["dtype"], layout["endian"]))
    met.add(("level", layout["algo"], layout["level"]))
    met.add(("framework", layout["framework"] if layout["framework"] in FRAMEWORKS else None))
    bits = math.prod(layout["shape"]) * BITS[layout["dtype"]]
    assert bits % 8 == 0
    return bits // 8


def _decode(codec, stored, raw_size, old, layout, met):
    if codec in (1, 6, 12):
        raw = weights.decode(stored, raw_size, old, here := set())
        assert codec == 12 or not any(topic == "cut" for topic, *_ in here)
        met |= here
        return raw
    if codec == 9:
        return entropy.decode(stored, raw_size, met)
    if codec == 10:
        return sparse.decode(stored, old, met)
    if codec in (7, 8):
        assert not stored
        return old
    raw = stored
    if codec == 2:
        assert zstandard.frame_content_size(stored) == raw_size
        raw = zstandard.ZstdDecompressor().decompress(stored, allow_extra_data=False)
    elif codec in WINDOW_BITS:
        stream = zlib.decompressobj(WINDOW_BITS[codec])
        raw = stream.decompress(stored)
        assert stream.eof and not stream.unused_data
    part = BITS[layout["dtype"]] // (16 if layout["dtype"].startswith("complex") else 8)
    if layout["endian"] == "big" and part > 1:
        return np.frombuffer(raw, f"u{part}").byteswap().tobytes()
    return raw
