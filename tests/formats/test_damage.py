import enum
import os
import struct

import numpy as np
import pytest

import hptio
from hptio import CorruptError, FormatError, HptioError, LimitError, SchemaError
from hptio.runtime import _core
from tests.support import assert_same, index_of, saved, weights, with_index

TREE = {"first": weights(300, "bfloat16"), "nested": {"second": np.arange(40)}, "step": 3}


@pytest.mark.parametrize("mmap", [False, True])
def test_a_flipped_bit_names_its_tensor(path, mmap):
    data = bytearray(saved(TREE))
    data[index_of(data)[0] - 5] ^= 4
    path.write_bytes(data)
    with pytest.raises(CorruptError, match=r"model\.hpt: tensor 'nested\.second'") as caught:
        hptio.load(path, mmap=mmap)
    assert caught.value.tensors == ("nested.second",)
    with hptio.open(path) as checkpoint:
        assert_same(checkpoint["first"].read(), TREE["first"])


def test_only_padding_can_change_unnoticed():
    data = saved(TREE)
    sizes = np.frombuffer(index_of(data)[1]["chunks"]["size"], "<u4")
    unnoticed = 0
    for at in range(len(data)):
        damaged = bytearray(data)
        damaged[at] ^= 1 << at % 8
        try:
            assert_same(hptio.load(damaged), TREE)
            unnoticed += 1
        except CorruptError:
            pass
    assert unnoticed == index_of(data)[0] - 16 - sizes.sum()


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
def test_every_truncation_is_an_error(format):
    data = saved({"x": TREE["first"]}, format=format)
    for size in range(len(data)):
        with pytest.raises(CorruptError if size > 8 else HptioError):
            hptio.load(data[:size])


@pytest.mark.parametrize("name", ["x.hpt", "x.safetensors"])
def test_a_file_cut_short_while_open(tmp_path, name):
    hptio.save({"x": weights(100_000)}, tmp_path / name)
    with hptio.open(tmp_path / name) as checkpoint, pytest.raises(CorruptError, match="cut short"):
        os.truncate(tmp_path / name, 5000)
        checkpoint["x"].read()


def test_verify_names_every_damaged_tensor():
    tree = {name: np.full(100, number, np.uint8) for number, name in enumerate("abc", 1)}
    data = bytearray(saved(tree, compress="none"))
    assert hptio.verify(data).tensors == 3
    for name in "ac":
        data[data.index(tree[name].tobytes())] = 0
    with pytest.raises(CorruptError) as caught:
        hptio.verify(data)
    assert caught.value.tensors == ("a", "c")
    assert hptio.load(data, verify=False)["a"][0] == 0


@pytest.mark.parametrize(
    "edit",
    [
        lambda index: index["requires"].append("teleport"),
        lambda index: index["layouts"][0].update(dtype="float7"),
        lambda index: index["chunks"].update(codec=b"\x63\x00"),
        lambda index: index.update(tree=["hologram", "", None, []]),
    ],
)
def test_an_unknown_id_says_to_upgrade(edit):
    with pytest.raises(FormatError, match="upgrade"):
        hptio.load(with_index(saved(TREE), edit))


def test_a_later_version_says_to_upgrade():
    data = saved(TREE)
    head = data[:8] + struct.pack("<I", 2)
    with pytest.raises(FormatError, match=r"version 2.*upgrade"):
        hptio.load(head + struct.pack("<I", _core.crc32c(head)) + data[16:])


def test_unknown_keys_are_ignored():
    def edit(index):
        for table in (index, index["layouts"][0], index["tensors"], index["chunks"]):
            table["later"] = [1]

    assert_same(hptio.load(with_index(saved(TREE), edit)), TREE)


@pytest.mark.parametrize(
    ("edit", "error"),
    [
        (lambda index: index.pop("tree"), CorruptError),
        (lambda index: index.update(tree=["tensor", 2]), CorruptError),
        (lambda index: index.update(tree=["tensor", -1]), CorruptError),
        (lambda index: index.update(tree=["dict", ["a", "a"], [1, 2], None]), CorruptError),
        (lambda index: index.update(tree=["set", [["tensor", 0]]]), CorruptError),
        (lambda index: index.update(tree=["dtype", "numpy", "float4_e2m1fn_x2", []]), CorruptError),
        (lambda index: index.update(tree=["dtype", "torch", "float6_e2m3fn_x4", []]), CorruptError),
        (lambda index: index.update(chunk_bytes=0), CorruptError),
        (lambda index: index["layouts"][0].update(shape=[-1]), CorruptError),
        (lambda index: index["layouts"][0].update(shape=[299]), CorruptError),
        (lambda index: index["layouts"][1].update(shape=[41]), CorruptError),
        (lambda index: index["layouts"][0].update(shape=[10**9]), CorruptError),
        (lambda index: index["tensors"].update(offset=struct.pack("<QQ", 64, 64)), CorruptError),
        (
            lambda index: index["tensors"].update(offset=struct.pack("<QQ", 16, 2**64 - 64)),
            CorruptError,
        ),
        (lambda index: index["layouts"][0].update(shape=[0, 2**62, 2**62]), LimitError),
        (lambda index: index["layouts"][0].update(shape=[1] * 65), LimitError),
    ],
)
def test_a_malformed_index_is_refused(edit, error):
    with pytest.raises(error):
        hptio.load(with_index(saved(TREE), edit))


@pytest.mark.parametrize(
    ("table", "column", "data", "why"),
    [
        ("tensors", "layout", struct.pack("<II", 0, 2), "IndexError"),
        ("tensors", "offset", struct.pack("<Q", 64), "differ in length"),
        ("tensors", "offset", struct.pack("<QQ", 0, 64), "outside the data"),
        ("tensors", "offset", struct.pack("<QQ", 64, 64), "overlap"),
        ("tensors", "offset", struct.pack("<QQ", 64, 2**63 - 64), "outside the data"),
        ("tensors", "offset", struct.pack("<QQ", 64, 129), "not aligned"),
        ("chunks", "size", struct.pack("<II", 64, 63), "impossible size"),
        ("chunks", "codec", bytes([0, 7]), "impossible size"),
    ],
)
def test_each_rule_of_the_tables_is_checked_on_opening(table, column, data, why):
    file = saved([np.arange(8), np.arange(8, dtype=np.uint64)[::-1]], compress="none")
    with pytest.raises(CorruptError, match=why):
        hptio.open(with_index(file, lambda index: index[table].update({column: data})))


def test_a_shard_of_another_save_is_refused(tmp_path):
    for seed in (0, 1):
        tree = {name: weights(500, seed=10 * seed + ord(name)) for name in "ab"}
        hptio.save(tree, tmp_path / str(seed), max_shard_size=2000)
    os.replace(*(tmp_path / seed / "model-00002-of-00002.hpt" for seed in "10"))
    with pytest.raises(CorruptError, match="is not the shard"):
        hptio.load(tmp_path / "0")
    with pytest.raises(CorruptError) as caught:
        hptio.verify(tmp_path / "0")
    assert caught.value.tensors == ("b",)


def test_keys_that_only_their_classes_tell_apart_hide_no_tensor():
    first, second = (enum.Enum(name, "A") for name in ("First", "Second"))
    data = saved({first.A: weights(300), second.A: weights(300, seed=1)})
    assert hptio.verify(data).tensors == 2
    with hptio.open(data) as checkpoint, pytest.raises(SchemaError, match="two keys are equal"):
        len(checkpoint)
    for start in struct.unpack("<2Q", index_of(data)[1]["tensors"]["offset"]):
        with pytest.raises(HptioError):
            hptio.verify(data[:start] + bytes([data[start] ^ 1]) + data[start + 1 :])


@pytest.mark.parametrize("node", [["tensor", 0], ["list", []], ["set", []], ["int", b"1"]])
def test_a_node_with_a_further_part_is_refused(node):
    data = saved(weights(9))
    hptio.load(with_index(data, lambda index: index.update(tree=node)))
    with pytest.raises(CorruptError, match=r"expected 2 parts.*found 3"):
        hptio.load(with_index(data, lambda index: index.update(tree=[*node, "scale"])))
