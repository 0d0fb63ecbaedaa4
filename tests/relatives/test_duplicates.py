"""Copies, casts and averages within one file take little room by default."""

import io

import numpy as np
import pytest
import torch

import hptio
from hptio import CorruptError, HptioWarning
from tests.support import CountingFile, assert_same, chunk_ranges, index_of, saved, weights
from tests.support.predicted import shares_of


def masters(count=6, shape=(300, 400)):
    return {f"w{n}": weights(shape, seed=n) for n in range(count)}


def halves(tree):
    return {name: each.astype(hptio.DType.bfloat16.numpy) for name, each in tree.items()}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("count", "shape"), [(6, (300, 400)), (2, (1200, 700)), (60, (99, 99))])
def test_a_half_copy_of_masters_is_nearly_free(order, count, shape):
    full = masters(count, shape)
    tree = [full, halves(full)][::order]
    data = saved(tree)
    assert len(data) < 1.005 * len(saved(full))
    assert_same(hptio.load(data), tree)


def test_an_average_and_its_half_copy():
    full = masters()
    average = {n: t * (1 + weights(t.shape, seed=50) / 20) for n, t in full.items()}
    tree = {"full": full, "average": average, "half": halves(average)}
    shares = shares_of(data := saved(tree))
    assert all(shares[f"average.{n}"] < 0.65 and shares[f"half.{n}"] == 0 for n in full)
    assert_same(hptio.load(data), tree)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", "int64", "float8_e4m3fnuz"])
def test_equal_tensors_are_stored_once_and_come_back_apart(dtype):
    one = (weights((90, 100)) * 900).astype(hptio.DType(dtype).numpy)
    tree = {f"copy{n}": one.copy() for n in range(40)}
    data = saved(tree)
    assert sum(map(bool, shares_of(data).values())) == 1
    assert_same(found := hptio.load(data), tree)
    assert not np.shares_memory(found["copy0"], found["copy1"])


@pytest.mark.parametrize("others", [0, 1, 2])
def test_a_copy_among_many_small_tensors(others):
    parts = [[weights((64, 64), seed=[k, n]) for n in range(200)] for k in range(1 + others)]
    assert len(saved([parts[0], [t.copy() for t in parts[0]], *parts[1:]])) < 1.02 * len(
        saved(parts)
    )


@pytest.mark.parametrize("order", [1, -1])
def test_a_source_that_changes_during_the_save_is_refused(order):
    full = weights(8_000_000)

    class Training(io.BytesIO):
        def write(self, data):
            full[::9999] += 1
            return super().write(data)

    with pytest.raises(hptio.HptioError, match="changed while it was being saved"):
        hptio.save([full, full.astype(np.float16)][::order], Training(), threads=1)


def test_a_copy_in_a_closed_file_is_not_called_damaged():
    with hptio.open(saved([masters(), halves(masters())])) as checkpoint:
        half = checkpoint["1.w0"]
    with pytest.raises(ValueError, match="closed file"):
        half.read()


def test_a_long_run_of_averages_makes_no_long_chain():
    steps = [weights(9000)]
    for n in range(20):
        steps.append(steps[-1] + weights(9000, seed=n + 1) / 100)
    assert_same(hptio.load(saved(steps)), steps)


def test_unrelated_tensors_and_uncompressed_ones_lie_as_they_did():
    assert "base" not in index_of(saved(masters()))[1]
    assert "base" not in index_of(saved([masters(), masters()], compress="none"))[1]


def test_every_source_gives_the_same_file(tmp_path):
    tree = {
        f"{n}.{k}": t
        for k, each in enumerate([masters(), halves(masters())])
        for n, t in each.items()
    }
    hptio.save(tree, tmp_path / "plain.hpt", compress="none")
    hptio.save(tree, tmp_path / "first.hpt", threads=1)
    for name in "plain", "first":
        hptio.convert(tmp_path / f"{name}.hpt", out := io.BytesIO(), compress="auto")
        assert out.getvalue() == saved(tree)


def test_a_copy_is_read_from_its_source_alone():
    file = CountingFile(data := saved({"full": masters(), "half": halves(masters())}))
    with hptio.open(file) as checkpoint:
        assert_same(checkpoint["half.w3"][5:9], halves(masters())["w3"][5:9])
    assert file.bytes_read() < len(data) / 4


def test_loading_into_modules():
    source, full, half = (torch.nn.Linear(300, 300) for _ in range(3))
    state = {"full": source.state_dict(), "half": source.bfloat16().state_dict()}
    hptio.load_into({"full": full, "half": half.bfloat16()}, saved(state))
    assert torch.equal(half.weight, source.weight) and torch.equal(
        full.weight.bfloat16(), half.weight
    )


def test_damage_costs_the_copy_too_and_nothing_else():
    data = bytearray(saved({"full": masters(), "half": halves(masters())}))
    data[chunk_ranges(data)[0][0] + 99] ^= 1
    with pytest.raises(CorruptError) as caught:
        hptio.verify(bytes(data))
    assert set(caught.value.tensors) == {"full.w0", "half.w0"}


@pytest.mark.parametrize("order", ["full half", "half full"])
def test_a_file_that_is_cut_short_gives_the_copies_of_what_is_left(order):
    parts = {"full": masters(), "half": halves(masters())}
    data = saved({name: parts[name] for name in order.split()})
    for end, count in (index_of(data)[0], 6), (len(data) * 7 // 12, 3):
        with pytest.warns(HptioWarning):
            hptio.convert(data[:end], out := io.BytesIO(), skip_damaged=True)
        found = hptio.load(out.getvalue())
        assert len(found["full"]) == count
        if order == "half full" or count == 6:
            assert_same(found["half"], halves(found["full"]))
