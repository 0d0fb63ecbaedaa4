"""jaxtyping's annotations, lazy fields and misspelt ones."""

# ruff: noqa: F722, F821 - it takes the names of axes for annotations.

import gc
from dataclasses import dataclass, make_dataclass
from typing import Annotated, Any

import jax
import jaxtyping
import numpy as np
import pydantic
import pytest
import torch
from jaxtyping import Array, Float, Float32, Int, PRNGKeyArray, PyTree, Shaped

import hptio
from hptio import Renamed, SchemaError, Skip, StoredTensor
from tests.support import chunks_read, round_trip, saved, weights


def fits(annotations, values):
    cls = make_dataclass("Net", [(f"f{n}", each) for n, each in enumerate(annotations)])
    try:
        round_trip(cls(*values), cls)
    except SchemaError:
        return False
    return True


def test_dtypes_and_axes_are_judged_as_jaxtyping_judges_them():
    rng = np.random.default_rng(0)
    axes = ["", "a", "a b", "a a", "b 2", "#a b", "_ a", "... a", "*c a", "rows=a 1", "*c"]
    verdicts = []
    for _ in range(400):
        kinds = rng.choice([Float, Shaped, Shaped, Shaped, Int], 2)
        annotations = [kind[np.ndarray, str(rng.choice(axes))] for kind in kinds]
        values = [np.ones(rng.integers(1, 3, rng.integers(3)), np.float32) for _ in kinds]
        with jaxtyping.jaxtyped("context"):
            expected = all(map(isinstance, values, annotations))
        assert fits(annotations, values) == expected, (annotations, values)
        verdicts.append(expected)
    assert 20 < sum(verdicts) < 380


def test_each_framework_keys_trees_and_unions():
    @dataclass
    class Net:
        a: Float32[torch.Tensor, "n"]
        b: Float[Array, "n 2*n"] | None
        c: Float[np.ndarray, "k k"] | Float[np.ndarray, "3 k"]
        key: PRNGKeyArray
        rest: PyTree[Float[Array, "..."]]
        any: Int[Any, "k"]

    def net(width):
        ones = np.ones((2, width), np.float32)
        return Net(ones[:, 0], ones, np.ones((3, 5)), jax.random.key(1), {"x": 1}, np.arange(5))

    loaded = round_trip(net(4), Net)
    assert isinstance(loaded.a, torch.Tensor) and isinstance(loaded.b, jax.Array)
    assert (loaded.key, loaded.rest) == (jax.random.key(1), {"x": 1})
    with pytest.raises(SchemaError, match=r"'b': expected Float\['n 2\*n'\], found .* \(2, 5\)"):
        round_trip(net(5), Net)
    pair = [Shaped[np.ndarray, "n+1"], Shaped[np.ndarray, "n"]]
    assert fits(pair, [np.ones(3), np.ones(2)]) and not fits(pair, [np.ones(2), np.ones(2)])


@dataclass
class Linear:
    weight: Float[np.ndarray, "out in"]
    bias: Float[np.ndarray, "out"]


@dataclass
class Block:
    norm: Float[np.ndarray, "d"]
    up: Linear


@dataclass
class Head:
    weight: Float[np.ndarray, "vocab d"]
    gain: Float[np.ndarray, "?out"]


@dataclass
class Model:
    blocks: list[Block]
    head: Head


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
def test_one_error_covers_the_whole_model_before_any_read(format):
    blocks = [Block(np.ones(4), Linear(np.ones((n, 4)), np.ones(n))) for n in (5, 6)]
    model = Model(blocks, Head(np.ones((9, 4)), np.ones(7)))
    assert round_trip(model, Model, format=format).blocks[1].up.bias.shape == (6,)
    blocks[0].up.bias, blocks[1].norm = np.ones(6), np.ones(4, np.int8)
    model.head.weight = np.ones((9, 3))
    data = saved(model, format=format)
    with chunks_read() as read, pytest.raises(SchemaError) as refusal:
        hptio.load(data, Model)
    assert not read
    assert str(refusal.value).splitlines()[1:] == [
        "  'blocks.1.norm': expected Float['d'], found a int8 tensor of shape (4,)",
        "  'blocks.0.up.bias': its axis 'out' is 6, but is 5 in 'blocks.0.up.weight'",
        "  'head.weight': its axis 'd' is 3, but is 4 in 'blocks.0.norm'; if they may differ, "
        "write '?d'",
    ]


@dataclass
class Large(hptio.Savable):
    experts: list[StoredTensor]
    router: np.ndarray


@pytest.mark.parametrize(
    ("name", "options"), [("a.hpt", {}), ("a.safetensors", {}), ("a", {"max_shard_size": 1})]
)
def test_a_stored_tensor_is_read_only_when_asked(tmp_path, name, options):
    experts, path = [weights((300, 300), seed=n) for n in range(2)], tmp_path / name
    Large(experts, np.ones(2)).save(path, **options)
    with chunks_read() as read:
        net = Large.load(path, framework="torch")
    assert sum(read) < 100 and isinstance(net.router, np.ndarray)
    gc.collect()
    assert torch.equal(net.experts[1][7], torch.from_numpy(experts[1][7]))
    net.save(tmp_path / "copy.hpt")
    again = hptio.load(tmp_path / "copy.hpt", net, dtype="float16")
    np.testing.assert_array_equal(again.experts[0].read(), experts[0].astype(np.float16))
    assert Large.read_meta(path).experts[0].shape == (300, 300)


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
@pytest.mark.parametrize(
    ("declared", "stored", "is_near"),
    [
        ("bais", "bias", True),
        ("step", "steps", True),
        ("num_heads", "n_heads", True),
        ("lmHead", "lm_head", True),
        ("norm2", "norm1", False),
        ("a", "b", False),
        ("gain", "bias", False),
    ],
)
def test_a_default_beside_a_nearly_matching_name(format, declared, stored, is_near):
    def load(*more, annotation=np.ndarray | None):
        fields = [("w", np.ndarray), (declared, annotation, None), *more]
        data = saved({"w": np.ones(1), stored: np.ones(1)}, format=format)
        return getattr(hptio.load(data, make_dataclass("Net", fields)), declared)

    if is_near:
        with pytest.raises(SchemaError, match=f"'{declared}': .* has the unused '{stored}'"):
            load()
    else:
        assert load() is None
    assert load((stored, Annotated[Any, Skip()], None)) is None
    assert load(annotation=Annotated[np.ndarray | None, Renamed(stored)]) == 1


def test_misspelt_fields_of_models_and_optionals_of_flat_files():
    class Config(pydantic.BaseModel):
        dropuot: float = 0.0

    with pytest.raises(SchemaError, match="the unused 'dropout'"):
        round_trip({"dropout": 0.1}, Config)
    cls = make_dataclass("Net", [("bais", np.ndarray | None)])
    with pytest.raises(SchemaError, match="the unused 'bias'"):
        round_trip({"bias": np.ones(1)}, cls, format="safetensors")


def test_from_safetensors_checks_the_same(tmp_path):
    @dataclass
    class Net(hptio.FromSafeTensors):
        w: Annotated[Float[np.ndarray, "in out"], hptio.Map("weight", transpose=True)]
        table: StoredTensor
        bais: Float[np.ndarray, "out"] | None = None

    tensors = {"weight": np.ones((2, 3)), "table": np.arange(4)}
    hptio.save(tensors | {"bias": np.ones(2)}, path := tmp_path / "a.safetensors")
    with pytest.raises(SchemaError, match="'bais' is missing, and 'bias' is unused"):
        Net.from_safetensors(path)
    assert Net.from_safetensors(path, ignore=["bias"]).table[3] == 3
    with pytest.raises(SchemaError, match="'bais': its axis 'out' is 3, but is 2 in 'w'"):
        Net.from_safetensors(tensors | {"bais": np.ones(3)})
