import copy
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import hptio
from tests.support import MIB, assert_same, bits, chunk_ranges, noise, run_python, saved


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.norm = nn.Embedding(9, 4), nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 9)
        self.head.weight = self.embed.weight
        self.norm.running_mean.normal_()
        self.norm.num_batches_tracked += seed


def on_meta(make):
    with torch.device("meta"):
        return make()


def assert_equal_states(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("format", ["hpt", "safetensors", "torch", "npz"])
def test_a_module_is_filled_where_it_lies(format):
    source, target = Net(1), Net(2)
    addresses = [tensor.data_ptr() for tensor in target.state_dict().values()]
    assert hptio.load_into(target, saved(source.state_dict(), format=format)) == ([], [])
    assert_equal_states(target, source)
    assert [tensor.data_ptr() for tensor in target.state_dict().values()] == addresses


def test_files_of_other_writers_and_shards(tmp_path):
    source = Net(1)
    safetensors.torch.save_model(source, tmp_path / "one name of the tie.safetensors")
    torch.save(source.state_dict(), tmp_path / "torch.pt")
    hptio.save(source.state_dict(), tmp_path / "shards", max_shard_size=100)
    for src in tmp_path.iterdir():
        for target in (Net(2), on_meta(lambda: Net(2))):
            assert hptio.load_into(target, src) == ([], [])
            assert_equal_states(target, source)


def test_meta_parameters_stay_the_same_objects():
    source, target = Net(1), on_meta(lambda: Net(2))
    target.head.bias.requires_grad_(False).note = "kept"
    before = list(target.parameters())
    hptio.load_into(target, saved(source.state_dict()))
    assert_equal_states(target, source)
    assert list(map(id, target.parameters())) == list(map(id, before))
    assert target.head.weight is target.embed.weight
    assert (target.head.bias.requires_grad, target.head.bias.note) == (False, "kept")
    assert type(target.norm.running_mean) is torch.Tensor
    target.head(torch.ones(4)).sum().backward()
    assert torch.equal(target.embed.weight.grad, torch.ones(9, 4))


def test_a_meta_module_that_keeps_references_to_its_weights():
    source, target = nn.LSTM(2, 2), on_meta(lambda: nn.LSTM(2, 2))
    view = target.weight_hh_l0.T
    hptio.load_into(target, saved(source.state_dict()))
    assert torch.equal(target(torch.ones(1, 2))[0], source(torch.ones(1, 2))[0])
    assert view.is_meta


def test_tensors_in_memory_are_no_source():
    first, second = np.zeros(1), np.ones(1)
    with pytest.raises(TypeError, match="in memory"):
        hptio.load_into({"a": first, "b": second}, {"a": second, "b": first})


def test_buffers_that_no_checkpoint_holds_are_reported_if_on_meta():
    def make():
        net = Net(1)
        net.norm.register_buffer("table", torch.ones(2), persistent=False)
        return net

    data = saved(make().state_dict())
    hptio.load_into(make(), data)
    with pytest.warns(hptio.HptioWarning, match="'norm.table'.* still on the meta device"):
        hptio.load_into(on_meta(make), data)


def test_ties_are_the_targets():
    source, untied = Net(1), on_meta(lambda: Net(2))
    untied.head.weight = nn.Parameter(torch.empty(9, 4, device="meta"))
    hptio.load_into(untied, saved(source.state_dict()))
    assert_equal_states(untied, source)
    untied.head.weight.data[-1, -1] += 1
    assert not torch.equal(untied.head.weight, untied.embed.weight)
    with pytest.raises(hptio.SchemaError, match=r"'head.weight': is tied to 'embed.weight'"):
        hptio.load_into(source, saved(untied.state_dict()))


def test_every_problem_is_listed_and_nothing_changes():
    state = dict(Net(1).state_dict())
    del state["norm.bias"]
    state |= {"head.bias": torch.ones(8), "norm.weight": torch.arange(4), "more": torch.ones(1)}
    target, before = Net(2), Net(2)
    with pytest.raises(hptio.SchemaError) as caught:
        hptio.load_into(target, saved(state))
    names = [line.split("'")[1] for line in str(caught.value).splitlines()[1:]]
    assert names == ["norm.weight", "head.bias", "norm.bias", "more"]
    with pytest.raises(hptio.SchemaError, match=r"shape \(9,\), found a float32 tensor of shape"):
        hptio.load_into(target, saved(state), strict=False)
    assert_equal_states(target, before)


def test_without_strict_the_unmatched_names_are_returned():
    target = {"a": np.zeros(2), "b": np.zeros(2)}
    result = hptio.load_into(target, saved({"a": np.ones(2), "c": np.ones(1)}), strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["b"], ["c"])
    assert_same(target, {"a": np.ones(2), "b": np.zeros(2)})


def test_floats_are_cast_as_torch_casts_them():
    source, target, expected = Net(1), Net(2).bfloat16(), Net(2).bfloat16()
    expected.load_state_dict(source.state_dict())
    hptio.load_into(target, saved(source.state_dict()))
    assert_equal_states(target, expected)


LAYOUTS = {
    "fortran": lambda shape: np.zeros(shape, "f4", order="F"),
    "reversed": lambda shape: np.zeros(shape, "f4")[::-1, :, ::-1],
    "big-endian": lambda shape: np.zeros(shape, ">f4"),
    "unaligned": lambda shape: np.zeros(4 * np.prod(shape) + 1, "u1")[1:].view("f4").reshape(shape),
    "permuted": lambda shape: torch.zeros(shape[::-1]).permute(2, 1, 0),
    "hptio": lambda shape: hptio.Tensor(np.zeros(shape[::-1], "f4")).T,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    values = noise((7, 331, 1013), "float32")
    target = LAYOUTS[layout](values.shape)
    hptio.load_into(target, saved(values))
    assert bits(target) == bits(values)


def test_only_the_views_own_elements_are_written():
    whole = np.zeros((2, 4))
    target = {"left": whole[:, :1], "right": whole[:, 3:], "empty": whole[:0], "one": np.zeros(())}
    hptio.load_into(target, saved({name: np.ones(t.shape) for name, t in target.items()}))
    assert (whole.tolist(), target["one"]) == ([[1, 0, 0, 1]] * 2, 1)


@pytest.mark.parametrize(
    ("target", "why"),
    [
        (np.frombuffer(bytes(8), "f4"), "read-only"),
        (torch.zeros(1).expand(2), "broadcast"),
        (torch.zeros(3).unfold(0, 2, 1), "overlapping"),
        (torch.zeros(2, dtype=torch.complex64).conj().imag, "lazy view"),
        (torch.zeros(2).to_sparse(), "sparse"),
        (jnp.zeros(2), "template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_written_is_refused(target, why):
    with pytest.raises(hptio.SchemaError, match=f"'x': .*{why}[^\n]*$"):
        hptio.load_into({"x": target}, saved({"x": np.ones(2, "f4")}))


def test_modules_whose_state_dict_is_not_their_memory_are_refused():
    hooked, data = nn.Linear(2, 2), saved(nn.Linear(2, 2).state_dict())
    hooked.register_state_dict_post_hook(lambda _, state, *__: state.update(bias=state["bias"] * 1))
    with pytest.raises(hptio.SchemaError, match="'bias': it is not a parameter or buffer"):
        hptio.load_into(hooked, data)
    with pytest.raises(hptio.SchemaError, match="run the lazy module once"):
        hptio.load_into(nn.LazyLinear(2), data)
    with pytest.raises(TypeError, match="not a str"):
        hptio.load_into("the arguments are swapped", data)


class WithExtra(nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize(
    ("extra", "format"),
    [({"n": 3, "scales": torch.ones(5)}, "hpt"), (torch.ones(5), "safetensors")],
)
def test_extra_state(extra, format):
    source, target = nn.Sequential(WithExtra(2, 2)), nn.Sequential(WithExtra(2, 2))
    source[0].extra = extra
    hptio.load_into(target, saved(source.state_dict(), format=format))
    assert_equal_states(target, source)


def test_a_whole_training_state():
    def make(seed):
        model = Net(seed)
        return model, torch.optim.AdamW(model.parameters(), lr=seed / 10)

    model, optimizer = make(1)
    model.head(torch.ones(4)).sum().backward()
    optimizer.step()
    plain = {"step": 7, "losses": [0.5, 0.25], "rng": np.random.RandomState(1).get_state()}
    plain["rng"] = (*plain["rng"][:2], 5, *plain["rng"][3:])
    data = saved({"model": model.state_dict(), "optimizer": optimizer.state_dict(), **plain})

    new_model, new_optimizer = on_meta(lambda: make(2))
    target = {"step": 0, "losses": [], "rng": np.random.RandomState(2).get_state()}
    target |= {"model": new_model, "optimizer": new_optimizer}
    hptio.load_into(target, data)
    assert_equal_states(new_model, model)
    assert_equal_states(new_optimizer, optimizer)
    assert_same({name: target[name] for name in plain}, plain)

    alone = Net(3)
    with hptio.open(data) as checkpoint:
        hptio.load_into(alone, checkpoint.tree["model"])
    assert_equal_states(alone, model)


@dataclass(frozen=True)
class Layer:
    weight: np.ndarray
    bias: np.ndarray | None = None
    scale: float = 1.0


def test_dataclasses_and_nesting_that_differs():
    target = {"layers": [Layer(np.zeros(2))]}
    hptio.load_into(target, saved({"layers.0.weight": np.ones(2)}, format="safetensors"))
    assert_same(target["layers"], [Layer(np.ones(2))])
    source = {"layers": [Layer(np.arange(2.0), np.ones(1), 2.0)]}
    hptio.load_into(target, saved(source))
    assert_same(target, source)
    with pytest.raises(hptio.SchemaError, match="'1': cannot become the int 2"):
        hptio.load_into((np.zeros(1), 1), saved((np.ones(1), 2)))


def test_names_that_collide_are_kept_apart():
    source = {"a.b": np.ones(1), "a": {"b": np.full(1, 2.0)}, 0: np.full(1, 3.0), "0": np.ones(1)}
    target = copy.deepcopy(source)
    for array in (target["a.b"], target["a"]["b"], target[0], target["0"]):
        array[:] = 0
    hptio.load_into(target, saved(source))
    assert_same(target, source)


def test_autograd_notices():
    layer = nn.Linear(2, 2)
    loss = layer(torch.ones(1, 2, requires_grad=True)).sum()
    hptio.load_into(layer, saved(nn.Linear(2, 2).state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_damage_is_raised_and_leaves_meta_tensors_and_plain_values_alone():
    data = bytearray(saved({"weight": torch.randn(MIB), "step": 5}))
    data[chunk_ranges(data)[-1][0] + 9] ^= 1
    target = {"weight": torch.empty(MIB, device="meta"), "step": 0}
    with pytest.raises(hptio.CorruptError, match="'weight'"):
        hptio.load_into(target, bytes(data))
    assert target["weight"].is_meta
    assert target["step"] == 0


def test_torch_is_not_imported_for_numpy_targets(path):
    hptio.save({"a": np.ones(2), "step": 1}, path)
    code = """
import sys, hptio, numpy
hptio.load_into({"a": numpy.zeros(2), "step": 0}, sys.argv[1])
assert "torch" not in sys.modules
"""
    run_python(code, path, check=True)
