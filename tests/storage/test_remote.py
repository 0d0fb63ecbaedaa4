"""What holds on every kind of store that can be written: S3, and the rest of fsspec."""

import gc
import io
import json
import os
import posixpath
import re
import signal
import threading
import time
import zipfile
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated

import boto3
import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from s3fs import S3FileSystem

import hptio
from hptio import Map
from hptio.cli import main
from hptio.folders.destination import Destination
from hptio.folders.options import SaveOptions
from hptio.folders.transaction import Transaction
from hptio.storage.locating import locate, locate_beside, relative_path, writable_folder
from hptio.storage.remote import backend_at, multipart
from hptio.storage.remote import s3 as s3_module
from hptio.storage.remote.publishing import upload
from tests.packing.test_formats import external
from tests.support import MIB, assert_same, run_python, saved, weights
from tests.support.descriptors import run_with_256_files
from tests.support.folders import build
from tests.support.servers import HOST, KEY, SECRET, s3_server

SUFFIXES = ["hpt", "safetensors", "pt", "npz", "ftz"]


def model(seed=0, rows=64):
    return {name: weights((rows, 1024), seed=seed + 10 * i) for i, name in enumerate("abc")}


def assert_loads(place, name, expected):
    found = hptio.load(place / name, framework="numpy", **place.keywords)
    assert_same(dict(found), expected)


class Place:
    def __init__(self, url, options):
        self.url, self.options, self.keywords = url, options, {"storage_options": options}
        # An instance of its own, as another process would have.
        self.fs, self.path = fsspec.url_to_fs(
            url, skip_instance_cache=True, use_listings_cache=False, **options
        )

    def __truediv__(self, name):
        return f"{self.url}/{name}"

    def put(self, name, data):
        self.fs.pipe_file(f"{self.path}/{name}", data)

    def contents(self):
        names = self.fs.find(self.path)
        return {name.removeprefix(f"{self.path}/"): self.fs.cat_file(name) for name in names}


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, s3_server(tmp_path_factory.mktemp("s3")) as url:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        client(url).create_bucket(Bucket="weights")
        yield url


def client(endpoint):
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=endpoint, region_name="us-east-1", **keys)


@pytest.fixture
def s3(endpoint):
    options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
    yield Place(f"s3://weights/{os.urandom(4).hex()}", options)
    assert not client(endpoint).list_multipart_uploads(Bucket="weights").get("Uploads")


@pytest.fixture
def memory():
    yield Place(f"memory://{os.urandom(4).hex()}", {})
    fsspec.filesystem("memory").store.clear()


@pytest.fixture(params=["s3", "memory"])
def place(request):
    return request.getfixturevalue(request.param)


class Calls(list):
    """The S3 calls made. `before` may raise in the place of one."""

    def before(self, method, arguments):
        pass


def refusal(code):
    """What s3fs makes of an answer with that error."""
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    return translate_boto_error(ClientError({"Error": {"Code": code}}, "Operation"))


@pytest.fixture
def calls(monkeypatch):
    made, call = Calls(), S3FileSystem._call_s3

    async def recording(self, method, *lists, **arguments):
        made.append(method)
        made.before(method, arguments)
        return await call(self, method, *lists, **arguments)

    monkeypatch.setattr(S3FileSystem, "_call_s3", recording)
    monkeypatch.setattr(S3FileSystem, "call_s3", fsspec.asyn.sync_wrapper(recording))
    return made


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_file_has_the_bytes_of_a_local_one(place, suffix, tmp_path):
    name = f"a [1] b.{suffix}"
    hptio.save(model(), place / name, **place.keywords)
    hptio.save(model(), tmp_path / name)
    assert place.contents() == {name: (tmp_path / name).read_bytes()}
    assert_loads(place, name, model())


@dataclass
class Net(hptio.Savable, hptio.FromSafeTensors):
    a: np.ndarray
    heads: Annotated[int, Map(config="heads")]


def test_classes_and_the_writer(place):
    net, options = Net(weights((4, 4)), 7), place.keywords
    net.save(place / "net.hpt", **options)
    assert Net.load(place / "net.hpt", **options).heads == 7
    assert Net.read_meta(place / "net.hpt", **options).a.shape == (4, 4)
    net.to_safetensors(place / "hub/", **options)
    place.put("hub/config.json", b'{"heads": 9}')
    for name in ("hub", "hub/", "hub/model.safetensors"):
        found = Net.from_safetensors(place / name, **options)
        assert_same(vars(found), {"a": net.a, "heads": 9})
    for name, limit in (("w.hpt", None), ("w.safetensors", None), ("w", 1)):
        with hptio.Writer(place / name, max_shard_size=limit, **options) as writer:
            for key, tensor in model().items():
                writer.add(key, tensor)
        assert_loads(place, name, model())


def test_the_commands(place, tmp_path):
    def run(*arguments):
        flags = [f"--storage-option={key}={value}" for key, value in place.options.items()]
        result = CliRunner().invoke(main, [*map(str, arguments), *flags])
        return result.exit_code, result.output

    hptio.save(model(), f"{tmp_path}/hub/")
    (tmp_path / "hub/config.json").write_text("{}")
    assert run("convert", tmp_path / "hub", place / "m", "--dry-run")[0] == 0
    assert not place.contents()
    assert run("convert", tmp_path / "hub", place / "m")[0] == 0
    assert sorted(place.contents()) == ["m/config.json", "m/model.hpt"]
    assert "--force" in run("convert", tmp_path / "hub", place / "m")[1]
    assert run("convert", place / "m", place / "m", "--max-shard-size=1", "--force")[0] == 0
    assert run("merge", place / "m", place / "m", "-o", place / "mean.pt")[0] == 0
    assert "--force" in run("merge", place / "m", "-o", place / "mean.pt")[1]
    assert run("diff", place / "mean.pt", tmp_path / "hub")[0] == 0
    assert run("verify", place / "m")[0] == 0
    assert len(json.loads(run("info", place / "m", "--stats", "--json")[1])["tensors"]) == 3
    assert run("convert", place / "m", tmp_path / "back")[0] == 0
    assert sorted(os.listdir(tmp_path / "back")) == ["config.json", "model.hpt"]
    assert run("info", place / "no") == (2, f"error: {place / 'no'}: No such file or directory\n")


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_pack_and_unpack_in_every_direction(place, tmp_path):
    def files_at(name):
        found = place.contents().items()
        return {k.removeprefix(f"{name}/"): v for k, v in found if k.startswith(f"{name}/")}

    hptio.save(model(), source := tmp_path / "m", format="safetensors", max_shard_size=1)
    build(source, {"config.json": "{}", ".git/HEAD": "ref", "a [1]/empty": ""})
    external({"w": weights((99, 99))}, source / "a [1]/model.onnx", location="model.onnx_data")
    (source / "link.json").symlink_to("config.json")
    (source / "hard.json").hardlink_to(source / "config.json")
    before, options = files_in(source), place.keywords
    hptio.pack(source, place / "packed", dry_run=True, **options)
    assert not place.contents()
    first = hptio.pack(source, place / "packed", **options)
    assert_loads(place, "packed", model())
    hptio.verify(place / "packed", **options)
    hptio.unpack(place / "packed", place / "plain/", **options)
    assert files_at("plain") == before
    second = hptio.pack(place / "plain", tmp_path / "packed", **options)
    assert [each.new_path for each in second.files] == [each.new_path for each in first.files]
    assert (tmp_path / "packed/a [1]/model.onnx_data.hpt").exists()
    hptio.unpack(tmp_path / "packed", tmp_path / "back")
    hptio.unpack(place / "packed", tmp_path / "direct", **options)
    assert files_in(tmp_path / "back") == files_in(tmp_path / "direct") == before
    place.fs.rm_file(f"{place.path}/packed/model-00002-of-00003.safetensors.hpt")
    with pytest.raises(hptio.CorruptError, match="lost"):
        hptio.unpack(place / "packed", tmp_path / "less", **options)


def test_packing_one_file_over_a_base_in_the_store(place, tmp_path):
    def run(*arguments):
        flags = [f"--storage-option={key}={value}" for key, value in place.options.items()]
        return CliRunner().invoke(main, [*map(str, arguments), *flags])

    place.put("base.safetensors", saved(model(), format="safetensors"))
    place.put("t.safetensors", data := saved({**model(), "d": np.ones(9)}, format="safetensors"))
    pack = "pack", place / "t.safetensors", place / "out/", "--base", place / "base.safetensors"
    assert "needs ../base.safetensors" in run(*pack).output
    assert "--force" in run(*pack).output and run(*pack, "--force").exit_code == 0
    assert len(place.contents()["out/t.safetensors.hpt"]) < len(data) / 10
    for dest in (place / "back.st", tmp_path / "back.st"):
        assert run("unpack", place / "out/t.safetensors.hpt", dest).exit_code == 0
    assert place.contents()["back.st"] == (tmp_path / "back.st").read_bytes() == data


def test_what_pack_refuses_in_a_store(place, tmp_path):
    hptio.save(model(), tmp_path / "m", format="safetensors", max_shard_size=1)
    hptio.pack(tmp_path / "m", place / "m", **place.keywords)
    place.put("a.pt", saved(model(), format="torch"))
    (build(tmp_path / "linked", {}) / "secret").symlink_to(__file__)
    before = place.contents()
    for src, dest, kind, why in [
        (place / "m", None, hptio.FormatError, "in place"),
        (place / "m", place / "m/", hptio.FormatError, "in place"),
        (place / "m", place / "m/in", hptio.FormatError, "lies inside"),
        (place / "a.pt", place / "a.pt", hptio.FormatError, "its own source"),
        (place / "m", place / "a.pt", NotADirectoryError, "expected a folder"),
        (place / "absent", place / "new/", FileNotFoundError, "absent"),
        (tmp_path / "m", place / "m", hptio.FormatError, "could mix"),
        (tmp_path / "linked", place / "new", hptio.FormatError, "is a link"),
    ]:
        with pytest.raises(kind, match=why):
            hptio.pack(src, dest, force=True, **place.keywords)
    assert place.contents() == before


def test_an_upload_that_broke_off_does_not_unpack_in_silence(s3, tmp_path, calls):
    def fail(method, arguments):
        if method == "complete_multipart_upload" and arguments["Key"].endswith("/m/config.json"):
            raise OSError("gone")

    for inside in ("m", "m/sub"):
        hptio.save(model(), f"{tmp_path / inside}/", format="safetensors")
    build(tmp_path / "m", {"config.json": "{}"})
    calls.before = fail
    with pytest.raises(OSError, match="gone"):
        hptio.pack(tmp_path / "m", s3 / "m", **s3.keywords)
    with pytest.raises(hptio.CorruptError, match="lost"):
        hptio.unpack(s3 / "m", tmp_path / "back", **s3.keywords)


@pytest.mark.posix("names")
def test_keys_that_s3fs_takes_for_others(s3, tmp_path):
    for name in ("m", "m/config.json"):
        s3.put(name, b"")
    try:
        hptio.pack(s3 / "m/", tmp_path / "m", **s3.keywords)
    except NotADirectoryError:
        assert not (tmp_path / "m").exists()
    else:  # Some servers show only the folder.
        assert (tmp_path / "m" / "config.json").is_file()
    with pytest.raises(OSError, match="names a version"):
        hptio.pack(build(tmp_path / "odd", {"a?versionId=1": "a"}), s3 / "odd", **s3.keywords)


def test_options_under_a_protocol_serve_two_stores(s3, memory):
    hptio.save(model(), memory / "m.hpt")
    hptio.convert(memory / "m.hpt", s3 / "m.hpt", storage_options={"s3": s3.options})
    assert_loads(s3, "m.hpt", model())


def test_options_under_a_protocol_serve_its_other_name(s3):
    store, _ = backend_at("s3a://bucket/m.hpt", {"s3": s3.options})
    assert store.fs.storage_options.items() >= s3.options.items()


def test_a_chain(memory):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
        members.writestr("net/model.safetensors", saved(model(), format="safetensors"))
        members.writestr("net/config.json", '{"heads": 3}')
    memory.put("all.zip", archive.getvalue())
    net = Net.from_safetensors(f"zip://net::{memory / 'all.zip'}")
    assert_same(vars(net), {"a": model()["a"], "heads": 3})


@pytest.mark.parametrize("cache", ["simplecache", "filecache"])
def test_a_cache_is_read_through_but_not_written_through(memory, cache):
    hptio.save(model(), memory / "m", max_shard_size=1)
    url, before = f"{cache}::{memory / 'm'}", memory.contents()
    assert_same(hptio.load(url), model())
    with pytest.raises(hptio.FormatError, match="old file"):
        hptio.save(model(seed=1), url)
    assert memory.contents() == before


def test_a_chain_takes_turns_although_it_claims_to_be_asynchronous(tmp_path):
    store, _ = backend_at(f"dir://m.hpt::file://{tmp_path}", None)
    assert store.fs.async_impl and store.connection_lock is store.connection_lock


def test_file_urls_are_local_paths(tmp_path):
    path = tmp_path / "a b.hpt"
    path.touch(0o640)
    hptio.save(model(), path.as_uri())
    assert path.stat().st_mode & 0o777 == 0o640 or os.name == "nt"
    assert_same(hptio.load(f"file://{path}"), model())
    with_host = (tmp_path / "shards").as_uri().replace("file://", "file://localhost")
    hptio.save(model(), with_host, max_shard_size=1)
    assert (tmp_path / "shards/model-00001-of-00003.hpt").exists()


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_failed_upload_leaves_the_old_file(place, failure):
    hptio.save(model(), place / "m.hpt", **place.keywords)
    before = place.contents()
    with pytest.raises(failure), hptio.Writer(place / "m.hpt", **place.keywords) as writer:
        writer.add("x", np.zeros(18 * MIB, np.uint8), "none")
        assert place.contents()["m.hpt"] == before["m.hpt"]
        raise failure
    del writer
    gc.collect()
    assert place.contents() == before


@pytest.mark.parametrize("step", ["upload_part", "complete_multipart_upload"])
def test_a_refused_step_aborts_the_upload(s3, calls, step):
    def refuse(method, arguments):
        if method == step and arguments.get("PartNumber", 2) == 2:
            raise PermissionError("Access Denied")

    calls.before = refuse
    with pytest.raises(PermissionError, match=r"m\.safetensors"):
        hptio.save(model(rows=1500), s3 / "m.safetensors", **s3.keywords)
    assert calls[-1] == "abort_multipart_upload"
    assert not s3.contents()


@pytest.mark.posix("fork")
def test_ctrl_c_while_the_upload_is_being_created(s3, calls):
    def interrupt(method, arguments):
        if method == "create_multipart_upload":
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    calls.before = interrupt
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            hptio.save(model(rows=1000), s3 / "m.safetensors", **s3.keywords)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert calls[-2:] == ["create_multipart_upload", "abort_multipart_upload"]


def test_a_file_system_that_shows_files_as_they_grow(tmp_path):
    url = f"dir://m.hpt::file://{tmp_path}"
    hptio.save(model(), url)
    with pytest.raises(RuntimeError), hptio.Writer(url) as writer:
        writer.add("x", weights((MIB,)))
        assert len(os.listdir(tmp_path)) == 2
        raise RuntimeError
    assert os.listdir(tmp_path) == ["m.hpt"]
    assert_same(hptio.load(url), model())


def test_a_large_file_takes_few_requests(s3, calls):
    large = model(rows=1500)
    hptio.save(large, s3 / "m.safetensors", **s3.keywords)
    assert calls.count("upload_part") == 3
    calls.clear()
    assert_loads(s3, "m.safetensors", large)
    assert calls == ["head_object"] + ["get_object"] * 4


def test_the_parts_hold_the_largest_object():
    sizes = [multipart.part_bytes(number + 1) for number in range(10_000)]
    assert min(sizes) >= 5 * MIB and max(sizes) <= 5 << 30 and sum(sizes) >= 5 << 40


def test_too_many_parts_are_refused(s3, monkeypatch):
    monkeypatch.setattr(s3_module._S3Upload, "most_parts", 1)
    with pytest.raises(OSError, match="max_shard_size"):
        hptio.save(model(rows=1000), s3 / "m.safetensors", **s3.keywords)
    assert not s3.contents()


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("how", ["replaced", "removed"])
def test_a_file_that_changes_in_mid_read_is_an_error(place, suffix, how):
    name = f"m.{suffix}"
    place.put(name, saved(model(), format="torch" if suffix == "pt" else suffix))
    with hptio.open(place / name, **place.keywords) as checkpoint:
        checkpoint["a"].read()
        if how == "replaced":
            hptio.save(model(seed=1), place / name, **place.keywords)
        else:
            place.fs.rm_file(f"{place.path}/{name}")
        with pytest.raises(OSError, match="replaced or removed"):
            checkpoint["b"].read()


@pytest.mark.parametrize("how", ["host", "option", None])
def test_parts_of_equal_size_for_servers_like_r2(s3, calls, monkeypatch, how):
    def insist_on_equal_parts(method, arguments):
        if method == "upload_part":
            sizes[arguments["PartNumber"]] = len(arguments["Body"])
        if method == "complete_multipart_upload" and sizes[1] != sizes[2]:
            raise refusal("InvalidPart")

    sizes, calls.before = {}, insist_on_equal_parts
    monkeypatch.setattr(multipart, "part_bytes", lambda number: (4 + number) * MIB)
    if how == "host":
        monkeypatch.setattr(s3_module, "_EQUAL_PARTS_HOST", HOST)
    options = {**s3.options, "default_block_size": 5 * MIB, "fixed_upload_size": how == "option"}
    with nullcontext() if how else pytest.raises(OSError, match="fixed_upload_size"):
        hptio.save(model(rows=1000), s3 / "m.safetensors", storage_options=options)
    assert len(s3.contents()) == bool(how)


def test_a_server_without_if_match_that_sends_short_ranges(s3, monkeypatch):
    def call(store, method, path, Range, **arguments):
        start, end = map(int, Range.removeprefix("bytes=").split("-"))
        assert "IfMatch" not in arguments
        return real(store, method, path, Range=f"bytes={start}-{min(end, start + 200_000)}")

    s3.put("m.hpt", saved(model()))
    real = s3_module.S3Backend.call
    monkeypatch.setattr(s3_module.S3Backend, "call", call)
    assert_loads(s3, "m.hpt", model())


def test_another_writer_is_seen_despite_cached_listings(place):
    place.put("m/model.hpt", saved(model()))
    assert_loads(place, "m", model())
    place.fs.rm_file(f"{place.path}/m/model.hpt")
    place.put("m/model.safetensors", saved(model(1, rows=3), format="safetensors"))
    assert_loads(place, "m", model(1, rows=3))


def test_saving_again_into_a_folder(place):
    place.put("m/notes.txt", b"kept")
    shards = []
    for seed, (limit, count) in enumerate([(1, 4), (1, 4), ("600kB", 3), (None, 1), (1, 4)]):
        hptio.save(model(seed), place / "m", max_shard_size=limit, **place.keywords)
        assert_loads(place, "m", model(seed))
        names = list(place.contents())
        assert len(names) == count + 1 and "m/notes.txt" in names
        shards += [name for name in names if "-of-" in name]
    # This is why an old index can never lead to a new shard.
    assert len(set(shards)) == len(shards)
    assert all(re.fullmatch(r"m/model-\w{16}-\d{5}-of-\d{5}\.hpt", name) for name in shards)


def test_a_failure_at_any_request_leaves_one_whole_model(s3, calls):
    def save(seed):
        two = {name: np.full(4, seed) for name in "ab"}
        hptio.save(two, s3 / "m", max_shard_size=1, **s3.keywords)

    def fail(method, arguments):
        if len(calls) == number:
            raise OSError("the network is down")

    save(0)
    calls.clear()
    save(0)
    outcomes, last = set(), 0
    for number in range(1, len(calls) + 1):
        calls.clear()
        calls.before = fail
        try:
            save(number)
        except OSError as error:
            assert "network is down" in str(error)
        del calls.before
        found = hptio.load(s3 / "m", **s3.keywords)
        (seed,) = {*found["a"], *found["b"]}
        assert seed in (last, number)
        outcomes.add(seed == number)
        last = seed
    assert outcomes == {True, False}


@pytest.mark.posix("fork")
def test_use_after_a_fork_and_at_exit(s3):
    s3.put("m.hpt", saved({"a": np.arange(5)}))
    code = f"""
import atexit, gc, os, weakref, hptio
options = {s3.keywords!r}
checkpoint = hptio.open({s3 / "m.hpt"!r}, **options)
parents = weakref.ref(checkpoint.folder.backend.fs)
if not (child := os.fork()):
    total = int(checkpoint["a"].read().sum())
    gc.collect()  # Closing the parent's connections would stall its next request.
    os._exit(total if parents() else 1)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 10
atexit.register(hptio.save, checkpoint, {s3 / "last/"!r}, **options)
"""
    assert run_python(code).returncode == 0
    assert_loads(s3, "last", {"a": np.arange(5)})


def test_a_missing_file_is_not_taken_for_a_missing_bucket(s3):
    with pytest.raises(FileNotFoundError, match="No such file"):
        hptio.load(s3 / "bucket.hpt", **s3.keywords)


def test_a_missing_bucket_is_not_created(s3):
    if os.environ.get("HPTIO_TEST_WEED"):
        pytest.skip("SeaweedFS creates a bucket at the first upload")
    with pytest.raises(FileNotFoundError, match="bucket"):
        hptio.save(model(), "s3://no-such-place/m/", **s3.keywords)


@pytest.fixture(params=["s3", "memory", "local"])
def anywhere(request, tmp_path):
    if request.param == "local":
        return Place(str(tmp_path), {})
    return request.getfixturevalue(request.param)


def test_relative_paths(anywhere):
    hptio.save(model(), anywhere / "base/", **anywhere.keywords)
    hptio.save(model(), anywhere / "tuned/", **anywhere.keywords)
    source, folder = locate(anywhere / "base/model.hpt", anywhere.options)

    def destination(name):
        return Destination(anywhere / name, SaveOptions(storage_options=anywhere.options))

    home = destination("tuned/delta.hpt").home
    assert relative_path(home, folder, "model.hpt") == "../base/model.hpt"
    found = locate_beside(home, "../base/model.hpt")
    assert found.source.read(0, source.size) == source.read(0, source.size)
    assert found.folder.names() == locate_beside(home, "../base").folder.names() == ["model.hpt"]
    hptio.save(model(), anywhere / "tuned/delta.hpt", base=anywhere / "base", **anywhere.keywords)
    for name in ("base/model.hpt", "base", "base/"):
        with pytest.raises(hptio.FormatError, match=r"delta\.hpt needs as its base"):
            hptio.save(model(), anywhere / name, **anywhere.keywords)
    for name in ("base/other.hpt", "tuned/model.hpt", "tuned", "new/"):
        hptio.save(model(), anywhere / name, **anywhere.keywords)
    for hostile in ("memory://x", "zip::memory://x", "/etc/hostname", "file:x", "../" * 40 + "x"):
        with pytest.raises(FileNotFoundError):
            locate_beside(home, hostile)


def test_no_relative_path_leads_to_another_store(s3, memory, tmp_path):
    urls = [s3 / "a/", "s3://other/a/", memory / "a/", f"{tmp_path}/"]
    options = SaveOptions(storage_options={"s3": s3.options})
    first, *others = (Destination(url, options).home for url in urls)
    assert [relative_path(first, other) for other in others] == [None] * 3


def test_walking_a_tree(anywhere):
    wanted = [".gitattributes", "a [1]/b/c.bin", "a [1]/empty", "z"]
    for name in [*wanted, ".git/HEAD", "a [1]/.hptio-0.tmp", "../m2/other"]:
        path = posixpath.normpath(f"{anywhere.path}/m/{name}")
        if not anywhere.options:
            anywhere.fs.makedirs(os.path.dirname(path), exist_ok=True)
        anywhere.fs.pipe_file(path, b"" if name.endswith("empty") else b"x")
    folder = locate(anywhere / "m", anywhere.options).folder
    assert folder.walk() == wanted
    assert all(map(folder.has, wanted))
    assert not any(map(folder.has, ["a [1]", "a", "z/z"]))
    with pytest.raises(FileNotFoundError):
        folder.at("absent").walk()


@pytest.mark.parametrize("size", [4, 9 * MIB])
def test_without_replace_a_file_that_appeared_meanwhile_stays(anywhere, size):
    folder = writable_folder(anywhere.url, anywhere.options)
    with folder.new_file("free", False, replace=False) as sink:
        sink.write(b"ours")
    with pytest.raises(FileExistsError), folder.new_file("x", False, replace=False) as sink:
        sink.write(bytes(size))
        anywhere.put("x", b"theirs")
    assert anywhere.contents() == {"free": b"ours", "x": b"theirs"}


@pytest.mark.parametrize("size", [4, 9 * MIB])
def test_on_s3_the_server_refuses_to_replace(s3, monkeypatch, size):
    monkeypatch.setattr(s3_module.S3Backend, "check_absent", lambda store, path: None)
    s3.put("x", theirs := bytes(size - 1) + b"!")
    with pytest.raises(FileExistsError), upload(*backend_at(s3 / "x", s3.options), False) as sink:
        sink.write(bytes(size))
    assert s3.contents() == {"x": theirs}


@pytest.mark.parametrize("size", [0, 4, 9 * MIB])
@pytest.mark.parametrize("trouble", ["lost answer", "conflict"])
def test_a_last_step_that_is_repeated_succeeds(s3, monkeypatch, pauses, size, trouble):
    def call(store, method, path, **arguments):
        if "IfNoneMatch" in arguments and not repeated:
            repeated.append(method)
            if trouble == "conflict":
                raise refusal("ConditionalRequestConflict")
            real(store, method, path, **arguments)
        return real(store, method, path, **arguments)

    real, repeated = s3_module.S3Backend.call, []
    monkeypatch.setattr(s3_module.S3Backend, "call", call)
    with upload(*backend_at(s3 / "x", s3.options), False) as sink:
        sink.write(b"x" * size)
    assert repeated and s3.contents() == {"x": b"x" * size}


def test_a_folder_that_may_not_replace_changes_nothing(place):
    folder = writable_folder(place.url, place.options)
    with pytest.raises(FileExistsError), Transaction(folder, replace=False) as change:
        for name in ("sub/config", "shard", "index"):
            with change.new_file(name) as sink:
                sink.write(b"ours")
        place.put("index", b"theirs")
        place.put("stale", b"theirs")
    assert place.contents() == {"index": b"theirs", "stale": b"theirs"}


@pytest.mark.large
def test_more_shards_than_open_files(s3):
    code = f"""
model, url, options = {{f"w{{n}}": np.full(3, n) for n in range(400)}}, sys.argv[1], {s3.keywords!r}
hptio.save(model, url, max_shard_size=1, **options)
found = hptio.load(url, **options)
assert all(np.array_equal(found[name], model[name]) for name in model)
"""
    run_with_256_files(code, s3 / "m")
