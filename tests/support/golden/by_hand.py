"""Files that the specification allows or foresees, and that hptio does not write."""

import struct

import numpy as np

from tests.support import chunk_ranges, index_of, with_index
from tests.support.golden.formulas import bits_of, of_bits
from tests.support.plain.weights import BIAS
from tests.support.plain.wire import crc32c


def _sized(data):
    return struct.pack("<I", len(data)) + data


# Chunks of the weights codec, in the order of the specification.
CHUNKS = {
    "sifted_over_sparse.hpt": b"\x01"
    + _sized(
        bytes([3, 10, 11, 12, 3, 0])
        + bytes([0, 1, 2, 3, 3, 3]).ljust(32, b"\0")
        + bytes([4, 7, 1, 0, 1, 9])
    ),
    # Each table has a single token, so no state ever moves.
    "modelled_other_tables.hpt": struct.pack("<BBHHH", 32 + 2, 12, 0, 32, 0)
    + bytes([1, 0])
    + bytes([0, *range(32)])
    + bytes([2, 10])
    + bytes([4, 0, 2, 0, 0xF9, 255, 252, 255])
    + _sized(struct.pack("<I", 65_536) * 32 + _sized(b"") + _sized(b"")),
}


def with_version(data, version):
    preamble = data[:8] + struct.pack("<I", version)
    return preamble + struct.pack("<I", crc32c(preamble)) + data[16:]


def add_unknown_keys(index):
    for fields in (index, index["tensors"], index["chunks"], index["base"], *index["layouts"]):
        fields["later"] = {"any": [1, b"thing"]}
    index["layouts"][0]["framework"] = "later"


def only_chunk(data):
    ((start, end),) = chunk_ranges(data)
    return index_of(data)[1]["chunks"]["codec"][0], data[start:end]


def with_chunks_of(template, groups, **fields):
    """`template` with new chunks. Each tensor has a group of pairs: a codec and stored bytes."""
    body, offsets, chunks = template[:16], [], []
    for group in groups:
        body += bytes(-len(body) % 64)
        offsets.append(len(body))
        for codec, stored in group:
            chunks.append((codec, len(stored), crc32c(stored)))
            body += stored
    codecs, sizes, crcs = np.array(chunks, "<u4").T

    def edit(index):
        index["tensors"]["offset"] = np.array(offsets, "<u8").tobytes()
        index["chunks"] = {
            "codec": bytes(codecs.tolist()),
            "size": sizes.tobytes(),
            "crc": crcs.tobytes(),
        }
        index.update(fields)

    start, _ = index_of(template)
    packed = template[start:-32]
    return with_index(
        body + packed + struct.pack("<QQ", len(body), len(packed)) + template[-16:], edit
    )


def difference(tensor, base):
    """What a chunk of codec 6 holds."""
    bits = bits_of(tensor)
    return of_bits(tensor.dtype, bits - bits_of(base) + BIAS[bits.itemsize])
