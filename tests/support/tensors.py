"""Arrays as torch tensors, and back, with every bit kept."""

import io

import numpy as np
import torch

from hptio import DType
from tests.support import bits


def to_torch(array):
    raw = torch.from_numpy(np.frombuffer(array.tobytes(), np.uint8).copy())
    dtype = getattr(torch, array.dtype.name)
    return (
        raw.view(dtype).reshape(array.shape) if array.size else torch.empty(array.shape).to(dtype)
    )


def from_torch(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().reshape(-1))
    raw = flat.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return np.frombuffer(raw, DType(tensor.dtype).numpy).reshape(tuple(tensor.shape))


def each(convert, tensors):
    return {name: convert(tensor) for name, tensor in tensors.items()}


def torch_bytes(obj, **options):
    file = io.BytesIO()
    torch.save(obj, file, **options)
    return file.getvalue()


def assert_same_state(found, expected):
    """The same names in the same order, and the same bits."""
    assert list(found) == list(expected)
    assert each(bits, each(from_torch, found)) == each(bits, each(from_torch, expected))
