"""A long index is refused before it is built, and only if the reader would refuse it too."""

import pickle
import warnings
from bisect import bisect_left
from collections import OrderedDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import hptio
from hptio import LimitError
from hptio.formats.common import survey
from hptio.runtime import limits
from tests.formats.test_limits import lower, past
from tests.support import late, saved, writers
from tests.support.faults import SCALE
from tests.support.foreign import torch_bytes
from tests.support.fuzzing import surveying_everything


@pytest.mark.parametrize(
    ("format", "limit"),
    [(name, limit) for name, (_, faults) in late.FORMATS.items() for limit in faults],
)
def test_a_late_limit_is_met_by_the_survey(monkeypatch, format, limit):
    for each in ("PICKLE_OPCODES", "PROTOBUF_FIELDS", "TENSORS"):
        lower(monkeypatch, each, 400_000)
    if limit == "TENSORS":
        lower(monkeypatch, "TENSORS", 1000)
        monkeypatch.setattr(late, "MANY", 1001)
    make, faults = late.FORMATS[format]
    share = 1 if format in ("torch", "legacy torch", "pickle", "onnx") else 0.02
    with past(limit) as caught:
        hptio.open(make(faults[limit](), share))
    assert str(caught.traceback[-1].path) == survey.__file__


def test_the_pickles_of_a_file_share_the_opcodes(monkeypatch):
    data = pickle.dumps([0] * 1000) * 100
    lower(monkeypatch, "PICKLE_OPCODES", 100_000)
    with past("PICKLE_OPCODES") as caught:
        hptio.open(data)
    assert str(caught.traceback[-1].path) == survey.__file__


def _trees(tensors, keys, *more):
    """With values that are there twice, which a pickle writes once."""
    return st.recursive(
        st.sampled_from([None, 0, 1.5, "text"]) | tensors,
        lambda inner: st.one_of(
            st.lists(inner, max_size=3),
            st.dictionaries(keys, inner, max_size=4),
            inner.map(lambda value: [value, value]),
            *(wrap(inner) for wrap in more),
        ),
        max_leaves=12,
    ).map(lambda tree: {"tree": tree, "w": np.ones(1)})


BASE = torch.arange(8.0)
NAMES = st.sampled_from(["a", "shape", "b" * 300, "é" * 200])
ARRAYS = st.builds(np.ones, st.sampled_from([(1,), (1, 2, 1), (1, 1, 1, 1)]))
TENSORS = st.sampled_from(
    [BASE, BASE[1:], BASE.expand(40, 8), BASE.view(2, 2, 2, 1), BASE.cfloat()]
)
KEYS = NAMES | st.sampled_from([0, 2**61 - 1, 1 - 2**61, 0.5, 2**60, (0, None), (0, ""), -1, -2])
OBJECTS = (
    lambda inner: inner.map(lambda value: SimpleNamespace(field=value)),
    lambda inner: inner.map(lambda value: {BASE: value}),
    lambda inner: inner.map(lambda value: OrderedDict(a=(value,))),
)
FILES = {
    "hpt": _trees(ARRAYS, KEYS, lambda _: st.sets(KEYS)).map(saved),
    "ftz": _trees(ARRAYS, NAMES).map(lambda tree: saved(tree, format="ftz")),
    "flax": _trees(ARRAYS, NAMES).map(writers.flax_bytes),
    "pickle": st.builds(pickle.dumps, _trees(ARRAYS, KEYS, *OBJECTS), st.integers(0, 5)),
    "torch": st.builds(
        torch_bytes,
        _trees(TENSORS, KEYS, *OBJECTS),
        pickle_protocol=st.sampled_from([2, 4]),
        _use_new_zipfile_serialization=st.booleans(),
    ),
}
TIGHT = ["NESTING", "TENSORS", "RANK", "COLLIDING_KEYS", "REPEATED_NAMES", "VIEW_BYTES"]
TIGHT += ["PICKLE_OPCODES"]


def _opens(data):
    try:
        with warnings.catch_warnings(action="ignore"):
            hptio.open(data).close()
    except (LimitError, hptio.FormatError):
        return False
    return True


@pytest.mark.parametrize("format", FILES)
@settings(max_examples=25 * SCALE)
@given(st.sampled_from(TIGHT), st.data())
def test_a_file_that_just_keeps_to_a_limit_passes_the_survey(format, limit, data):
    file = data.draw(FILES[format])
    with pytest.MonkeyPatch.context() as patch:

        def opens_under(most):
            lower(patch, limit, most)
            return _opens(file)

        usual = getattr(limits, limit).most
        least = bisect_left(range(min(usual, 2**14)), True, lo=2, key=opens_under)
        assume(opens_under(least))
        with surveying_everything():
            assert _opens(file)
