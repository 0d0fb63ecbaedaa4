"""A base serves whatever its names, dtypes and layouts. einops and torch make the copies."""

import io
import random
from unittest import mock

import einops
import gguf
import numpy as np
import pytest
import safetensors.numpy
import torch

import hptio
from hptio import BaseMismatchError, HptioWarning
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.selection import Selection
from hptio.commands.info import summarise
from hptio.compress.settings import InheritedSettings
from hptio.folders.bases import linked_base
from hptio.formats.common.writing import Content
from hptio.formats.hpt.reader import read_index_summary
from hptio.formats.packing import Packing
from hptio.formats.registry import HPT, SAFETENSORS
from hptio.packing.originals import write_packed
from hptio.runtime.workers import Workers
from hptio.schema import patching
from hptio.storage.folder import LocalFolder
from hptio.storage.publish.file import publish
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import BytesSource, open_path
from tests.folders.test_deltas import tuned_from
from tests.support import MIB, assert_same, chunk_ranges, index_of, saved, weights
from tests.support.predicted import shares_of

CASTABLE = ["float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]
ROPE = "(h two r) d -> (h r two) d"


def model(dtype="bfloat16", seed=0):
    shapes = {"q": (96, 64), "k": (32, 64), "v": (32, 64), "up": (80, 64), "down": (64, 80)}
    shapes |= {
        "embed": (300, 64),
        "conv": (16, 24, 3, 3),
        "experts.0": (40, 64),
        "experts.1": (40, 64),
    }
    return {
        name: weights(shape, dtype, seed * 99 + n) for n, (name, shape) in enumerate(shapes.items())
    }


def in_dtype(tree, dtype):
    return {name: each.astype(hptio.DType(dtype).numpy) for name, each in tree.items()}


def over(tree, base, **options):
    """The share of its size that each tensor takes over the base, once it has come back."""
    delta = saved(tree, base=base, **options)
    assert_same(hptio.load(delta, base=base), {n: np.ascontiguousarray(t) for n, t in tree.items()})
    return shares_of(delta)


@pytest.mark.parametrize("target", CASTABLE)
@pytest.mark.parametrize("source", CASTABLE)
@pytest.mark.parametrize("format", ["hpt", "safetensors"])
def test_a_cast_by_torch_takes_no_room(source, target, format):
    values = torch.randn(MIB + 77, generator=torch.Generator().manual_seed(0))
    old = values.to(getattr(torch, source))
    new, base = old.to(getattr(torch, target)).clone(), saved({"old": old}, format=format)
    delta = saved({"new": new}, base=base)
    assert shares_of(delta) == {"new": 0}
    assert torch.equal(hptio.load(delta, base=base)["new"].view(torch.uint8), new.view(torch.uint8))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_fine_tune_costs_the_same_under_other_names_and_in_a_wider_dtype(dtype):
    base = {f"layer.{n}": weights((200, 300), "bfloat16", n) for n in range(12)}
    tuned = {name: tuned_from(each, seed=99 + n) for n, (name, each) in enumerate(base.items())}
    names = random.Random(0).sample(list(base), len(base))
    scrambled = in_dtype(dict(zip(names, tuned.values(), strict=True)), dtype)
    delta = saved({"model": scrambled}, base=saved(base))
    assert len(delta) < 1.02 * len(saved(tuned, base=saved(base))) < 0.85 * len(saved(tuned))
    assert_same(hptio.load(delta, base=saved(base)), {"model": scrambled})


def _split(array, axis, *edges):
    return {f"part{n}": each for n, each in enumerate(np.split(array, edges, axis))}


LAYOUTS = {
    "flat": lambda m: {"a": m["q"].reshape(-1)},
    "transposed": lambda m: {"a": m["q"].T, "b": m["up"].T},
    "heads": lambda m: {"a": m["q"].T.reshape(64, 3, 32)},
    "channels last": lambda m: {"a": m["conv"].transpose(2, 3, 1, 0)},
    "rope": lambda m: {"a": einops.rearrange(m["q"], ROPE, h=3, two=2)},
    "rope undone": lambda m: {
        "a": einops.rearrange(m["q"], "(h r two) d -> (h two r) d", h=6, two=2)
    },
    "fused": lambda m: {"a": np.concatenate([m["q"], m["k"], m["v"]])},
    "fused with rope": lambda m: {
        "a": np.concatenate([einops.rearrange(m["q"], ROPE, h=3, two=2), m["v"]])
    },
    "stacked": lambda m: {"a": np.stack([m["experts.1"], m["experts.0"]])},
    "one buffer": lambda m: {"a": np.concatenate([each.reshape(-1) for each in m.values()])},
    "split": lambda m: dict(reversed(_split(m["embed"], 0, 100, 130).items())),
    "split by columns": lambda m: _split(m["embed"], 1, 16, 40),
    "fused by columns": lambda m: {"a": np.concatenate([m["q"].T, m["k"].T], axis=1)},
    "a head from the embedding": lambda m: {"embed": m["embed"], "a": m["embed"].T},
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, dtype):
    base = model()
    assert set(over(in_dtype(LAYOUTS[layout](base), dtype), saved(base)).values()) == {0}
    tuned = {name: tuned_from(each, share=0.03, seed=77) for name, each in base.items()}
    assert max(over(in_dtype(LAYOUTS[layout](tuned), dtype), saved(base)).values()) < 0.2


BY_FINGERPRINT = {
    "blocks": lambda m: {"a": einops.rearrange(m["q"], "(a b) (c d) -> (c a) (d b)", a=4, c=8)},
    "fused by head": lambda m: {
        "a": einops.rearrange([m["k"], m["v"]], "two (h r) d -> (h two r) d", h=4)
    },
    "split by head": lambda m: dict(
        zip("ab", einops.rearrange(m["q"], "(h two r) d -> two (h r) d", h=3, two=2), strict=True)
    ),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("layout", BY_FINGERPRINT)
def test_copies_in_layouts_that_only_the_matcher_knows(layout, dtype):
    assert set(over(in_dtype(BY_FINGERPRINT[layout](model()), dtype), saved(model())).values()) == {
        0
    }


@pytest.mark.parametrize("name", ["embed", "renamed"])
@pytest.mark.parametrize("rows", [4090, 4100])
def test_a_resized_vocabulary(name, rows):
    old = weights((4096, 256), "bfloat16")
    old[0] *= name != "embed"  # Behind a row of padding, only the name finds it.
    new = np.concatenate([old, weights((4, 256), "bfloat16", 1)])[:rows]
    assert over({name: new}, saved({"embed": old}))[name] < 0.003


def test_large_transposes_within_transposes(monkeypatch):
    monkeypatch.setattr("hptio.formats.common.rearranged.BLOCK_BYTES", MIB)
    base = {name: weights((700, 900), seed=n) for n, name in enumerate("ab")}
    tree = {"fused": np.concatenate(list(base.values()), axis=1)}
    assert over(tree, saved(base)) == {"fused": 0}
    with hptio.open(saved(tree, base=saved(base)), base=saved(base)) as checkpoint:
        assert_same(checkpoint["fused"][333:340, ::7], tree["fused"][333:340, ::7])


def test_the_pieces_of_a_tensor():
    whole = weights((90, 700), "bfloat16")
    indices = {"rows": np.s_[30:70], "columns": np.s_[:, 300:600]}
    pieces = {name: MemoryTensor(whole[at].astype("f4"), None) for name, at in indices.items()}
    everything = Selection.everything(whole.shape)
    placements = {
        pieces[name]: (whole.shape, everything.select(at)) for name, at in indices.items()
    }
    with linked_base(base := saved({"w": whole}), None, None) as link, Workers() as workers:
        content = Content(pieces, base=link, placements=placements)
        HPT.write(content, Sink(file := io.BytesIO()), workers)
    assert shares_of(file.getvalue()) == {"rows": 0, "columns": 0}
    found = hptio.load(file.getvalue(), base=base)
    assert_same(found, {name: whole[at].astype("f4") for name, at in indices.items()})


@pytest.mark.parametrize("layout", ["flat", "transposed", "fused"])
@pytest.mark.parametrize(
    "change",
    [
        lambda base: base["q"].__setitem__((50, 7), 1),
        lambda base: base.pop("q"),
        lambda base: base.update(q=base["q"][:-1]),
        lambda base: base.update(q=base["q"].astype("f2")),
    ],
)
def test_a_wrong_base_is_an_error(layout, change):
    delta = saved(in_dtype(LAYOUTS[layout](base := model()), "float32"), base=saved(base))
    change(base)
    with pytest.raises(BaseMismatchError, match=r"wrong base.*'q'"):
        hptio.load(delta, base=saved(base))


@pytest.mark.parametrize("save", [hptio.save, lambda *a, **k: hptio.save_async(*a, **k).result()])
@pytest.mark.parametrize("nest", [lambda live: {"model": live}, dict])
def test_tensors_that_are_being_saved_are_no_base(tmp_path, save, nest):
    """They go on training, so nothing would be left to load the file with."""
    live = model()
    with pytest.warns(HptioWarning, match="all are whole"):
        save(nest(live), tmp_path / "x.hpt", base=live)
    assert_same(hptio.load(tmp_path / "x.hpt"), nest(live))


def test_a_part_of_a_model_in_memory_is_patched_without_the_rest():
    old = {name: weights((99, 99)) for name in ("embed", "head")}
    new = {name: tuned_from(each, share=0.01) for name, each in old.items()}
    with hptio.open(saved(new, base=old), base={"head": old["head"]}) as checkpoint:
        assert_same(checkpoint["head"].read(), new["head"])


def test_damage_to_a_tensor_of_the_base_that_is_not_needed():
    base = bytearray(saved({"old head": weights((99, 99), seed=7), **model()}))
    base[chunk_ranges(base)[0][0] + 99] ^= 1
    shares = over({**model(), "new head": weights((99, 99), seed=8)}, bytes(base))
    assert [name for name, share in shares.items() if share] == ["new head"]


def test_a_stack_of_many_small_tensors():
    stack = weights((256, 32, 64))
    base = {f"experts.{n}": each for n, each in enumerate(stack)}
    assert over({"experts": stack}, saved(base)) == {"experts": 0}


@pytest.mark.parametrize("vector", [weights(128), np.ones(512, "f4")], ids=["short", "constant"])
def test_a_flat_buffer_goes_on_past_vectors_that_cannot_be_found(vector):
    parts = [(vector * n, weights((256, 256), seed=n), vector * -n) for n in range(1, 9)]
    flat = np.concatenate([each.ravel() for layer in parts for each in layer])
    assert over({"flat": flat}, saved(parts))["flat"] < 0.05


def test_a_chain_that_fuses_and_splits_is_walked_once(tmp_path, monkeypatch):
    whole, base = weights((300, 400)), None
    for n in range(15):
        tree = {"w": whole} if n % 2 else dict(zip("abcd", np.split(whole, 4, 1), strict=True))
        hptio.save(tree, path := tmp_path / f"{n}.hpt", base=base, durable=False)
        base = path
    monkeypatch.setattr(patching, "bases_of", counted := mock.Mock(wraps=patching.bases_of))
    hptio.load_into(target := {name: np.zeros((300, 100), "f4") for name in tree}, base)
    assert np.array_equal(np.hstack(list(target.values())), whole) and counted.call_count < 200


@pytest.mark.parametrize("layout", ["swapped", "transposed", "cast", "copied"])
def test_loading_into_the_memory_of_the_base(layout):
    live = {name: weights((600, 600), seed=n) for n, name in enumerate("ab")}
    live["c"] = weights((600, 600), "float16", 2)
    new = {name: tuned_from(each, share=0.01, seed=9) for name, each in live.items()}
    new |= {
        "swapped": {"a": new["b"], "b": new["a"]},
        "transposed": {"a": new["a"].T.copy()},
        "cast": {"a": new["c"].astype("f4"), "c": new["a"].astype("f2")},
        "copied": {"b": new["a"].copy()},
    }[layout]
    delta = saved(new, base=live)
    assert max(shares_of(delta).values()) < 0.1
    hptio.load_into(live, delta, base=live)
    assert_same(live, new)


def test_only_a_file_with_more_than_names_requires_the_feature():
    base = model()
    for tree, features in ({"other": base["q"]}, []), ({"q": base["q"].T}, ["predictions"]):
        assert index_of(saved(tree, base=saved(base)))[1]["requires"] == features


def test_several_bases(tmp_path):
    """Each tensor takes its nearest, and a base that none needs is not recorded."""
    parts = model(), model(seed=1)
    near = {name: tuned_from(each) for name, each in parts[0].items()}
    bases = {"far": model(seed=2), "near": near, "one": {f"x.{n}": t for n, t in parts[0].items()}}
    for name, tree in (bases | {"two": parts[1]}).items():
        hptio.save(tree, tmp_path / f"{name}.hpt")
    tree = parts[0] | {f"more.{name}": each for name, each in parts[1].items()}
    safetensors.numpy.save_file(tree, original := tmp_path / "model.safetensors")
    home, packed = LocalFolder(str(tmp_path)), tmp_path / "packed.hpt"
    with (
        linked_base(tmp_path / "far.hpt", home, None) as far,
        linked_base(tmp_path / "near.hpt", home, None) as near,
        linked_base(tmp_path / "one.hpt", home, None) as one,
        linked_base(tmp_path / "two.hpt", home, None) as two,
        publish(packed, durable=False) as sink,
    ):
        packing = Packing.of(source := open_path(str(original)), SAFETENSORS)
        given = [far, near, one, two]
        _, needed = write_packed(
            packing, sink, Workers(1), InheritedSettings().settings, 0o600, 0, bases=given
        )
        source.close()
    assert needed == [one, two] and set(shares_of(packed).values()) == {0}
    assert set(read_index_summary(BytesSource(packed.read_bytes())).needs) == {"one.hpt", "two.hpt"}
    assert_same(dict(sorted(hptio.load(packed).items())), dict(sorted(tree.items())))
    for name in "one", "two":
        with pytest.raises(hptio.FormatError, match=r"packed\.hpt"):
            hptio.save({}, tmp_path / f"{name}.hpt")


def write_gguf(path, tensors, kind):
    writer, type_ = gguf.GGUFWriter(path, "llama"), gguf.GGMLQuantizationType[kind]
    for name, values in tensors.items():
        half = values.astype(np.float16).astype(np.float32)
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(half), type_), raw_dtype=type_)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def packed_share(path, base):
    """Once it has been unpacked to the same bytes."""
    hptio.pack(path, packed := path.with_suffix(".hpt"), base=base)
    hptio.unpack(packed, again := path.with_suffix(".again"))
    assert again.read_bytes() == path.read_bytes()
    hptio.verify(packed)
    return packed.stat().st_size / path.stat().st_size


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kind", ["F16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"])
def test_a_gguf_over_the_weights_that_it_was_made_of(tmp_path, kind, dtype):
    base = {"q": weights((384, 256), dtype), "embed": weights((4500, 512), dtype, 1)}
    base |= {"conv1d": weights((256, 320), dtype, 2)}
    base |= {f"experts.{n}": weights((64, 128), dtype, 3 + n) for n in range(2)}
    tensors = {
        "attn_q": einops.rearrange(base["q"], ROPE, h=6, two=2),
        "token_embd": base["embed"],
        "ffn_up": base["conv1d"].T,
        "ffn_exps": np.stack([base["experts.0"], base["experts.1"]]),
    }
    hptio.save(base, tmp_path / "base.hpt")
    assert (
        packed_share(write_gguf(tmp_path / "x.gguf", tensors, kind), tmp_path / "base.hpt") < 0.003
    )
    base["embed"][4000, 3] = 1
    hptio.save(base, tmp_path / "other.hpt")
    with pytest.raises(BaseMismatchError, match="wrong base"):
        hptio.unpack(tmp_path / "x.hpt", tmp_path / "wrong.gguf", base=tmp_path / "other.hpt")


@pytest.mark.parametrize("kind", ["Q8_0", "TQ2_0"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_blocks_over_the_same_blocks(tmp_path, kind, is_packed):
    tensors = {name: weights((600, 512), seed=n) for n, name in enumerate("ab")}
    base = write_gguf(tmp_path / "base.gguf", tensors, kind)
    if is_packed:
        hptio.pack(base)
    copy = write_gguf(tmp_path / "x.gguf", {"b": tensors["b"], "renamed": tensors["a"]}, kind)
    assert packed_share(copy, base) < 0.02


def test_a_quantised_base_does_not_stand_for_values(tmp_path):
    base = write_gguf(tmp_path / "base.gguf", tree := {"w": weights((64, 64))}, "Q8_0")
    with pytest.warns(HptioWarning, match="all are whole"):
        assert saved(tree, base=base) == saved(tree)


def test_a_base_on_the_hub_is_found_again_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repo = tmp_path / "hub/models--org--base"

    def publish_commit(commit, tree):
        hptio.save(tree, f"{repo}/snapshots/{commit}/", format="safetensors")
        (repo / "refs").mkdir(exist_ok=True)
        (repo / "refs/main").write_text(commit)

    publish_commit("a" * 40, model())
    for name in "hf://org/base", "hf://org/base/model.safetensors":
        hptio.save(model(), tmp_path / "x.hpt", base=name)
        assert summarise(tmp_path / "x.hpt")["base"] == name.replace("base", "base@" + "a" * 40)
    publish_commit("b" * 40, model(seed=1))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    for call in "repo_info", "hf_hub_download", "get_hf_file_metadata", "list_repo_files":
        monkeypatch.setattr(f"huggingface_hub.HfApi.{call}", lambda *a, **k: pytest.fail("asked"))
    assert_same(hptio.load(tmp_path / "x.hpt"), model())
    (repo / "snapshots" / ("a" * 40)).rename(tmp_path / "gone")
    with pytest.raises(BaseMismatchError, match=r"hf://org/base@a{40}.*Hub's cache"):
        hptio.load(tmp_path / "x.hpt")
