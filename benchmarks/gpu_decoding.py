"""Loading into a GPU: `python -m benchmarks.gpu_decoding [model.safetensors]`.

Without a model, and so without a network, values are drawn from the trained weights in fixtures/.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import hptio
from benchmarks.drawn import MEDIUM, Tensors, are_equal
from benchmarks.method import Trial, in_new_process, insist, median_seconds, scratch_folder, table
from hptio.gpu.decoder import (
    BATCH_BYTES,
    STEP_BYTES,
    WORKSPACE_BYTES,
    Batch,
    DecodeSteps,
    memory_of,
    staged_bytes,
)
from hptio.gpu.ring import STREAM_CLASSES
from hptio.runtime.memory import Scratch

_PINNED_BYTES = 1 << 30
_PEERS = "safetensors", "safetensors, pread"


def _kernels(path: Path, tensors: Tensors, device: torch.device) -> Trial:
    """Checksums and decoding alone, of batches that are on the device already."""
    link, steps, batches = STREAM_CLASSES[device.type](device), DecodeSteps(device), []
    targets = {name: torch.zeros_like(each) for name, each in tensors.items()}
    with hptio.open(path) as checkpoint:
        for name, target in targets.items():
            checkpoint[name].plan_on_device(0, memory_of(target), steps)
        for first in range(0, len(steps), count := BATCH_BYTES // STEP_BYTES):
            some = steps[first : first + count]
            host = torch.empty(sum(map(staged_bytes, some)), dtype=torch.uint8)
            staging, view = torch.empty_like(host, device=device), host.numpy().data
            batches.append(batch := Batch(some, memory_of(staging)))
            view[: len(batch.table)] = batch.table
            for source, start, size, at in batch.reads:
                source.read_into(start, view[at : at + size], Scratch())
            staging.copy_(host)
    room = memory_of(torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device=device))
    link.wait_for_caller()

    def decode() -> Tensors:
        for batch in batches:
            batch.launch(link.runtime(), link.handle, room, False)
        link.record_event().synchronize()
        return targets

    return Trial(decode, check=partial(are_equal, tensors))


def _pinned_copy(nbytes: int, device: torch.device) -> Trial:
    """From one buffer again and again, which is far larger than any cache."""
    link = STREAM_CLASSES[device.type](device)
    host = link.pinned(min(nbytes, _PINNED_BYTES)).random_()
    parts = torch.empty(nbytes, dtype=torch.uint8, device=device).split(len(host))
    link.wait_for_caller()
    return Trial(lambda: [link.copy(each, host[: len(each)]) for each in parts][-1].synchronize())


def _complete(load: Callable[[], Tensors]) -> Tensors:
    tensors = load()
    torch.cuda.synchronize()
    return tensors


def _first_load(load: Callable[[], Tensors], device: torch.device) -> float:
    torch.ones(1, device=device).item()  # Starting CUDA is nobody's cost.
    started = time.perf_counter()
    _tensors = _complete(load)
    return time.perf_counter() - started


def report(tensors: Tensors, device: torch.device, title: str) -> Iterator[str]:
    nbytes, check = sum(each.nbytes for each in tensors.values()), partial(are_equal, tensors)
    # A fallback to the host must not be timed as the device.
    strictly = warnings.catch_warnings(action="error", category=hptio.HptioWarning)
    with scratch_folder() as folder, strictly:
        save_file(tensors, plain := folder / "model.safetensors")
        hptio.save(tensors, path := folder / "model.hpt")
        insist(check(hptio.load(path, device=device, decode="device")), "the first load")
        ours = partial(hptio.load, device=device)
        loads = {
            _PEERS[0]: partial(load_file, plain, str(device)),
            _PEERS[1]: partial(load_file, plain, str(device), backend="pread"),
            "hptio, the safetensors file": partial(ours, plain),
            'hptio, `decode="host"`': partial(ours, path, decode="host"),
            'hptio, `decode="device"`': partial(ours, path, decode="device"),
            'hptio, `decode="auto"`': partial(ours, path),
        }
        trials = {"A pinned copy of the raw bytes": _pinned_copy(nbytes, device)}
        for name, load in loads.items():
            is_slow = name in _PEERS and nbytes > 2e9
            trials[name] = Trial(partial(_complete, load), check=check, is_slow=is_slow)
        trials["hptio's kernels alone"] = _kernels(path, tensors, device)
        seconds, size = median_seconds(trials, fresh_heap=False), path.stat().st_size / nbytes
        del trials
        torch.cuda.empty_cache()
        first = {name: in_new_process(_first_load, load, device) for name, load in loads.items()}
    pinned, peer = next(iter(seconds.values())), min(seconds[name] for name in _PEERS)
    rows = [
        [name, f"{nbytes / each / 1e9:.1f}", f"{pinned / each:.2f}", f"{peer / each:.1f}"]
        for name, each in seconds.items()
    ]
    yield table(
        f"{title}: {nbytes / 1e9:.2f} GB in {len(tensors)} tensors, stored in {size:.1%} of that",
        ["", "GB/s", "vs a pinned copy", "vs safetensors", "First load, ms"],
        [[*row, f"{1000 * first[row[0]]:.0f}" if row[0] in first else ""] for row in rows],
    )


def report_others(tensors: Tensors, device: torch.device, title: str) -> Iterator[str]:
    """The loads that `decode="auto"` has to choose for, and the jobs that go through Python."""
    nbytes, rows = sum(each.nbytes for each in tensors.values()), []
    halves = {name: each.half() for name, each in tensors.items()}
    tuned = {name: each + 1e-3 * torch.randn_like(each) for name, each in tensors.items()}
    strictly = warnings.catch_warnings(action="error", category=hptio.HptioWarning)
    with scratch_folder() as folder, strictly:
        hptio.save(tensors, path := folder / "model.hpt")
        hptio.save(tensors, small := folder / "9.hpt", compress=hptio.Compress("weights", level=9))
        hptio.save(tuned, delta := folder / "delta.hpt", base=path)
        for name, (file, options, expected) in {
            "With 2 threads": (path, {"threads": 2}, tensors),
            "With 8 threads": (path, {"threads": 8}, tensors),
            "Cast to float16": (path, {"dtype": "float16"}, halves),
            "Level 9": (small, {}, tensors),
            "A delta, and its base": (delta, {}, tuned),
        }.items():
            load = partial(hptio.load, file, device=device, **options)
            trials = {
                decode: Trial(
                    partial(load, decode=decode), check=partial(are_equal, expected), is_slow=True
                )
                for decode in ("host", "device")
            }
            seconds = median_seconds(trials, fresh_heap=False).values()
            rows.append([name, *(f"{nbytes / each / 1e9:.1f}" for each in seconds)])
        hptio.save(tensors, pickled := folder / "model.pt")
        load, copy = partial(hptio.load, pickled, device=device), folder / "copy.hpt"
        save = partial(hptio.save, tensors, copy, durable=False)
        trials = {
            "A `.pt` file": Trial(load, check=partial(are_equal, tensors), is_slow=True),
            "A save from the GPU": Trial(save, partial(copy.unlink, True), is_slow=True),
        }
        for name, each in median_seconds(trials, fresh_heap=False).items():
            rows.append([name, f"{nbytes / each / 1e9:.1f}", ""])
    yield table(f"{title}: other jobs, GB/s", ["", "Host", "Device"], rows)


if __name__ == "__main__":
    gpu, files = torch.device("cuda", torch.cuda.current_device()), sys.argv[1:]
    weights = load_file(files[0], str(gpu)) if files else MEDIUM.drawn(gpu)
    print(*report(weights, gpu, files[0] if files else MEDIUM.name), sep="\n\n")
