"""The codecs of chunks, and the choice among them."""

import math
import threading
import zlib
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

from hptio import _core
from hptio.compress.settings import Settings
from hptio.runtime.scratch import Scratch
from hptio.tensor import DType
from hptio.tensor.dtype import Shape
from hptio.tensor.strided import swap_words


class Codec(IntEnum):
    """The ids are part of the file format."""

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


class DecodeError(ValueError):
    """A chunk does not decode to exactly its raw size."""


class Encoded(NamedTuple):
    codec: int
    stored: bytes | memoryview
    crc: int
    #: Of the base's bytes, if it leans on them.
    base_crc: int


#: As `_core.encode_chunks` takes a chunk.
Job: TypeAlias = tuple[memoryview, memoryview | bytes, int, tuple[int, int, bool, int], int]
# What the core may make of a chunk that does not equal its base.
_RAW, _RAW_OR_DELTA, _SMALLEST, _NEVER_RAW = range(4)

NONE, WEIGHTS, _ZSTD = Codec.none.value, Codec.weights.value, Codec.zstd.value
DELTA, UNCHANGED, SHARED = Codec.delta.value, Codec.unchanged.value, Codec.shared.value
SPARSE = Codec.sparse.value
OVER_BASE = DELTA, UNCHANGED, SPARSE
#: What selects each of its three framings in the zlib module.
WINDOW_BITS = {"gzip": 31, "deflate": -15, "zlib": 15}

# Below this size `auto` stores a chunk as it is: coding it would cost more than it saves.
_LEAST_WORTH_CODING = 512
# From this level on `auto` and `weights` spend time for size.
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


def _may_beat(raw: memoryview, size: int, level: int) -> bool:
    """Whether zstd could come below that size, judged at a tenth of the cost of trying."""
    if len(raw) <= 2 * _SAMPLE_BYTES:
        return True
    sample = raw[len(raw) // 128 * 64 :][:_SAMPLE_BYTES]
    if len(_zstd_compress(sample, level)) * len(raw) < 1.05 * size * _SAMPLE_BYTES:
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
            raise DecodeError("the frame declares another size")
        return decompressor.decompress(stored, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise DecodeError(str(error)) from error


def _inflate(stored: memoryview, size: int, window_bits: int) -> bytes:
    stream = zlib.decompressobj(window_bits)
    try:
        data = stream.decompress(stored, size + 1)
    except zlib.error as error:
        raise DecodeError(str(error)) from error
    if len(data) != size or not stream.eof or stream.unused_data:
        raise DecodeError("the stream has another size")
    return data


class ChunkCodec:
    """Codes the chunks of tensors of one dtype and shape. Raw data is in native byte order."""

    def __init__(self, dtype: DType, shape: Shape, settings: Settings) -> None:
        self.dtype, self.settings = dtype, settings
        self.swaps = settings.endian == "big" and dtype.word > 1
        self._floating = dtype.kind in ("float", "complex")
        self._thorough = settings.level >= _THOROUGH_LEVEL
        word = dtype.word
        mantissa_bits = 10 if dtype is DType.float16 else _TOP_MANTISSA_BITS[word] * self._floating
        columns = math.prod(shape[1:]) * dtype.bits // (8 * word) if shape[1:] else 0
        self._values = word, mantissa_bits, self._thorough, columns

    @property
    def has_large_tables(self) -> bool:
        """Whether a thread may take up to 15 MiB to encode."""
        return self._thorough and self.settings.algo not in WINDOW_BITS

    def job(self, raw: memoryview, start: int, base: memoryview | bytes = b"") -> Job:
        """`raw` is the chunk at byte `start` of its tensor, and `base` what it may differ from."""
        algo = self.settings.algo
        if algo == "auto" and len(raw) >= _LEAST_WORTH_CODING:
            coding = _SMALLEST
        else:
            coding = {"none": _RAW, "weights": _NEVER_RAW}.get(algo, _RAW_OR_DELTA)
        return raw, base, start // self._values[0], self._values, coding

    def improve(
        self, raw: memoryview, best: Encoded, is_repetitive: bool, scratch: Scratch
    ) -> Encoded | None:
        """What the core cannot do for a chunk: the general codecs, and the other byte order."""
        algo, level, _ = self.settings
        if best.codec == UNCHANGED:
            return None
        if algo == "auto":
            is_promising = is_repetitive or not self._floating
            is_promising = is_promising or (
                self._thorough and _may_beat(raw, len(best.stored), level)
            )
            if is_promising and len(raw) >= _LEAST_WORTH_CODING:
                frame = _zstd_compress(self._ordered(raw, scratch), level)
                # zstd is the slower to decode, so at the fast levels it has to win clearly.
                if len(frame) < len(best.stored) * (1 if self._thorough else 0.95):
                    return _summed(_ZSTD, frame)
        elif algo not in ("none", "weights"):
            ordered = self._ordered(raw, scratch)
            if algo == "zstd":
                stream = _zstd_compress(ordered, level)
            else:
                stream = zlib.compress(ordered, level, WINDOW_BITS[algo])
            if best.codec == NONE or len(stream) <= len(best.stored):
                return _summed(Codec[algo], stream)
        is_swapped = best.codec == NONE and self.swaps
        return _summed(NONE, self._ordered(raw, scratch)) if is_swapped else None

    def decode(self, codec: int, stored: memoryview, out: memoryview) -> None:
        """For the codecs that the core does not decode as it fetches."""
        if codec == _ZSTD:
            stored = memoryview(_zstd_decompress(stored, len(out)))
        elif codec != NONE:
            stored = memoryview(_inflate(stored, len(out), WINDOW_BITS[Codec(codec).name]))
        if self.swaps:
            swap_words(out, stored, self.dtype.word)
        else:
            out[:] = stored

    def _ordered(self, raw: memoryview, scratch: Scratch) -> memoryview:
        if not self.swaps:
            return raw
        swapped = scratch.take(len(raw))
        swap_words(swapped, raw, self.dtype.word)
        return swapped


def _summed(codec: int, stored: bytes | memoryview) -> Encoded:
    return Encoded(codec, stored, _core.crc32c(stored), 0)


def encode_all(chunks: Sequence[tuple[ChunkCodec, Job]], scratch: Scratch) -> list[Encoded]:
    """In one call of the core, which gives the interpreter's lock away only once."""
    sizes = [len(job[0]) for _, job in chunks if job[-1] != _RAW] or [0]
    # No chunk grows by more than an eighth, or by more than a few bytes if it is tiny.
    room = sum(sizes) * 9 // 8 + 32 * len(sizes) + 2 * _core.weights_bound(max(sizes))
    results = _core.encode_chunks([job for _, job in chunks], scratch.peek(room))
    out, at = scratch.take(sum([size for codec, size, *_ in results if codec != NONE])), 0
    encoded = []
    for (chunk_codec, job), (codec, size, crc, base_crc, hint) in zip(chunks, results, strict=True):
        stored = job[0] if codec == NONE else out[at : (at := at + size)]
        best = tuple.__new__(Encoded, (codec, stored, crc, base_crc))
        encoded.append(chunk_codec.improve(job[0], best, hint, scratch) or best)
    return encoded
