"""Real steps of training as deltas: their size, and patching a model with them."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import safetensors.torch
import torch

import hptio
from benchmarks.contenders import Tensors, as_bytes
from benchmarks.method import SETTINGS, THREADS, Trial, median_seconds, scratch_folder, table

LEARNING_RATE, TOKENS = 1e-5, 128
#: The step of the base, and that of the result.
PAIRS = [(0, 1), (0, 10), (9, 10)]


def _trained(model: str) -> dict[int, Tensors]:
    """The bfloat16 weights by step. They are kept on the disk, since training takes minutes."""
    name = hashlib.sha256(repr((model, LEARNING_RATE, TOKENS)).encode()).hexdigest()[:12]
    folder = Path(SETTINGS.disk, f"hptio-steps-{name}")
    paths = {step: folder / f"{step}.safetensors" for pair in PAIRS for step in pair}
    if not all(path.exists() for path in paths.values()):
        folder.mkdir(exist_ok=True)
        for step, weights in zip(range(max(paths) + 1), _training(model), strict=False):
            if step in paths:
                safetensors.torch.save_file(weights, paths[step])
    return {step: hptio.load(path, framework="torch") for step, path in paths.items()}


def _training(model: str) -> Iterator[Tensors]:
    """Language modelling on Python's reference manual, with float32 master weights."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    master = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    text = topics["execmodel"] + topics["naming"]
    tokens = AutoTokenizer.from_pretrained(model)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(master.parameters(), lr=LEARNING_RATE, fused=True)
    for batch in tokens.split(TOKENS, dim=1):
        yield {name: each.detach().bfloat16() for name, each in master.named_parameters()}
        master(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def _bits(counts: np.ndarray) -> float:
    counts = counts[counts > 0]
    return float(-(counts * np.log2(counts / counts.sum())).sum())


def _entropies(new: Tensors, old: Tensors) -> tuple[float, float, float]:
    """How many values changed; and the bits of the differences, alone and given the exponent."""
    changed, alone, given = 0, 0.0, 0.0
    for name in old:
        before, after = (as_bytes(each[name]).view(np.uint16).ravel() for each in (old, new))
        exponents, moved = (before >> 7).astype(np.uint8), np.flatnonzero(before != after)
        differences, of_moved = after[moved] - before[moved], exponents[moved]
        changed += len(moved)
        alone += _bits(np.append(np.bincount(differences), len(before) - len(moved)))
        totals = np.bincount(exponents)
        for exponent in np.unique(of_moved):
            counts = np.unique(differences[of_moved == exponent], return_counts=True)[1]
            given += _bits(np.append(counts, totals[exponent] - counts.sum()))
    return changed, alone, given


def _seconds(new: Tensors, old: Tensors, delta: Path, whole: Path) -> dict[str, float]:
    target = {name: tensor.clone() for name, tensor in old.items()}

    def reset() -> None:
        for name, tensor in old.items():
            target[name].copy_(tensor)

    def is_right(_: object) -> bool:
        return all(np.array_equal(as_bytes(target[name]), as_bytes(new[name])) for name in new)

    calls = {
        "patch": lambda: hptio.load_into(target, delta, base=target, threads=THREADS),
        "load_into": lambda: hptio.load_into(target, whole, threads=THREADS),
    }
    trials = {name: Trial(call, reset, is_right) for name, call in calls.items()}
    return median_seconds(trials | {"load": Trial(lambda: hptio.load(whole, threads=THREADS))})


def report(model: str) -> Iterator[str]:
    """Real steps of training as deltas: their size, and the time to patch a model with them.

    The model trains with AdamW at a learning rate of 1e-5, on 128 tokens a step, with float32
    master weights that start from its bfloat16 ones. Each entropy is that of the differences as
    integers, with one static model for each tensor, or for each exponent of each tensor's base. It
    leaves out the cost of describing those models. The sizes are of whole files.

    A patch is `load_into` with the target as its base. The full loads read the same weights from an
    `.hpt` file without a base.
    """
    weights, sizes, times = _trained(model), [], []
    raw = sum(tensor.nbytes for tensor in weights[0].values())
    with scratch_folder() as folder:
        delta, whole = folder / "delta.hpt", folder / "whole.hpt"
        for first, last in PAIRS:
            old, new, label = weights[first], weights[last], f"Step {last} over step {first}"
            hptio.save(new, delta, base=old, compress="weights")
            dense = delta.stat().st_size
            hptio.save(new, delta, base=old)
            hptio.save(new, whole)
            size, (changed, alone, given) = delta.stat().st_size, _entropies(new, old)
            shares = [2 * changed, alone / 8, given / 8, dense, size]
            cells = [f"{100 * each / raw:.2f}" for each in shares]
            sizes.append([label, *cells, f"{8 * size / given:.2f}x"])
            seconds = _seconds(new, old, delta, whole)
            cells = [f"{1000 * each:.1f}" for each in seconds.values()]
            times.append([label, *cells, f"{seconds['load_into'] / seconds['patch']:.2f}x"])
    header = [
        "Changed",
        "Entropy",
        "Given the exponent",
        "`weights`",
        "Default",
        "Of the latter entropy",
    ]
    yield table(f"Per cent of the bfloat16 weights, {model}", ["", *header], sizes)
    header = ["Patch", "Full `load_into`", "Full `load`", "Patch's speed vs `load_into`"]
    yield table("Milliseconds to bring the weights up to date", ["", *header], times)
