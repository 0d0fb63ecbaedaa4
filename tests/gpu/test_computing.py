"""Expressions on a GPU, or their kernels' own source in the emulator, against the host's core."""

import copy
import re
import warnings
from contextlib import contextmanager
from functools import cache
from itertools import product
from unittest import mock

import numpy as np
import pytest

import hptio
from hptio import DType, HptioWarning, Tensor, ops
from hptio.commands.tune import gpu_trials
from hptio.gpu import computing, cuda
from hptio.gpu.codegen import KERNEL_NAME
from hptio.gpu.computing import are_close
from hptio.gpu.cuda import KernelError
from hptio.tensor import cuda_tensor
from hptio.tensor.cuda_tensor import CudaTensor
from hptio.tuning import LaunchShape, temporary_tuning
from tests.gpu.expressions import CASES, TABLE, A, B, N, X, awkward, blend
from tests.support import NUMERIC, bits, round_trip
from tests.support.emulator import Emulator

pytestmark = pytest.mark.posix("refused")
torch = pytest.importorskip("torch")

HEADER = '#include "elementwise.cuh"\n'
MOST_WORDS = 128


@contextmanager
def running_on(launch, stream=0):
    """CPU memory stands in for the GPU's."""
    context = computing.LaunchContext(mock.Mock(launch=launch), stream, "emulated")
    with (
        mock.patch.object(computing, "launch_context", lambda device: context),
        mock.patch.object(computing, "CHECKED", {}),
    ):
        yield context.runtime


def emulated(array):
    return CudaTensor(Tensor(array).copy().torch())


def on_gpu(array):
    return Tensor(array).torch().cuda()


def call(case, put):
    def moved(thing):
        if isinstance(thing, list):
            return list(map(moved, thing))
        return put(thing) if isinstance(thing, np.ndarray) else thing

    return hptio.fuse(case.function)(*moved(case.arguments))


def change_in_place(put):
    result = ops.multiply(put(X), 2)
    result[10:20] += result[9:19]
    result.reshape(3, 100).T[0] = 5
    return result


@cache
def all_sources():
    """Found by refusing each launch, so that the host carries on."""
    refuse = mock.Mock(side_effect=KernelError)
    with running_on(refuse), warnings.catch_warnings():
        warnings.simplefilter("ignore", HptioWarning)
        for case in CASES.values():
            call(case, emulated)
        change_in_place(emulated)
        ops.take(emulated(TABLE), emulated(N % 16))
        next(gpu_trials("cpu", (99,))).job()
    return [each.args[0] for each in refuse.call_args_list]


def together():
    return HEADER + "".join(
        source.removeprefix(HEADER).replace(f"void {KERNEL_NAME}(", f"void kernel{number}(")
        for number, source in enumerate(all_sources())
    )


@cache
def with_a_switch():
    cases = "".join(f"case {n}: return with(kernel{n}, all);\n" for n in range(len(all_sources())))
    return f"""{together()}
    template <int size> void with(void (*kernel)(hptio::Words<size>), const int64_t* all) {{
      kernel(*reinterpret_cast<const hptio::Words<size>*>(all));
    }}
    extern "C" __global__ void any(int which, hptio::Words<{MOST_WORDS}> words) {{
      const int64_t* all = words.at;
      switch (which) {{ {cases} }}
    }}"""


def launch_in_emulator(source, name, shape, arguments, stream, reaches):
    """The kernels that are known beforehand are compiled at once."""
    if source not in all_sources():
        return Emulator().launch(source, name, shape, arguments, stream, reaches)
    words = np.void(arguments[0].tobytes().ljust(8 * MOST_WORDS, b"\0"))
    which = np.int32(all_sources().index(source))
    return Emulator().launch(with_a_switch(), "any", shape, [which, words], stream, reaches)


@pytest.fixture
def emulator():
    all_sources()
    with running_on(mock.Mock(side_effect=launch_in_emulator), stream=7) as runtime:
        yield runtime


@pytest.fixture
def gpu():
    if not cuda_tensor.has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def put(request):
    """Moves an array to the device. A kernel that is not used fails the test by its warning."""
    request.getfixturevalue(request.param)
    return emulated if request.param == "emulator" else on_gpu


def assert_equal(found, expected):
    """In all bits, but for those of a NaN."""
    assert isinstance(found, CudaTensor)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    a, b = (each.numpy().reshape(-1).copy() for each in (found, expected))
    if found.dtype.kind == "complex":
        a, b = a.view(a.real.dtype), b.view(b.real.dtype)
    with np.errstate(invalid="ignore"):
        both_nan = (a != a) & (b != b)
    assert bits(a[~both_nan]) == bits(b[~both_nan])


@pytest.mark.parametrize("name", CASES)
def test_kernels_equal_the_host(put, name):
    case = CASES[name]
    found, expected = call(case, put), call(case, Tensor)
    if case.exact:
        assert_equal(found, expected)
    else:
        np.testing.assert_array_max_ulp(found.numpy(), expected.numpy(), 8)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_kernels_compile(arch):
    pytest.importorskip("cuda.bindings.nvrtc")
    code = cuda.cubin(together(), arch)
    assert len(set(re.findall(rb"\.text\.kernel(\d+)", code))) == len(all_sources()) > 60


def test_results_are_changed_in_place_and_viewed_on_the_device(put):
    result = change_in_place(put)
    assert_equal(result, change_in_place(Tensor))
    assert result[10:].torch().data_ptr() == result.torch().data_ptr() + 40
    assert torch.from_dlpack(result).data_ptr() == result.torch().data_ptr()
    assert result.reshape(3, 4, 25).transpose(1, 0, 2).shape == (4, 3, 25)
    assert_equal(copy.deepcopy(result), result)


def test_a_change_to_a_copy_on_the_host_is_refused_and_not_lost():
    result = emulated(X)
    assert bits(result[::-1]) == bits(X[::-1])
    for target in (result.numpy(), result[::-1], result.broadcast_to((2, 300))):
        with pytest.raises(ValueError, match="read-only"):
            target[:] = 0


def test_results_are_saved_as_any_tensor_is(put):
    results = [ops.multiply(put(X), factor) for factor in (2, 3)]
    assert [bits(each) for each in round_trip(results)] == [bits(X * 2), bits(X * 3)]


def test_an_index_out_of_range_is_an_error(put):
    for index in (16, -17, 2**31 - 1):
        with pytest.raises(IndexError):
            ops.take(put(TABLE), put(np.where(np.arange(300) == 299, index, N % 16).astype("i4")))


def test_the_host_does_complex_functions_and_empty_tensors(put):
    z = X * (1 + 1j)
    assert_equal(ops.exp(put(z)), ops.exp(z))
    assert_equal(ops.add(put(X[:0]), 1), ops.add(X[:0], 1))
    assert ops.sum(put(X[:0])).item() == 0


def test_a_dlpack_producer_on_a_gpu_is_taken_in_place(emulator, monkeypatch):
    memory = Tensor(X).copy().torch()

    class Producer:
        def __dlpack_device__(self):
            return 2, 0

    monkeypatch.setattr(torch, "from_dlpack", lambda producer: memory)
    monkeypatch.setattr(cuda_tensor, "has_gpu", lambda: True)
    assert_equal(hptio.fuse(lambda x: x * 2)(Producer()), Tensor(X * 2))
    *_, stream, reaches = emulator.launch.call_args.args
    assert stream == 7
    assert memory.data_ptr() in [each.address for each in reaches]


@pytest.mark.parametrize("threads", LaunchShape("emulated", 1).candidates)
def test_the_tuned_launch_shape_is_used(emulator, threads):
    with temporary_tuning({str(LaunchShape("emulated", 1)): threads}):
        for name in ("contiguous", "strided", "sum of 3093"):
            assert_equal(call(CASES[name], emulated), call(CASES[name], Tensor))
    assert {each.args[2][1] for each in emulator.launch.call_args_list} == {threads}


def test_a_grid_smaller_than_the_work_covers_it(emulator, monkeypatch):
    monkeypatch.setattr(computing, "_MAX_BLOCKS", 1)
    for name in ("contiguous", "strided"):
        assert_equal(call(CASES[name], emulated), call(CASES[name], Tensor))
    x = np.random.default_rng(0).standard_normal(20_000)
    assert_equal(ops.sum(emulated(x)), ops.sum(x))


def test_tuning_times_launches_under_its_key(emulator):
    contest = next(gpu_trials("cpu", (99,)))
    with temporary_tuning({str(contest.choice): 128}):
        contest.job()
    assert {each.args[2][1] for each in emulator.launch.call_args_list} == {128}


@pytest.mark.parametrize("byte", [0, A.nbytes // 2, A.nbytes - 1])
def test_a_wrong_kernel_is_given_up_with_one_warning(emulator, byte):
    def wrong(*arguments):
        launch_in_emulator(*arguments)
        arguments[-1][0].owner.torch().view(torch.uint8).reshape(-1)[byte] ^= 1

    fused, a, b = hptio.fuse(blend), emulated(A), emulated(B)
    fused(a[0], b[0], 0.5)  # Right, but on few elements, so it is not the last check.
    emulator.launch.side_effect = wrong
    with pytest.warns(HptioWarning, match="differ from the host's"):
        assert_equal(fused(a, b, 0.7), fused(A, B, 0.7))
    assert_equal(fused(a, b, 0.2), fused(A, B, 0.2))
    assert emulator.launch.call_count == 2


def test_a_kernel_that_has_agreed_is_not_checked_again(emulator):
    with mock.patch.object(computing, "agrees_with_host", return_value=True) as agrees:
        for share in (0.1, 0.2):
            hptio.fuse(blend)(emulated(A), emulated(B), share)
    assert (emulator.launch.call_count, agrees.call_count) == (2, 1)


def test_only_library_functions_may_differ_and_only_a_little():
    next_up = np.nextafter(X, 1)
    assert are_close(next_up, X, DType.float32, exact=False)
    assert not are_close(next_up, X, DType.float32, exact=True)
    assert not are_close(X * 1.001, X, DType.float32, exact=False)
    assert not are_close(X * np.nan, X, DType.float32, exact=False)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), list(product(NUMERIC, NUMERIC)))
def test_each_cast_by_itself(gpu, source, target):
    x = awkward(source, 4001)
    assert_equal(ops.cast(on_gpu(x), target), ops.cast(x, target))


@pytest.mark.gpu
def test_work_is_queued_on_the_callers_stream(gpu):
    x = torch.zeros(1 << 20, device="cuda")
    ops.add(x, 1)  # The self-check waits, so it is got out of the way.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(1 << 30)
        result = ops.add(x.fill_(2), 1).torch()
        assert not stream.query()
        assert bool((result == 3).all())


@pytest.mark.gpu
def test_a_real_dlpack_producer_and_more_elements_than_32_bits_count(gpu):
    class Producer:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    x = torch.ones((2, 2**31 + 5), dtype=torch.int8, device="cuda")
    x[-1, -1] = 9
    assert ops.sum(Producer(x)).item() == x.numel() + 8
    assert ops.negative(x.T).torch()[-1].tolist() == [-1, -9]
