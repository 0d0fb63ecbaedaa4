"""Saves to a FUSE file system that refuses what the mounts of buckets refuse."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

import hptio
from tests.support import saved, weights
from tests.support.faults import NEW, OLD, which

pytestmark = pytest.mark.skipif(
    not (shutil.which("fusermount3") and os.access("/dev/fuse", os.W_OK)), reason="needs FUSE"
)
BUCKET = """
import errno, os, sys
import mfusepy
disk, point, renames = sys.argv[1:]

class Bucket(mfusepy.Operations):
    use_ns = True
    def init(self, path): print(flush=True)
    def getattr(self, path, fh=None):
        status = os.lstat(disk + path)
        return dict(st_mode=status.st_mode, st_size=status.st_size, st_nlink=1)
    def readdir(self, path, fh): return os.listdir(disk + path)
    def mkdir(self, path, mode): os.mkdir(disk + path)
    def rmdir(self, path): os.rmdir(disk + path)
    def unlink(self, path): os.unlink(disk + path)
    def create(self, path, mode, flags=0): open(disk + path, "xb").close(); return 0
    def read(self, path, size, offset, fh):
        with open(disk + path, "rb") as file:
            file.seek(offset)
            return file.read(size)
    def write(self, path, data, offset, fh):
        with open(disk + path, "ab") as file:
            if path == "/full/model.hpt.index.json": raise OSError(errno.ENOSPC, "")
            if offset != file.tell(): raise OSError(errno.EINVAL, "")
            return file.write(data)
    def rename(self, old, new):
        if renames == "False": raise OSError(errno.ENOSYS, "")
        os.rename(disk + old, disk + new)

mfusepy.FUSE(Bucket(), point, foreground=True, nothreads=True, hard_remove=True)
"""


@contextmanager
def bucket(root, renames):
    pytest.importorskip("mfusepy")
    for folder in (disk := root / "disk", point := root / "point"):
        folder.mkdir()
    command = [sys.executable, "-c", BUCKET, disk, point, str(renames)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            if not server.stdout.readline():
                pytest.skip("needs FUSE")
            yield point
        finally:
            server.terminate()


@pytest.mark.parametrize("renames", [True, False])
def test_files_and_folders_are_saved_by_several_threads(tmp_path, renames):
    tree = {name: weights(2 << 20, seed=seed) for seed, name in enumerate("abcd")}
    with bucket(tmp_path, renames) as point:
        for format in ("hpt", "safetensors"):
            hptio.save(tree, path := point / f"a.{format}", threads=4)
            assert path.read_bytes() == saved(tree, format=format)
        hptio.save(NEW, point / "runs/one", max_shard_size=NEW["w0"].nbytes)
        assert which(hptio.load(point / "runs/one")) == "new"
        assert sorted(os.listdir(point)) == ["a.hpt", "a.safetensors", "runs"]


@pytest.mark.parametrize("name", ["a.hpt", "out/"])
def test_without_rename_nothing_is_replaced(tmp_path, name):
    with bucket(tmp_path, renames=False) as point:
        hptio.save(OLD, dest := f"{point}/{name}")
        with pytest.raises(OSError, match=r"has no rename.*\.hpt"):
            hptio.save(NEW, dest)
        assert which(hptio.load(dest)) == "old"


def test_without_rename_a_failed_copy_leaves_no_shard(tmp_path):
    with bucket(tmp_path, renames=False) as point:
        with pytest.raises(OSError, match="No space"):
            hptio.save(NEW, point / "full", max_shard_size=NEW["w0"].nbytes)
        assert not os.listdir(point / "full")
