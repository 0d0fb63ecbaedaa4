"""Equal tensors are stored once, and a base is leaned on. Neither may ever cost a file."""

import json
import os
import random
import shutil

import pytest
import torch

import hptio
from hptio import BaseMismatchError, CorruptError, FormatError, HptioError, HptioWarning
from tests.cli.test_cli import run
from tests.formats.test_bit_flips import flipped
from tests.packing.test_round_trip import round_trip
from tests.support.folders import assert_equal_states, build, snapshot, state

MODEL = state(shape=(256, 192))
RAW = sum(tensor.nbytes for tensor in MODEL.values())


def load(src, **options):
    return hptio.load(src, framework="torch", **options)


def tuned(tensors):
    changed = {name: tensor.clone() for name, tensor in tensors.items()}
    for tensor in changed.values():
        tensor[:2] += 1
    return changed


@pytest.fixture
def twins(tmp_path):
    return build(tmp_path / "source", {"model.safetensors": MODEL, "pytorch_model.bin": MODEL})


def test_within_a_file_they_come_back_separate(tmp_path):
    long = state(count=1, shape=(1100, 1000))["layers.0.weight"]
    tensors = {"a": long, "b": long.clone(), "c": long.reshape(-1).clone(), "d": long.clone()}
    tensors["d"][300, 7] += 1
    packed = round_trip(build(tmp_path / "source", {"model.safetensors": tensors}), tmp_path)
    assert os.path.getsize(packed / "model.safetensors.hpt") < 2 * 0.7 * long.nbytes
    assert_equal_states(found := load(packed), tensors)
    assert len({tensor.data_ptr() for tensor in found.values()}) == 4
    with hptio.open(packed, framework="torch") as checkpoint:
        assert torch.equal(checkpoint["b"][500:600, ::7], long[500:600, ::7])


def test_across_files_the_preferred_one_stands_alone(twins, tmp_path):
    packed = round_trip(twins, tmp_path)
    assert os.path.getsize(packed / "pytorch_model.bin.hpt") < RAW / 50
    assert_equal_states(load(packed / "pytorch_model.bin"), MODEL)
    os.rename(packed / "model.safetensors.hpt", tmp_path / "alone.hpt")
    assert_equal_states(load(tmp_path / "alone.hpt"), MODEL)
    with pytest.raises(BaseMismatchError, match=r"shares tensors with 'model\.safetensors\.hpt'"):
        hptio.unpack(packed)
    assert os.listdir(packed) == ["pytorch_model.bin.hpt"]


def test_old_checkpoints_lean_on_the_latest(tmp_path):
    files = {f"checkpoint-{n}/model.safetensors": MODEL | state(n, 1) for n in (9, 10, 100)}
    report = hptio.pack(build(tmp_path, files))
    assert {file.path.split("/")[0]: file.needs for file in report.files} == {
        "checkpoint-9": ["../checkpoint-100/model.safetensors.hpt"],
        "checkpoint-10": ["../checkpoint-100/model.safetensors.hpt"],
        "checkpoint-100": [],
    }


def test_a_trifle_makes_no_file_need_another(tmp_path):
    common = {"zeros": torch.zeros(100_000), "small": torch.randn(1024)}
    files = {f"{n}.safetensors": state(n, shape=(400, 300)) | common for n in (0, 1)}
    assert not any(file.needs for file in hptio.pack(build(tmp_path, files)).files)


def test_shards_that_are_cut_in_other_places(tmp_path):
    source = tmp_path / "source"
    for format, size in (("safetensors", RAW // 3), ("torch", RAW * 2 // 3)):
        hptio.save(MODEL, tmp_path / format, format=format, max_shard_size=size)
        shutil.copytree(tmp_path / format, source, dirs_exist_ok=True)
    packed = round_trip(source, tmp_path)
    assert sum(each.stat().st_size for each in packed.iterdir()) < 0.75 * RAW
    for src in (packed, packed / "pytorch_model.bin.index.json"):
        assert_equal_states(load(src), MODEL)


def test_the_holder_may_be_unpacked_alone_and_packed_again(twins):
    before = snapshot(twins)
    hptio.pack(twins)
    hptio.unpack(twins / "model.safetensors.hpt")
    assert_equal_states(load(twins / "pytorch_model.bin"), MODEL)
    hptio.pack(twins, compress="zstd")
    assert_equal_states(load(twins / "pytorch_model.bin"), MODEL)
    hptio.unpack(twins)
    assert snapshot(twins) == before


def test_a_holder_is_not_replaced(twins):
    hptio.pack(build(twins, {"last.pt": MODEL}))
    holder = twins / "model.safetensors.hpt"
    with pytest.raises(FormatError, match="needs"):
        hptio.convert(twins / "pytorch_model.bin.hpt", holder, force=True)
    with pytest.raises(FormatError, match="needs"):
        hptio.save(state(5), f"{twins}/")
    build(twins, {"model.safetensors": state(5)})
    assert_equal_states(load(twins), state(5))
    with pytest.raises(FormatError, match=r"\.hpt needs"):
        hptio.pack(twins, force=True)
    assert_equal_states(load(twins / "pytorch_model.bin"), MODEL)


def test_a_holder_that_has_changed_is_an_error(twins, tmp_path):
    hptio.pack(twins)
    for other in (state(1, shape=(256, 192)), state(1)):
        build(tmp_path, {"model.safetensors": other})
        hptio.pack(tmp_path / "model.safetensors")
        os.replace(tmp_path / "model.safetensors.hpt", twins / "model.safetensors.hpt")
        with pytest.raises(BaseMismatchError, match="has changed"):
            load(twins / "pytorch_model.bin")


def test_a_conversion_of_a_borrower_stands_alone(twins, tmp_path):
    hptio.pack(twins)
    hptio.convert(twins / "pytorch_model.bin", tmp_path / "alone.hpt")
    shutil.rmtree(twins)
    assert_equal_states(load(tmp_path / "alone.hpt"), MODEL)


def test_a_link_to_a_borrower_finds_its_holder(twins, tmp_path):
    hptio.pack(twins)
    os.symlink(twins / "pytorch_model.bin.hpt", tmp_path / "link.hpt")
    assert_equal_states(load(tmp_path / "link.hpt"), MODEL)


@pytest.mark.parametrize("packed_base", [False, True])
def test_each_file_is_a_delta_over_its_counterpart(tmp_path, packed_base):
    other = state(1, shape=(256, 192))
    base = build(tmp_path / "base", {"model.safetensors": MODEL, "vae/model.safetensors": other})
    source = build(
        tmp_path / "source", {"vae/model.safetensors": tuned(other), "new/a.pt": state(2)}
    )
    hptio.save(tuned(MODEL), source, format="safetensors", max_shard_size=RAW // 2)
    if packed_base:
        hptio.pack(base)
    packed = round_trip(source, tmp_path, base=base)
    assert sum(each.stat().st_size for each in packed.rglob("model*.hpt")) < RAW / 5
    (hptio.unpack if packed_base else hptio.pack)(base)
    assert_equal_states(load(packed), tuned(MODEL))
    assert_equal_states(load(packed / "vae"), tuned(other))
    os.rename(base, moved := tmp_path / "moved")
    with pytest.raises(BaseMismatchError, match="--base"):
        hptio.unpack(packed)
    hptio.verify(packed, base=moved)
    hptio.unpack(packed, base=moved)
    assert snapshot(packed) == snapshot(source)


def test_an_opaque_delta(tmp_path):
    def with_view(tensors):
        return tensors | {"turned": torch.arange(12.0).reshape(3, 4).T}

    base = build(tmp_path / "base", {"pytorch_model.bin": with_view(MODEL)})
    source = build(tmp_path / "source", {"pytorch_model.bin": with_view(tuned(MODEL))})
    packed = round_trip(source, tmp_path, base=base)
    assert os.path.getsize(packed / "pytorch_model.bin.hpt") < RAW / 10
    assert_equal_states(load(packed), with_view(tuned(MODEL)))


def test_a_base_inside_the_tree_never_leans_on_its_delta(tmp_path):
    files = {"model.safetensors": MODEL | state(1, 1), "base/model.safetensors": MODEL}
    before = snapshot(build(tmp_path, files))
    hptio.pack(tmp_path, base=tmp_path / "base")
    hptio.unpack(tmp_path)
    assert snapshot(tmp_path) == before
    with pytest.raises(FormatError, match="needs as its base"):
        hptio.pack(tmp_path, base=tmp_path)


def test_a_base_with_nothing_alike_is_reported(tmp_path):
    base = build(tmp_path / "base", {"model.safetensors": {"other": torch.ones(2)}})
    with pytest.warns(HptioWarning, match="all are whole"):
        hptio.pack(build(tmp_path / "source", {"model.safetensors": MODEL}), base=base)


def test_no_flipped_bit_gives_wrong_bytes(tmp_path):
    small, rng = state(count=2), random.Random(0)
    twice = small | {"again": small["layers.0.weight"].clone()}
    source = build(tmp_path / "source", {"model.safetensors": twice, "pytorch_model.bin": small})
    before, noticed = snapshot(source), 0
    hptio.pack(source)
    for round in range(120):
        path = rng.choice(sorted(source.iterdir()))
        with flipped(path, rng.randrange(path.stat().st_size), rng.randrange(8)):
            try:
                hptio.unpack(source, tmp_path / str(round))
            except HptioError:
                noticed += 1
                assert not (tmp_path / str(round)).exists()
                with pytest.raises((CorruptError, BaseMismatchError, FormatError)):
                    hptio.verify(source)
            else:
                assert snapshot(tmp_path / str(round)) == before
    assert noticed > 80


def test_json_names_what_a_file_needs(twins):
    files = json.loads(run("pack", twins, "--json").output)["files"]
    assert [file["needs"] for file in files] == [[], ["model.safetensors.hpt"]]
