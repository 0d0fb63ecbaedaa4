"""What other commands, backups and moves do around a store must cost no model."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from tests.support import assert_same, weights

MODEL = {"w": weights((256, 256))}
BASE, HALF = "models/base/model.safetensors", "models/half.pt"


@pytest.fixture
def store(tmp_path, monkeypatch):
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    hptio.save(MODEL, "models/base/", format="safetensors")
    hptio.save({"w": MODEL["w"].astype(np.float16)}, HALF)
    return hptio.Store("store")


def shell(line):
    return subprocess.run(line, shell=True, check=True, capture_output=True).stdout


def test_no_other_command_changes_an_object(store):
    path = f"store/objects/{store.add('models').files[0].id}.hpt"
    for call in (
        lambda: hptio.unpack(path),
        lambda: hptio.unpack("store"),
        lambda: hptio.unpack("store/objects"),
        lambda: hptio.convert(path, path, dtype="bfloat16", force=True),
        lambda: hptio.pack(".", "../copy"),
    ):
        with pytest.raises(FormatError, match="store"):
            call()
    os.rename("models", "../models")
    hptio.unpack(".")
    assert store.verify().objects == 2
    assert_same(hptio.load(f"../{BASE}"), MODEL)


def test_a_copy_of_the_store_cannot_tell_that_a_link_is_gone(store):
    id = store.add(BASE).files[0].id
    shell("cp -a store new && rm -r store && mv new store && mv models renamed")
    with pytest.raises(FormatError, match="may still be in use"):
        store.remove(id)
    store.add("renamed/base"), store.restore("renamed")
    store.remove(id, force=True)
    assert_same(hptio.load("renamed/base"), MODEL)


def test_a_link_on_another_disk_is_gone_only_once_it_is_restored(store, monkeypatch):
    monkeypatch.setattr("hptio.store.links._pin", lambda record: None)
    id = store.add(BASE).files[0].id
    os.rename("models", "unplugged")
    with pytest.raises(FormatError, match="cannot be seen"):
        store.remove(id)
    os.rename("unplugged", "models")
    store.restore("models"), store.remove(id)
    assert not store.list()


def test_a_file_that_was_written_through_a_link_is_not_passed_over(store):
    store.add("models")
    Path(HALF).resolve().parent.mkdir()
    Path(HALF).write_bytes(b"new")
    with pytest.raises(CorruptError, match=r"wrote .* through the link"):
        hptio.load(HALF)


def test_the_last_copy_of_a_deltas_base_stays(store):
    hptio.save({"w": MODEL["w"] * 1.001}, "delta.hpt", base=BASE)
    id = store.add("models/base").files[0].id
    with pytest.raises(FormatError, match="name the link"):
        hptio.save(MODEL, "other.hpt", base=Path(BASE).resolve())
    os.unlink(BASE)
    with pytest.raises(FormatError, match=r"delta\.hpt is a delta over it"):
        store.remove(id)


def test_a_copy_of_a_private_link_is_restored_private(store):
    shell("cp -a models/base private && chmod 600 private/* && chmod 644 models/base/*")
    store.add("models/base", "private")
    shell("rm -r models/base && cp -r private models/base")
    store.restore("models/base")
    assert os.stat(BASE).st_mode & 0o777 == 0o600


def test_a_moved_store_mends_links_though_its_old_place_was_made_again(store):
    store.add("models")
    os.rename("store", "new")
    store.create()
    hptio.Store("new").add("models")
    assert_same(hptio.load(BASE), MODEL)


def test_only_its_owner_changes_a_store(store, monkeypatch):
    store.add(HALF)
    monkeypatch.setattr("os.geteuid", lambda: os.getuid() + 1)
    with pytest.raises(FormatError, match="another user"):
        store.add("models")
    assert len(store.list()) == 1


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_file_that_git_tracks_is_left(store):
    shell("cd models && git init -q && git add base")
    actions = {os.path.basename(each.path): each.action for each in store.add("models").files}
    assert actions == {"model.safetensors": "left", "half.pt": "stored"}
    assert not shell("git -C models diff")


def test_a_backup_of_the_store_is_passed_over(store):
    store.add("models")
    shell("cp -a store backup")
    store.add("."), store.restore(".")
    assert not [link for each in store.list() for link in each.links if "/backup/" in link.path]
    assert {path.is_symlink() for path in Path("backup/links").glob("*/*-0")} == {True}


def test_lightning_reads_a_stored_checkpoint(store):
    from hptio.integrations.lightning import CheckpointIO

    store.add("models")
    assert np.array_equal(CheckpointIO().load_checkpoint(HALF)["w"], MODEL["w"].astype("f2"))


def test_a_repair_brings_the_dependents_back_into_the_catalogue(store):
    shutil.copy(BASE, "good.safetensors")
    os.unlink(f"store/objects/{store.add('models').files[0].id}.hpt")
    os.unlink("store/catalogue.sqlite")
    store.add("good.safetensors")
    assert [bool(member.source_bytes) for member in store.list()] == [True, True]


def test_a_damaged_record_hides_no_other_damage(store):
    id = store.add("models").files[0].id
    next(Path("store/links", id).glob("*.json")).write_bytes(b"")
    os.unlink(f"store/objects/{id}.hpt")
    with (
        pytest.warns(HptioWarning, match="damaged"),
        pytest.raises(CorruptError, match=r"half\.pt"),
    ):
        store.verify()


def test_a_linked_folder_is_named_as_left(store):
    os.mkdir("ComfyUI"), os.symlink("../models", "ComfyUI/models")
    assert [each.action for each in store.add("ComfyUI").files] == ["left"]
    assert [each.action for each in store.add(".").files] == ["stored", "stored"]


def test_a_folder_that_cannot_be_listed_is_not_taken_for_done(store, monkeypatch):
    def scandir(path, listed=os.scandir):
        if str(path).endswith("models/base"):
            raise PermissionError(13, "Permission denied")
        return listed(path)

    store.add(BASE)
    monkeypatch.setattr(os, "scandir", scandir)
    assert [each.action for each in store.add("models").files] == ["left", "stored"]
    with pytest.raises(CorruptError, match="models/base: Permission denied"):
        store.restore("models")
    assert os.path.islink(BASE) and not os.path.islink(HALF)
