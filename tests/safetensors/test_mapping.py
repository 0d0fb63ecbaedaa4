import enum
import json
from dataclasses import dataclass, field, make_dataclass, replace
from typing import Annotated

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from numpy.typing import NDArray

import hptio
from hptio import FromSafeTensors, Map, SchemaError
from tests.support import CountingFile, assert_same, bits, saved, weights


@dataclass
class Linear(FromSafeTensors):
    weight: np.ndarray
    bias: np.ndarray | None = None


@dataclass
class Norm:
    scale: np.ndarray


def model(**annotations):
    return make_dataclass("Model", annotations.items(), bases=(FromSafeTensors,))


def named(*names):
    return {name: weights((2, 6), seed=seed) for seed, name in enumerate(names)}


def exported(instance, tmp_path, *args):
    instance.to_safetensors(tmp_path / "out.safetensors", *args)
    return {
        name: bits(array)
        for name, array in safetensors.numpy.load_file(tmp_path / "out.safetensors").items()
    }


def assert_inverts(cls, tensors, tmp_path, path=""):
    instance = cls.from_safetensors(tensors, path, strict=True)
    assert exported(instance, tmp_path, path) == {
        name: bits(array) for name, array in tensors.items()
    }
    return instance


def test_names_lists_and_optional_fields(tmp_path):
    cls = model(
        layers=Annotated[list[Linear], Map("encoder.layer")],
        head=Linear | None,
        flat=Annotated[Norm, Map("")],
    )
    tensors = named(
        *(f"m.encoder.layer.{n}.weight" for n in range(12)), "m.encoder.layer.10.bias", "m.scale"
    )
    net = assert_inverts(cls, tensors, tmp_path, "m")
    assert_same(
        net.layers[10],
        Linear(tensors["m.encoder.layer.10.weight"], tensors["m.encoder.layer.10.bias"]),
    )
    assert len(net.layers) == 12 and net.head is net.layers[2].bias is None


def test_an_optional_struct_that_is_partly_there_is_an_error():
    with pytest.raises(SchemaError, match=r"'head\.weight' is missing"):
        model(head=Linear | None).from_safetensors(named("head.bias"))


def test_gaps(tmp_path):
    tensors = named("0.weight", "2.weight", "10.weight")
    assert list(
        assert_inverts(model(seq=Annotated[dict[int, Linear], Map("")]), tensors, tmp_path).seq
    ) == [0, 2, 10]
    items = assert_inverts(
        model(seq=Annotated[list[Linear | None], Map("")]), tensors, tmp_path
    ).seq
    assert [index for index, item in enumerate(items) if item] == [0, 2, 10]
    for annotation in (list[Linear], list[Linear] | None):
        with pytest.raises(SchemaError, match=r"'1' is missing.*dict\[int, T\]"):
            model(seq=Annotated[annotation, Map("")]).from_safetensors(tensors)


def test_dicts_tuples_and_unions(tmp_path):
    cls = model(
        heads=dict[str, Linear],
        rest=dict[str, np.ndarray],
        pair=tuple[Linear, Norm],
        mixed=list[Linear | Norm],
    )
    tensors = named(
        "heads.qa.weight",
        "rest.a.b",
        "pair.0.weight",
        "pair.1.scale",
        "mixed.0.scale",
        "mixed.1.weight",
    )
    net = assert_inverts(cls, tensors, tmp_path)
    assert (list(net.heads), list(net.rest), list(map(type, net.mixed))) == (
        ["qa"],
        ["a.b"],
        [Norm, Linear],
    )


@pytest.mark.parametrize(
    ("length", "message"), [(1, "expected 1 items"), (3, "'h.2.weight' is missing")]
)
def test_vec_len_is_exact(length, message):
    tensors = named("h.0.weight", "h.1.weight")
    assert len(model(h=Annotated[list[Linear], Map(vec_len=2)]).from_safetensors(tensors).h) == 2
    with pytest.raises(SchemaError, match=message):
        model(h=Annotated[list[Linear], Map(vec_len=length)]).from_safetensors(tensors)


@dataclass
class Chain(FromSafeTensors):
    weight: np.ndarray
    next: "Chain | None"
    extras: list[Linear] = field(default_factory=list)


def test_recursive_classes_end_with_the_names(tmp_path):
    chain = assert_inverts(Chain, named("weight", "next.weight"), tmp_path)
    assert chain.next.next is None and chain.extras == []


def test_constants_and_arms():
    block = model(
        weight=np.ndarray,
        stride=Annotated[
            int, Map(value=1), Map(path="layer*.0", value=2), Map(path="layer1.0", value=3)
        ],
        flag=Annotated[bool, Map(value=True)],
        nothing=Annotated[int | None, Map(value=None)],
    )
    net = model(layer1=list[block], layer2=list[block]).from_safetensors(
        named(*(f"layer{a}.{b}.weight" for a in "12" for b in "01"))
    )
    assert [each.stride for each in net.layer1 + net.layer2] == [3, 1, 2, 1]
    assert net.layer1[0].flag is True and net.layer1[0].nothing is None


@pytest.mark.parametrize(
    ("path", "message"), [("ab", r"several.*'a\*'.*'\*b'"), ("c", r"none.*'a\*'.*'\*b'")]
)
def test_arms_that_do_not_decide_are_listed(path, message):
    with pytest.raises(SchemaError, match=message):
        model(x=Annotated[int, Map(path="a*", value=1), Map(path="*b", value=2)]).from_safetensors(
            {}, path
        )


@pytest.mark.parametrize(
    "options",
    [
        {"value": None, "config": "a"},
        {"config": "a", "tensor_name": "b"},
        {"name": "a", "tensor_name": "b"},
        {"value": 1, "transpose": True},
        {"name": 3},
        {"tensor_name": ()},
        {"vec_len": -1},
        {"select": [0, 1]},
        {"select": np.s_[::0]},
        {"select": np.s_[:1.5]},
    ],
)
def test_a_bad_map_fails_where_it_is_written(options):
    with pytest.raises((TypeError, ValueError)):
        Map(**options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_lies_beside_the_link(tmp_path, encoding):
    act = enum.Enum("Act", {"GELU": "gelu"})
    cls = model(
        weight=np.ndarray,
        theta=Annotated[float, Map(config="rope.theta")],
        act=Annotated[act, Map(config="act")],
        labels=Annotated[dict[int, str], Map(config="id2label")],
        dtype=Annotated[torch.dtype, Map(config="dtype")],
    )
    config = {"rope": {"theta": 10000}, "act": "gelu", "id2label": {"0": "é"}, "dtype": "bfloat16"}
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/config.json").write_text(json.dumps(config, ensure_ascii=False), encoding)
    hptio.save(named("weight"), tmp_path / "blob", format="safetensors")
    (tmp_path / "snapshot/model.safetensors").symlink_to(tmp_path / "blob")
    expected = cls(named("weight")["weight"], 10000.0, act.GELU, {0: "é"}, torch.bfloat16)
    assert_same(cls.from_safetensors(tmp_path / "snapshot"), expected)
    assert_same(cls.from_safetensors(tmp_path / "snapshot/model.safetensors"), expected)
    assert_same(cls.from_safetensors(tmp_path / "blob", config=config), expected)
    with pytest.raises(SchemaError, match="pass config="):
        cls.from_safetensors(tmp_path / "blob")
    with pytest.raises(SchemaError, match=r"(?s)no key 'rope\.theta'.*'act': expected Act"):
        cls.from_safetensors(tmp_path / "blob", config=config | {"rope": 1, "act": "relu"})


@pytest.mark.parametrize("names", [["wte"], ["wte", "head"]])
def test_alternative_names_and_ties(tmp_path, names):
    cls = model(head=Annotated[np.ndarray, Map(tensor_name=("head", "wte"))], wte=np.ndarray)
    net = assert_inverts(cls, named(*names), tmp_path)
    assert (net.head is net.wte) == (len(names) == 1)


def fused(*selections, transpose=False):
    return model(
        **{
            f"part{n}": Annotated[np.ndarray, Map("qkv", select=s, transpose=transpose)]
            for n, s in enumerate(selections)
        }
    )


@pytest.mark.parametrize(
    "selections",
    [
        np.s_[(..., slice(2)), (..., slice(2, 4)), (..., slice(4, 6))],
        [np.s_[:, :2], np.s_[:, 2:-2], np.s_[:, -2:]],
        [np.s_[..., ::2], np.s_[..., 1::2]],
        [0, 1, -1],
        [np.s_[:2], np.s_[1:]],
        [np.s_[::-1]],
        [np.s_[None, :1], np.s_[None, 1:]],
        [np.s_[:, :, :3], np.s_[:1, :, 3:], np.s_[1:, :, 3:]],
    ],
    ids=str,
)
@pytest.mark.parametrize("transpose", [False, True])
def test_selections_and_their_inverse(tmp_path, selections, transpose):
    tensors = {"qkv": weights((3, 6, 6))}
    net = assert_inverts(fused(*selections, transpose=transpose), tensors, tmp_path)
    for part, selection in zip(vars(net).values(), selections, strict=True):
        assert_same(part, tensors["qkv"][selection].swapaxes(-1, -2 if transpose else -1))
    fresh = type(net)(*(part.copy() for part in vars(net).values()))
    assert exported(fresh, tmp_path) == {"qkv": bits(tensors["qkv"])}


@pytest.mark.parametrize(
    "selections",
    [
        [np.s_[:, :2], np.s_[:, 4:]],
        [np.s_[:, :2], np.s_[:, 2:4]],
        [np.s_[:, :4]],
        [np.s_[:, 2:]],
        [np.s_[:, ::2]],
    ],
    ids=str,
)
def test_selections_that_leave_a_gap_are_refused(tmp_path, selections):
    with pytest.raises(SchemaError, match="gap"):
        exported(fused(*selections).from_safetensors(named("qkv")), tmp_path)
    assert not list(tmp_path.iterdir())


def test_fields_that_disagree_are_refused(tmp_path):
    net = model(a=np.ndarray, b=Annotated[np.ndarray, Map("a")]).from_safetensors(named("a"))
    with pytest.raises(SchemaError, match="different values"):
        exported(replace(net, b=net.b + 1), tmp_path)


@given(
    basic_indices((3, 900, 1000), min_dims=2, allow_newaxis=True).filter(
        lambda index: np.empty((3, 900, 1000), bool)[index].size
    ),
    st.booleans(),
)
def test_any_selection_of_a_large_tensor(index, transpose):
    whole = np.arange(2_700_000, dtype=np.int32).reshape(3, 900, 1000)
    part = fused(index, transpose=transpose).from_safetensors({"qkv": whole}).part0
    assert_same(part, whole[index].swapaxes(-1, -2 if transpose else -1))


def test_every_kind_of_source(tmp_path):
    tensors = {"fc.weight": weights((2, 3), "bfloat16"), "fc.bias": np.asarray(weights(()))}
    file = tmp_path / "model.safetensors"
    hptio.save(tensors, file)
    nested = saved({"fc": {"weight": tensors["fc.weight"], "bias": tensors["fc.bias"]}})
    with (
        safetensors.safe_open(file, "np") as numpy,
        safetensors.safe_open(file, "pt") as pt,
        hptio.open(file) as opened,
    ):
        for source in (file, str(tmp_path), file.read_bytes(), nested, tensors, numpy, pt, opened):
            linear = Linear.from_safetensors(source, "fc")
            assert_same(linear, Linear(*tensors.values()))
            assert not np.shares_memory(linear.weight, tensors["fc.weight"])
        assert opened["fc.bias"].read() == tensors["fc.bias"]


@pytest.mark.network
@pytest.mark.parametrize("suffix", ["", "@main", "/model.safetensors", "@main/model.safetensors"])
def test_the_hub_as_a_source(suffix):
    cls = model(fc=Linear, classes=Annotated[int, Map(config="num_classes")])
    net = cls.from_safetensors(f"hf://timm/resnet18.a1_in1k{suffix}")
    assert net.fc.weight.shape == (net.classes, 512)


def test_missing_tensors_come_with_advice():
    cls = model(h=list[Linear], norm=Norm)
    with pytest.raises(
        SchemaError,
        match=r"(?s)'h\.1\.weight' is missing; the nearest is 'h\.1\.wieght'.*'norm\.gamma'",
    ):
        cls.from_safetensors(named("h.0.weight", "h.1.wieght", "norm.gamma", "other.thing"))
    with pytest.raises(SchemaError, match="hint: path='transformer'"):
        cls.from_safetensors(named("transformer.h.0.weight", "transformer.norm.scale"))
    with pytest.raises(SchemaError, match="hint: path=''"):
        cls.from_safetensors(named("h.0.weight", "norm.scale"), "model")
    with pytest.raises(SchemaError, match="hint: path='a'"):
        model(x=Linear | None).from_safetensors(named("a.x.weight"))


def test_strict_lists_unused_tensors():
    tensors = named("weight", "mask.0", "mask.1", "stray")
    with pytest.raises(SchemaError, match=r"fit Linear:\n  'stray' is unused$"):
        Linear.from_safetensors(tensors, strict=True, ignore=["mask.*"])
    assert Linear.from_safetensors(tensors).bias is None


def test_a_dtype_is_never_reinterpreted():
    with pytest.raises(SchemaError, match="expected int32 elements, found float32"):
        model(x=NDArray[np.int32]).from_safetensors(named("x"))


def test_only_mapped_tensors_are_read_and_only_once():
    file = CountingFile(saved({"a": weights(100_000), "b": weights(100_000)}, format="safetensors"))
    net = model(a=np.ndarray, again=Annotated[np.ndarray, Map("a")]).from_safetensors(file)
    assert net.a is net.again and file.bytes_read() < 402_000


def test_a_containers_transpose_reaches_items_with_names(tmp_path):
    cls = model(h=Annotated[list[Annotated[np.ndarray, Map("weight")]], Map(transpose=True)])
    assert assert_inverts(cls, named("h.0.weight"), tmp_path).h[0].shape == (6, 2)


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (dict[int, Linear], "'01' is not a plain number"),
        (Annotated[Linear, Map("a")] | Annotated[Norm, Map("b")], "whole union"),
        (Annotated[np.ndarray, Map("h.1.weight", select=np.s_[:, 6:12])], "selects nothing"),
    ],
)
def test_what_would_be_dropped_is_refused(annotation, message):
    with pytest.raises(SchemaError, match=message):
        model(h=annotation).from_safetensors(named("h.01.weight", "h.1.weight"))


def test_plain_fields_go_into_the_metadata(tmp_path):
    @dataclass
    class Net(FromSafeTensors):
        scale: np.ndarray | None = None
        step: int = 0
        limit: int | None = 5
        sizes: tuple[int, ...] = (1,)

    assert exported(Net(np.float32(2)), tmp_path) == {"scale": bits(np.float32(2))}
    for net in (Net(step=7, limit=None, sizes=()), Net(sizes=(2, 3))):
        net.to_safetensors(path := tmp_path / "a.safetensors", "model")
        assert Net.from_safetensors(path, "model") == net
        hptio.save(net, path)
        assert Net.from_safetensors(path) == net


def test_mapped_loads_from_one_checkpoint_are_independent(path):
    hptio.save(named("weight"), path, compress="none")
    with hptio.open(path) as checkpoint:
        Linear.from_safetensors(checkpoint, mmap=True).weight[:] = 9
        assert_same(
            Linear.from_safetensors(checkpoint, mmap=True).weight, named("weight")["weight"]
        )


def test_a_whole_number_in_a_config_may_have_a_point():
    cls = model(n=Annotated[int, Map(config="n")])
    assert_same(cls.from_safetensors({}, config={"n": 2048.0}).n, 2048)
    with pytest.raises(SchemaError, match="expected int"):
        cls.from_safetensors({}, config={"n": 0.5})


def test_map_does_not_affect_save():
    net = model(a=Annotated[np.ndarray, Map("b", transpose=True)], n=Annotated[int, Map(value=1)])(
        weights((2, 3)), 5
    )
    assert_same(hptio.load(saved(net)), vars(net))
