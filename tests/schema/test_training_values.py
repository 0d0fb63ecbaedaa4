"""What training states hold besides tensors, in `.hpt` and in torch's files."""

import io
import pickle
from argparse import Namespace
from collections import deque
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hptio
from hptio import HptioWarning, SchemaError
from tests.support import saved
from tests.support.golden.trees import STANDARD


def values():
    return [*STANDARD, torch.device("cuda", 1), torch.device("cpu"), torch.Size([2, 0])]


def torch_bytes(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


class Named(tzinfo):
    pass


@dataclass
class Run:
    args: Namespace | None
    device: torch.device
    shape: torch.Size
    shape_as_tuple: tuple[int, ...] | list[int]
    losses: deque[float]
    steps: range
    when: date | datetime
    budget: timedelta


def test_each_comes_back_as_it_was_as_a_value_and_as_a_key():
    keys = {range(3): 0, date.min: 1, torch.device("meta"): 2, timedelta.max: 3}
    assert repr(hptio.load(saved([values(), keys]))) == repr([values(), keys])


def test_annotations():
    shape, args = torch.Size([2]), Namespace(w=np.ones(1))
    parts = deque([0.5], 2), range(3), datetime(2020, 1, 1), timedelta(1)
    run = Run(args, torch.device("cpu"), shape, shape, *parts)
    found = hptio.load(saved(run), Run)
    run.shape_as_tuple = (2,)
    assert repr(found) == repr(run)
    assert hptio.load(saved(parts[0]), list[float]) == [0.5]
    assert hptio.load(saved(Namespace(a=1)), dict[str, int]) == {"a": 1}
    with pytest.raises(SchemaError, match="expected range"):
        hptio.load(saved(timedelta(1)), range)


def test_tensors_inside_have_names_and_stay_tied():
    weight = np.arange(3)
    data = saved({"args": Namespace(w=weight), "recent": deque([weight])})
    assert list(hptio.open(data)) == ["args.w", "recent.0"]
    found = hptio.load(data)
    assert found["args"].w is found["recent"][0]
    assert found["args"].w.tolist() == [0, 1, 2]


def test_load_into_replaces_them():
    state = {"w": np.zeros(1), "losses": deque([1.0], 5), "args": Namespace(lr=1)}
    target = {"w": np.ones(1), "losses": deque(), "args": Namespace()}
    hptio.load_into(target, saved(state))
    assert repr(target) == repr(state)


def test_a_named_time_zone_is_never_lost_in_silence():
    state = {"w": torch.ones(1), "when": datetime(2020, 1, 1, tzinfo=Named())}
    with pytest.raises(SchemaError, match=r"'when'.*astimezone"):
        saved(state)
    with pytest.warns(HptioWarning, match="when"):
        assert list(hptio.load(torch_bytes(state))) == ["w"]


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_gives_what_python_would(protocol):
    expected = as_from_a_pickle(pickle.loads(pickle.dumps(values(), protocol)))
    assert repr(hptio.load(torch_bytes(values(), pickle_protocol=protocol))) == repr(expected)


def as_from_a_pickle(value):
    """There, a namespace gives its fields, as any other object does."""
    if isinstance(value, Namespace | SimpleNamespace):
        return {name: as_from_a_pickle(field) for name, field in vars(value).items()}
    if isinstance(value, deque):
        return deque(map(as_from_a_pickle, value), value.maxlen)
    return list(map(as_from_a_pickle, value)) if type(value) is list else value


def test_torch_loads_what_was_written_once_it_is_told_the_classes():
    with pytest.warns(HptioWarning, match=r"safe_globals\(\[argparse.Namespace, builtins.range, "):
        data = saved(values(), format="torch")
    classes = [Namespace, SimpleNamespace, range, deque, date, time, datetime, timedelta, timezone]
    with torch.serialization.safe_globals(classes):
        assert repr(torch.load(io.BytesIO(data), weights_only=True)) == repr(values())
    assert repr(hptio.load(data)) == repr(as_from_a_pickle(values()))
    of_torch = values()[len(STANDARD) :]
    assert repr(torch.load(io.BytesIO(saved(of_torch, format="torch")))) == repr(of_torch)


def linear_with_momentum(dtype):
    model = torch.nn.Linear(3, 2).to(dtype)
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), momentum=0.9)}


@pytest.mark.parametrize(
    ("stored", "target", "expected"),
    [("bfloat16", "bfloat16", "float32"), ("float32", "bfloat16", "bfloat16")],
)
def test_an_optimizers_state_is_cast_only_with_its_parameter(stored, target, expected):
    first, second = (linear_with_momentum(getattr(torch, name)) for name in (stored, target))
    momentum, counts = torch.randn(2, 3), torch.tensor([257])
    first["optimizer"].state[first["model"].weight].update(momentum_buffer=momentum, n=[counts])
    hptio.load_into(second, saved({name: each.state_dict() for name, each in first.items()}))
    found = second["optimizer"].state[second["model"].weight]
    wanted = {"momentum_buffer": momentum.to(getattr(torch, expected)), "n": [counts]}
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
