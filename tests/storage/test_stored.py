"""Without the mount, a link into a store is to hptio the file that it replaced."""

import hashlib
import json
import os
import shutil
import stat

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import constants, snapshot_download

import hptio
import hptio.safetensors.torch
from hptio import CorruptError, FormatError
from hptio.storage import source
from hptio.store import reading
from tests.cli.test_cli import run
from tests.packing.test_mount import seen
from tests.storage.test_hub import hub  # noqa: F401
from tests.support.folders import MANIFEST, assert_equal_states, build, state
from tests.support.stored import contents, link_to, put_object, store_file, stored_copy

A, B = state(0, shape=(700, 800)), state(1)
TUNED = A | {"layers.0.weight": A["layers.0.weight"] * 1.01}
INDEX = "model.safetensors.index.json"
SHARDS = {f"model-0000{n + 1}-of-00003.safetensors": name for n, name in enumerate(B)}


def assert_loads(src, expected, **options):
    assert_equal_states(hptio.load(src, framework="torch", **options), expected)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def pair(tmp_path, root):
    """A tree of models, and the same stored."""
    index = {"weight_map": {name: shard for shard, name in SHARDS.items()}}
    files = {"model.safetensors": A, "config.json": "{}", "extra.pt": B, "old/pytorch_model.bin": B}
    files |= {f"shards/{shard}": {name: B[name]} for shard, name in SHARDS.items()}
    plain = build(tmp_path / "plain", files | {f"shards/{INDEX}": json.dumps(index)})
    os.symlink("../model.safetensors", plain / "old/latest.safetensors")
    return plain, stored_copy(plain, tmp_path / "stored", root)


def test_every_way_of_loading(pair):
    link = pair[1] / "model.safetensors"
    assert not link.exists()
    for src in (pair[1], link, link.resolve(), pair[1] / "old/latest.safetensors"):
        assert_loads(src, A)
    assert_loads(link, A, mmap=True)
    assert_loads(pair[1] / "shards", B)
    assert_loads(pair[1] / "old/pytorch_model.bin", B)
    assert_equal_states(hptio.safetensors.torch.load_file(link), A)
    hptio.load_into(target := {name: torch.zeros_like(each) for name, each in A.items()}, link)
    assert_equal_states(target, A)
    with hptio.open(link, framework="torch") as checkpoint:
        part = checkpoint["layers.1.weight"][650:, 3:9]
    assert torch.equal(part, A["layers.1.weight"][650:, 3:9])


def test_the_core_decodes_a_load_by_itself(pair, monkeypatch):
    fill, sizes = reading.StoredFile.fill, []

    def counted(self, offset, out, scratch):
        sizes.append(len(out))
        fill(self, offset, out, scratch)

    monkeypatch.setattr(reading.StoredFile, "fill", counted)
    assert_loads(pair[1], A)
    assert 0 < sum(sizes) < 100_000


@pytest.mark.parametrize(
    "command",
    [
        "convert {src} {out}/",
        "convert {src}/model.safetensors {out}/ --dtype float32",
        "merge {src} {src} -o {out}/ --allow unmatched",
        "export {plain}/model.safetensors {out}/ --like {src}",
        "unpack {src} {out}",
    ],
)
def test_commands_write_what_they_did_before(pair, tmp_path, command):
    for src in pair:
        result = run(*command.format(src=src, plain=pair[0], out=f"{src}-out").split())
        assert result.exit_code == 0, result.output
    assert contents(tmp_path / "stored-out") == contents(tmp_path / "plain-out") != {}


def test_commands_that_read(pair):
    plain, stored = pair
    assert run("diff", plain, stored).exit_code == 0
    assert run("match", stored / "extra.pt", plain / "extra.pt").exit_code == 0
    assert hptio.verify(stored).checksums and not hptio.verify(plain).checksums
    assert hptio.verify(stored).components.keys() == hptio.verify(plain).components.keys()
    before, after = (json.loads(run("info", each, "--json").stdout) for each in pair)
    assert before["tensors"] == after["tensors"] and before["nbytes"] == after["nbytes"]


def test_pack_and_mount_take_the_files_in(pair, tmp_path):
    plain, stored = pair
    with seen(stored) as files:
        found = {p: f if isinstance(f, str) else f.read(0, f.size) for p, f in files.items()}
    assert found == contents(plain)
    hptio.pack(stored, tmp_path / "packed")
    before = contents(stored)
    hptio.pack(stored)
    assert {p: each for p, each in contents(stored).items() if MANIFEST not in p} == before
    shutil.rmtree(tmp_path / "store")
    hptio.unpack(tmp_path / "packed", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(plain)


def test_a_base_before_and_after_it_is_stored(tmp_path, root):
    base = build(tmp_path / "base", {"model.safetensors": A})
    hptio.save(TUNED, early := tmp_path / "early.hpt", base=base)
    store_file(root, base / "model.safetensors")
    assert_loads(early, TUNED)
    early.unlink()
    hptio.save(TUNED, late := tmp_path / "late.hpt", base=base / "model.safetensors")
    assert late.stat().st_size < 0.4 * sum(each.nbytes for each in A.values())
    assert_loads(late, TUNED)
    with pytest.raises(FormatError, match="needs as its base"):
        hptio.save(B, base / "model.safetensors")


@pytest.mark.parametrize("dest", ["/model.safetensors", "/"])
def test_writing_replaces_the_link_and_keeps_it_private(tmp_path, root, dest):
    file = build(tmp_path / "m", {"model.safetensors": A}) / "model.safetensors"
    file.chmod(0o600)
    store_file(root, file)
    before = contents(root)
    hptio.convert(file, copy := tmp_path / "copy.hpt")
    hptio.save(B, f"{file.parent}{dest}", format="safetensors")
    assert_loads(file, B)
    assert file.lstat().st_mode == copy.lstat().st_mode == stat.S_IFREG | 0o600
    assert contents(root) == before


@pytest.mark.filterwarnings("ignore:extra.pt is not packed")
def test_a_lost_object_is_named_and_never_passed_over(pair, root, tmp_path):
    stored, link = pair[1], pair[1] / "extra.pt"
    (root / "objects" / f"{link.readlink().parent.name}.hpt").unlink()
    for call in (
        lambda: hptio.load(link),
        lambda: hptio.verify(stored),
        lambda: hptio.pack(stored, tmp_path / "out"),
        lambda: hptio.convert(stored, f"{tmp_path}/out/"),
    ):
        with pytest.raises(CorruptError, match=r"extra.pt is a link into the store .* is gone"):
            call()
    hptio.save(B, link)
    assert_loads(link, B)
    shutil.rmtree(root)
    with pytest.raises(CorruptError, match="is gone"):
        hptio.load(stored)


def test_an_object_under_another_name_is_refused(pair, root):
    one, other = (
        root / "objects" / f"{(pair[1] / name).readlink().parent.name}.hpt"
        for name in ("extra.pt", "model.safetensors")
    )
    other.replace(one)
    with pytest.raises(CorruptError, match="another file than its name says"):
        hptio.load(pair[1] / "extra.pt")


def test_another_programs_view_is_left_alone(tmp_path):
    build(tmp_path, {(name := f"view/{'a' * 64}/model.safetensors"): B})
    assert_loads(tmp_path / name, B)


@pytest.fixture
def anew(tmp_path, root):
    """A link to a delta, and a call that stores that whole and removes its base."""
    build(tmp_path, {"a.safetensors": A, "b.safetensors": TUNED})
    data = (link := tmp_path / "b.safetensors").read_bytes()
    whole = put_object(tmp_path / "other", data)
    packed = store_file(root, link, base := store_file(root, tmp_path / "a.safetensors"))
    assert packed.stat().st_size < whole.stat().st_size / 2
    return link, lambda: whole.exists() and (whole.replace(packed), base.unlink())


def test_an_object_that_is_stored_anew_while_it_is_opened(anew, monkeypatch):
    open_packed = reading.open_packed
    monkeypatch.setattr(reading, "open_packed", lambda *a: (anew[1](), open_packed(*a))[1])
    assert_loads(anew[0], TUNED)


@pytest.mark.parametrize("has_descriptors", [True, False])
def test_an_object_that_is_stored_anew_while_it_is_read(anew, monkeypatch, has_descriptors):
    monkeypatch.setattr(source, "may_keep_open", lambda descriptor: has_descriptors)
    with hptio.open(anew[0], framework="torch") as checkpoint:
        anew[1]()
        assert_equal_states({name: checkpoint[name].read() for name in checkpoint}, TUNED)


def test_onnx_with_external_data(tmp_path, root):
    values = np.random.default_rng(0).normal(size=(99, 99)).astype(np.float32)
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(values, "w")])
    model = build(tmp_path / "m", {}) / "model.onnx"
    onnx.save(onnx.helper.make_model(graph), model, save_as_external_data=True, location="data")
    data = {name: (model.parent / name).read_bytes() for name in ("model.onnx", "data")}
    hptio.pack(model.parent, tmp_path / "packed")
    (root / "objects").mkdir(parents=True)
    for name in ("data", "model.onnx"):
        packed = root / "objects" / f"{hashlib.sha256(data[name]).hexdigest()}.hpt"
        link_to((tmp_path / "packed" / f"{name}.hpt").replace(packed), model.parent / name)
        assert np.array_equal(hptio.load(model, framework="numpy")["w"], values)


def test_steps_of_a_run(tmp_path, root):
    """A run's own files are `.hpt`, and stay; its base may be stored."""
    base = build(tmp_path, {"base.safetensors": A}) / "base.safetensors"
    with hptio.CheckpointManager(tmp_path / "run", base=base) as manager:
        manager.save(1, TUNED)
    store_file(root, base)
    with hptio.CheckpointManager(tmp_path / "run", base=base) as manager:
        manager.save(2, A)
        manager.wait()
        assert_equal_states(manager.restore(step=1, framework="torch"), TUNED)
        assert_equal_states(manager.restore(framework="torch"), A)


def test_a_stored_hub_cache_needs_no_download(hub, pair, root, tmp_path, monkeypatch):  # noqa: F811
    hub.push(files := {"model.safetensors": (pair[0] / "model.safetensors").read_bytes()})
    blob = os.path.realpath(os.path.join(snapshot_download("org/name"), "model.safetensors"))
    store_file(root, tmp_path / blob)
    hub.requests.clear()
    assert_loads("hf://org/name", A)
    hptio.unpack("hf://org/name", tmp_path / "copy")
    assert contents(tmp_path / "copy") == files and not hub.downloads()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads("hf://org/name", A)
