"""Names that a file system takes for one, or does not take, never cost a file."""

import os
import sys

import pytest

import hptio
from tests.support import saved
from tests.support.faults import NEW, OLD, which

fsspec = pytest.importorskip("fsspec")
ignoring_case = pytest.mark.skipif(sys.platform == "linux", reason="needs a disk that ignores case")


@pytest.fixture
def source():
    """A folder that can hold any names."""
    memory = fsspec.filesystem("memory")
    memory.pipe("/case/model.safetensors", saved(OLD, format="safetensors"))
    yield memory
    memory.rm("/case", recursive=True)


@ignoring_case
@pytest.mark.parametrize("names", [("README.md", "readme.md"), ("Docs/a.md", "docs/a.md")])
def test_two_files_that_would_become_one_are_refused(tmp_path, source, names):
    for name in names:
        source.pipe(f"/case/{name}", name.encode())
    with pytest.raises(hptio.FormatError, match="only in case"):
        hptio.convert("memory://case", f"{tmp_path}/out/")
    assert not os.listdir(tmp_path)


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
@pytest.mark.parametrize("name", ["aux.py", "nul", "a:b", "notes.", "con/a.md", "..\\a.md"])
def test_a_reserved_name_is_refused(tmp_path, source, name):
    source.pipe(f"/case/{name}", b"text")
    with pytest.raises(OSError, match=r"Windows (reserves|allows no|drops)"):
        hptio.convert("memory://case", f"{tmp_path}/out/")
    assert not os.listdir(tmp_path)


@ignoring_case
@pytest.mark.parametrize("force", [False, True])
def test_unpack_replaces_no_file_of_another_spelling(tmp_path, force):
    hptio.save(OLD, tmp_path / "net.safetensors")
    hptio.pack(tmp_path)
    # As another program would write it. A save would take the packed file's spelling.
    (tmp_path / "NET.safetensors").write_bytes(saved(NEW, format="safetensors"))
    with pytest.raises((FileExistsError, hptio.FormatError)):
        hptio.unpack(tmp_path, force=force)
    assert which(hptio.load(tmp_path / "NET.safetensors")) == "new"
    assert which(hptio.load(tmp_path / "net.safetensors.hpt")) == "old"
