"""Opening a file: the index is validated in full before any of it is exposed."""

from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.lineage import Lineage
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import check_shape
from hptio.compress.codecs import DELTA, NONE, UNCHANGED, ChunkCodec, Codec
from hptio.compress.settings import LEVELS, Settings
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.content import checked_metadata
from hptio.formats.common.damage import parsing, too_new
from hptio.formats.common.options import ReadOptions
from hptio.formats.hpt import container, nodes
from hptio.formats.hpt.chunks import Chunks
from hptio.formats.hpt.delta import Delta
from hptio.formats.hpt.index import Index
from hptio.formats.hpt.nodes import UnknownIdError, expect, known
from hptio.formats.hpt.tensor import HptTensor, Layout
from hptio.runtime import limits
from hptio.storage.source import Source
from hptio.tensor import DType
from hptio.tensor.dtype import Array
from hptio.tensor.frameworks import FRAMEWORKS

_LEAST_CHUNK_BYTES = 4096
_MOST_STORED_BYTES = 2 * MIB


def recognises(source: Source, head: bytes) -> bool:
    # Either magic will do, so that damage to the other is reported as damage.
    end = container.END_MAGIC
    starts = len(head) >= 4 and container.MAGIC.startswith(head[: len(container.MAGIC)])
    return starts or (
        head[8:9] != b"{" and source.read(max(0, source.size - len(end)), len(end)) == end
    )


def read(source: Source, options: ReadOptions) -> Checkpoint:
    data_end, packed = container.read_index(source)
    try:
        with parsing(source.name, "its index"):
            index = Index(packed, source.name)
            for feature in expect(index["requires"], tuple):
                known(feature, (), "feature")
            chunks, tensors = _read_tables(index, source, data_end, options.verify)
            chunks.root = nodes.Unpacker(tensors, source.name).node(index["tree"])
            check_tree(chunks.root, source.name)
            metadata = checked_metadata(expect(index["metadata"], dict))
            header = expect(index.get("safetensors_header", b""), bytes)
    except UnknownIdError as error:
        raise too_new(source, str(error)) from None
    return Checkpoint(
        chunks.root,
        format="hpt",
        name=source.name,
        metadata=metadata,
        stored_bytes=source.size,
        checksums=True,
        safetensors_header=header or None,
        lineage=Lineage(links=[chunks.delta.link] if chunks.delta else []),
        close=chunks.close,
    )


def _read_layout(fields: Any, where: str) -> Layout:
    dtype = DType(known(expect(fields, dict)["dtype"], DType.__members__, "dtype"))
    check_shape(shape := fields["shape"], where)
    algo = known(fields["algo"], LEVELS, "algorithm")
    endian = known(fields["endian"], ("little", "big"), "byte order")
    codec = ChunkCodec(dtype, shape, Settings(algo, expect(fields["level"], int), endian))
    # The framework is only a preference, so one from a later release is no obstacle.
    framework = fields["framework"] if fields["framework"] in FRAMEWORKS else None
    return Layout(dtype, shape, dtype.nbytes(shape), framework, codec)


def _columns(table: Any, **dtypes: str) -> list[Array]:
    columns = [
        np.frombuffer(expect(table[name], bytes), dtype).astype(np.int64)
        for name, dtype in dtypes.items()
    ]
    if len(set(map(len, columns))) > 1:
        raise ValueError("columns differ in length")
    return columns


def _read_tables(
    index: Index, source: Source, data_end: int, verify: bool
) -> tuple[Chunks, list[HptTensor]]:
    chunk_bytes = expect(index["chunk_bytes"], int)
    if not _LEAST_CHUNK_BYTES <= chunk_bytes <= MIB or chunk_bytes.bit_count() != 1:
        raise ValueError(f"the chunk size is {chunk_bytes}")
    tensor_table, chunk_table = index["tensors"], index["chunks"]
    limits.TENSORS.check(len(tensor_table["layout"]) // 4, source.name)
    layouts = [_read_layout(fields, source.name) for fields in expect(index["layouts"], tuple)]
    numbers, starts = _columns(tensor_table, layout="<u4", offset="<u8")
    nbytes = np.array([layout.nbytes for layout in layouts], np.int64)[numbers]
    limits.TENSOR_BYTES.check(int(nbytes.sum(dtype=float)), source.name)
    codecs, sizes, crcs = _columns(chunk_table, codec="u1", size="<u4", crc="<u4")
    for codec in set(chunk_table["codec"]):
        known(codec, list(Codec), "codec")
    firsts, owners, offsets = _place_chunks(
        nbytes, starts.clip(0, data_end), codecs, sizes, chunk_bytes, data_end
    )

    delta = None
    if len(over_base := np.flatnonzero((codecs == DELTA) | (codecs == UNCHANGED))):
        delta = Delta(index["base"], source.name, owners.tolist(), over_base.tolist())

    checksums = crcs.tolist() if verify else [None] * len(crcs)
    chunks = Chunks(
        source,
        chunk_bytes,
        chunk_table["codec"],
        offsets.tolist(),
        sizes.tolist(),
        checksums,
        delta,
    )
    return chunks, [
        HptTensor(chunks, layouts[number], first)
        for number, first in zip(numbers.tolist(), firsts.tolist(), strict=True)
    ]


def _place_chunks(
    nbytes: Array, starts: Array, codecs: Array, sizes: Array, chunk_bytes: int, data_end: int
) -> tuple[Array, Array, Array]:
    """Each tensor's first chunk, and each chunk's tensor and offset, if all lie in order."""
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
            ((sizes == 0) != (codecs == UNCHANGED)) | (sizes > _MOST_STORED_BYTES),
        )
    ):
        raise ValueError("a chunk has an impossible size")
    if np.any((codecs == NONE) & (place == 0) & (offsets % container.ALIGNMENT != 0)):
        raise ValueError("an uncompressed tensor is not aligned")
    return firsts, owner, offsets
