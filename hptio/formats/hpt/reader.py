"""Opening a file: the index is validated in full before any of it is exposed."""

import struct
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.stored import check_shapes
from hptio.compress.codecs import NONE, ChunkCodec, Codec
from hptio.compress.settings import LEVELS, Settings
from hptio.errors import HptioError
from hptio.formats.content import checked_metadata
from hptio.formats.hpt import container, nodes
from hptio.formats.hpt.nodes import UnknownIdError, expect, known
from hptio.formats.hpt.tensor import Chunks, HptTensor
from hptio.runtime import limits
from hptio.storage.source import Source
from hptio.tensor import DType
from hptio.tensor.dtype import Array
from hptio.tensor.frameworks import FRAMEWORKS, Framework

_LEAST_CHUNK_BYTES = 4096
_MOST_STORED_BYTES = 2 * MIB


def recognises(source: Source, head: bytes) -> bool:
    # Either magic will do, so that damage to the other is reported as damage.
    end = container.END_MAGIC
    starts = len(head) >= 4 and container.MAGIC.startswith(head[: len(container.MAGIC)])
    return starts or (
        head[8:9] != b"{" and source.read(max(0, source.size - len(end)), len(end)) == end
    )


def read(source: Source, verify: bool) -> Checkpoint:
    data_end, packed = container.read_index(source)
    try:
        index = expect(nodes.loads(packed), dict)
        for feature in expect(index["requires"], tuple):
            known(feature, (), "feature")
        chunks, tensors = _read_tables(index, source, data_end, verify)
        chunks.root = nodes.unpack_tree(index["tree"], tensors, source.name)
        metadata = checked_metadata(expect(index["metadata"], dict))
        header = expect(index.get("safetensors_header", b""), bytes)
    except HptioError:
        raise
    except UnknownIdError as error:
        raise container.too_new(source, str(error)) from None
    except (ValueError, TypeError, LookupError, OverflowError, struct.error) as error:
        raise container.damaged(source, f"its index is malformed ({error!r:.200})") from error
    return Checkpoint(
        chunks.root,
        format="hpt",
        name=source.name,
        metadata=metadata,
        stored_bytes=source.size,
        checksums=True,
        safetensors_header=header or None,
        close=source.close,
    )


def _read_encoding(fields: Any) -> tuple[ChunkCodec, Framework | None]:
    dtype = DType(known(expect(fields, dict)["dtype"], DType.__members__, "dtype"))
    algo = known(fields["algo"], LEVELS, "algorithm")
    endian = known(fields["endian"], ("little", "big"), "byte order")
    codec = ChunkCodec(dtype, Settings(algo, expect(fields["level"], int), endian))
    # The framework is only a preference, so one from a later release is no obstacle.
    return codec, fields["framework"] if fields["framework"] in FRAMEWORKS else None


def _integers(column: Any, end: int) -> Array:
    if (
        not set(map(type, expect(column, tuple))) <= {int}
        or min(column, default=0) < 0
        or max(column, default=-1) >= end
    ):
        raise ValueError("a column holds a number out of range")
    return np.array(column, np.int64)


def _read_tables(
    index: dict[str, Any], source: Source, data_end: int, verify: bool
) -> tuple[Chunks, list[HptTensor]]:
    encodings = list(map(_read_encoding, expect(index["encodings"], tuple)))
    table, chunk_bytes = index["tensors"], expect(index["chunk_bytes"], int)
    if not _LEAST_CHUNK_BYTES <= chunk_bytes <= MIB or chunk_bytes.bit_count() != 1:
        raise ValueError(f"the chunk size is {chunk_bytes}")
    shapes = expect(table["shape"], tuple)
    check_shapes(shapes, source.name)
    encoded = [
        encodings[number] for number in _integers(table["encoding"], len(encodings)).tolist()
    ]
    nbytes = [codec.dtype.nbytes(shape) for (codec, _), shape in zip(encoded, shapes, strict=True)]
    limits.TENSOR_BYTES.check(sum(nbytes), source.name)

    codecs = expect(index["chunks"]["codec"], bytes)
    for codec_id in set(codecs):
        known(codec_id, list(Codec), "codec")
    sizes, crcs = (
        np.frombuffer(index["chunks"][name], "<u4").astype(np.int64) for name in ("size", "crc")
    )
    starts = _integers(table["offset"], data_end + 1)
    if not len(codecs) == len(sizes) == len(crcs) or len(starts) != len(shapes):
        raise ValueError("columns differ in length")
    firsts, offsets = _place_chunks(
        np.array(nbytes, np.int64),
        starts,
        np.frombuffer(codecs, np.uint8),
        sizes,
        chunk_bytes,
        data_end,
    )

    chunks = Chunks(
        source, verify, chunk_bytes, codecs, offsets.tolist(), sizes.tolist(), crcs.tolist()
    )
    return chunks, [
        HptTensor(chunks, codec, framework, shape, size, first)
        for (codec, framework), shape, size, first in zip(
            encoded, shapes, nbytes, firsts.tolist(), strict=True
        )
    ]


def _place_chunks(
    nbytes: Array, starts: Array, codecs: Array, sizes: Array, chunk_bytes: int, data_end: int
) -> tuple[Array, Array]:
    """Each tensor's first chunk and each chunk's offset, if they lie in order within the data."""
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
        np.where(codecs == NONE, sizes != raw_sizes, (sizes == 0) | (sizes > _MOST_STORED_BYTES))
    ):
        raise ValueError("a chunk has an impossible size")
    if np.any((codecs == NONE) & (place == 0) & (offsets % container.ALIGNMENT != 0)):
        raise ValueError("an uncompressed tensor is not aligned")
    return firsts, offsets
