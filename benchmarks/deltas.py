"""A model stored as its difference from another."""

import shutil
from collections.abc import Iterator

import torch

import hptio
from benchmarks import speed
from benchmarks.contenders import LEVEL_9, Weights, with_hptio
from benchmarks.method import model_file, scratch_folder


def _sparsely_changed(weights: Weights) -> Weights:
    """One element in a hundred, at random places, gets noise of the tensor's own scale."""
    generator = torch.Generator().manual_seed(0)
    changed = {name: tensor.clone() for name, tensor in weights.tensors.items()}
    for tensor in filter(torch.is_floating_point, changed.values()):
        values = tensor.view(-1)
        places = torch.rand(len(values), generator=generator) < 0.01
        noise = torch.randn(int(places.sum()), generator=generator) * values.abs().float().mean()
        values[places] += noise.to(tensor.dtype)
    return Weights(changed)


def report(base: str, tuned: str) -> Iterator[str]:
    """A fine-tune, stored as its difference from the base.

    A load reads and checks the base too. A save first encodes chunks with and without the base,
    until it is certain to save 1%.
    """
    original, weights = Weights.read(model_file(base)), Weights.read(model_file(tuned))
    sparse = _sparsely_changed(original)
    with scratch_folder() as folder:
        plain, packed = folder / "base.safetensors", folder / "base.hpt"
        shutil.copyfile(model_file(base), plain)
        hptio.save(original.tensors, packed)
        cases = {
            "Over safetensors": (weights, plain, None),
            "Over safetensors, level 9": (weights, plain, LEVEL_9),
            "Over .hpt": (weights, packed, None),
            "Over .hpt, level 9": (weights, packed, LEVEL_9),
            "The base with 1% of its elements changed, over safetensors": (sparse, plain, None),
        }
        contenders = {
            name: with_hptio(each, folder / f"{number}.hpt", base=over, compress=compress)
            for number, (name, (each, over, compress)) in enumerate(cases.items())
        }
        contenders["The default, without a base"] = with_hptio(weights, folder / "alone.hpt")
        contenders["Level 9, without a base"] = with_hptio(
            weights, folder / "9.hpt", compress=LEVEL_9
        )
        results = speed.compare(weights, contenders)
        yield speed.tabulate(f"{tuned} over {base}", results, ("the default",))
