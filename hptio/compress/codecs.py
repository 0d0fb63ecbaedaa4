"""The codecs of chunks, and the choice among them."""

import math
import threading
import zlib
from array import array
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
    #: GGUF blocks, from the values that they were made of.
    quantised = 11
    #: The weights codec, with planes whose noisy bits are cut off.
    cut_weights = 12


class DecodeError(ValueError):
    """A chunk does not decode to exactly its raw size."""


class Encoded(NamedTuple):
    """Consecutive chunks of a tensor. The columns are as the index has them."""

    stored: Sequence[bytes | memoryview]
    codecs: bytes
    sizes: bytes
    crcs: bytes
    #: Of the base's bytes, for the chunks that lean on them.
    base_crcs: bytes
    #: For some chunks of the weights codec, by their number here, where their blocks end.
    blocks: Sequence[tuple[int, bytes]] = ()


#: As `_core.encode_runs` takes a run of chunks.
Job: TypeAlias = tuple[memoryview, memoryview | bytes, int, tuple[int, int, bool, int], int]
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
        self._values = word, mantissa_bits, self._thorough, columns
        self._coding = _CODINGS.get(settings.algo, _RAW_OR_DELTA)
        #: Whether `improve` may change a chunk that does not look repetitive.
        self.is_picky = (
            self.swaps
            or self._coding == _RAW_OR_DELTA
            or (self._coding == _SMALLEST and (self._thorough or not self._floating))
        )

    @property
    def has_large_tables(self) -> bool:
        """Whether a thread may take up to 15 MiB to encode."""
        return self._thorough and self.settings.algo not in WINDOW_BITS

    def job(self, raw: memoryview, start: int, base: memoryview | bytes = b"") -> Job:
        """`raw` is chunks from byte `start` of a tensor, and `base` what they may differ from."""
        return raw, base, start // self._values[0], self._values, self._coding

    def improve(
        self, raw: memoryview, best: Encoded, hints: bytes, chunk_bytes: int, scratch: Scratch
    ) -> Encoded:
        """What the core cannot do: the general codecs, and the other byte order."""
        (rest,), codecs, stored = best.stored, bytearray(best.codecs), []
        sizes, crcs, base_crcs = (array("I", column) for column in best[2:5])
        for n, looks_repetitive in enumerate(hints):
            part, rest = rest[: sizes[n]], rest[sizes[n] :]
            chunk = raw[n * chunk_bytes : (n + 1) * chunk_bytes]
            if better := self._better(chunk, codecs[n], len(part), looks_repetitive, scratch):
                codecs[n], part = better
                sizes[n], crcs[n], base_crcs[n] = len(part), _core.crc32c(part), 0
            stored.append(part)
        blocks = [each for each in best.blocks if codecs[each[0]] in WEIGHTS]
        return Encoded(stored, bytes(codecs), bytes(sizes), bytes(crcs), bytes(base_crcs), blocks)

    def _better(
        self, raw: memoryview, codec: int, size: int, looks_repetitive: int, scratch: Scratch
    ) -> tuple[int, bytes | memoryview] | None:
        """For a chunk that the core has stored in that codec and size."""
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
    codecs: Sequence[ChunkCodec], jobs: Sequence[Job], chunk_bytes: int, scratch: Scratch
) -> list[Encoded]:
    """In one call of the core, which gives the interpreter's lock away only once."""
    nbytes = sum([len(raw) for raw, base, _, _, coding in jobs if base or coding != _RAW])
    # No chunk grows by more than an eighth, or by more than a few bytes if it is tiny.
    room = nbytes * 9 // 8 + 32 * len(jobs) + 2 * _core.weights_bound(min(nbytes, chunk_bytes))
    results = _core.encode_runs(jobs, chunk_bytes, scratch.peek(room))
    out, at = scratch.take(sum([result[0] or 0 for result in results])), 0
    encoded = []
    for codec, job, result in zip(codecs, jobs, results, strict=True):
        used, ids, sizes, crcs, base_crcs, hints, blocks = result
        stored = job[0] if used is None else out[at : (at := at + used)]
        best = tuple.__new__(Encoded, ((stored,), ids, sizes, crcs, base_crcs, blocks))
        if codec.is_picky or 1 in hints:
            best = codec.improve(job[0], best, hints, chunk_bytes, scratch)
        encoded.append(best)
    return encoded
