"""Which objects a file is stored over."""

import itertools
import random
import shutil
import sqlite3

import numpy as np
import pytest

import hptio
from hptio.runtime import limits
from hptio.store import catalogue, objects
from tests.support.families import bases_by_name, depths, model, store, tuned, write  # noqa: F401
from tests.support.faults import SCALE
from tests.support.folders import snapshot

# ruff: noqa: F811


def stored_bytes(store):
    return sum(member.stored_bytes for member in store.list())


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("family"), model(shape=(256, 256))
    write(folder / "base.safetensors", base)
    write(folder / "tuned.safetensors", chat := tuned(base, 1))
    write(folder / "tuned.bin", {f"module.{name}": w for name, w in chat.items()})
    write(folder / "wide.safetensors", {name: w.astype(np.float32) for name, w in chat.items()})
    for kind in ("F16", "Q8_0", "Q4_0"):
        write(folder / f"{kind}.gguf", chat, kind)
    return folder


@pytest.mark.parametrize("seed", [None, *range(3 * SCALE)])
def test_a_family_takes_the_room_of_its_base_and_delta_in_any_order(family, store, tmp_path, seed):
    base, models = family / "base.safetensors", shutil.copytree(family, tmp_path / "models")
    least = hptio.pack(base, tmp_path, dry_run=True).stored_bytes
    least += hptio.pack(family / "tuned.safetensors", tmp_path, base=base).stored_bytes
    before, files = snapshot(models), sorted(models.iterdir())
    for path in [models] if seed is None else random.Random(seed).sample(files, len(files)):
        store.add(path)
        assert max(depths(store)) <= 3
    assert stored_bytes(store) < 1.04 * least
    # The sources have taken the copies over.
    assert not [b for bases in bases_by_name(store).values() for b in bases if "gguf" in b]
    store.restore(models)
    assert snapshot(models) == before


def test_one_call_stores_no_file_twice(family, store, tmp_path, monkeypatch):
    calls, write_packed = [], objects.write_packed
    monkeypatch.setattr(
        objects, "write_packed", lambda *a, **k: calls.append(1) or write_packed(*a, **k)
    )
    assert len(store.add(shutil.copytree(family, tmp_path / "models")).files) == len(calls) == 7


@pytest.mark.parametrize("order", list(itertools.permutations(["base", "a", "b"])), ids="-".join)
def test_a_base_and_two_fine_tunes(store, tmp_path, order):
    tensors = {"base": (base := model()), "a": tuned(base, 1), "b": tuned(base, 2)}
    for name in order:
        store.add(write(tmp_path / name, tensors[name], format="safetensors"))
    found = bases_by_name(store)
    assert "a" not in found["b"] and "b" not in found["a"]
    assert sum(map(len, found.values())) == 2
    if order[-1] == "base":
        assert found == {"base": [], "a": ["base"], "b": ["base"]}


def test_the_copies_of_a_slight_fine_tune_lie_over_it(store, tmp_path):
    """Quantising moves the weights much farther than these fine-tunes did."""
    tensors = {"base": (base := model(count=16))} | {n: tuned(base, ord(n), 0.01) for n in "abc"}
    for name, each in tensors.items():
        write(tmp_path / f"models/{name}.safetensors", each)
        write(tmp_path / f"models/{name}.gguf", each, "Q4_0")
    store.add(tmp_path / "models")
    found = bases_by_name(store)
    assert all(found[f"{name}.gguf"] == [f"{name}.safetensors"] for name in tensors)


def test_a_long_run_keeps_its_chains_short_and_leaves_room_for_copies(store, tmp_path):
    tensors = model()
    for step in range(8):
        store.add(write(tmp_path / f"{step}.safetensors", tensors := tuned(tensors, step)))
    assert max(depths(store)) == 2 and depths(store).count(0) == 1
    store.add(write(tmp_path / "last.gguf", tensors, "Q8_0"))
    assert bases_by_name(store)["last.gguf"] == ["7.safetensors"]


@pytest.mark.parametrize("is_first", [False, True])
def test_a_file_lies_over_all_the_shards_of_its_source(store, tmp_path, is_first):
    tensors = model(count=6)
    hptio.save(tensors, f"{tmp_path}/shards/", format="safetensors", max_shard_size=70_000)
    paths = [write(tmp_path / "all.gguf", tensors, "Q8_0"), tmp_path / "shards"]
    for path in paths if is_first else reversed(paths):
        store.add(path)
    (copy,) = (member for member in store.list() if member.name.endswith(".gguf"))
    assert len(copy.bases) == 3 and copy.stored_bytes < 0.05 * copy.source_bytes


def test_no_object_needs_more_files_than_a_reader_opens(store, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "BASES", limits.BASES._replace(most=5))
    base = model(count=4)
    store.add(write(tmp_path / "all.gguf", chat := tuned(base, 1), "Q8_0"))
    for name, tensors in (("chat", chat), ("base", base), ("other", tuned(base, 2))):
        hptio.save(tensors, f"{tmp_path}/{name}/", format="safetensors", max_shard_size=40_000)
        store.add(tmp_path / name)
        store.verify()


def test_a_copy_with_transposed_matrices_is_found_by_the_others(store, tmp_path):
    tensors = model()
    turned = {name: w if name == "w0" else w.T.copy() for name, w in tensors.items()}
    store.add(write(tmp_path / "turned.gguf", turned, "F16"))
    store.add(write(tmp_path / "source.safetensors", tensors))
    assert bases_by_name(store) == {"source.safetensors": [], "turned.gguf": ["source.safetensors"]}


def test_a_cast_finds_its_source_among_more_fine_tunes_than_are_ranked(
    store, tmp_path, monkeypatch
):
    monkeypatch.setattr(catalogue, "_MAX_PER_KEY", 3)
    monkeypatch.setattr(catalogue, "_MAX_RELATIVES", 3)
    base = model(shape=(16, 256))
    for seed in range(7):
        tensors = tuned(base, seed, 0.01 * bool(seed)) | {"w0": base["w0"]}
        store.add(write(tmp_path / f"{seed}.safetensors", tensors))
    store.add(write(tmp_path / "cast.gguf", hptio.load(tmp_path / "1.safetensors"), "F16"))
    assert "1.safetensors" in bases_by_name(store)["cast.gguf"]


def test_strangers_and_odd_values_stand_alone(store, tmp_path):
    odd = np.tile(np.array([np.nan, np.inf, 3e38, -3e38, 1e-45, 0, -0.0, 1], np.float32), 64)
    contents = [model(1), model(2), {"w": odd}, {"w": np.zeros(999)}, {"w": np.arange(3)}]
    for number, tensors in enumerate(contents):
        write(tmp_path / f"models/{number}.safetensors", tensors)
    assert [file.bases for file in store.add(tmp_path / "models").files] == [[]] * 5


@pytest.mark.parametrize("is_family", [False, True])
def test_the_work_for_one_more_does_not_grow_with_the_store(
    store, tmp_path, monkeypatch, is_family
):
    """Counted in the steps of SQLite's machine, since no test is timed."""
    steps, connect, base = [], sqlite3.connect, model(count=2, shape=(4, 256))

    def counting(*args, **options):
        database = connect(*args, **options)
        database.execute("PRAGMA synchronous = OFF")
        database.set_progress_handler(lambda: steps.append(steps.pop() + 1), 1)
        return database

    monkeypatch.setattr(sqlite3, "connect", counting)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr(catalogue, "_MAX_PER_KEY", 4)
    monkeypatch.setattr(catalogue, "_MAX_RELATIVES", 4)
    for seed in range(60):
        steps.append(0)
        tensors = tuned(base, seed, 0.01 * bool(seed)) if is_family else model(seed, 2, (4, 256))
        store.add(write(tmp_path / f"{seed}.safetensors", tensors))
    assert np.median(steps[50:]) < 1.2 * np.median(steps[10:20])
    assert depths(store).count(0) == (1 if is_family else 60)
