"""Writers beside writers, readers and sweeps."""

import errno
import fcntl
import itertools
import os
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import hptio
from hptio.storage import platform
from hptio.storage.folder import LocalFolder
from hptio.storage.publish import temporaries
from tests.support import saved
from tests.support.faults import (
    CASES,
    NEW,
    OLD,
    SCALE,
    THIRD,
    Case,
    before_each_call,
    by_convert,
    fork,
    killed,
    litter_in,
    refuse_unnamed_files,
    wait,
    which,
)

SHARDS = Case("out/", shards=(2, 2), format="safetensors")


@pytest.fixture
def root(tmp_path):
    return SHARDS.prepare(tmp_path / "root")


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("named", [False, True])
def test_two_writers_at_once(tmp_path, monkeypatch, case, named):
    if named:
        refuse_unnamed_files(monkeypatch)
    root = case.prepare(tmp_path / "root")
    case.write(OLD, root)

    def save_often(tree):
        for _ in range(3 * SCALE):
            case.write(tree, root, durable=False)

    children = [fork(partial(save_often, tree)) for tree in (NEW, THIRD)]
    try:
        for _ in range(5 * SCALE):
            which(hptio.load(root / case.name, framework="numpy"))
    finally:
        statuses = list(map(wait, children))
    assert statuses == [0, 0]
    assert case.holds(root) in ("new", "third") and litter_in(root) == []


def test_threads_take_turns_too(root):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda tree: SHARDS.write(tree, root), [NEW, THIRD] * 3 * SCALE))
    assert SHARDS.holds(root) in ("new", "third") and litter_in(root) == []


@pytest.mark.parametrize(
    "shards", list(itertools.product([0, 1, 2], [1, 2, 4], [1, 2, 4])), ids=str
)
def test_a_save_that_overtakes_another_leaves_none_of_its_shards(tmp_path, shards):
    case = Case("out/", shards=shards[:2])
    root, overtaken = case.prepare(tmp_path / "root"), []

    def overtake(_, name, args):
        if name == "pwritev" and not overtaken:
            overtaken.append(case.write(THIRD, root, shards[2], durable=False))

    with before_each_call(overtake):
        case.write(NEW, root, durable=False)
    assert overtaken and case.holds(root) == "new"
    assert len(list(root.glob("out/model*"))) == shards[1] + (shards[1] > 1)


@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize("before", [0, 1, 2])
def test_a_save_between_the_opening_of_two_files(root, monkeypatch, shards, before):
    opened, open_file = itertools.count(), LocalFolder.open

    def open_late(folder, name):
        if next(opened) == before:
            SHARDS.write(NEW, root, shards)
        return open_file(folder, name)

    monkeypatch.setattr(LocalFolder, "open", open_late)
    assert SHARDS.holds(root) == "new"


LAYOUTS = [("hpt", 1), ("safetensors", 1), ("safetensors", 2), ("safetensors", 4), ("torch", 2)]


def lay_out(tree, root, layout):
    Case("out/", by_convert, format=layout[0]).write(tree, root, layout[1], durable=False)


@pytest.mark.parametrize("before", LAYOUTS, ids=str)
@pytest.mark.parametrize("after", LAYOUTS, ids=str)
def test_readers_at_every_step_of_a_save(root, monkeypatch, before, after):
    lay_out(OLD, root, before)
    monkeypatch.chdir(root / "out")
    seen = []

    def look(*call):
        seen.append(SHARDS.holds(root))
        assert which(hptio.load(".", framework="numpy")) == seen[-1]

    with before_each_call(look, ["replace", "unlink", "rmdir"]):
        lay_out(NEW, root, after)
    assert [name for name, _ in itertools.groupby(seen)] == ["old", "new"]


def test_saves_that_are_killed_one_after_another(root):
    """Each starts from whatever the kills before it have left."""
    rng, trees = random.Random(0), {"old": OLD, "new": NEW, "third": THIRD}
    held, kills = "old", 0
    while kills < 25 * SCALE:
        name, layout = rng.choice(sorted(trees.keys() - {held})), rng.choice(LAYOUTS)
        changes, last = itertools.count(), rng.randrange(12)

        def is_due(_, call, args, changes=changes, last=last):
            shows = call in ("replace", "unlink") and ".tmp" not in str(args[-1])
            return shows and next(changes) == last

        died = killed(partial(lay_out, trees[name], root, layout), is_due)
        found = SHARDS.holds(root)
        assert found == name or (died and found == held)
        with warnings.catch_warnings(action="ignore"):
            assert hptio.diff(root / "out", saved(trees[found])).same
        held, kills = found, kills + died
    lay_out(NEW, root, ("hpt", 1))
    assert sorted(os.listdir(root / "out")) == ["logs", "model.hpt"] and litter_in(root) == []


@pytest.mark.parametrize("name", ["x.hpt", "out/", "out/extra.npz", "absent/"])
def test_a_live_writers_work_is_never_swept(root, monkeypatch, name):
    refuse_unnamed_files(monkeypatch)
    with hptio.Writer(f"{root}/{name}", format="safetensors") as writer:
        work = litter_in(root)
        assert wait(fork(partial(SHARDS.write, THIRD, root))) == 0
        SHARDS.write(OLD, root)
        assert work and litter_in(root) == work
        for key, tensor in NEW.items():
            writer.add(key, tensor)
    assert which(hptio.load(root / name)) == "new" and litter_in(root) == []


@pytest.mark.parametrize("case", [Case("x.hpt"), SHARDS], ids=str)
def test_a_sweep_at_every_step_of_a_save(tmp_path, monkeypatch, case):
    refuse_unnamed_files(monkeypatch)
    for step in itertools.count():
        root, swept = case.prepare(tmp_path / str(step)), []

        def sweep(number, *call, root=root, swept=swept, step=step):
            if number == step:
                swept.extend(temporaries.sweep(str(each)) for each in (root, root / "out"))

        with before_each_call(sweep):
            case.write(NEW, root, durable=False)
        assert case.holds(root) == "new" and litter_in(root) == []
        if not swept:
            return


def test_what_others_write_during_a_save_outlives_a_kill_at_any_step(tmp_path):
    for step in itertools.count(0, 1 if SCALE > 1 else 5):
        root = SHARDS.prepare(tmp_path / str(step))
        folder = (root / "out").stat()

        def write_then_die(number, *call, root=root, step=step):
            with open(root / "out/logs/late", "a") as file:
                file.write(".")
            return number == step

        died = killed(partial(SHARDS.write, NEW, root, durable=False), write_then_die)
        SHARDS.write(THIRD, root, durable=False)
        assert os.path.samestat((root / "out").stat(), folder) and litter_in(root) == []
        if not died:
            return
        assert (root / "out/logs/late").read_text() == "." * (step + 1)


def test_a_folder_that_an_earlier_release_set_aside_is_left_alone(root):
    os.mkdir(work := temporaries.new_name(str(root)))
    (root / work / ".hptio-journal").touch()
    SHARDS.write(NEW, root)
    assert os.listdir(work) == [".hptio-journal"]


def test_only_our_own_dead_temporaries_are_swept(root, monkeypatch):
    link, ours = (root / os.path.basename(temporaries.new_name("")) for _ in range(2))
    link.symlink_to("out")
    alike, foreign, forgotten = (
        root / f".hptio-{name}.tmp" for name in ("notes", "0" * 24, "1" * 24)
    )
    for each in (ours, alike, foreign, forgotten):
        each.touch()
    os.utime(forgotten, (0, 0))
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        hptio.save(NEW, root / "x.hpt")
    assert len(litter_in(root)) == 5
    hptio.save(NEW, root / "x.hpt")
    assert litter_in(root) == sorted([link, alike, foreign]) and SHARDS.holds(root) == "old"


def test_without_locks_saves_work_and_nothing_is_swept(root, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    os.mkdir(work := temporaries.new_name(str(root)))
    SHARDS.write(NEW, root)
    assert SHARDS.holds(root) == "new" and list(map(str, litter_in(root))) == [work]


def test_a_crowded_folder_is_not_listed_by_every_save(tmp_path, monkeypatch):
    for number in range(1000):
        (tmp_path / str(number)).touch()
    listings, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listings.append(path) or listdir(path))
    for _ in range(12):
        hptio.save(OLD, tmp_path / "x.hpt", durable=False)
    assert len(listings) == 2


def test_a_spool_leaves_nothing_that_a_sweep_would_miss(tmp_path):
    with temporaries.spool(str(tmp_path)) as file:
        assert file.write(b"data") == 4 and not (platform.MOVES_OPEN_FILES and os.listdir(tmp_path))
    assert os.listdir(tmp_path) == []
    assert killed(partial(temporaries.spool, str(tmp_path)), lambda _, name, args: name == "unlink")
    assert os.listdir(tmp_path)
    temporaries.sweep(str(tmp_path))
    assert os.listdir(tmp_path) == []
