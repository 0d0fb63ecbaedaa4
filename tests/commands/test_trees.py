"""The commands over whole trees of folders."""

import json
import os
import shutil
import warnings

import numpy as np
import pytest

import hptio
from hptio import HptioWarning
from hptio.commands.info import summarise
from hptio.folders.inventory import take_inventory
from hptio.folders.names import ModelName, parse_name
from hptio.folders.options import LoadOptions
from hptio.output.output import Output, OutputOptions
from tests.cli.test_cli import run
from tests.support import assert_same, chunk_ranges, weights

A, B, C = ({f"{name}.{n}": weights(500, seed=ord(name) + n) for n in range(2)} for name in "abc")
EMBEDDER = {"modules.json": "[]", "model.safetensors": A, "2_Dense/model.safetensors": B}


def build(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (root / name).write_text(content)
        else:
            hptio.save(content, root / name, durable=False)
    return root


def files_in(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())


def load(src):
    return hptio.load(src, framework="numpy")


def scaled(tree, factor):
    return {name: tensor * factor for name, tensor in tree.items()}


@pytest.fixture
def src(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("name", "model", "kind"),
    [
        ("pytorch_model.bin", "model", "whole"),
        ("model.safetensors.hpt", "model", "whole"),
        ("model.fp16-00001-of-00002.safetensors", "model.fp16", "shard"),
        ("model-00001-of-00002.fp16.safetensors", "model.fp16", "shard"),
        ("model.safetensors-00001-of-00002.safetensors.hpt", "model", "shard"),
        ("model-0123456789abcdef-00001-of-00002.hpt", "model", "shard"),
        ("pytorch_model.bin.index.fp16.json", "model.fp16", "index"),
        ("model.safetensors.fp16.index.json", "model.fp16", "index"),
    ],
)
def test_names_that_loaders_give(name, model, kind):
    assert (parse_name(name).model, parse_name(name).kind) == (ModelName(*model.split(".")), kind)


def test_everything_is_carried_but_version_control_and_replaced_weights(src, out):
    kept = {
        "optimizer.pt": {"step": 9},
        "sparse_linear.pt": C,
        "model.ckpt": {"state_dict": A, "step": 9},
        "openvino/openvino_model.bin": "no checkpoint",
        "._model.safetensors": "a resource fork",
        "run.sh": "#!/bin/sh",
    }
    build(src, EMBEDDER | kept | {".git/HEAD": ""})
    hptio.save(A, src.parent / "shards", format="torch", max_shard_size=2000)
    shutil.copytree(src.parent / "shards", src, dirs_exist_ok=True)
    (src / "3_Normalize").mkdir()
    (src / "run.sh").chmod(0o755)
    planned = hptio.convert(src, out, dry_run=True)
    assert not out.exists() and planned.plan[-1]["name"] == "2_Dense/model:b.1"
    written = hptio.convert(src, out)
    expected = sorted([*kept, "modules.json", "model.hpt", "2_Dense/model.hpt"])
    assert files_in(out) == sorted(written.files) == sorted(planned.files) == expected
    assert all((out / name).read_bytes() == (src / name).read_bytes() for name in kept)
    assert (out / "3_Normalize").is_dir() and os.access(out / "run.sh", os.X_OK)
    assert written.tensors == 4 and hptio.diff(src, out).same


def test_other_stems_are_kept_unless_they_are_the_only_model(src, out):
    build(src, {"v1.5.safetensors": A})
    assert hptio.convert(src, out).files == ["model.hpt"]
    build(src, {"vae/diffusion_pytorch_model.bin": B})
    files = hptio.convert(src, f"{out}2/").files
    assert files == ["v1.5.hpt", "vae/diffusion_pytorch_model.hpt"]


def test_weights_that_do_not_parse_are_carried_only_on_request(src, out):
    build(src, EMBEDDER | {"2_Dense/model.safetensors": "version https://git-lfs"})
    with pytest.raises(hptio.FormatError, match="--skip-damaged"):
        hptio.convert(src, out)
    with pytest.warns(HptioWarning, match="2_Dense/model.safetensors' is left as it is"):
        hptio.convert(src, out, skip_damaged=True)
    assert files_in(out) == ["2_Dense/model.safetensors", "model.hpt", "modules.json"]
    with pytest.raises(hptio.FormatError, match="Git LFS"):
        hptio.verify(out)
    assert hptio.diff(src, out).same
    build(out, {"2_Dense/model.safetensors": "version https://git-lfs of another"})
    with pytest.raises(hptio.FormatError, match="Git LFS"):
        hptio.diff(src, out)


def test_indexes_of_what_was_not_downloaded_are_no_damage(src, out):
    indexes = {"pytorch_model.bin.index.json": "a", "model.safetensors.index.fp16.json": "b"}
    build(src, {name: json.dumps({"weight_map": {"w": to}}) for name, to in indexes.items()})
    assert hptio.verify(build(src, {"model.safetensors": A})).tensors == 2
    assert hptio.convert(src, out).files == ["model.hpt", "model.safetensors.index.fp16.json"]


def test_carried_weights_are_not_taken_for_the_old_model(src, out):
    build(src, {"model.safetensors": A, "model.npz": C})
    out.mkdir()
    hptio.convert(src, out)
    hptio.convert(src, src, format="safetensors", force=True)
    assert_same([load(each / "model.npz") for each in (src, out)], [C, C])
    build(src, {"head.safetensors": A, "head.bin": C})
    for dest in (src, f"{out}2/"):
        refused = pytest.raises(hptio.FormatError, match=r"name of others:\n  'head\.bin'")
        with refused, warnings.catch_warnings(action="ignore"):
            hptio.convert(src, dest, format="torch", force=True)
    assert_same(load(src / "head.bin"), C)


def test_a_merge_keeps_every_source_in_its_destination(src, out):
    build(src, {"model.hpt": A}), build(out, {"pytorch_model.bin": A})
    hptio.merge([src, out / "pytorch_model.bin"], out, force=True)
    assert files_in(out) == ["model.hpt", "pytorch_model.bin"]


def test_a_subfolder_whose_save_was_killed_gives_what_a_load_gives(src, out):
    files = {"x/model.safetensors": A, "x/model.hpt": B, "x/.hptio-head-model.hpt": ""}
    hptio.convert(build(src, files), out)
    assert_same([load(src / "x"), load(out / "x")], [B, B])


def test_a_failure_in_a_late_component_writes_nothing(src, out):
    build(src, {"model.hpt": A, "z/model.hpt": {"z": np.ones(1, complex)}, "config.json": "new"})
    build(out, {"model.safetensors": C, "config.json": "old"})
    with pytest.raises(hptio.FormatError, match="'z'"):
        hptio.convert(src, out, format="safetensors", force=True)
    assert files_in(out) == ["config.json", "model.safetensors"]
    assert (out / "config.json").read_text() == "old"
    assert_same(load(out), C)


def test_in_place_and_into_a_subfolder(src):
    build(src, EMBEDDER | {"model.fp16.safetensors": C, "other.safetensors": C})
    for _ in range(2):
        hptio.convert(src, f"{src}/small/", force=True)
    small = files_in(src / "small")
    assert small == [
        "2_Dense/model.hpt",
        "model.fp16.hpt",
        "model.hpt",
        "modules.json",
        "other.hpt",
    ]
    shutil.rmtree(src / "small")
    sources = files_in(src)
    with pytest.warns(HptioWarning, match="stays in"):
        hptio.convert(src, src, force=True)
    assert files_in(src) == sorted({*sources, *small})


def test_a_packed_tree_converts_and_compares_as_the_original(src, out, tmp_path):
    large = {"w": weights(50_000)}
    state = {
        "model.safetensors": large,
        "pytorch_model.bin": large,
        "optimizer.pt": large | {"n": 3},
    }
    hptio.pack(build(src, EMBEDDER | state), packed := tmp_path / "packed")
    same = hptio.diff(src, packed)
    assert same.same and same.compared == 5 and same.files_only_in_a == same.files_only_in_b == []
    assert hptio.verify(packed).tensors == hptio.verify(src).tensors == 3
    hptio.convert(packed, out, format="safetensors", dtype="float16")
    shutil.rmtree(packed)
    assert files_in(out) == sorted([*EMBEDDER, "optimizer.pt.hpt"])
    hptio.unpack(out)
    assert (out / "optimizer.pt").read_bytes() == (src / "optimizer.pt").read_bytes()


def test_a_carried_delta_opens_without_its_base(src, out):
    hptio.save(A | {"step": 3}, build(src, EMBEDDER) / "optimizer.hpt", base=src)
    hptio.convert(src, out, dtype="float16")
    shutil.rmtree(src)
    assert_same(load(out / "optimizer.hpt"), A | {"step": 3})


def test_packed_shards_convert_in_place(src):
    tree = {"a": weights(50_000), "b": weights(50_000)}
    hptio.save(tree, src, format="safetensors", max_shard_size=200_000)
    hptio.pack(src)
    hptio.convert(src, src, format="safetensors", max_shard_size=200_000, force=True)
    assert not list(src.glob("*.hpt"))
    assert_same(load(src), tree)


def test_each_component_is_a_delta_over_its_counterpart(src, out, tmp_path):
    build(src, EMBEDDER)
    hptio.convert(build(tmp_path / "tuned", EMBEDDER | {"new/model.hpt": C}), out, base=src)
    bases = [each["base"] for each in summarise(out)["components"].values()]
    assert bases == ["../in", "../../in/2_Dense/model.safetensors", None]
    moved = src.rename(tmp_path / "moved")
    assert hptio.verify(out, base=moved).tensors == 6
    hptio.convert(out, tmp_path / "whole", source_base=moved)
    assert hptio.diff(tmp_path / "whole", tmp_path / "tuned").same


def test_edits_that_fit_some_components(src, out):
    build(src, EMBEDDER)
    hptio.convert(src, out, rename={"^b": "x"}, exclude="a.1", dtype="float16", keep="a.0")
    assert_same(load(out), {"a.0": A["a.0"]})
    assert list(load(out / "2_Dense")) == ["x.0", "x.1"]
    for edit in ({"include": "a.0"}, {"subtree": "a"}):
        with pytest.raises(hptio.SchemaError, match="--allow unmatched"):
            hptio.convert(src, out, force=True, **edit)
        with pytest.warns(HptioWarning, match="nothing in '2_Dense/model.safetensors'"):
            hptio.convert(src, out, force=True, allow="unmatched", **edit)
        assert_same(load(out / "2_Dense"), B)
    before = hptio.load(out)
    with pytest.raises(hptio.SchemaError, match="'typo' matches nothing"):
        hptio.convert(src, out, force=True, exclude="typo")
    assert_same(hptio.load(out), before)
    with pytest.warns(HptioWarning, match="'typo' matches nothing") as caught:
        hptio.convert(src, out, force=True, exclude="typo", allow="unmatched")
    assert len(caught) == 1
    with pytest.raises(hptio.SchemaError, match="nothing in any"):
        hptio.convert(src, out, force=True, include="typo")


def test_a_single_file_names_what_it_leaves_out(src, path):
    with pytest.raises(hptio.FormatError, match="--allow drop"):
        hptio.convert(build(src, EMBEDDER), path)
    with pytest.warns(HptioWarning, match="left out.*\n  '2_Dense/model.safetensors'"):
        hptio.convert(src, path, allow="drop")
    difference = hptio.diff(src, path)
    assert difference.same and difference.files_only_in_a == ["2_Dense/model.safetensors"]


def test_a_command_can_replace_a_carried_file(src, out):
    output = Output(f"{out}/", OutputOptions())
    output.replacements["modules.json"] = b"[1]"
    tree = take_inventory(build(src, EMBEDDER), None)
    output.write(tree, lambda _: LoadOptions(), lambda _, source, more: source.root, "Copying")
    assert (out / "modules.json").read_text() == "[1]"


def test_components_merge_with_their_counterparts(src, out, tmp_path):
    build(src, EMBEDDER | {"model.fp16.safetensors": A, "only/model.hpt": C})
    files = {"pytorch_model.bin": scaled(A, 0), "2_Dense/model.hpt": scaled(B, 0), "x/model.hpt": C}
    sources = [src, build(tmp_path / "zero", files)]
    with pytest.raises(hptio.SchemaError, match=r"(?s)x/model\.hpt.*--allow unmatched"):
        hptio.merge(sources, out)
    with pytest.warns(HptioWarning) as caught:
        hptio.merge(sources, out, allow="unmatched")
    assert [str(each.message).split()[-1] for each in caught] == [
        "'x/model.hpt'",
        "'only/model.hpt'",
    ]
    for name, tree in {"": A, "model.fp16.hpt": A, "2_Dense": B}.items():
        assert_same(load(out / name), scaled(tree, 0.5))
    assert_same(load(out / "only"), C)
    assert (out / "modules.json").exists()


def test_diff_covers_every_weights_file(src, out):
    build(src, EMBEDDER | {"pytorch_model.bin": A, "README.md": "", "optimizer.pt": {"step": 1}})
    build(out, EMBEDDER | {"pytorch_model.bin": A})
    found = hptio.diff(src, out)
    assert found.same and found.files_only_in_a == ["README.md", "optimizer.pt"]
    assert "file only in A: README.md" in run("diff", src, out).stdout
    build(out, {"pytorch_model.bin": scaled(A, 2), "optimizer.pt": {"step": 2}, "x/model.hpt": C})
    found = hptio.diff(src, out)
    assert list(found.tensors) == ["pytorch_model.bin:a.0", "pytorch_model.bin:a.1"]
    assert found.values == {"optimizer.pt:step": (1, 2)}
    assert found.only_in_b == ["x/model:c.0", "x/model:c.1"]


def test_verify_and_info_take_a_folder_of_steps(src):
    with hptio.CheckpointManager(src, compress="none") as manager:
        for step in range(3):
            manager.save(step, {"w": A["a.0"]})
    build(src, {"tokenizer.bin": "no checkpoint"})
    steps = [f"step-0000000{step}.hpt" for step in range(3)]
    report = json.loads(run("verify", src, "--json").stdout)
    assert sorted(report["components"]) == steps and report["skipped"] == ["tokenizer.bin"]
    assert report["tensors"] == 3 and summarise(src)["parameters"] == 500
    assert all(step in run(command, src).stdout for step in steps for command in ("info", "verify"))
    for step in steps[1:]:
        data = bytearray((src / step).read_bytes())
        data[chunk_ranges(data)[0][0]] ^= 1
        (src / step).write_bytes(data)
    with pytest.raises(hptio.CorruptError) as caught:
        hptio.verify(src)
    assert sorted(caught.value.tensors) == ["step-00000001:w", "w"]  # The latest is the model.


def test_shards_without_their_index_do_not_verify(src):
    hptio.save(B, build(src, {"model.hpt": A}) / "vae", max_shard_size=2000)
    (src / "vae/model.hpt.index.json").unlink()
    with pytest.raises(hptio.FormatError, match="but no index"):
        hptio.verify(src)


def test_a_tree_goes_to_an_object_store_and_back(src, out):
    url = f"memory://{src.parent.name}/tree/"
    hptio.convert(build(src, EMBEDDER), url, max_shard_size=2000)
    with pytest.raises(FileExistsError):
        hptio.convert(src, url)
    hptio.convert(src, url, max_shard_size=2000, force=True)
    assert hptio.verify(url).tensors == 4 and hptio.diff(src, url).same
    hptio.convert(url, out, format="safetensors")
    assert files_in(out) == files_in(src)
    assert all((out / name).read_bytes() == (src / name).read_bytes() for name in EMBEDDER)
