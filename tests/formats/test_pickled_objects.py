"""Modules, other objects and odd tensors in a pickle, judged by what torch itself makes of them."""

import argparse
import collections
import copy
import dataclasses
import enum
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import hptio
from hptio import FormatError, HptioWarning
from hptio.checkpoint.tree import dotted
from tests.support import assert_same, bits, noise
from tests.support.foreign import torch_bytes
from tests.support.tensors import assert_same_state
from tests.support.writers import script_bytes

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|beta|prototype|Sparse invariant)")
Pair = collections.namedtuple("Pair", "first second")


def omitted(data):
    """The names of the weights that a conversion would have to exclude."""
    with warnings.catch_warnings(action="ignore"), hptio.open(data) as checkpoint:
        return list(map(dotted, checkpoint.omitted))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU())
        self.again, self.absent = self.body[0], None
        self.register_buffer("anchors", torch.randn(4))
        self.register_buffer("grid", torch.randn(4), persistent=False)
        self.strides, self.names = [torch.randn(4)], {"0": "cat"}

    def forward(self, x):
        return self.body(x) * self.anchors + self.grid + self.strides[0]


def tiny_gpt2():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, n_positions=4)
    return transformers.GPT2LMHeadModel(config).eval()


MODELS = {
    "recurrent": lambda: nn.LSTM(2, 3, 2),
    "lists": lambda: nn.ModuleDict({"a": nn.ParameterList([torch.ones(2)]), "b": None}),
    "parallel": lambda: nn.DataParallel(nn.Conv2d(1, 2, 3).half()),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 4),
    "fx": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))),
    "gpt2": tiny_gpt2,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_module_gives_its_state_dict(make):
    model = make()
    for data in torch_bytes(model), pickle.dumps(model):
        assert_same_state(hptio.load(data), model.state_dict())


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_outside_the_state_dict_are_reported(protocol, is_zip):
    model = Detector()
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip}
    if protocol == 0 and not is_zip:  # torch cannot load such a file either.
        options["pickle_protocol"] = 1
    data = torch_bytes({"model": model, "ema": copy.deepcopy(model), "epoch": 3}, **options)
    with pytest.warns(HptioWarning, match=r"'model.strides' \(not in the state_dict.*'model.grid"):
        loaded = hptio.load(data)
    assert_same_state(loaded["model"], model.state_dict())
    assert loaded["model"]["again.weight"] is loaded["model"]["body.0.weight"]
    assert loaded["ema"]["anchors"] is not loaded["model"]["anchors"]
    assert loaded["epoch"] == 3 and not omitted(data)


def test_a_model_computes_the_same_after_the_way_out_of_pickle(tmp_path):
    model, tokens = tiny_gpt2(), torch.tensor([[1, 5, 2]])
    torch.save({"model": model}, tmp_path / "whole.pt")
    hptio.convert(tmp_path / "whole.pt", tmp_path / "model.safetensors", subtree="model")
    model.config.save_pretrained(tmp_path)
    assert type(model).from_pretrained(tmp_path)(tokens).logits.equal(model(tokens).logits)


def test_a_parameter_that_no_module_registers_counts_as_lost():
    student = nn.Linear(1, 1)
    student.teacher, student.own = [nn.Linear(1, 1)], [student.weight]
    assert omitted(torch_bytes({"a": student, "b": student})) == ["a.teacher", "b.*"]


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__.update(items, extra=1)


class Listed(list):
    pass


class Versioned(collections.OrderedDict):
    pass


class Frozen:
    def __reduce__(self):
        return Frozen, ({"kernel": np.ones(2)},)


class Packed:
    def __getstate__(self):
        return 1, np.ones(2)


@dataclasses.dataclass(slots=True)
class Slotted:
    mean: np.ndarray


class Holder(argparse.Namespace):
    pass


class Colour(enum.Enum):
    red = "r"


@pytest.mark.parametrize("protocol", range(6))
def test_objects_give_their_fields(protocol):
    x = np.ones(2)
    cases = [
        (Holder(lr=0.5, inner=Holder(w=x)), {"lr": 0.5, "inner": {"w": x}}),
        (AttributeDict(w=x), {"w": x, "extra": 1}),
        (Listed([x, 1]), [x, 1]),
        (Pair(x, 2), (x, 2)),
        (Frozen(), {"kernel": x}),
        (Packed(), (1, x)),
        ({Colour.red: x}, {"r": x}),
        (Holder(), {}),
        (np.array([[x, None], [1, "a"]], object), [[x, None], [1, "a"]]),
        (np.ma.array(x, mask=[0, 1]), {"data": x, "mask": np.array([False, True])}),
    ]
    if protocol >= 2:
        cases += [(Slotted(x), {"mean": x}), (io.BytesIO(b"\xffscales"), b"\xffscales")]
    objects, expected = zip(*cases, strict=True)
    assert_same(hptio.load(torch_bytes(objects, pickle_protocol=protocol)), expected)


def test_a_subclass_of_a_state_dict_keeps_its_versions():
    state = Versioned(w=torch.ones(1))
    state._metadata = {"": {"version": 2}}
    loaded = hptio.load(torch_bytes(state))
    assert list(loaded) == ["w"] and loaded._metadata == state._metadata


def test_cycles_among_objects_cost_nothing():
    trainer = Holder(w=np.ones(2), callbacks=[])
    trainer.callbacks.append(Holder(trainer=trainer, peers=trainer.callbacks, n=1))
    expected = {"w": np.ones(2), "callbacks": [{"n": 1}]}
    assert_same(hptio.load(torch_bytes({"a": trainer})), {"a": expected})


def test_no_graph_of_objects_keeps_a_file_from_opening():
    chain, doubling = argparse.Namespace(w=np.ones(1)), argparse.Namespace(w=np.ones(1))
    for _ in range(70):
        chain = argparse.Namespace(next=chain)
    for _ in range(40):
        doubling = argparse.Namespace(left=doubling, right=doubling)
    with pytest.warns(HptioWarning, match="nested too deeply"):
        assert hptio.open(data := torch_bytes({"chain": chain, "n": 1})).root["n"] == 1
    assert omitted(data) == ["chain" + ".next" * 62 + ".<key>"]
    with pytest.warns(HptioWarning, match="repeated too often"):
        assert hptio.open(torch_bytes({"graph": doubling, "n": 1})).root["n"] == 1


def make_adapter(*arguments):
    raise AssertionError("called")


class Opaque:
    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return make_adapter, self.arguments


def test_what_is_left_out_counts_as_weights_only_if_it_holds_some_of_its_own():
    kept, scaled = torch.ones(2), torch.ones(2)
    scaled.scale = torch.ones(1)
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(1)).backward()
    optimizer.step()
    state = {
        "function": print,
        "alias": Opaque(kept, kept[:1], "text"),
        "kept": kept,
        "tensor": Opaque([torch.ones(1)]),
        "array": Opaque(np.ones(1)),
        "texts": np.array(["a"]),
        "records": np.zeros(2, "i4,f4"),
        "meta": nn.Parameter(torch.ones(2, device="meta")),
        "scaled": scaled,
        "optimizer": optimizer,
    }
    lost = ["tensor", "array", "records", "meta", "scaled", "optimizer.state.<key>"]
    assert omitted(torch_bytes(state)) == lost


@pytest.mark.parametrize("dtype", ["qint8", "quint8", "qint32"])
def test_quantised_tensors_keep_their_integers_and_scales(dtype):
    values, dtype = torch.randn(3, 4), getattr(torch, dtype)
    whole = torch.quantize_per_tensor(values, 0.1, 3, dtype).T
    scales, zeros = torch.rand(4).double() + 0.1, torch.arange(4)
    by_channel = torch.quantize_per_channel(values, scales, zeros, 1, dtype)
    loaded = hptio.load(torch_bytes([whole, by_channel]))
    for parts, tensor in zip(loaded, (whole, by_channel), strict=True):
        assert parts["int_repr"].dtype == tensor.int_repr().dtype
        assert parts["int_repr"].equal(tensor.int_repr())
        found = (parts["int_repr"] - parts["zero_point"].double()) * parts["scale"]
        torch.testing.assert_close(found.float(), tensor.dequantize())
    assert loaded[1]["axis"] == 1


def test_packed_quantised_integers_keep_their_bytes():
    tensor = torch.quantize_per_tensor(torch.rand(2, 4), 0.1, 0, torch.quint4x2)
    parts = hptio.load(torch_bytes(tensor))
    assert parts["int_repr"].equal(tensor.int_repr().flatten())
    assert (parts["size"].tolist(), parts["bits"]) == ([2, 4], 4)


@pytest.mark.filterwarnings("ignore:.*torch.qint8:hptio.HptioWarning")
@pytest.mark.parametrize("save", [torch_bytes, script_bytes, lambda m: torch_bytes(m.state_dict())])
def test_a_quantised_model_keeps_its_packed_weights(save):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 4)))
    with hptio.open(save(model)) as found:
        packed = "0._packed_params._packed_params"
        assert found[f"{packed}.0.int_repr"].read().equal(model[0].weight().int_repr())
        assert found[f"{packed}.1"].read().equal(model[0].bias())
        assert found["0.scale"].read().equal(model.state_dict()["0.scale"]) and not found.omitted


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors_keep_their_parts(layout):
    dense, layout_ = torch.randn(4, 6).triu(), getattr(torch, f"sparse_{layout}")
    sparse = dense.to_sparse(layout=layout_, blocksize=(2, 2) if "b" in layout else None)
    parts = hptio.load(torch_bytes(sparse))
    size = parts.pop("size").tolist()
    assert getattr(torch, f"sparse_{layout}_tensor")(**parts, size=size).to_dense().equal(dense)


def test_nested_tensors_and_bare_storages_keep_their_values():
    rows = [torch.randn(2), torch.randn(3)]
    nested, storage = hptio.load(torch_bytes([torch.nested.nested_tensor(rows), rows[0].storage()]))
    assert nested["buffer"].equal(torch.cat(rows)) and nested["sizes"].tolist() == [[2], [3]]
    assert storage.equal(rows[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_from_a_tpu_get_their_dtype_back(dtype):
    values = torch.randn(5).to(dtype)

    class OnTpu:
        def __reduce__(self):
            arguments = values.float().numpy(), dtype, "cpu", False
            return torch._utils._rebuild_device_tensor_from_numpy, arguments

    data = torch_bytes({"w": OnTpu()})
    assert_same_state(hptio.load(data), torch.load(io.BytesIO(data), weights_only=False))


def test_a_dtensor_is_read_only_if_this_rank_has_all_of_it():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    local = torch.randn(2, 3)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh, kinds = init_device_mesh("cpu", (2,)), (Replicate(), Shard(0), Partial())
        data = torch_bytes([DTensor.from_local(local.clone(), mesh, [kind]) for kind in kinds])
    finally:
        torch.distributed.destroy_process_group()
    with pytest.warns(HptioWarning, match="one rank's part of a DTensor"):
        assert hptio.load(data, allow="drop")[0].equal(local)
    assert omitted(data) == ["1", "2"]


@pytest.mark.parametrize("protocol", range(6))
def test_long_arrays_of_a_plain_pickle_in_every_order(protocol):
    array = noise((3, 200, 150), "float32")
    views = [
        array,
        array.T,
        array.transpose(1, 0, 2),
        array.astype(">f4"),
        array[:, ::2],
        "é" * 999,
    ]
    loaded = hptio.load(pickle.dumps({"views": views}, protocol))["views"]
    assert list(map(bits, loaded)) == list(map(bits, views))


def test_a_plain_pickle_keeps_its_arrays_in_the_file(monkeypatch):
    from hptio.runtime import limits

    monkeypatch.setattr(limits, "INDEX_BYTES", limits.INDEX_BYTES._replace(most=2000))
    state = {"array": noise((9999,), "float16"), "tensor": torch.ones(9999)}
    for protocol in 2, 4:
        loaded = hptio.load(pickle.dumps(state, protocol))
        assert bits(loaded["array"]) == bits(state["array"]) and loaded["tensor"].sum() == 9999
    with pytest.raises(hptio.LimitError):
        hptio.load(pickle.dumps(state | {"text": "x" * 9999}))


def test_jax_arrays_and_several_pickles_in_a_row():
    import jax.numpy as jnp

    array = jnp.arange(900, dtype=jnp.bfloat16)
    first, second = hptio.load(pickle.dumps({"w": array}) + pickle.dumps(np.ones(2)))
    assert bits(first["w"]) == bits(array) and second.tolist() == [1, 1]


def test_pickles_that_are_no_checkpoints_are_explained(tmp_path):
    with pytest.raises(FormatError, match="holds no arrays"):
        hptio.load(pickle.dumps({"epoch": 3}))
    with pytest.raises(FormatError, match="stored apart"):
        hptio.load(pickle.dumps(np.ones(3), 5, buffer_callback=lambda buffer: None))
    with pytest.raises(FormatError, match="joblib"):
        hptio.load(b"\x80\2cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81")
    with pytest.raises(FormatError, match=r"one object \(.*make_adapter"):
        hptio.load(torch_bytes(Opaque(torch.ones(1))))
    legacy = torch_bytes(torch.ones(1), _use_new_zipfile_serialization=False)
    with pytest.raises(FormatError, match="several torch files"):
        hptio.load(legacy * 2)


@pytest.mark.parametrize("make", [Detector, MODELS["recurrent"], MODELS["encoder"]])
def test_a_scripted_module_gives_the_state_dict_that_torch_loads(make):
    data = script_bytes(make())
    with warnings.catch_warnings(action="ignore"):
        assert_same_state(hptio.load(data), torch.jit.load(io.BytesIO(data)).state_dict())
    assert hptio.verify(script_bytes(nn.Linear(1, 1))).format == "torchscript" and not omitted(data)


def test_traced_and_frozen_modules_keep_the_weights_that_became_constants():
    layer, shift = nn.Linear(2, 3).eval(), torch.randn(3)
    frozen = hptio.load(script_bytes(torch.jit.freeze(torch.jit.script(layer))))
    assert_same_state(frozen, {"CONSTANTS.c0": layer.weight, "CONSTANTS.c1": layer.bias})
    traced = hptio.load(script_bytes(torch.jit.trace(lambda x: x + shift, torch.ones(3))))
    assert_same_state(traced, {"CONSTANTS.c0": shift})
