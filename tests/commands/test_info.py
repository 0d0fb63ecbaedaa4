import json

import numpy as np
import pytest

import hptio
from hptio.commands.info import summarise
from tests.cli.test_cli import run
from tests.support import NUMERIC, CountingFile, noise, saved, weights


def stats(array):
    return summarise(saved({"x": array}), stats=True)["tensors"][0]["stats"]


def test_layers_fold_in_natural_order_and_an_odd_one_stands_apart(path):
    tree = {
        f"h.{n}.{leaf}": np.ones(3 if n == 5 else 2, "f4")
        for n in sorted(range(12), key=str)
        for leaf in ("fc10", "fc9")
    }
    hptio.save(tree | {"tied": tree["h.0.fc9"]}, path, compress="none")
    lines = run("info", path).stdout.splitlines()
    assert lines[0] == "hpt: 25 tensors, 50 parameters" and lines[2] == "50 float32"
    assert [line.split()[:4] for line in lines[5:]] == [
        ["h", "50", "200", "B"],
        ["{0..4,6..11}", "44", "176", "B"],
        ["fc9", "float32", "2", "22"],
        ["fc10", "float32", "2", "22"],
        ["5", "6", "24", "B"],
        ["fc9", "float32", "3", "3"],
        ["fc10", "float32", "3", "3"],
        ["tied", "float32", "2", "tied"],
    ]


def test_only_the_header_is_read():
    file = CountingFile(saved({"x": weights(500_000)}))
    assert summarise(file)["parameters"] == 500_000 and file.bytes_read() < 10_000


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_statistics_are_numpys(dtype):
    array = weights(1_100_000, dtype) + hptio.DType(dtype).numpy.type(1)
    array[:3] = np.nan, np.inf, -np.inf
    found, finite = stats(array), array[3:].astype(float)
    assert (found["min"], found["max"]) == (finite.min(), finite.max())
    assert (found["nan"], found["inf"]) == (1, 2)
    assert (found["mean"], found["std"]) == pytest.approx((finite.mean(), finite.std()))
    assert found["histogram"] == np.histogram(finite, 8)[0].tolist()


def test_statistics_of_extremes():
    assert stats(np.array([2**63 - 1, 0]))["max"] == 2**63 - 1
    assert stats(np.array([1.5e308, -1.5e308]))["std"] == pytest.approx(1.5e308)
    assert stats(np.full(5, 0.1))["std"] == 0 and stats(np.array([np.nan]))["mean"] is None


def test_any_bits_fit_80_columns_and_json(path, monkeypatch):
    tree = {f"{'long.' * 5}{dtype}": noise((999,), dtype) for dtype in NUMERIC}
    hptio.save(tree | {"empty": np.ones((2, 0)), "": np.ones(())}, path, metadata={"k": "v" * 99})
    monkeypatch.setenv("COLUMNS", "80")
    result = run("info", path, "--stats")
    assert result.exit_code == 0 and max(map(len, result.stdout.splitlines())) <= 80
    summary = json.loads(run("info", path, "--stats", "--json").stdout, parse_constant=pytest.fail)
    for tensor in summary["tensors"][:-2]:
        found = tensor["stats"]
        assert sum(found["histogram"]) + found["nan"] + found["inf"] == 999


def test_a_stretch_without_finite_values_changes_no_statistic():
    found = stats(np.concatenate([np.full(200_000, np.nan), [1.0, 3.0]]))
    assert (found["nan"], found["mean"], found["std"]) == (200_000, 2, 1)
