from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar

import numpy as np
import pytest

from hptio import Compress, FromSafeTensors, Map, Savable, SchemaError
from tests.support import assert_same, round_trip, saved, weights

if TYPE_CHECKING:
    from decimal import Decimal


@dataclass
class Outer(Savable, FromSafeTensors):
    @dataclass
    class Nested:
        weight: Annotated[np.ndarray, Compress("gzip"), Map("w")] | None

    unresolved: ClassVar[Decimal]
    nested: Nested
    later: Later | None = None


@dataclass
class Later:
    list: list[np.ndarray] | None = None


def test_forward_and_nested_names():
    outer = Outer.from_safetensors({"nested.w": weights(2), "later.list.0": weights(3)})
    assert_same(round_trip(outer, Outer), Outer(Outer.Nested(weights(2)), Later([weights(3)])))
    assert Outer.read_meta(saved(outer)).nested.weight.algo == "gzip"


@pytest.mark.parametrize("slots", [False, True])
def test_local_classes(slots):
    @dataclass
    class Leaf:
        weight: np.ndarray

    @dataclass
    class Branch:
        leaves: list[Leaf]

    @dataclass(slots=slots)
    class Root(Savable):
        branch: Branch
        next: Root | None

    root = Root(Branch([Leaf(weights(2))]), Root(Branch([]), None))
    assert_same(round_trip(root, Root), root)


def test_a_name_that_exists_only_for_type_checkers():
    @dataclass
    class Price(Savable):
        amount: Decimal

    with pytest.raises(SchemaError, match=r"Price\.amount.*TYPE_CHECKING"):
        saved(Price(1))
