"""The codecs of chunks, and the choice among them."""

import math
import threading
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

from hptio.compress.settings import Settings
from hptio.runtime import _core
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
    #: GGUF blocks, from the values that they were made of.
    quantised = 11
    #: The weights codec, with planes whose noisy bits are cut off.
    cut_weights = 12


class DecodeError(ValueError):
    """A chunk does not decode to exactly its raw size."""


@dataclass
class Encoded:
    """Chunks, by column."""

    stored: list[bytes | memoryview] = field(default_factory=list)
    codecs: bytearray = field(default_factory=bytearray)
    crcs: "array[int]" = field(default_factory=partial(array, "I"))
    #: Of the base's bytes, for the chunks that lean on them.
    base_crcs: "array[int]" = field(default_factory=partial(array, "I"))
    #: For some chunks of the weights codec, by their number here, where their blocks end.
    blocks: dict[int, bytes] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.stored))

    def extend(self, more: "Encoded") -> None:
        self.blocks |= {len(self.stored) + n: table for n, table in more.blocks.items()}
        self.stored += more.stored
        self.codecs += more.codecs
        self.crcs += more.crcs
        self.base_crcs += more.base_crcs


# What the core may make of a chunk that does not equal its base.
_RAW, _RAW_OR_DELTA, _SMALLEST, _NEVER_RAW = range(4)
_CODINGS = {"none": _RAW, "auto": _SMALLEST, "weights": _NEVER_RAW}

NONE, _ZSTD = Codec.none.value, Codec.zstd.value
WEIGHTS = Codec.weights.value, Codec.cut_weights.value
DELTA, UNCHANGED, SHARED = Codec.delta.value, Codec.unchanged.value, Codec.shared.value
SPARSE, QUANTISED = Codec.sparse.value, Codec.quantised.value
OVER_BASE = DELTA, UNCHANGED, SPARSE
PREDICTED = *OVER_BASE, QUANTISED
#: What selects each of its three framings in the zlib module.
WINDOW_BITS = {"gzip": 31, "deflate": -15, "zlib": 15}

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


def _may_beat(raw: memoryview, size: float, level: int) -> bool:
    """Whether zstd could come below that size, judged at a tenth of the cost of trying."""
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
        coding = _CODINGS.get(settings.algo, _RAW_OR_DELTA)
        #: As `_core.encode_ranges` takes them.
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
        """Give a better codec and its bytes, for a chunk that the core has stored in that size.

        The general codecs and the other byte order are not in the core.
        """
        algo, level, _ = self.settings
        if codec == UNCHANGED:
            return None
        if algo == "auto":
            if self._thorough:
                is_promising = looks_repetitive or not self._floating
                is_promising = is_promising or _may_beat(raw, 1.05 * size, level)
            else:
                is_promising = looks_repetitive or (
                    not self._floating and _may_beat(raw, 0.97 * size, level)
                )
            if is_promising and len(raw) >= _core.LEAST_WORTH_CODING:
                frame = _zstd_compress(self._ordered(raw, scratch), level)
                # zstd is the slower to decode, so at the fast levels it has to win clearly.
                if len(frame) < size * (1 if self._thorough else 0.95):
                    return _ZSTD, frame
        elif algo not in ("none", "weights"):
            ordered = self._ordered(raw, scratch)
            if algo == "zstd":
                stream = _zstd_compress(ordered, level)
            else:
                stream = zlib.compress(ordered, level, WINDOW_BITS[algo])
            if algo == "gzip" and stream[9] != 3:  # Its header names the system, and 3 is Unix.
                stream = stream[:9] + b"\3" + stream[10:]
            if codec == NONE or len(stream) <= size:
                return Codec[algo], stream
        return (NONE, self._ordered(raw, scratch)) if codec == NONE and self.swaps else None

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


def encode_all(
    codecs: Sequence[ChunkCodec],
    raws: Sequence[memoryview],
    bases: Sequence[memoryview | bytes],
    starts: Sequence[int],
    chunk_bytes: int,
    scratch: Scratch,
) -> Encoded:
    """Encode ranges of tensors, each over its base unless that is empty.

    It is one call of the core, which gives the interpreter's lock away only once.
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
    encoded = Encoded(stored, bytearray(ids), array("I", crcs), array("I", base_crcs), blocks)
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
