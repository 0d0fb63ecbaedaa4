"""slerp and TIES beside mergekit, from folders to a folder, each merge in a process of its own."""

import shutil
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.method import (
    SETTINGS,
    THREADS,
    in_new_process,
    insist,
    model_file,
    peak_mebibytes,
    scratch_folder,
    table,
)

METHODS, T, DENSITY = ("slerp", "ties"), 0.3, 0.5


def _hptio(method: str, base: str, tuned: str, dest: str) -> Callable[[], object]:
    from hptio import merge

    options = {"format": "safetensors", "threads": THREADS, "durable": False}
    if method == "slerp":
        return partial(merge, [base, tuned], dest, method=method, t=T, **options)
    return partial(merge, [tuned], dest, method=method, base=base, density=DENSITY, **options)


def _mergekit(method: str, base: str, tuned: str, dest: str) -> Callable[[], object]:
    import torch
    from mergekit.config import MergeConfiguration
    from mergekit.merge import MergeOptions, run_merge

    torch.set_num_threads(THREADS)
    config = MergeConfiguration(
        merge_method=method,
        base_model=base,
        models=[{"model": base}, {"model": tuned}],
        parameters={"t": T} if method == "slerp" else {"density": DENSITY, "weight": 1},
        dtype="float32",
        out_dtype="bfloat16",
    )
    options = MergeOptions(quiet=True, copy_tokenizer=False, write_model_card=False)
    return partial(run_merge, config, dest, options)


CONTENDERS = {"mergekit": _mergekit, "hptio": _hptio}


def _merge(name: str, *job: str) -> tuple[float, float]:
    """The seconds after the imports, and the peak of the whole process."""
    call = CONTENDERS[name](*job)
    started = time.perf_counter()
    call()
    return time.perf_counter() - started, peak_mebibytes()


def _agree(method: str, ours: Any, theirs: Any, base: Any, tuned: Any) -> bool:
    """To a step of bfloat16, or to float32's error where terms cancel."""
    is_apart = ~ours.isclose(theirs, rtol=2**-7, atol=1e-6)
    if method == "slerp" or not is_apart.any():
        return not is_apart.any()
    # Of the differences that equal the cut exactly, each program may keep any, but as many.
    sizes = (tuned.float() - base.float()).abs()
    cut, *others = sizes[is_apart].unique()
    is_cut = (sizes > cut).sum() < int(DENSITY * sizes.numel()) <= (sizes >= cut).sum()
    return bool(is_cut and not others and (ours != base).sum() == (theirs != base).sum())


def _equal_share(method: str, *folders: Path) -> float:
    from safetensors.torch import load_file

    models = [load_file(next(folder.glob("*.safetensors"))) for folder in folders]
    ours, theirs = models[:2]
    for name in ours | theirs:
        insist(_agree(method, *(model[name] for model in models)), f"hptio or mergekit, in {name},")
    equal = sum(int((ours[name] == theirs[name]).sum()) for name in ours)
    return equal / sum(tensor.numel() for tensor in ours.values())


def _rows(method: str, base: Path, tuned: Path) -> Iterator[list[str]]:
    runs: dict[str, list[tuple[float, ...]]] = {name: [] for name in CONTENDERS}
    for _ in range(SETTINGS.rounds):
        for name in CONTENDERS:
            shutil.rmtree(dest := base.with_name(name), ignore_errors=True)
            started = time.perf_counter()
            inside = in_new_process(_merge, name, method, str(base), str(tuned), str(dest))
            runs[name].append((time.perf_counter() - started, *inside))
    share = _equal_share(method, base.with_name("hptio"), base.with_name("mergekit"), base, tuned)
    medians = {name: [*map(statistics.median, zip(*runs[name], strict=True))] for name in runs}
    for name, (whole, merge, peak) in medians.items():
        versus = [f"{medians['mergekit'][1] / merge:.1f}", f"{100 * share:.3f}"]
        cells = [f"{whole:.2f}", f"{merge:.2f}", f"{peak:.0f}"]
        yield [f"{method}, {name}", *cells, *(versus if name == "hptio" else ["", ""])]


def report(base: str, tuned: str, methods: tuple[str, ...] = METHODS) -> Iterator[str]:
    """slerp and TIES beside mergekit, from folders to a folder of safetensors.

    Each merge runs in a new process. `slerp` has `t=0.3`, and `ties` takes the larger half of the
    fine-tune's differences. Both programs compute in float32 and write bfloat16. "Merge alone"
    leaves out the imports, and the peak is the whole process's.

    A value that is not equal to mergekit's must be within one step of bfloat16, or 1e-6. The
    exception is in `ties`, where many differences equal the cut exactly: both programs keep as many
    of those, but not the same ones.
    """
    from huggingface_hub import hf_hub_download

    with scratch_folder() as scratch:
        folders = scratch / "base", scratch / "tuned"
        for model, folder in zip((base, tuned), folders, strict=True):
            folder.mkdir()
            for file in (model_file(model), hf_hub_download(model, "config.json")):
                shutil.copy(file, folder)
        rows = [row for method in methods for row in _rows(method, *folders)]
    yield table(
        f"{base} and {tuned}, beside mergekit {version('mergekit')}",
        ["", "Process, s", "Merge alone, s", "Peak, MiB", "Speed of the merge", "Equal values, %"],
        rows,
    )
