"""From a folder to a language model's first logits, beside transformers on the unpacked folder."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import hptio
from benchmarks.conditions import bytes_from_disk, sync
from benchmarks.method import (
    SETTINGS,
    THREADS,
    Trial,
    extra_peak_mebibytes,
    in_new_process,
    median_seconds,
    model_file,
    scratch_folder,
    table,
)

STOCK, OURS = "transformers", "hptio.from_pretrained"


def _first_logits(name: str, folder: Path) -> tuple[torch.Tensor, object]:
    """With the model, which is then freed outside the clock."""
    import transformers

    transformers.logging.disable_progress_bar()
    cls = transformers.AutoModelForCausalLM
    model = hptio.from_pretrained(cls, folder) if name == OURS else cls.from_pretrained(folder)
    with torch.no_grad():
        return model(torch.arange(8)[None]).logits, model


def _peak(name: str, folder: Path) -> float:
    """Above that of a process that has imported everything."""
    import transformers

    torch.set_num_threads(THREADS)
    config = transformers.AutoConfig.from_pretrained(folder)
    _ = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], hptio.from_pretrained
    return extra_peak_mebibytes(partial(_first_logits, name, folder))[0]


def _evicting(file: Path, load: Callable[[], object]) -> Callable[[], None]:
    (evict := partial(sync, file, evict=True))()
    before = bytes_from_disk()
    load()
    if bytes_from_disk() - before < 0.99 * file.stat().st_size:
        raise SystemExit(f"files in {SETTINGS.disk} stay in memory; name a folder with --disk")
    return evict


def report(model: str) -> Iterator[str]:
    """A packed model in transformers, beside the unpacked one.

    The time runs from the call to the logits of 8 tokens, in a process that has imported
    everything. With a warm cache, transformers only maps its file, and nearly all its time goes on
    building and running the model. hptio pays that too, so transformers' warm time over its cold
    one is the least ratio that a loader could reach from this disk.
    """
    from huggingface_hub import hf_hub_download

    with scratch_folder(on_disk=True) as scratch:
        folders = {STOCK: scratch / "plain", OURS: scratch / "packed"}
        folders[STOCK].mkdir()
        for file in (model_file(model), hf_hub_download(model, "config.json")):
            shutil.copy(file, folders[STOCK])
        hptio.pack(*folders.values())
        expected = _first_logits(STOCK, folders[STOCK])[0]
        trials = {}
        for name, folder in folders.items():
            load = partial(_first_logits, name, folder)
            trial = partial(Trial, load, check=lambda result: torch.equal(result[0], expected))
            trials[f"cold {name}"] = trial(_evicting(next(folder.glob("model.*")), load))
            trials[f"warm {name}"] = trial()
        seconds = median_seconds(trials)
        peaks = {name: in_new_process(_peak, name, folder) for name, folder in folders.items()}
    rows = {
        "Cold disk, ms": {name: 1000 * seconds[f"cold {name}"] for name in folders},
        "Warm cache, ms": {name: 1000 * seconds[f"warm {name}"] for name in folders},
        "Peak memory, MiB": peaks,
    }
    yield table(
        f"The first logits of {model}",
        ["", STOCK, f"`{OURS}`", "Ratio"],
        [
            [what, f"{each[STOCK]:.0f}", f"{each[OURS]:.0f}", f"{each[OURS] / each[STOCK]:.2f}"]
            for what, each in rows.items()
        ],
    )
