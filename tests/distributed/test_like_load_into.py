"""`distributed.load` takes the targets, the sources and the options of `load_into`."""

import dataclasses
import inspect

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.fsdp import fully_shard

import hptio
import hptio.distributed as hd
from tests.support.ranks import assert_equal, mesh_of, run

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def net(seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = nn.Sequential(nn.Embedding(5, 3), nn.ReLU(), nn.Linear(3, 3), nn.Linear(3, 5))
    model[3].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    return model


def nested(flat):
    tree = {}
    for name, tensor in flat.items():
        layer, kind = name.split(".")
        tree.setdefault(layer, {})[kind] = tensor
    return tree


@dataclasses.dataclass(frozen=True)
class Run:
    model: nn.Module
    step: int


def test_every_keyword_of_load_into_is_there_with_its_default():
    def keywords(function):
        found = inspect.signature(function).parameters.values()
        return {(each.name, each.default) for each in found if each.kind is each.KEYWORD_ONLY}

    assert keywords(hd.load) - keywords(hptio.load_into) == {("process_group", None)}
    assert keywords(hptio.load_into) <= keywords(hd.load)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("stored", "wrap"),
    [
        (lambda flat: flat, lambda model: model),
        (nested, lambda model: model),
        (lambda flat: {f"a.b.{k}": v for k, v in flat.items()}, lambda m: {"a": {"b": m}}),
        (lambda flat: {"a": {"b": nested(flat)}}, lambda model: {"a.b": model}),
        (lambda flat: {f"0.{k}": v for k, v in flat.items()}, lambda model: (model,)),
        (lambda flat: {"model": flat, "step": 0}, lambda model: Run(model, 0)),
    ],
)
def test_a_module_anywhere_however_the_file_is_nested(tmp_path, stored, wrap, device):
    hptio.save(stored(expected := dict(net(0).state_dict())), tmp_path / "a.hpt")
    for load in (hptio.load_into, hd.load):
        model = net(1, device)
        assert load(wrap(model), tmp_path / "a.hpt") == ([], [])
        assert_equal(model.state_dict(), expected)
        assert model[3].weight is model[0].weight and not model[2].bias.requires_grad


def test_a_record_and_its_plain_fields_from_a_flat_file(tmp_path):
    hptio.save(Run(net(0), 7), tmp_path / "a.safetensors")
    hd.load(found := Run(net(1), 0), tmp_path / "a.safetensors")
    assert found.step == 7
    assert_equal(found.model.state_dict(), net(0).state_dict())


def test_a_module_whose_state_dict_takes_no_arguments(tmp_path):
    class Wrapped(nn.Linear):
        def state_dict(self):
            return super().state_dict()

    hd.save({"model": (saved := Wrapped(2, 2))}, tmp_path)
    hd.load({"model": (found := Wrapped(2, 2))}, tmp_path)
    assert_equal(found.state_dict(), saved.state_dict())


def test_arrays_are_filled_where_they_lie(tmp_path):
    hd.save({"a": np.arange(6.0).reshape(2, 3), "b": np.ones(2)}, tmp_path)
    a, b = np.zeros((3, 2), np.float32).T, np.zeros(2)
    hd.load({"a": a, "b": b}, tmp_path)
    assert (a.tolist(), b.tolist()) == ([[0, 1, 2], [3, 4, 5]], [1, 1])


def test_an_open_checkpoint_a_part_of_it_and_bytes(tmp_path):
    hptio.save({"model": net(0), "step": 1}, path := tmp_path / "a.hpt")
    with hptio.open(path) as checkpoint:
        models = net(1), net(2), net(3)
        hd.load({"model": models[0]}, checkpoint)
        hd.load(models[1], checkpoint.tree["model"])
        hd.load({"model": models[2]}, path.read_bytes())
    for model in models:
        assert_equal(model.state_dict(), net(0).state_dict())
    with pytest.raises(TypeError, match="tensors in memory"):
        hd.load(net(1), net(0).state_dict())


def test_names_that_only_one_side_has(tmp_path):
    saved = dict(net(0).state_dict(), extra=torch.ones(1))
    del saved["2.bias"]
    hptio.save(saved, path := tmp_path / "a.hpt")
    assert hd.load(net(1), path, strict=False) == (["2.bias"], ["extra"])
    assert hptio.load_into(net(1), path, strict=False) == (["2.bias"], ["extra"])
    hptio.save(saved | net(0).state_dict(), path)
    for model in (net(1), nn.ReLU()):
        with pytest.raises(hptio.SchemaError, match=r"no rank has: .*'extra'"):
            hd.load(model, path)


def test_two_values_for_one_name_are_refused(tmp_path):
    hptio.save({"a.b": {"c": torch.ones(1)}, "a": {"b.c": torch.zeros(1)}}, tmp_path / "a.hpt")
    with pytest.raises(hptio.SchemaError, match="two values"):
        hd.load({"a.b.c": torch.empty(1)}, tmp_path / "a.hpt")


def test_a_target_that_is_its_own_base_is_patched(tmp_path):
    hptio.save(net(1), tmp_path / "delta.hpt", base=net(0))
    hd.load(model := net(0), tmp_path / "delta.hpt", base=model)
    assert_equal(model.state_dict(), net(1).state_dict())


def test_a_target_may_be_its_own_base_under_a_remap(tmp_path):
    state = {"a": torch.randn(4, 4), "b": torch.randn(4, 4)}
    tuned = {name: tensor * 1.001 for name, tensor in state.items()}
    hptio.save(tuned, path := tmp_path / "delta.hpt", base=state)
    rules = {
        "a": hptio.Map("b", rearrange="x y -> y x"),
        "b": hptio.Map("a", rearrange="x y -> y x"),
    }
    hd.load(state, path, base=state, remap=hptio.Remap(rules))
    assert torch.equal(state["a"], tuned["b"].T) and torch.equal(state["b"], tuned["a"].T)
    reader, planner = hd.StorageReader(path, base=state), hd.LoadPlanner(remap=hptio.Remap(rules))
    with pytest.raises(dcp.CheckpointException, match="base must be a checkpoint"):
        dcp.load(state, storage_reader=reader, planner=planner)


def test_torchs_own_load_cannot_give_memory_to_a_module(tmp_path):
    hd.save({"model": net(0)}, tmp_path)
    with pytest.raises(dcp.CheckpointException, match="to_empty"):
        reader, planner = hd.StorageReader(tmp_path), hd.LoadPlanner()
        dcp.load({"model": net(1, "meta")}, storage_reader=reader, planner=planner)


def load_modules(rank, folder):
    def layers(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))

    expected = layers(0).state_dict()
    hd.save(fully_shard(layers(0), mesh=mesh_of()), folder)
    hd.load(model := fully_shard(layers(1), mesh=mesh_of()), folder, direct=False, decode="host")
    assert_equal(model.state_dict(), expected)

    # Each stage of a pipeline has one layer, and between them they take all.
    stage = nn.ModuleDict({str(rank): layers(1)[rank]})
    assert hd.load(stage, folder) == ([], [])
    assert torch.equal(stage[str(rank)].weight, expected[f"{rank}.weight"])

    with pytest.raises(FileNotFoundError):
        hd.load(model, folder / "missing" if rank else folder)


def test_sharded_modules_and_the_stages_of_a_pipeline(tmp_path):
    run(load_modules, 2, tmp_path)


def test_a_broadcast_tensor_is_refused(tmp_path):
    hptio.save({"w": torch.arange(2.0)}, path := tmp_path / "a.hpt")
    with pytest.raises(hptio.SchemaError, match="broadcast"):
        hd.load({"w": torch.zeros(1).expand(2)}, path)
