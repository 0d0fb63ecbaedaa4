import json
import math

import gguf
import numpy as np
import pytest

import hptio
from tests.cli.test_cli import run
from tests.support import NUMERIC, noise, saved, weights
from tests.support.foreign import write_gguf


def change(a, b, **options):
    return hptio.diff(saved({"x": a}), saved({"x": b}), **options).tensors.get("x")


@pytest.mark.parametrize("format", ["hpt", "safetensors", "torch", "npz"])
def test_a_tree_equals_its_conversion(format):
    tree = {"l": [{"w": noise((9, 99), "float32"), "b": None}], "e": np.ones((2, 0))}
    result = hptio.diff(saved(tree), saved(tree, format=format))
    assert result.same and not result and result.compared == 2


@pytest.mark.parametrize("dtype", NUMERIC)
def test_one_changed_element_is_found_among_any_bits(dtype):
    a = noise((3000,), dtype)
    b = a.copy()
    a[-1], b[-1] = 1, 0 if dtype == "bool" else 2
    found = change(a, b)
    assert (found.changed, found.max_error, found.share) == (1, 1, 1 / 3000)


def test_errors_are_numpys_across_chunks_and_dtypes():
    a = weights(1_200_000)
    b = a.astype(hptio.DType.bfloat16.numpy)
    x, y = a.astype(float), b.astype(float)
    found = change(a, b, atol=1e-5, rtol=1e-3)
    assert found.max_error == np.abs(x - y).max() and found.changed == (x != y).sum()
    assert found.relative_error == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(y))
    assert found.beyond_tolerance == (~np.isclose(x, y, rtol=1e-3, atol=1e-5)).sum()


@pytest.mark.parametrize(
    ("a", "b", "error"),
    [
        (np.int64(2**62 + 1), np.int64(2**62), 1),
        (np.int64(-(2**63)), np.int64(2**63 - 1), 2**64 - 1),
        (np.uint64(2**64 - 2), np.uint64(2**64 - 1), 1),
        (np.int8(-128), np.int8(127), 255),
        (np.float32("nan"), np.float32(1), math.inf),
        (np.float32("inf"), np.float32("-inf"), math.inf),
        (np.float64(5e-324), np.float64(0), 5e-324),
    ],
)
def test_extremes_are_exact(a, b, error):
    found = change(a, b)
    assert found.max_error == error and found.beyond_tolerance == 1


def test_nan_equals_nan_and_no_tolerance_covers_it():
    assert not change(np.array([np.nan, np.inf, 0.0]), np.array([-np.nan, np.inf, -0.0]))
    assert change(np.array([1, 1.0]), np.array([np.nan, np.inf]), rtol=9).beyond_tolerance == 2


def test_the_command_names_every_kind_of_difference(tmp_path):
    one, a, b = np.ones(4), tmp_path / "a.hpt", tmp_path / "b.pt"
    common = {"loss": math.nan}
    hptio.save(common | {"old\x1b": one, "s": one, "d": one, "v": one, "n": 1, "k": one}, a)
    other = {"new": 1, "s": one[:2], "d": one.astype("f4"), "v": one * np.nan, "n": True, "k": None}
    hptio.save(common | other, b)
    result = run("diff", a, b, "--json")
    found = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == 1 and not found["same"]
    assert (found["only_in_a"], found["only_in_b"]) == (["old\x1b"], ["new"])
    assert found["shapes"] == {"s": [[4], [2]]} and found["dtypes"] == {"d": ["float64", "float32"]}
    assert list(found["values"]) == ["n", "k"] and found["tensors"]["v"]["max_error"] == "inf"
    text = run("diff", a, b).stdout
    assert r"only in A: old\x1b" in text and "value of n: 1 -> True" in text and "100%" in text


def test_exit_codes(tmp_path):
    a, b = tmp_path / "a.hpt", tmp_path / "b.npz"
    hptio.save({"x": np.array([100.0])}, a)
    hptio.save({"x": np.array([101.0])}, b)
    flags = [[], ["--atol", 1], ["--rtol", 0.01], ["--rtol", 0.001], ["--atol", -1]]
    assert [run("diff", a, b, *each).exit_code for each in flags] == [1, 0, 0, 1, 2]


@pytest.mark.parametrize("threads", [1, 3])
def test_the_relative_error_counts_the_identical_stretches_too(threads):
    b = weights(900_000)
    a = b.copy()
    a[400_000] += 1
    found, error = change(a, b, threads=threads), abs(float(a[400_000]) - float(b[400_000]))
    assert (found.changed, found.max_error) == (1, error)
    assert found.relative_error == pytest.approx(error / np.linalg.norm(b.astype(float)))


def test_a_quantised_file_compares_and_is_measured_by_its_values(tmp_path):
    kind, path = gguf.GGMLQuantizationType.Q8_0, tmp_path / "model.gguf"
    blocks = gguf.quantize(weights((4, 64)), kind)
    write_gguf({"q": (blocks, kind)}, path)
    values = gguf.dequantize(blocks, kind)
    assert hptio.diff(path, saved({"q": values})).same
    assert hptio.diff(saved({"q": 0 * values}), path).tensors["q"].max_error == abs(values).max()
    (row,) = json.loads(run("info", path, "--stats", "--json").stdout)["tensors"]
    assert (row["algo"], row["stats"]["max"]) == ("Q8_0", values.max())


def test_standard_input_is_only_one_source():
    result = run("diff", "-", "-")
    assert result.exit_code == 2 and "only one" in result.stderr
