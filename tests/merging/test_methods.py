"""slerp, TIES and DARE against their papers' formulas, and the choice of tensors."""

import numpy as np
import pytest
from click.testing import CliRunner

import hptio
from hptio import HptioWarning, SchemaError
from hptio.cli import main
from tests.support import CountingFile, bits, saved, weights

# More than two stretches of bfloat16, and no multiple of one.
SHAPE = (1101, 1001)


def merged(path, models, base=None, **options):
    base = None if base is None else saved(base, format="safetensors")
    sources = [saved(each, format="safetensors") for each in models]
    hptio.merge(sources, path, base=base, force=True, **options)
    return hptio.load(path)


def tuned(base, seed):
    noise = weights(base.shape, "float32", seed) / 8
    return (base.astype(np.float32) + noise).astype(base.dtype)


@pytest.mark.parametrize("t", [0, 0.3, 1])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_slerp_follows_the_arc(path, t, dtype):
    a, b = weights(SHAPE, dtype, 1), tuned(weights(SHAPE, dtype, 1), 2)
    x, y = a.astype(float), b.astype(float)
    angle = np.arccos(np.vdot(x, y) / np.linalg.norm(x) / np.linalg.norm(y))
    expected = (np.sin((1 - t) * angle) * x + np.sin(t * angle) * y) / np.sin(angle)
    found = merged(path, [{"w": a}, {"w": b}], method="slerp", t=t, dtype="float32")["w"]
    np.testing.assert_allclose(found, expected, rtol=1e-6, atol=np.abs(x).max() * 1e-7)


def test_slerp_without_an_arc_is_a_line(path):
    x = weights(9)
    same = {"same": x, "zeros": 0 * x, "empty": x[:0], "mask": np.float32([0, -np.inf])}
    found = merged(
        path,
        [same | {"along": x, "against": x}, same | {"along": 3 * x, "against": -x}],
        method="slerp",
        t=0.25,
    )
    assert all(bits(found[name]) == bits(value) for name, value in same.items())
    np.testing.assert_allclose([found["along"], found["against"]], [1.5 * x, 0.5 * x], rtol=1e-6)


def trimmed(change, density):
    order = np.argsort(-np.abs(change), axis=None, kind="stable")
    kept = change.flatten()
    kept[order[max(1, int(density * change.size)) :]] = 0
    return kept.reshape(change.shape)


def elected(changes):
    return np.sign(changes) == np.where(changes.sum(0) >= 0, 1, -1)


@pytest.mark.parametrize(
    ("shape", "dtype", "density"),
    [
        # Thousands of bfloat16 differences equal the threshold.
        (SHAPE, "bfloat16", [0.2, 0.7, 1]),
        ((301, 1001), "float32", [0.5] * 3),
        ((7,), "float16", [0.01, 0.5, 0.99]),
        ((), "float32", [0.5] * 3),
    ],
)
def test_ties_keeps_exactly_the_largest_share(path, shape, dtype, density):
    base, factors = np.asarray(weights(shape, dtype)), np.float32([1, 0.5, 2])
    models = [np.asarray(tuned(base, seed)) for seed in (1, 2, 3)]
    wide = base.astype(np.float32)
    changes = np.stack(
        [
            factor * trimmed(np.asarray(model.astype(np.float32) - wide), share)
            for model, factor, share in zip(models, factors, density, strict=True)
        ]
    )
    agree = elected(changes)
    shares = np.tensordot(factors, agree, 1)
    expected = wide + (changes * agree).sum(0) / np.where(shares, shares, 1)
    options = {"method": "ties", "weights": factors, "density": density, "dtype": "float32"}
    found = merged(path, [{"w": each} for each in models], {"w": base}, **options)
    assert bits(found["w"]) == bits(np.asarray(expected))


@pytest.mark.parametrize("method", ["task", "ties", "dare_linear", "dare_ties"])
def test_untouched_tensors_stay_and_nan_shows(path, method):
    same = {"w": weights(50), "empty": weights(0), "mask": np.float32([0, -np.inf])}
    base, broken = same | {"x": np.zeros(64)}, same | {"x": np.full(64, np.nan)}
    found = merged(path, [broken, base], base, method=method)
    assert all(bits(found[name]) == bits(value) for name, value in same.items())
    assert np.isnan(found["x"]).any()


def test_dare_draws_each_tensor_and_source_apart_and_rescales(path):
    def model(value):
        return {name: np.full(SHAPE, value, np.float32) for name in "ab"}

    options = {"base": model(1), "density": [0.25, 0.5], "seed": 7}
    found = merged(path, [model(2), model(0)], method="dare_linear", **options)
    values, counts = np.unique(found["a"], return_counts=True)
    assert values.tolist() == [-1, 1, 3, 5]
    np.testing.assert_allclose(counts / counts.sum(), [3 / 8, 3 / 8, 1 / 8, 1 / 8], atol=0.003)
    assert (found["a"] == found["b"]).mean() == pytest.approx(20 / 64, abs=0.003)
    # Where both are drawn, the sum is positive, and only the first counts.
    signed = merged(path, [model(2), model(0)], method="dare_ties", **options)
    assert bits(signed["a"]) == bits(np.where(found["a"] == 3, 5, found["a"]))


@pytest.mark.parametrize("method", ["slerp", "ties", "dare_ties"])
def test_bytes_depend_on_neither_threads_nor_format(tmp_path, method):
    base = weights(SHAPE, "bfloat16")
    models = [{"w": tuned(base, seed)} for seed in (1, 2)]
    options = {"method": method, "base": None if method == "slerp" else {"w": base}}
    one = merged(tmp_path / "1.hpt", models, threads=1, **options)
    assert bits(
        merged(tmp_path / "5.npz", models, threads=5, dtype="float32", **options)["w"].astype(
            base.dtype
        )
    ) == bits(one["w"])
    if method == "dare_ties":
        assert bits(merged(tmp_path / "1.hpt", models, seed=1, **options)["w"]) != bits(one["w"])


@pytest.mark.parametrize("factors", [None, [0.1, 0.2, 0.7]])
def test_a_mean_keeps_the_values_that_all_share(path, factors):
    frozen = np.append(weights(999), np.finfo(np.float32).max)
    assert bits(merged(path, [{"w": frozen}] * 3, weights=factors)["w"]) == bits(frozen)


@pytest.mark.parametrize(
    "choice",
    [{"include": "body.*"}, {"exclude": ["table", "only_*"]}, {"include": "*", "exclude": "[ho]*"}],
)
def test_excluded_tensors_come_from_the_first_and_need_not_agree(path, choice):
    table = weights(3)
    first = {"body.w": np.zeros(2), "table": table, "head": table, "only_first": table + 1}
    second = {"body.w": np.ones(2), "table": weights(4), "head": weights(4), "only_second": table}
    hptio.merge([saved(first), saved(second)], path, **choice)
    found = hptio.load(path)
    assert list(found) == list(first) and found["body.w"].tolist() == [0.5, 0.5]
    assert found["head"] is found["table"] and bits(found["table"]) == bits(table)


def test_a_glob_that_matches_nothing_is_refused(path):
    with pytest.raises(hptio.SchemaError, match="'x' matches nothing"):
        merged(path, [{"w": weights(1)}] * 2, exclude="x")
    with pytest.warns(HptioWarning, match="'x' matches nothing"):
        merged(path, [{"w": weights(1)}] * 2, exclude="x", allow="unmatched")


def test_a_sum_that_overflows_is_refused(path):
    models = [{"w": np.float16([6e4])}, {"w": np.float16([5e4])}]
    with pytest.raises(hptio.SchemaError, match="'w' has values that float16 cannot hold"):
        merged(path, models, weights=[1, 1])
    assert not path.exists()
    with pytest.warns(HptioWarning):
        assert merged(path, models, weights=[1, 1], allow="overflow")["w"] == np.inf


@pytest.mark.parametrize(
    "name",
    [
        "q.lora_A.weight",
        "q.weight.lora_a",
        "q.lora_embedding_B",
        "lora_unet_q.lora_down.weight",
        "q.hada_w1_a",
    ],
)
def test_factors_of_adapters_are_not_blended(path, name):
    with pytest.raises(SchemaError, match="lora method"):
        merged(path, [{name: weights(2)}] * 2)
    assert not path.exists()


def test_a_step_counter_is_neither_blended_nor_cast(path):
    models = [{"step": np.array(n, np.float32), "w": weights(2)} for n in (10_001, 20_000)]
    found = merged(path, models, dtype="bfloat16")
    assert found["step"] == 10_001 and found["w"].dtype.name == "bfloat16"


def test_a_dry_run_measures_nothing(path):
    files = [CountingFile(saved({"w": weights(SHAPE)})) for _ in range(2)]
    assert hptio.merge(files, path, method="slerp", dry_run=True).tensors == 1
    assert files[0].bytes_read() < 100_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t": 0.5}, "linear method takes no t"),
        ({"method": "slerp", "weights": [1, 1]}, "takes no weights"),
        ({"method": "slerp", "t": np.nan}, "from 0 to 1"),
        ({"method": "ties", "seed": 1}, "takes no seed"),
        ({"method": "ties"}, "needs a base"),
        ({"method": "ties", "density": 0}, "above 0"),
        ({"method": "ties", "density": [1, 1, 1]}, "2 finite densities"),
        ({"method": "dare_ties", "seed": -1}, "whole number"),
    ],
)
def test_wrong_settings(path, options, message):
    with pytest.raises(ValueError, match=message):
        merged(path, [{}, {}], **options)


def test_the_flags(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hptio.save({"w": np.float32([1, 2, 3, 4]), "x": np.ones(2)}, "a.hpt")
    hptio.save({"w": np.zeros(4, np.float32), "x": np.zeros(2)}, "base.hpt")
    command = "merge a.hpt --base base.hpt -o out.hpt --method ties --density 0.25 --exclude x"
    assert CliRunner().invoke(main, command).exit_code == 0
    assert {k: v.tolist() for k, v in hptio.load("out.hpt").items()} == {
        "w": [0, 0, 0, 4],
        "x": [1, 1],
    }
