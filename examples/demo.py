"""Map a Llama-style model onto dataclasses, save it, load it, and compare every bit.

python examples/demo.py [FOLDER, FILE or hf://org/name]
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import ml_dtypes  # noqa: F401  (the safetensors library needs it for bfloat16)
import numpy as np
import safetensors.numpy

import hptio
from hptio import FromSafeTensors, Map, Savable


@dataclass
class Linear:
    weight: np.ndarray
    bias: np.ndarray | None = None


@dataclass
class Attention:
    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    o_proj: Linear


@dataclass
class Mlp:
    gate_proj: Linear
    up_proj: Linear
    down_proj: Linear


@dataclass
class Layer:
    attention: Annotated[Attention, Map("self_attn")]
    mlp: Mlp
    norm_before: Annotated[np.ndarray, Map("input_layernorm.weight")]
    norm_between: Annotated[np.ndarray, Map("post_attention_layernorm.weight")]


@dataclass
class Llama(Savable, FromSafeTensors):
    embedding: Annotated[np.ndarray, Map("model.embed_tokens.weight")]
    layers: Annotated[list[Layer], Map("model.layers")]
    norm: Annotated[np.ndarray, Map("model.norm.weight")]
    lm_head: Linear | None = None


@dataclass
class AnyModel(Savable, FromSafeTensors):
    """For other architectures. `hptio scaffold` writes proper classes for them."""

    tensors: Annotated[dict[str, np.ndarray], Map("")]


def seconds(load: Callable[[Path], object], path: Path) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        result = load(path)
        times.append(time.perf_counter() - started)
        del result
    return statistics.median(times[2:])


def main(source: str = "hf://HuggingFaceTB/SmolLM2-135M") -> None:
    model: Llama | AnyModel
    try:
        model = Llama.from_safetensors(source, strict=True)
    except hptio.SchemaError:
        print("This is no Llama, so its tensors go into a dataclass with one dict.")
        model = AnyModel.from_safetensors(source, strict=True)

    with tempfile.TemporaryDirectory() as folder:
        original, saved, restored = (
            Path(folder, name)
            for name in ("original.safetensors", "model.hpt", "restored.safetensors")
        )
        hptio.convert(source, original)
        model.save(saved)
        type(model).load(saved).to_safetensors(restored)

        expected, found = map(safetensors.numpy.load_file, (original, restored))
        if expected.keys() != found.keys() or any(
            (a.dtype, a.shape, a.tobytes())
            != (found[name].dtype, found[name].shape, found[name].tobytes())
            for name, a in expected.items()
        ):
            sys.exit("The weights that came back differ from the original.")
        print(f"{source} -> {type(model).__name__} -> .hpt -> {type(model).__name__}")
        print(f"All {len(expected)} tensors came back bit for bit.\n")

        for name, path, load in (
            ("safetensors, into NumPy", original, safetensors.numpy.load_file),
            ("hptio, checksums on", saved, type(model).load),
        ):
            size, taken = path.stat().st_size, seconds(load, path)
            share = size / original.stat().st_size
            print(f"{name:<24}{size / 1e6:8.1f} MB {share:7.1%}   loads in {taken * 1000:4.0f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
