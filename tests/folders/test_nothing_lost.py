"""What a save must not replace, and what must not stop it."""

import errno
import fcntl
import os

import pytest

import hptio
from hptio import FormatError
from hptio.commands.info import summarise
from tests.cli.test_cli import run
from tests.support import assert_same
from tests.support.faults import NEW, OLD, before_each_call, litter_in, refuse_unnamed_files

TUNED = OLD | {"w0": NEW["w0"]}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "command", [hptio.convert, lambda src, *a, **k: hptio.merge([src], *a, **k)]
)
@pytest.mark.parametrize(
    ("dest", "theirs", "size"),
    [
        ("x.hpt", "x.hpt", None),
        ("out/", "out/model.hpt", None),
        ("out/", "out/model.safetensors", None),
        ("out/", "out/config.json", None),
        ("out/", "out/model-00002-of-00002.hpt", 20_000),
        ("out/", "out/model.hpt.index.json", 20_000),
    ],
)
def test_a_file_that_appears_meanwhile_stays(tmp_path, command, dest, theirs, size):
    hptio.save(OLD, "in/")
    (tmp_path / "in/config.json").write_text("{}")
    file = tmp_path / theirs

    def appear(*call):
        if call[0] == 1:
            file.parent.mkdir(exist_ok=True)
            file.write_text("theirs")

    with pytest.raises(FileExistsError), before_each_call(appear, ["pwritev"]):
        command("in", dest, max_shard_size=size)
    assert file.read_text() == "theirs" and litter_in(tmp_path) == []
    assert dest == theirs or os.listdir("out") == [file.name]


def by_writer(delta, dest):
    with hptio.Writer(dest) as writer, hptio.open(delta) as source:
        writer.add("w", source["w1"][:8])


def by_save(delta, dest):
    with hptio.open(delta) as source:
        hptio.save({"w": source["w1"]}, dest)


def by_background(delta, dest):
    tensor = hptio.open(delta)["w1"]
    hptio.save_async({"w": tensor}, dest).result()


@pytest.mark.parametrize("write", [by_writer, by_save, by_background])
@pytest.mark.parametrize("dest", ["first/", "second.hpt"])
def test_the_bases_of_an_open_delta_are_not_replaced(write, dest):
    hptio.save(OLD, "first/", max_shard_size=20_000)
    hptio.save(TUNED, "second.hpt", base="first")
    hptio.save(TUNED, "third.hpt", base="second.hpt")
    with pytest.raises(FormatError, match="needs as its base"):
        write("third.hpt", dest)
    assert_same(hptio.load("third.hpt"), TUNED)


def test_a_base_is_free_once_its_delta_is_closed_or_gone():
    hptio.save(OLD, "base.hpt")
    hptio.save(TUNED, "delta.hpt", base="base.hpt")
    with hptio.open("delta.hpt") as closed:
        pass
    with hptio.open("delta.hpt") as delta:
        hptio.save(delta, "delta.hpt")
        hptio.save(NEW, "base.hpt")
    assert len(closed) == 4
    assert_same(hptio.load("delta.hpt"), TUNED)


@pytest.mark.parametrize(("delta", "size"), [("delta.hpt", None), ("delta", 20_000)])
def test_a_delta_whose_metadata_changes_in_place_stays_one(delta, size):
    hptio.save(OLD, "base.hpt")
    options = {"max_shard_size": size, "metadata": {"a": "1", "b": "2"}}
    hptio.save(TUNED, delta, base="base.hpt", compress="zstd", **options)
    before = summarise(delta)
    flags = ["--metadata", "c=3", "--remove-metadata", "a", "--force"]
    flags += ["--max-shard-size", size] * bool(size)
    assert run("convert", delta, delta, *flags).exit_code == 0
    assert summarise(delta) == before | {"metadata": {"b": "2", "c": "3"}}
    assert_same(hptio.load(delta), TUNED)
    hptio.convert(delta, delta, force=True)
    assert summarise(delta)["base"] is None


def test_metadata_is_removed_from_a_safetensors_header_too():
    hptio.save(OLD, "in.safetensors", metadata={"secret": "hunter2", "kept": "1"})
    with pytest.raises(hptio.SchemaError, match="no metadata key 'typo'"):
        hptio.convert("in.safetensors", "out.hpt", remove_metadata=["secret", "typo"])
    hptio.convert("in.safetensors", "out.hpt", remove_metadata="secret")
    assert summarise("out.hpt")["metadata"] == {"kept": "1"}
    with open("out.hpt", "rb") as file:
        assert b"hunter2" not in file.read()


@pytest.mark.parametrize("code", [errno.EPERM, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS])
@pytest.mark.parametrize("dest", ["x.hpt", "out/"])
@pytest.mark.posix("modes")
def test_saving_needs_no_owners_or_modes(monkeypatch, code, dest):
    def refuse(*args, **options):
        raise OSError(code, os.strerror(code))

    hptio.save(OLD, dest)
    refuse_unnamed_files(monkeypatch)
    for name in ("fchown", "chown", "fchmod", "chmod"):
        monkeypatch.setattr(os, name, refuse)
    hptio.save(NEW, dest)
    assert_same(hptio.load(dest), NEW)


@pytest.mark.parametrize(("code", "plain"), [(None, 0), (errno.ENOTSUP, 2), (errno.EIO, 0)])
def test_macos_flushes_the_drives_cache(monkeypatch, code, plain):
    commands, plain_syncs = [], []

    def control(descriptor, command):
        commands.append(command)
        if code:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", plain_syncs.append)
    if code == errno.EIO:
        with pytest.raises(OSError, match="Input/output"):
            hptio.save(OLD, "x.hpt")
    else:
        hptio.save(OLD, "x.hpt")
        assert commands == [51, 51]
    assert len(plain_syncs) == plain and os.path.exists("x.hpt") == (code != errno.EIO)


def test_a_file_that_appears_after_the_last_check_stays(tmp_path):
    hptio.save(OLD, "in.hpt"), os.mkdir("out")
    theirs = tmp_path / "out/model.hpt"

    def appear(_, name, args):
        if os.path.abspath(args[1]) == str(theirs):
            theirs.write_text("theirs")

    with pytest.raises(FileExistsError), before_each_call(appear, ["link", "replace", "rename"]):
        hptio.convert("in.hpt", "out")
    assert theirs.read_text() == "theirs"
