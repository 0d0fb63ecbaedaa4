"""Classes whose constructors do work: the loaded object equals the saved one, or is refused."""

import pathlib
from dataclasses import dataclass, field
from typing import Annotated, Any

import attrs
import numpy as np
import pydantic
import pytest
import torch

import hptio
from hptio import SchemaError, Skip
from tests.support import round_trip, saved


def with_post_init(work, annotation=np.ndarray):
    @dataclass
    class Net:
        w: annotation
        __post_init__ = work

    return Net


@pytest.mark.parametrize(
    ("value", "work"),
    [
        (lambda: np.ones(3), lambda self: np.multiply(self.w, 2, out=self.w)),
        (lambda: torch.ones(3), lambda self: self.w.data.mul_(2)),
        (lambda: [1], lambda self: self.w.append(2)),
        (lambda: {"a": np.ones(1)}, lambda self: np.negative(self.w["a"], out=self.w["a"])),
    ],
)
def test_a_change_in_place_is_refused(value, work):
    cls = with_post_init(work, Any)
    with pytest.raises(SchemaError, match="changes 'w' in place"):
        round_trip(cls(value()), cls)


@pytest.mark.parametrize("format", ["hpt", "safetensors", "npz", "torch"])
def test_work_that_changes_nothing_twice_may_derive_values(format):
    @dataclass
    class Net:
        w: np.ndarray

        def __post_init__(self):
            self.w = self.w.astype(np.float32)
            np.clip(self.w, 0, 1, out=self.w)
            self.total = float(self.w.sum())

    assert round_trip(Net(np.array([3, 0.5])), Net, format=format).total == 1.5


def test_a_rebound_field_is_restored_if_the_file_says_that_it_was_constructed():
    cls = with_post_init(lambda self: setattr(self, "w", self.w * 2))
    for format in ("hpt", "safetensors"):
        assert round_trip(cls(np.ones(1)), cls, format=format).w == 2
    assert round_trip({"w": np.ones(1)}, cls).w == 2
    for format in ("npz", "torch"):
        with pytest.raises(SchemaError, match="does not say whether that has been done"):
            round_trip(cls(np.ones(1)), cls, format=format)


def test_a_value_derived_from_one_that_is_set_anew_is_refused():
    @dataclass
    class Rebound:
        w: np.ndarray
        total: Annotated[float, Skip()] = field(init=False)

        def __post_init__(self):
            self.w = self.w * 2
            self.total = float(self.w.sum())

    @dataclass
    class Drawn:
        w: np.ndarray = field(init=False)

        def __post_init__(self):
            self.w = np.zeros(2)
            self.total = float(self.w.sum())

    (drawn := Drawn()).w += 1
    for net in (Rebound(np.ones(2)), drawn):
        with pytest.raises(SchemaError, match="replaces 'w', so 'total' might not agree"):
            round_trip(net, type(net))


def test_the_constructor_fills_in_none_and_converts_plain_values_back():
    @dataclass
    class Config:
        heads: int
        root: Any
        kv_heads: int | None = None

    old = saved(Config(4, "a"))

    @dataclass
    class Config:
        heads: int
        root: Any
        kv_heads: int | None = None

        def __post_init__(self):
            self.kv_heads, self.root = self.kv_heads or self.heads, pathlib.Path(self.root)

    assert hptio.load(old, Config) == Config(4, "a")


def test_validators_do_not_convert_twice():
    class Model(pydantic.BaseModel):
        rate: Annotated[float, pydantic.AfterValidator(lambda x: x / 100)]

    assert round_trip(Model(rate=50), Model).rate == 0.5


@pytest.mark.parametrize("decorate", [attrs.define, attrs.frozen, attrs.define(slots=False)])
def test_attrs_classes(decorate):
    @decorate
    class Layer(hptio.Savable):
        w: np.ndarray = attrs.field(converter=lambda x: x * 2)
        _secret: int = attrs.field(default=1, validator=attrs.validators.gt(0))
        names: list[str] = attrs.Factory(list)

    @decorate
    class Gated(Layer):
        gate: float = 0.0

    loaded = round_trip([Gated(np.ones(1), secret=3, gate=0.5)], list[Layer])[0]
    assert (type(loaded), attrs.astuple(loaded)) == (Gated, (2, 3, [], 0.5))
    assert Layer.read_meta(saved({"w": np.ones(1)})).names == []
    assert hptio.load(saved(loaded), Gated(np.zeros(1))).w == 2
    hptio.load_into(target := Gated(np.zeros(1)), saved(loaded))
    assert attrs.astuple(target) == attrs.astuple(loaded)
    with pytest.raises(ValueError, match="must be > 0"):
        Layer.load(saved({"w": np.ones(1), "_secret": -1}))


def test_to_safetensors_refuses_what_from_safetensors_would_change_again(tmp_path):
    @dataclass
    class Net(hptio.FromSafeTensors):
        w: np.ndarray

        def __post_init__(self):
            self.w = self.w.T

    net = Net.from_safetensors({"w": np.ones((2, 3))})
    with pytest.raises(SchemaError, match="'w': its constructor would change it again"):
        net.to_safetensors(tmp_path / "a.safetensors")
    for format in ("hpt", "safetensors"):
        assert Net.from_safetensors(saved(net, format=format)).w.shape == (3, 2)


def test_to_safetensors_knows_the_fused_shape_after_its_parts_are_replaced(tmp_path):
    @dataclass
    class Net(hptio.FromSafeTensors):
        q: Annotated[np.ndarray, hptio.Map("qk", select=np.s_[:2])]

    net = Net.from_safetensors({"qk": np.ones(4)})
    net.q = net.q * 2
    with pytest.raises(SchemaError, match="leave a gap"):
        net.to_safetensors(tmp_path / "a.safetensors")
