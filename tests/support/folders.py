"""Folders as people keep them, and all that there is to compare of one."""

import os
import stat

import torch
from safetensors.torch import save_file

MANIFEST = ".hptio.json"


def state(seed=0, count=3, shape=(64, 48), dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(seed)
    return {
        f"layers.{n}.weight": (torch.randn(shape, generator=generator) * 0.02).to(dtype)
        for n in range(count)
    }


def build(root, files):
    """A dict is saved by its suffix, a string is text, and None is an empty folder."""
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            path.mkdir()
        elif isinstance(content, str | bytes):
            path.write_bytes(os.fsencode(content))
        elif name.endswith(".safetensors"):
            save_file(content, path, {"format": "pt"})
        else:
            torch.save(content, path)
    return root


def snapshot(root):
    found = {}
    for path in sorted(root.rglob("*")):
        name, status = path.relative_to(root).as_posix(), path.lstat()
        if path.is_symlink():
            found[name] = os.readlink(path)
        elif path.is_dir():
            found[name] = stat.S_IMODE(status.st_mode)
        elif path.name == MANIFEST:
            found[name] = path.read_bytes()
        else:
            found[name] = path.read_bytes(), stat.S_IMODE(status.st_mode), status.st_mtime_ns
    return found


def assert_equal_states(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype and torch.equal(found[name], tensor)
