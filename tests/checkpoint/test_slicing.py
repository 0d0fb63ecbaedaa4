from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import hptio
from tests.support import (
    MIB,
    CountingFile,
    arrays,
    assert_same,
    chunk_ranges,
    compressions,
    saved,
    weights,
)

LARGE = np.arange(5 * 700 * 900, dtype=np.int32).reshape(5, 700, 900)


def indices(shape):
    bound = st.none() | st.integers(-2 * max(shape, default=1) - 1, 2 * max(shape, default=1) + 1)
    wild = st.builds(
        slice, bound, bound, st.none() | st.sampled_from([-400, -3, -1, 1, 2, 7, 300, 10**20])
    )
    return basic_indices(shape, allow_newaxis=True) | st.lists(wild, max_size=len(shape)).map(tuple)


@settings(max_examples=500)
@given(arrays(), compressions, st.data())
def test_any_basic_index_equals_numpys(array, compress, data):
    index = data.draw(indices(array.shape))
    with hptio.open(saved({"x": array}, compress=compress)) as checkpoint:
        assert_same(checkpoint["x"][index], array[index])


@pytest.fixture(scope="module", params=["weights", "zstd", "none", "safetensors"])
def large(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "file"
    hptio.save(
        {"x": LARGE},
        path,
        **{"format" if request.param == "safetensors" else "compress": request.param},
    )
    with hptio.open(path) as checkpoint:
        yield checkpoint["x"]


@given(indices(LARGE.shape))
def test_any_basic_index_across_chunks(large, index):
    assert_same(large[index], LARGE[index])


def test_reads_from_several_threads(large):
    with ThreadPoolExecutor(4) as pool:
        assert_same(
            list(pool.map(lambda row: large[:, row], range(24))),
            [LARGE[:, row] for row in range(24)],
        )


@pytest.mark.parametrize("index", [5, (0, 0, 0, 0), (..., ...), [0, 1], True, 1.0, np.array([0])])
def test_other_indices_are_refused(large, index):
    with pytest.raises(IndexError):
        large[index]


def test_a_slice_reads_only_the_chunks_that_it_overlaps():
    array = weights(LARGE.shape)
    data = saved({"x": array})
    chunks = chunk_ranges(data)

    @given(indices(LARGE.shape))
    def check(index):
        file = CountingFile(data)
        with hptio.open(file) as checkpoint:
            file.ranges.clear()
            assert_same(checkpoint["x"][index], array[index])
        touched = {
            n
            for n, (start, end) in enumerate(chunks)
            for a, b in file.ranges
            if a < end and start < b
        }
        assert touched == set(np.flatnonzero(np.bincount(np.ravel(LARGE[index]) // (MIB // 4))))

    check()


def test_slices_come_as_the_framework_asked_for():
    with hptio.open(saved({"x": np.arange(6)}), framework="torch") as checkpoint:
        assert torch.equal(checkpoint["x"][::-2], torch.tensor([5, 3, 1]))


def test_a_checkpoint_shows_its_tree_and_metadata():
    with hptio.open(
        saved({"a": [np.ones((2, 3), "f2")], "step": 7}, metadata={"by": "me"})
    ) as checkpoint:
        tensor = checkpoint["a.0"]
        assert (checkpoint.format, checkpoint.metadata) == ("hpt", {"by": "me"})
        assert checkpoint.tree == {"a": [tensor], "step": 7} and checkpoint["a", 0] is tensor
        assert (tensor.shape, tensor.dtype, tensor.meta.nbytes) == ((2, 3), hptio.DType.float16, 12)
