"""Weights and their config change together, wherever the writer is killed."""

import itertools
import json
import os
import shutil
from functools import partial

import pytest

import hptio
from hptio import CorruptError, HptioError
from hptio.storage import listing
from hptio.storage.names import JOURNAL
from tests.support import assert_same
from tests.support.faults import NEW, OLD, THIRD, fork, killed, litter_in, wait, which

TREES = {"old": OLD, "new": NEW, "third": THIRD}


def lay_out(root, name, size=None, parts=("", "vae")):
    for part in parts:
        hptio.save(TREES[name], f"{root}/{part}/", format="safetensors", max_shard_size=size)
        (root / part / "config.json").write_text(json.dumps(name))
    return root


def held(folder):
    """The name of its weights, which must be that in its config."""
    name = which(hptio.load(folder, framework="numpy"))
    assert json.loads((folder / "config.json").read_text()) == name
    return name


def kills(work, prepare):
    """A folder for each change to the disk before which the work can be killed."""
    for step in itertools.count():
        root, changes = prepare(str(step)), itertools.count()

        def is_due(_, call, args, step=step, changes=changes):
            shows = call in ("replace", "rename", "unlink") and ".tmp/" not in str(args[-1])
            return shows and next(changes) == step

        if not killed(partial(work, root), is_due):
            return
        yield root


@pytest.mark.parametrize("command", [hptio.convert, hptio.pack])
@pytest.mark.parametrize("sizes", [(None, None), (20_000, 20_000), (20_000, None)], ids=str)
def test_a_tree_is_all_old_or_all_new(tmp_path, command, sizes):
    new, seen = lay_out(tmp_path / "new", "new", sizes[1]), []
    for root in kills(
        lambda root: command(new, root, force=True),
        lambda name: lay_out(tmp_path / name, "old", sizes[0]),
    ):
        # A subfolder is whole by itself, and a copy of the tree as much as the tree.
        held(shutil.copytree(root / "vae", root.with_suffix(".vae")))
        copy = shutil.copytree(root, root.with_suffix(".copy"), copy_function=shutil.copy)
        seen.append(held(root))
        assert seen[-1] == held(root / "vae") == held(copy) == held(copy / "vae")
        hptio.verify(root)
    assert [name for name, _ in itertools.groupby(seen)] == ["old", "new"]


def test_what_is_written_after_a_kill_is_not_undone(tmp_path):
    new, third = lay_out(tmp_path / "new", "new"), lay_out(tmp_path / "third", "third")
    for root in kills(
        lambda root: hptio.convert(new, root, format="safetensors", force=True),
        lambda name: lay_out(tmp_path / name, "old"),
    ):
        hptio.convert(third / "vae", root / "vae", format="safetensors", force=True)
        assert held(root) in ("old", "new") and held(root / "vae") == "third"
    for root in kills(
        lambda root: hptio.convert(new, root, format="safetensors", force=True),
        lambda name: lay_out(tmp_path / f"by hand {name}", "old"),
    ):
        shutil.copytree(third, root, dirs_exist_ok=True)
        assert held(root) == held(root / "vae") == "third"


def test_an_original_stays_if_the_user_removes_its_packed_form_after_a_kill(tmp_path):
    both = 0
    for root in kills(hptio.pack, lambda name: lay_out(tmp_path / name, "old", parts=[""])):
        if (root / "model.safetensors").exists() and (root / "model.safetensors.hpt").exists():
            (root / "model.safetensors.hpt").unlink()
            both += 1
        assert held(root) == "old"
    assert both


def test_a_reader_who_cannot_finish_the_write_is_refused(tmp_path, monkeypatch):
    def refuse(*args):
        raise PermissionError("read-only")

    new, refusals = lay_out(tmp_path / "new", "new", parts=[""]), 0
    for root in kills(
        lambda root: hptio.convert(new, root, force=True),
        lambda name: lay_out(tmp_path / name, "old", parts=[""]),
    ):
        with monkeypatch.context() as patch:
            for call in ("replace", "rename", "unlink"):
                patch.setattr(os, call, refuse)
            try:
                held(root)
            except HptioError as error:
                refusals += "was interrupted" in str(error)
        held(root)
    assert refusals


@pytest.mark.parametrize("name", ["../victim", "/victim", ".."])
def test_a_journal_cannot_reach_out_of_its_folder(tmp_path, name):
    os.mkdir(journal := lay_out(tmp_path / "m", "old") / JOURNAL)
    fields = {"phases": [[[name, None, None, None]]], "folders": [], "is_always_readable": True}
    (journal / ".hptio-steps").write_text(json.dumps(fields))
    with pytest.raises(CorruptError, match="not a list of steps"):
        hptio.load(tmp_path / "m")


@pytest.mark.parametrize("sizes", [(None, None), (20_000, 20_000), (20_000, None)], ids=str)
def test_in_a_store_too(tmp_path, sizes):
    new, seen = lay_out(tmp_path / "new", "new", parts=[""]), []
    for step in itertools.count():
        root = lay_out(tmp_path / str(step), "old", sizes[0], parts=[""])
        url, changes = f"dir://{step}::file://{tmp_path}", itertools.count()

        def work(url=url):
            hptio.convert(new, url, format="safetensors", max_shard_size=sizes[1], force=True)

        def is_due(_, call, args, step=step, changes=changes):
            return call in ("rename", "unlink") and next(changes) == step

        if not killed(work, is_due):
            break
        seen.append(which(hptio.load(url)))
        assert json.loads((root / "config.json").read_text()) == seen[-1]
    assert [name for name, _ in itertools.groupby(seen)] == ["old", "new"]


def test_commands_on_one_folder_take_turns(tmp_path):
    root = lay_out(tmp_path / "m", "old")

    def often(command, *args, **options):
        return fork(lambda: [command(*args, **options) for _ in range(15)])

    children = [often(hptio.pack, root), often(hptio.unpack, root)]
    children.append(often(hptio.convert, root, root, format="safetensors", force=True))
    assert list(map(wait, children)) == [0] * 3
    assert held(root) == held(root / "vae") == "old" and litter_in(root) == []


def test_edits_in_place_all_count(tmp_path):
    root = lay_out(tmp_path / "m", "old", parts=[""])
    edit = partial(hptio.convert, root, root, format="safetensors", force=True)
    children = [fork(partial(edit, rename={f"w{n}": f"x{n}"})) for n in range(4)]
    assert list(map(wait, children)) == [0] * 4
    assert_same(hptio.load(root), {name.replace("w", "x"): each for name, each in OLD.items()})


@pytest.mark.parametrize("copy", [hptio.convert, hptio.pack])
def test_a_copy_does_not_take_new_weights_without_the_config_they_came_with(
    tmp_path, monkeypatch, copy
):
    new, out = (lay_out(tmp_path / name, name, parts=[""]) for name in ("new", "third"))
    hptio.save(OLD, f"{tmp_path}/source/", format="safetensors")
    version_of, pending = listing.version_of, [tmp_path / "source"]

    def late(path):
        if pending:
            hptio.convert(new, pending.pop(), format="safetensors", force=True)
        return version_of(path)

    monkeypatch.setattr(listing, "version_of", late)
    copy(tmp_path / "source", out, force=True)
    assert held(out) == "new"
