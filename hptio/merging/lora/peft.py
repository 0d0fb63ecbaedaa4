"""Reads the adapters that PEFT saves."""

import re
from typing import Any

from hptio.checkpoint import Checkpoint
from hptio.merging.lora.adapter import Adapter, Layer
from hptio.merging.lora.settings import Settings

PREFIX = "base_model.model."
ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "bias",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPER = re.compile(r"\.(?:base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")


def _is_repeat(key: str, checkpoint: Checkpoint) -> bool:
    """With `bias="all"` PEFT repeats a copied module's biases, some under the adapter's name."""
    module, is_copy, rest = key.partition(".modules_to_save.")
    plain = (f"{module}.{each}" for each in (rest, rest.partition(".")[2]))
    return bool(is_copy) and any(each in checkpoint for each in plain)


def read_peft(checkpoint: Checkpoint, config: dict[str, Any]) -> Adapter:
    settings = Settings.read(config, checkpoint.name)
    adapter = Adapter(checkpoint.name, settings)
    for key, tensor in checkpoint.items():
        if _is_repeat(str(key), checkpoint):
            continue
        key = str(key).removeprefix(PREFIX)
        stem, is_lora, leaf = key.rpartition(".lora_")
        name = _WRAPPER.sub("", key)
        if role := is_lora and ROLES.get(f"lora_{leaf}"):
            adapter.add(stem, Layer(_WRAPPER.sub("", stem)), role, tensor)
            adapter.layers[stem].is_embedding |= leaf.startswith("embedding")
        elif key.endswith(_TOKENS):
            adapter.tokens[_WRAPPER.sub("", key.removesuffix(_TOKENS))] = tensor
        elif is_lora or "trainable_tokens_" in key:
            adapter.problems[key] = "is no part of LoRA or DoRA"
        elif ".original_module." not in key and settings.is_copied(name):
            adapter.copies[name] = tensor
        else:
            adapter.originals[name] = tensor
    return adapter
