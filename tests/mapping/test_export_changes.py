"""An export of a model that differs from the original in more than its tensors' values."""

import json
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import pytest
import torch
import transformers

import hptio
from hptio import FormatError, FromSafeTensors, Map, Remap
from tests.mapping.test_export import config_of, stored
from tests.mapping.test_remap import folder_with, named, problems
from tests.support import bits, weights


@dataclass
class State:
    w: np.ndarray
    step: int = 0
    tags: list[str] = field(default_factory=list)
    limit: int | None = 3


@dataclass
class Mapped(State, FromSafeTensors):
    pass


def plain_fields(state):
    return state.step, state.tags, state.limit


@pytest.mark.parametrize("cls", [State, Mapped])
@pytest.mark.parametrize("suffix", [".safetensors", ".hpt", ".pt"])
@pytest.mark.parametrize("fields", [(200, ["a", "b", "c"], None), (0, [], 3), (100, ["a"], 1)])
def test_plain_fields_are_the_models(tmp_path, cls, suffix, fields):
    like, out, again = (tmp_path / f"{name}{suffix}" for name in ("like", "out", "again"))
    hptio.save(cls(weights(2), 100, ["a", "b"], 1), like)
    hptio.export(cls(weights(2), *fields), out, like=like)
    assert plain_fields(hptio.load(out, cls)) == fields
    hptio.export(out, again, like=like)
    assert plain_fields(hptio.load(again, cls)) == fields


def test_plain_fields_go_back_into_flat_names(like, out):
    Mapped(weights(2), 100, ["a", "b"]).to_safetensors(f"{like}/", "m")
    for step in 0, 100, 200:
        Mapped(weights(2), step, ["a", "c"]).to_safetensors(out, "m", like=like)
        assert plain_fields(Mapped.from_safetensors(out, "m")) == (step, ["a", "c"], 3)
    (line,) = problems(Mapped(weights(2), 1, ["a"]).to_safetensors, out, "m", like=like)
    assert "'m.tags.1' is a plain value of the original" in line


@pytest.mark.parametrize("cls", [State, Mapped])
def test_a_plain_field_needs_a_place_unless_it_has_its_default(like, out, cls):
    folder_with(like, {"w": weights(2)})
    lines = problems(hptio.export, cls(weights(2), 5, limit=None), out, like=like)
    assert [line.split()[0] for line in lines[:-1]] == ["'step'", "'limit'"]
    hptio.export(cls(weights(2)), out, like=like)


def test_a_renamed_plain_value_goes_back(tmp_path):
    hptio.save({"w": weights(2), "step": 1}, like := tmp_path / "like.hpt")
    rules = Remap({"w": "w", "n": "step"})
    hptio.export({"w": weights(2), "n": 2}, tmp_path / "out.hpt", like=like, remap=rules)
    assert hptio.load(tmp_path / "out.hpt")["step"] == 2


def test_config_fields_are_written_with_a_remap_too(like, out):
    @dataclass
    class Norm(FromSafeTensors):
        scale: np.ndarray
        eps: Annotated[float, Map(config="eps")]

    @dataclass
    class Turned(FromSafeTensors):
        scale: Annotated[np.ndarray, Map(transpose=True)]

    folder_with(like, {"w": weights((2, 2))}, eps=0.1)
    rules = Remap({"scale": "w"})
    (line,) = problems(hptio.export, Turned(weights((2, 2))), out, like=like, remap=rules)
    assert "'scale' has a Map" in line
    hptio.export(Norm(weights((2, 2)), 0.5), out, like=like, remap=rules)
    assert config_of(out) == {"eps": 0.5}


def test_an_ignored_copy_of_the_heads_bias_follows_it(like, out):
    tensors = {"bias": weights(5), "copy": weights(5), "norm": np.ones(3), "other": np.ones(3)}
    folder_with(like, tensors, vocab_size=5)
    model = {"bias": -weights(5), "norm": np.zeros(3)}
    hptio.export(model, out, like=like, ignore=["copy", "other"])
    assert stored(out)["copy"] == bits(-weights(5)) and stored(out)["other"] == bits(np.ones(3))


@pytest.mark.parametrize("old", [np.zeros(5, np.float32), weights(7)])
def test_an_ignored_copy_that_may_be_tied_is_refused_once_it_matters(like, out, old):
    folder_with(like, {"a": old, "b": old.copy()}, vocab_size=5)
    (line,) = problems(hptio.export, {"a": old + 1}, out, like=like, ignore="b")
    assert "'b' is ignored, but may be tied to 'a'" in line
    hptio.export({"a": old}, out, like=like, ignore="b")


def llama(tied, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config)


EMBED = "model.embed_tokens.weight"
HEAD = Remap(
    {"lm_head.weight": Map(tensor_name=("lm_head.weight", EMBED)), EMBED: EMBED}, keep_others=True
)
UNTIED = {"tie_word_embeddings": False}


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("remap", [None, HEAD])
@pytest.mark.parametrize("form", ["file", "shards", "torch"])
def test_an_untied_head_is_written(like, out, tied, remap, form):
    (original := llama(True)).save_pretrained(
        like, max_shard_size=900 if form == "shards" else "1GB"
    )
    if form == "torch":
        (like / "model.safetensors").unlink()
        torch.save(original.state_dict(), like / "pytorch_model.bin")
    hptio.export(model := llama(tied, 1), out, like=like, remap=remap, config=UNTIED)
    found, tokens = transformers.LlamaForCausalLM.from_pretrained(out), torch.tensor([[1, 2]])
    assert torch.equal(found(tokens).logits, model(tokens).logits)


def test_the_tie_in_the_config_must_be_true(like, out):
    tensors = named("embed", "head")
    folder_with(like, tensors, vocab_size=4, **UNTIED)
    (line,) = problems(hptio.export, tensors, out, like=like, config={"tie_word_embeddings": True})
    assert "the config ties" in line
    folder_with(like, named("embed"), vocab_size=4)
    (line,) = problems(hptio.export, named("embed"), out, like=like, config=UNTIED)
    assert "there is no head" in line


def test_every_tensor_follows_a_changed_size(like, out):
    folder_with(like, {"embed": weights((5, 2)), "bias": weights(5)}, vocab_size=5)
    options = {"like": like, "ignore": "bias", "config": {"vocab_size": 7}}
    (line,) = problems(hptio.export, {"embed": weights((7, 2))}, out, **options)
    assert "'bias' has the shape (5,), but 'vocab_size' is now 7" in line
    assert len(problems(hptio.export, {"embed": weights((5, 2))}, out, **options)) == 2


def test_a_length_that_is_another_keys_may_stay(like, out):
    keys = {"hidden_size": 4, "intermediate_size": 4, "max_position_embeddings": 4}
    folder_with(like, {"up": weights((4, 4))}, **keys)
    changes = {"intermediate_size": 6, "max_position_embeddings": 8}
    hptio.export({"up": weights((6, 4))}, out, like=like, config=changes)
    assert config_of(out) == keys | changes


@pytest.mark.parametrize("key", ["num_hidden_layers", "eos_token_id", "top_k"])
def test_a_number_that_is_no_size_excuses_no_axis(like, out, key):
    folder_with(like, {"q": weights((8, 8))}, **{key: 2})
    lines = problems(hptio.export, {"q": weights((16, 8))}, out, like=like, config={key: 4})
    assert "'q' has the shape (16, 8)" in lines[0]
    assert any("only 2 layers" in line for line in lines) == ("layers" in key)


def test_the_parts_of_a_concat_follow_their_sizes(like, out):
    tensors = {"g": weights((6, 3)), "u": weights((6, 3)), "x": weights((5, 3))}
    folder_with(like, tensors, intermediate_size=6)
    rules, w = Remap({"w": Map(concat=["g", "x", "u"])}), weights((13, 3))
    hptio.export({"w": w}, out, like=like, remap=rules, config={"intermediate_size": 4})
    assert stored(out) == {"g": bits(w[:4]), "x": bits(w[4:9]), "u": bits(w[9:])}


def test_files_of_an_earlier_model_are_named_and_left_alone(like, out):
    folder_with(like, named("a"))
    folder_with(out, named("b"))
    (out / "notes.txt").write_text("mine")
    stale = ["added_tokens.json", "chat_template.jinja", "tf_model.h5"]
    for name in stale:
        (out / name).write_text(json.dumps({}))
    for name in "adapter_model.safetensors", "model.fp16.safetensors":
        hptio.save(named("b"), out / name)
        stale.append(name)
    with pytest.raises(FormatError) as caught:
        hptio.export(named("a"), out, like=like, force=True)
    assert str(caught.value).split(":")[-1].split() == [*map(repr, sorted(stale))]
    assert list(stored(out)) == ["b"]
    for name in stale:
        (out / name).unlink()
    hptio.export(named("a"), out, like=like, force=True)
    assert stored(out) == stored(like) and (out / "notes.txt").exists()
