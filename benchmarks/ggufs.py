"""Real GGUF files of a Llama or GPT-2 model of the Hub, quantised by llama.cpp's own programs.

`python -m benchmarks.ggufs MODEL FOLDER Q8_0 Q4_K_M.imatrix` makes some. `llama-quantize` and
`llama-imatrix` must be on the PATH.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

_CALIBRATION = Path(__file__).parent.parent / "docs" / "reference" / "architecture.md"

Tensors = Iterator[tuple[str, torch.Tensor]]


def _llama(writer: gguf.GGUFWriter, config: dict[str, Any], tensors: dict[str, Any]) -> Tensors:
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_pre("smollm")
    for name, tensor in tensors.items():
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head, where transformers rotates its halves.
            tensor = tensor.view(count, 2, -1, tensor.shape[1]).transpose(1, 2).flatten(0, 2)
        yield name, tensor


def _gpt2(writer: gguf.GGUFWriter, config: dict[str, Any], tensors: dict[str, Any]) -> Tensors:
    writer.add_context_length(config["n_ctx"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_tokenizer_pre("gpt-2")
    for name, tensor in tensors.items():
        if not name.endswith(".attn.bias"):  # The causal mask.
            is_conv1d = name.endswith(("c_attn.weight", "c_proj.weight", "c_fc.weight"))
            yield name, tensor.T if is_conv1d else tensor


_ARCHITECTURES = {"llama": (gguf.MODEL_ARCH.LLAMA, _llama), "gpt2": (gguf.MODEL_ARCH.GPT2, _gpt2)}


def write_f16(model: Path, path: Path) -> None:
    """Lay the model in a folder out as llama.cpp's converter does."""
    config, tokenizer = (
        json.loads((model / name).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    architecture, describe = _ARCHITECTURES[config["model_type"]]
    layers = config.get("num_hidden_layers") or config["n_layer"]
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_block_count(layers)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(architecture, layers)
    for name, tensor in describe(writer, config, load_file(model / "model.safetensors")):
        name = names.get_name(name, try_suffixes=[".weight", ".bias"])
        is_half = tensor.ndim > 1 and name != "position_embd.weight"
        writer.add_tensor(name, (tensor.half() if is_half else tensor.float()).contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _run(*command: str | Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")


def gguf_file(model: str, name: str, folder: Path) -> Path:
    """Make `folder/<name>.gguf`, unless it is there. A folder holds the files of one model.

    The name is `F16`, or a type of `llama-quantize` such as `Q4_K_M`. With `.imatrix` after the
    type, the quantiser is given an importance matrix, which is the file named `imatrix`.
    """
    path = folder / f"{name}.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"partial-{os.getpid()}-{path.name}"
    if name == "F16":
        files = ["config.json", "tokenizer.json", "model.safetensors"]
        write_f16(Path(snapshot_download(model, allow_patterns=files)), partial)
    elif name == "imatrix":
        source = gguf_file(model, "F16", folder)
        _run("llama-imatrix", "-m", source, "-f", _CALIBRATION, "--chunks", "2", "-o", partial)
    else:
        kind, _, weighted = name.partition(".")
        options = ["--imatrix", gguf_file(model, "imatrix", folder)] if weighted else []
        _run("llama-quantize", *options, gguf_file(model, "F16", folder), partial, kind)
    return partial.replace(path)


if __name__ == "__main__":
    for wanted in sys.argv[3:]:
        print(gguf_file(sys.argv[1], wanted, Path(sys.argv[2])), flush=True)
