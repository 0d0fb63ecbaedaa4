"""What `add` takes and leaves, and what becomes of the links."""

import hashlib
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
from click.testing import CliRunner

import hptio
from hptio.cli import main
from hptio.store import objects
from tests.support import assert_same, saved
from tests.support.families import bases_by_name, model, store, tuned, write  # noqa: F401
from tests.support.folders import snapshot

# ruff: noqa: F811

BASE = model()
CHAT = tuned(BASE, 1)
DATA = saved(BASE, format="safetensors")


@pytest.fixture
def models(tmp_path):
    """A base, its fine-tune, and a quantised copy of that."""
    write(tmp_path / "models/base/model.safetensors", BASE)
    write(tmp_path / "models/chat/model.safetensors", CHAT)
    write(tmp_path / "models/chat.gguf", CHAT, "Q8_0")
    (tmp_path / "models/base/config.json").write_text("{}")
    return tmp_path / "models"


def id_of(link):
    return Path(os.readlink(link)).parent.name


def object_of(link):
    return Path(os.readlink(link)).parents[2] / f"objects/{id_of(link)}.hpt"


def put(path, data=DATA):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def reasons(report):
    return {Path(file.path).name: file.why for file in report.files if file.action == "left"}


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.chmod(0o600)
    path.write_bytes(data)


def test_files_become_links_and_come_back(store, models):
    before, digest = snapshot(models), hashlib.sha256(DATA).hexdigest()
    report = store.add(models)
    link = models / "base/model.safetensors"
    assert os.readlink(link) == f"{store.root}/view/{digest}/model.safetensors"
    assert snapshot(models)["base/config.json"] == before["base/config.json"]
    assert report.stored_bytes == sum(f.stat().st_size for f in Path(store.root).glob("objects/*"))
    assert report.files[1].bases == [str(link)]
    assert_same(hptio.load(object_of(link), framework="numpy"), BASE)
    assert not store.add(models).files
    store.restore(models)
    assert snapshot(models) == before
    assert [link.state for member in store.list() for link in member.links] == ["gone"] * 3


def test_a_dry_run_changes_nothing_and_gives_the_sizes(store, models, tmp_path):
    before = snapshot(tmp_path)
    assert len(store.add(models, dry_run=True).files) == 3 and snapshot(tmp_path) == before
    store.add(models / "chat.gguf")
    before, planned = snapshot(tmp_path), store.add(models, dry_run=True)
    assert snapshot(tmp_path) == before
    done = store.add(models)
    assert [f.action for f in planned.files] == [f.action for f in done.files]
    assert planned.stored_bytes == pytest.approx(done.stored_bytes, rel=0.01)
    assert done.files[-1].action == "rebased"


def test_what_is_left_and_why(store, tmp_path):
    folder = tmp_path / "models"
    for name in ("sha256-1", "a.incomplete", "sha256-2-partial", "b.bin", ".git/lfs/object"):
        put(folder / name)
    put(folder / "b.bin.aria2", b"")
    put(folder / "short.safetensors", DATA[:-9])
    put(folder / "notes.txt", b"text")
    os.mkfifo(folder / "pipe")
    os.link(put(tmp_path / "outside"), folder / "hard")
    (folder / "soft").symlink_to(put(tmp_path / "elsewhere"))
    (folder / "loop").symlink_to("loop")
    hptio.save(BASE, folder / "own.hpt")
    with put(folder / "open").open("ab"):
        found = reasons(store.add(folder))
    expected = dict.fromkeys(["a.incomplete", "sha256-2-partial", "b.bin"], "unfinished")
    expected |= {"short.safetensors": "bytes", "hard": "hard link", "soft": "was not named"}
    expected |= {"own.hpt": ".hpt", "open": "open for writing"}
    assert found.keys() == expected.keys()
    assert all(expected[name] in why for name, why in found.items())
    links = {path.name for path in tmp_path.rglob("*") if path.is_symlink()}
    assert links & {*os.listdir(folder), "object", "elsewhere"} == {"sha256-1", "soft", "loop"}


def test_hard_links_are_stored_together_and_joined_again(store, tmp_path):
    os.link(first := put(tmp_path / "run/1.bin"), second := tmp_path / "run/2.bin")
    third = shutil.copy2(first, tmp_path / "run/3.bin")
    assert store.add(tmp_path / "run").source_bytes == 2 * len(DATA)
    shutil.copy2(first, copy := tmp_path / "run/4.bin", follow_symlinks=False)
    store.restore(tmp_path / "run")
    assert second.samefile(first) and (first.stat().st_nlink, third.stat().st_nlink) == (2, 1)
    assert first.read_bytes() == copy.read_bytes() == DATA


@pytest.mark.parametrize("given", ["", "models--a", "models--a/snapshots/1"])
def test_in_a_hub_cache_the_last_blob_is_replaced(store, tmp_path, given):
    cache = tmp_path / "hub"
    for name, data in (("a", DATA), ("b", saved(CHAT, format="torch"))):
        put(cache / f"blobs/00/{name}", data)
        for link, target in (
            (f"blobs/{name}", f"../../blobs/00/{name}"),
            ("snapshots/1/model.safetensors", f"../../blobs/{name}"),
        ):
            (path := cache / f"models--{name}" / link).parent.mkdir(parents=True)
            path.symlink_to(target)
    before = snapshot(cache)
    (file,) = store.add(cache / given, exclude="models--b").files
    assert file.path == str(cache / "models--a/snapshots/1/model.safetensors")
    assert [name for name, each in snapshot(cache).items() if each != before[name]] == [
        "blobs/00/a"
    ]
    store.restore(cache / given)
    assert snapshot(cache) == before


def test_exclude(store, models):
    report = store.add(models, exclude=["*.gguf", "models/base/"])
    assert [file.path for file in report.files] == [str(models / "chat/model.safetensors")]


def test_a_delta_elsewhere_keeps_its_base(store, models, tmp_path):
    hptio.save(CHAT, tmp_path / "delta.hpt", base=models / "base")
    store.add(models)
    assert_same(hptio.load(tmp_path / "delta.hpt", framework="numpy"), CHAT)


def test_equal_files_keep_their_own_access_wherever_their_links_go(store, tmp_path):
    folder, stamps = tmp_path / "models", {}
    for name, mode, owner in (("a", 0o664, 0), ("b", 0o400, 7)):
        put(path := folder / name).chmod(mode)
        os.utime(path, ns=(0, mode))
        if os.geteuid() == 0:
            os.chown(path, owner, owner)
        stamps[name] = path.stat()
    assert [file.action for file in store.add(folder).files] == ["stored", "duplicate"]
    for old, new in ("ac", "ba", "cb"):
        os.rename(folder / old, folder / new)
    (folder / "copy").symlink_to(os.readlink(folder / "a"))
    store.restore(folder)
    for name, was in (("a", "b"), ("b", "a"), ("copy", "b")):
        found = (folder / name).stat()
        for field in ("st_mode", "st_uid", "st_gid", "st_mtime_ns"):
            assert getattr(found, field) == getattr(stamps[was], field)


def test_nobody_else_can_read_the_store(models, tmp_path):
    (root := tmp_path / "open").mkdir()
    root.chmod(0o755)
    hptio.Store(root).add(models)
    paths = [*root.iterdir(), *root.glob("objects/*")]
    assert not [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077]


def test_the_default_store_takes_only_its_own_disk(models, tmp_path, monkeypatch):
    monkeypatch.delenv("HPTIO_STORE", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert hptio.Store().root == str(tmp_path / "hptio/store")
    monkeypatch.setenv("HPTIO_STORE", root := str(tmp_path / "other disk"))
    monkeypatch.setattr("hptio.store.store._device_of", lambda path: path == root)
    with pytest.raises(hptio.FormatError, match=r"another disk .* --store"):
        hptio.Store().add(models)
    assert not os.path.exists(root)
    assert len(hptio.Store(root).add(models).files) == 3


def test_bad_paths_change_nothing(store, models, tmp_path):
    with pytest.raises(FileNotFoundError):
        store.add(models, tmp_path / "typo")
    with pytest.raises(hptio.FormatError, match="not local"):
        store.add("hf://org/name")
    with pytest.raises(hptio.FormatError, match="no store"):
        store.verify()
    assert not store.list() and not os.path.exists(store.root)
    assert len(store.add(tmp_path).files) == 3 and not store.add(tmp_path).files
    with pytest.raises(hptio.FormatError, match="inside the store"):
        store.add(f"{store.root}/objects")


def test_remove_waits_for_the_links_and_keeps_the_dependents(store, models, tmp_path):
    before = snapshot(models)
    store.add(models)
    id = id_of(link := models / "chat/model.safetensors")
    for start in (id[:5], "g" * 8):
        with pytest.raises(hptio.FormatError, match="store list"):
            store.remove(start)
    with pytest.raises(hptio.FormatError, match=str(link)):
        store.remove(id, force=True)
    os.rename(models / "chat", tmp_path / "moved")
    with pytest.raises(hptio.FormatError, match="was moved"):
        store.remove(id)
    assert [file.action for file in store.add(tmp_path / "moved").files] == ["learnt"]
    with pytest.raises(hptio.FormatError, match="moved/model"):
        store.remove(id)
    shutil.rmtree(tmp_path / "moved")
    assert [file.action for file in store.remove(id[:6]).files] == ["rebased", "removed"]
    assert store.verify().objects == 2
    store.restore(models)
    assert snapshot(models) == {k: v for k, v in before.items() if k.split("/")[0] != "chat"}


def test_a_store_that_has_moved_mends_its_links(store, models, tmp_path):
    before = snapshot(models)
    store.add(models)
    assert "in the store" in reasons(hptio.Store(tmp_path / "other").add(models))["chat.gguf"]
    with pytest.raises(hptio.CorruptError, match="--store"):
        hptio.Store(tmp_path / "other").restore(models)
    os.rename(store.root, tmp_path / "new")
    store = hptio.Store(tmp_path / "new")
    assert len(store.add(models).files) == 3
    assert_same(hptio.load(models / "chat", framework="numpy"), CHAT)
    assert [link.state for member in store.list() for link in member.links] == ["there"] * 3
    store.restore(models)
    assert snapshot(models) == before


@pytest.mark.parametrize("how", ["deleted", "garbage", "outdated"])
def test_the_catalogue_is_built_anew(store, models, tmp_path, how):
    store.add(models / "chat.gguf")
    old = (catalogue := Path(store.root, "catalogue.sqlite")).read_bytes()
    store.add(models)
    members = sorted(store.list(), key=lambda member: member.id)
    catalogue.unlink()
    if how != "deleted":
        catalogue.write_bytes(old if how == "outdated" else DATA)
    assert sorted(store.list(), key=lambda member: member.id) == members
    (file,) = store.add(write(tmp_path / "new.gguf", CHAT, "Q4_0")).files
    assert file.bases == [str(models / "chat/model.safetensors")]


def test_the_objects_alone_are_enough(store, models):
    store.add(models)
    id = id_of(link := models / "base/model.safetensors")
    shutil.rmtree(Path(store.root, "links"))
    os.unlink(Path(store.root, "catalogue.sqlite"))
    with pytest.raises(hptio.FormatError, match="links are not known"):
        store.remove(id)
    store.restore(link)
    assert link.read_bytes() == DATA and stat.S_IMODE(link.stat().st_mode) == 0o600
    assert [file.action for file in store.add(models / "chat").files] == ["learnt"]


@pytest.mark.parametrize("how", ["data", "index", "missing", "swapped"])
def test_verify_names_what_damage_costs_and_a_good_copy_repairs_it(store, models, tmp_path, how):
    other = write(models / "other.safetensors", model(5))
    before = snapshot(models)
    store.add(models)
    path = object_of(models / "base/model.safetensors")
    if how in ("data", "index"):
        flip(path, 9000 if how == "data" else -60)
    else:
        path.unlink()
    if how == "swapped":
        shutil.copy(object_of(other), path)
    with pytest.raises(hptio.CorruptError) as caught:
        store.verify()
    message = str(caught.value)
    assert (
        message.count("cannot be read:") == 1 and f"object {path.name[:12]} is damaged" in message
    )
    assert all(name in message for name in ("base/model", "chat/model", "chat.gguf"))
    assert "other.safetensors" not in message
    with pytest.raises(hptio.CorruptError, match="restored 1 of 4"):
        store.restore(models)
    store.add(new := write(tmp_path / "new.safetensors", newer := tuned(BASE, 2)))
    assert_same(hptio.load(new, framework="numpy"), newer)
    store.add(put(tmp_path / "good copy"))
    store.verify()
    store.restore(models)
    assert snapshot(models) == before


def test_a_file_stays_if_its_object_does_not_give_it_back(store, tmp_path, monkeypatch):
    check = objects.Objects.check

    def damaging(self, id, workers, staged):
        flip(Path(staged), 9000)
        check(self, id, workers, staged)

    monkeypatch.setattr(objects.Objects, "check", damaging)
    assert reasons(store.add(path := put(tmp_path / "model"))).keys() == {"model"}
    assert not path.is_symlink() and not store.list()


def test_the_commands(models, tmp_path, monkeypatch):
    def run(*arguments, status=0):
        result = CliRunner().invoke(main, ["store", *arguments])
        assert result.exit_code == status, result.output
        return result.output

    monkeypatch.chdir(models)
    monkeypatch.setenv("HPTIO_STORE", str(tmp_path / "store"))
    put(models / "red\x1b[31m")
    put(models / f"models--org--name/snapshots/{'1' * 40}/a.part")
    assert "Would have stored 3 files" in run("add", ".", "--dry-run", "--exclude", "*.gguf")
    text = run("add", ".")
    assert "%  over chat/model.safetensors\n" in text and "org/name@1111111/a.part is left" in text
    id = id_of(models / "chat.gguf")
    os.unlink(models / "chat.gguf")
    assert "\n   └─ chat.gguf (gone)" in (tree := run("list")) and "also red" in tree
    assert "\x1b" not in text + tree
    assert json.loads(run("list", "--json"))[2]["links"][0]["state"] == "gone"
    assert "Removed 1 object" in run("remove", id[:12])
    assert "OK: 2 objects" in run("verify")
    assert json.loads(run("restore", "base", "--json"))["stored_bytes"] == len(DATA)
    flip(object_of(models / "chat/model.safetensors"), 9000)
    assert "chat/model.safetensors" in run("verify", status=1)
