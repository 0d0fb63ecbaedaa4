"""Encodes and decodes chunks, and chooses the codec of each.

The core has the codecs for weights. Python adds zstd, gzip, deflate, zlib and big-endian data.
"""

import math
import threading
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from hptio.compress.settings import Settings
from hptio.runtime import _core
from hptio.runtime.memory import Scratch
from hptio.tensor import DType
from hptio.tensor.dtype import Shape
from hptio.tensor.strided import swap_words


class Codec(IntEnum):
    """How a chunk is stored. The numbers are part of the file format."""

    none = 0
    weights = 1
    zstd = 2
    gzip = 3
    deflate = 4
    zlib = 5
    #: The weights codec, over the same chunk of a base.
    delta = 6
    unchanged = 7
    #: The same chunk of an equal tensor, in this file or in one that was packed with it.
    shared = 8
    #: Each byte by its frequency, for float8 and integers.
    entropy = 9
    #: Few changes to the same chunk of a base, in 16-bit floats.
    sparse = 10
    #: GGUF blocks, from the values that they were made of.
    quantised = 11
    #: The weights codec, with planes whose noisy bits are cut off.
    cut_weights = 12


class DecodeError(ValueError):
    """A chunk does not decode to exactly its raw size."""


@dataclass
class EncodedChunks:
    """A run of encoded chunks: for each, its bytes, its codec and its checksums."""

    stored: list[bytes | memoryview] = field(default_factory=list)
    codecs: bytearray = field(default_factory=bytearray)
    crcs: "array[int]" = field(default_factory=partial(array, "I"))
    #: The checksum of the base's bytes, for a chunk that is stored as a difference from them.
    base_crcs: "array[int]" = field(default_factory=partial(array, "I"))
    #: For some chunks of the weights codec, by their number here, where their blocks end.
    blocks: dict[int, bytes] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.stored))

    def extend(self, more: "EncodedChunks") -> None:
        self.blocks |= {len(self.stored) + n: table for n, table in more.blocks.items()}
        self.stored += more.stored
        self.codecs += more.codecs
        self.crcs += more.crcs
        self.base_crcs += more.base_crcs


# How the core may store a chunk that does not equal its base.
_RAW, _RAW_OR_DELTA, _SMALLEST, _NEVER_RAW = range(4)
_CODINGS = {"none": _RAW, "auto": _SMALLEST, "weights": _NEVER_RAW}

NONE, _ZSTD = Codec.none.value, Codec.zstd.value
WEIGHTS = Codec.weights.value, Codec.cut_weights.value
DELTA, UNCHANGED, SHARED = Codec.delta.value, Codec.unchanged.value, Codec.shared.value
SPARSE, QUANTISED = Codec.sparse.value, Codec.quantised.value
#: The codecs that need the same range of a base, and all that need another tensor's values.
OVER_BASE = DELTA, UNCHANGED, SPARSE
PREDICTED = *OVER_BASE, QUANTISED
#: The `wbits` that select each framing in the zlib module.
WINDOW_BITS = {"gzip": 31, "deflate": -15, "zlib": 15}

# From this level on, `auto` and `weights` trade speed for size.
_THOROUGH_LEVEL = 5
_SAMPLE_BYTES = 16 << 10

# How many of the top 16 bits of a float belong to its mantissa, by the size of its words.
_TOP_MANTISSA_BITS = {1: 0, 2: 7, 4: 7, 8: 4}

_zstd_contexts = threading.local()


def _zstd_compress(data: memoryview, level: int) -> bytes:
    import zstandard

    contexts: dict[Any, Any] = vars(_zstd_contexts)
    if level not in contexts:
        contexts[level] = zstandard.ZstdCompressor(level)
    compressor: zstandard.ZstdCompressor = contexts[level]
    return compressor.compress(data)


def _zstd_may_beat(raw: memoryview, size: float, level: int) -> bool:
    """Guess whether zstd could come below `size` bytes, at a tenth of the cost of trying."""
    if len(raw) <= 2 * _SAMPLE_BYTES:
        return True
    sample = raw[len(raw) // 128 * 64 :][:_SAMPLE_BYTES]
    if len(_zstd_compress(sample, level)) * len(raw) < size * _SAMPLE_BYTES:
        return True
    # A sample misses distant repeats. A level below 0 looks for nothing else.
    return len(_zstd_compress(raw, -1)) < 0.98 * len(raw)


def _zstd_decompress(stored: memoryview, size: int) -> bytes:
    import zstandard

    contexts: dict[Any, Any] = vars(_zstd_contexts)
    if "decompressor" not in contexts:
        contexts["decompressor"] = zstandard.ZstdDecompressor()
    decompressor: zstandard.ZstdDecompressor = contexts["decompressor"]
    try:
        # The library allocates whatever a frame declares, so that is checked first.
        if zstandard.frame_content_size(stored) != size:
            raise DecodeError(f"its zstd frame declares another size than {size:,} bytes")
        return decompressor.decompress(stored, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise DecodeError(str(error)) from error


def as_on_unix(stream: bytes, algo: str) -> bytes:
    """Make a gzip header name Unix (3) as its system, so that all systems write the same bytes."""
    if algo == "gzip" and stream[9] != 3:
        return stream[:9] + b"\3" + stream[10:]
    return stream


def _deflate(data: memoryview, algo: str, level: int) -> bytes:
    return as_on_unix(zlib.compress(data, level, WINDOW_BITS[algo]), algo)


def _inflate(stored: memoryview, size: int, window_bits: int) -> bytes:
    stream = zlib.decompressobj(window_bits)
    try:
        data = stream.decompress(stored, size + 1)
    except zlib.error as error:
        raise DecodeError(str(error)) from error
    if len(data) != size or not stream.eof or stream.unused_data:
        raise DecodeError(f"it decompresses to another size than {size:,} bytes")
    return data


class ChunkCodec:
    """Encodes and decodes the chunks of tensors of one dtype and shape.

    Raw data is in native byte order.
    """

    def __init__(self, dtype: DType, shape: Shape, settings: Settings) -> None:
        self.dtype, self.settings = dtype, settings
        self.swaps = settings.endian == "big" and dtype.word > 1
        self._floating = dtype.kind in ("float", "complex")
        self._thorough = settings.level >= _THOROUGH_LEVEL
        word = dtype.word
        mantissa_bits = 10 if dtype is DType.float16 else _TOP_MANTISSA_BITS[word] * self._floating
        columns = math.prod(shape[1:]) * dtype.bits // (8 * word) if shape[1:] else 0
        coding = _CODINGS.get(settings.algo, _RAW_OR_DELTA)
        #: The options for `_core.encode_ranges`.
        self.options = word, mantissa_bits, self._thorough, columns, coding
        #: Whether `recompress` may change a chunk that does not look repetitive.
        self.needs_python = (
            self.swaps
            or coding == _RAW_OR_DELTA
            or (coding == _SMALLEST and (self._thorough or not self._floating))
        )

    @property
    def has_large_tables(self) -> bool:
        """Whether a thread may take up to 15 MiB to encode."""
        return self._thorough and self.settings.algo not in WINDOW_BITS

    def recompress(
        self, raw: memoryview, codec: int, size: int, looks_repetitive: int, scratch: Scratch
    ) -> tuple[int, bytes | memoryview] | None:
        """Give another codec and its bytes for a chunk, or None to keep the core's choice.

        The core stored the chunk with `codec`, in `size` bytes.
        """
        algo, level, _ = self.settings
        if codec == UNCHANGED:
            return None
        if algo == "auto":
            if self._is_zstd_worth_trying(raw, size, looks_repetitive):
                frame = _zstd_compress(self._in_stored_order(raw, scratch), level)
                # zstd is the slower to decode, so at the fast levels it has to win clearly.
                if len(frame) < size * (1 if self._thorough else 0.95):
                    return _ZSTD, frame
        elif algo not in ("none", "weights"):
            data = self._in_stored_order(raw, scratch)
            stream = _zstd_compress(data, level) if algo == "zstd" else _deflate(data, algo, level)
            if codec == NONE or len(stream) <= size:
                return Codec[algo], stream
        if codec == NONE and self.swaps:
            return NONE, self._in_stored_order(raw, scratch)
        return None

    def _is_zstd_worth_trying(self, raw: memoryview, size: int, looks_repetitive: int) -> bool:
        if len(raw) < _core.LEAST_WORTH_CODING:
            return False
        if looks_repetitive:
            return True
        level = self.settings.level
        if self._thorough:
            return not self._floating or _zstd_may_beat(raw, 1.05 * size, level)
        return not self._floating and _zstd_may_beat(raw, 0.97 * size, level)

    def decode(self, codec: int, stored: memoryview, out: memoryview) -> None:
        """Decode a chunk that the core cannot: zstd, gzip, deflate, zlib, or big-endian bytes."""
        if codec == _ZSTD:
            stored = memoryview(_zstd_decompress(stored, len(out)))
        elif codec != NONE:
            stored = memoryview(_inflate(stored, len(out), WINDOW_BITS[Codec(codec).name]))
        if self.swaps:
            swap_words(out, stored, self.dtype.word)
        else:
            out[:] = stored

    def _in_stored_order(self, raw: memoryview, scratch: Scratch) -> memoryview:
        if not self.swaps:
            return raw
        swapped = scratch.take(len(raw))
        swap_words(swapped, raw, self.dtype.word)
        return swapped


def encode_all(
    codecs: Sequence[ChunkCodec],
    raws: Sequence[memoryview],
    bases: Sequence[memoryview | bytes],
    starts: Sequence[int],
    chunk_bytes: int,
    scratch: Scratch,
) -> EncodedChunks:
    """Encode ranges of tensors, each as a difference from its base unless that is empty.

    The core does all of them in one call, so the GIL is released only once.
    """
    distinct, is_raw = set(codecs), not any(bases)
    is_raw &= all(codec.settings.algo == "none" for codec in distinct)
    nbytes = 0 if is_raw else sum(map(len, raws))
    # No chunk grows by more than an eighth, or by more than a few bytes if it is tiny.
    room = nbytes * 9 // 8 + 32 * len(raws) + 2 * _core.weights_bound(min(nbytes, chunk_bytes))
    jobs = list(zip(raws, bases, starts, [codec.options for codec in codecs], strict=True))
    used, stored, ids, crcs, base_crcs, blocks, hints = _core.encode_ranges(
        jobs, chunk_bytes, scratch.peek(room)
    )
    scratch.take(used)
    encoded = EncodedChunks(stored, bytearray(ids), array("I", crcs), array("I", base_crcs), blocks)
    if 1 not in hints and not any(codec.needs_python for codec in distinct):
        return encoded
    chunks = (
        (codec, raw[at : at + chunk_bytes])
        for codec, raw in zip(codecs, raws, strict=True)
        for at in range(0, len(raw), chunk_bytes)
    )
    for n, (codec, raw) in enumerate(chunks):
        if better := codec.recompress(raw, ids[n], len(stored[n]), hints[n], scratch):
            encoded.codecs[n], stored[n] = better
            encoded.crcs[n], encoded.base_crcs[n] = _core.crc32c(stored[n]), 0
            blocks.pop(n, None)
    return encoded


class BlockSize(NamedTuple):
    """How many values a GGUF block holds, and in how many bytes."""

    values: int
    nbytes: int


#: The types of blocks that the quantised codec knows, by GGUF's name.
BLOCKS = {name: BlockSize(values, nbytes) for name, values, nbytes in _core.block_types()}
#: The dtypes that blocks can be predicted from, in the order in which the core numbers them.
SOURCE_DTYPES = DType.bfloat16, DType.float16, DType.float32


def encode_quantised(
    kind: str, raw: memoryview, lead: int, values: memoryview, dtype: DType, scratch: Scratch
) -> memoryview:
    """Encode GGUF blocks, given the weights that they were quantised from.

    `raw` is any range of up to 1 MiB in a run of blocks, and `lead` bytes come before its first
    whole block. `values` has the weights of the whole blocks, in one of `SOURCE_DTYPES`. Any bytes
    and values will do, but wrong ones may not shrink.
    """
    room = scratch.peek(_core.quantised_bound(len(raw)))
    size = _core.encode_quantised(kind, raw, lead, values, SOURCE_DTYPES.index(dtype), room)
    return scratch.take(size)


def decode_quantised(
    kind: str, stored: memoryview, lead: int, values: memoryview, dtype: DType, out: memoryview
) -> None:
    """Undo `encode_quantised`. Wrong values may go unnoticed, so the caller checks a CRC."""
    try:
        _core.decode_quantised(kind, stored, lead, values, SOURCE_DTYPES.index(dtype), out)
    except (RuntimeError, ValueError) as error:
        raise DecodeError(str(error)) from error
