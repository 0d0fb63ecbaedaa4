"""Plain fields in the metadata of safetensors and of shards."""

import enum
import json
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytest
import safetensors.numpy
import torch

import hptio
from hptio import CorruptError, FormatError
from tests.support import assert_same, index_of, round_trip, saved


class Mode(enum.Enum):
    FAST = 1
    SLOW = 2


@dataclass
class Layer:
    w: np.ndarray
    eps: float = 1e-5


@dataclass
class Gated(Layer):
    pass


@dataclass
class Run(hptio.Savable):
    layers: list[Layer]
    step: int = 0
    limit: int | None = 5
    mode: Mode = Mode.FAST
    names: list[str] = field(default_factory=lambda: ["a"])
    odd: Any = None


def run():
    odd = {1: (b"\xff", float("-inf"), float("nan"), -0.0, 2**70, 1j), "\ud800": {3}}
    layers = [Layer(np.ones(9), 0.5), Gated(np.zeros(9))]
    return Run(layers, step=100, limit=None, mode=Mode.SLOW, names=[], odd=odd)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.safetensors", {}),
        ("hpt", {"max_shard_size": 80}),
        ("safetensors", {"max_shard_size": 80, "format": "safetensors"}),
    ],
)
def test_plain_fields_come_back(tmp_path, name, options):
    run().save(path := tmp_path / name, **options)
    assert_same(Run.load(path, strict=True), run())
    template = Run([Layer(np.empty(9)), Gated(np.empty(9))])
    assert_same(hptio.load(path, template), run())
    hptio.load_into(template, path)
    assert_same(template, run())
    assert hptio.load(path)["step"] == 100
    assert list(hptio.load(path, dict[str, np.ndarray])) == ["layers.0.w", "layers.1.w"]
    hptio.convert(path, tmp_path / "b.hpt")
    assert_same(Run.load(tmp_path / "b.hpt"), run())


def test_the_library_reads_the_file_and_a_conversion_keeps_the_fields(tmp_path):
    run().save(tmp_path / "a.hpt")
    hptio.convert(tmp_path / "a.hpt", path := tmp_path / "a.safetensors")
    assert safetensors.numpy.load_file(path).keys() == {"layers.0.w", "layers.1.w"}
    with safetensors.safe_open(path, "numpy") as file:
        kind, name, (_, keys, values, _), _ = json.loads(file.metadata()["hptio.tree"])
    assert (kind, name, values[keys.index("step")]) == ("record", "Run", 100)
    replace(run(), step=101).save(tmp_path / "b.safetensors")
    assert hptio.diff(path, tmp_path / "b.safetensors").values["step"] == (100, 101)
    assert Run.load(path, dtype="float16").layers[0].w.dtype == np.float16


def test_values_go_by_name_once_the_tensors_have_changed(tmp_path):
    @dataclass
    class Net:
        w: np.ndarray
        extra: np.ndarray | None = None
        step: int = 0

    hptio.save(Net(np.ones(1), np.ones(1), 7), tmp_path / "a.safetensors")
    hptio.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", exclude=["extra"])
    assert_same(hptio.load(tmp_path / "b.safetensors", Net), Net(np.ones(1), None, 7))


def test_records_in_a_dict_and_tensors_alone():
    tree = {"a": Layer(np.ones(1), 0.5)}
    assert_same(round_trip(tree, dict[str, Layer], format="safetensors"), tree)
    with pytest.raises(FormatError, match="'step'"):
        saved(tree | {"step": 1}, format="safetensors")

    @dataclass
    class Bare:
        w: np.ndarray

    assert not hptio.open(saved(Bare(np.ones(1)), format="safetensors")).metadata


def test_formats_without_metadata_refuse(tmp_path):
    @dataclass
    class Net:
        w: torch.nn.Parameter
        b: np.ndarray | None = field(default_factory=lambda: np.ones(1))

    with pytest.raises(FormatError, match="'eps'"):
        saved(Layer(np.ones(1)), format="npz")
    with pytest.raises(FormatError, match="no place for"):
        Run([Layer(np.ones(9)), Layer(np.ones(9))]).save(tmp_path, format="torch", max_shard_size=9)
    with pytest.raises(FormatError, match=r"Net\.b is None"):
        saved(Net(torch.nn.Parameter(torch.ones(1)), None), format="npz")
    frozen = Net(torch.nn.Parameter(torch.ones(1), requires_grad=False))
    with pytest.raises(FormatError, match="frozen"):
        saved(frozen, format="torch")
    assert not round_trip(frozen, Net, format="safetensors").w.requires_grad


def test_shards_require_the_feature(tmp_path):
    run().save(tmp_path, max_shard_size=80)
    required = [index_of(each.read_bytes())[1]["requires"] for each in tmp_path.glob("*.hpt")]
    assert required == [["hptio.tree"]] * 2


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("{", CorruptError),
        ('["tensor",9]', CorruptError),
        ('{"float":"00"}', CorruptError),
        ('["later",1,2,3]', FormatError),
        ("[" * 100_000, hptio.LimitError),
    ],
    ids=range(5),
)
def test_a_malformed_outline_is_refused(text, error):
    data = safetensors.numpy.save({"w": np.ones(1)}, {"hptio.tree": text})
    with pytest.raises(error):
        hptio.load(data, Layer)
