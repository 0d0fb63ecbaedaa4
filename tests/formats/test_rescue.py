"""A file that is cut short gives up its whole tensors."""

import enum
import io
import os

import numpy as np
import pytest

import hptio
from hptio import CorruptError, HptioWarning
from tests.support import assert_same, index_of, plain, saved, weights
from tests.support.victims import chunks_of

SIZES = [9, 0, 700, 90_000, 5, 600_000, 300_000, 40, 40]
TREE = {f"w{number}": weights(size, seed=number) for number, size in enumerate(SIZES)}


def rescued(src, naming=""):
    with pytest.warns(HptioWarning, match="cut short") as caught:
        hptio.convert(src, out := io.BytesIO(), skip_damaged=True)
    assert any(naming in str(each.message) for each in caught)
    return hptio.load(out.getvalue())


def ends_in(path):
    if path.suffix == ".hpt":
        return {name: stop for name, _, _, _, stop in chunks_of(path)}
    data = path.read_bytes()
    return {name: data.index(a.tobytes()) + a.nbytes for name, a in TREE.items() if a.size}


@pytest.mark.parametrize(
    ("name", "compress"), [("x.hpt", None), ("x.hpt", "none"), ("x.safetensors", None)]
)
def test_every_whole_tensor_is_rescued(tmp_path, name, compress):
    hptio.save(TREE, path := tmp_path / name, compress=compress)
    data, ends = path.read_bytes(), ends_in(path)
    # The record of a tensor of several chunks follows it.
    cuts = {end + step for end in ends.values() for step in (-1, 500)} | {len(data) - 1}
    for cut in (each for each in cuts if min(ends.values()) <= each < len(data)):
        found = {key: array for key, array in rescued(data[:cut]).items() if array.size}
        assert_same(found, {key: TREE[key] for key, end in ends.items() if end <= cut})
        with pytest.raises(CorruptError, match="cut short"):
            hptio.verify(data[:cut])


def test_nesting_ties_and_odd_keys():
    first, second = (enum.Enum(name, "A") for name in ("First", "Second"))
    a, b, c = (weights(30, seed=seed) for seed in range(3))
    tree = {"a.b": a, "a": {"b": b, 0: [c, a]}, "odd": {(1, 2): b[:5], (3, 4): b[:6]}, "step": 3}
    found = rescued(saved(tree | {"enums": {first.A: b[:7], second.A: b[:8]}})[:-1])
    assert_same(found["a"], {0: {1: a, 0: c}, "b": b})
    assert found["a.b"] is found["a"][0][1] and "step" not in found
    assert [len(each) for key in ("odd", "enums") for each in found[key].values()] == [5, 6, 7, 8]
    assert_same(rescued(saved(a)[:-1]), a)


def test_a_file_inside_a_tensor_is_not_taken_for_records():
    inner = np.frombuffer(saved({"inner": weights(9)}), np.uint8)
    assert list(rescued(saved({"outer": inner}, compress="none")[:-1])) == ["outer"]


def test_a_delta_a_writers_file_and_a_packed_file(tmp_path):
    hptio.save(TREE, tmp_path / "base.safetensors")
    tuned = TREE | {"w5": TREE["w5"] * np.float32(1.001)}
    with hptio.Writer(tmp_path / "delta.hpt", base=tmp_path / "base.safetensors") as writer:
        for name, array in tuned.items():
            writer.add(name, array)
    hptio.pack(tmp_path / "base.safetensors", tmp_path / "packed.hpt")
    for name, tree in (("delta.hpt", tuned), ("packed.hpt", TREE)):
        os.truncate(tmp_path / name, index_of((tmp_path / name).read_bytes())[0] + 3)
        assert_same(dict(sorted(rescued(tmp_path / name).items())), tree)


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
def test_a_cut_shard_costs_only_its_last_tensors(tmp_path, format):
    tree = {f"w{number}": weights(80_000, seed=number) for number in range(4)}
    hptio.save(tree, tmp_path, format=format, max_shard_size=640_000)
    os.truncate(shard := tmp_path / f"model-00001-of-00002.{format}", shard.stat().st_size * 3 // 4)
    found = rescued(tmp_path, naming="'w1'")
    assert_same(found, {name: tree[name] for name in ("w0", "w2", "w3")})


def test_the_plain_reader_agrees():
    tree = {"a": weights(300), "nested": [weights(0), np.arange(5)]}
    data = saved(tree)
    found = {path: tensor.data for path, tensor in plain.read_records(data).items()}
    arrays = {("a",): tree["a"], ("nested", 0): tree["nested"][0], ("nested", 1): tree["nested"][1]}
    assert found == {path: array.tobytes() for path, array in arrays.items()}
