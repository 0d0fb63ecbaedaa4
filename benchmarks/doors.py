"""Slices, other frameworks and other formats, each beside the library that users have for it."""

import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import safetensors.flax
import safetensors.numpy
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hptio
from benchmarks.method import THREADS, Trial, median_seconds, model_file, scratch_folder, table

Tensors = dict[str, torch.Tensor]
_ROWS, _COLUMNS = 4096, 14336
_OPTIONS = {"threads": THREADS, "durable": False}


def _as_torch(value: object) -> torch.Tensor:
    return value if torch.is_tensor(value) else hptio.Tensor(np.array(value)).torch()


def _equal(found: dict[str, object], expected: Tensors) -> bool:
    same = (torch.equal(_as_torch(found[name]), each) for name, each in expected.items())
    return len(found) == len(expected) and all(same)


def _row(job: str, peer: str, ours: Trial, theirs: Trial) -> list[str]:
    mine, other = median_seconds({job: ours, peer: theirs}).values()
    return [job, peer, f"{mine * 1e3:.1f}", f"{other / mine:.2f}"]


def _loads(job: str, peer: str, expected: Tensors, *calls: Callable[[], object]) -> list[str]:
    return _row(job, peer, *(Trial(c, check=lambda found: _equal(found, expected)) for c in calls))


def _saves(
    job: str, peer: str, path: Path, expected: Tensors, *calls: Callable[[], object]
) -> list[str]:
    def is_right(_: object) -> bool:
        return _equal(hptio.load(path), expected)

    return _row(
        job, peer, *(Trial(c, lambda: path.unlink(missing_ok=True), is_right) for c in calls)
    )


def _slices(tensors: Tensors, folder: Path) -> Iterator[list[str]]:
    values = torch.cat([each.reshape(-1) for each in tensors.values()])
    matrix = values.repeat(-(-_ROWS * _COLUMNS // len(values)))[-_ROWS * _COLUMNS :].view(_ROWS, -1)
    hptio.save({"w": matrix}, packed := folder / "matrix.hpt")
    save_file({"w": matrix.clone()}, plain := folder / "matrix.safetensors")
    jobs = {
        "An eighth of the rows": [np.s_[512:1024]],
        "An eighth of the columns": [np.s_[:, 1792:3584]],
        "100 random rows, one at a time": random.Random(0).sample(range(_ROWS), 100),
    }
    for job, indices in jobs.items():

        def ours(indices: list[object] = indices) -> Tensors:
            with hptio.open(packed) as checkpoint:
                tensor = checkpoint["w"]
                return {str(index): tensor[index] for index in indices}

        def theirs(indices: list[object] = indices) -> Tensors:
            with safe_open(plain, "pt") as file:
                tensor = file.get_slice("w")
                return {str(index): tensor[index].clone() for index in indices}

        yield _loads(job, "safetensors", {str(n): matrix[n] for n in indices}, ours, theirs)


def _frameworks(tensors: Tensors, folder: Path) -> Iterator[list[str]]:
    import jax

    hptio.save(tensors, packed := folder / "model.hpt")
    save_file(tensors, plain := folder / "model.safetensors")

    def halved(tree: Tensors) -> Tensors:
        return {name: each.bfloat16() for name, each in tree.items()}

    yield _loads(
        "Load float32 as bfloat16",
        "safetensors",
        halved(tensors),
        lambda: hptio.load(packed, dtype="bfloat16", threads=THREADS),
        lambda: halved(load_file(plain)),
    )
    yield _loads(
        "Load into JAX",
        "safetensors",
        tensors,
        lambda: jax.block_until_ready(hptio.load(packed, framework="jax", threads=THREADS)),
        lambda: jax.block_until_ready(safetensors.flax.load_file(plain)),
    )


def _formats(tensors: Tensors, folder: Path) -> Iterator[list[str]]:
    arrays = {name: each.numpy() for name, each in tensors.items()}
    peers = {
        ".safetensors": ("safetensors", tensors, lambda path: save_file(tensors, path), None),
        ".pt": ("torch", tensors, lambda path: torch.save(tensors, path), torch.load),
        ".npz": ("NumPy", arrays, lambda p: np.savez(p, **arrays), lambda p: dict(np.load(p))),
    }
    for suffix, (peer, tree, save, load) in peers.items():
        path = folder / f"other{suffix}"
        ours = partial(hptio.save, tree, path, **_OPTIONS)
        yield _saves(f"Save {suffix}", peer, path, tensors, ours, partial(save, path))
        if load:
            ours = partial(hptio.load, path, threads=THREADS)
            yield _loads(f"Load {suffix}", peer, tensors, ours, partial(load, path))


def _dequantising(tensors: Tensors, folder: Path) -> list[str]:
    writer, kind = (
        gguf.GGUFWriter(path := folder / "q.gguf", "llama"),
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, each in tensors.items():
        if each.ndim == 2 and not each.shape[1] % 32:
            writer.add_tensor(name[-60:], gguf.quantize(each.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def expanded() -> dict[str, np.ndarray]:
        return {
            each.name: gguf.dequantize(each.data, kind) for each in gguf.GGUFReader(path).tensors
        }

    return _saves(
        "Dequantise Q8_0 to safetensors",
        "gguf",
        out := folder / "plain.safetensors",
        {name: torch.from_numpy(each) for name, each in expanded().items()},
        lambda: hptio.convert(
            path, out, dequantize=True, dtype="float32", allow="drop", **_OPTIONS
        ),
        lambda: safetensors.numpy.save_file(expanded(), out),
    )


def report(half_model: str, float32_model: str) -> Iterator[str]:
    """Slices, other frameworks and other formats, each beside the library that users have for it.

    Slices are of 4,096 by 14,336 bfloat16 values from SmolLM2, and include opening the file. The
    other rows have DistilBERT. A speed is the peer's time over hptio's, and safetensors' slices are
    cloned. Columns lie in every block, so hptio reads, checks and decodes the whole tensor for
    them.
    """
    tensors = {n: each.float().clone() for n, each in load_file(model_file(float32_model)).items()}
    with scratch_folder() as folder:
        rows = [
            *_slices(load_file(model_file(half_model)), folder),
            *_frameworks(tensors, folder),
            *_formats(tensors, folder),
            _dequantising(tensors, folder),
        ]
    yield table("Other ways in and out", ["Job", "Against", "ms", "Speed"], rows)
