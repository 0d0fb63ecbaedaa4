"""Reading from a web server, which also counts the requests and the bytes of every format."""

import base64
import gzip
import random
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import hptio
from hptio.runtime.memory import Scratch
from hptio.storage import prefetch
from hptio.storage.locating import locate
from hptio.storage.urls import redacted
from tests.support import MIB, assert_same, chunk_ranges, saved, weights, with_index
from tests.support.servers import HOST, Handler, WebServer

KINDS = [
    *({"format": name} for name in ("hpt", "safetensors", "torch", "npz", "ftz")),
    {"compress": "none"},
    {"format": "npz", "compress": hptio.Compress("deflate", level=1)},
    {"format": "ftz", "compress": hptio.Compress("gzip", level=1)},
]


@pytest.fixture(scope="module")
def model():
    small = {f"norm.{number}": weights((301,), seed=number) for number in range(200)}
    return {"first": weights((2500, 1024)), **small, "last": weights((500, 1024), seed=1)}


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_whole_read_takes_few_requests(web, model, kind, tmp_path):
    data = saved(model, **kind)
    # Threads that overtake each other in a deflate stream read some of it twice.
    threads = 1 if isinstance(kind.get("compress"), hptio.Compress) else 4
    web.files["m"], url = data, f"{web.url}/m"
    with hptio.open(url):
        opening, _ = web.traffic()
    # Each member of a zip archive has a header of its own.
    assert opening <= (20 if data.startswith(b"PK") else 2)
    assert_same(dict(hptio.load(url, framework="numpy", threads=threads)), model)
    traffic = [web.traffic()]
    for job in (
        lambda: hptio.load(url, dtype="float16", threads=threads),
        lambda: hptio.verify(url, threads=threads),
        lambda: hptio.convert(url, tmp_path / "m.safetensors", threads=threads),
        lambda: hptio.diff(url, tmp_path / "m.safetensors", threads=threads),
    ):
        job()
        traffic.append(web.traffic())
    assert max(requests for requests, _ in traffic) <= opening + 6, traffic
    assert max(size for _, size in traffic) <= len(data) + 2 * MIB, traffic
    assert not hptio.diff(data, tmp_path / "m.safetensors")


def test_requests_overlap_even_with_one_thread(web):
    web.files["m"] = saved({"x": np.zeros(60 * MIB, np.uint8)}, format="safetensors")
    together = threading.Barrier(8, timeout=30)
    web.before_answer = lambda size: size > MIB and together.wait()
    assert not hptio.load(f"{web.url}/m", threads=1)["x"].any()
    assert not together.broken


def test_a_slice_fetches_only_its_chunks(web, model):
    data = saved({"first": model["first"]})
    web.files["blocks"], web.files["m"] = data, with_index(data, lambda index: index.pop("blocks"))
    with hptio.open(f"{web.url}/blocks") as checkpoint:
        web.traffic()
        assert_same(checkpoint["first"][300:310], model["first"][300:310])
        requests, nbytes = web.traffic()
        assert requests == 1 and nbytes < 128 << 10
    sizes = [end - start for start, end in chunk_ranges(data)]
    with hptio.open(f"{web.url}/m") as checkpoint:
        for rows, requests, chunks in (
            (np.s_[300:310], 1, [1]),
            (np.s_[250:600, ::2], 1, [0, 1, 2]),
            (np.s_[::1024], 3, [0, 4, 8]),
        ):
            web.traffic()
            assert_same(checkpoint["first"][rows], model["first"][rows])
            assert web.traffic() == (requests, sum(sizes[chunk] for chunk in chunks))


@pytest.mark.parametrize("format", ["safetensors", "torch", "npz", "ftz"])
def test_a_slice_of_a_plain_tensor_fetches_only_its_rows(web, model, format):
    web.files["m"] = saved(model, format=format)
    with hptio.open(f"{web.url}/m", framework="numpy") as checkpoint:
        web.traffic()
        assert_same(checkpoint["first"][300:310], model["first"][300:310])
        assert web.traffic() == (1, 10 * 4096)


def test_reads_are_right_whatever_was_foreseen(web, monkeypatch):
    monkeypatch.setattr(prefetch, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr(prefetch, "_GROUP_BYTES", 200_000)
    monkeypatch.setattr(prefetch, "_MOST_HELD", 500_000)
    dice = random.Random(0)
    web.files["m"] = data = dice.randbytes(2 * MIB)
    source = locate(f"{web.url}/m").source

    def ranges():
        return [(dice.randrange(len(data)), dice.randrange(150_000)) for _ in range(30)]

    for _ in range(3):
        foreseen = ranges()
        plan = prefetch.PrefetchPlan(
            extent for each in foreseen for extent in source.extents(*each)
        )
        for start, size in dice.sample(foreseen + ranges(), 40):
            assert source.read(start, size) == data[start : start + size]
            assert sum(block.stop - block.start for block in plan._requests) <= 500_000
    source.close()
    assert not source.plans


def test_a_view_outlasts_the_reuse_of_blocks(web, monkeypatch):
    monkeypatch.setattr(prefetch, "BLOCK_BYTES", 50_000)
    web.files["m"] = data = random.Random(0).randbytes(2_000_000)
    source = locate(f"{web.url}/m").source
    prefetch.PrefetchPlan(source.extents(0, len(data)))
    kept = {}
    for start in range(0, len(data), 20_000):
        view = source.view(start, 20_000, Scratch())
        assert view == data[start:][:20_000]
        if not start % 140_000:
            kept[start] = view
    assert all(view == data[start:][:20_000] for start, view in kept.items())
    source.close()


def test_both_ends_of_a_file_are_asked_for_together(web, model):
    web.files["m.hpt"] = saved(model)
    together = threading.Barrier(2, timeout=30)
    web.before_answer = lambda size: together.wait()
    with hptio.open(f"{web.url}/m.hpt") as checkpoint:
        assert len(checkpoint) == len(model)
    assert web.traffic()[0] == 2 and not together.broken


def test_an_end_of_another_version_is_not_used(web):
    old, new = (saved({name: weights((MIB,))}, compress="none") for name in "ab")
    versions = iter([old, new])
    web.files = SimpleNamespace(get=lambda name: next(versions, b"third"))
    with pytest.raises(OSError, match="replaced"):
        hptio.open(f"{web.url}/m.hpt")


def test_a_connection_serves_many_ranges(web):
    web.files["m"] = data = random.Random(0).randbytes(4 * MIB)
    clients = set()
    web.trouble = lambda request: clients.add(request.client_address)
    source = locate(f"{web.url}/m").source
    for start in (MIB, 7, 2 * MIB):
        assert source.read(start, 2 * MIB) == data[start:][: 2 * MIB]
    source.close()
    assert len(clients) == 1


@pytest.mark.parametrize("trouble", ["cut", "stall"])
def test_a_long_body_that_breaks_off_is_asked_for_again(web, trouble, monkeypatch):
    monkeypatch.setattr("hptio.storage.retries.PAUSES", (0,) * 6)
    web.files["m"] = data = random.Random(0).randbytes(4 * MIB)
    source = locate(f"{web.url}/m", {"timeout": 0.5}).source
    troubles, done = [trouble], threading.Event()

    def break_off(request):
        if troubles and trouble == "stall":
            request.finish = partial(done.wait, 60)  # The connection stays open, and silent.
        return troubles and troubles.pop() and "cut"

    web.trouble = break_off
    assert source.read(9, 3 * MIB) == data[9:][: 3 * MIB]
    done.set()
    source.close()
    assert not troubles


def test_ranges_arrive_through_tls():
    context = pytest.importorskip("werkzeug.serving").generate_adhoc_ssl_context()
    with WebServer() as web:
        web.socket = context.wrap_socket(web.socket, server_side=True)
        web.files["m.hpt"] = saved(tensors := {"x": weights((5 * MIB,))})
        url = web.url.replace("http", "https") + "/m.hpt"
        assert_same(hptio.load(url, storage_options={"ssl": False}), tensors)


def test_a_certificate_is_checked(pauses):
    context = pytest.importorskip("werkzeug.serving").generate_adhoc_ssl_context()
    with WebServer() as web:
        web.socket = context.wrap_socket(web.socket, server_side=True)
        with pytest.raises(OSError, match="certificate"):
            hptio.load(web.url.replace("http", "https") + "/m")
        # It must not pass for a bucket's way to say that a file is absent.
        with pytest.raises(OSError, match="certificate"):
            locate(web.url.replace("http", "https") + "/").folder.has("config.json")
    assert not pauses and not web.requests


@pytest.mark.parametrize("most", [1000, 300_000])
def test_a_server_that_sends_the_start_of_each_range(web, most):
    web.files["m.hpt"], web.most_bytes = saved(tensors := {"x": weights((most,))}), most
    assert_same(hptio.load(f"{web.url}/m.hpt"), tensors)


def test_no_byte_is_fetched_twice_between_groups(web, monkeypatch):
    monkeypatch.setattr(prefetch, "_GROUP_BYTES", 200_000)
    web.files["m"] = saved(tensors := {f"w{n}": weights((30_001,), seed=n) for n in range(40)})
    with hptio.open(f"{web.url}/m"):
        opening, _ = web.traffic()
    assert_same(hptio.load(f"{web.url}/m"), tensors)
    assert web.traffic()[0] == opening + 1


def test_a_redirect_is_followed_again_only_once_it_has_expired(web):
    with WebServer() as cdn:
        cdn.files["blob"] = data = random.Random(0).randbytes(4 * MIB)
        signature = "?sig=1"
        web.trouble = lambda _: (302, {"Location": f"{cdn.url}/blob{signature}"})
        cdn.trouble = lambda request: None if request.path.endswith(signature) else (403, {})
        source = locate(web.url.replace("//", "//ann:p%40ss@") + "/m").source
        for start, count in ((MIB, 1), (2 * MIB, 1), (7, 2), (3 * MIB, 2)):
            signature = f"?sig={count}"
            assert source.read(start, MIB) == data[start:][:MIB]
            assert len(web.requests) == count
        source.close()
    login = "Basic " + base64.b64encode(b"ann:p@ss").decode()
    assert {headers["Authorization"] for _, headers, _ in web.requests} == {login}
    assert {headers["Authorization"] for _, headers, _ in cdn.requests} == {None}


def test_a_redirect_may_set_a_cookie(web):
    web.files["m"] = saved(tensors := {"x": weights((MIB,))})
    welcome = 307, {"Location": "/m", "Set-Cookie": "pass=1"}
    web.trouble = lambda request: None if request.headers["Cookie"] == "pass=1" else welcome
    assert_same(hptio.load(f"{web.url}/m"), tensors)


@pytest.mark.parametrize(("to", "why"), [("/m", "redirects more"), ("file:///m", "web address")])
def test_a_redirect_that_leads_nowhere(web, pauses, to, why):
    web.trouble = lambda _: (302, {"Location": to})
    with pytest.raises(OSError, match=why):
        hptio.load(f"{web.url}/m")
    assert not pauses


def test_a_proxy_and_the_options_of_a_session(web):
    with WebServer() as proxy:
        proxy.files["m"] = saved(tensors := {"x": weights((9,))})
        session = {"headers": {"x-token": "t"}, "auth": ("ann", "pass")}
        options = {"proxy": proxy.url.replace("//", "//a:b@"), "client_kwargs": session}
        assert_same(hptio.load(f"{web.url}/m", storage_options={"http": options}), tensors)
    path, headers, _ = proxy.requests[0]
    assert path == f"{web.url}/m" and not web.requests
    assert headers["X-Token"] and headers["Authorization"] and headers["Proxy-Authorization"]
    with pytest.raises(OSError, match="not 'connector'"):
        hptio.load(f"{web.url}/m", storage_options={"client_kwargs": {"connector": None}})


def test_a_token_that_ends_in_a_line_break_is_not_shown(web):
    with pytest.raises(OSError, match="Authorization") as caught:
        hptio.load(f"{web.url}/m", storage_options={"headers": {"Authorization": "hunter2\n"}})
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["gzip", "GZIP,aws-chunked", "aws-chunked", "br", "deflate"])
def test_a_file_that_a_bucket_keeps_encoded(web, monkeypatch, encoding):
    def answer(self, status, headers, body):
        real(self, status, {**headers, "Content-Encoding": encoding}, body)

    real = Handler.answer
    web.files["config.json"] = gzip.compress(b"{}") if "gzip" in encoding.lower() else b"{}"
    monkeypatch.setattr(Handler, "answer", answer)
    is_refused = encoding in ("br", "deflate")
    with pytest.raises(OSError, match=f"encoded by {encoding}") if is_refused else nullcontext():
        assert locate(f"{web.url}/config.json").source.read(0, 99) == b"{}"


@pytest.mark.parametrize("status", [202, 204, 206])
def test_a_success_without_the_file_is_no_empty_file(web, status):
    web.status = status
    with pytest.raises(OSError, match=f"answers {status}"):
        locate(f"{web.url}/config.json")


def test_downloads_that_share_a_file_do_not_mix(web, monkeypatch):
    monkeypatch.setattr("hptio.storage.remote.http.may_keep_open", lambda _: False)
    web.files, web.ranges = {str(n): bytes([n]) * (2 * MIB) for n in range(10)}, False
    together, folder = threading.Barrier(10, timeout=30), locate(f"{web.url}/").folder
    web.before_answer = lambda size: together.wait()
    with ThreadPoolExecutor(10) as pool:
        sources = list(pool.map(folder.open, web.files))
    assert all(each.read(0, 3 * MIB) == bytes([n]) * (2 * MIB) for n, each in enumerate(sources))


def test_early_hints_are_passed_over(web):
    web.files["m"] = saved(tensors := {"x": weights((MIB,))})
    web.trouble = lambda request: request.wfile.write(b"HTTP/1.1 103 Hints\r\nLink: <a>\r\n\r\n")
    assert_same(hptio.load(f"{web.url}/m"), tensors)


def test_headers_stay_with_their_origin(web):
    with WebServer() as cdn:
        cdn.files["m"], web.trouble = b"1", lambda _: (302, {"Location": f"{cdn.url}/m"})
        options = {"headers": {"PRIVATE-TOKEN": "t"}, "auth": "ann:p:w", "encoded": True}
        locate(f"{web.url}/m", options).source.close()
    (_, home, _), (_, other, _) = *web.requests, *cdn.requests
    assert home["Private-Token"] and base64.b64decode(home["Authorization"][6:]) == b"ann:p:w"
    assert set(map(str.lower, other)) == {"host", "user-agent", "accept-encoding", "range"}


@pytest.mark.parametrize("sign", "/?#")
def test_a_password_that_passes_for_a_port_is_not_shown(web, sign):
    bad = web.url.replace("//", f"//{HOST}:hunter2{sign}x@")
    for url, options in ((bad, {}), (web.url, {"proxy": bad})):
        with pytest.raises(OSError, match="in a password") as caught:
            hptio.load(f"{url}/m", storage_options=options)
        assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_no_proxy_may_name_a_port(web, monkeypatch):
    with WebServer() as proxy:
        web.files["m"] = b"1"
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", web.url.removeprefix("http://"))
        locate(f"{web.url}/m", {"trust_env": True}).source.close()
    assert not proxy.requests


def test_the_files_of_a_folder_keep_its_escapes(web):
    web.files["pr/3/model.safetensors"] = saved({"x": weights((9,))}, format="safetensors")
    hptio.load(f"{web.url}/pr%2F3/")
    assert all(path.startswith("/pr%2F3/") for path, _, _ in web.requests)


def test_ctrl_c_does_not_wait_for_a_silent_server(web):
    web.files["m"] = saved({name: weights((3 * MIB,)) for name in "ab"}, format="safetensors")
    done, outcomes = threading.Event(), []
    is_windows, main = sys.platform == "win32", threading.get_ident()
    interrupt = signal.raise_signal if is_windows else partial(signal.pthread_kill, main)
    ctrl_c = threading.Timer(0.3, interrupt, [signal.SIGINT])
    once = threading.Lock()

    def stall(size):
        if size > MIB:
            _ = once.acquire(blocking=False) and ctrl_c.start()
            outcomes.append(done.wait(30))

    web.before_answer, handler = stall, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            hptio.load(f"{web.url}/m", threads=4)
        assert not outcomes
    finally:
        signal.signal(signal.SIGINT, handler)
        done.set()


@pytest.mark.parametrize("lacks", ["ranges", "etags"])
def test_a_plain_server_is_downloaded_from_once(web, lacks):
    setattr(web, lacks, False)
    tensors = {"x": weights((300, 300))}
    web.files["m"] = saved(tensors, format="safetensors")
    with hptio.open(f"{web.url}/m") as checkpoint:
        web.files.clear()
        assert_same(checkpoint["x"][100:], tensors["x"][100:])
    assert web.traffic()[0] == 2


@pytest.mark.parametrize("ranges", [True, False])
def test_shards_and_companions_get_the_credentials(web, tmp_path, ranges):
    tensors = {"a": weights((9,)), "b": weights((8,))}
    hptio.save(tensors, tmp_path / "in", max_shard_size=1, format="safetensors")
    web.files = {f"my net/{file.name}": file.read_bytes() for file in (tmp_path / "in").iterdir()}
    web.files["my net/config.json"], web.ranges = b"{}", ranges
    options = {"https": {"unused": 1}, "headers": {"X-Token": "t"}}
    for number, name in enumerate(["", "model.safetensors.index.json"]):
        out = f"{tmp_path}/{number}/"
        hptio.convert(f"{web.url}/my%20net/{name}?sig=s", out, storage_options=options)
        assert_same(hptio.load(out), tensors)
        assert (tmp_path / str(number) / "config.json").exists()
    assert all(p.endswith("?sig=s") and h["X-Token"] == "t" for p, h, _ in web.requests)


@pytest.mark.parametrize("how", ["replaced", "removed"])
def test_a_file_that_changes_in_mid_read(web, how):
    old, new = (saved({"x": weights((MIB,), seed=s)}, format="safetensors") for s in (0, 1))
    web.files["m"] = old
    web.before_answer = lambda size: web.files.update(m=new if how == "replaced" else None)
    # Not a CorruptError, which would say that the file is damaged.
    with pytest.raises(OSError, match="replaced"):
        hptio.verify(f"{web.url}/m")


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        (404, b"", FileNotFoundError),
        (403, b"", PermissionError),
        (500, b"", OSError),
        (302, b"", Exception),
        (None, b"", hptio.FormatError),
        (None, b"<html>", hptio.FormatError),
    ],
)
def test_credentials_stay_out_of_errors(web, status, body, kind):
    web.files["m"], web.status = body, status
    url = web.url.replace("//", "//ann:hunter2@") + "/m?token=hunter2"
    with pytest.raises(kind, match=f"{web.url}/m") as caught:
        hptio.load(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    with pytest.raises(hptio.FormatError, match=f"cannot write to '{web.url}/m'"):
        hptio.save({}, url)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("ftp://ann:p@ss@host:21/a", "ftp://host:21/a"),
        ("ftp://ann:p/ss@host/a", "ftp://host/a"),
        ("zip://a::https://token@host/b?sig=1", "zip://a::https://host/b"),
        ("s3://bucket/a@b", "s3://bucket/a@b"),
        ("http://host:80/a@b", "http://host:80/a@b"),
    ],
)
def test_redaction(url, shown):
    assert redacted(url) == shown


@pytest.mark.parametrize("name", ["model.safetensors.hpt", "adapter_model.bin.hpt"])
def test_a_packed_file_is_found_in_a_folder(web, name):
    web.files[name] = saved(tensors := {"x": weights((9,))})
    assert_same(hptio.load(f"{web.url}/"), tensors)


def test_masters_are_fetched_once_for_themselves_and_their_copies(web):
    full = {"large": weights(14_000_000), **{f"w{n}": weights(300_000, seed=n) for n in range(20)}}
    tree = {"half": {name: each.astype(np.float16) for name, each in full.items()}, "full": full}
    web.files["m"] = data = saved(tree)
    assert_same(hptio.load(f"{web.url}/m"), tree)
    assert web.traffic()[1] < 1.2 * len(data)
    hptio.verify(f"{web.url}/m")
    assert web.traffic()[1] < 1.2 * len(data)


def test_a_plain_server_sends_a_file_to_pack_once(web, tmp_path):
    web.files["m"], web.ranges = saved(tensors := {"x": weights((999,))}, format="torch"), False
    hptio.pack(f"{web.url}/m", tmp_path / "m.hpt")
    assert_same(hptio.load(tmp_path / "m.hpt", framework="numpy"), tensors)
    assert sum("Range" not in headers for _, headers, _ in web.requests) == 1


def test_a_file_to_pack_or_unpack_travels_once(web, model, tmp_path):
    web.files["m.safetensors"] = data = saved(model, format="safetensors")
    hptio.pack(f"{web.url}/m.safetensors", tmp_path)
    assert web.traffic()[1] < 1.1 * len(data)
    web.files["m.safetensors.hpt"] = packed = (tmp_path / "m.safetensors.hpt").read_bytes()
    hptio.unpack(f"{web.url}/m.safetensors.hpt", tmp_path / "back")
    assert web.traffic()[1] < 1.1 * len(packed)
    assert (tmp_path / "back").read_bytes() == data
    with pytest.raises(hptio.FormatError, match="cannot be listed"):
        hptio.pack(f"{web.url}/", tmp_path / "all")
