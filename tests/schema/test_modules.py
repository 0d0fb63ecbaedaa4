"""Modules as values: torch's, Equinox's and NNX's."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import hptio
from hptio import Savable, SchemaError, Skip
from tests.support import round_trip, saved


def assert_same_state(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def sequential():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))


def test_save_takes_what_load_into_fills():
    def state():
        net = sequential()
        adam = torch.optim.Adam(net.parameters())
        return {"model": net, "adam": adam, "lr": torch.optim.lr_scheduler.StepLR(adam, 1)}

    def step(run):
        run["adam"].zero_grad()
        run["model"](torch.eye(2)).pow(3).sum().backward()
        run["adam"].step()
        run["lr"].step()

    step(first := state())
    assert saved(first) == saved({name: each.state_dict() for name, each in first.items()})
    hptio.load_into(second := state(), saved(first))
    step(first)
    step(second)
    assert_same_state(second["model"], first["model"])
    with pytest.raises(SchemaError, match="'adam': Adam cannot be a template; use load_into"):
        hptio.load(saved(first), state())


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
def test_a_module_is_a_template_and_stays_as_it_was(format):
    net, template = sequential().double(), sequential()
    before = saved(template)
    template[0].bias.requires_grad_(False)
    loaded = hptio.load(saved({"model": net}, format=format), {"model": template})["model"]
    assert_same_state(loaded, net)
    assert saved(template) == before
    assert loaded[0].weight.requires_grad and not loaded[0].bias.requires_grad
    with pytest.raises(SchemaError, match="is in the file, but not in the template"):
        hptio.load(saved(net, format=format), nn.Sequential(nn.Linear(2, 3)))


@dataclass(eq=False)
class Lm(nn.Module, Savable):
    width: int = 2
    norm: nn.BatchNorm1d = field(init=False)
    teacher: Annotated[nn.Linear, Skip()] = field(init=False)

    def __post_init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, self.width), nn.Linear(self.width, 5)
        self.head.weight = self.embed.weight
        self.norm, self.teacher = nn.BatchNorm1d(self.width), nn.Linear(1, 1)
        self.head.bias.requires_grad_(False)


def test_a_dataclass_that_is_a_module_keeps_its_weights():
    net = Lm(3).to(torch.bfloat16)
    net.norm.running_mean += 1
    net.norm.weight.requires_grad_(False)
    net.head.bias.requires_grad_(True)
    data = saved(net)
    assert set(hptio.open(data)) == {name for name in net.state_dict() if "teacher" not in name}
    loaded, filled = Lm.load(data), Lm(3).to(torch.bfloat16)
    hptio.load_into(filled, data)
    for each in (loaded, filled, hptio.load(data, Lm(3))):
        each.teacher = net.teacher
        assert_same_state(each, net)
        assert each.head.weight is each.embed.weight
    assert [p.requires_grad for p in loaded.parameters()] == [
        p.requires_grad for p in net.parameters()
    ]
    assert Lm.read_meta(data).width == 3


def test_a_module_is_never_made_without_its_weights():
    with pytest.raises(SchemaError, match=r"'embed\.weight': is not in the file"):
        Lm.load(saved({"width": 2}))
    untied = Lm()
    untied.head.weight = nn.Parameter(torch.zeros(5, 2))
    with pytest.raises(SchemaError, match=r"ties 'head\.weight' to 'embed\.weight'"):
        round_trip(untied, Lm)

    @dataclass
    class Run:
        model: nn.Linear

    @dataclass
    class Maybe:
        model: nn.Linear | None = None

    for cls in (Run, Maybe):
        with pytest.raises(SchemaError, match="load_into"):
            round_trip(cls(nn.Linear(1, 1)), cls)


def test_weights_outside_the_fields_are_refused():
    @dataclass
    class Net:
        width: int

        def __post_init__(self):
            self.relu, self.layers = nn.ReLU(), [nn.Linear(1, 1)] * self.width

    assert round_trip(Net(0), Net) == Net(0)
    with pytest.raises(SchemaError, match="holds weights in 'layers', which is not a field"):
        saved(Net(1))


def test_a_dataclass_that_is_an_nnx_module_keeps_its_weights():
    @dataclass
    class Net(nnx.Module):
        width: int

        def __post_init__(self):
            self.fc = nnx.Linear(1, self.width, rngs=nnx.Rngs(0))

    (net := Net(2)).fc.bias[...] += 1
    hptio.load_into(filled := Net(2), data := saved(net))
    assert saved(hptio.load(data, Net)) == saved(filled) == data != saved(Net(2))


def test_a_constructors_modules_are_filled():
    @dataclass
    class Run:
        model: nn.Module = field(default_factory=sequential)
        adam: torch.optim.Adam = field(init=False)

        def __post_init__(self):
            self.adam = torch.optim.Adam(self.model.parameters())

    run = Run()
    run.model(torch.eye(2)).sum().backward()
    run.adam.step()
    loaded = round_trip(run, Run)
    assert_same_state(loaded.model, run.model)
    assert loaded.adam.state[loaded.model[0].weight]["step"] == 1


@dataclass
class Weights(Savable):
    layers: list[nn.Parameter]


def test_frozen_parameters_stay_frozen():
    net = Weights([nn.Parameter(torch.ones(9), requires_grad=each) for each in (True, False)])
    for cls in (Weights, Weights([nn.Parameter(torch.zeros(9)) for _ in range(2)])):
        assert [p.requires_grad for p in round_trip(net, cls).layers] == [True, False]
    assert type(round_trip(net)["layers"][1]) is torch.Tensor


class Cnn(eqx.Module):
    layers: list
    mlp: eqx.nn.MLP
    scale: float
    last: Callable = jax.nn.relu

    def __init__(self, seed, activation=jax.nn.gelu):
        key = jax.random.key(seed)
        self.layers = [eqx.nn.Conv2d(1, 2, 2, key=key), activation, eqx.nn.Dropout(seed / 10)]
        self.mlp, self.scale = eqx.nn.MLP(2, 3, 4, 1, key=key), float(seed)


def test_equinox_modules_take_their_functions_from_the_template():
    data, filled = saved(net := Cnn(1)), Cnn(2)
    hptio.load_into(filled, data)
    for loaded in (
        filled,
        hptio.load(data, Cnn(2)),
        hptio.load(data, eqx.filter_eval_shape(Cnn, 2)),
    ):
        assert eqx.tree_equal(loaded, net)
    with pytest.raises(SchemaError, match=r"'layers\.1': is the function 'gelu'"):
        hptio.load(data, Cnn(2, jax.nn.tanh))
    with pytest.raises(SchemaError, match=r"'layers\.1': is the function 'gelu', .* a template"):
        hptio.load(data, Cnn)


@pytest.mark.parametrize("partial", [functools.partial, jax.tree_util.Partial])
def test_a_function_that_holds_weights_is_refused(partial):
    with pytest.raises(SchemaError, match=r"'layers\.1'"):
        saved(Cnn(1, partial(jnp.add, jnp.ones(2))))


def test_an_equinox_class_needs_no_template_for_its_default_function():
    class Block(eqx.Module):
        linear: eqx.nn.Linear
        gain: jax.Array = eqx.field(converter=lambda x: x * 2)
        activation: Callable = jax.nn.relu

    block = Block(eqx.nn.Linear(2, 2, key=jax.random.key(0)), jnp.ones(2))
    assert eqx.tree_equal(round_trip(block, Block), block)


def test_an_equinox_state_is_a_value():
    def fresh():
        return eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")

    norm, state = fresh()
    step = jax.vmap(norm, (0, None), (0, None), "batch")
    _, state = step(jnp.arange(6.0).reshape(3, 2), state)
    hptio.load_into(filled := fresh(), data := saved((norm, state)))
    assert eqx.tree_equal(filled, (norm, state))
    assert eqx.tree_equal(hptio.load(data, fresh()), (norm, state))


class Nnx(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 9, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])
        self.shift = jnp.full(9, seed, jnp.float32)

    def __call__(self, x):
        return self.layers[1](self.layers[0](x)) + self.shift


def test_equinox_layers_may_share_weights():
    def fresh(seed):
        layers = [eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(jax.random.key(seed))]
        return eqx.nn.Shared(layers, lambda each: each[1].weight, lambda each: each[0].weight)

    assert eqx.tree_equal(round_trip(fresh(0), fresh(1))(), fresh(0)())


@pytest.mark.parametrize("format", ["hpt", "safetensors"])
def test_nnx_modules_and_optimizers_are_values(format):
    def fresh(seed):
        return {"net": (net := Nnx(seed)), "sgd": nnx.Optimizer(net, optax.adam(1), wrt=nnx.Param)}

    run, x = fresh(0), jnp.ones(2)
    run["sgd"].update(run["net"], nnx.state(run["net"], nnx.Param))
    data, filled, template = saved(run, format=format), fresh(1), fresh(2)
    assert "net.layers.0.kernel" in hptio.open(data)
    hptio.load_into(filled, data)
    loaded = hptio.load(data, template)
    assert saved(filled) == saved(loaded) == saved(run) and saved(template) == saved(fresh(2))
    expected = run["net"](x)
    for each in (filled, loaded):
        np.testing.assert_array_equal(each["net"](x), expected)


def test_an_nnx_state_or_variable_may_be_a_field():
    @dataclass
    class Run:
        state: nnx.State
        gain: nnx.Param

    loaded = round_trip(Run(nnx.state(net := Nnx(0)), nnx.Param(jnp.ones(1))), Run)
    nnx.update(other := Nnx(1), loaded.state)
    assert saved(other) == saved(net) and type(loaded.gain) is nnx.Param


def test_jax_models_are_filled_by_dotted_names_and_cast():
    key = jax.random.key(0)
    for fresh, names in [
        (lambda: eqx.nn.MLP(2, 2, 2, 0, key=key), ["layers.0.weight", "layers.0.bias"]),
        (lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0)), ["kernel", "bias"]),
    ]:
        tensors = dict(zip(names, [np.full((2, 2), 3, "f2"), np.full(2, 3, "f2")], strict=True))
        hptio.load_into(filled := fresh(), data := saved(tensors, format="safetensors"))
        for model, dtype in [(filled, "float32"), (hptio.load(data, fresh()), "float16")]:
            found = hptio.open(saved(model))
            assert {name: each.dtype for name, each in found.items()} == dict.fromkeys(names, dtype)
            assert all((each.read() == 3).all() for each in found.values())
        with pytest.raises(SchemaError, match="bias': is not in the file"):
            hptio.load_into(fresh(), saved({names[0]: tensors[names[0]]}))


def test_a_rank_fills_a_tied_tensor_from_any_one_of_its_names(tmp_path):
    import hptio.distributed

    net = nn.ModuleDict({"head": nn.Linear(2, 3, bias=False), "embed": nn.Embedding(3, 2)})
    hptio.save({"embed.weight": torch.ones(3, 2)}, path := tmp_path / "a.safetensors")
    with pytest.raises(SchemaError, match=r"'head\.weight': is not in the checkpoint"):
        hptio.distributed.load(net.state_dict(), path)
    net.head.weight = net.embed.weight
    hptio.distributed.load(net.state_dict(), path)
    assert net.head.weight.sum() == 6


@dataclass(eq=False)
class Untied(nn.Module):
    first: nn.Linear = field(init=False)

    def __post_init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(2, 2) for _ in range(3))

    def forward(self, x):
        return self.third(self.second(self.first(x)))


@pytest.mark.parametrize("names", [("second", "third"), ("first", "third")])
def test_a_tie_that_the_constructor_lacks_is_one_parameter_again(names):
    def trained(net):
        optimizer = torch.optim.AdamW(net.parameters(), 0.1)
        net(torch.ones(2)).sum().backward()
        optimizer.step()
        return net

    net, template = Untied(), Untied()
    getattr(net, names[0]).weight = getattr(net, names[1]).weight
    data = saved(net)
    trained(net)
    for loaded in (hptio.load(data, Untied), hptio.load(data, template)):
        assert len(list(loaded.parameters())) == 5
        assert_same_state(trained(loaded), net)
    assert len(list(template.parameters())) == 6


def test_a_tie_between_two_modules_is_one_parameter_again():
    def pair():
        return {"encoder": nn.Linear(2, 2), "decoder": nn.Linear(2, 2)}

    nets = pair()
    nets["decoder"].weight = nets["encoder"].weight
    loaded = hptio.load(saved(nets), pair())
    assert loaded["decoder"].weight is loaded["encoder"].weight
    assert loaded["decoder"].bias is not loaded["encoder"].bias
