"""10,000 flipped bits and 1,000 truncations, times HPTIO_FAULT_SCALE, and what can be rescued."""

import io
import json
import os
import random
import warnings
from collections import Counter, namedtuple
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from click.testing import CliRunner

import hptio
from hptio import BaseMismatchError, CorruptError, FormatError, HptioError, HptioWarning, LimitError
from hptio.cli import main
from hptio.compress.codecs import Codec
from tests.support import assert_same, bits, flip_bits, saved, weights
from tests.support.descriptors import open_count
from tests.support.faults import SCALE
from tests.support.victims import VICTIMS, chunks_of

FLIPS, CUTS = (-(-total * SCALE // len(VICTIMS)) for total in (10_000, 1000))


@pytest.fixture(params=VICTIMS)
def victim(request, tmp_path):
    return VICTIMS[request.param](tmp_path)


def by_load(victim, lost, **options):
    try:
        assert_same(hptio.load(victim.src, threads=1, **options), victim.tree)
    except HptioError:
        assert lost != set()
    else:
        assert not lost


def by_mmap(victim, lost):
    by_load(victim, lost, mmap=True)


def by_slices(victim, lost):
    """Each slice touches every chunk of its tensor, and takes the whole of none."""
    try:
        checkpoint = hptio.open(victim.src)
    except HptioError:
        assert lost != set()
        return
    failed = set()
    with checkpoint:
        assert list(checkpoint) == list(victim.tree)
        for name, array in victim.tree.items():
            assert checkpoint[name].shape == array.shape
            try:
                assert_same(checkpoint[name][..., ::-3], array[..., ::-3])
            except HptioError:
                failed.add(name)
    assert lost is None or failed == lost


def named_by_verify(victim):
    """None where the checkpoint does not open."""
    try:
        hptio.verify(victim.src, threads=1)
    except CorruptError as error:
        return set(error.tensors) or None
    except (FormatError, LimitError, BaseMismatchError):
        return None
    return set()


def by_rescue(victim, lost):
    named, out = named_by_verify(victim), io.BytesIO()
    assert lost is None or named == lost
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            hptio.convert(victim.src, out, skip_damaged=True, compress="none", threads=1)
        except HptioError:
            assert named in (None, set(victim.tree))
            return
    report = "".join(str(each.message) for each in caught)
    if "their names are unknown" in report:  # An index is lost, and the records stood in for it.
        found = hptio.load(out.getvalue())
        assert found.keys() >= victim.tree.keys() - (victim.tree.keys() if named is None else named)
        assert_same(found, {name: victim.tree[name] for name in found})
        return
    # Of a base that is cut short, the whole tensors still serve.
    named -= hptio.load(out.getvalue()).keys()
    assert all(repr(name) in report for name in named)
    # A flip in an index of shards leaves a tensor's true name unlisted.
    named |= {name for name in victim.tree if f"unlisted {name!r}" in report}
    rest = {name: array for name, array in victim.tree.items() if name not in named}
    assert_same(hptio.load(out.getvalue()), rest)


WAYS = [by_load, by_mmap, by_slices, by_rescue]


@contextmanager
def flipped(path, at, bit=0):
    with open(path, "r+b", buffering=0) as file:
        flip_bits(file, at, 1 << bit)
        yield
        flip_bits(file, at, 1 << bit)


@pytest.mark.filterwarnings("ignore::hptio.HptioWarning")
def test_flipped_bits(victim):
    """Half fall anywhere, and half in a region picked first, which favours the small ones."""
    rng, descriptors = random.Random(0), open_count()
    for round in range(FLIPS):
        target = rng.choice(victim.targets)
        regions = [region[:2] for region in target.regions if region[0] < region[1]]
        at = rng.randrange(*rng.choice([rng.choice(regions), (0, target.path.stat().st_size)]))
        with flipped(target.path, at, rng.randrange(8)):
            WAYS[round % len(WAYS)](victim, target.lost_with(at))
    by_load(victim, set())
    assert open_count() <= descriptors


def test_truncations(victim):
    rng = random.Random(0)
    for round in range(CUTS):
        target = rng.choice(victim.targets)
        data = target.path.read_bytes()
        whole = len(data.rstrip() if target.path.suffix == ".json" else data)
        size = rng.choice([rng.randrange(whole), rng.randrange(40), whole - 1 - rng.randrange(40)])
        os.truncate(target.path, size)
        with pytest.raises(HptioError):
            hptio.load(victim.src)
        # A base with less than its magic is not known for a damaged one.
        known = size > 8 or not target.path.name.startswith("base")
        WAYS[1 + round % 3](victim, target.held if known else None)
        with open(target.path, "ab") as file:
            file.write(data[size:])


def test_the_victims_have_every_codec(tmp_path):
    codecs = Counter()
    for name, make in VICTIMS.items():
        (tmp_path / name).mkdir()
        for path in (target.path for target in make(tmp_path / name).targets):
            codecs.update(chunk[2] for chunk in (chunks_of(path) if path.suffix == ".hpt" else ()))
    # Only packed files have the other two, and the tests of those flip their bits.
    assert set(codecs) == set(Codec) - {Codec.shared, Codec.quantised}
    path = tmp_path / "modelled" / "x.hpt"
    start = next(chunks_of(path))[3]
    assert path.read_bytes()[start] == 32 + 2  # The form with a model, and the width.


def test_no_bit_of_an_index_of_shards_hides_a_tensor(tmp_path):
    tree = {"w0": weights(9), "w1": weights(9, seed=1)}
    hptio.save(tree, tmp_path, max_shard_size=40)
    index = tmp_path / "model.hpt.index.json"
    for at in range(index.read_bytes().index(b"weight_map"), index.stat().st_size):
        for bit in range(8):
            with flipped(index, at, bit), suppress(HptioError):
                assert_same(hptio.load(tmp_path), tree)


@pytest.mark.parametrize("kind", ["shards", "sharded delta", "ranks"])
def test_a_missing_file_costs_only_its_tensors(tmp_path, kind):
    victim = VICTIMS[kind](tmp_path)
    target = victim.targets[1]
    target.path.unlink()
    by_rescue(victim, target.held)
    with pytest.raises(CorruptError, match=target.path.name):
        hptio.verify(victim.src)


def misnamed(path):
    path.write_bytes(path.read_bytes().replace(b'"b"', b'"f"', 1))


@pytest.mark.parametrize("fault", [os.unlink, lambda path: os.truncate(path, 100), misnamed])
def test_the_command_line_rescues_other_shards_and_deltas_over_them(tmp_path, monkeypatch, fault):
    monkeypatch.chdir(tmp_path)
    tree = {name: weights(200, seed=seed) for seed, name in enumerate("abc")}
    hptio.save(tree, "base", format="safetensors", max_shard_size=800)
    hptio.save(tree, "delta.hpt", base="base")
    fault(tmp_path / "base/model-00002-of-00003.safetensors")
    for src in ("base", "delta.hpt"):
        result = CliRunner().invoke(main, ["verify", "--json", src])
        assert (result.exit_code, json.loads(result.output)["damaged"]) == (1, ["b"])
        result = CliRunner().invoke(main, ["convert", "--skip-damaged", "--force", src, "out.npz"])
        assert result.exit_code == 0 and "model-00002-of-00003" in result.output
        assert_same(dict(np.load("out.npz")), {"a": tree["a"], "c": tree["c"]})


def test_a_missing_base_is_no_damage_to_skip(tmp_path):
    victim = VICTIMS["delta over hpt"](tmp_path)
    (tmp_path / "base.hpt").unlink()
    with pytest.raises(BaseMismatchError, match="cannot be opened"):
        hptio.convert(victim.src, victim.src, skip_damaged=True, force=True)


def spoiled(tree, tensor):
    data = bytearray(saved(tree, compress="none"))
    data[data.index(bits(tensor)[2])] ^= 1
    return data


def rescued(data, **options):
    with pytest.warns(HptioWarning, match="left out"):
        hptio.convert(data, out := io.BytesIO(), skip_damaged=True, **options)
    return hptio.load(out.getvalue())


def test_a_rescue_shifts_no_position():
    bad, good = weights(9), weights(9, seed=1)
    pair = namedtuple("Pair", "first second")(bad, good)
    tree = {"bad": bad, "list": [bad, good], "pair": pair, "none": None}
    expected = {"list": [None, good], "pair": (None, good), "none": None}
    assert_same(rescued(spoiled(tree, bad)), expected)


def test_a_weight_goes_with_its_damaged_scale():
    tree = {"w": weights(9, "float8_e4m3fn"), "w_scale": weights(1), "bias": weights(9, seed=1)}
    assert list(rescued(spoiled(tree, tree["w_scale"]), dequantize=True)) == ["bias"]


def test_a_rescue_of_nothing_is_an_error():
    with pytest.raises(CorruptError):
        hptio.convert(spoiled(weights(9), weights(9)), io.BytesIO(), skip_damaged=True)
