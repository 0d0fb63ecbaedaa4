"""Equal tensors of one file are stored once, and a base is leaned on only on request."""

import json
import os
import random
import shutil
import warnings

import pytest
import torch

import hptio
from hptio import BaseMismatchError, CorruptError, FormatError, HptioError, HptioWarning
from hptio.commands.info import summarise
from tests.cli.test_cli import run
from tests.formats.test_bit_flips import flipped
from tests.packing.test_round_trip import round_trip
from tests.support import noise
from tests.support.faults import by_writer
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


def test_each_file_stands_alone(twins, tmp_path):
    build(twins, {f"checkpoint-{n}/model.safetensors": MODEL for n in (1, 2)})
    assert not any(file.needs for file in hptio.pack(twins).files)
    for number, path in enumerate(sorted(twins.rglob("*.hpt"))):
        assert_equal_states(load(path.rename(tmp_path / f"{number}.hpt")), MODEL)
    assert number == 3


def test_a_packed_file_names_no_other(tmp_path):
    hptio.pack(build(tmp_path, {"model.safetensors": MODEL, "private-draft.txt": "x"}))
    assert b"private-draft" not in (tmp_path / "model.safetensors.hpt").read_bytes()


def test_shards_that_are_cut_in_other_places(tmp_path):
    source = tmp_path / "source"
    for format, size in (("safetensors", RAW // 3), ("torch", RAW * 2 // 3)):
        hptio.save(MODEL, tmp_path / format, format=format, max_shard_size=size)
        shutil.copytree(tmp_path / format, source, dirs_exist_ok=True)
    packed = round_trip(source, tmp_path)
    for src in (packed, packed / "pytorch_model.bin.index.json"):
        assert_equal_states(load(src), MODEL)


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
    with pytest.warns(HptioWarning, match="all are whole"):
        hptio.pack(tmp_path, base=tmp_path)
    assert_equal_states(load(tmp_path / "base"), MODEL)


def test_a_base_among_its_fine_tunes_is_packed_whole(tmp_path):
    build(tmp_path, {"a.safetensors": tuned(MODEL), "v1.safetensors": MODEL, "z.pt": tuned(MODEL)})
    report = hptio.pack(tmp_path, base=tmp_path / "v1.safetensors")
    assert [bool(file.needs) for file in report.files] == [True, False, True]
    assert_equal_states(load(tmp_path / "z.pt"), tuned(MODEL))


def test_a_packed_folder_becomes_a_delta_and_a_copy_of_that_is_whole(tmp_path):
    base = build(tmp_path / "base", {"model.safetensors": MODEL})
    before = snapshot(source := build(tmp_path / "source", {"model.safetensors": tuned(MODEL)}))
    hptio.pack(source)
    assert hptio.pack(source, base=base).stored_bytes < RAW / 10
    hptio.pack(source, tmp_path / "copy")
    shutil.rmtree(base)
    hptio.verify(tmp_path / "copy")
    hptio.unpack(tmp_path / "copy")
    assert snapshot(tmp_path / "copy") == before


def test_a_copy_keeps_the_deltas_whose_base_comes_along(tmp_path):
    source = build(tmp_path / "source", {"model.safetensors": MODEL})
    hptio.save(tuned(MODEL), source / "tuned", base=source, max_shard_size=RAW // 2)
    hptio.pack(source / "tuned", tmp_path / "alone")
    round_trip(source, tmp_path)
    shutil.rmtree(source)
    for copy in ("alone", "packed/tuned"):
        assert_equal_states(load(tmp_path / copy), tuned(MODEL))


@pytest.mark.parametrize("write", ["save", "writer", "pack"])
@pytest.mark.parametrize(("share", "is_delta"), [(0.005, False), (0.02, True)])
def test_a_base_must_save_a_hundredth(tmp_path, write, share, is_delta):
    common = {"ids": torch.from_numpy(noise((int(1_000_000 * share),), "uint8"))}
    old, new = (
        {"w": torch.from_numpy(noise((1_000_000,), "uint8", seed=n))} | common for n in (1, 2)
    )
    build(tmp_path, {"base.safetensors": old, "new.safetensors": new})
    base, dest = tmp_path / "base.safetensors", tmp_path / "new.hpt"
    with warnings.catch_warnings(action="ignore"):
        if write == "pack":
            hptio.pack(tmp_path / "new.safetensors", dest, base=base)
        else:
            (hptio.save if write == "save" else by_writer)(new, dest, base=base)
    assert (summarise(dest)["base"] is not None) == is_delta
    assert_equal_states(load(dest), new)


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
        path = rng.choice(sorted(source.glob("*.hpt")))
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
    output = run("pack", twins, "--base", twins / "model.safetensors", "--json").output
    assert [file["needs"] for file in json.loads(output)["files"]] == [[], ["model.safetensors"]]
