"""The store: a family in any order, a Hub cache, and a thousand small models."""

import hashlib
import os
import random
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import permutations
from pathlib import Path

import safetensors.torch
import torch
from huggingface_hub import snapshot_download

import hptio
from benchmarks.ggufs import gguf_file
from benchmarks.method import THREADS, insist, model_file, scratch_folder, table
from benchmarks.packing import HPTIO, LMZ, peak_of

_GGUFS = ("F16", "Q8_0", "Q4_0", "Q4_K_M")
#: Three of them are fine-tunes of another, and one has the weights of another in ONNX.
_FAMILIES = [
    ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"],
    [
        "distilbert/distilbert-base-uncased",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    ],
    ["google-bert/bert-base-cased", "dslim/bert-base-NER"],
    ["sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"],
    ["timm/resnet18.a1_in1k"],
    ["openai/whisper-tiny"],
]


def _size(path: Path) -> int:
    """Of all the real files there."""
    return sum(each.lstat().st_size for each in [path, *path.rglob("*")] if not each.is_dir())


def _timed(*command: object) -> tuple[float, float]:
    """Seconds, and the peak memory in MiB."""
    os.sync()
    started = time.perf_counter()
    peak = peak_of(*command)
    return time.perf_counter() - started, peak


def _add(store: Path, *paths: Path) -> tuple[float, float]:
    return _timed(*HPTIO, "store", "add", *paths, "--store", store, "--threads", THREADS)


def _digests(folder: Path) -> dict[Path, bytes]:
    return {
        each.relative_to(folder): hashlib.file_digest(each.open("rb"), "sha256").digest()
        for each in folder.rglob("*")
        if each.is_file()
    }


def _make_family(base: str, tuned: str, folder: Path) -> list[str]:
    """Returns the files' names, sources first."""
    folder.mkdir()
    shutil.copyfile(model_file(base), folder / "base.safetensors")
    shutil.copyfile(model_file(tuned), folder / "tuned.safetensors")
    state = safetensors.torch.load_file(model_file(tuned))
    torch.save(state, folder / "tuned.bin")
    wide = {name: tensor.float() for name, tensor in state.items()}
    safetensors.torch.save_file(wide, folder / "float32.safetensors")
    names = ["base.safetensors", "tuned.safetensors", "tuned.bin", "float32.safetensors"]
    return names + [gguf_file(tuned, name, folder).name for name in _GGUFS]


def _peers(source: Path, out: Path) -> dict[str, list[object]]:
    return {
        "`hptio pack`": [*HPTIO, "pack", source, out, "--threads", THREADS],
        "`lmz compress`": [*LMZ, "c", source, out, "-q", "-j", THREADS],
        "`lmz add`": [*LMZ, "add", source, "--store", out, "-q", "-j", THREADS],
        "`tar --zstd`": ["tar", "-I", f"zstd -T{THREADS}", "-cf", out, "-C", source, "."],
    }


def report_family(base: str, tuned: str) -> Iterator[str]:
    """One family of models in the store, added in several orders.

    Each `add` reads every object back from the disk, and checks it against its original's SHA-256.
    The GGUFs need `llama-quantize` on `PATH`.
    """
    with scratch_folder(on_disk=True) as folder:
        names = _make_family(base, tuned, source := folder / "source")
        raw, digests, rows = _size(source), _digests(source), []
        (work := folder / "work").mkdir()
        hptio.pack(source / names[0], work)
        hptio.pack(source / names[1], work, base=source / names[0])
        least = _size(work)

        def row(name: str, size: int, *calls: tuple[float, float]) -> None:
            cost = (sum(s for s, _ in calls), max(peak for _, peak in calls)) if calls else ()
            figures = [f"{cost[0]:.1f}", f"{cost[1]:.0f}"] if calls else ["", ""]
            rows.append([name, f"{size / 1e6:,.1f}", f"{size / least:.3f}", *figures])
            shutil.rmtree(work)
            work.mkdir()

        row("Raw", raw)
        row("The base and the fine-tune's delta alone", least)
        orders = {
            "in one call": [names],
            "a file at a time, sources first": [[name] for name in names],
            "a file at a time, sources last": [[name] for name in reversed(names)],
        }
        for seed in (1, 2):
            shuffled = random.Random(seed).sample(names, len(names))
            orders[f"a file at a time, shuffle {seed}"] = [[name] for name in shuffled]
        for name, calls in orders.items():
            models, store = shutil.copytree(source, work / "models"), work / "store"
            costs = [_add(store, *(models / file for file in call)) for call in calls]
            size = _size(work)
            hptio.Store(store).restore(models)
            insist(_digests(models) == digests, name)
            row(f"`hptio store add`, {name}", size, *costs)
        models = shutil.copytree(source, work / "models")
        cost = _timed(*HPTIO, "pack", models, "--threads", THREADS)
        row("`hptio pack`, in place", _size(work), cost)
        for name, command in _peers(source, work / "out").items():
            cost = _timed(*command)
            row(name, _size(work), cost)
    title = f"{base}, and {tuned} as safetensors, .bin, float32 and {len(_GGUFS)} GGUFs"
    yield table(title, ["", "MB", "vs base and delta", "s", "Peak, MiB"], rows)


def _paired_by_hand(files: list[Path], folder: Path) -> int:
    """The least that `pack` leaves of one or two files, with either as the other's base."""
    sizes = []
    for first, *others in permutations(files):
        reports = [hptio.pack(first, folder, dry_run=True)]
        reports += [hptio.pack(each, folder, base=first, dry_run=True) for each in others]
        sizes.append(sum(report.stored_bytes for report in reports))
    return min(sizes)


def report_cache() -> Iterator[str]:
    """A Hub cache in the store, beside `pack` with bases that were chosen by hand."""
    with scratch_folder(on_disk=True) as folder:
        cache, store, by_hand, weights = folder / "hub", folder / "store", 0, 0
        for family in _FAMILIES:
            files = []
            for model in family:
                name = "onnx/model.onnx" if model.startswith("Xenova/") else "model.safetensors"
                wanted = [name, "config.json", "tokenizer.json"]
                files.append(
                    Path(snapshot_download(model, cache_dir=cache, allow_patterns=wanted), name)
                )
            weights += sum(file.stat().st_size for file in files)
            by_hand += _paired_by_hand(files, folder)
        raw = _size(cache)
        seconds, peak = _add(store, cache)
        size, by_hand = _size(cache) + _size(store), by_hand + raw - weights
        insist(hptio.Store(store).verify().nbytes == weights, "the store")
    rows = [
        ["Raw", f"{raw / 1e6:,.1f}", f"{raw / by_hand:.4f}", "", ""],
        ["`pack`, with the best pairing by hand", f"{by_hand / 1e6:,.1f}", "1", "", ""],
        ["`hptio store add`", f"{size / 1e6:,.1f}", f"{size / by_hand:.4f}"],
    ]
    rows[-1] += [f"{seconds:.1f}", f"{peak:.0f}"]
    title = f"A Hub cache of {sum(map(len, _FAMILIES))} repositories"
    yield table(title, ["", "MB", "vs by hand", "s", "Peak, MiB"], rows)


def _one_more(counts: list[int], is_family: bool) -> list[str]:
    """The median milliseconds of an `add`. Stores of these sizes take turns."""
    torch.manual_seed(0)
    base, times = torch.randn(8, 64, 64), {count: [] for count in counts}
    with scratch_folder() as folder:

        def add(store: Path, number: int) -> float:
            noise = torch.randn_like(base)
            values = (base + 0.02 * noise * bool(number) if is_family else noise).bfloat16()
            path = Path(tempfile.mkdtemp(dir=folder), "model.safetensors")
            safetensors.torch.save_file({f"w{n}": w.clone() for n, w in enumerate(values)}, path)
            started = time.perf_counter()
            (file, *_) = hptio.Store(store).add(path, threads=THREADS).files
            insist(bool(file.bases) == (is_family and number > 0), "the choice of relatives")
            return time.perf_counter() - started

        for number in range(max(counts)):
            add(folder / "store", number)
            if number + 1 in counts:
                shutil.copytree(folder / "store", folder / str(number + 1), symlinks=True)
        for _ in range(21):
            for count in counts:
                times[count].append(add(folder / str(count), count))
    return [f"{1000 * statistics.median(each):.1f}" for each in times.values()]


def report_many(most: int) -> Iterator[str]:
    """The time to add one more model, as the store grows."""
    counts = [most // 10, most // 3, most]
    rows = [
        ["Strangers", *_one_more(counts, False)],
        ["Fine-tunes of one base", *_one_more(counts, True)],
    ]
    header = ["", *(f"{count:,} models" for count in counts)]
    yield table("Milliseconds to add one more model of 66 KB", header, rows)
