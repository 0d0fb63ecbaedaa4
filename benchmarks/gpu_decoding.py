"""Decoding on a GPU: `python -m benchmarks.gpu_decoding [model.safetensors]`.

Without a model, and so without a network, values are drawn from the trained weights in fixtures/.
"""

import sys
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import hptio
from benchmarks.drawn import MEDIUM, Tensors, are_equal
from benchmarks.method import Trial, insist, median_seconds, scratch_folder, table
from hptio.checkpoint.ranges import Piece, read_pieces
from hptio.devices.batch import ROOM_BYTES, Batch, staged_bytes
from hptio.devices.decoder import memory_of
from hptio.devices.ring import LINKS
from hptio.devices.steps import Steps
from hptio.runtime.scratch import Scratch


def _kernels(path: Path, tensors: Tensors, device: torch.device) -> Trial:
    """Checksums and decoding alone, of chunks that are on the device already."""
    link, steps = LINKS[device.type](device), Steps(device)
    targets = {name: torch.zeros_like(each) for name, each in tensors.items()}
    with hptio.open(path) as checkpoint:
        for name, target in targets.items():
            checkpoint[name].plan_on_device(0, memory_of(target), steps)
        host = torch.empty(sum(map(staged_bytes, steps)), dtype=torch.uint8)
        staging = torch.empty_like(host, device=device)

        def read(pieces: list) -> None:
            read_pieces(map(Piece._make, pieces), Scratch())

        batch = Batch(steps, host.numpy().data, memory_of(staging), read)
    staging.copy_(host)
    room = torch.empty(ROOM_BYTES, dtype=torch.uint8, device=device)
    link.follow_caller()

    def decode() -> Tensors:
        batch.launch(link.runtime(), link.stream, memory_of(room), False)
        link.copy(room[:1], staging[:1]).synchronize()
        return targets

    return Trial(decode, check=partial(are_equal, tensors))


def _pinned_copy(nbytes: int, device: torch.device) -> Trial:
    link = LINKS[device.type](device)
    host, target = link.pinned(nbytes), torch.empty(nbytes, dtype=torch.uint8, device=device)
    link.follow_caller()
    return Trial(lambda: link.copy(target, host).synchronize())


def report(tensors: Tensors, device: torch.device, title: str) -> Iterator[str]:
    nbytes, check = sum(each.nbytes for each in tensors.values()), partial(are_equal, tensors)
    # A fallback to the host must not be timed as the device.
    strictly = warnings.catch_warnings(action="error", category=hptio.HptioWarning)
    with scratch_folder() as folder, strictly:
        save_file(tensors, plain := folder / "model.safetensors")
        hptio.save(tensors, path := folder / "model.hpt")
        insist(check(hptio.load(path, device=device, decode="device")), "the first load")
        trials = {
            "a pinned copy of the raw bytes": _pinned_copy(nbytes, device),
            "safetensors": Trial(partial(load_file, plain, str(device)), check=check),
        }
        for decode in ("host", "device"):
            load = partial(hptio.load, path, device=device, decode=decode)
            trials[f'hptio, decode="{decode}"'] = Trial(load, check=check)
        trials["hptio's kernels alone"] = _kernels(path, tensors, device)
        seconds, size = median_seconds(trials, fresh_heap=False), path.stat().st_size / nbytes
    pinned = next(iter(seconds.values()))
    yield table(
        f"{title}: {nbytes / 1e9:.1f} GB, stored in {size:.1%} of that, from tmpfs",
        ["", "GB/s", "Of a pinned copy"],
        [[name, f"{nbytes / s / 1e9:.1f}", f"{pinned / s:.2f}"] for name, s in seconds.items()],
    )


if __name__ == "__main__":
    gpu, files = torch.device("cuda", torch.cuda.current_device()), sys.argv[1:]
    weights = load_file(files[0], str(gpu)) if files else MEDIUM.drawn(gpu)
    name = files[0] if files else MEDIUM.name
    print(*report(weights, gpu, f"{name}, {torch.cuda.get_device_name(gpu)}"), sep="\n\n")
