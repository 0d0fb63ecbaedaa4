"""A model that is converted where it lies keeps its source, and no load gets stale weights."""

import numpy as np
import pytest

import hptio
from hptio import FormatError, HptioWarning
from tests.commands.test_trees import A, build, load
from tests.support import assert_same, weights

CHANGES = [{"dtype": "float16"}, {"exclude": "a.0"}, {"metadata": {"k": "v"}}]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def model_in(folder, format, **options):
    hptio.save(A, f"{folder}/", format=format, **options)
    return contents(build(folder, {"config.json": '{"dtype": "float32"}'}))


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("shards", [None, 2000])
@pytest.mark.parametrize(
    ("old", "new"), [("safetensors", "hpt"), ("hpt", "safetensors"), ("safetensors", "torch")]
)
def test_the_source_stays_and_the_folder_loads(tmp_path, old, new, shards, force):
    before = model_in(tmp_path, old, max_shard_size=shards)
    with pytest.warns(HptioWarning, match=f"the source 'model.{old}.*' stays"):
        written = hptio.convert(tmp_path, tmp_path, format=new, max_shard_size=shards, force=force)
    assert before.items() < contents(tmp_path).items()
    assert_same(load(tmp_path), A)
    assert_same(load(tmp_path / written.files[-1]), A)


def test_further_formats_stay_too_and_only_force_repeats_it(tmp_path):
    before = contents(build(tmp_path, {"model.safetensors": A, "pytorch_model.bin": A}))
    with pytest.warns(HptioWarning, match="stays"):
        hptio.convert(tmp_path, tmp_path)
        with pytest.raises(FileExistsError, match=r"model\.hpt"):
            hptio.convert(tmp_path, tmp_path)
        hptio.convert(tmp_path, tmp_path, force=True)
    assert before.items() < contents(tmp_path).items()


def test_saving_an_open_checkpoint_keeps_its_file(tmp_path):
    before = model_in(tmp_path, "safetensors")
    with hptio.open(tmp_path) as source:
        hptio.save(source, tmp_path)
    assert before.items() < contents(tmp_path).items()
    assert_same(load(tmp_path), A)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("old", ["safetensors", "torch"])
def test_changed_weights_are_not_put_beside_a_source_that_loaders_seek(tmp_path, old, change):
    before = model_in(tmp_path, old)
    with pytest.raises(FormatError, match="write to another folder"):
        hptio.convert(tmp_path, tmp_path, force=True, **change)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("position", [0, 1])
def test_nor_is_a_merge(tmp_path, position):
    sources = [build(tmp_path / name, {"model.safetensors": A}) for name in "ab"]
    before = contents(tmp_path)
    with pytest.raises(FormatError, match="write to another folder"):
        hptio.merge(sources, sources[position], force=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("old", ["safetensors", "torch"])
def test_with_force_a_cast_to_safetensors_is_what_every_loader_gets(tmp_path, old):
    before, options = model_in(tmp_path, old), {"format": "safetensors", "dtype": "float16"}
    with pytest.raises(FileExistsError):
        hptio.convert(tmp_path, tmp_path, **options)
    assert contents(tmp_path) == before
    hptio.convert(tmp_path, tmp_path, force=True, **options)
    assert_same(load(tmp_path), {name: each.astype(np.float16) for name, each in A.items()})
    assert (tmp_path / "pytorch_model.bin").exists() == (old == "torch")


@pytest.mark.parametrize("name", ["model.hpt", "model.safetensors"])
@pytest.mark.parametrize("what", ["last value", "shape", "name", "metadata"])
def test_twins_that_have_drifted_apart_are_an_error(tmp_path, name, what):
    values = weights(600_000)
    build(tmp_path, {"model.hpt": {"w": values}, "model.safetensors": {"w": values}})
    assert_same(load(tmp_path), {"w": values})
    values[-1] += what == "last value"
    tree = {"v" if what == "name" else "w": values[None] if what == "shape" else values}
    hptio.save(tree, tmp_path / name, metadata={"k": "v"} if what == "metadata" else None)
    with pytest.raises(FormatError, match="which differ; name one"):
        load(tmp_path)
