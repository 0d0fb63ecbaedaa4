"""Says what an unexplained tensor is like, which points at the arithmetic that no rule has."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import in_dtype
from hptio.runtime.scratch import Scratch
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape

_SAMPLE, _FEWEST = 256, 16
_LEAST_CORRELATION = 0.95


def _sample(tensor: StoredTensor) -> Array | None:
    """Some elements from the middle, if they are numbers that vary."""
    size = math.prod(tensor.shape)
    if tensor.dtype.kind != "float" or size < _FEWEST:
        return None
    count = min(size, _SAMPLE)
    data = in_dtype(tensor, DType.float64).view((size - count) // 2 * 8, count * 8, Scratch())
    values = np.frombuffer(data, np.float64).copy()
    return values if (abs(values) < 1e100).all() and values.std() > 0 else None


def _describe(name: str, source: Array, target: Array) -> str:
    scale, offset = np.polyfit(source, target, 1)
    formula = repr(name) if abs(scale - 1) < 0.02 else f"{scale:.3g} * {name!r}"
    if abs(offset) > 0.1 * target.std():
        formula += f" {'+' if offset > 0 else '-'} {abs(offset):.3g}"
    if formula == repr(name):
        return f"close to {name!r}, as after training or quantising, but not equal"
    return f"looks like {formula}, which takes a Map with forward="


def resemblances(
    targets: Mapping[str, StoredTensor], sources: Mapping[str, StoredTensor]
) -> dict[str, str]:
    """A remark for each target whose values follow those of a source of its shape."""
    shapes = {tensor.shape for tensor in targets.values()}
    samples: dict[Shape, dict[str, Array]] = defaultdict(dict)
    for name, tensor in sources.items():
        if tensor.shape in shapes and (values := _sample(tensor)) is not None:
            samples[tensor.shape][name] = values
    remarks = {}
    for shape, alike in samples.items():
        names, rows = list(alike), np.stack([(v - v.mean()) / v.std() for v in alike.values()])
        for target, tensor in targets.items():
            if tensor.shape == shape and (values := _sample(tensor)) is not None:
                correlations = abs(rows @ (values - values.mean())) / (values.std() * values.size)
                if correlations.max() > _LEAST_CORRELATION:
                    name = names[correlations.argmax()]
                    remarks[target] = _describe(name, alike[name], values)
    return remarks
