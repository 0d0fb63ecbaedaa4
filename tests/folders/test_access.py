"""Nothing becomes more readable, and nothing goes that is protected or still being written."""

import mmap
import os
import stat
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import hptio
from hptio import HptioWarning
from tests.support import assert_same
from tests.support.faults import NEW, OLD
from tests.support.folders import MANIFEST

ACL = "system.posix_acl_access"
# The owner may write, user 1234 may read, and the group and others may not.
ENTRIES = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
ONE_READER = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in ENTRIES)
pytestmark = pytest.mark.posix("modes")
needs_root = pytest.mark.skipif(os.name == "posix" and os.geteuid() != 0, reason="changes owners")


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    old = os.umask(0o022)
    yield
    os.umask(old)


@pytest.fixture
def model():
    """In a folder that another user can reach."""
    with tempfile.TemporaryDirectory() as top:
        os.chmod(top, 0o777)
        hptio.save(OLD, f"{top}/m/", format="safetensors")
        yield Path(top, "m/model.safetensors")


@contextmanager
def as_nobody(*paths):
    user = os.geteuid()
    for path in paths if user == 0 else ():
        os.chown(path, 65534, -1)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError:
        pytest.skip("the file system has no extended attributes")


@needs_root
def test_owner_group_acl_and_attributes_survive_packing_in_place(model):
    os.chown(model, 1234, 4321)
    set_attribute(model, ACL, ONE_READER), set_attribute(model, "user.origin", b"run 7")
    for command, path in (hptio.pack, f"{model}.hpt"), (hptio.unpack, model):
        command(model.parent)
        assert (os.stat(path).st_uid, os.stat(path).st_gid, mode(path)) == (1234, 4321, 0o640)
        assert os.getxattr(path, ACL) == ONE_READER and os.getxattr(path, "user.origin") == b"run 7"


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_save_keeps_the_acl_and_takes_no_default_one(model, name):
    set_attribute(model.parent, "system.posix_acl_default", ONE_READER)
    hptio.save(NEW, model.parent / name, format="safetensors")
    assert ACL not in os.listxattr(model)
    set_attribute(model, ACL, ONE_READER)
    hptio.save(NEW, model.parent / name, format="safetensors")
    assert os.getxattr(model, ACL) == ONE_READER


@needs_root
def test_a_group_that_cannot_be_kept_gives_no_other_its_rights(model):
    os.chown(model, -1, 4321), model.chmod(0o640)
    hptio.pack(model.parent, model.parent.parent / "warm")  # Imports, which need our own files.
    with as_nobody(model.parent, model):
        hptio.pack(model.parent)
    assert mode(f"{model}.hpt") == 0o600


def test_a_private_model_stays_private_under_other_names(model):
    model.chmod(0o600)
    hptio.save(NEW, model.parent, format="safetensors", max_shard_size=20_000)
    assert {mode(each) for each in model.parent.iterdir()} == {0o600}


def test_a_packed_file_that_was_closed_unpacks_closed(model):
    hptio.pack(model.parent)
    os.chmod(f"{model}.hpt", 0o600)
    hptio.unpack(model.parent)
    assert mode(model) == 0o600


@pytest.mark.parametrize(
    "copy", [hptio.convert, hptio.pack, lambda src, dest: hptio.merge([src, src], dest)]
)
def test_copies_are_no_more_readable(model, copy):
    source, out = model.parent, model.parent.parent / "out"
    (source / "private").mkdir(0o700)
    for name in (".env", "private/notes", "config.json"):
        (source / name).write_text("{}")
    model.chmod(0o640), (source / ".env").chmod(0o600)
    copy(source, f"{out}/")
    modes = [mode(out / name) for name in (".env", "private", "config.json")]
    assert modes == [0o600, 0o700, 0o644] and mode(next(out.glob("model*"))) == 0o640
    assert copy is not hptio.pack or mode(out / MANIFEST) == 0o600
    hptio.convert(model, out / "one.hpt")
    assert mode(out / "one.hpt") == 0o640


@pytest.mark.parametrize("named", ["", "model.safetensors"])
def test_a_copy_takes_in_nothing_from_outside_but_weights(model, named):
    top = model.parent.parent
    (top / "home").mkdir(0o700), (top / "home/secret").write_text("{}")
    hptio.save(NEW, top / "home/vae.safetensors")
    links = {
        "data": "home",
        "config.json": "home/secret",
        "vae.safetensors": "home/vae.safetensors",
    }
    for name, target in links.items():
        (model.parent / name).symlink_to(f"../{target}")
    hptio.convert(model.parent / named, f"{top}/deep/out/")
    assert (top / "deep/out/config.json").readlink() == top / "home/secret"
    if not named:
        assert (top / "deep/out/data").readlink() == top / "home"
        assert_same(hptio.load(top / "deep/out/vae.hpt"), NEW)
        with pytest.raises(hptio.FormatError, match="is a link"):
            hptio.convert(model.parent, f"memory://{top.name}/")


@pytest.mark.parametrize("dest", [None, "copy"])
def test_hard_links_survive(model, dest):
    (model.parent / "best").mkdir()
    os.link(model, model.parent / "best/model.safetensors")
    root = model.parent.parent / dest if dest else model.parent
    hptio.pack(model.parent, root)
    assert (root / "model.safetensors.hpt").samefile(root / "best/model.safetensors.hpt")
    hptio.unpack(root)
    assert (root / "model.safetensors").samefile(root / "best/model.safetensors")


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_file_with_a_name_outside_is_not_packed_in_place(model, link):
    link(model, other := model.parent.parent / "other.safetensors")
    with pytest.warns(HptioWarning, match="another name outside"):
        assert [file.action for file in hptio.pack(other).files] == ["kept"]
    assert other.samefile(model)


def test_a_link_from_outside_loads_after_its_file_is_packed(model):
    (link := model.parent.parent / "link.safetensors").symlink_to(model)
    hptio.pack(model.parent)
    assert_same(hptio.load(link), OLD)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
@pytest.mark.parametrize("how", ["open", "mapped", "other process", "without leases"])
def test_a_file_that_is_open_for_writing_stays(model, how, monkeypatch):
    with open(model, "r+b") as file:
        holder = None
        if how == "mapped":
            holder = mmap.mmap(file.fileno(), 0)
        elif how == "other process":
            holder = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
        elif how == "without leases":
            monkeypatch.setattr("fcntl.F_SETLEASE", -1)
        if holder is not None:
            file.close()
        with pytest.warns(HptioWarning, match="open for writing"), holder or file:
            hptio.pack(model.parent)
    assert os.listdir(model.parent) == [model.name]
    with open(model, "rb"):
        hptio.pack(model.parent)
    assert not model.exists()


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_write_protected_file_is_not_replaced(model, name):
    model.chmod(0o444)
    with as_nobody(model.parent, model), pytest.raises(PermissionError, match="write-protected"):
        hptio.save(NEW, model.parent / name, format="safetensors")
    assert_same(hptio.load(model), OLD)


def test_a_read_only_subfolder_stops_a_write_to_it_before_anything_changes(model):
    folder, new = model.parent, model.parent.parent / "new"
    hptio.save(NEW, f"{new}/", format="safetensors")
    for each in (folder, new):
        (each / "docs").mkdir(), (each / "docs/notes").touch()
    hptio.pack(new, new.with_name("warm")), hptio.unpack(new.with_name("warm"))
    (folder / "docs").chmod(0o555)
    with as_nobody(folder, model, folder / "docs/notes"):
        with pytest.raises(PermissionError, match="docs"):
            hptio.pack(new, folder, force=True)
        hptio.pack(folder), hptio.verify(folder), hptio.unpack(folder)
    assert_same(hptio.load(folder), OLD)


@needs_root
def test_a_private_manifest_belongs_to_the_folders_owner(model):
    (model.parent / ".env").touch(0o600), os.chown(model.parent, 1234, -1)
    hptio.pack(model.parent)
    assert (mode(manifest := model.parent / MANIFEST), manifest.stat().st_uid) == (0o600, 1234)


def test_the_files_of_a_private_folder_stay_private_in_an_open_one(model):
    model.parent.chmod(0o700), (out := model.parent.with_name("out")).mkdir()
    hptio.pack(model.parent, out)
    assert mode(out / "model.safetensors.hpt") == 0o600


def test_a_write_protected_file_may_be_copied_over_itself(model):
    (model.parent / "object").touch(0o444), (out := model.parent.with_name("out")).mkdir()
    hptio.pack(model.parent, out)
    with as_nobody(out, *out.iterdir()):
        hptio.pack(model.parent, out, force=True)
    assert mode(out / "object") == 0o444
