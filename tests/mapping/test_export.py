"""The way back: what it restores, and what it refuses."""

import enum
import json
import shutil
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from click.testing import CliRunner
from flax import nnx

import hptio
from hptio import FromSafeTensors, Map, Remap, SchemaError, StoredTensor
from hptio.cli import main
from tests.mapping.test_remap import folder_with, named, problems
from tests.support import assert_same, bits, weights


def stored(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return {name: bits(array) for name, array in tensors.items()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_one_error_lists_everything_and_nothing_is_written(like, out):
    folder_with(like, named("fused", "plus", "wide", "gone", "stray", "twice", "count"))
    rules = Remap(
        {
            "first": Map("fused", split=(1, 1), part=0),
            "plus": Map("plus", forward=lambda w: w + 1),
            **{name: name for name in ("wide", "gone", "twice", "count")},
            "again": Map("twice", transpose=True),
        }
    )
    model = named("plus", "goen", "twice") | {
        "first": weights((2, 6)),
        "wide": weights((4, 7)),
        "again": weights((6, 4)),
        "count": np.ones((4, 6), np.int8),
    }
    lines = "\n".join(problems(hptio.export, model, out, like=like, remap=rules))
    for expected in (
        "'wide' has the shape (4, 7), but (4, 6) from 'wide'",
        "'gone' is not in the model; the nearest is 'goen'",
        "give the Map backward=",
        "'fused', from 'first': the parts leave a gap at (2, 0)",
        "'twice', from 'twice', 'again': they hold different values",
        "'count' is float32 in the original, not int8",
        "'stray' would be left out",
        "'goen' has no place in the original",
    ):
        assert lines.count(expected) == 1
    assert lines.count("\n") == 8 and not out.exists()


def test_what_has_no_place_may_be_dropped(like, out):
    folder_with(like, named("a"))
    with pytest.warns(hptio.HptioWarning, match="'head' has no place"):
        hptio.export(named("a", "head"), out, like=like, allow="drop")
    assert stored(out) == stored(like)


def test_ignored_tensors_and_parts_come_from_the_original(like, out):
    tensors = named("fused", "mask")
    folder_with(like, tensors)
    rules = Remap({"half": Map("fused", split=(1, 1), part=1)}, ignore=["mask", "fused"])
    hptio.export({"half": -hptio.load(like, remap=rules)["half"]}, out, like=like, remap=rules)
    tensors["fused"][2:] *= -1
    assert stored(out) == {name: bits(array) for name, array in tensors.items()}


def test_a_function_is_undone_and_an_unchanged_tensor_keeps_its_bits(like, out):
    scale = weights(99)
    folder_with(like, {"a": scale, "b": scale.copy()})
    rules = Remap({"{x}": Map("{x}", forward=lambda w: w + 1, backward=lambda w: w - 1)})
    model = hptio.load(like, remap=rules)
    assert bits(model["a"] - 1) != bits(scale)
    hptio.export(model | {"b": model["b"] * 2}, out, like=like, remap=rules)
    assert stored(out) == {"a": bits(scale), "b": bits(model["b"] * 2 - 1)}


def test_ties_hold_in_the_originals_format(like, out):
    like.mkdir()
    shared = torch.ones(3, 2, dtype=torch.bfloat16)
    torch.save({"embed": shared, "head": shared}, like / "pytorch_model.bin")
    rules = Remap({"e": "embed", "h": "head"})
    hptio.export({"e": torch.zeros(3, 2)}, out, like=like, remap=rules)
    found = torch.load(out / "pytorch_model.bin")
    assert found["head"].data_ptr() == found["embed"].data_ptr()
    assert found["head"].dtype == torch.bfloat16 and not found["head"].any()
    untied = {"e": torch.zeros(3, 2), "h": torch.ones(3, 2)}
    (line,) = problems(hptio.export, untied, out, like=like, remap=rules, force=True)
    assert "'head' is tied to 'embed'" in line


@pytest.mark.parametrize("tied", [True, False])
def test_an_ignored_copy_of_the_embedding_follows_it_if_they_are_tied(like, out, tied):
    old = weights((5, 2))
    folder_with(like, {"embed": old, "head": old.copy()}, vocab_size=5, tie_word_embeddings=tied)
    hptio.export({"embed": -old}, out, like=like, ignore="head")
    assert stored(out)["head"] == bits(-old if tied else old)


def test_other_files_go_along_but_no_stale_weights(like, out):
    folder_with(like, named("a"), dtype="float32")
    hptio.save(named("a"), like / "pytorch_model.bin")
    hptio.save(named("a"), like / "model.fp16.safetensors")
    for inside in "original", "2_Dense":
        (like / inside).mkdir()
    hptio.save(named("a"), like / "original/consolidated.00.pth")
    hptio.save(named("dense"), like / "2_Dense/model.safetensors")
    (like / "tokenizer.json").write_text("{}")
    (like / "modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    for name in "tf_model.h5", "64.tflite", "model.onnx_data", "original/params.json", "metal/w.x":
        (like / name).parent.mkdir(exist_ok=True)
        (like / name).write_text("old")
    hptio.export(named("a"), like / "earlier", like=like)
    hptio.export(named("a"), out, like=like, dtype="float16")
    files = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert files == {
        "model.safetensors",
        "config.json",
        "tokenizer.json",
        "modules.json",
        "2_Dense/model.safetensors",
    }
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["2_Dense"]
    assert config_of(out) == {"dtype": "float16"} and hptio.load(out)["a"].dtype == np.float16
    with pytest.raises(FileExistsError):
        hptio.export(named("a"), out, like=like)


def test_a_packed_original_gives_its_shards(like, out, tmp_path):
    tensors = {"a": weights(10), "b": weights(1000), "c": weights(5), "d": weights(6)}
    hptio.save(tensors, like, format="safetensors", max_shard_size=100)
    hptio.pack(like, tmp_path / "packed")
    hptio.export(tensors, out, like=tmp_path / "packed")
    assert {p.name: p.read_bytes() for p in out.iterdir()} == {
        p.name: p.read_bytes() for p in like.iterdir()
    }


def test_the_original_may_be_replaced(like):
    folder_with(like, named("a", "mask"))
    hptio.export({"a": -named("a")["a"]}, like, like=like, ignore="mask", force=True)
    assert_same(hptio.load(like), named("a", "mask") | {"a": -named("a")["a"]})


def test_a_larger_vocabulary_needs_its_size_in_the_config(like, out):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, vocab_size=9, n_positions=4)
    (model := transformers.GPT2LMHeadModel(config)).save_pretrained(like)
    model.resize_token_embeddings(11, mean_resizing=False)
    assert "pass config=" in problems(hptio.export, model, out, like=like)[0]
    hptio.export(model, out, like=like, config={"vocab_size": 11})
    found = transformers.GPT2LMHeadModel.from_pretrained(out)
    assert torch.equal(found.lm_head.weight, model.lm_head.weight)


def test_the_random_state_of_a_model_is_no_weight(like, out):
    folder_with(like, {"w": weights((2, 3))})
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 3, use_bias=False, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    rules = Remap({"layers.0.kernel": "w"})
    hptio.load_into(model, like, remap=rules)
    hptio.export(hptio.load(like, model, remap=rules), out, like=like, remap=rules)
    assert stored(out) == stored(like)


def test_there_and_back_on_the_command_line(like, out, tmp_path):
    folder_with(like, named("q", "k"), n=2)
    rule = Map(concat=["q", "k"], rearrange="(n a) b -> b n a", sizes={"n": "n"})
    Remap({"qk": rule}).save(rules := tmp_path / "rules.json")
    for words in (
        ["convert", like, tmp_path / "port.hpt"],
        ["export", tmp_path / "port.hpt", out, "--like", like, "--config", 'name="x"'],
    ):
        assert CliRunner().invoke(main, [*map(str, words), "--remap", str(rules)]).exit_code == 0
    assert (out / "model.safetensors").read_bytes() == (like / "model.safetensors").read_bytes()
    assert config_of(out) == {"n": 2, "name": "x"}


Act = enum.Enum("Act", {"GELU": "gelu", "RELU": "relu"})


@dataclass
class Layers:
    qk: Annotated[
        np.ndarray, Map(concat=["q", "k"], rearrange="(h r) d -> d h r", sizes={"h": "h"})
    ]
    up: Annotated[np.ndarray, Map("mlp", split=(1, 2), part=0)]
    down: Annotated[np.ndarray, Map("mlp", split=(1, 2), part=1)]
    bias: np.ndarray | None = None
    act: Annotated[Act, Map(config="mlp.act")] = Act.GELU


@dataclass
class Net(FromSafeTensors):
    embed: np.ndarray
    layers: Annotated[Layers, Map("h.{i}", stack="i")]
    vocab: Annotated[int, Map(config="vocab_size")]
    eps: Annotated[float, Map(config="eps")] = 1e-5


NET = {"m.embed": weights((5, 3), "bfloat16")} | {
    f"m.h.{i}.{name}": weights((rows, 3), "bfloat16", seed=i + rows)
    for i in range(11)
    for name, rows in (("q", 4), ("k", 2), ("mlp", 6))
}
CONFIG = {"h": 3, "vocab_size": 5, "mlp": {"act": "relu", "other": 1}, "dtype": "bfloat16"}


def test_a_struct_is_stacked_and_goes_back(like, out):
    net = Net.from_safetensors(folder_with(like, NET, **CONFIG), "m", strict=True)
    assert bits(net.layers.qk[10, :, 2]) == bits(NET["m.h.10.k"].T)
    assert net.layers.down.shape == (11, 4, 3) and net.layers.bias is None
    net.to_safetensors(f"{out}/", "m")
    assert stored(out) == stored(like)
    assert_same(Net.from_safetensors(out, "m"), net)


def test_a_part_of_one_layer_is_not_passed_over(like):
    folder_with(like, NET | {"m.h.3.bias": weights(3)}, **CONFIG)
    assert "'m.h.0.bias' is missing" in problems(Net.from_safetensors, like, "m")[0]


def test_new_arrays_need_the_original_to_be_cut(like, out):
    net = Net.from_safetensors(folder_with(like, NET, **CONFIG), "m", dtype="float32")
    layers = replace(net.layers, **{n: getattr(net.layers, n).copy() for n in ("qk", "up", "down")})
    net = replace(net, layers=layers)
    assert "pass like=" in problems(net.to_safetensors, out, "m", config={"h": 3})[0]
    net.to_safetensors(out, "m", like=like)
    assert stored(out) == stored(like) and config_of(out) == CONFIG


@pytest.mark.parametrize("with_like", [False, True])
def test_fields_are_written_back_to_the_config(like, out, with_like):
    net = Net.from_safetensors(folder_with(like, NET, **CONFIG), "m")
    net.embed, net.vocab, net.layers.act = weights((7, 3), "bfloat16"), 7, Act.GELU
    if not with_like:
        shutil.copytree(like, out)
    net.to_safetensors(out, "m", like=like if with_like else None, dtype="float32")
    changed = {"vocab_size": 7, "mlp": {"act": "gelu", "other": 1}, "dtype": "float32"}
    assert config_of(out) == CONFIG | changed
    assert_same(Net.from_safetensors(out, "m", dtype="bfloat16"), net)


def test_a_file_is_not_left_beside_a_config_that_disagrees(like):
    net = Net.from_safetensors(folder_with(like, NET, **CONFIG), "m")
    with pytest.raises(SchemaError, match="'vocab_size' is 5, not 7"):
        replace(net, vocab=7).to_safetensors(like / "new.safetensors", "m")


def test_fields_of_one_key_must_agree(out):
    @dataclass
    class Twice(FromSafeTensors):
        a: Annotated[int, Map(config="n")]
        b: Annotated[int, Map(config="n")]

    assert "the config has one 'n'" in problems(Twice(1, 2).to_safetensors, f"{out}/")[0]


def test_a_lazy_field_is_rearranged_as_it_is_read(like, out):
    @dataclass
    class Lazy(FromSafeTensors):
        experts: Annotated[StoredTensor, Map("e.{n}", stack="n", transpose=True)]

    tensors = named("e.0", "e.1")
    lazy = Lazy.from_safetensors(folder_with(like, tensors))
    assert bits(lazy.experts[1]) == bits(tensors["e.1"].T)
    hptio.export(lazy, out, like=like)
    assert stored(out) == stored(like)

    @dataclass
    class Bare:
        experts: StoredTensor

    bare = hptio.load(like, Bare, remap=Remap({"experts": Map("e.{n}", stack="n")}))
    assert bits(bare.experts[1]) == bits(tensors["e.1"])
