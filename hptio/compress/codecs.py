"""One chunk in, one chunk out."""

import threading
import zlib
from enum import IntEnum
from typing import Any

from hptio import _core
from hptio.compress.settings import Settings
from hptio.runtime.scratch import Scratch
from hptio.tensor import DType
from hptio.tensor.strided import swap_words


class Codec(IntEnum):
    """The ids are part of the file format."""

    none = 0
    weights = 1
    zstd = 2
    gzip = 3
    deflate = 4
    zlib = 5


class DecodeError(ValueError):
    """A chunk does not decode to exactly its raw size."""


Encoded = tuple[int, bytes | memoryview]

NONE, WEIGHTS, _ZSTD = Codec.none.value, Codec.weights.value, Codec.zstd.value
_WINDOW_BITS: dict[int, int] = {Codec.gzip: 31, Codec.deflate: -15, Codec.zlib: 15}

# Below this size `auto` stores a chunk as it is: coding it would cost more than it saves.
_LEAST_WORTH_CODING = 512
# From this level on `auto` and `weights` spend time for size.
_THOROUGH_LEVEL = 5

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
    """Codes the chunks of tensors of one dtype. Raw data is always in native byte order."""

    def __init__(self, dtype: DType, settings: Settings) -> None:
        self.dtype, self.settings = dtype, settings
        self.swaps = settings.endian == "big" and dtype.word > 1
        self._floating = dtype.kind in ("float", "complex")
        self._thorough = settings.level >= _THOROUGH_LEVEL

    def encode(self, raw: memoryview, scratch: Scratch) -> Encoded:
        algo, level, _ = self.settings
        if algo == "none" or (algo == "auto" and len(raw) < _LEAST_WORTH_CODING):
            return NONE, self._ordered(raw, scratch)
        if algo == "auto":
            return self._best(raw, scratch)
        if algo == "weights":
            return WEIGHTS, self._weights(raw, scratch)
        if algo == "zstd":
            return _ZSTD, _zstd_compress(self._ordered(raw, scratch), level)
        codec = Codec[algo]
        return codec, zlib.compress(self._ordered(raw, scratch), level, _WINDOW_BITS[codec])

    def decode(self, codec: int, stored: memoryview, out: memoryview) -> None:
        """For every codec but `weights`, which the core decodes as it fetches."""
        if codec == _ZSTD:
            stored = memoryview(_zstd_decompress(stored, len(out)))
        elif codec != NONE:
            stored = memoryview(_inflate(stored, len(out), _WINDOW_BITS[codec]))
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

    def _weights(self, raw: memoryview, scratch: Scratch) -> memoryview:
        word, room = self.dtype.word, scratch.peek(_core.weights_bound(len(raw)))
        return scratch.take(
            _core.encode_weights(raw, word, self._floating and word > 1, self._thorough, room)
        )

    def _best(self, raw: memoryview, scratch: Scratch) -> Encoded:
        best: Encoded = WEIGHTS, self._weights(raw, scratch)
        if self._thorough or not self._floating or _core.looks_repetitive(raw):
            frame = _zstd_compress(self._ordered(raw, scratch), self.settings.level)
            # zstd is the slower to decode, so at the fast levels it has to win clearly.
            if len(frame) < len(best[1]) * (1 if self._thorough else 0.95):
                best = _ZSTD, frame
        return best if len(best[1]) < len(raw) else (NONE, self._ordered(raw, scratch))
