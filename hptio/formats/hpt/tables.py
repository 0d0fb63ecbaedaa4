"""The tables of tensors and chunks, validated in full before any of them is exposed."""

from collections.abc import Mapping
from itertools import repeat
from typing import Any

from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import check_shape
from hptio.compress.codecs import (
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
from hptio.formats.hpt.columns import values_of
from hptio.formats.hpt.delta import Delta, OwnTensors
from hptio.formats.hpt.nodes import expect, known
from hptio.formats.hpt.shared import Shared
from hptio.formats.hpt.tensor import HptTensor, Layout
from hptio.runtime import _core, limits
from hptio.storage.fetch import AS_STORED
from hptio.storage.source import Source
from hptio.tensor import DType
from hptio.tensor.frameworks import FRAMEWORKS

_LEAST_CHUNK_BYTES = 4096
_CODECS = frozenset(Codec)
# By codec.
_DECODINGS = bytes(DECODINGS.get(codec, AS_STORED) for codec in Codec)
_IS_EMPTY = bytes(codec in (UNCHANGED, SHARED) for codec in Codec)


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
    numbers, starts = values_of(tensor_table, layout="I", offset="Q")
    kinds = [layouts[number] for number in numbers]
    nbytes = [layout.nbytes for layout in kinds]
    limits.TENSOR_BYTES.check(sum(nbytes), source.name)
    codecs, sizes, crcs = values_of(chunk_columns, codec="B", size="I", crc="I")
    used = {known(codec, _CODECS, "codec") for codec in set(codecs)}
    table, firsts, owners, offsets = _core.place_chunks(
        (nbytes, starts),
        (codecs, sizes, crcs if verify else b""),
        (_DECODINGS, _IS_EMPTY),
        (chunk_bytes, container.ALIGNMENT, container.PREAMBLE_BYTES, data_end),
    )

    lenders: dict[int, Delta | Shared] = {}
    if SHARED in used:
        owner_of = {n: owners[n] for n, codec in enumerate(codecs) if codec == SHARED}
        lenders[SHARED] = Shared(index["shared"], source.name, owner_of, crcs.tolist())
    chunks = Chunks(
        source,
        chunk_bytes,
        chunk_columns["codec"],
        offsets,
        sizes.tolist(),
        crcs if verify else [None] * len(crcs),
        table,
        lenders,
        index,
    )
    tensors = list(map(HptTensor, repeat(chunks), kinds, firsts))
    if not used.isdisjoint(PREDICTED):
        needed = {n: codec == QUANTISED for n, codec in enumerate(codecs) if codec in PREDICTED}
        chunks.delta = Delta(index["base"], source.name, tensors, owners, needed, own)
        lenders |= dict.fromkeys(OVER_BASE, chunks.delta)
    return chunks, tensors
