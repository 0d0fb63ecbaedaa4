"""One chunk in, one chunk out."""

import math
import threading
import zlib
from enum import IntEnum
from typing import Any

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


class DecodeError(ValueError):
    """A chunk does not decode to exactly its raw size."""


Encoded = tuple[int, bytes | memoryview]

NONE, WEIGHTS, _ZSTD = Codec.none.value, Codec.weights.value, Codec.zstd.value
DELTA, UNCHANGED, SHARED = Codec.delta.value, Codec.unchanged.value, Codec.shared.value
#: What selects each of its three framings in the zlib module.
WINDOW_BITS = {"gzip": 31, "deflate": -15, "zlib": 15}

# Below this size `auto` stores a chunk as it is: coding it would cost more than it saves.
_LEAST_WORTH_CODING = 512
# From this level on `auto` and `weights` spend time for size.
_THOROUGH_LEVEL = 5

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
        self.dtype, self._shape, self.settings = dtype, shape, settings
        self.swaps = settings.endian == "big" and dtype.word > 1
        self._floating = dtype.kind in ("float", "complex")
        self._thorough = settings.level >= _THOROUGH_LEVEL

    @property
    def has_large_tables(self) -> bool:
        """Whether a thread may take up to 15 MiB to encode."""
        return self._thorough and self.settings.algo not in WINDOW_BITS

    def encode(self, raw: memoryview, start: int, scratch: Scratch) -> Encoded:
        """`raw` is the chunk at byte `start` of its tensor."""
        algo, level, _ = self.settings
        if algo == "none" or (algo == "auto" and len(raw) < _LEAST_WORTH_CODING):
            return NONE, self._ordered(raw, scratch)
        if algo == "auto":
            return self._best(raw, start, scratch)
        if algo == "weights":
            return WEIGHTS, self._weights(raw, start, scratch)
        if algo == "zstd":
            return _ZSTD, _zstd_compress(self._ordered(raw, scratch), level)
        return Codec[algo], zlib.compress(self._ordered(raw, scratch), level, WINDOW_BITS[algo])

    def encode_over(
        self, base: memoryview, raw: memoryview, start: int, scratch: Scratch
    ) -> Encoded:
        """Like `encode`, but as a difference from `base` where that is smaller."""
        if _core.same_bytes(raw, base):
            return UNCHANGED, b""
        if self.settings.algo == "none":
            return self.encode(raw, start, scratch)
        delta = self._weights(raw, start, scratch, base)
        alone = self.encode(raw, start, scratch)
        return (DELTA, delta) if len(delta) < len(alone[1]) else alone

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

    def _weights(
        self, raw: memoryview, start: int, scratch: Scratch, base: memoryview | bytes = b""
    ) -> memoryview:
        dtype, word = self.dtype, self.dtype.word
        mantissa_bits = 10 if dtype is DType.float16 else _TOP_MANTISSA_BITS[word] * self._floating
        columns = math.prod(self._shape[1:]) * dtype.bits // (8 * word) if self._shape[1:] else 0
        room = scratch.peek(_core.weights_bound(len(raw)))
        return scratch.take(
            _core.encode_weights(
                raw, word, mantissa_bits, self._thorough, columns, start // word, base, room
            )
        )

    def _best(self, raw: memoryview, start: int, scratch: Scratch) -> Encoded:
        best: Encoded = WEIGHTS, self._weights(raw, start, scratch)
        if self._thorough or not self._floating or _core.looks_repetitive(raw):
            frame = _zstd_compress(self._ordered(raw, scratch), self.settings.level)
            # zstd is the slower to decode, so at the fast levels it has to win clearly.
            if len(frame) < len(best[1]) * (1 if self._thorough else 0.95):
                best = _ZSTD, frame
        return best if len(best[1]) < len(raw) else (NONE, self._ordered(raw, scratch))
