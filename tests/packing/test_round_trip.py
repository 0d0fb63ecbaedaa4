"""Whatever `pack` takes, `unpack` gives back, and in between it loads as before."""

import argparse
import io
import json
import os
import warnings
import zipfile
from dataclasses import dataclass

import gguf
import numpy as np
import pytest
import torch

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from tests.cli.test_cli import run
from tests.support import (
    assert_same,
    index_of,
    mutation,
    noise,
    safetensors_bytes,
    weights,
    with_index,
)
from tests.support.folders import MANIFEST, assert_equal_states, build, snapshot, state
from tests.support.foreign import torch_bytes, write_gguf


def round_trip(source, tmp_path, **options):
    """Both with a destination and in place. Returns the packed copy."""
    before = snapshot(source)
    hptio.pack(source, tmp_path / "packed", **options)
    hptio.unpack(tmp_path / "packed", tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(source) == before
    report = hptio.pack(tmp_path / "back", **options)
    # In place, a file that would grow stays as it is.
    kept = [file.path for file in report.files if file.action == "kept"]
    grown = [path for path in kept if not os.path.lexists(tmp_path / "packed" / path)]
    assert all(os.path.getsize(tmp_path / f"packed/{p}.hpt") > len(before[p][0]) for p in grown)
    assert grown or snapshot(tmp_path / "back") == snapshot(tmp_path / "packed")
    hptio.unpack(tmp_path / "back")
    assert snapshot(tmp_path / "back") == before
    return tmp_path / "packed"


def gguf_bytes(tmp_path, quantised, **options):
    tensors = {"a": weights((40, 32)), "half": weights((70, 33), "float16")}
    if quantised:
        kind = gguf.GGMLQuantizationType.Q8_0
        tensors["q"] = gguf.quantize(weights((90, 64)), kind), kind
    write_gguf(tensors, tmp_path / "made.gguf", **options)
    return (tmp_path / "made.gguf").read_bytes()


def views():
    flat = torch.arange(6000.0)
    return {"all": flat, "part": flat[100:3000], "turned": torch.randn(70, 50).T, "n": 3}


FILES = {
    "safetensors": lambda _: safetensors_bytes(
        {
            "z": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]},
            "empty": {"dtype": "F32", "shape": [2, 0], "data_offsets": [3, 3]},
            "unaligned": {"dtype": "F32", "shape": [300_000], "data_offsets": [3, 1_200_003]},
        },
        b"abc" + weights(300_000).tobytes(),
        padding=5,
    ),
    "no tensors": lambda _: safetensors_bytes({}),
    "stray bytes": lambda _: safetensors_bytes({}, b"left over"),
    "torch": lambda _: torch_bytes({"model": (tied := state()), "again": tied, "step": 7}),
    "legacy": lambda _: torch_bytes(state(), _use_new_zipfile_serialization=False),
    "views": lambda _: torch_bytes(views()),
    "legacy views": lambda _: torch_bytes(views(), _use_new_zipfile_serialization=False),
    "disjoint": lambda _: torch_bytes(dict(enumerate(torch.arange(9000.0).split(2000)))),
    "objects": lambda _: torch_bytes({"args": argparse.Namespace(lr=0.1), "w": torch.ones(3)}),
    "deflated": lambda _: mutation.zipped(
        mutation.members_of(torch_bytes(state())), zipfile.ZIP_DEFLATED
    ),
    "gguf": lambda folder: gguf_bytes(folder, False),
    "quantised gguf": lambda folder: gguf_bytes(folder, True),
    "big-endian gguf": lambda folder: gguf_bytes(folder, False, endianess=gguf.GGUFEndian.BIG),
}


def seen_through(path):
    """All that a reader can tell of a checkpoint, its warnings too."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        hptio.convert(path, out := io.BytesIO(), dequantize="gguf" in path.name, compress="none")
        with hptio.open(path) as checkpoint:
            plain = (t for name, t in checkpoint.items() if name != "q" and t.shape)
            slices = [np.asarray(torch.as_tensor(t[..., ::-2]).float()) for t in plain]
            names, metadata = list(checkpoint), checkpoint.metadata
    return hptio.load(out.getvalue(), framework="numpy"), slices, names, metadata, len(caught)


@pytest.mark.parametrize("kind", FILES)
def test_each_kind_of_file(tmp_path, kind):
    name = "weights.gguf" if "gguf" in kind else "weights.bin"
    source = build(tmp_path / "source", {name: FILES[kind](tmp_path)})
    packed = round_trip(source, tmp_path)
    assert sorted(os.listdir(packed)) == [MANIFEST, f"{name}.hpt"]
    assert_same(seen_through(packed / f"{name}.hpt"), seen_through(source / name))
    with warnings.catch_warnings(action="ignore"):
        assert hptio.verify(packed).checksums and hptio.diff(source, packed).same
    is_plain = kind in ("safetensors", "no tensors", "torch", "legacy", "disjoint", "gguf")
    if kind != "objects":
        requires = index_of((packed / f"{name}.hpt").read_bytes())[1]["requires"]
        assert requires == ([] if is_plain else ["opaque"])


def test_a_tree_with_everything(tmp_path):
    shards = {f"model-0000{n + 1}-of-00002.safetensors": {f"w{n}": torch.randn(99)} for n in (0, 1)}
    weight_map = {name: file for file, tensors in shards.items() for name in tensors}
    source = build(
        tmp_path / "source",
        {
            **shards,
            "model.safetensors.index.json": json.dumps({"weight_map": weight_map}),
            "2_Dense/model.safetensors": state(1),
            "2_Dense/optimizer.pt": {"step": torch.tensor(9)},
            "empty/inside": None,
            ".git/lfs/objects/ab/large.safetensors": state(2),
            ".hidden": "",
            "odd \n\udcff name" if os.name == "posix" else "odd \u6a21 name": "x",
            "run.sh": "true",
        },
    )
    hptio.save({"own": np.ones(3)}, source / "empty/own.hpt")
    np.savez(source / "empty/arrays.npz", a=np.ones(3))
    os.chmod(source / "run.sh", 0o755)
    os.chmod(source / "2_Dense/model.safetensors", 0o400)
    os.chmod(source / "empty/inside", 0o700)
    os.utime(source / "2_Dense/optimizer.pt", ns=(0, -123_456_789))
    for name, text in {
        "dense.lnk": "2_Dense/model.safetensors",
        "empty/chained": "../dense.lnk",
        "folder": "2_Dense",
        "script": "./run.sh",
        "nowhere": "gone",
    }.items():
        os.symlink(text, source / name)
    packed = round_trip(source, tmp_path)
    assert os.readlink(packed / "empty/chained.hpt") == "../dense.lnk.hpt"
    assert (packed / ".git/lfs/objects/ab/large.safetensors").exists()
    for inside in ("", "2_Dense", "2_Dense/model.safetensors", "folder", "empty/chained"):
        assert_same(hptio.load(packed / inside), hptio.load(source / inside))


def test_a_file_with_no_known_suffix_does_not_become_the_folders_model(tmp_path):
    hptio.pack(build(tmp_path, {"pytorch_model.bin": state(), "old.backup": state(1)}))
    assert_equal_states(hptio.load(tmp_path), state())
    with pytest.warns(HptioWarning, match="old.backup"):
        hptio.convert(tmp_path, tmp_path / "one.npz", dtype="float32", allow="drop")
    assert np.array_equal(
        np.load(tmp_path / "one.npz")["layers.0.weight"], state()["layers.0.weight"].float()
    )


def test_a_typed_load_takes_dots_for_nesting(tmp_path):
    @dataclass
    class Layer:
        weight: torch.Tensor

    @dataclass
    class Net:
        layers: list[Layer]

    hptio.pack(source := build(tmp_path, {"model.safetensors": state()}))
    assert torch.equal(hptio.load(source, Net).layers[2].weight, state()["layers.2.weight"])


def test_links_that_leave_are_followed_only_to_weights(tmp_path):
    files = {"a.safetensors": state(), "sub/config.json": "{}", "key": "secret"}
    outside = build(tmp_path / "home", files)
    source = build(tmp_path / "source", {"notes": "x"})
    os.symlink("../home/a.safetensors", source / "model.safetensors")
    os.symlink(source / "notes", source / "absolute")
    others = {"sub": "home/sub", "key.safetensors": "home/key", "dangling": "gone", "loop": "."}
    for name, target in others.items():
        os.symlink(f"../{target}", source / name)
    before = snapshot(outside)
    hptio.pack(source, tmp_path / "deep/packed")
    hptio.unpack(tmp_path / "deep/packed", back := tmp_path / "back")
    assert snapshot(back)["model.safetensors"] == before["a.safetensors"]
    assert {name: (back / name).readlink() for name in others} == {
        name: tmp_path / target for name, target in others.items()
    }
    assert os.readlink(back / "absolute") == "notes"
    unpacked = snapshot(source)
    hptio.pack(source)
    assert snapshot(outside) == before and snapshot(source) == unpacked


def test_a_pipe_is_refused_by_name_or_left(tmp_path):
    os.mkfifo(build(source := tmp_path / "source", {"model.safetensors": state()}) / "pipe")
    with pytest.raises(FormatError, match="source/pipe is a pipe"):
        hptio.pack(source, tmp_path / "packed")
    assert not (tmp_path / "packed").exists()
    hptio.pack(source)
    assert sorted(os.listdir(source)) == [MANIFEST, "model.safetensors.hpt", "pipe"]


def test_weights_that_do_not_parse_are_copied(tmp_path):
    flipped = bytearray(torch_bytes({"w": torch.ones(9000)}))
    flipped[20_000] ^= 1
    files = {
        "cut.safetensors": FILES["safetensors"](None)[:-9],
        "flipped.pt": bytes(flipped),
        "pointer.safetensors": "version https://git-lfs.github.com/spec/v1",
        "broken.safetensors.hpt": b"\x89HPT\r\n\x1a\n",
        "model.safetensors": state(),
    }
    source = build(tmp_path / "source", files)
    with pytest.warns(HptioWarning, match="is not packed") as caught:
        report = hptio.pack(source, tmp_path / "packed")
    assert len(caught) == 2
    assert [file.path for file in report.files if file.action == "packed"] == ["model.safetensors"]
    hptio.unpack(tmp_path / "packed", tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(source)


def test_a_file_that_was_packed_before_comes_back_packed(tmp_path):
    source = build(tmp_path / "source", {"a.safetensors": state(), "b.safetensors": state(1)})
    hptio.pack(source / "a.safetensors")
    hptio.pack(source, tmp_path / "packed")
    hptio.unpack(tmp_path / "packed", tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(source)


def test_one_file(tmp_path, monkeypatch):
    monkeypatch.chdir(build(tmp_path, {"a.pt": state(), "there": None}))
    before = snapshot(tmp_path)["a.pt"]
    for dest in ("named.hpt", "there", "new/deep/", None):
        hptio.pack("a.pt", dest)
    hptio.unpack("named.hpt", "b.pt")
    for packed in ("there/a.pt.hpt", "new/deep/a.pt.hpt", "a.pt.hpt"):
        hptio.unpack(packed)
    after = snapshot(tmp_path)
    assert all(after[name] == before for name in ("b.pt", "there/a.pt", "new/deep/a.pt", "a.pt"))
    assert [name for name in after if name.endswith(".hpt")] == ["named.hpt"]
    with pytest.raises(FormatError, match="is no packed file"):
        hptio.unpack("a.pt")


@pytest.mark.parametrize("name", [".hpt", "..hpt", "...hpt"])
def test_no_name_leads_out_of_the_destination(tmp_path, name):
    source = build(tmp_path / "source", {"a.pt": state()})
    hptio.pack(source)
    os.rename(source / "a.pt.hpt", source / name)
    with pytest.raises(FormatError, match="no name for its original"):
        hptio.unpack(source, tmp_path / "out/inner", force=True)
    assert os.listdir(tmp_path) == ["source"]


def test_copied_files_that_differ_are_reported(tmp_path):
    files = {"unet/model.safetensors": state(), "config.json": "{}", "vocab.txt": "a", "same": ""}
    hptio.pack(source := build(tmp_path / "source", files))
    (source / "config.json").write_text("{ }")
    (source / "vocab.txt").unlink()
    hptio.unpack(source / "unet", tmp_path / "part")
    with pytest.warns(HptioWarning) as caught:
        hptio.unpack(source)
    assert str(caught[0].message).split("\n  ")[1:] == [
        "'config.json' has changed",
        "'vocab.txt' is missing",
    ]
    assert (source / "config.json").read_text() == "{ }"


def test_a_wrong_sha256_stops_unpack(tmp_path):
    hptio.pack(build(tmp_path, {"a.pt": state()}))
    path = tmp_path / "a.pt.hpt"
    path.write_bytes(
        with_index(path.read_bytes(), lambda i: i["envelope"].update(sha256=bytes(32)))
    )
    with pytest.raises(CorruptError, match="SHA-256"):
        hptio.unpack(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [MANIFEST, "a.pt.hpt"]


def test_nothing_is_replaced_or_packed_unasked(tmp_path):
    source = build(tmp_path / "source", {"a.pt": state(), "notes": "new"})
    dest = build(tmp_path / "dest", {"notes": "theirs", "other": "theirs"})
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="notes"):
        hptio.pack(source, dest)
    with pytest.raises(FormatError, match="lies inside"):
        hptio.pack(source, source / "packed")
    with pytest.raises(FormatError, match="its own source"):
        hptio.pack(source / "a.pt", source / "a.pt", force=True)
    with pytest.raises(FormatError, match="only read from"):
        hptio.pack(source, "hf://org/name")
    assert hptio.pack(source, dry_run=True).stored_bytes < os.path.getsize(source / "a.pt")
    assert snapshot(tmp_path) == before
    hptio.pack(source, dest, force=True)
    assert [(dest / name).read_text() for name in ("notes", "other")] == ["new", "theirs"]
    (source / "a.pt.hpt").write_text("theirs")
    with pytest.raises(FileExistsError):
        hptio.pack(source)
    with pytest.raises(FormatError, match="would both become"):
        hptio.pack(source, tmp_path / "new", force=True)


def test_a_hub_cache_is_not_changed_in_place(tmp_path):
    model = build(tmp_path / "hub/models--org--name", {"blobs/0123.safetensors": state()})
    (revision := model / "snapshots/abc").mkdir(parents=True)
    os.symlink("../../blobs/0123.safetensors", revision / "model.safetensors")
    for src in (tmp_path, model, revision, revision / "model.safetensors"):
        with pytest.raises(FormatError, match="Hub cache"):
            hptio.pack(src)
    hptio.pack(revision, tmp_path / "packed")
    assert_equal_states(hptio.load(tmp_path / "packed", framework="torch"), state())


@pytest.mark.posix("names")
def test_the_commands(tmp_path):
    big = {"w": torch.from_numpy(noise((9000,), "uint8") & 15)}
    source = build(tmp_path / "in", {"a\x1b.safetensors": big, "b.pt": big, "config.json": "{}"})
    plan = json.loads(run("pack", source, tmp_path / "out", "--dry-run", "--json").output)
    assert not (tmp_path / "out").exists()
    lines = run("pack", source, tmp_path / "out").output.splitlines()
    assert plan["stored_bytes"] == sum(
        each.stat().st_size for each in (tmp_path / "out").glob("[!.]*")
    )
    assert [line.split()[0] for line in lines[:5]] == [
        "file",
        r"a\x1b.safetensors",
        "b.pt",
        "1",
        "total",
    ]
    assert lines[1].endswith("%")
    assert "Would have unpacked 2 files" in run("unpack", tmp_path / "out", "--dry-run").output
    assert run("unpack", tmp_path / "out").exit_code == 0
    assert snapshot(tmp_path / "out") == snapshot(source)
    assert run("pack", source, "--level", 9).exit_code == 0
    with hptio.open(source / "b.pt") as checkpoint:
        assert checkpoint["w"].meta.level == 9
