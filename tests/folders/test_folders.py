"""Shards, and folders that change all at once."""

import errno
import io
import json
import os
import stat
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import pytest
import safetensors.numpy
import torch

import hptio
from hptio import HptioWarning
from tests.support import assert_same, peak_mebibytes, saved, weights
from tests.support.faults import before_each_call

OLD, NEW = (
    {f"layers.{n}.weight": weights((10, 25), seed=seed + n) for n in range(6)} for seed in (0, 9)
)


def shard_names(count, suffix="safetensors", stem="model"):
    names = [f"{stem}-{n + 1:05}-of-{count:05}.{suffix}" for n in range(count)]
    return [*names, f"{stem}.{suffix}.index.json"]


def listed(folder):
    return sorted(os.listdir(folder))


def refuse(*args, **options):
    raise OSError(errno.EINVAL, "not on this file system")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("size", [2000, "2kB", "2 KiB", "0.0025MB"])
def test_shards_have_the_hubs_names_and_index(out, size):
    hptio.save(OLD, out, format="safetensors", max_shard_size=size, metadata={"k": "v"})
    assert listed(out) == shard_names(3) and listed(out.parent) == ["out"]
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 6000} and list(index["weight_map"]) == list(OLD)
    for name, file in index["weight_map"].items():
        assert_same(safetensors.numpy.load_file(out / file)[name], OLD[name])
    with hptio.open(out) as checkpoint:
        assert checkpoint.metadata == {"k": "v"}


def test_every_way_of_writing_shards(tmp_path, path):
    @dataclass
    class Pair(hptio.FromSafeTensors):
        a: np.ndarray
        b: np.ndarray

    hptio.save(OLD, path)
    hptio.convert(path, tmp_path / "converted", max_shard_size=3000)
    hptio.merge([path, path], tmp_path / "merged", max_shard_size=3000)
    with hptio.Writer(tmp_path / "written", max_shard_size=3000) as writer:
        for name, tensor in OLD.items():
            writer.add(name, tensor, "gzip")
    for name in ("converted", "merged", "written"):
        assert listed(tmp_path / name) == shard_names(2, "hpt")
        assert_same(hptio.load(tmp_path / name), OLD)
    with hptio.open(tmp_path / "written") as checkpoint:
        assert {tensor.meta.algo for tensor in checkpoint.values()} == {"gzip"}
    pair = Pair(weights(9), weights(9, seed=1))
    pair.to_safetensors(tmp_path / "pair", max_shard_size=1)
    assert listed(tmp_path / "pair") == shard_names(2)
    assert_same(Pair.from_safetensors(tmp_path / "pair"), pair)


@pytest.mark.parametrize("format", ["hpt", "safetensors", "torch"])
def test_ties_load_under_every_name(out, format):
    tree = OLD | {"head": OLD["layers.0.weight"]}
    hptio.save(tree, out, format=format, max_shard_size=2000)
    loaded = hptio.load(out, framework="numpy")
    assert_same(loaded, tree)
    assert (loaded["head"] is loaded["layers.0.weight"]) == (format != "safetensors")


def test_torch_shards_keep_a_state_dicts_metadata(out):
    state = torch.nn.BatchNorm1d(100).state_dict()
    hptio.save(state, out, format="torch", max_shard_size=900)
    assert listed(out) == shard_names(2, "bin", "pytorch_model")
    first = torch.load(out / listed(out)[0], weights_only=True)
    assert isinstance(first, OrderedDict) and first._metadata == state._metadata


def test_plain_values_stay_in_one_file_and_are_named_with_shards(out):
    tree = {"net": list(OLD.values()), "step": 7}
    hptio.save(tree, out, max_shard_size="1GB")
    assert listed(out) == ["model.hpt"]
    assert_same(hptio.load(out), tree)
    with pytest.raises(hptio.FormatError, match="--allow drop"):
        hptio.save(tree, out, max_shard_size=3000)
    with pytest.warns(HptioWarning, match="no place for 'step'"):
        hptio.save(tree, out, max_shard_size=3000, allow="drop")
    assert list(hptio.load(out)) == [f"net.{n}" for n in range(6)]


@pytest.mark.parametrize("size", [0, -1, "five", "5XB", True])
def test_a_wrong_size_is_refused(out, size):
    with pytest.raises(ValueError, match="such as '5GB'"):
        hptio.save(OLD, out, max_shard_size=size)


def test_what_cannot_be_sharded_is_refused(out, path):
    with pytest.raises(ValueError, match="needs a folder"):
        hptio.save(OLD, io.BytesIO(), max_shard_size=1)
    with pytest.raises(hptio.FormatError, match="npz is never sharded"):
        hptio.save(OLD, out, format="npz", max_shard_size=1)
    path.touch()
    with pytest.raises(NotADirectoryError):
        hptio.save(OLD, path, max_shard_size=1)


LAYOUTS = [("hpt", None), ("hpt", 2000), ("safetensors", 3000), ("torch", 1000), ("npz", None)]


@pytest.mark.parametrize("before", LAYOUTS)
@pytest.mark.parametrize("after", [*LAYOUTS, ("safetensors", 1000)])
def test_with_force_nothing_stale_stays(tmp_path, out, before, after):
    for tree, dest, (format, size) in [(OLD, out, before), (NEW, out, after), (NEW, "new", after)]:
        options = {"format": format, "max_shard_size": size, "durable": False}
        hptio.convert(saved(tree), f"{tmp_path / dest}/", force=True, **options)
    assert listed(out) == listed(tmp_path / "new") and listed(tmp_path) == ["new", "out"]
    assert_same(hptio.load(out, framework="numpy"), NEW)


@pytest.mark.parametrize("before", LAYOUTS)
@pytest.mark.parametrize("after", [*LAYOUTS, ("safetensors", 1000)])
def test_a_save_replaces_only_a_model_of_its_own_format(tmp_path, out, before, after):
    def save(tree, dest, format, size):
        hptio.save(tree, f"{dest}/", format=format, max_shard_size=size, durable=False)
        return set(listed(dest))

    old, new = save(OLD, out, *before), save(NEW, tmp_path / "new", *after)
    rank = {"hpt": 0, "safetensors": 0, "torch": 1, "npz": 2}
    if before[0] == after[0] or rank[after[0]] < rank[before[0]]:
        assert save(NEW, out, *after) == (new if before[0] == after[0] else old | new)
        assert_same(hptio.load(out, framework="numpy"), NEW)
    else:
        with pytest.raises(hptio.FormatError, match="could take for the new ones"):
            save(NEW, out, *after)
        assert set(listed(out)) == old
        assert_same(hptio.load(out, framework="numpy"), OLD)


def test_the_folder_and_its_other_files_stay_the_same_ones(out, monkeypatch):
    hptio.save(OLD, out, max_shard_size=2000)
    (out / "logs").mkdir()
    (out / "logs/loss.txt").write_text("0.1")
    (out / "link").symlink_to("logs")
    (out / "model.hpt.index.json").chmod(0o640)
    kept = [out, out / "logs", out / "logs/loss.txt", out / "link"]
    inodes = [each.lstat().st_ino for each in kept]
    monkeypatch.chdir(out)
    hptio.save(NEW, ".", max_shard_size=3000)
    assert [each.lstat().st_ino for each in kept] == inodes
    assert stat.S_IMODE((out / "model.hpt.index.json").stat().st_mode) == 0o640
    assert_same(hptio.load("."), NEW)


def test_other_files_are_never_touched_or_walked(out, monkeypatch):
    hptio.save(OLD, out, max_shard_size=2000)
    hptio.save(OLD, f"{out}/checkpoint-1/")
    (out / "notes.txt").touch()
    paths = []
    for name in ("listdir", "scandir"):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, call=call: paths.append(path) or call(path))
    with before_each_call(lambda _, name, args: paths.extend(args[:2])):
        hptio.save(NEW, out, max_shard_size=3000)
    assert len(paths) > 20
    assert not [path for path in map(str, paths) if "checkpoint-1" in path or "notes" in path]


@pytest.mark.parametrize("name", ["model.ckpt", "model.pt", "model.pth", "model.bin", "model.gguf"])
@pytest.mark.parametrize("format", ["hpt", "torch"])
def test_what_cannot_shadow_the_new_weights_stays(out, name, format):
    out.mkdir()
    others = [name, "model.fp16.safetensors" if format == "hpt" else "optimizer.pt"]
    for each in others:
        (out / each).write_text("theirs")
    hptio.save(NEW, out, format=format)
    assert all((out / each).read_text() == "theirs" for each in others)
    assert_same(hptio.load(out, framework="numpy"), NEW)


def test_a_source_in_the_folder_stays(out):
    hptio.save(OLD, f"{out}/", format="torch", max_shard_size=3000)
    source = listed(out)
    hptio.convert(out, out, format="safetensors", force=True)
    assert listed(out) == ["model.safetensors", *source]
    with pytest.raises(hptio.FormatError, match="would stay"):
        hptio.convert(out / "model.safetensors", out, dtype="float16", force=True)
    with pytest.warns(HptioWarning, match="stays in"):
        hptio.convert(out / "model.safetensors", out, force=True)
    assert listed(out) == ["model.hpt", "model.safetensors", *source]


def test_a_packed_model_is_replaced_unless_a_file_leans_on_it(out):
    out.mkdir()
    hptio.save(OLD, packed := out / "model.safetensors.hpt")
    hptio.save(OLD, out / "pytorch_model.bin.hpt", base=packed)
    hptio.save(OLD, leaning := out / "ema.pt.hpt", base=packed)
    with pytest.raises(hptio.FormatError, match=r"ema\.pt\.hpt needs as its base"):
        hptio.save(NEW, out, format="safetensors")
    assert_same(hptio.load(leaning), OLD)
    leaning.unlink()
    (out / "pytorch_model.bin.hpt").unlink()
    hptio.save(NEW, out, format="safetensors")
    assert listed(out) == ["model.safetensors"]


def test_a_failure_leaves_no_trace(out):
    with pytest.raises(hptio.FormatError, match="'z'"):
        hptio.save(OLD | {"z": np.ones(1, complex)}, out, format="safetensors", max_shard_size=2000)
    assert listed(out.parent) == []


def test_without_hard_links_shards_keep_their_unique_names(out, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    monkeypatch.setattr(os, "link", refuse)
    for tree in (OLD, OLD, NEW):
        hptio.save(tree, out, max_shard_size=2000)
        assert len(listed(out)) == 4 and listed(out.parent) == ["out"]
        assert_same(hptio.load(out), tree)


def test_weights_under_other_names_are_kept_and_never_win(out):
    out.mkdir()
    hptio.save(OLD, out / "other.hpt")
    with pytest.raises(hptio.FormatError, match=r"could take for the new.*\n  'other\.hpt'"):
        hptio.save(NEW, out, format="torch")
    hptio.save(NEW, out)
    assert listed(out) == ["model.hpt", "other.hpt"]
    with pytest.raises(hptio.FormatError, match="several checkpoints"):
        hptio.load(out)
    (out / "config.json").write_text("{}")
    assert_same(hptio.load(out), NEW)


def test_a_models_folder_converts_with_its_config_and_tokenizer(tmp_path, out):
    cache, blobs = tmp_path / "cache", tmp_path / "blobs"
    hptio.save(OLD, blobs, format="safetensors", max_shard_size=3000)
    wanted = ["config.json", "merges.txt", "tokenizer.model", "tokenizer_config.json"]
    for name in [*wanted, "pytorch_model.bin", "optimizer.pt", "model.onnx"]:
        (blobs / name).write_text(json.dumps({"name": name}))
    cache.mkdir()
    for blob in blobs.iterdir():
        (cache / blob.name).symlink_to(blob)
    hptio.convert(cache, f"{out}/")
    assert listed(out) == sorted([*wanted, "model.hpt", "model.onnx", "optimizer.pt"])
    assert all(n in (out / n).read_text() and not (out / n).is_symlink() for n in wanted)
    with pytest.raises(FileExistsError, match="--force"):
        hptio.convert(cache, out, format="safetensors")
    # In place, the links go and their targets stay.
    before = {blob: blob.read_bytes() for blob in blobs.iterdir()}
    hptio.convert(
        cache, cache, format="safetensors", max_shard_size=3000, dtype="float16", force=True
    )
    assert before == {blob: blob.read_bytes() for blob in blobs.iterdir()}
    assert_same(hptio.load(cache), {name: t.astype(np.float16) for name, t in OLD.items()})


@pytest.mark.network
def test_transformers_gives_the_same_logits_after_a_round_trip(tmp_path, out):
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M"
    hptio.convert(f"hf://{name}", f"{tmp_path}/packed/")
    hptio.convert(tmp_path / "packed", out, format="safetensors", max_shard_size="100MB")
    assert [each for each in listed(out) if each.startswith("model")] == shard_names(3)
    logits = []
    for src in (name, out):
        tokens = transformers.AutoTokenizer.from_pretrained(src)("Hello there", return_tensors="pt")
        with torch.no_grad():
            logits.append(transformers.AutoModelForCausalLM.from_pretrained(src)(**tokens).logits)
    assert torch.equal(*logits)


@pytest.mark.large
def test_three_gigabytes_convert_in_bounded_memory(tmp_path):
    tree = {
        "huge": np.broadcast_to(weights(1_000_003), (540, 1_000_003)),
        "rest": np.broadcast_to(weights(1_000_003, seed=1), (210, 1_000_003)),
    }
    first = last = tmp_path / "first.hpt"
    peaks = {}
    try:
        hptio.save(tree, first, durable=False)
        for suffix in ("safetensors", "pt", "npz", "hpt"):
            dest = tmp_path / f"next.{suffix}"
            peaks[suffix] = peak_mebibytes("convert", last, dest)
            if last != first:
                last.unlink()
            last = dest
        peaks["diff"] = peak_mebibytes("diff", first, last)
    finally:
        for file in tmp_path.iterdir():
            file.unlink()
    print(peaks)
    assert max(peaks.values()) < 256


def test_transformers_loads_a_converted_torch_folder(tmp_path, out):
    import transformers

    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(5)[None]
    config.save_pretrained(tmp_path / "old")
    torch.save(model.state_dict(), tmp_path / "old/pytorch_model.bin")
    hptio.convert(tmp_path / "old", out, format="safetensors")
    with safetensors.safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"}
    loaded = transformers.GPT2LMHeadModel.from_pretrained(out)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
