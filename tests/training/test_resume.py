"""A restored run goes on exactly as the unbroken one does."""

import enum
import inspect
import random
import subprocess
import sys
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from numpy.typing import ArrayLike
from torch.optim import lr_scheduler as lr

import hptio
from examples import train
from tests.support import assert_same, bits, round_trip, saved, with_index


@pytest.fixture
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
def test_the_example_resumes_in_a_new_process_with_identical_losses(tmp_path, capsys):
    train.train(tmp_path / "unbroken", 40)
    unbroken = capsys.readouterr().out.splitlines()
    train.train(tmp_path / "broken", 15)
    before = capsys.readouterr().out
    command = [sys.executable, train.__file__, tmp_path / "broken", "--stop", "40"]
    after = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert after.startswith("step 16:")
    assert (before + after).splitlines() == unbroken
    assert float(unbroken[-1].split()[-1]) < float(unbroken[0].split()[-1]) / 2
    assert hptio.CheckpointManager(tmp_path / "broken").steps() == [20, 30, 40]


def test_global_generators():
    def draw():
        return torch.randn(3).tolist(), np.random.normal(size=3).tolist(), random.gauss()

    draw()  # An odd number of draws leaves a spare normal value in the states.
    state = round_trip([torch.get_rng_state(), np.random.get_state(), random.getstate()])
    expected = draw()
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])
    assert draw() == expected


@pytest.mark.parametrize("name", ["PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64"])
def test_numpy_bit_generators(name):
    first, second = (np.random.Generator(getattr(np.random, name)(seed)) for seed in (1, 2))
    first.integers(9, dtype=np.uint32)
    second.bit_generator.state = round_trip(first.bit_generator.state)
    assert_same(second.integers(99, size=9, dtype="u4"), first.integers(99, size=9, dtype="u4"))


def assert_resumes(make):
    """`make` gives the objects with a state, the optimizer first, and a function for one step."""

    def start(values):
        weight = torch.nn.Parameter(values.clone())
        return weight, *make(weight)

    weight, parts, step = start(torch.linspace(-1, 2, 12).reshape(3, 4))
    for _ in range(3):
        step()
    twin, twin_parts, twin_step = start(weight.detach())
    for part, state in zip(twin_parts, round_trip([p.state_dict() for p in parts]), strict=True):
        part.load_state_dict(state)
    for _ in range(4):
        step()
        twin_step()
        assert bits(twin.detach()) == bits(weight.detach())


def descend(optimizer, weight):
    def closure():
        weight.grad = weight.detach().sin()
        if isinstance(optimizer, torch.optim.SparseAdam):
            weight.grad = weight.grad.to_sparse()
        return -weight.detach().cos().sum()

    optimizer.step(closure)


OPTIMIZERS = [
    cls
    for _, cls in inspect.getmembers(torch.optim, inspect.isclass)
    if cls is not torch.optim.Optimizer
]


@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_every_optimizer(cls):
    def make(weight):
        optimizer = cls([("weight", weight)], lr=0.01)
        return [optimizer], lambda: descend(optimizer, weight)

    assert_resumes(make)


SCHEDULERS = {
    lr.LambdaLR: lambda o: [lambda epoch: 0.9**epoch],
    lr.MultiplicativeLR: lambda o: [lambda epoch: 0.9],
    lr.StepLR: lambda o: [2],
    lr.MultiStepLR: lambda o: [[2, 5, 5]],
    lr.ConstantLR: lambda o: [],
    lr.LinearLR: lambda o: [],
    lr.ExponentialLR: lambda o: [0.9],
    lr.SequentialLR: lambda o: [[lr.LinearLR(o), lr.MultiStepLR(o, [1])], [4]],
    lr.CosineAnnealingLR: lambda o: [9],
    lr.ChainedScheduler: lambda o: [[lr.LinearLR(o), lr.StepLR(o, 2)]],
    lr.ReduceLROnPlateau: lambda o: ["min", 0.5, 3],
    lr.CyclicLR: lambda o: [0.01, 0.1, 2],
    lr.CosineAnnealingWarmRestarts: lambda o: [2, 2],
    lr.OneCycleLR: lambda o: [0.1, 20],
    lr.PolynomialLR: lambda o: [],
    torch.optim.swa_utils.SWALR: lambda o: [0.01],
}


@pytest.mark.parametrize("cls", SCHEDULERS)
def test_every_scheduler(cls):
    def make(weight):
        optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
        first = [] if cls is lr.ChainedScheduler else [optimizer]
        scheduler = cls(*first, *SCHEDULERS[cls](optimizer))

        def step():
            descend(optimizer, weight)
            scheduler.step(*[1.0] * (cls is lr.ReduceLROnPlateau))

        return [optimizer, scheduler], step

    assert_resumes(make)


def test_grad_scaler():
    first, second = (torch.amp.GradScaler("cpu", growth_interval=2) for _ in range(2))
    weight = torch.nn.Parameter(torch.ones(2))
    for _ in range(3):
        first.scale(weight.sum()).backward()
        first.step(torch.optim.SGD([weight]))
        first.update()
    assert second.state_dict() != first.state_dict()
    second.load_state_dict(round_trip(first.state_dict()))
    assert second.state_dict() == first.state_dict()


def assert_same_pytree(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for pair in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert type(pair[0]) is type(pair[1])
        assert jax.typeof(pair[0]) == jax.typeof(pair[1])
        if jnp.issubdtype(jax.typeof(pair[0]).dtype, jax.dtypes.prng_key):
            pair = tuple(map(jax.random.key_data, pair))
        assert bits(pair[0]) == bits(pair[1])


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_jax_keys(impl):
    key = jax.random.key(7, impl=impl)
    tree = {"one": key, "many": jax.random.split(key, (2, 3)), "old": jax.random.PRNGKey(1)}
    data = saved(tree)
    for cls in (None, dict[str, jax.Array], dict[str, jax.Array | int], tree):
        assert_same_pytree(hptio.load(data, cls), tree)
    assert_same(hptio.load(data, framework="numpy")["one"], np.array(jax.random.key_data(key)))


def test_a_key_of_an_unknown_generator_is_an_error():
    def edit(index):
        index["tree"][1] = "jax.key:unheard-of"

    with pytest.raises(hptio.SchemaError, match="unheard-of"):
        hptio.load(with_index(saved(jax.random.key(0)), edit))


def test_a_deleted_array_is_named():
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(hptio.SchemaError, match="'old': the array has been deleted"):
        saved({"old": array})


def test_weak_types():
    weak = [jnp.asarray(-0.0), jnp.asarray(3), jnp.asarray(1j), jnp.full((2, 3), np.nan)]
    weak += [jnp.full((0, 2), 1.0)]
    assert all(array.weak_type for array in weak)
    tree = [*weak, jnp.float32(1)]
    assert_same_pytree(round_trip(tree), tree)
    assert hptio.load(saved(weak[0]), dtype="bfloat16").dtype == jnp.bfloat16
    with hptio.open(saved({"rate": weak[0]})) as checkpoint:
        assert list(checkpoint) == ["rate"]


TRANSFORMS = {
    "adamw": optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(0.1, 0, 9))
    ),
    "injected": optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.1, 0, 9)),
    "accumulated": optax.MultiSteps(optax.lion(0.1), 3),
    "masked": optax.masked(optax.adam(0.1), {"layers": [True, False], "scale": True}),
    "noisy": optax.noisy_sgd(0.1, key=jax.random.key(0)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_optax_states_come_back_by_template(name):
    transform = TRANSFORMS[name]
    params = {"layers": [jnp.ones(3), jnp.arange(3.0)], "scale": jnp.asarray(2.0)}
    state = transform.init(params)
    for _ in range(2):
        _, state = transform.update(params, state, params)
    data = saved(state)
    assert_same_pytree(hptio.load(data, jax.eval_shape(transform.init, params)), state)
    restored = hptio.load(data, transform.init(params))
    assert_same_pytree(restored, state)
    assert_same_pytree(*(transform.update(params, each, params) for each in (restored, state)))


def test_optax_states_come_back_by_class_and_from_flat_formats():
    params = {"layers": [jnp.ones(3), jnp.arange(3.0)]}
    adam = optax.adam(0.1)
    _, state = adam.update(params, adam.init(params))
    assert_same_pytree(round_trip(state, tuple[optax.ScaleByAdamState, optax.EmptyState]), state)
    assert_same_pytree(round_trip(state, adam.init(params), format="safetensors"), state)


def test_a_template_gives_its_sharding():
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("x",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    template = [jax.ShapeDtypeStruct((2,), "float32", sharding=sharding), jnp.zeros(2)]
    placed, free = round_trip([np.ones(2, "float32")] * 2, template)
    assert placed.sharding == sharding
    assert not free.committed


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@dataclass
class State:
    params: Any
    phase: Any = Phase.WARM
    losses: Any = ()
    step: Any = 0
    apply: Annotated[Any, hptio.Skip()] = None


def test_a_template_gives_classes_and_kinds_and_the_file_gives_values():
    state = State({"a": np.ones(2), "new": 1}, Phase.MAIN, [0.5, 0.25], np.array(4))
    template = State({"a": torch.zeros(2, device="meta")}, losses=[9.0], apply=len)
    found = round_trip(state, template)
    assert (found.phase, found.losses, found.step, found.apply) == (Phase.MAIN, [0.5, 0.25], 4, len)
    assert found.params["new"] == 1
    assert torch.equal(found.params["a"], torch.ones(2, dtype=torch.float64))
    assert template.step == 0


def test_every_difference_from_a_template_is_listed():
    one = np.ones(1)
    data = saved({"shape": np.ones(2), "kind": "text", "length": [one], "extra": one})
    template = {"shape": one, "kind": one, "length": [one, one], "absent": one}
    with pytest.raises(hptio.SchemaError) as caught:
        hptio.load(data, template, strict=True)
    assert str(caught.value).splitlines()[1:] == [
        "  'shape': expected the shape (1,), found (2,)",
        "  'kind': expected ndarray, found the str 'text'",
        "  'length': expected 2 items, found 1",
        "  'absent': is not in the file",
        "  'extra': is in the file, but not in the template",
    ]


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
def test_a_template_that_contains_itself(format):
    template = {}
    template["a"] = template
    with pytest.raises(hptio.LimitError, match="the template"):
        hptio.load(saved({"a": np.ones(1)}, format=format), template)


def test_a_templates_values_never_stand_in_for_those_that_a_flat_file_lacks():
    data = saved({"pair.0": np.ones(1)}, format="safetensors")
    with pytest.raises(hptio.SchemaError, match=r"'pair.1': is not in the file\n.*'losses'"):
        hptio.load(data, {"pair": (np.ones(1), 0), "losses": [0.0]})


def test_a_flat_files_further_tensors_are_kept():
    tensors = {"a.b": np.ones(1), "c.d": np.ones(2)}
    found = round_trip(tensors, {"a": {"b": np.zeros(1)}}, format="safetensors")
    assert_same(found, {"a": {"b": np.ones(1)}, "c.d": np.ones(2)})


class Shaped(Protocol):
    @property
    def shape(self): ...


class Block(Protocol):
    def forward(self): ...


@dataclass
class Declared(Block):
    width: int


@dataclass
class Loose:
    shaped: Shaped
    values: list[ArrayLike]
    floats: torch.FloatTensor
    ids: torch.LongTensor | None
    block: Block


def test_protocols_and_legacy_tensor_types_as_annotations():
    values = [np.ones(2), [1, 2], 3.5, "text"]
    found = round_trip(Loose(np.ones(1), values, torch.ones(2), np.arange(2), Declared(3)), Loose)
    assert_same([found.shaped, found.values, found.block], [np.ones(1), values, Declared(3)])
    assert torch.equal(found.floats, torch.ones(2))
    assert torch.equal(found.ids, torch.arange(2))
    with pytest.raises(hptio.SchemaError, match="must inherit from Shaped"):
        round_trip(Declared(3), Shaped)
