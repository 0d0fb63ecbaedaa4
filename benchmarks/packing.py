"""Whole folders: `pack`, `unpack` and `mount`, as commands, beside lmz and tar."""

import filecmp
import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import snapshot_download

import hptio
from benchmarks.method import THREADS, Trial, insist, median_seconds, scratch_folder, table

HPTIO, LMZ = [sys.executable, "-m", "hptio"], [Path(sys.executable).with_name("lmz")]
_BARE = "The limit: mfusepy, decoding nothing"
# A child's peak starts at its parent's, so a bare process is between.
_PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, "
    "check=True); print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak_of(*command: object) -> float:
    """Returns the peak memory in MiB."""
    command = sys.executable, "-S", "-c", _PEAK, *command
    return (
        int(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
        / 1024
    )


def _size(path: Path) -> int:
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def _commands(source: Path, packed: Path, back: Path) -> dict[str, tuple[list, list]]:
    ours = [*HPTIO, "pack", source, packed, "--threads", THREADS]
    restore = [*HPTIO, "unpack", packed, back, "--threads", THREADS]
    theirs = ["-q", "-j", THREADS]
    return {
        "hptio": (ours, restore),
        "hptio, level 9": ([*ours, "--level", 9], restore),
        "lmz": ([*LMZ, "c", source, packed, *theirs], [*LMZ, "d", packed, back, *theirs]),
        "tar --zstd": (
            ["tar", "-I", f"zstd -T{THREADS}", "-cf", packed, "-C", source, "."],
            ["tar", "--zstd", "-xf", packed, f"--one-top-level={back}"],
        ),
    }


def _compare(title: str, source: Path, folder: Path) -> str:
    raw, names = _size(source), os.listdir(source)
    trials, packed, peaks = {}, {}, {}

    def is_the_source(_: object) -> bool:
        return len(filecmp.cmpfiles(source, folder / "back", names, shallow=False)[0]) == len(names)

    for number, name in enumerate(_commands(source, folder, folder)):
        packed[name], peaks[name] = folder / f"packed{number}", []
        commands = _commands(source, packed[name], folder / "back")[name]
        outputs = packed[name], folder / "back"
        for command, output, check in zip(commands, outputs, (None, is_the_source), strict=True):
            trials[name, check is None] = Trial(
                lambda command=command, name=name: peaks[name].append(peak_of(*command)),
                lambda output=output: _remove(output),
                check,
                is_slow=True,
            )
    files = [source / name for name in names]
    trials["sha256"] = Trial(
        lambda: [hashlib.file_digest(each.open("rb"), "sha256") for each in files], is_slow=True
    )
    seconds = median_seconds(trials, fresh_heap=False)
    rows = []
    for name, path in packed.items():
        row = [name, f"{100 * _size(path) / raw:.2f}"]
        for is_packing in (True, False):
            took = seconds[name, is_packing]
            row += [f"{took:.2f}", f"{seconds['lmz', is_packing] / took:.2f}"]
        rows.append([*row, f"{max(peaks[name]):.0f}"])
        _remove(path)
    limit = f"{seconds['sha256']:.2f}"
    rows.append(["SHA-256 alone, on one core", "", limit, "", limit, "", ""])
    header = ["", "Size, %", "Pack, s", "vs lmz", "Unpack, s", "vs lmz", "Peak, MiB"]
    return table(title, header, rows)


def compare_with_save(original: Path, folder: Path) -> str:
    """`pack` does the work of `save`, and also reads the original and takes its SHA-256."""
    data, dest = original.read_bytes(), folder / "out.hpt"
    save = partial(hptio.save, safetensors.torch.load(data), dest, threads=THREADS)

    def save_and_hash() -> None:
        with original.open("rb") as file, ThreadPoolExecutor(1) as pool:
            pool.submit(hashlib.file_digest, file, "sha256")
            save()

    calls = {
        "`save()`, from memory": save,
        "`pack()`": partial(hptio.pack, original, dest, threads=THREADS),
        "The SHA-256 alone, from memory": partial(hashlib.sha256, data),
        "`save()` while the file is read and hashed": save_and_hash,
    }
    seconds = median_seconds({n: Trial(call, partial(_remove, dest)) for n, call in calls.items()})
    first = next(iter(seconds.values()))
    rows = [[name, f"{1000 * took:.0f}", f"{first / took:.2f}"] for name, took in seconds.items()]
    return table("Its weights, in a running process", ["", "ms", "vs `save()`"], rows)


def report_packing(model: str) -> Iterator[str]:
    """Packing and unpacking a model's folder, beside lmz and tar.

    Each tool runs as a command, from and to tmpfs. `pack()` is also timed as a call, beside
    `save()`. lmz is half the size on the whole folder because it stores the weights of the two
    files once, while each of hptio's files stands alone.
    """
    with scratch_folder() as folder:
        source = Path(shutil.copytree(snapshot_download(model), folder / "source"))
        (alone := folder / "alone").mkdir()
        for name in ("config.json", "model.safetensors"):
            os.link(source / name, alone / name)
        yield _compare(f"The weights and config of {model}", alone, folder)
        yield compare_with_save(alone / "model.safetensors", folder)
        state = safetensors.torch.load_file(source / "model.safetensors")
        torch.save(state, source / "pytorch_model.bin")
        yield _compare("Its whole folder, with a pytorch_model.bin too", source, folder)


def _shelf_row(count: int) -> list[str]:
    with scratch_folder() as folder:
        for number in range(count):
            (home := folder / "shelf" / str(number)).mkdir(parents=True)
            safetensors.torch.save_file({"w": torch.randn(10_000)}, home / "model.safetensors")
            (home / "config.json").write_text("{}")
        row = [f"{count:,}"]
        for command, *dest in (["pack"], ["verify"], ["convert", folder / "out"], ["unpack"]):
            started = time.perf_counter()
            peak = peak_of(*HPTIO, command, folder / "shelf", *dest, "--threads", THREADS)
            row += [f"{time.perf_counter() - started:.1f}", f"{peak:.0f}"]
    return row


def report_shelf(most: int) -> Iterator[str]:
    """Time and peak memory over many small models. Each command runs once."""
    commands = ("pack in place", "verify", "convert", "unpack in place")
    header = ["Models", *(cell for name in commands for cell in (f"{name}, s", "MiB"))]
    rows = [_shelf_row(count) for count in (most // 10, most // 3, most)]
    yield table("Folders that each hold a model of 40 KB and its config", header, rows)


@contextmanager
def _mounted(command: list, point: Path) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            while not os.path.ismount(point):
                insist(process.poll() is None, str(command))
                time.sleep(0.05)
            yield process
        finally:
            subprocess.run(["fusermount3", "-u", point], check=False)
            process.terminate()


def _reading(path: Path, original: Path) -> Trial:
    def forget() -> None:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def read() -> None:
        block = bytearray(1 << 20)
        with path.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass

    return Trial(read, forget, lambda _: filecmp.cmp(path, original, shallow=False), is_slow=True)


def report_mount(model: str) -> Iterator[str]:
    """Reading a packed model through the mount.

    The reader takes 1 MiB at a time, with the page cache emptied. The limit is a server on the same
    FUSE library that only copies from memory.
    """
    with scratch_folder() as folder:
        source = Path(shutil.copytree(snapshot_download(model), folder / "source"))
        original, store = source / "model.safetensors", ["--store", folder / "store", "-q"]
        ours, theirs, bare = (folder / name for name in ("ours", "theirs", "bare"))
        theirs.mkdir()
        bare.mkdir()
        peak_of(*HPTIO, "pack", source, folder / "packed")
        peak_of(*LMZ, "add", source, *store)
        with (
            _mounted([*HPTIO, "mount", folder / "packed", ours], ours) as first,
            _mounted([*LMZ, "mount", theirs, *store], theirs) as second,
            _mounted(
                [sys.executable, "-m", "benchmarks.bare_mount", original, bare], bare
            ) as third,
        ):
            homes = {"hptio": ours, "lmz": theirs / source.name, _BARE: bare}
            seconds = median_seconds(
                {name: _reading(home / original.name, original) for name, home in homes.items()}
            )
            rows = []
            for (name, took), process in zip(seconds.items(), (first, second, third), strict=True):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = int(status.split("VmHWM:")[1].split()[0]) / 1024
                speed = original.stat().st_size / took / 1e9
                ratios = (f"{seconds[peer] / took:.2f}" for peer in ("lmz", _BARE))
                rows.append([name, f"{speed:.2f}", *ratios, f"{peak:.0f}"])
    title = f"Reading the weights of {model} in order through a mount"
    yield table(title, ["", "GB/s", "vs lmz", "vs the limit", "Peak, MiB"], rows)
