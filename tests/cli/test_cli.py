import json
import os
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import hptio
from hptio.cli import main
from tests.support import assert_same, chunk_ranges, weights

TREE = {f"layers.{number}.weight": weights((50, 40), seed=number) for number in range(3)}
COMMAND = [sys.executable, "-m", "hptio"]


def run(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


@pytest.fixture
def source(tmp_path):
    hptio.save(TREE, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


def test_convert_reports_and_replaces_only_when_forced(source, path):
    result = run("convert", source, path)
    assert result.exit_code == 0 and not result.stderr
    assert result.stdout.startswith("3 tensors, 24.2 kB -> 2") and result.stdout.endswith("B/s\n")
    refused = run("convert", source, path)
    assert refused.exit_code == 2 and "--force" in refused.stderr
    options = [
        "--compress",
        "ZSTD",
        "--level",
        7,
        "--endian",
        "big",
        "--metadata",
        "a=b=c",
        "--json",
    ]
    assert (
        json.loads(run("convert", source, path, "--force", *options).stdout)["stored_bytes"]
        == path.stat().st_size
    )
    summary = json.loads(run("info", path, "--json").stdout)
    assert summary["metadata"] == {"a": "b=c"} and summary["parameters"] == 6000
    assert {(t["algo"], t["level"], t["endian"]) for t in summary["tensors"]} == {
        ("zstd", 7, "big")
    }
    assert_same(hptio.load(path), TREE)


def test_info_folds_layers_and_keeps_text_inert(path):
    hptio.save(TREE | {"\x1b[2J[red]\n": np.ones(1)}, path, metadata={"k": "\x1b]0;title\x07"})
    output = run("info", path).stdout
    assert (
        "layers.{0..2}.weight" in output
        and r"\x1b[2J[red]\n" in output
        and r"k = \x1b]0;title\x07" in output
    )


def test_verify_exit_codes(source, path):
    assert "only the structure" in run("verify", source).stdout
    run("convert", source, path)
    assert run("verify", path).exit_code == 0
    data = bytearray(path.read_bytes())
    data[chunk_ranges(data)[0][0]] ^= 1
    path.write_bytes(data)
    result = run("verify", path, "--json")
    assert result.exit_code == 1 and json.loads(result.stdout)["damaged"] == ["layers.0.weight"]
    assert run("convert", path, path.with_name("out.safetensors")).exit_code == 2
    assert not path.with_name("out.safetensors").exists()


@pytest.mark.parametrize(
    "args",
    [
        ["info", "absent"],
        ["verify", __file__],
        ["convert", __file__, "x.hpt", "--level", "99"],
        ["convert", __file__, "x.gguf"],
    ],
)
def test_failures_are_one_line(args):
    result = run(*args)
    assert (
        result.exit_code == 2
        and result.stderr.startswith("error: ")
        and result.stderr.count("\n") == 1
    )


def test_pipes(source):
    result = subprocess.run(
        [*COMMAND, "convert", "-", "-"], input=source.read_bytes(), capture_output=True, check=True
    )
    assert_same(hptio.load(result.stdout), TREE)


def test_progress_shows_on_a_terminal(source, path):
    ours, theirs = os.openpty()
    subprocess.run(
        [*COMMAND, "convert", source, path],
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
        check=True,
    )
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert b"Converting" in terminal.read(4096)


def test_version_names_the_instruction_set():
    result = subprocess.run(
        [*COMMAND, "--version"],
        env=os.environ | {"HPTIO_ISA": "scalar"},
        capture_output=True,
        text=True,
    )
    assert result.stdout == f"hptio {hptio.__version__} (scalar)\n"


def test_keep_without_a_dtype_is_a_warning(source, path):
    assert "no dtype" in run("convert", source, path, "--keep", "*").stderr


def test_a_model_merges_to_a_folder_as_it_converts(tmp_path):
    model, merged = tmp_path / "model", tmp_path / "merged"
    hptio.save(TREE, f"{model}/")
    (model / "config.json").write_text("{}")
    assert run("merge", model, model, "-o", merged).exit_code == 0
    assert sorted(os.listdir(merged)) == ["config.json", "model.hpt"]


def test_a_delta_whose_base_has_moved(source, path, tmp_path):
    tuned = {name: each * np.float32(1 + 2**-20) for name, each in TREE.items()}
    hptio.save(tuned, path, base=source)
    merging = ["merge", path, path, "-o", tmp_path / "mean.hpt", "--base"]
    assert "takes no base" in run(*merging, source).stderr
    assert run(*merging, source.rename(tmp_path / "moved")).exit_code == 0
    assert_same(hptio.load(tmp_path / "mean.hpt"), tuned)
    wrong = run("verify", path, "--base", tmp_path / "mean.hpt")
    assert wrong.exit_code == 1 and "has a wrong or damaged base" in wrong.stdout
