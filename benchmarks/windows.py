"""A load against safetensors' own, on any system: `python -m benchmarks.windows [MODEL]`."""

import gc
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch

import hptio
from benchmarks.contenders import MAPPED, Weights, load_cloned
from benchmarks.method import THREADS, Trial, median_seconds, model_file, table


def report(model: str) -> str:
    weights = Weights.read(model_file(model))
    load = partial(hptio.load, framework="torch", threads=THREADS)
    with tempfile.TemporaryDirectory() as folder:
        plain, small = Path(folder, "model.safetensors"), Path(folder, "model.hpt")
        safetensors.torch.save_file(weights.tensors, plain)
        hptio.save(weights.tensors, small)
        calls = {
            MAPPED: partial(load_cloned, plain),
            "safetensors, pread": partial(safetensors.torch.load_file, plain, backend="pread"),
            "hptio": partial(load, small),
            "hptio, the safetensors file": partial(load, plain),
        }
        trials = {name: Trial(call, gc.collect, weights.match) for name, call in calls.items()}
        seconds = median_seconds(trials, fresh_heap=False)
    theirs = min(each for name, each in seconds.items() if name.startswith("safetensors"))
    rows = [[name, f"{1000 * each:.0f}", f"{theirs / each:.2f}"] for name, each in seconds.items()]
    heap = "fresh" if os.environ.get("MIMALLOC_PURGE_DELAY") == "0" else "warm"
    title = f"Loading {weights.nbytes / 1e6:.0f} MB on {sys.platform}, with a {heap} heap"
    return table(title, ["", "ms", "vs the faster safetensors"], rows)


if __name__ == "__main__":
    # `make bench-windows` has left a copy of SmolLM2 there.
    copies = Path(os.environ.get("HPTIO_REFERENCE", "")).glob("hub/*/snapshots/*/model.safetensors")
    print(report(str([*sys.argv[1:], *copies, "HuggingFaceTB/SmolLM2-135M"][0])))
