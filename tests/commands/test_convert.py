"""The options of `convert` that choose and change names."""

import io
import json

import pytest
import safetensors
import torch

import hptio
from hptio import Compress, HptioWarning
from tests.cli.test_cli import run
from tests.support import assert_same, saved, weights

X, Y, Z = (weights(400, seed=seed) for seed in range(3))
FLAT = {"a.weight": X, "a.bias": Y, "b.weight": Z}


def converted(tree, **options):
    file = io.BytesIO()
    hptio.convert(saved(tree), file, **options)
    return hptio.load(file.getvalue())


@pytest.mark.parametrize(
    ("tree", "options", "expected"),
    [
        (FLAT, {"include": "*.weight", "exclude": ["b.*"]}, {"a.weight": X}),
        (
            {"l": [X, Y, Z], "n": 1, "e": {}},
            {"exclude": "l.1"},
            {"l": {0: X, 2: Z}, "n": 1, "e": {}},
        ),
        ({"l": (X, None), "n": 1}, {"include": "l.*"}, {"l": (X, None)}),
        (FLAT, {"subtree": "a"}, {"weight": X, "bias": Y}),
        ({"state_dict": FLAT, "epoch": 1}, {"subtree": "state_dict"}, FLAT),
        ({"s": [FLAT]}, {"subtree": "s.0.b"}, {"weight": Z}),
        (
            {"module._orig_mod.a.module.w": X, "modules.w": Y},
            {"unwrap": True},
            {"a.w": X, "modules.w": Y},
        ),
        ({"module": {"w": X}, "n": {"module": 3}}, {"unwrap": True}, {"w": X, "n": {"module": 3}}),
        ({"m": {"_orig_mod": [X]}}, {"unwrap": True}, {"m": [X]}),
        ({"a": X, "b": Y}, {"rename": {"a": "t", "b": "a"}}, {"t": X, "a": Y}),
        ({"h": [X], "n": 1}, {"rename": [(r"h\.(\d)", r"l.\1.w")]}, {"l.0.w": X, "n": 1}),
    ],
)
def test_names_change_as_asked(tree, options, expected):
    assert_same(converted(tree, **options), expected)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"module.w": X, "w": Y}, {"unwrap": True}, "several values:\n  'w'"),
        ({"module": {"a": {"w": X}}, "a.w": Y}, {"unwrap": True}, "several values:\n  'a.w'"),
        (FLAT, {"rename": {"^b": "a"}}, "'b.weight' -> 'a.weight'"),
        (FLAT, {"rename": {"(": ""}}, "cannot rename"),
        (FLAT, {"subtree": "c"}, "the top has 'a', 'b'"),
        ({"a": {"w": X}, "a.b": Y}, {"subtree": "a"}, "ambiguous"),
        (FLAT, {"exclude": "*"}, "nothing to write"),
        (FLAT, {"format": "safetensors", "compress": {"a.*": "zstd"}}, "uncompressed"),
        (FLAT, {"level": {"a.*": 22}}, "auto has levels 1 to 9"),
    ],
)
def test_what_would_lose_a_value_is_refused(tree, options, message):
    with pytest.raises(ValueError, match=message):
        converted(tree, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"include": ["*", "typo"]},
        {"exclude": "typo"},
        {"keep": "typo", "dtype": "float32"},
        {"rename": {"typo": ""}},
        {"compress": {"typo": "zstd"}},
        {"level": {"typo": 1}},
        {"endian": {"typo": "big"}},
    ],
)
def test_a_pattern_that_matches_nothing_is_refused(options, path):
    with pytest.raises(hptio.SchemaError, match=r"(?s)'typo' matches nothing.*--allow unmatched"):
        hptio.convert(saved(FLAT), path, allow="drop", **options)
    assert not path.exists()
    with pytest.warns(HptioWarning, match="'typo' matches nothing"):
        assert_same(converted(FLAT, allow="unmatched", **options), FLAT)


def test_a_pattern_that_names_a_container_is_told_how_to_match_its_content():
    with pytest.raises(hptio.SchemaError, match=r"'args\.\*' matches what lies under"):
        converted({"args": {"token": "dummy"}, "step": 1}, exclude="args")


def settings(path):
    with hptio.open(path) as checkpoint:
        return [(t.meta.algo, t.meta.level, t.meta.endian) for t in checkpoint.values()]


def test_settings_by_pattern(tmp_path, path):
    hptio.save(FLAT, source := tmp_path / "in.npz")
    flags = "--compress *.bias=none --compress zstd --level 5 --level b.*=19 --endian a.*=big"
    assert run("convert", source, path, *flags.split()).exit_code == 0
    assert settings(path) == [("zstd", 5, "big"), ("none", 0, "big"), ("zstd", 19, "little")]
    hptio.convert(source, path, compress={"a.*": "gzip", "*.bias": Compress(level=4)}, force=True)
    assert settings(path) == [("gzip", 6, "little"), ("auto", 4, "little"), ("auto", 1, "little")]
    assert_same(hptio.load(path), FLAT)


def test_a_wrapped_training_checkpoint_becomes_safetensors(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    state = torch.nn.ModuleDict({"module": net}).state_dict()
    torch.save({"state_dict": state, "epoch": 3}, source := tmp_path / "last.ckpt")
    flags = ["--subtree", "state_dict", "--unwrap"]
    assert run("convert", source, tmp_path / "bare.pt", *flags).exit_code == 0
    bare = torch.load(tmp_path / "bare.pt", weights_only=True)
    assert list(bare) == list(net.state_dict()) and bare._metadata == net.state_dict()._metadata
    flags += ["--include", "0.*", "--rename", r"^0(?=\.)=fc"]
    assert run("convert", source, tmp_path / "fc.safetensors", *flags).exit_code == 0
    with safetensors.safe_open(tmp_path / "fc.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt"} and file.keys() == ["fc.bias", "fc.weight"]
        assert torch.equal(file.get_tensor("fc.weight"), net[0].weight)


def test_a_dry_run_tells_all_and_writes_nothing(tmp_path, path):
    hptio.save(FLAT | {"step": 1}, path)
    flags = ["--dry-run", "--max-shard-size", 1600, "--dtype", "bfloat16"]
    assert "--allow drop" in run("convert", path, tmp_path / "a/b", *flags).stderr
    flags += ["--allow", "drop"]
    result = run("convert", path, tmp_path / "a/b", *flags)
    assert "model-00002-of-00002.hpt" in result.stdout and "bfloat16" in result.stdout
    assert "no place for 'step'" in result.stderr
    plan = json.loads(run("convert", path, tmp_path / "a", *flags, "--json").stdout)["plan"]
    assert [tensor["name"] for tensor in plan] == list(FLAT)
    refused = run("convert", path, tmp_path / "x.npy", "--dry-run")
    assert refused.exit_code == 2 and list(tmp_path.iterdir()) == [path]
