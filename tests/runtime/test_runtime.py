"""Threads and the cycle collector, when the process around them does not help."""

import gc
import threading
from contextlib import ExitStack

from hptio.runtime.memory import gc_paused
from hptio.runtime.workers import Workers


def test_each_job_runs_once_when_the_system_is_out_of_threads(monkeypatch):
    start, started, done = threading.Thread.start, [], []
    refused, helped = threading.Event(), threading.Event()

    def start_only_one(thread):
        if started:
            refused.set()
            raise RuntimeError("can't start new thread")
        started.append(start(thread))

    def work(item, scratch):
        # The caller is kept in the first job until the one helper has done all the others.
        assert (refused if item else helped).wait(60)
        done.append(item)
        if item == 3:
            helped.set()
        return item

    monkeypatch.setattr(threading.Thread, "start", start_only_one)
    with Workers(4) as workers:
        assert list(workers.stream(work, range(4))) == [0, 1, 2, 3]
    assert sorted(done) == [0, 1, 2, 3]


def test_a_pause_that_ends_as_another_begins_leaves_the_collector_on(monkeypatch):
    is_enabled = gc.isenabled
    with ExitStack() as other_thread:
        other_thread.enter_context(gc_paused())
        monkeypatch.setattr(gc, "isenabled", lambda: (is_enabled(), other_thread.close())[0])
        with gc_paused():
            pass
    assert is_enabled()
