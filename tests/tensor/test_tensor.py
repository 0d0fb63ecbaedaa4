import ctypes

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings

import hptio
from hptio import DType, SchemaError, Tensor
from tests.support import (
    NUMERIC,
    arrays,
    bits,
    noise,
    round_trip,
    run_python,
    safetensors_bytes,
    saved,
    views,
)


@pytest.mark.parametrize("dtype", NUMERIC)
def test_one_table_agrees_with_numpy_and_torch(dtype):
    assert (
        DType(dtype.numpy)
        is DType(dtype.numpy.type)
        is DType(dtype.torch)
        is DType(str(dtype))
        is dtype
    )
    assert dtype.numpy.itemsize == dtype.torch.itemsize == dtype.bits // 8


@pytest.mark.parametrize("dtype", NUMERIC)
def test_no_copy_either_way(dtype):
    array = noise((4, 6), dtype)[:, ::2]
    as_torch = Tensor(array).torch()
    back = Tensor(as_torch).numpy()
    assert as_torch.dtype == dtype.torch
    assert as_torch.data_ptr() == array.ctypes.data == back.ctypes.data
    assert back.strides == array.strides and bits(back) == bits(array)


@pytest.mark.parametrize(
    "array", [np.arange(4)[::-1], np.arange(4, dtype=">i4"), np.broadcast_to(np.arange(2), (2, 2))]
)
def test_views_that_torch_lacks_are_copied(array):
    assert Tensor(array).torch().tolist() == array.tolist()


@pytest.mark.parametrize(("code", "size"), [("F4", 12), ("F6_E2M3", 18), ("F6_E3M2", 18)])
def test_packed_floats_are_opaque_data(code, size):
    payload = bytes(range(size))
    file = safetensors_bytes(
        {"x": {"dtype": code, "shape": [3, 8], "data_offsets": [0, size]}}, payload
    )
    tensor = round_trip(hptio.load(file))["x"]
    assert (tensor.shape, tensor.tobytes()) == ((3, 8), payload)
    ((_, reference),) = safetensors.deserialize(saved({"x": tensor}, format="safetensors"))
    assert reference == {"dtype": code, "shape": [3, 8], "data": payload}
    with pytest.raises(SchemaError, match=r"hptio\.Tensor"):
        hptio.load(file, framework="numpy")
    with hptio.open(file) as checkpoint, pytest.raises(TypeError, match="packed"):
        checkpoint["x"][0]


def test_torch_float4_pairs_match_the_reference(tmp_path):
    pairs = torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(torch.float4_e2m1fn_x2)
    file = safetensors.torch.save({"x": pairs})
    assert safetensors.deserialize(
        saved({"x": pairs}, format="safetensors")
    ) == safetensors.deserialize(file)
    loaded = hptio.load(file, framework="torch")["x"]
    assert loaded.dtype == pairs.dtype and torch.equal(
        loaded.view(torch.uint8), pairs.view(torch.uint8)
    )


@pytest.mark.posix("system")
def test_a_survivor_pins_little_of_its_load(path):
    hptio.save([np.zeros(1 << 18, np.float32) for _ in range(128)], path)
    code = """
import sys, hptio
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 >> 20
load = hptio.load  # Its modules are imported now.
before = resident()
tensors = load(sys.argv[1])
held = resident() - before
survivor = tensors[50]
del tensors
print(held, resident() - before, survivor.any())
"""
    held, left, nonzero = run_python(code, path).stdout.split()
    assert int(held) >= 128 and int(left) < 16 and nonzero == "False"


def test_views_share_memory():
    array = noise((4, 6), "bfloat16")
    tensor = Tensor(array)
    for view in (
        lambda x: x[1:, ::-2, None],
        lambda x: x.T,
        lambda x: x.reshape(2, -1, 3).transpose(1, 0, 2),
        lambda x: x[1, 2, ...],
    ):
        assert bits(view(tensor)) == bits(view(array)) and np.shares_memory(
            view(tensor).numpy(), array
        )
    assert bits(tensor.T.reshape(-1)) == bits(array.T.reshape(-1))


@settings(max_examples=300)
@given(views(arrays()))
def test_a_native_copy_of_any_view(array):
    assert bits(Tensor(array).copy()) == bits(array)


class OnlyDlpack:
    def __init__(self, inner):
        self.__dlpack__, self.__dlpack_device__ = inner.__dlpack__, inner.__dlpack_device__


@pytest.mark.parametrize("dtype", NUMERIC)
def test_dlpack_both_ways(dtype):
    array = noise((4, 6), dtype).T
    expected, address = bits(array), array.ctypes.data
    exported = torch.from_dlpack(Tensor(array))
    assert (exported.dtype, exported.data_ptr()) == (dtype.torch, address)
    imported = Tensor(OnlyDlpack(exported))
    del array, exported
    assert bits(imported) == expected and imported.storage.ctypes.data == address


class VersionedHeader(ctypes.Structure):
    """The start of dlpack.h's DLManagedTensorVersioned."""

    READ_ONLY, IS_COPIED = 1, 2
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context_and_deleter", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
    )

    @classmethod
    def of(cls, capsule):
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        pointer_of = signature(("PyCapsule_GetPointer", ctypes.pythonapi))
        return cls.from_address(pointer_of(capsule, b"dltensor_versioned"))


def test_a_capsule_says_whether_it_is_a_copy_or_read_only():
    def flags(array, copy=None):
        capsule = Tensor(array).__dlpack__(max_version=(1, 0), copy=copy)
        return VersionedHeader.of(capsule).flags

    array = np.arange(6, dtype=np.float32)
    read_only = np.broadcast_to(array, (2, 6))
    assert flags(array) == 0
    assert flags(array, copy=True) == VersionedHeader.IS_COPIED
    assert flags(read_only, copy=False) == VersionedHeader.READ_ONLY
    unaligned = np.frombuffer(bytearray(b"?" + array.tobytes()), np.float32, offset=1)
    for view in (read_only, array[::-1], array.astype(">f4"), unaligned):
        assert flags(view) == VersionedHeader.IS_COPIED
        assert torch.from_dlpack(Tensor(view)).tolist() == view.tolist()
        assert torch.from_dlpack(Tensor(view).__dlpack__()).tolist() == view.tolist()


def test_a_capsule_of_another_major_version_is_not_looked_into():
    producer = OnlyDlpack(torch.ones(2, dtype=torch.bfloat16))
    capsule = producer.__dlpack__(max_version=(1, 0))
    producer.__dlpack__ = lambda **options: capsule
    VersionedHeader.of(capsule).major = 2
    with pytest.raises(BufferError, match="DLPack version 1"):
        Tensor(producer)
