"""Writers beside writers, readers and sweeps."""

import errno
import fcntl
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest

import hptio
from hptio.storage.folder import LocalFolder
from hptio.storage.publish import temporaries
from tests.support.faults import (
    CASES,
    NEW,
    OLD,
    SCALE,
    THIRD,
    Case,
    before_each_call,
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


def at_exchange(count):
    """True just before the first swap or the second, which is the one back."""
    numbers = itertools.count(1)
    return lambda _, name, args: name == "exchange" and next(numbers) == count


def after_exchange(count):
    seen = []
    return lambda _, name, args: seen.count("exchange") == count or seen.append(name)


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
            # Opened in the middle of a swap, a folder may refuse. It never gives a mix.
            with suppress(*((OSError, hptio.HptioError) if case.name == "out/" else ())):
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
        if name == "writev" and not overtaken:
            overtaken.append(case.write(THIRD, root, shards[2], durable=False))

    with before_each_call(overtake):
        case.write(NEW, root, durable=False)
    assert overtaken and case.holds(root) == "new"
    assert len(list(root.glob("out/model*"))) == shards[1] + (shards[1] > 1)


@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize("before", [1, 2])
def test_a_save_between_the_opening_of_two_files(root, monkeypatch, shards, before):
    opened, open_file = itertools.count(), LocalFolder.open

    def open_late(folder, name):
        if next(opened) == before:
            SHARDS.write(NEW, root, shards)
        return open_file(folder, name)

    monkeypatch.setattr(LocalFolder, "open", open_late)
    if shards == 1:
        with pytest.raises(OSError, match="open it again"):
            hptio.load(root / "out")
    assert SHARDS.holds(root) == "new"


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_readers_at_every_step_of_a_swap(root, monkeypatch, shards):
    monkeypatch.chdir(root / "out")
    by_path, from_inside = [], set()

    def look(*call):
        by_path.append(SHARDS.holds(root))
        with suppress(hptio.FormatError):
            from_inside.add(which(hptio.load(".")))

    with before_each_call(look):
        SHARDS.write(NEW, root, shards)
    assert [name for name, _ in itertools.groupby(by_path)] == ["old", "new"]
    assert from_inside == {"old", "new"}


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


@pytest.mark.parametrize(
    "moment", [partial(at_exchange, 1), partial(after_exchange, 1), partial(at_exchange, 2)]
)
def test_what_is_written_in_a_folder_after_a_kill_is_kept(root, monkeypatch, moment):
    out = root / "out"
    for name in ("appended", "replaced", "both", "deleted"):
        (out / name).write_text("old")
    monkeypatch.chdir(out)
    assert killed(partial(SHARDS.write, NEW, root, 4), moment())
    # The working directory may now be the folder that was set aside.
    with open("appended", "a") as file:
        file.write("er")
    os.makedirs("runs/1")
    for path in ["replaced", "both", "runs/1/loss", "logs/more"]:
        with open("part", "w") as file:
            file.write("inside")
        os.replace("part", path)
    is_aside = not os.path.samefile(".", out)
    (out / "deleted").unlink()
    (out / "both").unlink()
    (out / "both").write_text("outside")
    hptio.save(OLD, root / "x.hpt")
    assert litter_in(root) == [] and SHARDS.holds(root) == ("new" if is_aside else "old")
    assert len(list(out.glob("model*"))) == (5 if is_aside else 3)
    assert (out / "appended").read_text() == "older" and not (out / "deleted").exists()
    for name in ["replaced", "runs/1/loss", "logs/more"]:
        assert (out / name).read_text() == "inside"
    texts = [each.read_text() for each in sorted(out.glob("both*"))]
    assert texts == ["outside", "inside"][: 1 + is_aside]


@pytest.mark.parametrize("swap", [1, 2])
def test_what_is_written_during_a_swap_outlives_a_kill_at_any_later_step(tmp_path, swap):
    for step in itertools.count():
        root = SHARDS.prepare(tmp_path / str(step))
        is_due, later = at_exchange(swap), []

        def write_then_die(*call, root=root, is_due=is_due, later=later, step=step):
            if is_due(*call):
                (root / "out/logs/late").write_text("only copy")
            elif not later:
                return False
            later.append(call)
            return len(later) > step

        died = killed(partial(SHARDS.write, NEW, root, durable=False), write_then_die)
        SHARDS.write(THIRD, root, durable=False)
        assert (root / "out/logs/late").read_text() == "only copy" and litter_in(root) == []
        if not died:
            return


def test_a_save_from_inside_a_folder_that_was_set_aside(root, monkeypatch):
    monkeypatch.chdir(root / "out")
    assert killed(partial(SHARDS.write, NEW, root), after_exchange(1))
    hptio.save(THIRD, ".", format="safetensors", max_shard_size=10_000)
    assert SHARDS.holds(root) == "third" and litter_in(root) == []


def test_ctrl_c_in_a_swap_puts_the_same_folder_back(root):
    before, is_due = (root / "out").stat(), after_exchange(1)
    interrupts = iter([KeyboardInterrupt])

    def interrupt(*call):
        if is_due(*call):
            for error in interrupts:
                raise error

    with pytest.raises(KeyboardInterrupt), before_each_call(interrupt):
        SHARDS.write(NEW, root)
    assert os.path.samestat((root / "out").stat(), before)
    assert SHARDS.holds(root) == "new" and litter_in(root) == []


def test_a_copy_of_an_unfinished_swap_is_left_alone(root, tmp_path):
    assert killed(partial(SHARDS.write, NEW, root, 4), after_exchange(1))
    copy = shutil.copytree(root, tmp_path / "copy")
    before = sorted(copy.glob("*/**/*"))
    temporaries.sweep(str(copy))
    assert sorted(copy.glob("*/**/*")) == before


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
        assert file.write(b"data") == 4 and os.listdir(tmp_path) == []
    assert killed(partial(temporaries.spool, str(tmp_path)), lambda _, name, args: name == "unlink")
    assert os.listdir(tmp_path)
    temporaries.sweep(str(tmp_path))
    assert os.listdir(tmp_path) == []
