"""A load with a port's rules, against safetensors with the same surgery in torch."""

import json
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import hptio
from benchmarks.contenders import Tensors, Weights
from benchmarks.method import Trial, insist, median_seconds, model_file, scratch_folder, table
from hptio import Map, Remap
from tests.support import peak_mebibytes

PORTS = Path(__file__).parent.parent / "examples/ports"
_Surgery = Callable[[Tensors, dict, Callable], Tensors]


def _meta_style(old: Tensors, config: dict, own: Callable) -> Tensors:
    """`own` gives memory of its own to a tensor that is only renamed."""

    def paired(weight: torch.Tensor, heads: int) -> torch.Tensor:
        return weight.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)

    embedding = own(old["model.embed_tokens.weight"])
    new = {"tok_embeddings": embedding, "output": embedding, "norm": own(old["model.norm.weight"])}
    for i in range(config["num_hidden_layers"]):
        q, k, v, o = (old[f"model.layers.{i}.self_attn.{x}_proj.weight"] for x in "qkvo")
        gate, up, down = (
            old[f"model.layers.{i}.mlp.{x}_proj.weight"] for x in ("gate", "up", "down")
        )
        q, k = paired(q, config["num_attention_heads"]), paired(k, config["num_key_value_heads"])
        new |= {
            f"layers.{i}.attention.wqkv": torch.cat([q, k, v]),
            f"layers.{i}.attention.wo": own(o),
            f"layers.{i}.feed_forward.w13": torch.cat([gate, up]),
            f"layers.{i}.feed_forward.w2": own(down),
            f"layers.{i}.attention_norm": own(old[f"model.layers.{i}.input_layernorm.weight"]),
            f"layers.{i}.ffn_norm": own(old[f"model.layers.{i}.post_attention_layernorm.weight"]),
        }
    return {f"{name}.weight": tensor for name, tensor in new.items()}


def _stacked(old: Tensors, config: dict, own: Callable) -> Tensors:
    count, head = (
        config["num_hidden_layers"],
        config["hidden_size"] // config["num_attention_heads"],
    )

    def stack(*names: str) -> torch.Tensor:
        """Transposed as they are stacked, which makes one copy."""
        parts = (old[f"model.layers.{i}.{name}.weight"] for i in range(count) for name in names)
        return torch.stack([part.t() for part in parts])

    return {
        "embedding": own(old["model.embed_tokens.weight"]),
        "norm": own(old["model.norm.weight"]),
        "layers.attention_norm": stack("input_layernorm"),
        "layers.mlp_norm": stack("post_attention_layernorm"),
        "layers.query": stack("self_attn.q_proj").unflatten(2, (-1, head)),
        "layers.key": stack("self_attn.k_proj").unflatten(2, (-1, head)),
        "layers.value": stack("self_attn.v_proj").unflatten(2, (-1, head)),
        "layers.out": stack("self_attn.o_proj").unflatten(1, (-1, head)),
        "layers.gate_up": stack("mlp.gate_proj", "mlp.up_proj").unflatten(0, (count, 2)),
        "layers.down": stack("mlp.down_proj"),
    }


def _load_row(title: str, folder: Path, rules: Path, surgery: _Surgery) -> list[str]:
    file, config = folder / "model.safetensors", json.loads((folder / "config.json").read_text())

    def mapped() -> Tensors:
        return surgery(safetensors.torch.load_file(file), config, torch.clone)

    def read() -> Tensors:
        return surgery(
            safetensors.torch.load_file(file, backend="pread"), config, lambda each: each
        )

    ours, is_right = partial(hptio.load, remap=rules, framework="torch"), Weights(mapped()).match
    calls = {"mapped": mapped, "pread": read}
    calls |= {"hptio": partial(ours, file), "packed": partial(ours, folder / "model.hpt")}
    seconds = median_seconds({name: Trial(call, check=is_right) for name, call in calls.items()})
    best = min(seconds["mapped"], seconds["pread"])
    times = (f"{1000 * each:.0f}" for each in seconds.values())
    return [title, *times, *(f"{best / seconds[name]:.2f}" for name in ("hptio", "packed"))]


def _report_loads(model: str) -> str:
    from huggingface_hub import hf_hub_download

    original = model_file(model)
    is_local = Path(model).is_file()
    config = (
        original.with_name("config.json") if is_local else hf_hub_download(model, "config.json")
    )
    with scratch_folder() as folder:
        shutil.copy(config, folder / "config.json")
        hptio.convert(shutil.copy(original, folder / "model.safetensors"), folder / "model.hpt")
        rows = [
            _load_row("Meta's layout", folder, PORTS / "llama_torch.json", _meta_style),
            _load_row("Stacked and transposed", folder, PORTS / "llama_jax.json", _stacked),
        ]
    header = ["Mapped, ms", "pread, ms", "hptio, ms", "From .hpt, ms", "Speed-up", "From .hpt"]
    return table(f"Loading {model} with a port's rules", ["", *header], rows)


def _report_conversions(nbytes: float) -> str:
    """Sixteen matrices, which the last case makes into one tensor that is transposed throughout."""
    rows = max(1, int(nbytes / 16 / 4 / 4096) // 256) * 256
    matrix = np.random.default_rng(0).standard_normal((rows, 4096), np.float32)
    rope = {"rearrange": "(h two r) d -> (h r two) d", "sizes": {"two": 2, "r": 64}}
    cases = {
        "Fused, with RoPE order": {"qk.{i}": Map(concat=[Map("q.{i}", **rope), "k.{i}"])},
        "Split by columns": {
            f"{{x}}.{{i}}.{n}": Map("{x}.{i}", split=(1, 1), part=n, axis=1) for n in range(2)
        },
        "Stacked and transposed": {"{x}": Map("{x}.{i}", stack="i", transpose=True)},
        "All as one transposed tensor": {
            "all": Map(concat=["q.{i}", "k.{i}"], stack="i", rearrange="i a b -> b (i a)")
        },
    }
    lines = []
    with scratch_folder(on_disk=True) as folder:
        source, result, rules = (
            folder / n for n in ("in.safetensors", "out.safetensors", "r.json")
        )
        hptio.save({f"{x}.{i}": matrix + ord(x) + i / 8 for x in "qk" for i in range(8)}, source)
        for title, case in cases.items():
            Remap(case).save(rules)
            peaks = []
            for dest in result, result.with_suffix(".hpt"):
                peaks.append(peak_mebibytes("convert", source, dest, "--remap", rules))
                back = folder / "back.safetensors"
                hptio.export(dest, back, like=source, remap=rules, force=True, durable=False)
                insist(hptio.diff(back, source).same, title)
                dest.unlink()
            lines.append([title, *(f"{peak:.0f}" for peak in peaks)])
    title = f"Peak memory of `hptio convert --remap` on {16 * matrix.nbytes / 1e9:.2f} GB"
    return table(title, ["", "To safetensors, MiB", "To .hpt, MiB"], lines)


def report(model: str, nbytes: float) -> Iterator[str]:
    """Loads and conversions with the rules of two whole ports.

    safetensors does the same surgery in torch, from a mapped file or after `pread`, and the faster
    of the two counts. Where every tensor is transposed, half of hptio's time goes on that copy. The
    peaks are those of the whole process.
    """
    yield _report_loads(model)
    yield _report_conversions(nbytes)
