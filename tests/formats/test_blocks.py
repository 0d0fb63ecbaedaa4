"""A part of a chunk costs only the blocks that hold it, and is checked all the same."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hptio
from hptio import Compress, CorruptError
from tests.support import (
    MIB,
    CountingFile,
    assert_same,
    chunk_ranges,
    index_of,
    saved,
    weights,
    with_index,
)

MATRIX = weights((700, 1000), "bfloat16")
DATA = saved({"w": MATRIX})


def test_a_row_costs_a_block_or_two():
    with hptio.open(file := CountingFile(DATA)) as checkpoint:
        for row in 0, 32, 524, 699:
            file.ranges.clear()
            assert_same(checkpoint["w"][row], MATRIX[row])
            assert 0 < file.bytes_read() < 100_000


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("compress", ["auto", Compress(endian="big"), Compress(level=9), "zstd"])
def test_any_range(dtype, compress):
    values, rng = weights(3 * MIB // 2 * 8 // hptio.DType(dtype).bits + 5, dtype), random.Random(0)
    with hptio.open(saved({"w": values}, compress=compress)) as checkpoint:
        for _ in range(8):
            start = max(0, rng.randrange(values.size // 32768 + 1) * 32768 + rng.randrange(-1, 2))
            part = slice(start, start + rng.choice([1, 32767, 32768, 32769, 200_000]))
            assert_same(checkpoint["w"][part], values[part])


def test_damage_is_met_in_the_block_that_has_it():
    (start, end), _ = chunk_ranges(DATA)
    for at in start, start + 1, (start + end) // 2, end - 1:
        data = bytearray(DATA)
        data[at] ^= 2
        with hptio.open(bytes(data)) as checkpoint:
            lost = []
            for row in range(0, 700, 8):
                try:
                    assert_same(checkpoint["w"][row], MATRIX[row])
                except CorruptError:
                    lost.append(row)
        assert lost and lost[-1] - lost[0] < 34


def test_a_chunk_that_zstd_took_has_no_table():
    assert "blocks" not in index_of(saved(np.tile(MATRIX[:3], (200, 1))))[1]


@given(st.data())
def test_a_wrong_table_gives_the_right_values_or_an_error(data):
    def edit(index):
        number, table = index["blocks"][0]
        at, new = data.draw(st.integers(1, len(table))), data.draw(st.binary(max_size=1))
        others = [None, [number], [number, 5], [[], table], [number + 1, table], [number, b""]]
        changed = [number, table[:at] + new + table[at + 1 :]]
        index["blocks"][0] = data.draw(st.just(changed) | st.sampled_from(others))

    with hptio.open(with_index(DATA, edit)) as checkpoint:
        for row in range(0, 700, 30):
            try:
                assert_same(checkpoint["w"][row], MATRIX[row])
            except CorruptError:
                continue
