"""Tensors that share memory, against the library."""

import pytest
import safetensors.torch as theirs
import torch

import hptio
import hptio.safetensors
from tests.safetensors.test_drop_in import assert_alike


@pytest.fixture
def ours():
    return pytest.importorskip("hptio.safetensors.torch", exc_type=ModuleNotFoundError)


VIEWS = {
    "apart": lambda w: {"a": w, "b": w.clone()},
    "tied": lambda w: {"z": w, "b": w, "c": w + 1},
    "tied thrice": lambda w: {"z": w, "b": w, "m": w.view(-1)},
    "two ties": lambda w: {"a": w, "b": (v := w + 1), "c": w, "d": v},
    "a part": lambda w: {"a": w[1:3], "z": w},
    "overlapping parts": lambda w: {"a": w[:3], "b": w[1:]},
    "transposed": lambda w: {"a": w.T},
    "empty": lambda w: {"a": (v := torch.zeros(0)), "b": v},
    "renamed": lambda w: {"q": w},
}


def model(kind, seed=0):
    module = torch.nn.Module()
    for name, view in VIEWS[kind](torch.arange(16.0).reshape(4, 4) + 100 * seed).items():
        module.register_buffer(name, view)
    return module


def outcome(call, *args, **options):
    try:
        return call(*args, **options)
    except Exception as error:
        return type(error)


def contents(path):
    with hptio.safetensors.safe_open(path, "pt") as file:
        return file.metadata(), [(k, v.tolist()) for k, v in file.get_tensors().items()]


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("options", [{}, {"force_contiguous": False}, {"metadata": {"z": "mine"}}])
@pytest.mark.parametrize("name", ["ours.safetensors", "ours.hpt"])
def test_save_model_keeps_what_the_library_keeps(ours, kind, options, name, tmp_path):
    found = outcome(ours.save_model, model(kind), tmp_path / name, **options)
    options = {k: dict(v) if isinstance(v, dict) else v for k, v in options.items()}
    assert found == outcome(theirs.save_model, model(kind), tmp_path / "theirs", **options)
    if found is None:
        assert contents(tmp_path / name) == contents(tmp_path / "theirs")
    else:
        assert not (tmp_path / name).exists()


@pytest.mark.parametrize("kind", VIEWS)
def test_save_refuses_what_the_library_refuses(ours, kind):
    state = model(kind).state_dict()
    assert outcome(ours.save, state) == outcome(theirs.save, state)


@pytest.mark.parametrize("kind", VIEWS)
@pytest.mark.parametrize("strict", [True, False])
def test_load_model_reports_and_fills_as_the_library_does(ours, kind, strict, tmp_path):
    state = {k: v.clone().contiguous() for k, v in model(kind, seed=1).state_dict().items()}
    files = [state, {**state, "extra": torch.ones(1)}, *({k: v} for k, v in state.items())]
    for tensors in files:
        theirs.save_file(tensors, original := tmp_path / "model.safetensors")
        hptio.pack(original, tmp_path / "packed.safetensors.hpt", force=True)
        found, expected = model(kind), model(kind)
        assert outcome(ours.load_model, found, tmp_path / "packed.safetensors", strict) == outcome(
            theirs.load_model, expected, original, strict
        )
        assert_alike(found.state_dict(), expected.state_dict())


def test_a_strict_load_names_the_keys_as_the_library_does(ours, tmp_path):
    ours.save_model(model("renamed"), path := tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError) as found:
        ours.load_model(model("apart"), path)
    with pytest.raises(RuntimeError) as expected:
        theirs.load_model(model("apart"), path)
    assert str(found.value) == str(expected.value)


def test_views_that_the_library_cannot_save_come_back(ours, path):
    def built(seed):
        torch.manual_seed(seed)
        module, (w, v) = torch.nn.Module(), (torch.randn(4, 4), torch.randn(6))
        views = {"w": w, "t": w.T, "first": w[0], "last": w[3], "left": v[:3], "right": v[3:]}
        for name, view in views.items():
            module.register_buffer(name, view)
        return module

    ours.save_model(built(0), path)
    found = built(1)
    assert ours.load_model(found, path) == (set(), [])
    assert_alike(found.state_dict(), built(0).state_dict())


@pytest.mark.parametrize("name", ["model.hpt", "model.pt", "model.safetensors"])
def test_no_two_results_share_memory(ours, name, tmp_path):
    w = torch.arange(16.0)
    tensors = {"a": w, "b": w, "c": w[4:], "d": w.clone()}
    (torch.save if name == "model.pt" else hptio.save)(tensors, tmp_path / name)
    file = hptio.safetensors.safe_open(tmp_path / name, "pt")
    results = [*ours.load_file(tmp_path / name).items()]
    results += [(key, file.get_tensor(key)) for key in file.keys() * 2]
    for _, tensor in results:
        tensor += 1
    assert all(torch.equal(tensor, tensors[key] + 1) for key, tensor in results)
    assert_alike(ours.load_file(tmp_path / name), tensors)


@pytest.mark.parametrize("value", [[1.0], "sparse"])
def test_what_is_no_dense_tensor_is_refused_as_by_the_library(ours, value):
    tensors = {"w": torch.eye(2).to_sparse() if value == "sparse" else value}
    assert outcome(ours.save, tensors) is outcome(theirs.save, tensors) is ValueError


def test_tensors_and_slices_go_to_the_device(ours, path):
    ours.save_file({"w": torch.ones(4, 2)}, path)
    file = hptio.safetensors.safe_open(path, "pt", "meta")
    part = file.get_slice("w")
    results = [ours.load_file(path, "meta")["w"], file.get_tensor("w"), part[1:], part[[0, 2]]]
    assert [(each.device.type, len(each)) for each in results] == [
        ("meta", rows) for rows in (4, 4, 3, 2)
    ]
