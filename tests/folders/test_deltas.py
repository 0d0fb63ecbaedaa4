import gc
import io
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from click.testing import CliRunner

import hptio
from hptio import BaseMismatchError, Compress, FormatError, HptioWarning, LimitError
from hptio.cli import main
from hptio.commands.info import summarise
from tests.folders.test_ranks_format import ARRAYS, file_of, write_folder
from tests.support import MIB, assert_same, noise, saved, weights
from tests.support.descriptors import open_count


def tuned_from(array, share=1.0, seed=1):
    """Small changes to a share of the elements, as training makes them."""
    random = np.random.default_rng(seed)
    changed = (array.astype(np.float64) + random.normal(0, 0.002, array.shape)).astype(array.dtype)
    return np.where(random.random(array.shape) < share, changed, array)


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """A base in base.safetensors and its fine-tune in tuned.hpt, in the working folder."""
    monkeypatch.chdir(tmp_path)
    base = {"w": weights(700_000).reshape(700, 1000), "b": weights(300, seed=2)}
    tuned = {"w": tuned_from(base["w"]), "b": base["b"].copy()}
    safetensors.numpy.save_file(base, "base.safetensors")
    hptio.save(tuned, "tuned.hpt", base="base.safetensors")
    return base, tuned


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("level", [1, 9])
def test_a_fine_tune_saves_what_it_shares_with_its_base(isa, dtype, level):
    base = weights(600_000, dtype).reshape(-1, 600)
    tuned, compress = tuned_from(base), Compress(level=level)
    delta = saved(tuned, base=saved(base), compress=compress)
    assert_same(hptio.load(delta, base=saved(base)), tuned)
    # The changes are a tenth of the values, which is worth over 3 bits.
    assert 8 * (len(saved(tuned, compress=compress)) - len(delta)) / base.size > 2.5


@pytest.mark.parametrize("dtype", [dtype for dtype in hptio.DType if dtype.kind != "packed"])
@pytest.mark.parametrize("endian", ["little", "big"])
def test_any_bits_come_back(dtype, endian):
    base, other = (noise((40_001,), dtype, seed) for seed in (0, 1))
    tuned = base.copy()
    tuned[::9] = other[::9]
    delta = saved(tuned, base=saved(base), compress=Compress(endian=endian))
    assert len(delta) < len(saved(tuned))
    assert_same(hptio.load(delta, base=saved(base)), tuned)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "int64"])
@pytest.mark.parametrize("algo", ["auto", "zstd"])
@pytest.mark.parametrize(("share", "most"), [(0, 0.001), (0.0001, 0.002), (0.01, 0.03)])
def test_few_changes_cost_little(dtype, algo, share, most):
    base, other = (noise((2 * MIB // hptio.DType(dtype).numpy.itemsize,), dtype, s) for s in (0, 1))
    tuned = np.where(np.random.default_rng(0).random(base.shape) < share, other, base)
    delta = saved(tuned, base=saved(base), compress=algo)
    assert len(delta) < most * base.nbytes
    assert_same(hptio.load(delta, base=saved(base)), tuned)


def test_an_unrelated_base_costs_nothing():
    tuned = weights(300_000, "bfloat16").astype(np.float32)
    assert saved(tuned, base=saved(noise(tuned.shape, "float32"))) == saved(tuned)


def test_tensors_match_whatever_their_names_and_shapes():
    w = weights(50_000)
    base = saved({"a.0": w, "shape": w, "dtype": w, "head": w}, format="safetensors")
    tied = w.copy()
    tree = {
        "a": [w.copy()],
        "shape": w.reshape(2, -1).copy(),
        "dtype": w.view(np.int32).copy(),
        "new": w.copy(),
        "embedding": tied,
        "head": tied,
        "step": 3,
    }
    delta = saved(tree, base=base)
    with hptio.open(delta) as checkpoint:
        free = [name for name, tensor in checkpoint.items() if not tensor.meta.stored_bytes]
        assert_same(checkpoint["dtype"].read(), tree["dtype"])  # Whole tensors need no base.
    assert free == ["a.0", "shape", "new", "embedding", "head"]
    assert_same(hptio.load(delta, base=base), tree)


def test_only_strings_and_integers_make_a_name():
    tree = {key: weights(9, seed=n) for n, key in enumerate([frozenset("abc"), (1, 2), None, 5])}
    with hptio.open(saved(tree, base=saved(tree))) as checkpoint:
        assert [bool(each.meta.stored_bytes) for each in checkpoint.values()] == [1, 1, 1, 0]


def test_a_base_with_nothing_in_common_is_reported():
    with pytest.warns(HptioWarning, match="no tensor has a counterpart"):
        data = saved({"module.w": weights(9)}, base=saved({"w": weights(9)}))
    assert data == saved({"module.w": weights(9)})


@pytest.mark.parametrize("name", ["b.hpt", "b.pt", "b.npz", "b.ftz", "folder/"])
def test_a_base_of_any_format_serves_for_saving_and_loading(pair, name):
    base, tuned = pair
    hptio.save(base, name, max_shard_size="1MB" if name == "folder/" else None)
    assert_same(hptio.load("tuned.hpt", base=name), tuned)
    hptio.save(tuned, "again.hpt", base=name)
    assert_same(hptio.load("again.hpt"), tuned)
    assert abs(os.path.getsize("again.hpt") - os.path.getsize("tuned.hpt")) < 40


@pytest.mark.parametrize("index", [np.s_[5], np.s_[250:530, ::7], np.s_[::-300, 3], np.s_[699:]])
def test_slices(pair, index):
    with hptio.open("tuned.hpt") as checkpoint:
        os.chdir("/")
        assert_same(checkpoint["w"][index], pair[1]["w"][index])
        assert_same(checkpoint["b"][7:20], pair[1]["b"][7:20])


def test_the_two_move_together(pair):
    os.makedirs("old/runs/1")
    os.rename("base.safetensors", "old/base.safetensors")
    hptio.save(pair[1], "old/runs/1", base="old/base.safetensors", max_shard_size="1MB")
    os.rename("old", "new")
    assert_same(hptio.load("new/runs/1"), pair[1])
    with pytest.raises(BaseMismatchError, match=r"'base\.safetensors' cannot be opened"):
        hptio.load("tuned.hpt")
    assert_same(hptio.load("tuned.hpt", base="new/base.safetensors"), pair[1])


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", ["w", "b"])
@pytest.mark.parametrize("fault", ["one bit", "shape", "dtype", "missing"])
def test_a_wrong_base_is_an_error(pair, name, fault, verify):
    wrong = dict(pair[0])
    bits = wrong.pop(name).view(np.uint32).copy()
    if fault == "one bit":
        bits.reshape(-1)[-1] ^= 1
    if fault != "missing":
        wrong[name] = {"dtype": bits, "shape": bits.view(np.float32)[None]}.get(
            fault, bits.view(np.float32)
        )
    safetensors.numpy.save_file(wrong, "base.safetensors")
    with pytest.raises(BaseMismatchError, match=f"wrong base.*'{name}'"):
        hptio.load("tuned.hpt", verify=verify)
    with pytest.raises(BaseMismatchError):
        hptio.verify("tuned.hpt")


def test_a_url_is_never_taken_from_a_file(pair):
    hptio.save(pair[0], "memory://deltas/base.hpt")
    hptio.save(pair[1], "local.hpt", base="memory://deltas/base.hpt")
    with pytest.raises(BaseMismatchError, match=r"memory://.*does not say where"):
        hptio.load("local.hpt")
    assert_same(hptio.load("local.hpt", base="memory://deltas/base.hpt"), pair[1])
    hptio.save(pair[1], "memory://deltas/runs/tuned.hpt", base="memory://deltas/base.hpt")
    assert_same(hptio.load("memory://deltas/runs/tuned.hpt"), pair[1])


@pytest.mark.parametrize("location", ["memory://named/base.hpt", "ABSOLUTE", "pipe"])
def test_a_location_that_is_no_relative_file_is_refused(pair, monkeypatch, location):
    hptio.save(pair[0], "memory://named/base.hpt")
    os.mkfifo("pipe")
    location = location.replace("ABSOLUTE", os.path.abspath("base.safetensors"))
    monkeypatch.setattr("hptio.folders.bases.relative_path", lambda *_: location)
    hptio.save(pair[1], "forged.hpt", base="base.safetensors")
    with pytest.raises(BaseMismatchError, match=r"is not a (relative path|regular file)"):
        hptio.load("forged.hpt")


def test_saving_over_a_base_is_refused(pair):
    base, tuned = pair
    hptio.save(base, "model/", max_shard_size="1MB")
    hptio.save(base, "second.hpt", base="tuned.hpt")
    os.symlink("tuned.hpt", "link.hpt")
    for write in (
        lambda: hptio.save(tuned, "tuned.hpt", base="./tuned.hpt"),
        lambda: hptio.save(tuned, "tuned.hpt", base="link.hpt"),
        lambda: hptio.save(tuned, "tuned.hpt", base="second.hpt"),
        lambda: hptio.save(tuned, "model", base="model"),
        lambda: hptio.save_async(tuned, "tuned.hpt", base="tuned.hpt").result(),
        lambda: hptio.Writer("tuned.hpt", base="tuned.hpt").__enter__(),
        lambda: hptio.convert("second.hpt", "base.safetensors", force=True),
    ):
        with pytest.raises(FormatError, match="needs as its base"):
            write()
    assert_same(hptio.load("second.hpt"), base)
    assert_same(hptio.load("model"), base)


def test_a_delta_moved_onto_its_base_says_so(pair):
    shutil.copy("tuned.hpt", "base.safetensors")
    with pytest.raises(BaseMismatchError, match="the delta itself"):
        hptio.load("base.safetensors")


def test_chains_up_to_the_limit(tmp_path):
    array = weights(5000)
    hptio.save(array, tmp_path / "0.hpt", durable=False)
    for step in range(1, 65):
        array[step] = step
        future = hptio.save_async(
            array, tmp_path / f"{step}.hpt", base=tmp_path / f"{step - 1}.hpt", durable=False
        )
    future.result()
    assert_same(hptio.load(tmp_path / "64.hpt"), array)
    with pytest.raises(LimitError, match="chain of deltas"):
        hptio.save(array, tmp_path / "65.hpt", base=tmp_path / "64.hpt")
    # A longer one, made by swapping the first base for a delta with the same values.
    os.rename(tmp_path / "0.hpt", tmp_path / "root.hpt")
    hptio.convert(tmp_path / "root.hpt", tmp_path / "0.hpt", base=tmp_path / "root.hpt")
    with pytest.raises(LimitError, match="chain of deltas"):
        hptio.open(tmp_path / "64.hpt")


@pytest.mark.parametrize("max_shard_size", [None, "1MB"])
def test_writer_and_load_into(pair, max_shard_size):
    base, tuned = pair
    with hptio.Writer("out/", base="base.safetensors", max_shard_size=max_shard_size) as writer:
        for name, array in tuned.items():
            writer.add(name, array)
    with hptio.open("out") as checkpoint:
        assert checkpoint["b"].meta.stored_bytes == 0
    hptio.load_into(base, "out")
    assert_same(base, tuned)


def test_only_hpt_takes_a_base(pair):
    with pytest.raises(FormatError, match="only hpt"):
        hptio.save(pair[1], io.BytesIO(), format="safetensors", base="base.safetensors")
    with pytest.raises(FormatError, match="is no delta"):
        hptio.convert("base.safetensors", "out.npz", base="base.safetensors")


def test_the_command_line_goes_there_and_back(pair):
    def run(line):
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == 0, result.output
        return result.output

    safetensors.numpy.save_file(pair[1], "in.safetensors")
    run("convert in.safetensors delta.hpt --base base.safetensors")
    os.rename("base.safetensors", "moved")
    assert "a delta over base.safetensors" in run("info delta.hpt")
    run("verify delta.hpt --base moved")
    run("diff delta.hpt in.safetensors --base moved")
    run("convert delta.hpt whole.hpt --source-base moved")
    run("convert delta.hpt out.safetensors --base moved")
    assert_same(hptio.load("whole.hpt"), hptio.load("in.safetensors"))
    with open("in.safetensors", "rb") as before, open("out.safetensors", "rb") as after:
        assert before.read() == after.read()


@pytest.mark.parametrize("format", ["safetensors", "torch"])
def test_a_delta_inside_the_folder_of_its_base(pair, format):
    hptio.save(pair[0], "model/", format=format)
    hptio.save(pair[1], "model/tuned.hpt", base="model")
    assert_same(hptio.load("model/tuned.hpt"), pair[1])


def test_a_delta_folder_moved_onto_its_base_says_so(pair):
    hptio.save(pair[0], "model/")
    hptio.save(pair[1], "tuned/", base="model", max_shard_size="1MB")
    shutil.rmtree("model")
    os.rename("tuned", "model")
    with pytest.raises(BaseMismatchError, match="the delta itself"):
        hptio.load("model")


def test_a_base_is_spared_however_it_is_named(pair):
    base, tuned = pair
    write_folder(Path("ranks"))
    hptio.save(base, "base.hpt")
    hptio.save(base, "model/", max_shard_size="1MB")
    with open("base.hpt", "rb") as file:
        for write in (
            lambda: hptio.save(tuned, "base.hpt", base=file),
            lambda: hptio.save(tuned, "model/model.hpt.index.json", base="model", format="hpt"),
            lambda: hptio.save(ARRAYS, file_of(Path("ranks"), 1), base="ranks"),
            lambda: hptio.save(ARRAYS, "ranks/ranks.manifest", base="ranks"),
            lambda: hptio.merge(["base.hpt", "tuned.hpt"], "base.safetensors", force=True),
        ):
            with pytest.raises(FormatError, match="needs as its base"):
                write()


def test_a_sharding_writer_reads_a_file_object_once(pair):
    base = io.BytesIO(saved(pair[0]))
    with hptio.Writer("out/", base=base, max_shard_size="1MB") as writer:
        for name, array in pair[1].items():
            writer.add(name, array)
    assert_same(hptio.load("out", base="base.safetensors"), pair[1])


def test_closing_frees_what_a_transposed_base_spooled(pair, monkeypatch):
    monkeypatch.setattr("hptio.formats.common.strided.BAND_BYTES", MIB // 4)
    torch.save({"w": torch.from_numpy(pair[0]["w"].T.copy()).T}, "base.pt")
    gc.collect()
    before = open_count()
    with hptio.open("tuned.hpt", base="base.pt") as checkpoint:
        assert_same(checkpoint["w"][:3], pair[1]["w"][:3])
        assert open_count() >= before + 3
    assert open_count() == before


def test_merge_and_statistics_with_a_base_that_moved(pair):
    hptio.convert("tuned.hpt", "whole.hpt")
    os.rename("base.safetensors", "moved")
    for name in ("whole", "tuned"):
        hptio.merge([f"{name}.hpt"], f"{name}.npz", method="task", weights=[0.5], base="moved")
    assert_same(hptio.load("tuned.npz"), hptio.load("whole.npz"))
    found, expected = (
        [row["stats"] for row in summarise(name, stats=True, base="moved")["tensors"]]
        for name in ("tuned.hpt", "whole.hpt")
    )
    assert found == expected


def test_a_models_folder_becomes_a_delta_folder_and_maps(pair):
    @dataclass
    class Net(hptio.FromSafeTensors):
        w: np.ndarray
        b: np.ndarray

    hptio.save(pair[1], "model/", format="safetensors")
    Path("model/config.json").write_text("{}")
    hptio.convert("model", "delta", base="base.safetensors")
    assert sorted(os.listdir("delta")) == ["config.json", "model.hpt"]
    assert_same(Net.from_safetensors("delta"), Net(**pair[1]))


def test_a_missing_base_spoils_no_plan_for_remote_reads(pair):
    hptio.save({**pair[1], "new": weights(9)}, "memory://plans/tuned.hpt", base="base.safetensors")
    hptio.save({"b": pair[0]["b"]}, "partial.hpt")
    with pytest.raises(BaseMismatchError) as caught:
        hptio.verify("memory://plans/tuned.hpt", base="partial.hpt")
    assert caught.value.tensors == ("w",)
