"""Ways to save, and ways to make them fail. HPTIO_FAULT_SCALE multiplies the rounds."""

import errno
import gc
import itertools
import os
import signal
import traceback
import warnings
from collections.abc import Callable
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import pytest

import hptio
from hptio.storage import platform
from hptio.training import background
from tests.support import bits, saved, weights

SCALE = int(os.environ.get("HPTIO_FAULT_SCALE", "1"))
OLD, NEW, THIRD = (
    {f"w{n}": weights(2500, seed=10 * seed + n) for n in range(4)} for seed in range(3)
)
# Every call by which a save changes the disk.
CALLS = ["open", "pwritev", "fsync", "link", "rename", "replace", "mkdir", "unlink", "rmdir"]
_CALLED = (
    {}
    if hasattr(os, "pwritev")
    else {"open": (platform, "create"), "pwritev": (platform, "write_at")}
)


def by_writer(tree, dest, **options):
    with hptio.Writer(dest, **options) as writer:
        for name, tensor in tree.items():
            writer.add(name, tensor)


def by_convert(tree, dest, **options):
    hptio.convert(saved(tree, compress="none"), dest, force=True, **options)


def as_one_array(tree, dest, **options):
    hptio.save(np.stack(list(tree.values())), dest, **options)


class Case(NamedTuple):
    """A destination, and how many shards it has before and after. 0 is nothing at all."""

    name: str
    save: Callable = hptio.save
    shards: tuple[int, int] = (1, 1)
    format: str | None = None

    def __str__(self):
        return f"{self.save.__name__}-{self.name.strip('/')}-{self.shards[0]}to{self.shards[1]}"

    def write(self, tree, root, shards=None, **options):
        shards = self.shards[1] if shards is None else shards
        if shards > 1:
            options["max_shard_size"] = sum(t.nbytes for t in tree.values()) // shards
        self.save(tree, f"{root}/{self.name}", format=self.format, **options)

    def prepare(self, root, tree=OLD):
        root.mkdir()
        if self.shards[0]:
            self.write(tree, root, self.shards[0], durable=False)
            if self.name.endswith("/"):
                (root / self.name / "logs").mkdir()
                (root / self.name / "logs/loss").write_text("0.1")
        return root

    def holds(self, root, **trees):
        """The name of the tree that the destination holds in whole."""
        dest = root / self.name
        if not dest.exists() and not self.shards[0]:
            return "old"
        if dest.is_dir() and self.shards[0]:
            assert (dest / "logs/loss").read_text() == "0.1"
        return which(hptio.load(dest, framework="numpy"), **trees)


def which(found, **trees):
    if isinstance(found, dict):
        found = np.stack([found[name] for name in sorted(found)]).squeeze()
    for name, tree in ({"old": OLD, "new": NEW, "third": THIRD} | trees).items():
        if bits(found) == bits(np.stack(list(tree.values()))):
            return name
    raise AssertionError("neither wholly old nor wholly new")


FILES = [
    *(Case(f"x.{suffix}") for suffix in ("hpt", "safetensors", "pt", "npz", "ftz")),
    Case("x.npy", as_one_array),
    Case("x.hpt", by_writer),
    Case("x.safetensors", by_writer),
    Case("x.safetensors", by_convert),
    Case("x.hpt", shards=(0, 1)),
]
FOLDERS = [
    Case("out/", shards=(0, 2)),
    Case("out/", shards=(1, 1)),
    Case("out/", shards=(2, 2), format="safetensors"),
    Case("out/", shards=(4, 2)),
    Case("out/", by_writer, (1, 2)),
    Case("out/", by_convert, (2, 1), "torch"),
]
CASES = FILES + FOLDERS


def refuse_unnamed_files(monkeypatch):
    """As a file system without O_TMPFILE does."""
    open_file, unnamed = os.open, getattr(os, "O_TMPFILE", -1)

    def open_named(path, flags, *args, **options):
        if flags & unnamed == unnamed:
            raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))
        return open_file(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", open_named)


def litter_in(root):
    return sorted(root.rglob(".hptio-*"))


@contextmanager
def before_each_call(action, names=CALLS):
    """`action` gets the number of the call, its name and its arguments. Its own do not count."""
    numbers, busy = itertools.count(), []

    def wrapped(name, call):
        def wrapper(*args, **options):
            if not busy:
                busy.append(name)
                try:
                    action(next(numbers), name, args)
                finally:
                    busy.clear()
            return call(*args, **options)

        return wrapper

    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            owner, known_as = _CALLED.get(name, (os, name))
            patch.setattr(owner, known_as, wrapped(name, getattr(owner, known_as)))
        yield


def fork(work):
    """The id of a child that does the work. It exits with 0, 130 after Ctrl-C, or else 1."""
    with warnings.catch_warnings():
        # Other tests leave the threads of JAX and fsspec behind, and a child uses neither.
        warnings.filterwarnings("ignore", r".*(os\.fork\(\) was called|use of fork\(\))")
        child = os.fork()
    if child:
        return child
    status = 1
    try:
        work()
        status = 0
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def wait(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


class _Dead(BaseException):
    pass


def _cut_off(work, when):
    """Where there is no fork: from that call on, none reaches the disk, as after a kill."""
    is_dead = False

    def check(*call):
        nonlocal is_dead
        if is_dead := is_dead or when(*call):
            raise _Dead

    with suppress(_Dead), before_each_call(check):
        work()
    gc.collect()  # Which closes its files.
    if is_dead:
        background._unseen_failures.clear()  # Or they would fail the exit of the tests' process.
    return is_dead


def killed(work, when):
    """Whether the work came to a call for which `when` is true, and so got SIGKILL."""
    if not hasattr(os, "fork"):
        return _cut_off(work, when)

    def doomed():
        with before_each_call(lambda *call: when(*call) and signal.raise_signal(signal.SIGKILL)):
            work()

    status = wait(fork(doomed))
    assert status in (0, -signal.SIGKILL)
    return status != 0
