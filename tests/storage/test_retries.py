"""Web servers that are busy, or drop their connections."""

import itertools
import random
import signal
import sys
import threading
from collections import Counter
from functools import partial

import pytest

import hptio
from hptio.runtime.workers import INTERRUPTED
from hptio.storage import retries
from tests.support import MIB, assert_same, saved, weights
from tests.support.servers import HOST, WebServer, free_ports

MODEL = {"a": weights((MIB // 8,)), "b": weights((9,))}
ATTEMPTS = len(retries.PAUSES) + 1


def first(count, trouble):
    """Each distinct request fails so many times."""
    seen = Counter()

    def judge(request):
        seen[key := (request.path, request.headers["Range"])] += 1
        return trouble if seen[key] <= count else None

    return judge


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    "trouble", ["drop", "cut", *((status, {}) for status in (408, 429, 500, 502, 503))], ids=str
)
def test_every_request_of_a_folder_is_made_again(web, pauses, tmp_path, trouble, ranges):
    hptio.save(MODEL, tmp_path, max_shard_size=1, format="safetensors", durable=False)
    web.files = {f"m/{file.name}": file.read_bytes() for file in tmp_path.iterdir()}
    web.ranges, web.trouble, state = ranges, first(2, trouble), random.getstate()
    assert_same(hptio.load(f"{web.url}/m/"), MODEL)
    assert pauses and random.getstate() == state


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("trouble", ["drop", "cut", (503, {})], ids=str)
def test_lasting_trouble_ends_in_an_error(web, pauses, trouble, ranges):
    web.files["m"], web.ranges, web.trouble = saved(MODEL), ranges, lambda request: trouble
    with pytest.raises(OSError, match="/m") as caught:
        hptio.load(f"{web.url}/m")
    assert not isinstance(caught.value, FileNotFoundError)
    assert len(pauses) == ATTEMPTS - 1 and pauses == sorted(pauses)


@pytest.mark.parametrize("status", [400, 401, 403, 404, 501])
def test_a_final_answer_is_asked_for_once(web, status):
    web.status = status
    with pytest.raises(OSError):
        hptio.load(f"{web.url}/m")
    # What is not there may be packed, and an .hpt file is asked for both of its ends.
    assert [request[0] for request in web.requests] == ["/m"] + ["/m.hpt"] * 2 * (status == 404)


@pytest.mark.parametrize(
    ("after", "seconds"),
    [
        ("7", 7),
        ("1.5", 1.5),
        ("Wed, 21 Oct 2015 07:28:30 GMT", 30),
        ("Wed Oct 21 07:28:30 2015", 30),
        ("Wed, 21 Oct 2015 07:00:00 GMT", 0),
        *((nonsense, 0) for nonsense in ("soon", "-5", "nan", "")),
    ],
)
def test_the_forms_of_retry_after(after, seconds):
    headers = {"Retry-After": after, "Date": "Wed, 21 Oct 2015 07:28:00 GMT"}
    assert retries.retry_delay(503, headers) == seconds


@pytest.mark.parametrize(
    ("field", "seconds"),
    [
        ('"resolvers";r=0;t=55', 55),
        ('"burst"; t=3; r=0, "day";r=900;t=80000, "hour";r=0;t=40', 40),
        *((nothing, 0) for nothing in ('"api";r=7;t=55', '"api";r=0', "?")),
    ],
)
def test_a_spent_quota_is_waited_for(web, pauses, field, seconds):
    web.files["m"], web.trouble = saved(MODEL), first(1, (429, {"ratelimit": field}))
    assert_same(hptio.load(f"{web.url}/m"), MODEL)
    assert {int(pause) for pause in pauses} == {seconds}


def test_retry_after_is_honoured_up_to_a_limit(web, pauses):
    web.files["m"], web.trouble = saved(MODEL), first(1, (429, {"retry-after": "40"}))
    assert_same(hptio.load(f"{web.url}/m"), MODEL)
    assert pauses and all(40 < pause < 41 for pause in pauses)
    pauses.clear()
    web.trouble = first(1, (429, {"Retry-After": "86400"}))
    with pytest.raises(OSError, match=r"429 .* retry after '86400'"):
        hptio.load(f"{web.url}/m")
    assert not pauses


def test_a_file_replaced_between_two_attempts(web):
    old, new = (saved({"x": weights((MIB,), seed=s)}, format="safetensors") for s in (0, 1))
    web.files["m"] = old
    with hptio.open(f"{web.url}/m") as checkpoint:
        turns = itertools.count()
        web.trouble = lambda request: None if next(turns) else web.files.update(m=new) or "cut"
        with pytest.raises(OSError, match="replaced"):
            checkpoint["x"].read()


def test_only_a_server_that_has_answered_is_waited_for(pauses, monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    (port,), files = free_ports(1), {"m": saved(MODEL, format="safetensors")}
    with pytest.raises(OSError):
        hptio.load(f"http://{HOST}:{port}/m")
    assert not pauses
    with WebServer(port) as web:
        web.files = files
        checkpoint = hptio.open(f"{web.url}/m")
        web.trouble = lambda request: "drop"
    with checkpoint, pytest.raises(OSError, match="/m"):
        checkpoint["a"].read()
    assert len(pauses) == ATTEMPTS - 1


def test_ctrl_c_ends_the_pauses_of_all_threads(web, monkeypatch):
    main, outcomes = threading.main_thread(), []
    web.files["m"] = saved({name: weights((3 * MIB,)) for name in "ab"}, format="safetensors")
    web.trouble = lambda request: (
        None if request.headers["Range"].startswith("bytes=0-") else (429, {"Retry-After": "30"})
    )
    once = threading.Lock()
    interrupt = (
        signal.raise_signal if sys.platform == "win32" else partial(signal.pthread_kill, main.ident)
    )

    class Pause:
        def wait(seconds):
            if once.acquire(blocking=False):
                threading.Timer(0.3, interrupt, [signal.SIGINT]).start()
            outcomes.append(INTERRUPTED.wait(seconds))
            return True

    monkeypatch.setattr(retries, "INTERRUPTED", Pause)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            hptio.load(f"{web.url}/m", threads=4)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert outcomes and all(outcomes) and not INTERRUPTED.is_set()
