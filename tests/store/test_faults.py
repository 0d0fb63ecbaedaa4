"""Kills, full disks, other writers and other processes. HPTIO_STORE_KILLS sets how many kills."""

import errno
import itertools
import os
import random
import shutil
import signal
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import hptio
from hptio.storage.source import open_path
from hptio.store import links, objects
from tests.support.families import depths, model, store, tuned, write  # noqa: F401
from tests.support.faults import CALLS, SCALE, before_each_call, fork, litter_in, wait
from tests.support.folders import snapshot

# ruff: noqa: F811

KILLS = int(os.environ.get("HPTIO_STORE_KILLS", 8 * SCALE))
BASE = model()


def read_file(path):
    with closing(open_path(path)) as source:
        return source.read(0, source.size)


class Scene:
    """A store, and one command that has to rearrange it."""

    def __init__(self, root, name):
        self.store, self.models = hptio.Store(root / "store"), root / "models"
        self.root, chat = root, tuned(BASE, 1)
        early = [write(self.models / "chat.gguf", chat, "Q8_0")]
        early += [write(self.models / f"{n}.safetensors", tuned(BASE, n)) for n in (2, 3)]
        write(self.models / "chat.safetensors", chat).chmod(0o640)
        os.link(base := write(self.models / "base.safetensors", BASE), self.models / "hard")
        self.before = snapshot(self.models)
        self.store.add(*early if name == "add" else [self.models])
        self.run = partial(getattr(self.store, name), self.models)
        if name == "remove":
            self.run = partial(self.remove, Path(os.readlink(base)).parent.name)
            for each in ("hard", base.name):
                os.unlink(self.models / each)
                del self.before[each]

    def remove(self, id):
        if id in (member.id for member in self.store.list()):
            self.store.remove(id)

    def check(self):
        """Every file can be read at once, and the same command finishes the job."""
        for name, (data, *_) in self.before.items():
            assert read_file(self.models / name) == data
        assert max(depths(self.store)) <= 3
        self.run()
        self.store.verify()
        members = self.store.list()
        assert sum(not member.bases for member in members) == 1
        assert max(m.stored_bytes for m in members if m.name.endswith(".gguf")) < 5000
        assert "moved" not in (link.state for member in members for link in member.links)
        self.store.restore(self.models)
        assert snapshot(self.models) == self.before
        assert not litter_in(self.models)


def at_each_step(action, monkeypatch):
    """Before each call that changes the disk, and each statement of the catalogue that does."""
    numbers, connect, exchange = itertools.count(), sqlite3.connect, links._exchange

    def traced(*args, **options):
        database = connect(*args, **options)
        database.set_trace_callback(lambda text: text == "COMMIT" and action(next(numbers)))
        return database

    monkeypatch.setattr(sqlite3, "connect", traced)
    monkeypatch.setattr(links, "_exchange", lambda *a: (exchange(*a), action(next(numbers)))[0])
    return before_each_call(lambda *_: action(next(numbers)), [*CALLS, "symlink"])


@pytest.mark.parametrize(("name", "share"), [("add", 2), ("remove", 4), ("restore", 4)])
def test_a_kill_loses_nothing(tmp_path, monkeypatch, name, share):
    steps, scene = [], Scene(tmp_path / "count", name)
    with monkeypatch.context() as patch, at_each_step(steps.append, patch):
        scene.run()
    # A few steps depend on chance, so the last ones may not come.
    random.Random(0).shuffle(steps := steps[:-3])
    for last in itertools.islice(itertools.cycle(steps), KILLS // share):
        scene = Scene(tmp_path / "scene", name)

        def doomed(last=last, scene=scene):
            def kill(number):
                return number == last and signal.raise_signal(signal.SIGKILL)

            with at_each_step(kill, monkeypatch):
                scene.run()

        assert wait(fork(doomed)) == -signal.SIGKILL
        scene.check()
        shutil.rmtree(scene.root)


@pytest.mark.parametrize("name", ["add", "remove", "restore"])
def test_after_a_full_disk_the_same_command_finishes(tmp_path, name):
    scene = Scene(tmp_path, name)

    def fill(number, *_):
        if number >= 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with before_each_call(fill, ["fsync"]), pytest.raises(OSError, match="No space"):
        scene.run()
    assert not litter_in(tmp_path)
    scene.check()


def test_a_large_file_waits_for_the_room_that_small_ones_free(store, tmp_path):
    large = write(tmp_path / "models/a.gguf", model(count=8), "F16")
    small = write(tmp_path / "models/b.gguf", model(1), "F16")

    def fill(_, call, args):
        if os.fstat(args[0]).st_size > 100_000 and not small.is_symlink():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with before_each_call(fill, ["fsync"]):
        store.add(tmp_path / "models")
    assert large.is_symlink()


def test_the_file_goes_only_after_all_is_synced(store, tmp_path):
    path, synced = write(tmp_path / "model.safetensors", BASE), []

    def note(_, call, args):
        if not path.is_symlink():
            synced.append(os.fstat(args[0]).st_ino)

    with before_each_call(note, ["fsync"]):
        store.add(path)
    root = Path(store.root)
    (packed,), (record,) = root.glob("objects/*"), root.glob("links/*/*.json")
    needed = [root, packed, packed.parent, record, record.parent]
    assert {each.stat().st_ino for each in [*needed, root / "links"]} <= set(synced)


@pytest.mark.parametrize("when", ["write", "swap"])
@pytest.mark.parametrize("how", ["edit", "replace", "open", "delete"])
def test_what_another_program_does_meanwhile_is_kept(store, tmp_path, monkeypatch, when, how):
    path, files = write(tmp_path / "model.safetensors", BASE), []
    expected = path.read_bytes() + b"more"
    home, name = (objects, "write_packed") if when == "write" else (links, "_exchange")
    call = getattr(home, name)

    def meddle(*args, **options):
        if how in ("replace", "delete"):
            path.unlink()
        if how == "open":
            files.append(path.open("ab"))
        elif how != "delete":
            path.write_bytes(expected)
        return call(*args, **options)

    monkeypatch.setattr(home, name, meddle)
    assert [file.action for file in store.add(path).files] == ["left"]
    for file in files:
        with file:
            file.write(b"more")
    assert not path.is_symlink()
    assert not path.exists() if how == "delete" else path.read_bytes() == expected


def test_processes_add_read_and_remove_at_once(tmp_path):
    scene = Scene(tmp_path, "remove")
    for seed in range(4, 8):
        write(tmp_path / f"more/{seed}.safetensors", tuned(BASE, seed))
    before = snapshot(tmp_path / "more")

    def read():
        for _ in range(5):
            scene.store.verify()
            for name in scene.before:
                assert read_file(scene.models / name) == scene.before[name][0]

    add = partial(scene.store.add, tmp_path / "more")
    assert list(map(wait, [fork(work) for work in (read, add, scene.run, add)])) == [0] * 4
    assert len(scene.store.list()) == 8
    scene.check()
    scene.store.restore(tmp_path / "more")
    assert snapshot(tmp_path / "more") == before


@pytest.mark.parametrize(("first", "turn"), [*((4, turn) for turn in range(6)), (24, 3)])
def test_a_removal_amid_an_add_leaves_one_head(tmp_path, monkeypatch, first, turn):
    scene, turns = Scene(tmp_path, "remove"), itertools.count()
    for seed in range(first, first + 4):
        write(tmp_path / f"more/{seed}.safetensors", tuned(BASE, seed))
    adding = hptio.Store(scene.store.root)
    locked = adding._locked

    def after_the_removal():
        if next(turns) == turn:
            scene.run()
        return locked()

    monkeypatch.setattr(adding, "_locked", after_the_removal)
    adding.add(tmp_path / "more")
    scene.check()
