"""The drop-in against the library itself, on seeded random files and indices."""

import importlib
import inspect
import json
import os
import random

import numpy as np
import pytest
import safetensors

import hptio
import hptio.safetensors
from hptio import DType, Tensor

# JAX narrows random float64 values.
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in cast")

SEEDS = range(8 * int(os.environ.get("HPTIO_FAULT_SCALE", "1")))
WORDS = {"torch": "pt", "numpy": "np", "flax": "flax"}
NAMES = [
    "a",
    "B",
    "a.b",
    "a.10",
    "a.2",
    "",
    " ",
    "é",
    "重み",
    "\U0001f600",
    "\uffff",
    '"\\',
    "\n\x7f",
]
HELD = [each for each in DType if each.safetensors and each.bits != 6]
# The library's `load` has a table of its own, which lacks some.
UNLOADED = {
    "torch": ("float4", "float8_e8"),
    "numpy": ("float4", "float8", "bfloat"),
    "flax": ("float4", "float8", "bfloat"),
}


@pytest.fixture(params=WORDS)
def framework(request):
    pytest.importorskip({"flax": "jax"}.get(request.param, request.param))
    return request.param


def modules(framework):
    return [importlib.import_module(f"{p}safetensors.{framework}") for p in ("hptio.", "")]


def random_tensors(rng, framework, without=()):
    without = (*without, *(() if framework == "torch" else ("float4", "float8")))
    dtypes = [each for each in HELD if not each.startswith(without)]
    tensors = {}
    for name in rng.sample(NAMES, rng.randint(1, len(NAMES))):
        dtype = rng.choice(dtypes)
        shape = [rng.choice([0, 1, 2, 3, 3, 5, 5, 8, 8]) for _ in range(rng.randint(0, 3))]
        shape += [4] * (dtype.kind == "packed")
        data = bytearray(rng.randbytes(dtype.nbytes(shape)))
        data = bytearray(byte & 1 for byte in data) if dtype == "bool" else data
        tensor = Tensor.frombuffer(data, dtype, shape)
        tensors[name] = tensor.torch() if framework == "torch" else tensor.numpy()
    if rng.random() < 0.5:
        tensors["twin"] = tensors[name].clone() if framework == "torch" else tensors[name].copy()
    return tensors


def random_metadata(rng):
    return rng.choice([None, {}, {"format": "pt"}, {rng.choice(NAMES): rng.choice(NAMES)}])


def random_index(rng, shape, framework):
    def bound(length):
        return rng.choice([None, rng.randint(0, length), rng.randint(-length - 1, length + 2)])

    def item(length):
        number = rng.randint(-length - 1, length)
        span = slice(bound(length), bound(length), rng.choice([None, None, 1, 2, 3, -1]))
        rare = [None, ..., True, np.int64(number), [0, number], np.array([number]), 1.5]
        if framework == "torch":
            torch = importlib.import_module("torch")
            rare += [torch.tensor(number), torch.tensor(True), torch.arange(length) % 2 == 0]
        return rng.choice([number, span, span, slice(None), rng.choice(rare)])

    items = tuple(item(length) for length in [*shape, 1][: rng.randint(0, len(shape) + 1)])
    return items[0] if len(items) == 1 and rng.random() < 0.5 else items


def described(value):
    device = getattr(value, "device", None)
    return type(value), value.dtype, tuple(value.shape), device, Tensor(value).tobytes()


def assert_alike(found, expected):
    assert {k: described(v) for k, v in found.items()} == {
        k: described(v) for k, v in expected.items()
    }


def outcome(call, *args):
    try:
        return described(call(*args))
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # The library panics at some indices.
        return type(error)


def forms(folder):
    """The file itself, the same name once it is packed, and what `convert` makes of it."""
    original = folder / "original.safetensors"
    yield original
    hptio.pack(original, folder / "packed.safetensors.hpt")
    yield folder / "packed.safetensors"
    hptio.convert(original, folder / "converted.hpt")
    yield folder / "converted.hpt"


def test_the_signatures_are_the_librarys(framework):
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    ours, theirs = modules(framework)
    verbs = [name for name in vars(theirs) if name.startswith(("load", "save", "storage"))]
    assert sorted(verbs) == ours.__all__
    for name in verbs:
        assert parameters(getattr(ours, name)) == parameters(getattr(theirs, name))


def test_safe_open_has_what_the_librarys_has(tmp_path):
    def methods(obj):
        names = (name for name in dir(obj) if not name.startswith("_"))
        return {name: list(inspect.signature(getattr(obj, name)).parameters) for name in names}

    def surface(package):
        file = package.safe_open(filename=path, framework="np", device=None, backend="pread")
        parameters = inspect.signature(package.safe_open).parameters.values()
        return [(p.name, p.kind) for p in parameters], methods(file), methods(file.get_slice("w"))

    hptio.save({"w": np.ones(2)}, path := tmp_path / "model.safetensors")
    assert surface(hptio.safetensors) == surface(safetensors)
    assert hptio.safetensors.SafetensorError is safetensors.SafetensorError


@pytest.mark.parametrize("seed", SEEDS)
def test_saves_give_the_librarys_bytes(framework, seed, tmp_path):
    rng, (ours, theirs) = random.Random(seed), modules(framework)
    tensors, metadata = random_tensors(rng, framework), random_metadata(rng)
    if framework == "flax":
        tensors = importlib.import_module("jax").device_put(tensors)
    expected = theirs.save(dict(tensors), metadata)
    assert ours.save(tensors, metadata) == expected
    for name in ("model.safetensors", "model.bin", "model"):
        ours.save_file(tensors, tmp_path / name, metadata)
        assert (tmp_path / name).read_bytes() == expected
    ours.save_file(tensors, tmp_path / "model.hpt", metadata)
    with hptio.open(tmp_path / "model.hpt") as checkpoint:
        assert checkpoint.format == "hpt"
    hptio.convert(tmp_path / "model.hpt", tmp_path / "back.safetensors")
    assert (tmp_path / "back.safetensors").read_bytes() == expected


@pytest.mark.parametrize("seed", SEEDS)
def test_loads_give_what_the_library_does(framework, seed, tmp_path):
    rng, (ours, theirs) = random.Random(seed), modules(framework)
    writer = modules("torch" if framework == "torch" else "numpy")[1]
    original, backend = tmp_path / "original.safetensors", rng.choice(["mmap", "pread"])
    # The library cannot read 4-bit values with pread.
    tensors = random_tensors(rng, framework, without=["float4"] * (backend == "pread"))
    writer.save_file(tensors, original, random_metadata(rng))
    expected = theirs.load_file(original, backend=backend)
    reference = safetensors.safe_open(original, WORDS[framework], backend=backend)

    def with_data(names):
        # The library gives empty tensors at one offset in any order.
        return [name for name in names if 0 not in expected[name].shape]

    for path in forms(tmp_path):
        found = ours.load_file(path, backend=backend)
        assert_alike(found, expected)
        assert with_data(found) == with_data(expected)
        with hptio.safetensors.safe_open(path, WORDS[framework], backend=backend) as file:
            assert (file.keys(), file.metadata()) == (reference.keys(), reference.metadata())
            assert file.offset_keys() == list(file.get_tensors()) == list(found)
            for names in (file.keys(), file.offset_keys(), rng.sample(file.keys(), len(found))):
                assert_alike({name: file.get_tensor(name) for name in names}, expected)
    data = writer.save(random_tensors(rng, framework, UNLOADED[framework]))
    assert_alike(ours.load(data), theirs.load(data))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_slices_give_what_the_library_does(framework, seed, tmp_path):
    rng, writer = random.Random(seed), modules("torch" if framework == "torch" else "numpy")[1]
    tensors = random_tensors(rng, framework, without=["float4"])
    writer.save_file(tensors, original := tmp_path / "original.safetensors")
    backend = ["mmap", "mmap", "pread"][seed % 3]
    reference = safetensors.safe_open(original, WORDS[framework], backend=backend)
    compared = 0
    for path in forms(tmp_path):
        file = hptio.safetensors.safe_open(path, WORDS[framework], backend=backend)
        for name in tensors:
            ours, theirs = file.get_slice(name), reference.get_slice(name)
            assert (ours.get_shape(), ours.get_dtype()) == (theirs.get_shape(), theirs.get_dtype())
            for _ in range(15):
                index = random_index(rng, theirs.get_shape(), framework)
                found, expected = (outcome(each.__getitem__, index) for each in (ours, theirs))
                compared += isinstance(expected, tuple)
                if isinstance(expected, tuple) or (framework, backend) == ("torch", "mmap"):
                    assert found == expected, (name, index)
                elif found is not safetensors.SafetensorError:
                    # What only the library refuses follows NumPy.
                    whole = Tensor(reference.get_tensor(name)).storage
                    items = index if isinstance(index, tuple) else (index,)
                    part = whole[tuple(1 if item is True else item for item in map(plain, items))]
                    assert (found[2], found[4]) == (part.shape, part.tobytes()), (name, index)
    assert compared


def plain(item):
    """What can stand for an integer is one."""
    return int(item) if type(item).__module__ == "torch" else item


def test_every_dtype_lies_where_the_library_puts_it():
    pytest.importorskip("torch")
    ours, theirs = modules("torch")
    tensors = {str(d): Tensor.frombuffer(bytearray(d.nbytes((2,))), d, (2,)).torch() for d in HELD}
    assert ours.save(tensors) == theirs.save(tensors)
    assert ours.save({}) == theirs.save({})


def test_metadata_with_several_keys_differs_at_most_in_its_order():
    metadata, tensors = {name: name * 2 for name in NAMES}, {"w": np.zeros(0)}
    found, expected = (each.save(tensors, metadata) for each in modules("numpy"))
    assert (len(found), json.loads(found[8:])) == (len(expected), json.loads(expected[8:]))
