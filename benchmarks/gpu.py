"""All that `make test-gpu` measures: `python -m benchmarks.gpu`. It needs no network."""

import gc
from collections.abc import Iterator

import safetensors
import torch

from benchmarks import cores, gpu_blend, gpu_decoding
from benchmarks.drawn import LARGE, MEDIUM, SMALL
from hptio.runtime.machine import usable_cpus


def report(device: torch.device) -> Iterator[str]:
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
    for text in report(torch.device("cuda", torch.cuda.current_device())):
        print(text, end="\n\n", flush=True)
