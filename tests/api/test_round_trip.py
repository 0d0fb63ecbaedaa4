"""Whatever is in memory comes back bit for bit."""

import gc
import weakref
from collections import Counter, OrderedDict, defaultdict
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hptio
from hptio import DType, LimitError, SchemaError, Tensor
from hptio.runtime import _core
from tests.support import (
    ALGOS,
    NUMERIC,
    arrays,
    assert_same,
    bits,
    compressions,
    noise,
    round_trip,
    saved,
    using_isa,
    views,
    weights,
)


@settings(max_examples=600)
@given(views(arrays()), compressions)
def test_any_view_under_any_setting(array, compress):
    before = array.dtype, array.tobytes()
    loaded = round_trip(array, compress=compress)
    assert bits(loaded) == bits(array)
    assert loaded.flags.writeable and loaded.flags.c_contiguous and loaded.dtype.isnative
    assert (array.dtype, array.tobytes()) == before


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("endian", ["little", "big"])
def test_views_of_many_chunks(path, algo, endian):
    base = weights((3, 499, 601))
    tree = {
        "plain": base,
        "turned": base.transpose(2, 0, 1),
        "swapped": base.astype(">c8")[::-1, ::2],
    }
    hptio.save(
        tree,
        path,
        compress=hptio.Compress(algo, endian=endian, level=None if algo == "none" else 1),
    )
    assert {name: bits(a) for name, a in hptio.load(path).items()} == {
        name: bits(a) for name, a in tree.items()
    }


@settings(max_examples=150)
@given(st.lists(arrays(), min_size=1, max_size=3), compressions)
def test_every_instruction_set_writes_and_reads_the_same_bytes(tree, compress):
    expected = saved(tree, compress=compress)
    for isa in _core.supported_isas():
        with using_isa(isa):
            assert saved(tree, compress=compress) == expected
            assert_same(hptio.load(expected), tree)


@pytest.mark.parametrize("compress", ["auto", "zstd", hptio.Compress(level=9)])
def test_every_thread_count_writes_the_same_bytes(isa, compress):
    tree = [
        weights((900, 1000), "bfloat16"),
        weights(7),
        weights((600, 1000)).T,
        np.arange(300_000),
    ]
    files = {saved(tree, compress=compress, threads=threads) for threads in (1, 2, 3, 16)}
    assert len(files) == 1
    assert_same(hptio.load(files.pop(), threads=5), tree)


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
@pytest.mark.parametrize("framework", ["numpy", "torch", "jax", "hptio"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (0, 3, 1)])
def test_degenerate_shapes(format, framework, shape):
    data = saved({"x": torch.ones(shape, dtype=torch.bfloat16)}, format=format)
    assert tuple(hptio.load(data, framework=framework)["x"].shape) == shape
    with hptio.open(data, framework=framework) as checkpoint:
        assert tuple(checkpoint["x"].read().shape) == tuple(checkpoint["x"][...].shape) == shape


@pytest.mark.parametrize(
    "dtype", [dtype for dtype in NUMERIC if dtype.kind == "float" and dtype.bits <= 16]
)
@pytest.mark.parametrize("algo", ["auto", "weights"])
def test_every_bit_pattern(dtype, algo):
    patterns = np.tile(np.arange(2**dtype.bits, dtype=f"u{dtype.bits // 8}"), 3).view(dtype.numpy)
    assert_same(round_trip(patterns, compress=algo), patterns)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_torch_dtypes(dtype):
    raw = torch.from_numpy(noise((6, 10), dtype).view(np.uint8))
    loaded = round_trip(raw.view(dtype.torch).T)
    assert (loaded.dtype, loaded.shape) == (dtype.torch, (10, 6))
    assert torch.equal(loaded.T.contiguous().view(torch.uint8), raw)


def test_lazy_torch_flags_and_gradients():
    z = torch.tensor([1 + 2j, 3 - 4j])
    tree = {
        "z": z,
        "conj": z.conj(),
        "imag": z.imag,
        "neg": z.conj().imag,
        "zeros": torch._efficientzerotensor(3),
    }
    tree |= {"parameter": torch.nn.Parameter(torch.rand(3)), "expanded": torch.rand(2).expand(4, 2)}
    for name, loaded in round_trip(tree).items():
        assert loaded.tolist() == tree[name].clone().tolist()
        assert not loaded.requires_grad


def test_saving_leaves_torch_storage_resizable():
    tensor = torch.ones(4)
    saved(tensor)
    assert tensor.untyped_storage().resizable()


def test_tensors_come_back_as_their_own_kind():
    import jax

    tree = [np.ones(2), torch.ones(2), jax.numpy.ones(2, "bfloat16"), Tensor(np.ones(2))]
    assert list(map(type, round_trip(tree))) == list(map(type, tree))
    assert {type(each) for each in hptio.load(saved(tree), framework="numpy")} == {np.ndarray}


def test_jax_never_narrows_in_silence():
    with pytest.raises(SchemaError, match=r"'x'.*jax_enable_x64"):
        hptio.load(saved({"x": np.ones(2, np.float64)}), framework="jax")


def test_device():
    assert hptio.load(saved(torch.ones(2)), device="meta").is_meta
    with pytest.raises(ValueError, match="framework"):
        hptio.load(saved(np.ones(2)), device="meta")


@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_ties(make):
    first = make(weights(5000))
    tree = {"a": first, "b": [first[:]], "equal": make(weights(5000))}
    data = saved(tree, compress="none")
    loaded = hptio.load(data)
    assert len(data) < 2.1 * first.nbytes
    assert loaded["a"] is loaded["b"][0]
    assert not np.shares_memory(np.asarray(loaded["a"]), np.asarray(loaded["equal"]))


def test_views_of_one_buffer_are_not_ties():
    buffer = np.arange(1_000_000, dtype=np.int32)
    square = buffer[:16].reshape(4, 4)
    tree = [
        buffer[:8],
        buffer[4:12],
        buffer[:16:2],
        square,
        square.T,
        square.view(np.float32),
        buffer[:0],
        buffer[:0],
    ]
    data = saved(tree)
    loaded = hptio.load(data)
    assert_same(loaded, tree)
    assert len(data) < 3000
    assert len(set(map(id, loaded))) == len(tree)
    assert bits(round_trip([square, square.view(">i4")])[1]) == bits(square.view(">i4"))


def test_plain_values_and_keys():
    tree = {
        0: "int",
        "0": "str",
        (1, ("a", None)): None,
        None: 2**200,
        1.5: -(2**64),
        b"\xff": 2**64 - 1,
        np.int8(3): 1,
        "floats": [float("nan"), -0.0, float("inf"), 1 - 2j, True],
        "scalars": (
            np.float32(0.1),
            np.uint64(2**63),
            np.bool_(True),
            DType.bfloat16.numpy.type(3),
        ),
        "sets": [{3, "x", (1, 2)}, frozenset({None})],
        "dicts": [OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), {}],
        "paths": [Path("a/b"), PureWindowsPath("C:/a")],
        "dtypes": [np.dtype("f2"), np.float32, torch.bfloat16, DType.int8],
        "generator": np.random.default_rng(1).bit_generator.state,
    }
    loaded = round_trip(tree)
    assert_same(loaded, tree)
    assert loaded["dicts"][2].default_factory is list


def test_state_dict_keeps_its_metadata():
    state = torch.nn.Sequential(torch.nn.BatchNorm1d(2)).state_dict()
    assert round_trip(state)._metadata == state._metadata


def test_odd_names_stay_apart():
    names = ["a.b", "a/b", "q\"'", "[0]", "\x00\n\x1b[31m", "重み", "\udc80", "", "__metadata__"]
    tree = {name: np.full(1, number) for number, name in enumerate(names)} | {
        "a": {"b": np.full(1, -1)}
    }
    data = saved(tree)
    assert_same(hptio.load(data), tree)
    with hptio.open(data) as checkpoint:
        assert list(checkpoint) == [("a.b",), *names[1:], ("a", "b")]
        assert checkpoint["a", "b"][0] == -1
        assert "a.b" not in checkpoint


@pytest.mark.parametrize(
    "value",
    [
        lambda: 0,
        torch.eye(2).to_sparse(),
        torch.ones(2, device="meta"),
        np.array(["a"]),
        np.array([None]),
        np.ma.array([1], mask=[True]),
        *[np.ones(1, np.longdouble)] * (np.longdouble().nbytes > 8),
        np.datetime64("2020"),
        defaultdict(lambda: 1),
        {torch.ones(1)},
        torch.Generator(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_unsavable_values_are_named_and_leave_no_file(path, value):
    with pytest.raises(SchemaError, match=r"'outer\.1\.inner'"):
        hptio.save({"outer": [np.ones(1), {"inner": value}]}, path)
    assert not list(path.parent.iterdir())


def test_nesting_up_to_the_limit_and_cycles():
    deep = np.ones(1)
    for _ in range(64):
        deep = [deep]
    assert_same(round_trip(deep), deep)
    deep.append(deep)
    with pytest.raises(LimitError, match="contains itself"):
        saved(deep)


def test_inputs_and_results_are_freed_without_the_collector(path):
    gc.disable()
    try:
        array = weights(1000)
        hptio.save({"a": [array]}, path)
        references = [weakref.ref(array), weakref.ref(hptio.load(path)["a"][0])]
        del array
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
