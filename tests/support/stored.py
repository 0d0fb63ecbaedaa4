"""Stores that are laid out by hand, so that a test chooses each object's base."""

import hashlib
import os
import shutil
import tempfile
from pathlib import Path

import hptio


def put_object(root, data, base=None, mode=0o644):
    """Pack these bytes as an object, over the object `base`. One that is there is replaced."""
    (objects := root / "objects").mkdir(parents=True, exist_ok=True)
    (root / "view").mkdir(exist_ok=True)
    packed = objects / f"{hashlib.sha256(data).hexdigest()}.hpt"
    with tempfile.TemporaryDirectory() as folder:
        (plain := Path(folder, "plain")).write_bytes(data)
        plain.chmod(mode)
        hptio.pack(plain, objects / "new.hpt", base=base)
    return (objects / "new.hpt").replace(packed)


def link_to(packed, path):
    path.unlink(missing_ok=True)
    path.symlink_to(packed.parents[1] / "view" / packed.stem / path.name)
    return path


def store_file(root, path, base=None):
    """Replace a file by a link, and return its object."""
    before = path.stat()
    packed = put_object(root, path.read_bytes(), base, before.st_mode & 0o777)
    link_to(packed, path)
    return packed


def stored_copy(folder, dest, root, suffixes=(".safetensors", ".bin", ".pt", ".pth")):
    """A copy of a folder, whose weights are in the store."""
    shutil.copytree(folder, dest, symlinks=True)
    for path in [path for path in dest.rglob("*") if path.suffix in suffixes]:
        if not path.is_symlink():
            store_file(root, path)
    return dest


def contents(folder):
    """What each entry holds or says."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or path.is_file())
    return {
        str(path.relative_to(folder)): os.readlink(path) if path.is_symlink() else path.read_bytes()
        for path in paths
    }
