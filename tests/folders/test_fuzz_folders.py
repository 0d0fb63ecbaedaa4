"""Like test_fuzz.py, for what ties files together: a delta's base, a manifest, a JSON index."""

import copy
import json
from contextlib import suppress

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hptio
from hptio import DType, HptioError
from tests.folders.test_ranks_format import write_folder, write_manifest
from tests.formats.test_fuzz import ROUNDS, survives
from tests.support import assert_same, index_of, mutation
from tests.support.excessive import with_packed_index
from tests.support.victims import VICTIMS

fuzz = settings(max_examples=2 * ROUNDS)
PATHS = ["", ".", "..", "/", "x" * 300, "a\0b", mutation.ESCAPES, "w0", "w1", "w3"]


def right_or_refused(victim):
    survives(victim.src)
    with suppress(HptioError):
        for name, array in hptio.load(victim.src).items():
            assert_same(array, victim.tree[name])


@pytest.fixture(scope="module")
def delta(tmp_path_factory):
    victim = VICTIMS["delta over safetensors"](tmp_path_factory.mktemp("delta"))
    return victim, victim.src.read_bytes()


@fuzz
@given(data=st.data())
def test_the_base_entry(delta, data):
    victim, original = delta
    offset, index = index_of(original)
    part = {"base": index.pop("base")}
    mutation.in_values(data.draw, part, [*PATHS, "tuned.hpt", "base.safetensors/x", "tuned.hpt/"])
    victim.src.write_bytes(with_packed_index(original[:offset], msgpack.packb(index | part)))
    right_or_refused(victim)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, write_folder(folder)


@fuzz
@given(data=st.data())
def test_the_manifest(ranks, data):
    folder, fields = ranks[0], copy.deepcopy(ranks[1])
    mutation.in_values(data.draw, fields, [*map(str, DType), "torch", "list", ["tensor", 0], b""])
    write_manifest(folder, fields)
    survives(folder)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    victim = VICTIMS["shards"](tmp_path_factory.mktemp("shards"))
    (victim.src / "folder").mkdir()
    return victim, victim.targets[-1].path.read_bytes()


@pytest.mark.filterwarnings("ignore::hptio.HptioWarning")  # A stale index is passed over.
@fuzz
@given(data=st.data())
def test_the_index_of_shards(shards, data):
    victim, text = shards
    if data.draw(st.booleans()):
        text = mutation.in_bytes(data.draw, text)
    else:
        index, names = json.loads(text), [target.path.name for target in victim.targets]
        mutation.in_values(data.draw, index, [*PATHS, *names, "folder", f"{names[0]}/x", "\ud800"])
        text = json.dumps(index).encode()
    victim.targets[-1].path.write_bytes(text)
    right_or_refused(victim)
