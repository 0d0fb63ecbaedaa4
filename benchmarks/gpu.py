"""All that `make test-gpu` measures: `python -m benchmarks.gpu`. It needs no network."""

import gc
import inspect
from collections.abc import Iterator

import safetensors
import torch

from benchmarks import cores, gpu_blend, gpu_decoding
from benchmarks.drawn import LARGE, MEDIUM, SMALL
from hptio.runtime.machine import usable_cpus


def report(device: torch.device) -> Iterator[str]:
    """Loads into a GPU, a fused expression there, and saves and loads on many cores.

    The models have real shapes, and bfloat16 values drawn from SmolLM2's trained weights. Files are
    on tmpfs, and hptio has all the cores. A turn is 2 calls for safetensors on the two larger
    models, for the other jobs and for the scaling.

    A load ends when the GPU is idle, and gets its memory from torch's warm allocator. The pinned
    copy starts from pinned memory, so it reads no file and checks nothing. "First load" is one call
    in a new process, with a cold allocator. CUDA is started and hptio imported before the clock,
    and the kernels are in the cache on disk.

    In the other jobs, the columns are `decode="host"` and `decode="device"`. The last two rows, and
    a cast on the host, go through Python, whose lock bounds them.
    """
    yield (
        f"{torch.cuda.get_device_name(device)}, {usable_cpus()} cores, torch {torch.__version__}, "
        f"safetensors {safetensors.__version__}"
    )
    for model in SMALL, MEDIUM, LARGE:
        yield from gpu_decoding.report(model.drawn(device), device, model.name)
    yield from gpu_decoding.report_others(MEDIUM.drawn(device), device, MEDIUM.name)
    yield from gpu_blend.report()
    on_host = {name: each.cpu() for name, each in MEDIUM.drawn(device).items()}
    yield from cores.report(on_host, MEDIUM.name)


if __name__ == "__main__":
    gc.freeze()  # Or the collection before each call would walk through all of torch.
    print(inspect.getdoc(report), end="\n\n")
    for text in report(torch.device("cuda", torch.cuda.current_device())):
        print(text, end="\n\n", flush=True)
