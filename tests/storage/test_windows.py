"""What only Windows does: open files that are in the way, and its own kinds of path."""

import ctypes
import os
import stat
import struct
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import hptio
from hptio.formats.hpt.reader import read_index_summary
from hptio.storage import platform
from hptio.storage.source import open_path
from tests.support import run_python, saved
from tests.support.faults import NEW, OLD, THIRD, killed, litter_in, which

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
HPTIO = [sys.executable, "-m", "hptio"]
SHARDS = {"max_shard_size": 2 * OLD["w0"].nbytes}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def held_by_another_program(path):
    code = "import sys; file = open(sys.argv[1], 'rb'); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, path], **pipes) as program:
        program.stdout.readline()
        yield


@pytest.mark.parametrize(("dest", "options"), [("a.hpt", {}), ("a.pt", {}), ("out", SHARDS)])
def test_a_save_replaces_what_hptio_has_open(tmp_path, dest, options):
    hptio.save(OLD, dest, **options)
    with hptio.open(dest) as old:
        hptio.save(NEW, dest, **options)
        assert which({name: old[name][...] for name in OLD}) == "old"
        assert which(hptio.load(dest, framework="numpy")) == "new"
    hptio.save(THIRD, dest, **options)
    assert not litter_in(tmp_path)


def test_a_save_replaces_what_is_mapped():
    hptio.save(OLD, "a.safetensors")
    mapped = hptio.load("a.safetensors", mmap=True)
    hptio.save(NEW, "a.safetensors")
    assert which(mapped) == "old" and which(hptio.load("a.safetensors")) == "new"


def test_a_kill_while_an_open_file_is_replaced_leaves_the_old_or_the_new(tmp_path):
    found = set()
    for step in range(100):
        hptio.save(OLD, "a.hpt")
        with hptio.open("a.hpt"):
            died = killed(partial(hptio.save, NEW, "a.hpt"), lambda n, *_, at=step: n == at)
        found.add((died, which(hptio.load("a.hpt"))))
        if not died:
            break
    assert found == {(True, "old"), (True, "new"), (False, "new")}


@pytest.mark.parametrize("call", ["rename", "fsync"])
def test_a_process_that_is_ended_leaves_no_lock_and_its_litter_is_swept(tmp_path, call):
    hptio.save(OLD, "out", **SHARDS)
    code = f"""
import _winapi, os, hptio
tree = hptio.load("out")
os.{call} = lambda *_: _winapi.TerminateProcess(_winapi.GetCurrentProcess(), 9)
hptio.save({{name: -each for name, each in tree.items()}}, "out", **{SHARDS})
"""
    assert run_python(code).returncode == 9 and litter_in(tmp_path)
    assert which(hptio.load("out")) == "old"
    hptio.save(NEW, "out", **SHARDS)
    assert which(hptio.load("out")) == "new" and not litter_in(tmp_path)


@pytest.mark.parametrize(
    ("dest", "held", "options"),
    [("a.hpt", "a.hpt", {}), ("out", "out/model-00002-of-00002.hpt", SHARDS)],
)
def test_a_file_that_another_program_holds_is_refused_by_name(tmp_path, dest, held, options):
    hptio.save(OLD, dest, **options)
    hptio.save(NEW, "new.hpt")
    with held_by_another_program(held), pytest.raises(PermissionError) as caught:
        hptio.convert("new.hpt", dest, force=True, **options)
    assert "another program has it open" in str(caught.value)
    assert os.path.samefile(caught.value.filename, held)
    assert which(hptio.load(dest)) == "old" and which(hptio.load("new.hpt")) == "new"
    assert not litter_in(tmp_path)


def test_every_spelling_of_a_path_is_the_same_file(tmp_path):
    drive, rest = os.path.splitdrive(path := str(tmp_path / "a b" / "模型.hpt"))
    os.mkdir("a b")
    spellings = [
        *(path, path.upper(), path.replace("\\", "/"), f"{drive}/{rest}".replace("\\", "/")),
        *(rest, f"{drive}a b\\模型.hpt", f"\\\\?\\{path}", (tmp_path / "a b/模型.hpt").as_uri()),
    ]
    for spelling in spellings:
        hptio.save(OLD, path)
        hptio.save(NEW, spelling)
        assert which(hptio.load(spelling)) == which(hptio.load(path)) == "new"
        assert len(os.listdir("a b")) == 1


def test_a_final_backslash_names_a_folder():
    hptio.save(OLD, "out\\")
    assert os.listdir("out") == ["model.hpt"]


def test_shares_keep_their_form():
    long = "\\".join(["x" * 100] * 3)
    assert platform.url_path("host/share/a.hpt") == "//host/share/a.hpt"
    assert platform.join(r"\\host\share", "a/b") == r"\\host\share\a\b"
    assert platform.join(r"\\host\share", f"a/../{long}") == rf"\\?\UNC\host\share\{long}"
    assert platform.relative(rf"\\?\UNC\host\share\{long}", r"\\HOST\share\a").startswith("../x")
    assert platform.relative(r"\\host\share\a", r"\\host\other") is None


def test_long_paths_need_no_setting_of_the_system(tmp_path):
    """The hook refuses what Windows does by default, and Wine does not."""
    code = r"""
import os, sys, numpy as np, hptio

def limit(event, args):
    if event == "open" or event.startswith("os."):
        for path in (each for each in args[:2] if isinstance(each, str)):
            is_literal = path.startswith("\\\\?\\")
            assert "/" not in path if is_literal else len(os.path.abspath(path)) < 260, path

sys.addaudithook(limit)
tree = {name: np.arange(999.0) for name in "ab"}
for length in (170, 240, 400):
    top = "/".join(["d" * 9] * ((length - len(os.getcwd())) // 10)) + str(length)
    for _ in range(2):
        hptio.save(tree, f"{top}/base/inner", format="safetensors", max_shard_size=8000)
    hptio.save(tree, f"{top}/delta.hpt", base=f"{top}/base/inner")
    hptio.pack(f"{top}/base")
    hptio.unpack(f"{top}/base", f"{top}/copy")
    hptio.convert(f"{top}/copy", f"{top}/converted/")
    for name in ("delta.hpt", "converted/inner"):
        assert (hptio.load(f"{top}/{name}")["b"] == tree["b"]).all()
"""
    assert run_python(code).stderr == ""


def test_a_delta_names_its_base_with_slashes_and_guards_it_under_any_case():
    hptio.save(OLD, "bases\\one\\")
    hptio.save(OLD | {"w0": NEW["w0"]}, "deltas\\two\\", base="bases\\one\\model.hpt")
    with closing(open_path("deltas/two/model.hpt")) as source:
        assert read_index_summary(source).base == "../../bases/one/model.hpt"
    with pytest.raises(hptio.FormatError, match="needs as its base"):
        hptio.save(THIRD, "BASES\\One\\MODEL.hpt")


@pytest.mark.parametrize("name", ["nul.hpt", "COM1.hpt", "a.hpt:x", "a?.hpt", "a.hpt.", "out.\\"])
def test_a_name_that_windows_would_change_is_refused(name):
    with pytest.raises(OSError, match=r"Windows (reserves|allows no|drops)"):
        hptio.save(OLD, name, format="hpt")
    assert not os.listdir()


def test_nul_is_a_stream():
    hptio.save(OLD, "NUL")
    assert not os.listdir()


@pytest.mark.parametrize("name", ["..\\a.hpt", "{drive}a.hpt", "{path}\\a.hpt", "CON"])
def test_a_file_cannot_name_a_drive_or_a_device(tmp_path, name):
    hptio.save(OLD, "a.hpt")
    os.mkdir("out")
    shard = name.format(drive=tmp_path.drive, path=tmp_path).replace("\\", "\\\\")
    (tmp_path / "out/model.hpt.index.json").write_text(f'{{"weight_map": {{"w0": "{shard}"}}}}')
    with pytest.raises(hptio.HptioError, match=r"outside its folder|missing"):
        hptio.load("out")


def test_a_read_only_file_is_kept_from_a_save_and_can_be_packed():
    hptio.save(OLD, "a.safetensors")
    os.chmod("a.safetensors", stat.S_IREAD)
    with pytest.raises(PermissionError, match="write-protected"):
        hptio.save(NEW, "a.safetensors")
    hptio.pack("a.safetensors", "b.safetensors.hpt")
    hptio.unpack("b.safetensors.hpt")
    assert sorted(os.listdir()) == ["a.safetensors", "b.safetensors"]
    assert not os.access("b.safetensors", os.W_OK)


def descriptor_of(text):
    convert = ctypes.windll.advapi32.ConvertStringSecurityDescriptorToSecurityDescriptorW
    security = ctypes.c_void_p()
    assert convert(text, 1, ctypes.byref(security), None)
    return security


def test_a_replaced_file_keeps_its_acl():
    hptio.save(OLD, "a.hpt")
    usual = platform.attributes_of("a.hpt")
    security = descriptor_of("D:P(A;;FA;;;SY)(A;;FA;;;BA)(A;;FA;;;OW)")
    assert ctypes.windll.advapi32.SetFileSecurityW("a.hpt", 4, security)
    private = platform.attributes_of("a.hpt")
    hptio.save(NEW, "a.hpt")
    assert platform.attributes_of("a.hpt") == private != usual


def test_a_base_that_is_a_callers_file_keeps_its_position():
    hptio.save(OLD, "base.hpt")
    with open("base.hpt", "rb") as file:
        hptio.save(NEW, "delta.hpt", base=file)
        assert file.read() == saved(OLD)


def test_pipes_are_binary_and_text_survives_a_legacy_code_page():
    data = saved({"模型\n": OLD["w0"]}, format="safetensors")
    run = partial(subprocess.run, capture_output=True, check=True)
    legacy = os.environ | {"PYTHONUTF8": "0", "PYTHONIOENCODING": "cp1252:surrogateescape"}
    piped = run([*HPTIO, "convert", "-", "-", "--format", "safetensors"], input=data, env=legacy)
    assert piped.stdout == data
    assert b"\\u6a21" in run([*HPTIO, "info", "-"], input=data, env=legacy).stdout


def test_a_pattern_of_tensors_is_not_matched_against_files():
    hptio.save(OLD, "w.hpt")
    subprocess.run([*HPTIO, "convert", "w.hpt", "out.hpt", "--include", "w*"], check=True)
    assert which(hptio.load("out.hpt")) == "old"


@pytest.mark.parametrize("command", [["store", "list"], ["store", "mount"], ["mount", ".", "."]])
def test_the_store_and_the_mount_are_refused_by_name(command):
    result = subprocess.run([*HPTIO, *command], capture_output=True, text=True)
    assert result.returncode == 2 and "does not work on Windows" in result.stderr


def test_a_copys_acl_lets_its_owner_do_everything():
    """Wine keeps no ACL as it is given, so this compares with what the system's parser makes."""

    def parsed(text):
        address = descriptor_of(text).value
        (start,) = struct.unpack_from("<16xI", ctypes.string_at(address, 20))
        (size,) = struct.unpack_from("<2xH", ctypes.string_at(address + start, 4))
        return ctypes.string_at(address + start, size)

    source, copy = (parsed(f"D:P(A;OICI;FR;;;WD){more}") for more in ("", "(A;OICI;FA;;;OW)"))
    assert platform.acl_for_copy(source) == platform.acl_for_copy(copy) == copy


@pytest.fixture
def folder():
    hptio.save(OLD, "d/", format="safetensors")
    return Path("d")


@pytest.mark.parametrize("command", [["convert", "d/"], ["merge", "other.hpt", "-o", "d/"]])
def test_a_source_that_is_typed_in_another_case_stays(folder, command):
    hptio.save(NEW, "other.hpt")
    name, *rest = command
    subprocess.run([*HPTIO, name, "d/Model.safetensors", *rest, "--force", "--dtype", "float16"])
    assert which(hptio.load(folder / "model.safetensors")) == "old"


def test_a_packed_file_is_known_under_any_case(folder):
    hptio.pack(folder)
    hptio.unpack("d/MODEL.safetensors.hpt")
    assert subprocess.run([*HPTIO, "verify", "d"]).returncode == 0
    hptio.pack(folder)
    hptio.save(NEW, "d/Model.safetensors")
    assert which(hptio.load(folder)) == "new"


def test_a_file_keeps_its_spelling(folder):
    hptio.save(NEW, "a.hpt", base="d/model.safetensors")
    hptio.save(NEW, "b.hpt", base="d/MODEL.safetensors")
    assert Path("a.hpt").read_bytes() == Path("b.hpt").read_bytes()
    with hptio.open("a.hpt"):
        hptio.save(THIRD, "A.hpt")
    assert "a.hpt" in os.listdir()


def test_background_saves_land_in_order_under_any_case():
    slow = OLD | {"large": np.arange(1 << 21, dtype="float32")}
    for each in [hptio.save_async(slow, "A.hpt"), hptio.save_async(NEW, "a.hpt")]:
        each.result()
    assert which(hptio.load("a.hpt")) == "new"


def test_a_junction_is_a_link(folder):
    import _winapi

    hptio.save(NEW, "tree/", format="safetensors")
    with suppress(OSError):
        _winapi.CreateJunction(os.path.abspath(folder), "tree/shared")
    if not os.path.exists("tree/shared/model.safetensors"):
        pytest.skip("makes a junction, which Wine cannot")
    hptio.pack("tree")
    assert os.listdir(folder) == ["model.safetensors"]


def test_an_old_step_that_another_program_holds_costs_no_new_one():
    with hptio.CheckpointManager("run", keep=1) as manager:
        manager.save(1, OLD)
        manager.wait()
        with held_by_another_program("run/step-00000001.hpt"):
            manager.save(2, NEW)
            manager.save(3, THIRD)
            manager.wait()
        assert manager.steps() == [1, 3]


@pytest.mark.parametrize("held", ["model.safetensors", ".hptio.json"])
def test_a_pack_that_meets_a_held_file_changes_nothing(folder, held):
    hptio.save(NEW, "new/", format="safetensors")
    if held == ".hptio.json":
        hptio.pack(folder)
    before, source = sorted(os.listdir(folder)), ["new"] * (held == ".hptio.json")
    with held_by_another_program(folder / held):
        with pytest.raises(PermissionError, match="another program"):
            hptio.pack(*source, folder, force=True)
        assert sorted(os.listdir(folder)) == before
    assert which(hptio.load(folder)) == "old"


def test_the_old_file_keeps_its_name_while_a_scanner_holds_the_new():
    hptio.save(OLD, "old.hpt")
    hptio.save(NEW, "new.hpt")
    paths = [os.path.abspath(name) for name in ("new.hpt", "old.hpt")]
    with open("new.hpt", "rb"):
        (replacing := threading.Thread(target=platform.replace, args=paths)).start()
        time.sleep(0.2)
        assert os.path.exists("old.hpt")
    replacing.join()
    assert which(hptio.load("old.hpt")) == "new"
