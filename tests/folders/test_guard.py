"""No command replaces or removes a file that a delta needs, in whatever process it was made."""

import os
import shutil
import subprocess
import sys
import time

import pytest

import hptio
from hptio import FormatError, HptioError, HptioWarning
from hptio.folders.transaction import remove_folder
from tests.support import assert_same, saved
from tests.support.faults import NEW, OLD, before_each_call, by_writer

TUNED = OLD | {"w0": NEW["w0"]}
refused = pytest.raises(FormatError, match=r"which \S*\.hpt needs as its base")


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    os.mkdir(tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")


def pair(base="base/"):
    hptio.save(OLD, "base/", format="safetensors")
    hptio.save(TUNED, "far/tuned/", base=base)


def by_pack(tree, dest):
    hptio.save(tree, "new/", format="safetensors")
    hptio.pack("new", dest, force=True)


WRITES = [
    lambda: hptio.save(NEW, "base/model.safetensors"),
    lambda: hptio.save(NEW, "base", format="safetensors", max_shard_size=20_000),
    lambda: hptio.save_async(NEW, "base/model.safetensors").result(),
    lambda: by_writer(NEW, "base/model.safetensors"),
    lambda: hptio.convert(saved(NEW), "base", force=True),
    lambda: hptio.merge([saved(NEW)], "base", force=True),
    lambda: by_pack(NEW, "base"),
    lambda: remove_folder("base"),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("base", ["base/", "base/model.safetensors"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_every_write_is_refused_until_the_delta_is_gone(write, base, is_packed):
    pair(base)
    if is_packed:
        hptio.pack("base")
    with refused:
        write()
    assert_same(hptio.load("far/tuned"), TUNED)
    shutil.rmtree("far")
    write()


def test_another_process_knows():
    pair()
    command = [
        "convert",
        "base",
        "base",
        "--dtype",
        "float16",
        "--format",
        "safetensors",
        "--force",
    ]
    result = subprocess.run(
        [sys.executable, "-m", "hptio", *command], capture_output=True, text=True
    )
    assert (
        result.returncode == 2
        and f"{os.path.normpath('far/tuned/model.hpt')} needs" in result.stderr
    )


@pytest.mark.parametrize(
    "move",
    [
        lambda: os.rename("far/tuned/model.hpt", "far/tuned/best.hpt"),
        lambda: os.rename("far/tuned", "far/other"),
        lambda: (os.chdir(".."), os.rename("work", "moved"), os.chdir("moved")),
        lambda: os.chdir(shutil.copytree(".", "../copy", copy_function=shutil.copy)),
    ],
)
def test_it_follows_the_users_mv_and_cp(move):
    pair()
    move()
    with refused:
        hptio.save(NEW, "base/model.safetensors")


def test_a_base_that_has_moved_away_is_kept_and_a_mere_copy_is_free():
    pair()
    hptio.save(NEW, shutil.copy("base/model.safetensors", "copy.safetensors"))
    os.symlink("base/model.safetensors", "link.safetensors")
    os.link("base/model.safetensors", "hard.safetensors")
    hptio.save(NEW, "link.safetensors"), hptio.save(NEW, "hard.safetensors")
    os.rename("base", "moved")
    with refused:
        hptio.save(NEW, "moved/model.safetensors")
    assert_same(hptio.load("far/tuned", base="moved"), TUNED)


def test_a_delta_from_elsewhere_counts_beside_its_base_or_once_it_was_opened(tmp_path):
    pair()
    hptio.save(NEW, "last.hpt"), hptio.save(NEW, "best.hpt", base="last.hpt")
    shutil.rmtree(tmp_path / "state")
    with refused:
        hptio.save(OLD, "last.hpt")
    hptio.verify("far/tuned")
    with refused:
        hptio.save(NEW, "base/model.safetensors")


def test_a_new_form_may_not_hide_a_base_that_is_named_by_its_folder():
    hptio.save(OLD, "base/", format="torch")
    hptio.save(TUNED, "by_folder.hpt", base="base")
    hptio.save(TUNED, "by_file.hpt", base="base/pytorch_model.bin")
    for dest in ("base", "base/model.safetensors"):
        with refused:
            hptio.save(NEW, dest)
    os.unlink("by_folder.hpt")
    hptio.save(NEW, "base")
    assert_same(hptio.load("by_file.hpt", framework="numpy"), TUNED)


@pytest.mark.parametrize("first", ["delta", "replacement"])
def test_a_delta_and_the_replacement_of_its_base_cannot_both_succeed(first):
    hptio.save(OLD, "base/")
    jobs = [lambda: hptio.save(TUNED, "tuned/", base="base"), lambda: hptio.save(NEW, "base/")]
    outer, inner = jobs if first == "delta" else jobs[::-1]
    meanwhile = before_each_call(lambda number, *_: number or inner(), ["pwritev"])
    with pytest.raises(HptioError, match="base"), meanwhile:
        outer()
    assert_same(*((hptio.load("base"), NEW) if first == "delta" else (hptio.load("tuned"), TUNED)))
    assert os.path.exists("tuned") == (first != "delta")


def test_without_a_state_folder_a_delta_is_written_with_a_warning(tmp_path):
    (tmp_path / "state").touch()
    with pytest.warns(HptioWarning, match="XDG_STATE_HOME"):
        pair()
    assert_same(hptio.load("far/tuned"), TUNED)


def test_notes_go_with_their_bases(tmp_path):
    with hptio.CheckpointManager("run", keep=1, full_every=2) as run:
        for step in range(21):
            run.save(step, OLD | {"w0": OLD["w0"] + step})
            run.restore()
    assert len(os.listdir(tmp_path / "state/hptio/deltas")) <= 1


@pytest.mark.parametrize("sharded", [False, True])
def test_a_stale_original_never_hides_a_packed_file(sharded):
    options = {"format": "safetensors", "max_shard_size": 20_000 if sharded else None}
    hptio.save(OLD, "top/deployed/", **options), hptio.save(NEW, "new/", **options)
    hptio.pack("new")
    shutil.copytree("new", "top/deployed", dirs_exist_ok=True)
    for use in (lambda: hptio.load("top/deployed"), lambda: hptio.convert("top", "out")):
        with pytest.raises(FormatError, match="which differ"):
            use()
    hptio.pack("new", "top/deployed", force=True)
    assert_same(hptio.load("top/deployed"), NEW)


def test_an_original_that_was_written_after_packing_counts():
    hptio.save(OLD, "m/", format="safetensors")
    hptio.pack("m")
    time.sleep(0.02)  # A tick of the file system's clock.
    hptio.save(NEW, "m/model.safetensors")
    assert_same(hptio.load("m"), NEW)


@pytest.mark.parametrize(("command", "end"), [(hptio.pack, ""), (hptio.unpack, ".hpt")])
def test_the_second_file_of_a_glob_is_never_overwritten(command, end):
    hptio.save(OLD, "a.safetensors"), hptio.save(NEW, "b.safetensors")
    if end:
        hptio.pack(".")
    for force in (False, True):
        with pytest.raises(FileExistsError, match="takes one source") as caught:
            command(f"a.safetensors{end}", f"b.safetensors{end}", force=force)
        assert "force" not in str(caught.value)
    assert_same(hptio.load("b.safetensors"), NEW)


@pytest.mark.parametrize("copy", [hptio.pack, hptio.convert])
@pytest.mark.parametrize("name", ["v2", "model.fp16", "consolidated"])
def test_a_config_does_not_arrive_over_weights_that_hide_its_own(copy, name):
    (
        hptio.save(OLD, "deployed/"),
        hptio.save(NEW, "new/vae/"),
        hptio.save(NEW, f"new/{name}.safetensors"),
    )
    with open("new/config.json", "w") as file:
        file.write("{}")
    with pytest.raises(FormatError, match="could take for the new"):
        copy("new", "deployed", force=True)
    assert os.listdir("deployed") == ["model.hpt"]


@pytest.mark.filterwarnings("ignore:the source")
def test_a_folder_does_not_gain_a_delta_over_its_own_delta():
    pair()
    with refused:
        hptio.convert("base", "base", base="far/tuned")
    assert_same(hptio.load("far/tuned"), TUNED)


@pytest.mark.parametrize(
    "how", ["copied by pack", "moved, then packed", "moved, and a copy replaced"]
)
def test_notes_follow_a_tree(how):
    hptio.save(OLD, "p/base/", format="safetensors")
    hptio.save(TUNED, "p/far/tuned/", base="p/base")
    if how == "copied by pack":
        hptio.pack("p", "q")
    else:
        os.rename("p", "q")
        if how == "moved, then packed":
            hptio.pack("q/base")
        else:
            hptio.save(NEW, shutil.copy("q/base/model.safetensors", "copy.safetensors"))
    with refused:
        hptio.save(NEW, "q/base", format="safetensors")


def test_a_delta_in_a_folder_beside_a_model_needs_no_note(tmp_path):
    hptio.save(OLD, "base/"), hptio.save(TUNED, "tuned/", base="base")
    shutil.rmtree(tmp_path / "state")
    with refused:
        hptio.save(NEW, "base")


def test_a_chosen_name_removes_nothing_that_it_only_resembles():
    hptio.save(OLD, "model/", format="safetensors")
    open("notes", "w").close()
    for name in ("model.hpt", "notes.hpt"):
        hptio.pack("model/model.safetensors", name, force=True)
    assert sorted(os.listdir()) == ["model", "model.hpt", "notes", "notes.hpt"]


@pytest.mark.parametrize("copy", [hptio.pack, hptio.convert])
def test_nothing_is_written_through_a_link_that_leaves_the_destination(copy):
    for name, tree in {"common/vae/": OLD, "out/": OLD, "new/": NEW, "new/vae/": NEW}.items():
        hptio.save(tree, name)
    os.symlink("../common/vae", "out/vae")
    with pytest.raises(FormatError, match="is a link out of"):
        copy("new", "out", force=True)
    assert_same([hptio.load("out"), hptio.load("common/vae")], [OLD, OLD])
