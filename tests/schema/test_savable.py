"""Every kind of field, and every form of class."""

import abc
import enum
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, make_dataclass
from fractions import Fraction
from pathlib import Path
from typing import (
    Annotated,
    Any,
    ClassVar,
    Final,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    Optional,
    TypedDict,
    TypeVar,
)

import jax
import numpy as np
import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.typing import NDArray
from typing_extensions import TypeAliasType

import hptio
from hptio import DType, HptioWarning, Load, Savable, Save, SchemaError, Skip, Tensor, TensorMeta
from tests.support import CountingFile, arrays, assert_same, round_trip, saved, weights

T = TypeVar("T")
Json = TypeAliasType("Json", "dict[str, Json] | list[Json] | int | str | None")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))


class Colour(enum.Enum):
    RED = 1
    GREEN = (2, "g")


class Mode(enum.Flag):
    READ = enum.auto()
    WRITE = enum.auto()


class Point(NamedTuple):
    x: int
    y: np.ndarray | None = None


@dataclass(frozen=True)
class Key:
    name: str


class Config(pydantic.BaseModel, extra="allow", frozen=True):
    width: int = pydantic.Field(alias="n_embd", gt=0)
    limit: float = float("inf")
    colour: Colour = Colour.RED
    inner: Optional["Config"] = None


def holder(annotation):
    return make_dataclass("Holder", [("value", annotation)], bases=(Savable,))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (bool, True),
        (int, -(10**30)),
        (float, -0.0),
        (complex, 1j),
        (str, "é"),
        (bytes, b"\0"),
        (None, None),
        (Colour, Colour.GREEN),
        (Mode, Mode.READ | Mode.WRITE),
        (Mode, Mode(0)),
        (Literal[1, True, "a"], True),
        (Literal[Colour.RED], Colour.RED),
        (Path, Path("/a")),
        (DType, DType.bfloat16),
        (np.dtype, np.dtype("f2")),
        (torch.dtype, torch.int8),
        (type[np.generic], np.int8),
        (np.float16, np.float16(2)),
        (np.bool_, np.True_),
        (np.generic, np.int8(2)),
        (list[Colour], [Colour.RED]),
        (tuple[int, ...], (1, 2)),
        (tuple[str, Colour], ("a", Colour.RED)),
        (tuple[()], ()),
        (Point, Point(1, weights(2))),
        (set[Colour], {Colour.RED}),
        (frozenset[Key], frozenset([Key("a")])),
        (dict[Colour, int], {Colour.RED: 1}),
        (dict[Key, int], {Key("a"): 1}),
        (dict[int | str, int], {0: 1, "0": 2}),
        (dict[tuple[int, int], str], {(1, 2): ""}),
        (OrderedDict[str, Colour], OrderedDict(a=Colour.RED)),
        (Counter[int], Counter([3, 3])),
        (defaultdict[int, dict], defaultdict(dict, {1: {}})),
        (Sequence[Colour], (Colour.RED,)),
        (Mapping[str, Key], {"a": Key("b")}),
        (Final[int], 1),
        (NewType("Id", Key), Key("a")),
        (float | int, 1),
        (list[float] | list[int], [1]),
        (dict[int, int] | dict[str, int], {"0": 1}),
        (list[Path] | list[str], ["a//b/"]),
        (TypedDict("Typed", {"key": Key}), {"key": Key("a")}),
        (int | float, 1.0),
        (int | bool, True),
        (str | Path, Path("a")),
        (Path | str, "a"),
        (int | Colour, Colour.RED),
        (Colour | int, 1),
        (float | np.float32, np.float32(1)),
        (tuple[int] | list[int], [1]),
        (list[int] | list[str], ["a"]),
        (tuple | Point, Point(1)),
        (Point | tuple, (1, None)),
        (Key | dict, {"name": "a"}),
        (dict | Key, Key("a")),
        (torch.Tensor | np.ndarray, weights(2)),
        (Optional[Key], None),  # noqa: UP045
        (Any, {"a": [weights(2), (1, None)]}),
        (Json, {"a": [1, {"b": None}]}),
        (Pair[Colour], (Colour.RED, Colour.GREEN)),
        (Config, Config(n_embd=3, more=[1], inner=Config(n_embd=1, colour=Colour.GREEN))),
        (pydantic.RootModel[list[int]], pydantic.RootModel[list[int]]([1])),
    ],
    ids=lambda each: str(each)[:30],
)
def test_field_types(annotation, value):
    cls = holder(annotation)
    assert_same(round_trip(cls(value), cls), cls(value))


def test_annotations_choose_the_kind_of_tensor():
    kinds = [np.ndarray, torch.Tensor, torch.nn.Parameter, jax.Array, Tensor]
    cls = holder(tuple[*kinds])
    loaded = cls.load(saved(cls((weights(3),) * 5)), framework="numpy").value
    assert all(map(isinstance, loaded, kinds)) and loaded[2].requires_grad
    assert loaded[0].ctypes.data == loaded[1].data_ptr()


@pytest.mark.parametrize(
    ("annotation", "fits"),
    [
        (NDArray[np.float32], True),
        (NDArray[np.floating], True),
        (NDArray[np.float16 | np.float32], True),
        (NDArray[Any], True),
        (NDArray[np.int32], False),
        (NDArray[np.float64], False),
    ],
)
def test_ndarray_checks_the_dtype(annotation, fits):
    cls = holder(annotation)
    if fits:
        assert round_trip(cls(weights(2)), cls).value.dtype == np.float32
    else:
        with pytest.raises(SchemaError, match="found float32"):
            round_trip(cls(weights(2)), cls)


@pytest.mark.parametrize(
    ("annotation", "stored"),
    [
        (int, 1.0),
        (int, "1"),
        (bool, 1),
        (float, 2**60 + 1),
        (str, b"a"),
        (np.int8, 300),
        (np.float16, 0.1),
        (Literal[1], True),
        (Colour, 7),
        (list[int], "12"),
        (list[int], {1}),
        (tuple[int, int], (1,)),
        (int, None),
        (int, np.ones(())),
        (np.ndarray, [1.0]),
        (dict[int, int], {1: 0, "1": 0}),
    ],
    ids=str,
)
def test_no_value_is_bent_to_fit(annotation, stored):
    with pytest.raises(SchemaError, match="'value"):
        holder(annotation).load(saved({"value": stored}))


def test_class_forms():
    @dataclass(frozen=True, slots=True, kw_only=True)
    class Form(Savable):
        constant: ClassVar[int] = 1
        weight: np.ndarray
        scale: float = 1.0
        cache: Annotated[Any, Skip()] = field(default_factory=list)
        norm: Annotated[float, Skip()] = field(init=False)
        steps: int = field(init=False, default=0)

        def __post_init__(self):
            object.__setattr__(self, "norm", float(np.abs(self.weight).sum()))

    form = Form(weight=np.ones(3), cache=lambda: 0)
    object.__setattr__(form, "steps", 5)
    assert hptio.load(saved(form)).keys() == {"weight", "scale", "steps"}
    loaded = round_trip(form, Form)
    assert (loaded.cache, loaded.norm, loaded.steps) == ([], 3.0, 5) and not hasattr(
        loaded, "__dict__"
    )
    assert Form.read_meta(saved(form)).weight == TensorMeta((3,), DType.float64, 24, 24, "auto", 1)


def test_post_init_does_not_convert_twice():
    @dataclass
    class Scaled(Savable):
        weight: np.ndarray
        factor: InitVar[float] = 2.0

        def __post_init__(self, factor):
            self.weight = self.weight * factor

    assert round_trip(Scaled(np.ones(1)), Scaled).weight == 2


@dataclass
class Box(Savable, Generic[T]):
    item: T


@dataclass
class Shelf(Box[list[T]]):
    spare: "Box[T] | None"


@dataclass
class Crate(Box[T]):
    pass


@dataclass
class Tree(Savable):
    children: list["Tree"]


def test_generic_inherited_and_recursive_classes():
    shelf = Shelf([Colour.RED], Box(Colour.GREEN))
    assert_same(round_trip(shelf, Shelf[Colour]), shelf)
    assert isinstance(round_trip(Box(weights(2)), Box[torch.Tensor]).item, torch.Tensor)
    assert_same(round_trip(Crate(Key("a")), Box[Key]), Crate(Key("a")))
    with pytest.raises(SchemaError, match="type variable"):
        Box.load(saved(Box(Key("a"))))
    tree = Tree([Tree([]), Tree([Tree([])])])
    assert round_trip(tree, Tree) == tree


class Layer(abc.ABC):  # noqa: B024
    pass


@dataclass
class Dense(Layer):
    size: int


@dataclass(slots=True)
class Gated(Dense):
    gate: int = 0


def test_subclasses_come_back_as_themselves():
    for annotation in (list[Layer], list[Dense], list[Key | Dense]):
        cls = holder(annotation)
        assert_same(round_trip(cls([Dense(1), Gated(2, 3)]), cls).value, [Dense(1), Gated(2, 3)])


def test_an_unknown_or_ambiguous_subclass_is_an_error():
    def family():
        base = make_dataclass("Base", [])
        return base, make_dataclass("Child", [("extra", int)], bases=(base,))

    _, child = family()
    with pytest.raises(SchemaError, match="'Child'; import it"):
        hptio.load(saved(child(1)), make_dataclass("Base", []))
    base, first = family()
    second = make_dataclass("Child", [], bases=(base,), namespace={"__module__": "elsewhere"})
    with pytest.raises(SchemaError, match="could be any of"):
        hptio.load(saved(first(1)), base)
    assert second in base.__subclasses__()


def test_registered_types():
    class Quantised:
        def __init__(self, codes, scale):
            self.codes, self.scale = codes, scale

    hptio.register(Fraction, tag="fraction", encode=str, decode=Fraction)
    hptio.register(Quantised, tag="quantised", encode=vars, decode=lambda state: Quantised(**state))
    data = saved({"value": Quantised(np.arange(3), {Fraction(1, 3): 1})})
    for loaded in (holder(Quantised | None).load(data).value, hptio.load(data)["value"]):
        assert_same(vars(loaded), {"codes": np.arange(3), "scale": {Fraction(1, 3): 1}})
    with pytest.raises(ValueError, match="already belongs"):
        hptio.register(Key, tag="fraction", encode=str, decode=Key)
    del hptio.schema.custom.BY_TAG["quantised"]
    with pytest.raises(SchemaError, match="not registered"):
        holder(Quantised).load(data)
    with pytest.warns(HptioWarning, match="plain data"):
        assert hptio.load(data)["value"].keys() == {"codes", "scale"}


def test_one_error_lists_every_mismatch_before_any_data_is_read():
    @dataclass
    class Wanted(Load):
        big: np.ndarray
        counts: list[int]
        config: Config
        absent: str

    file = CountingFile(
        saved(
            {"big": weights(500_000), "counts": [1, "2", 3.5], "config": {"n_embd": -1}, "more": 1}
        )
    )
    with pytest.raises(SchemaError) as caught:
        Wanted.load(file, strict=True)
    assert [line.split(":")[0].strip(" '") for line in str(caught.value).splitlines()[1:]] == [
        "counts.1",
        "counts.2",
        "config",
        "absent",
        "more",
    ]
    assert file.bytes_read() < 2000


def test_without_a_class_records_are_plain():
    assert_same(
        round_trip(Box([Point(1), Colour.RED, Key("a")])), {"item": [(1, None), 1, {"name": "a"}]}
    )


def test_a_class_loads_from_a_flat_file_that_it_saved(path):
    point = make_dataclass("Pair", [("x", np.ndarray), ("y", np.ndarray | None)])
    cls = holder(
        dict[int, tuple[list[point | None], np.float32, dict[str, np.ndarray], np.ndarray | None]]
    )
    value = cls({-3: ([None, point(weights(2), None)], np.float32(1), {"a.b": weights(3)}, None)})
    data = saved(value, format="safetensors")
    hptio.convert(data, path)
    assert_same([cls.load(data), cls.load(path)], [value, value])
    with pytest.raises(SchemaError, match="subclass of Dense"):
        hptio.load(saved({"size": weights(1), "gate": weights(1)}, format="safetensors"), Dense)


def test_a_missing_decorator_is_explained():
    class Bare(Save):
        x: int

    class Extended(Dense):
        x: int = 0

    for value in (Bare(), Extended(1)):
        with pytest.raises(SchemaError, match="@dataclass"):
            saved(value)


LEAVES = [
    (int, st.integers()),
    (float, st.floats()),
    (str, st.text()),
    (bytes, st.binary()),
    (bool, st.booleans()),
    (Colour, st.sampled_from(Colour)),
    (np.ndarray, arrays(shapes=st.sampled_from([(), (0, 2), (3,)]))),
]


@st.composite
def annotations(draw, depth=3):
    """An annotation, and a strategy for its values."""
    form = draw(
        st.sampled_from(
            ["leaf", "list", "tuple", "dict", "optional", "union", "class", "class"]
            if depth
            else ["leaf"]
        )
    )
    if form == "leaf":
        return draw(st.sampled_from(LEAVES))
    if form == "union":
        members = draw(st.lists(st.sampled_from(LEAVES), min_size=2, max_size=2))
        return members[0][0] | members[1][0], members[0][1] | members[1][1]
    parts = draw(
        st.lists(
            annotations(depth - 1), min_size=1, max_size=3 if form in ("tuple", "class") else 1
        )
    )
    types, values = zip(*parts, strict=True)
    if form == "list":
        return list[types[0]], st.lists(values[0], max_size=3)
    if form == "tuple":
        return tuple[types], st.tuples(*values)
    if form == "dict":
        key, keys = draw(st.sampled_from([LEAVES[0], LEAVES[2], LEAVES[5]]))
        return dict[key, types[0]], st.dictionaries(keys, values[0], max_size=3)
    if form == "optional":
        return types[0] | None, values[0] | st.none()
    options = draw(
        st.fixed_dictionaries(dict.fromkeys(["frozen", "slots", "kw_only"], st.booleans()))
    )
    names = [f"field{number}" for number in range(len(types))]
    cls = make_dataclass("Generated", zip(names, types, strict=True), **options)
    return cls, st.builds(cls, **dict(zip(names, values, strict=True)))


@settings(max_examples=300)
@given(annotations(), st.data())
def test_generated_classes(typed, data):
    cls = holder(typed[0])
    value = cls(data.draw(typed[1]))
    assert_same(cls.load(saved(value), strict=True), value)
