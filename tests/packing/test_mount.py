import errno
import mmap
import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest
import safetensors.torch
import torch

import hptio
from hptio.checkpoint.virtual_file import VirtualFile
from hptio.folders.options import CommonOptions
from hptio.packing import mount
from tests.cli.test_cli import run
from tests.formats.test_bit_flips import flipped
from tests.support import mounting
from tests.support.folders import assert_equal_states, build, snapshot, state

LARGE = state(count=4, shape=(1500, 700)) | {"bias": torch.ones(3)}


@contextmanager
def mounted(*args, **options):
    try:
        with mounting.mounted(*args, **options) as process:
            yield process
    except mounting.NoFuseError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A folder, and the same packed."""
    root = tmp_path_factory.mktemp("mount")
    files = {"model.safetensors": LARGE, "pytorch_model.bin": LARGE, "sub/é.json": "{}", "e": None}
    os.symlink("../model.safetensors", build(root / "source", files) / "sub/link")
    os.chmod(root / "source/pytorch_model.bin", 0o440)
    hptio.pack(root / "source", root / "packed")
    return root / "source", root / "packed"


@contextmanager
def seen(src, **options):
    """Each file of the view, without FUSE."""
    with ExitStack() as stack:
        entries = mount.UnpackedView(str(src), CommonOptions(**options), stack).entries
        yield {path: entry.content for path, entry in entries.items() if entry.content is not None}


def test_any_range_through_a_small_cache(folders, monkeypatch):
    monkeypatch.setattr(mount, "_MAX_BLOCKS", 2)
    with seen(folders[1]) as files, closing(mount.BlockCache(2)) as blocks:

        def read(seed):
            rng = random.Random(seed)
            name = rng.choice(["model.safetensors", "pytorch_model.bin"])
            data = (folders[0] / name).read_bytes()
            for _ in range(10):
                at, size = rng.randrange(len(data) + 9), rng.choice([1, 999, 131_072, 3_000_000])
                out = bytearray(len(expected := data[at : at + size]))
                blocks.read_into(files[name], at, memoryview(out))
                assert out == expected

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(read, range(8)))
        assert len(blocks._blocks) <= 2


def test_saved_models_show_as_safetensors(tmp_path):
    hptio.save(state(), f"{tmp_path}/")
    hptio.save(state(1), tmp_path / "vae", max_shard_size=7000, base=tmp_path / "model.hpt")
    hptio.save({"step": 3, "m": np.ones(2)}, tmp_path / "optimizer.hpt")
    hptio.save(state(2), tmp_path / "both.hpt")
    build(tmp_path, {"both.safetensors": state(3)})
    os.symlink("model.hpt", tmp_path / "latest.hpt")
    with seen(tmp_path) as files:
        assert files.pop("latest.safetensors") == "model.safetensors"
        assert {"optimizer.hpt", "both.hpt", "vae/model.safetensors.index.json"} < files.keys()
        assert not isinstance(files["both.safetensors"], VirtualFile)
        copy = build(tmp_path / "copy", {path: f.read(0, f.size) for path, f in files.items()})
    assert_equal_states(safetensors.torch.load_file(copy / "model.safetensors"), state())
    assert_equal_states(hptio.load(copy / "vae", framework="torch"), state(1))
    assert not list(copy.glob("vae/*.hpt*"))
    with seen(tmp_path / "model.hpt") as files:
        assert list(files) == ["model.safetensors"]


def test_it_is_the_original_for_every_kind_of_reader(folders, tmp_path):
    source, packed = folders
    with mounted(packed, point := tmp_path / "view") as process:
        with ThreadPoolExecutor(3) as pool:
            assert all(each == snapshot(source) for each in pool.map(snapshot, [point] * 3))
        assert_equal_states(safetensors.torch.load_file(point / "sub/link"), LARGE)
        assert_equal_states(torch.load(point / "pytorch_model.bin", mmap=True), LARGE)
        with (
            open(point / "model.safetensors", "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping,
        ):
            assert mapping[-99:] == (source / "model.safetensors").read_bytes()[-99:]
        with pytest.raises(OSError, match="Read-only"):
            (point / "new").write_text("")
    assert process.returncode == 0 and not point.exists()


def test_damage_is_an_error_and_a_message(folders, tmp_path):
    packed, point = shutil.copytree(folders[1], tmp_path / "p", symlinks=True), tmp_path / "view"
    (packed / "cut.safetensors.hpt").write_bytes(
        (packed / "model.safetensors.hpt").read_bytes()[:99]
    )
    with (
        flipped(packed / "model.safetensors.hpt", 4_000_000),
        mounted(packed, point, stop=signal.SIGINT) as process,
    ):
        for name in ("model.safetensors", "cut.safetensors"):
            with pytest.raises(OSError) as caught:
                (point / name).read_bytes()
            assert caught.value.errno == errno.EIO
        with open(point / "model.safetensors", "rb") as file:
            assert file.read(99_999) == (folders[0] / "model.safetensors").read_bytes()[:99_999]
    assert process.returncode == 0 and "cut short" in process.messages
    assert process.messages.count("tensor 'layers.2.weight' is damaged") == 1


def test_an_unmount_ends_it(folders, tmp_path):
    with mounted(folders[1] / "model.safetensors.hpt", tmp_path, stop=None) as process:
        assert os.listdir(tmp_path) == ["model.safetensors"]
        subprocess.run([shutil.which("fusermount3") or "umount", "-u", tmp_path], check=True)
    assert process.returncode == 0


def test_refusals_say_what_to_do(folders, tmp_path, monkeypatch):
    def lack_the_library(*names):
        raise OSError("Unable to find libfuse")

    monkeypatch.setattr(mount, "require", lack_the_library)
    assert "apt install fuse3" in run("mount", folders[1], tmp_path).output
    monkeypatch.setattr(mount, "require_fuse", lambda: None)
    assert "would hide" in run("mount", folders[1], folders[1].parent).output
    assert "would hide its files" in run("mount", folders[1], folders[0]).output


def test_a_file_that_is_edited_meanwhile_is_old_or_an_error(tmp_path):
    source = build(tmp_path / "m", {"config.json": "{}", "notes.txt": "old"})
    with mounted(source, point := tmp_path / "view"):
        build(source, {"config.json": '{"hidden_size": 4096}', "notes.txt": "new, and longer"})
        assert (point / "config.json").read_text() == "{}"
        with pytest.raises(OSError, match="Input/output"):
            (point / "notes.txt").read_text()
