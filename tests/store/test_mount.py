"""Other programs follow a store's links through its mount."""

import errno
import json
import mmap
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants, errors, hf_hub_download, scan_cache_dir

import hptio
from hptio.packing.mount import require_fuse
from hptio.store import mount
from tests.cli.test_cli import run
from tests.formats.test_bit_flips import flipped
from tests.storage.conftest import pauses  # noqa: F401
from tests.storage.test_hub import hub  # noqa: F401
from tests.support import mounting, saved, weights
from tests.support.descriptors import open_count
from tests.support.folders import assert_equal_states, build, state
from tests.support.stored import contents, put_object, store_file

BASE = state(count=4, shape=(1500, 700))
TUNED = BASE | {"layers.0.weight": BASE["layers.0.weight"] * 1.01}


@pytest.fixture(scope="module")
def fuse():
    try:
        require_fuse()
    except (OSError, ImportError) as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def served(tmp_path_factory, fuse):
    """A store that was mounted while it was empty, and its server."""
    store = hptio.Store(tmp_path_factory.mktemp("served") / "store")
    with mounting.mounted_store(store.root) as process:
        yield store, process
    assert process.returncode == 0 and not os.listdir(f"{store.root}/view")


def objects_open_in(process):
    paths = map(os.path.realpath, Path(f"/proc/{process.pid}/fd").iterdir())
    return [path for path in paths if "/objects/" in path]


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise AssertionError("it never happened")


def test_what_is_added_is_served_at_once_to_every_kind_of_reader(served, tmp_path):
    store, process = served
    before = contents(build(tmp_path, {"a.safetensors": BASE, "b.bin": TUNED}))
    store.add(tmp_path)
    assert all((tmp_path / name).is_symlink() for name in before)
    assert_equal_states(safetensors.torch.load_file(link := tmp_path / "a.safetensors"), BASE)
    assert_equal_states(torch.load(tmp_path / "b.bin", mmap=True), TUNED)
    assert {name: (tmp_path / name).read_bytes() for name in before} == before
    assert link.resolve().with_name("any name").read_bytes() == before["a.safetensors"]
    assert not os.listdir(f"{store.root}/view")  # Or a backup would copy its folders.
    assert not Path(store.root, "view", "0" * 64).exists()
    with pytest.raises(OSError, match="Read-only"):
        link.write_bytes(b"")
    wait_until(lambda: not objects_open_in(process))


def test_hptio_does_not_wait_for_the_mount(served, tmp_path):
    served[0].add(build(tmp_path, {"model.safetensors": (model := state(5))}))
    code = "import sys, hptio; hptio.verify(sys.argv[1]); print(len(hptio.load(sys.argv[1])))"
    served[1].send_signal(signal.SIGSTOP)
    try:
        found = subprocess.check_output([sys.executable, "-c", code, tmp_path], timeout=60)
    finally:
        served[1].send_signal(signal.SIGCONT)
    assert int(found) == len(model)


def test_a_reader_outlasts_storing_anew_and_removal(served, tmp_path):
    root, tuned = Path(served[0].root), TUNED | {"more": torch.ones(2)}
    build(tmp_path, {"a.safetensors": BASE | {"other": torch.ones(2)}, "b.safetensors": tuned})
    data = (link := tmp_path / "b.safetensors").read_bytes()
    packed = store_file(root, link, base := store_file(root, tmp_path / "a.safetensors"))
    with link.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapping:
        assert mapping[:99] == data[:99]
        put_object(root, data), base.unlink()
        assert mapping[-99:] == data[-99:]
        packed.unlink()
        with pytest.raises(FileNotFoundError):
            link.read_bytes()
        time.sleep(mount._StoreView.cache_seconds + 0.1)
        assert file.read() == data
    wait_until(lambda: not link.exists())


def test_damage_is_an_error_until_it_is_mended(served, tmp_path):
    link = build(tmp_path, {"a.safetensors": state(7, shape=(1500, 700))}) / "a.safetensors"
    data, packed = link.read_bytes(), store_file(Path(served[0].root), link)
    for offset in (packed.stat().st_size - 99, 3_000_000):  # In the index, and in a tensor.
        with flipped(packed, offset), pytest.raises(OSError) as caught:
            link.read_bytes()
        assert caught.value.errno == errno.EIO
    wait_until(lambda: not objects_open_in(served[1]))
    assert link.read_bytes() == data


def test_only_its_owner_may_use_it(served):
    line = next(e for e in Path("/proc/mounts").read_text().splitlines() if served[0].root in e)
    options = line.split()[3].split(",")
    assert {"ro", f"user_id={os.getuid()}"} <= {*options} and "allow_other" not in options


def test_many_open_objects_take_few_descriptors(tmp_path, monkeypatch):
    monkeypatch.setattr(mount, "_MAX_OPEN", 3)
    files = [saved({"w": weights((99,), seed=n)}, format="safetensors") for n in range(12)]
    paths = [f"{put_object(tmp_path, data).stem}/name" for data in files]
    objects, before = mount._StoreView(str(tmp_path)), open_count()
    for path in paths:
        objects.open(path)
    assert [objects.source(path).read(0, 9999) for path in paths] == files
    assert open_count() == before + 3
    for path in paths:
        objects.release(path)
    assert open_count() == before


def test_the_background_a_second_mount_and_a_stale_one(tmp_path, fuse):
    link = build(tmp_path, {"a.safetensors": state()}) / "a.safetensors"
    data, root = link.read_bytes(), tmp_path / "store"
    hptio.Store(root).add(link)
    command = "store", "mount", "--store", root
    # The program that would unmount it must die too, as it does when a whole session is killed.
    with subprocess.Popen(
        [sys.executable, "-m", "hptio", *command], stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(link.exists)
            assert "mounted already" in run(*command).output
            assert "already" in run(*command, "--background").output
            for helper in processes_with(str(root / "view")):
                os.kill(helper, signal.SIGKILL)
        finally:
            server.kill()
    try:
        with pytest.raises(OSError, match="not connected"):
            link.read_bytes()
        assert_equal_states(hptio.load(tmp_path, framework="torch"), state())
        assert run(*command, "--background").exit_code == 0
        assert link.read_bytes() == data
    finally:
        subprocess.run(mount._unmount_command(str(root / "view")), check=True)
    wait_until(lambda: not processes_with(str(root)))
    assert not link.exists()


def processes_with(argument):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [int(path.parent.name)] * (argument in path.read_text().split("\0"))
    return found


@pytest.mark.parametrize("is_external", [False, True])
def test_onnxruntime_runs_what_is_stored_and_what_is_left(served, tmp_path, is_external):
    make, values = onnx.helper, {"w": weights((40, 40)), "b": weights((40,))}
    nodes = [make.make_node("MatMul", ["b", "w"], ["y"])]
    tensors = [onnx.numpy_helper.from_array(each, name) for name, each in values.items()]
    graph = make.make_graph(nodes, "g", [], [make.make_tensor_value_info("y", 1, [40])], tensors)
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 17)], ir_version=9)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=is_external)
    files = served[0].add(tmp_path).files
    assert [file.action for file in files] == (["left"] * 2 if is_external else ["stored"])
    (found,) = onnxruntime.InferenceSession(path).run(None, {})
    np.testing.assert_allclose(found, values["b"] @ values["w"], atol=1e-6)


def test_the_hubs_client_without_the_mount(hub, tmp_path, monkeypatch):  # noqa: F811
    """It takes a link for a file that it lacks, and replaces it. The store stays as it was."""
    name, store = "model.safetensors", hptio.Store(tmp_path / "store")
    hub.push({name: (data := saved(state(), format="safetensors"))})
    pointer = Path(hf_hub_download("org/name", name))
    store.add(constants.HF_HUB_CACHE)
    before = contents(tmp_path / "store")
    with monkeypatch.context() as patch, pytest.raises(errors.LocalEntryNotFoundError):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        hf_hub_download("org/name", name)
    assert not scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert Path(hf_hub_download("org/name", name)).read_bytes() == data
    assert contents(tmp_path / "store") == before and not os.listdir(tmp_path / "store/view")
    assert [file.action for file in store.add(constants.HF_HUB_CACHE).files] == ["duplicate"]
    assert_equal_states(hptio.load(pointer, framework="torch"), state())


def test_info_shows_the_family_and_a_save_keeps_the_access(tmp_path):
    models = build(tmp_path / "m", {"a/model.safetensors": BASE, "b/model.safetensors": TUNED})
    (link := models / "b/model.safetensors").chmod(0o640)
    (store := hptio.Store(tmp_path / "store")).add(models)
    for src in (link, link.parent):
        assert all(each.id[:12] in run("info", src).stdout for each in store.list())
    assert len(json.loads(run("info", link, "--json").stdout)["family"]) == 2
    hptio.save(state(), link)
    assert link.lstat().st_mode == 0o100640
