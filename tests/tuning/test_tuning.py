import dataclasses
import io
import json
import os
import threading
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import hptio
from hptio import Anchor, AutotuneKey, Compress
from hptio.cli import main
from hptio.commands import tune
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from hptio.tuning import (
    Gathers,
    LoadThreads,
    ReadSize,
    SaveThreads,
    cpu_name,
    read_cache,
    temporary_tuning,
    tuned_value,
    use_tuned_values,
)
from tests.support import assert_same, run_python, weights

MIB = 1 << 20
READ_SIZE = ReadSize(16 * MIB, 2)


@dataclass(frozen=True)
class Matmul(AutotuneKey):
    rows: Annotated[int, Anchor(maximum=1000)]
    inner_size: "Annotated[int, Anchor(base=10, minimum=50)]"
    batch: int


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HPTIO_CACHE", str(tmp_path))
    with temporary_tuning({}):
        yield tmp_path / "tuning.json"


@pytest.fixture
def many_cpus(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)


@pytest.fixture
def threads_used(monkeypatch):
    used, leave = [], Workers.__exit__
    monkeypatch.setattr(
        Workers, "__exit__", lambda self, *error: used.append(self.threads) or leave(self, *error)
    )
    return used


@given(st.integers(2, 50), st.integers(1, 80))
def test_anchoring_is_exact(base, exponent):
    anchor, power = Anchor(base=base), base**exponent
    assert anchor(power) == anchor(power // base + 1) == power
    assert anchor(power + 1) == power * base


def test_a_size_is_rounded_then_capped_then_raised():
    assert [Anchor()(size) for size in (0, 1, 3, np.int64(2**62 + 1))] == [1, 1, 4, 2**63]
    assert Anchor(maximum=100)(70) == 100
    assert Anchor(minimum=100)(3) == 100
    assert Anchor(maximum=10, minimum=20)(500) == 20


def test_what_is_no_size_or_base_is_refused():
    with pytest.raises(ValueError, match="base"):
        Anchor(base=1)
    with pytest.raises(ValueError, match="negative"):
        Matmul(-1, 1, 1)
    with pytest.raises(TypeError):
        Matmul(1.5, 1, 1)


def test_a_key_is_frozen_anchored_and_printed():
    key = Matmul(300, 7, 3)
    assert {key, Matmul(512, 10, 3)} == {key} != {Matmul(300, 7, 4)}
    assert str(key) == "Matmul - Rows: 512, InnerSize: 50, Batch: 3"
    with pytest.raises(dataclasses.FrozenInstanceError):
        key.rows = 1


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ([0.9] * 9, True),
        ([0.9] * 8 + [2], True),
        ([0.5] * 7 + [1, 1], False),
        ([0.97] * 9, False),
    ],
)
def test_only_a_clear_winner_replaces_the_default(times, winner):
    assert tune.pick_winner(Gathers(), {False: [1] * 9, True: times}).winner is winner


def test_tune_keeps_its_winners_beside_those_of_other_machines(cache, monkeypatch):
    monkeypatch.setattr(tune, "JOB_SIZES", (4 * MIB,))
    monkeypatch.setattr(tune, "_SAMPLE_BYTES", 1)
    cache.write_text(json.dumps({"another": {"Gathers": True}}))
    result = json.loads(CliRunner().invoke(main, ["tune", "--json"]).stdout)
    found = {outcome["key"]: outcome["winner"] for outcome in result["outcomes"]}
    assert any(key.startswith("ReadSize - Bytes: 4194304") for key in found)
    assert json.loads(cache.read_text()) == {"another": {"Gathers": True}, cpu_name(): found}
    cache.write_text("damaged")
    text = CliRunner().invoke(main, ["tune"]).stdout
    assert all(key in text for key in found) and read_cache()[cpu_name()].keys() == found.keys()


def test_tune_says_at_once_that_it_cannot_keep_anything(cache, monkeypatch):
    cache.touch()
    monkeypatch.setenv("HPTIO_CACHE", str(cache / "below a file"))
    monkeypatch.delattr(tune, "_cpu_trials")
    result = CliRunner().invoke(main, ["tune"])
    assert result.exit_code == 2 and "below a file" in result.stderr


@pytest.mark.parametrize(("cpu", "expected"), [(cpu_name(), "[True] 2"), ("another", "[False] 8")])
def test_a_new_process_takes_up_the_winners_of_its_processor(cache, cpu, expected):
    cache.write_text(json.dumps({cpu: {"Gathers": True, str(READ_SIZE): 2 * MIB}}))
    code = """
from hptio.runtime import _core
calls = []
_core.use_gathers = calls.append
from hptio import load
print(calls, end=" ")
from hptio.tuning import ReadSize, tuned_value
print(tuned_value(ReadSize(10**7, 2)) >> 20)
"""
    assert run_python(code, check=True).stdout.strip() == expected


def holding(value):
    return json.dumps({cpu_name(): {str(READ_SIZE): value}}).encode()


@pytest.mark.parametrize(
    "content",
    [
        *(b"", b"\xff\0", b"[]", b"[" * 100_000, b"1" * 10_000, holding(2 * MIB)[:-3]),
        json.dumps({cpu_name(): [1]}).encode(),
        *map(holding, [0, -1, 10**30, "2097152", None, True, [], float("nan")]),
    ],
    ids=lambda content: repr(content[-12:]),
)
def test_a_damaged_or_absurd_cache_gives_the_defaults(cache, content):
    cache.write_bytes(content)
    use_tuned_values(read_cache().get(cpu_name(), {}))
    assert tuned_value(READ_SIZE) == 8 * MIB


@pytest.mark.parametrize(
    "make", [os.mkdir, lambda path: os.mkfifo(path), lambda path: os.symlink(path, path)]
)
def test_a_cache_that_is_no_file_is_passed_over(cache, make):
    make(cache)
    assert read_cache() == {}


def test_ordinary_calls_write_no_cache(cache, path):
    hptio.save({"x": weights(1000, "float32")}, path)
    hptio.load(path)
    assert os.listdir(cache.parent) == [path.name]


@pytest.mark.posix("system")
def test_threads_are_the_callers_or_the_winners_within_the_affinity(path, many_cpus, threads_used):
    tree = {"x": weights(MIB, "float32")}
    keys = SaveThreads(4 * MIB, "auto", 1, 64), LoadThreads(4 * MIB, "auto", 1, 64)
    # A winner beyond the affinity is void, and a save then takes what the memory budget allows.
    for winner, asked, expected in [(4, None, [4, 4]), (4, 9, [9, 9]), (128, None, [53, 64])]:
        threads_used.clear()
        with temporary_tuning(dict.fromkeys(map(str, keys), winner)):
            hptio.save(tree, path, threads=asked)
            hptio.load(path, threads=asked)
        assert threads_used == expected


def test_costly_saves_start_the_threads_that_the_budget_allows(path, many_cpus):
    tensor = weights(4 * MIB, "float32")
    before = threading.active_count()
    with hptio.Writer(path) as writer:
        writer.add("quick", tensor)
        writer.add("thorough", tensor, Compress(level=9))
        assert 1 < threading.active_count() - before <= 10
    assert_same(hptio.load(path), {"quick": tensor, "thorough": tensor})


@pytest.mark.parametrize("read_size", READ_SIZE.candidates)
def test_a_load_reads_by_the_winning_size(path, read_size, monkeypatch):
    tree = {"x": weights(4 * MIB, "float32")}
    hptio.save(tree, path)
    sizes, fetching = [], _core.Fetching
    monkeypatch.setattr(_core, "Fetching", lambda *args: sizes.append(args[1]) or fetching(*args))
    with temporary_tuning({str(READ_SIZE): read_size}):
        assert_same(hptio.load(path, threads=2), tree)
    assert sizes == [read_size]


@pytest.mark.parametrize("level", [1, 9])
@pytest.mark.parametrize("is_delta", [False, True])
def test_tuning_never_changes_a_files_bytes(path, level, is_delta, many_cpus):
    values = weights(2 * MIB, "bfloat16").reshape(-1, 512)
    hptio.save({"x": values}, path)
    tree, base = {"x": (values * 1.02).astype(values.dtype)}, path if is_delta else None
    key, files = SaveThreads(4 * MIB, "auto", level, 64), set()
    for gathers, threads in [(False, 64), (True, 64), (True, 1), (False, 2)]:
        with temporary_tuning({"Gathers": gathers, str(key): threads}):
            hptio.save(tree, file := io.BytesIO(), compress=Compress(level=level), base=base)
            assert_same(hptio.load(file.getvalue(), base=base), tree)
        files.add(file.getvalue())
    assert len(files) == 1
