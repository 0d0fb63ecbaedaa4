"""`CheckpointManager`: deltas, the best steps, rollbacks, and one writer."""

import gc
import os
import signal

import fsspec
import numpy as np
import pytest

import hptio
from hptio import CheckpointManager, HptioError
from hptio.storage.folder import LocalFolder
from tests.support import assert_same
from tests.support.faults import fork, wait
from tests.support.steps import base_of, damage, file_of, state_at


def filled(folder, steps, **options):
    with CheckpointManager(folder, **options) as manager:
        for step in steps:
            manager.save(step, state_at(step))
    return manager


def bases(folder):
    return {step: base_of(file_of(folder, step)) for step in CheckpointManager(folder).steps()}


def test_steps_between_full_ones_are_deltas_and_their_bases_stay(tmp_path):
    manager = filled(tmp_path, range(7), keep=2, full_every=3)
    assert bases(tmp_path) == {3: None, 4: 3, 5: 4, 6: None}
    assert file_of(tmp_path, 5).stat().st_size < file_of(tmp_path, 3).stat().st_size / 2
    assert_same(manager.restore(5), state_at(5))
    assert_same(hptio.load(file_of(tmp_path, 5)), state_at(5))
    filled(tmp_path, [7], keep=2, full_every=3)
    assert bases(tmp_path) == {6: None, 7: 6}


def test_no_chain_is_longer_than_a_load_allows(tmp_path):
    with CheckpointManager(tmp_path, keep=None, full_every=1000) as manager:
        for step in range(65):
            manager.save(step, np.ones(9))
    assert [step for step, base in bases(tmp_path).items() if base is None] == [0, 64]
    assert_same(manager.restore(63), np.ones(9))


@pytest.mark.parametrize("kind", ["file", "url", "memory"])
def test_steps_over_a_fixed_base(tmp_path, kind):
    base = {"file": tmp_path / "base.hpt", "url": f"memory://{tmp_path}/base.hpt"}.get(kind)
    if base:
        hptio.save(state_at(0), base)
    folder, given = tmp_path / "run", base or state_at(0)
    with CheckpointManager(folder, keep=1, full_every=3, base=given) as manager:
        if not base:
            given["frozen"][:] = 0
        for step in range(1, 7):
            manager.save(step, state_at(step))
    assert manager.steps() == [4, 5, 6]
    assert all(path.stat().st_size < state_at(0)["frozen"].nbytes / 2 for path in folder.iterdir())
    assert_same(manager.restore(), state_at(6))
    assert_same(CheckpointManager(folder).restore(base=state_at(0)), state_at(6))
    with pytest.raises(hptio.CorruptError, match=r"(?s)no intact step.*wrong base"):
        CheckpointManager(folder, base=state_at(0) | {"frozen": -state_at(0)["frozen"]}).restore()


@pytest.mark.parametrize(("mode", "best", "kept"), [("min", 2, [2, 4, 6]), ("max", 1, [1, 5, 6])])
def test_the_best_stay_also_for_a_later_manager(tmp_path, mode, best, kept):
    for step, loss in enumerate([np.nan, 9, np.float32(1), None, 1, 8, 5]):
        with CheckpointManager(tmp_path, 1, best="loss", mode=mode, keep_best=2) as manager:
            metrics = None if loss is None else {"loss": loss, "x": 0}
            manager.save(step, state_at(step), metrics=metrics)
    assert (manager.steps(), manager.best_step()) == (kept, best)
    assert CheckpointManager(tmp_path).metrics(6) == {"loss": 5, "x": 0}


def test_refusals(tmp_path):
    for wrong in ({"full_every": 0}, {"mode": "least"}, {"keep_best": 0}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            CheckpointManager(tmp_path, **wrong)
    with pytest.raises(ValueError, match="best="):
        CheckpointManager(tmp_path).best_step()
    with CheckpointManager(tmp_path, best="loss") as manager:
        with pytest.raises(TypeError):
            manager.save(1, {}, metrics={"loss": None})
        with pytest.raises(ValueError, match=r"\['los'\] lack 'loss', and no step has it"):
            manager.save(1, {}, metrics={"los": 1})
        manager.save(1, {}, metrics={"loss": float("nan")})
        with pytest.warns(hptio.HptioWarning, match="this step cannot be the best"):
            manager.save(2, {}, metrics={"speed": 1})
        with pytest.raises(FileNotFoundError, match="no step has the metric 'loss'"):
            manager.best_step()


@pytest.mark.parametrize("how", ["chunk", "cut", "gone"])
def test_damage_costs_only_the_steps_that_depend_on_it(tmp_path, how, caplog):
    manager = filled(tmp_path, range(7), keep=None, full_every=4)
    damage(file_of(tmp_path, 1), how)
    damage(file_of(tmp_path, 5), how)
    with pytest.raises((hptio.CorruptError, hptio.BaseMismatchError)):
        manager.restore(3)
    with pytest.warns(hptio.HptioWarning, match="restored step 4"):
        assert_same(CheckpointManager(tmp_path).restore(), state_at(4))
    # Nothing has told this one of the damage.
    assert_same(filled(tmp_path, [7], keep=None, full_every=4).restore(), state_at(7))
    assert base_of(file_of(tmp_path, 7)) is None
    assert ("cannot be a base" in caplog.text) == (how == "chunk")


@pytest.mark.parametrize("name", ["best.hpt", "best.ckpt", "best/"])
def test_the_base_of_another_delta_in_the_folder_stays(tmp_path, name):
    manager = filled(tmp_path, [1, 2], keep=1, full_every=2)
    hptio.save(state_at(9), f"{tmp_path}/{name}", format="hpt", base=file_of(tmp_path, 2))
    filled(tmp_path, [3, 4, 5], keep=1, full_every=2)
    assert manager.steps() == [1, 2, 5]
    with pytest.raises(hptio.FormatError, match=r"step 2, which .*best"):
        manager.save(2, state_at(2))
    assert_same(hptio.load(tmp_path / name)["w"], state_at(9)["w"])


@pytest.mark.parametrize("url", ["{}", "memory://{}"])
def test_each_rollback_sets_its_steps_aside_with_their_bases(tmp_path, url):
    folder = url.format(tmp_path)
    manager = filled(folder, range(4), keep=None, full_every=9)
    for version in (1, 2):
        with pytest.warns(hptio.HptioWarning, match=r"steps \[2, 3\] will move"):
            manager.save(2, state_at(2, version))
        manager.save(3, state_at(3, version))
    manager.close()
    for version, inside in enumerate(["abandoned", "abandoned/2", ""]):
        for step in range(4):
            found = CheckpointManager(f"{folder}/{inside}").restore(step)
            assert_same(found, state_at(step, version * (step > 1)))
    fsspec.filesystem("memory").store.clear()


def test_the_newest_step_is_set_aside_unless_the_run_is_at_it(tmp_path):
    manager = filled(tmp_path, [1, 2, 2])
    assert not (tmp_path / "abandoned").exists()
    manager.restore(1)
    manager.save(2, state_at(2, 1))
    assert_same(manager.restore(), state_at(2, 1))
    assert_same(CheckpointManager(tmp_path / "abandoned").restore(), state_at(2))


def test_keeping_all_does_not_list_the_folder_for_each_save(tmp_path, monkeypatch):
    listings, names = [], LocalFolder.names
    monkeypatch.setattr(LocalFolder, "names", lambda self: listings.append(1) or names(self))
    filled(tmp_path, range(9), keep=None, full_every=3)
    assert len(listings) == 1


def refused_elsewhere(folder):
    def second_run():
        with pytest.raises(HptioError, match="another CheckpointManager is saving"):
            filled(folder, [1])
        assert_same(CheckpointManager(folder).restore(), state_at(500))

    return wait(fork(second_run)) == 0


def test_one_manager_saves_and_any_may_read(tmp_path):
    with CheckpointManager(tmp_path) as manager:
        manager.save(500, state_at(500))
        manager.wait()
        with pytest.raises(HptioError, match="another CheckpointManager is saving"):
            filled(tmp_path, [1])
        assert refused_elsewhere(tmp_path)
    assert os.listdir(tmp_path) == ["step-00000500.hpt"]
    assert wait(fork(lambda: filled(tmp_path, [501]))) == 0


def test_without_a_block_the_folder_is_held_against_other_processes_only(tmp_path):
    first, second = (CheckpointManager(tmp_path, keep=None, full_every=9) for _ in range(2))
    for step, manager in [(498, first), (499, second), (500, first)]:
        manager.save(step, state_at(step))
    first.wait()
    assert refused_elsewhere(tmp_path) and bases(tmp_path) == {498: None, 499: 498, 500: 499}
    del first, manager
    gc.collect()
    assert wait(fork(lambda: filled(tmp_path, [501]))) == 0


def test_a_child_that_outlives_a_killed_run_does_not_keep_the_folder(tmp_path):
    (ended, end), (started, start) = os.pipe(), os.pipe()

    def worker():
        os.close(end)
        os.write(start, b".")
        os.read(ended, 1)

    def run():
        (manager := CheckpointManager(tmp_path)).save(1, state_at(1))
        manager.wait()
        fork(worker)
        os.read(started, 1)
        signal.raise_signal(signal.SIGKILL)

    try:
        assert wait(fork(run)) == -signal.SIGKILL
        assert filled(tmp_path, [2]).steps() == [1, 2]
    finally:
        for descriptor in (ended, end, started, start):
            os.close(descriptor)


def test_at_a_url_the_later_run_wins_and_the_other_stops(tmp_path):
    url = f"dir://run::file://{tmp_path}"
    with CheckpointManager(url) as manager:
        manager.save(1, state_at(1))
        manager.wait()
        assert wait(fork(lambda: filled(url, [2]))) == 0
        with pytest.raises(HptioError, match="has taken over"):
            manager.save(2, state_at(2, 1))
    assert_same(manager.restore(), state_at(2))


def test_a_reader_follows_a_writer_that_removes_what_it_has_listed(tmp_path, monkeypatch):
    reader, steps = filled(tmp_path, [1], keep=1), CheckpointManager.steps

    def overtaken(self):
        monkeypatch.undo()
        listed = steps(self)
        filled(tmp_path, [2], keep=1)
        return listed

    monkeypatch.setattr(CheckpointManager, "steps", overtaken)
    assert_same(reader.restore(), state_at(2))


@pytest.mark.parametrize(
    ("later", "kept"),
    [({}, [1, 5]), ({"best": "score"}, [1, 3, 5]), ({"best": "score", "mode": "max"}, [1, 5])],
)
def test_a_later_manager_keeps_what_an_earlier_one_held_best(tmp_path, later, kept):
    with CheckpointManager(tmp_path, keep=1, best="score", mode="max") as manager:
        for step, score in enumerate([0.5, 0.9, 0.6]):
            manager.save(step, step, metrics={"score": score})
    with CheckpointManager(tmp_path, keep=1, **later) as manager:
        for step, score in [(3, 0.1), (4, 0.2), (5, 0.3)]:
            manager.save(step, step, metrics={"score": score})
    assert manager.steps() == kept
