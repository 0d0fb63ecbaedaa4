"""The lazy tensors give what NumPy and einops compute, and read each byte once."""

import io
import math
from fnmatch import fnmatch
from itertools import pairwise

import einops
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import hptio
from hptio import Map, Remap
from hptio.runtime.memory import Scratch
from tests.support import CountingFile, assert_same, bits, noise, peak_mebibytes, saved, weights
from tests.support.servers import WebServer

ROPE = "(h two r) d -> (h r two) d"


def grouped(draw, names):
    cuts = sorted(draw(st.sets(st.integers(1, max(1, len(names) - 1)), max_size=2)))
    groups = [names[a:b] for a, b in zip([0, *cuts], [*cuts, len(names)], strict=True)]
    return " ".join(f"({' '.join(group)})" for group in groups)


@st.composite
def rearranged(draw, rule, array):
    """The options of a random pattern over the prime factors of the array's axes."""
    sizes, left = {}, []
    for length in array.shape:
        factors = [p for p in (2, 3, 5) for k in range(1, 8) if length % p**k == 0]
        factors = draw(st.permutations([*factors, length // math.prod(factors)]))
        names = [f"a{len(sizes) + n}" for n in range(len(factors))]
        sizes |= zip(names, factors, strict=True)
        left.append(f"({' '.join(names)})")
    pattern = f"{' '.join(left)} -> {grouped(draw, draw(st.permutations(list(sizes))))}"
    rule = Map(concat=[rule], rearrange=pattern, sizes=sizes)
    return rule, einops.rearrange(array, pattern, **sizes)


@st.composite
def ports(draw):
    """Tensors, a rule of nested steps over them, and what NumPy and einops make of it."""
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=3)))
    tensors = {
        f"{kind}.{e}": weights(shape, seed=e + 10 * seed)
        for seed, kind in enumerate("ab")
        for e in range(draw(st.shared(st.integers(1, 3), key="experts")))
    }
    axis, count = draw(st.integers(-1, len(shape) - 1)), len(tensors) // 2
    rule = Map(concat=["a.{e}", "b.{e}"], axis=axis, stack="e")
    array = np.stack([np.concat([tensors[f"{k}.{e}"] for k in "ab"], axis) for e in range(count)])
    for _ in range(draw(st.integers(1, 2))):
        rule, array = draw(rearranged(rule, array))
    return tensors, rule, array


@settings(max_examples=150)
@given(ports(), st.data())
def test_nested_steps_agree_with_numpy_and_einops(port, data):
    tensors, rule, expected = port
    with hptio.open(saved(tensors, format="safetensors"), remap=Remap({"x": rule})) as opened:
        tensor = opened["x"]
        assert_same(tensor.read(), np.ascontiguousarray(expected))
        index = data.draw(basic_indices(expected.shape, allow_newaxis=True))
        np.testing.assert_array_equal(tensor[index], expected[index], strict=True)
        start = data.draw(st.integers(0, expected.size - 1))
        stop = data.draw(st.integers(start + 1, expected.size))
        found = tensor.view(4 * start, 4 * (stop - start), Scratch())
        assert bytes(found) == expected.reshape(-1)[start:stop].tobytes()


@settings(max_examples=100)
@given(ports())
def test_nested_steps_run_backwards(port):
    tensors, rule, expected = port
    file, like = io.BytesIO(), saved(tensors, format="safetensors")
    hptio.export({"x": -expected}, file, like=like, remap=Remap({"x": rule}))
    assert {
        name: bits(array) for name, array in safetensors.numpy.load(file.getvalue()).items()
    } == {name: bits(-array) for name, array in tensors.items()}


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("... c -> c ...", {}),
        ("a ... -> a (...)", {}),
        ("a 1 b c -> () c (1 a) b 1", {}),
        ("a ... (x y) -> y (... a) x", {"x": 2}),
        ("a b c d ... -> (d a) ... b c", {"c": 3}),
    ],
)
def test_the_notation_is_that_of_einops(pattern, sizes):
    array, rules = weights((2, 1, 3, 4)), Remap({"x": Map("w", rearrange=pattern, sizes=sizes)})
    like, file = saved({"w": array}), io.BytesIO()
    model = hptio.load(like, remap=rules)
    assert bits(model["x"]) == bits(einops.rearrange(array, pattern, **sizes))
    hptio.export(model, file, like=like, remap=rules)
    assert bits(hptio.load(file.getvalue())["w"]) == bits(array)


# No tensor or part ends where a chunk does.
LARGE = {
    "q": weights((1200, 700), seed=1),
    "k": weights((600, 700), seed=2),
    "fused": weights((500, 2100), seed=3),
    **{f"e.{n}": weights((300, 1000), seed=4 + n) for n in range(3)},
}
HEADS = {"two": 2, "h": 3}
KINDS = {
    "rope": {"x": Map(concat=[Map("q", rearrange=ROPE, sizes=HEADS), "k"])},
    "transposed": {"x": Map(concat=["q", "k"], rearrange="a b -> b a")},
    "rows": {f"x{n}": Map("q", split=(1, 1, 1), part=n) for n in range(3)},
    "columns": {
        f"x{n}": Map("fused", split=(1, 1, 1), part=n, axis=1, transpose=bool(n)) for n in range(3)
    },
    "stacked": {"x": Map("e.{n}", stack="n", rearrange="n a b -> n b a")},
}
EXPECTED = {
    "rope": [np.concat([einops.rearrange(LARGE["q"], ROPE, **HEADS), LARGE["k"]])],
    "transposed": [np.concat([LARGE["q"], LARGE["k"]]).T],
    "rows": np.split(LARGE["q"], 3),
    "columns": [a.T if n else a for n, a in enumerate(np.split(LARGE["fused"], 3, 1))],
    "stacked": [np.stack([LARGE[f"e.{n}"].T for n in range(3)])],
}


@pytest.fixture(scope="module", params=["safetensors", "hpt"])
def large(request):
    return saved(LARGE, format=request.param)


def rules_of(kind):
    used = [name.replace("{n}", "*") for rule in KINDS[kind].values() for name in rule.names()]
    return Remap(KINDS[kind], ignore=[n for n in LARGE if not any(fnmatch(n, u) for u in used)])


def opening_reads(data):
    hptio.open(file := CountingFile(data)).close()
    return len(file.ranges)


def by_load(source, rules, tmp_path):
    return hptio.load(source, remap=rules)


def by_convert(source, rules, tmp_path):
    hptio.convert(source, tmp_path / "out.safetensors", remap=rules, durable=False)
    return safetensors.numpy.load_file(tmp_path / "out.safetensors")


def assert_read_once(way, kind, data, tmp_path):
    found = way(file := CountingFile(data), rules_of(kind), tmp_path)
    assert [bits(found[name]) for name in KINDS[kind]] == list(map(bits, EXPECTED[kind]))
    ranges = sorted(file.ranges[opening_reads(data) :])
    assert ranges and all(end <= start for (_, end), (start, _) in pairwise(ranges))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", [by_load, by_convert])
def test_each_byte_is_read_once(way, kind, large, tmp_path):
    assert_read_once(way, kind, large, tmp_path)


@pytest.mark.parametrize("kind", ["transposed", "stacked"])
def test_a_transpose_too_large_to_keep_is_read_once_too(kind, large, tmp_path, monkeypatch):
    monkeypatch.setattr("hptio.formats.common.rearranged.BLOCK_BYTES", 1 << 20)
    monkeypatch.setattr("hptio.formats.common.rearranged.BAND_BYTES", 0)
    assert_read_once(by_convert, kind, large, tmp_path)


def test_columns_too_large_to_keep_take_one_pass_for_each_part(tmp_path, monkeypatch):
    monkeypatch.setattr("hptio.formats.common.rearranged.BLOCK_BYTES", 2 << 20)
    file = CountingFile(saved(LARGE, format="safetensors"))
    found = by_convert(file, rules_of("columns"), tmp_path)
    assert [bits(found[name]) for name in KINDS["columns"]] == list(map(bits, EXPECTED["columns"]))
    assert file.bytes_read() < 3.1 * LARGE["fused"].nbytes


@pytest.mark.parametrize(
    ("kind", "index"),
    [
        ("rope", np.s_[400:800]),
        ("rope", np.s_[398:404]),
        ("rope", np.s_[1500]),
        ("transposed", np.s_[:, 1190:1210]),
        ("stacked", np.s_[1, :, 7:9]),
        ("rows", np.s_[::-100]),
    ],
    ids=str,
)
def test_a_slice_reads_only_what_it_needs(kind, index):
    file = CountingFile(saved(LARGE, format="safetensors"))
    with hptio.open(file, remap=rules_of(kind)) as opened:
        before, expected = file.bytes_read(), EXPECTED[kind][0][index]
        assert bits(next(iter(opened.values()))[index]) == bits(expected)
        assert file.bytes_read() - before == expected.nbytes


@pytest.mark.posix("system")
def test_a_conversion_keeps_little_in_memory(tmp_path):
    row = weights(4096)
    tensors = {f"w.{n}": np.broadcast_to(row + n, (1536, 4096)) for n in range(12)}
    hptio.save(tensors, tmp_path / "in.safetensors", durable=False)
    Remap({"w": Map("w.{n}", stack="n", rearrange="n a b -> b n a")}).save(tmp_path / "rules.json")
    paths = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    assert peak_mebibytes("convert", *paths, "--remap", tmp_path / "rules.json") < 256
    with hptio.open(paths[1]) as result:
        assert bits(result["w"][:, 7, 99]) == bits(row + 7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", [by_load, by_convert])
def test_a_server_sends_each_byte_about_once(way, kind, large, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with WebServer() as web:
        web.files["m"] = large
        found = way(f"{web.url}/m", rules_of(kind), tmp_path)
        assert [bits(found[name]) for name in KINDS[kind]] == list(map(bits, EXPECTED[kind]))
        assert web.traffic()[1] < sum(each.nbytes for each in EXPECTED[kind]) + (2 << 20)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((), {}),
        ((1,), {"rearrange": "e 1 -> 1 e"}),
        ((0,), {"transpose": True}),
        ((2, 0), {"split": (1,), "part": 0, "transpose": True}),
    ],
)
@pytest.mark.parametrize("dtype", ["bool", "float8_e4m3fn", "complex128"])
def test_odd_shapes_and_dtypes_go_there_and_back(shape, options, dtype):
    tensors = {f"w.{e}": noise(shape, dtype, e) for e in range(3)}
    like, file = saved(tensors), io.BytesIO()
    rules = Remap({"w": Map("w.{e}", stack="e", **options)})
    expected = np.stack(list(tensors.values()))
    model = hptio.load(like, remap=rules, mmap=True)
    assert bits(model["w"]) == bits(expected.swapaxes(-1, -2) if options else expected)
    hptio.export(model, file, like=like, remap=rules, format="hpt")
    assert_same(hptio.load(file.getvalue()), tensors)
