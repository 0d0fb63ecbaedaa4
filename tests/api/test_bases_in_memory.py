"""`base=` as a module or a tree of tensors, and `load_into` as a patch of that very memory."""

import copy
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import hptio
from hptio import BaseMismatchError, CorruptError
from tests.support import MIB, assert_same, index_of, noise, saved, weights
from tests.support.steps import SPARSE, codecs_in, stepped
from tests.support.victims import chunks_of


def versions():
    """With sparse, dense, unchanged and unrelated chunks, also within one tensor."""
    old = {
        "large": weights((2100, 1000), "bfloat16"),
        "dense": weights((300, 40), seed=1),
        "frozen": weights(900, seed=2),
        "scalar": np.array(1.5),
        "empty": np.ones((0, 2)),
        "last": weights((100, 200), "float16", seed=3),
    }
    new = copy.deepcopy(old)
    new["large"][:1100] = stepped(old["large"][:1100])
    new["large"][2095:] = 0
    new["dense"] = stepped(old["dense"], size=1e-4)
    new["scalar"] = np.array(2.5)
    new["last"] = stepped(old["last"], size=5e-7)
    return old, new


OLD, NEW = versions()
DELTA = saved(NEW, base=OLD)


def network(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Embedding(300, 64), torch.nn.Linear(64, 64), torch.nn.Linear(64, 300, bias=False)
    )
    model[2].weight = model[0].weight
    return model.bfloat16()


def trained(model):
    model = copy.deepcopy(model)
    model(torch.arange(9)).float().square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def test_a_base_in_memory_gives_the_same_chunks_as_its_file(tmp_path):
    hptio.save(OLD, tmp_path / "old.safetensors")
    other = saved(NEW, base=tmp_path / "old.safetensors")
    assert index_of(DELTA)[1]["chunks"] == index_of(other)[1]["chunks"]
    assert codecs_in(DELTA) >= {6, 7, SPARSE}
    assert_same(hptio.load(DELTA, base=tmp_path / "old.safetensors"), NEW)
    assert_same(hptio.load(other, base=OLD), NEW)
    with pytest.raises(BaseMismatchError, match="over 'tensors in memory'"):
        hptio.load(DELTA)


def test_modules_records_and_other_frameworks_are_named_as_a_save_names_them():
    import jax

    @dataclass
    class State:
        model: object
        more: list
        hook: object = None

    old, array = network(0), jax.numpy.ones(900)
    state = State(trained(old).state_dict(), [{3: array}])
    data = saved(state, base=State(old, [{3: np.ones(900, np.float32)}], print))
    assert len(data) < len(saved(state)) / 2
    found = hptio.load(data, base={"model": old.state_dict(), "more.0.3": array})
    torch.testing.assert_close(found["model"], state.model, rtol=0, atol=0)
    with pytest.raises(hptio.SchemaError, match=r"'weight' cannot be a base: .*meta"):
        saved(state, base=torch.nn.Linear(2, 2, device="meta"))
    with pytest.raises(TypeError, match="found int"):
        saved(state, base=7)


def test_every_call_takes_one(tmp_path):
    old, new = {"last": OLD["last"]}, {"last": NEW["last"]}
    whole, delta, out = (tmp_path / name for name in ("new.safetensors", "delta.hpt", "out.hpt"))
    hptio.save(new, whole)
    with hptio.Writer(delta, base=old) as writer:
        writer.add("last", new["last"])
    hptio.convert(whole, out, base=old)
    hptio.pack(whole, packed := tmp_path / "packed.safetensors.hpt", base=old)
    for path in (delta, out, packed):
        assert SPARSE in codecs_in(path.read_bytes())
        assert hptio.verify(path, base=old).tensors == 1
        assert not hptio.diff(path, whole, base=old).tensors
    hptio.unpack(packed, again := tmp_path / "again.safetensors", base=old)
    assert again.read_bytes() == whole.read_bytes()
    hptio.convert(delta, out, source_base=old, force=True)
    assert_same(hptio.load(out), new)
    hptio.merge([delta, whole], out, base=old, force=True)
    assert_same(hptio.load(out), new)


def test_an_open_checkpoint_is_a_base_that_stays_open_and_is_not_replaced(path):
    hptio.save(OLD, path)
    with hptio.open(path) as base:
        assert_same(hptio.load(saved(NEW, base=base), base=base), NEW)
        with pytest.raises(hptio.FormatError, match="needs as its base"):
            hptio.save(NEW, path, base=base)


def test_a_background_save_copies_its_base(path):
    old = copy.deepcopy(OLD)
    saving = hptio.save_async(NEW, path, base=old)
    for tensor in old.values():
        tensor[...] = 0
    saving.result()
    assert path.read_bytes() == DELTA


def test_a_base_that_was_never_copied_is_warned_of():
    model = network(0)
    with pytest.warns(hptio.HptioWarning, match="the very tensors"):
        saved(model.state_dict(), base=model)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("is_file", [False, True])
def test_a_patch_changes_the_target_in_place_and_only_once(path, is_file, threads):
    path.write_bytes(DELTA)
    src, target = path if is_file else DELTA, copy.deepcopy(OLD)
    hptio.load_into(target, src, base=target, threads=threads)
    assert_same(target, NEW)
    with pytest.raises(BaseMismatchError):
        hptio.load_into(target, src, base=target, threads=threads)
    assert_same(target, NEW)


def test_a_patch_does_not_copy_its_base(monkeypatch):
    from hptio.checkpoint.in_memory import MemoryTensor

    target = copy.deepcopy(OLD)
    monkeypatch.delattr(MemoryTensor, "read_into")
    hptio.load_into(target, DELTA, base=target)
    assert_same(target, NEW)


def test_a_module_is_patched_with_its_ties():
    model = network(0)
    new, tokens = trained(model), torch.arange(300)
    delta = saved(new.state_dict(), base=model)
    loss = model(tokens).sum()
    hptio.load_into(model, delta, base=model)
    assert torch.equal(model(tokens), new(tokens)) and model[2].weight is model[0].weight
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("name", "at"), [("large", 0), ("large", 2_000_000), ("frozen", 899), ("last", -1)]
)
def test_one_wrong_bit_in_the_base_leaves_all_as_it_was(name, at, verify):
    target = copy.deepcopy(OLD)
    target[name].reshape(-1)[at:].view(np.uint8)[0] ^= 1
    before = copy.deepcopy(target)
    with pytest.raises(BaseMismatchError, match=name):
        hptio.load_into(target, DELTA, base=target, verify=verify)
    assert_same(target, before)


def test_damage_to_any_chunk_of_the_delta_leaves_all_as_it_was(path):
    path.write_bytes(DELTA)
    target = copy.deepcopy(OLD)
    for *_, start, end in chunks_of(path):
        if end > start:
            data = bytearray(DELTA)
            data[end - 1] ^= 1
            with pytest.raises(CorruptError):
                hptio.load_into(target, bytes(data), base=target)
    assert_same(target, OLD)


@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.view("u2").byteswap().view(">f2"),
    ],
)
def test_a_target_of_any_layout_is_patched(view):
    old = weights((1100, 1000), "float16")
    new, target = stepped(old, size=5e-7), view(old)
    hptio.load_into(target, saved(new, base=old), base=target)
    assert np.array_equal(target, new)


def test_memory_that_one_tensor_changes_and_another_needs_is_read_first():
    a, b = (weights(600_000, "bfloat16", seed) for seed in range(2))
    new = {"a": stepped(a), "b": stepped(b)}
    swapped = {"a": b.copy(), "b": a.copy()}
    base = {"a": swapped["b"], "b": swapped["a"]}
    hptio.load_into(swapped, saved(new, base={"a": a, "b": b}), base=base, threads=1)
    assert_same(swapped, new)

    tied, untied = dict.fromkeys("ab", new["a"]), {"a": a.copy(), "b": b.copy()}
    hptio.load_into(untied, saved(tied, base={"a": a}), base=untied, threads=1)
    assert_same(untied, tied)

    both = np.concatenate([a, noise((5,), "bfloat16")])
    hptio.load_into(both[5:], saved(new["a"], base=a), base=both[:-5], threads=1)
    assert_same(both[5:], new["a"])


def test_a_worker_that_is_two_steps_behind_catches_up():
    target, newest = copy.deepcopy(OLD), NEW | {"large": stepped(NEW["large"], seed=1)}
    with hptio.open(DELTA, base=target) as between:
        hptio.load_into(target, saved(newest, base=NEW), base=between)
    assert_same(target, newest)


def test_shards_are_all_checked_before_any_is_applied(tmp_path):
    hptio.save(NEW, tmp_path / "delta", base=OLD, max_shard_size=MIB)
    target = copy.deepcopy(OLD)
    target["last"][-1, -1] = 7
    with pytest.raises(BaseMismatchError):
        hptio.load_into(target, tmp_path / "delta", base=target)
    target["last"][-1, -1] = OLD["last"][-1, -1]
    hptio.load_into(target, tmp_path / "delta", base=target)
    assert_same(target, NEW)
