"""The emulator does what CUDA's manual says, and catches what a GPU would let pass."""

from unittest import mock

import numpy as np
import pytest
from ml_dtypes import bfloat16

from hptio.gpu import cuda
from hptio.gpu.cuda import KernelError
from tests.support.emulator import Emulator, memory_of

pytestmark = pytest.mark.posix("refused")
SUMS = """
#include "narrow_floats.h"
struct Scale { float by; uint32_t count; };
extern "C" __global__ void sums(const hptio::BFloat16* x, float* out, Scale scale) {
  __shared__ float parts[4];
  const uint32_t i = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = i < scale.count ? x[i].widened() : 0;
  for (int by = 16; by; by /= 2) sum += __shfl_down_sync(kAllLanes, sum, by);
  if (threadIdx.x % kWarp == 0) parts[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x == 0) out[blockIdx.x] = (parts[0] + parts[1] + parts[2] + parts[3]) * scale.by;
}"""

FAULTS = """
extern "C" __global__ void faulty(uint32_t* x, int which, int four) {
  __shared__ uint32_t shared[4];
  uint32_t* volatile unsized = shared;
  if (which == 0) x[0] = x[four];
  if (which == 1) x[3 - four] = 1;
  if (which == 2) x[0] = shared[four];
  if (which == 3) unsized[four] = 1;
  if (which == 4) x[0] = *reinterpret_cast<uint32_t*>(reinterpret_cast<char*>(x) + four / 2);
  if (which == 5 && threadIdx.x) __syncthreads();
  if (which == 6 && threadIdx.x) __syncwarp();
  if (which == 7) x[0] = 1 / (four - 4);
  if (which == 8) x[0] = 1u << 8 * four;
}"""


def sums(runtime, source=SUMS):
    x = (np.arange(300) % 11).astype(bfloat16)
    there, out = runtime.allocate(x.nbytes), runtime.allocate(12)
    runtime.upload(there, x.tobytes())
    runtime.launch(source, "sums", (3, 128), [there, out, np.array((0.5, 300), "f4,u4")[()]])
    expected = [x[at : at + 128].astype(float).sum() / 2 for at in (0, 128, 256)]
    return np.frombuffer(runtime.download(out), np.float32).tolist(), expected


def test_warps_and_blocks_work_together(runtime):
    found, expected = sums(runtime)
    assert found == expected


def test_a_missing_barrier_shows():
    found, expected = sums(Emulator(), SUMS.replace("__syncthreads();", ""))
    assert found != expected


MESSAGES = [
    *("a read out of bounds", "a write out of bounds", "out of bounds", "a write out of bounds"),
    *("misaligned", "part of a block", "part of a warp", "division by zero", "shift"),
]


@pytest.mark.parametrize(("which", "message"), list(enumerate(MESSAGES)))
def test_faults_are_caught(which, message):
    x = memory_of(np.zeros(4, np.uint32))
    with pytest.raises(KernelError, match=message):
        Emulator().launch(FAULTS, "faulty", (1, 32), [x, np.int32(which), np.int32(4)])
    Emulator().launch(FAULTS, "faulty", (1, 32), [x, np.int32(-1), np.int32(4)])


def test_arguments_must_fit():
    with pytest.raises(KernelError, match="do not fit"):
        Emulator().launch(FAULTS, "faulty", (1, 32), [np.uint64(0), np.int64(9), np.int32(4)])


def test_machine_code_is_kept_for_the_next_process(tmp_path, monkeypatch):
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.setenv("HPTIO_CACHE", str(tmp_path))
    code = cuda.cubin(SUMS, "sm_80")
    assert code.startswith(b"\x7fELF") and b"sums" in code
    with pytest.raises(KernelError, match="undefined"):
        cuda.cubin(SUMS.replace("sum +=", "other +="), "sm_80")
    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", mock.Mock(side_effect=RuntimeError))
    assert cuda.cubin(SUMS, "sm_80") == code
    with pytest.raises(KernelError):
        cuda.cubin(SUMS, "sm_90")
