"""The tables of tensors and chunks, validated in full before any of them is exposed."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import check_shape
from hptio.compress.codecs import (
    NONE,
    OVER_BASE,
    PREDICTED,
    QUANTISED,
    SHARED,
    UNCHANGED,
    ChunkCodec,
    Codec,
)
from hptio.compress.settings import LEVELS, Settings
from hptio.formats.hpt import container
from hptio.formats.hpt.chunks import DECODINGS, Chunks
from hptio.formats.hpt.columns import columns
from hptio.formats.hpt.delta import Delta, OwnTensors
from hptio.formats.hpt.nodes import expect, known
from hptio.formats.hpt.shared import Shared
from hptio.formats.hpt.tensor import HptTensor, Layout
from hptio.runtime import limits
from hptio.storage.fetch import AS_STORED, NO_CRC, chunk_table
from hptio.storage.source import Source
from hptio.tensor import DType
from hptio.tensor.dtype import Array
from hptio.tensor.frameworks import FRAMEWORKS

_LEAST_CHUNK_BYTES = 4096
_MOST_STORED_BYTES = 2 * MIB
# By codec.
_DECODINGS = np.array([DECODINGS.get(codec, AS_STORED) for codec in Codec])
_IS_PREDICTED = np.array([codec in PREDICTED for codec in Codec])
_IS_EMPTY = np.array([codec in (UNCHANGED, SHARED) for codec in Codec])


def _read_layout(fields: Any, where: str) -> Layout:
    dtype = DType(known(expect(fields, dict)["dtype"], DType.__members__, "dtype"))
    check_shape(shape := fields["shape"], where)
    algo = known(fields["algo"], LEVELS, "algorithm")
    endian = known(fields["endian"], ("little", "big"), "byte order")
    codec = ChunkCodec(dtype, shape, Settings(algo, expect(fields["level"], int), endian))
    # The framework is only a preference, so one from a later release is no obstacle.
    framework = fields["framework"] if fields["framework"] in FRAMEWORKS else None
    return Layout(dtype, shape, dtype.nbytes(shape), framework, codec)


def read_tables(
    index: Mapping[str, Any], source: Source, data_end: int, verify: bool, own: OwnTensors
) -> tuple[Chunks, list[HptTensor]]:
    """The caller checks `own`, once it has all the tables of the file."""
    chunk_bytes = expect(index["chunk_bytes"], int)
    if not _LEAST_CHUNK_BYTES <= chunk_bytes <= MIB or chunk_bytes.bit_count() != 1:
        raise ValueError(f"the chunk size is {chunk_bytes}")
    tensor_table, chunk_columns = index["tensors"], index["chunks"]
    limits.TENSORS.check(len(tensor_table["layout"]) // 4, source.name)
    layouts = [_read_layout(fields, source.name) for fields in expect(index["layouts"], tuple)]
    numbers, starts = columns(tensor_table, layout="I", offset="Q")
    nbytes = np.array([layout.nbytes for layout in layouts], np.int64)[numbers]
    limits.TENSOR_BYTES.check(int(nbytes.sum(dtype=float)), source.name)
    codecs, sizes, crcs = columns(chunk_columns, codec="B", size="I", crc="I")
    for codec in set(chunk_columns["codec"]):
        known(codec, list(Codec), "codec")
    firsts, owners, offsets, raw_sizes = _place_chunks(
        nbytes, starts.clip(0, data_end), codecs, sizes, chunk_bytes, data_end
    )

    lenders: dict[int, Delta | Shared] = {}
    if len(shared := np.flatnonzero(codecs == SHARED)):
        owner_of = dict(zip(shared.tolist(), owners[shared].tolist(), strict=True))
        lenders[SHARED] = Shared(index["shared"], source.name, owner_of, crcs.tolist())
    checksums = crcs.tolist() if verify else [None] * len(crcs)
    checked = crcs if verify else np.full_like(crcs, NO_CRC)
    chunks = Chunks(
        source,
        chunk_bytes,
        chunk_columns["codec"],
        offsets.tolist(),
        sizes.tolist(),
        checksums,
        chunk_table(offsets, sizes, checked, _DECODINGS[codecs], raw_sizes),
        lenders,
        index,
    )
    tensors = [
        HptTensor(chunks, layouts[number], first)
        for number, first in zip(numbers.tolist(), firsts.tolist(), strict=True)
    ]
    if len(predicted := np.flatnonzero(_IS_PREDICTED[codecs])):
        needed = dict(
            zip(predicted.tolist(), (codecs[predicted] == QUANTISED).tolist(), strict=True)
        )
        chunks.delta = Delta(index["base"], source.name, tensors, owners.tolist(), needed, own)
        lenders |= dict.fromkeys(OVER_BASE, chunks.delta)
    return chunks, tensors


def _place_chunks(
    nbytes: Array, starts: Array, codecs: Array, sizes: Array, chunk_bytes: int, data_end: int
) -> tuple[Array, Array, Array, Array]:
    """Each tensor's first chunk, and each chunk's tensor, offset and raw size, if in order."""
    counts = -(-nbytes // chunk_bytes)
    if counts.sum() != len(sizes):
        raise ValueError(f"the tensors need {counts.sum()} chunks, not {len(sizes)}")
    firsts = np.cumsum(counts) - counts
    owner = np.repeat(np.arange(len(counts)), counts)
    before = np.cumsum(sizes) - sizes
    offsets = starts[owner] + before - before[firsts[owner]]
    if np.any(np.append(offsets, data_end) < np.append(container.PREAMBLE_BYTES, offsets + sizes)):
        raise ValueError("chunks overlap or lie outside the data")
    place = np.arange(len(sizes)) - firsts[owner]
    raw_sizes = np.minimum(chunk_bytes, nbytes[owner] - place * chunk_bytes)
    if np.any(
        np.where(
            codecs == NONE,
            sizes != raw_sizes,
            ((sizes == 0) != _IS_EMPTY[codecs]) | (sizes > _MOST_STORED_BYTES),
        )
    ):
        raise ValueError("a chunk has an impossible size")
    if np.any((codecs == NONE) & (place == 0) & (offsets % container.ALIGNMENT != 0)):
        raise ValueError("an uncompressed tensor is not aligned")
    return firsts, owner, offsets, raw_sizes
