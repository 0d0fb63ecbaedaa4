"""What each golden checkpoint of named tensors holds. Add to this, and change nothing."""

import hashlib

import numpy as np

from tests.support.golden.formulas import (
    PLANES,
    SIFTED,
    below,
    bits_of,
    matrix,
    nudged,
    of_bits,
    of_planes,
    ramp,
    stacked,
    with_every_top,
    with_noisy_ends,
)
from tests.support.plain import Tensor, predictions
from tests.support.plain.container import BITS

FLOATS = ["bfloat16", "float16", "float32", "float64"]
WIDTHS = ["uint8", "int16", "int32", "int64", "bfloat16", "float32", "float64"]
LEVELS = {"none": [0], "zstd": range(1, 23)}
LEVELS |= dict.fromkeys(["auto", "weights"], range(1, 10))
LEVELS |= dict.fromkeys(["gzip", "deflate", "zlib"], range(10))

SMALL = {"a": ramp("float32", (5, 7)), "b.c": ramp("bfloat16", (100,), 1)}
DTYPES = {dtype: ramp(dtype, (3, 20)) for dtype in BITS}
SHAPES = {
    "scalar": ramp("float64", ()),
    "empty": ramp("int8", (3, 0, 2)),
    "rank_64": ramp("int16", (1,) * 63 + (2,)),
}
MATRICES = {dtype: with_every_top(matrix(dtype, 71, 99)) for dtype in FLOATS}

BASE = {dtype: matrix(dtype, 61, 83) for dtype in FLOATS}
BASE |= {dtype: of_planes(dtype, PLANES["thirty_two"], 701) for dtype in WIDTHS[:4]}
TUNED = {name: nudged(tensor, 5) for name, tensor in BASE.items()}
RETUNED = TUNED | {"float16": with_every_top(nudged(TUNED["float16"], 100)), "new": SMALL["a"]}

# 1 MiB is no whole number of their rows, so the second chunk starts within one.
LONG_BASE = stacked(*[matrix("float32", 3, 1000)] * 92)
LONG_MATRIX = stacked(
    of_bits("float64", np.zeros((1323, 99), int)), with_every_top(matrix("float64", 101, 99))
)


def _every_plane(dtype):
    return {name: of_planes(dtype, plane, 603) for name, plane in PLANES.items()} | {
        "sifted_whole_groups": of_planes(dtype, SIFTED["few"], 33 * 128),
        "sifted_with_a_tail": of_planes(dtype, SIFTED["constant"], 32 * 128 + 3),
    }


def _changed_by_row(tensor):
    """Each row by another amount, so that every band is met."""
    versions = [bits_of(nudged(tensor, 1 << power)) for power in range(9)]
    rows = [versions[row % 9][row] for row in range(tensor.shape[0])]
    return with_every_top(of_bits(tensor.dtype, np.stack(rows)))


def _few_changed(tensor):
    bits = bits_of(tensor).copy()
    bits.ravel()[3::400] ^= 0x55
    return of_bits(tensor.dtype, bits)


CONTENTS = {
    **{
        f"dtypes_{algo}_{endian}.hpt": DTYPES
        for algo in ("none", "zstd", "weights")
        for endian in ("little", "big")
    },
    **{
        f"levels_{algo}.hpt": {
            f"{level}_{endian}": of_planes("float32", PLANES["two"], 130 + level)
            for level in levels
            for endian in ("little", "big")
        }
        for algo, levels in LEVELS.items()
    },
    "shapes.hpt": SHAPES,
    "no_tensors.hpt": {},
    **{f"planes_{dtype}.hpt": _every_plane(dtype) for dtype in WIDTHS},
    "sifted_over_stored.hpt": {"w": of_planes("uint8", SIFTED["noise"], 4099)},
    "sifted_over_sparse.hpt": {"w": of_bits("uint8", np.array([10, 11, 12, 7, 9, 7]))},
    "modelled_other_tables.hpt": {
        "w": of_bits("int16", np.array([i // 4 * 4096 + (-2 if i % 4 else 1) for i in range(32)]))
    },
    "several_blocks.hpt": {"w": of_planes("bfloat16", PLANES["geometric"], 32_768 + 1001)},
    "several_chunks.hpt": {
        "short_tail": ramp("float32", (2 * 262_144 + 1,)),
        "values_across_chunks": ramp("float6_e2m3fn_x4", (1_400_000,)),
    },
    "small_chunks.hpt": {"w": of_planes("float32", PLANES["eight"], 5 * 1024 + 77)},
    "modelled.hpt": MATRICES,
    "modelled_several_spans.hpt": {"w": matrix("bfloat16", 133, 1001)},
    "modelled_several_chunks.hpt": {"w": LONG_MATRIX},
    "base.hpt": BASE,
    "delta_level_1.hpt": TUNED,
    "delta_level_9.hpt": TUNED,
    "delta_token_planes.hpt": {name: _changed_by_row(BASE[name]) for name in FLOATS},
    "delta_token_planes_several_chunks.hpt": {"w": nudged(LONG_BASE, 1)},
    "delta_big_endian.hpt": BASE | {"int32": TUNED["int32"]},
    "delta_few_changes.hpt": {name: _few_changed(tensor) for name, tensor in BASE.items()},
    "delta_sign_moved.hpt": {name: TUNED[name] for name in FLOATS},
    "delta_chain.hpt": RETUNED,
    "delta_over_safetensors.hpt": {"a": SMALL["a"], "b.c": nudged(SMALL["b.c"], 0)},
    "long_base.hpt": {"w": LONG_BASE},
    "delta_several_chunks.hpt": {"w": nudged(LONG_BASE, 1)},
    "safetensors_header.hpt": dict(reversed(SMALL.items())),
    "unknown_keys.hpt": SMALL,
    "shards": SMALL | SHAPES,
    "ranks": {
        "grid": ramp("float32", (7, 5)),
        "rows": ramp("bfloat16", (9, 30), 1),
        "scalar": SHAPES["scalar"],
        "empty": SHAPES["empty"],
    },
}

# A packed folder, with equal tensors within a file and across two.
_TWICE = matrix("float32", 12, 100)
PACKED = {
    "model.safetensors": {"a": _TWICE, "again": _TWICE, "b.c": SMALL["b.c"]},
    "copy/pytorch_model.bin": {"other name": _TWICE, "a": SMALL["a"]},
    # Stored as a view of its transpose, so the file is opaque.
    "strided.pt": {"a": SMALL["a"]},
}
PACKED_FOLDERS = ["packed_little", "packed_big"]
PACKED_MODE, PACKED_MTIME, PACKED_CONFIG = 0o640, 1_700_000_000_123_456_789, b'{"layers": 1}'
CONTENTS["records.hpt"] = SMALL | {"long": LONG_BASE, "last": SHAPES["scalar"]}


def _tailed(count):
    """Mostly one byte, which a prefix code serves badly; a few others; and many rare ones."""
    bits = np.frombuffer(hashlib.shake_128(b"tailed").digest(2 * count), np.uint8).reshape(2, -1)
    return np.select([bits[0] < 6, bits[0] < 70], [bits[1], bits[1] % 11], 200).astype(np.uint8)


for _endian in ("little", "big"):
    CONTENTS[f"entropy_{_endian}.hpt"] = {
        "float8": of_bits("float8_e4m3fn", _tailed(20_001)),
        "packed": of_bits("int32", _tailed(20_004).view("<u4")),
    }


def _stepped(tensor, mantissa_bits, bound, every=0):
    """Values with an exponent below `bound` move, the further the lower. So does one in `every`."""
    bits = bits_of(tensor).astype(np.int64).ravel()
    depth = np.clip(bound - (bits % 32_768 >> mantissa_bits), 0, 8)
    bits += np.where(depth > 0, below(3, bits.size, 8) - 1 << depth >> 1, 0)
    if every:
        bits += np.where(below(every, bits.size, 9) == 0, below(5, bits.size, 10) ** 7, 0)
    return of_bits(tensor.dtype, bits.reshape(tensor.shape))


def _changed_at_its_ends(tensor):
    """The gap between them is too long for one residual."""
    bits = bits_of(tensor).copy()
    bits.ravel()[np.r_[0:6000:11, -6000:0:7]] += 1
    return of_bits(tensor.dtype, bits)


SPARSE_BASE = CONTENTS["sparse_base.hpt"] = {
    "small": matrix("bfloat16", 41, 499),
    "both": matrix("float16", 41, 499),
    "listed": of_bits("bfloat16", 0x3F80 + below(2, 80_000, 11)),
}
CONTENTS["sparse_little.hpt"] = CONTENTS["sparse_big.hpt"] = {
    "small": _stepped(SPARSE_BASE["small"], 7, 122),
    "both": _stepped(SPARSE_BASE["both"], 10, 10, every=200),
    "listed": _changed_at_its_ends(SPARSE_BASE["listed"]),
}


def _patterns(dtype):
    """Every code of a float8. Of the wider floats, zeros, ties, subnormals, infinities and NaNs."""
    if (width := BITS[dtype]) == 8:
        return of_bits(dtype, np.arange(256))
    tops = np.array([0, 1, 0x3380, 0x3F81, 0x43E8, 0x477F, 0x7BFF, 0x7C00, 0x7C01, 0x7F80, 0x7F81])
    tops = np.concatenate([tops, tops | 0x8000, below(1 << 16, 234, 12)])
    tails = np.resize([0, 0x1000, 0x8000, 0xF000, 0x8001], 256)
    return of_bits(dtype, tops << 16 | tails if width == 32 else tops)


def _cast(tensor, dtype):
    return Tensor(dtype, tensor.shape, predictions.cast(tensor.data, tensor.dtype, dtype))


_GRID = matrix("float32", 24, 50)
PREDICTED_BASE = CONTENTS["predicted_base.hpt"] = {
    **{dtype: _patterns(dtype) for dtype in predictions.FLOATS},
    "grid": _GRID,
}
CONTENTS["predicted_casts.hpt"] = {
    f"{source} as {target}": _cast(PREDICTED_BASE[source], target)
    for source in predictions.FLOATS
    for target in predictions.FLOATS
}
_TURNED = nudged(of_bits("float32", bits_of(_GRID).T), 2)
CONTENTS["predicted_layouts.hpt"] = {
    "half of the average": _cast(nudged(_TURNED, 1, 13), "bfloat16"),
    "average": nudged(_TURNED, 1, 13),
    "turned": _TURNED,
    "joined": of_bits(
        "float32",
        np.hstack([bits_of(_GRID)[3:8, 10:20:2], np.zeros((5, 2), int), bits_of(SMALL["a"])]),
    ),
}
# What the GGUF in `predicted_blocks_*/` was made of, in each dtype that a prediction may name.
BLOCKS_BASE = CONTENTS["predicted_blocks_base.hpt"] = {
    dtype: matrix(dtype, 20, 256) for dtype in ("bfloat16", "float16", "float32")
}
BLOCK_FOLDERS = ["predicted_blocks_little", "predicted_blocks_big"]
CONTENTS["tables_of_blocks.hpt"] = {
    dtype: of_planes(dtype, PLANES["rare"], 4 * 32_768 + 1001) for dtype in ("bfloat16", "int16")
}
CONTENTS["cut_little.hpt"] = CONTENTS["cut_big.hpt"] = {
    "bell": of_planes("int8", lambda n, _: sum(below(64, n, salt) for salt in range(4)), 5001),
    "signs": of_planes("int16", with_noisy_ends(SIFTED["few"]), 5001),
}
