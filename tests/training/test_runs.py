"""Seeded runs of a manager, with damage and kills. HPTIO_FAULT_SCALE multiplies them."""

import contextlib
import itertools
import os
import random
from collections import Counter
from dataclasses import dataclass

import pytest

import hptio
from hptio import BaseMismatchError, CheckpointManager, CorruptError
from tests.support import assert_same
from tests.support.faults import SCALE, killed
from tests.support.steps import base_of, damage, file_of, state_at

pytestmark = pytest.mark.filterwarnings("ignore::hptio.HptioWarning")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """A kill loses nothing that the system holds."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def random_options(rng):
    return {
        "keep": rng.choice([1, 2, 3, None]),
        "full_every": rng.choice([1, 3, 5]),
        "best": rng.choice([None, "loss"]),
        "keep_best": rng.choice([1, 2]),
    }


@dataclass(eq=False)
class Saved:
    step: int
    version: int
    loss: float
    base: "Saved | None"
    keep_best: int
    is_damaged: bool = False

    def chain(self):
        return [self, *(self.base.chain() if self.base else [])]

    @property
    def is_intact(self):
        return not any(each.is_damaged for each in self.chain())


class Run:
    """A manager, and a model of what its folder must hold."""

    def __init__(self, folder, seed):
        self.folder, self.rng = folder, random.Random(seed)
        self.base = self.rng.choice([None, state_at(0, 10**6)])
        self.listed, self.abandoned, self.met = {}, [], Counter()
        self.versions, self.manager = itertools.count(), None
        self.restart()

    def restart(self):
        if self.manager:
            self.manager.close()
        self.options = random_options(self.rng)
        self.manager = CheckpointManager(self.folder, base=self.base, **self.options)

    def advance(self):
        self.save(max(self.listed, default=0) + self.rng.randint(1, 2))

    def roll_back(self):
        step = self.rng.randint(min(self.listed), max(self.listed))
        if step < max(self.listed):
            leaving = [self.listed.pop(each) for each in sorted(self.listed) if each >= step]
            self.abandoned += [each for each in leaving if each.is_intact]
        self.save(step)

    def save(self, step):
        version, loss = next(self.versions), self.rng.random()
        self.manager.save(step, state_at(step, version), metrics={"loss": loss})
        self.manager.wait()
        over = base_of(file_of(self.folder, step))
        keep_best = self.options["keep_best"] if self.options["best"] else 0
        new = Saved(step, version, loss, None if over is None else self.listed[over], keep_best)
        assert len(new.chain()) <= self.options["full_every"]
        self.met["delta"] += over is not None
        before, self.listed[step] = self.listed, new
        self.listed = {each: before[each] for each in self.manager.steps()}
        assert_same(self.manager.restore(step), state_at(step, version))
        self.check_retention([before[each] for each in sorted(before)])

    def check_retention(self, before):
        keep, best, keep_best = map(self.options.get, ("keep", "best", "keep_best"))
        wanted = before[-(keep or len(before)) :]
        wanted += sorted(before, key=lambda each: each.loss)[: keep_best if best else 0]
        for count in () if best else (1, 2):  # What earlier managers kept as their best stays.
            theirs = (each for each in before if each.keep_best == count)
            wanted += sorted(theirs, key=lambda each: each.loss)[:count]
        needed = {link.step for each in wanted if each.is_intact for link in each.chain()}
        assert needed <= self.listed.keys()
        if all(each.is_intact for each in before):
            assert needed == self.listed.keys()
            self.met["rotation"] += len(before) > len(needed)

    def damage(self):
        victim, how = (
            self.rng.choice([*self.listed.values()]),
            self.rng.choice(["chunk", "cut", "gone"]),
        )
        if not victim.is_damaged:
            damage(file_of(self.folder, victim.step), how)
            victim.is_damaged = True
            if how == "gone":
                del self.listed[victim.step]

    def check(self):
        reader, readable = CheckpointManager(self.folder, base=self.base), []
        assert reader.steps() == sorted(self.listed)
        for step, each in sorted(self.listed.items()):
            try:
                assert_same(reader.restore(step), state_at(step, each.version))
                readable.append(state_at(step, each.version))
            except (CorruptError, BaseMismatchError):
                assert not each.is_intact
                self.met["loss"] += 1
        if readable:
            assert_same(self.rng.choice([reader, self.manager]).restore(), readable[-1])

    def check_abandoned(self):
        found = set()
        for path in self.folder.glob("abandoned/**/*.hpt"):
            with contextlib.suppress(CorruptError, BaseMismatchError):
                state = CheckpointManager(path.parent, base=self.base).restore(int(path.stem[5:]))
                assert_same(state, state_at(state["step"], state["version"]))
                found.add(state["version"])
        assert found >= {each.version for each in self.abandoned}
        self.met["abandoned"] += len(self.abandoned)


def test_every_listed_step_restores_exactly_unless_it_depends_on_damage(tmp_path):
    met = Counter()
    for seed in range(6 * SCALE):
        run = Run(tmp_path / str(seed), seed)
        actions = [run.advance, run.roll_back, run.damage, run.restart]
        for action in run.rng.choices(actions, [12, 2, 2 * (seed % 2), 2], k=30):
            (action if run.listed else run.advance)()
            run.check()
        run.check_abandoned()
        run.manager.close()
        met += run.met
    assert all(met[each] >= 10 for each in ("delta", "rotation", "loss", "abandoned")), met


def test_after_each_kill_every_listed_step_restores_exactly(tmp_path):
    rng, kills, cut_rollbacks = random.Random(0), 0, 0
    for version in itertools.count():
        reader = CheckpointManager(folder := tmp_path / str(version // 20))
        before, options = reader.steps(), random_options(rng)
        newest = max(before, default=0)
        first = rng.choice(before) if before and rng.random() < 0.3 else newest + 1
        last_call = rng.randrange(60)

        def train(folder=folder, options=options, first=first, version=version):
            with CheckpointManager(folder, **options) as manager:
                for step in range(first, first + 4):
                    manager.save(step, state_at(step, version), metrics={"loss": step * 7 % 5})

        kills += killed(train, lambda number, *_, last=last_call: number == last)
        states = {step: reader.restore(step) for step in reader.steps()}
        for step, state in states.items():
            assert_same(state, state_at(step, state["version"]))
        # Either the run has got on, or it has lost nothing but what it was rolling back.
        if not any(state["version"] == version for state in states.values()):
            assert {step for step in before if step <= first} <= states.keys()
            cut_rollbacks += first < newest
        if kills == 40 * SCALE:
            break
    assert cut_rollbacks >= SCALE
    for path in tmp_path.glob("*/abandoned/**/*.hpt"):
        state = hptio.load(path)
        assert_same(state, state_at(state["step"], state["version"]))
