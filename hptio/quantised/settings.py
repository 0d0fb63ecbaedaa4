"""What the files beside a checkpoint say about its quantisation."""

import os
from collections.abc import Mapping
from typing import Any

from hptio.checkpoint import Checkpoint
from hptio.folders.config import (
    CONFIG,
    QUANTISATION_FILES,
    QUANTISATION_KEYS,
    read_object,
    sections,
)
from hptio.folders.names import parse

#: A `quantization_config`. Nothing in it can be trusted to have the right type.
Settings = Mapping[str, Any]
UNNAMED = "unnamed"


def section(settings: Settings, key: str) -> Settings:
    found = settings.get(key)
    return found if isinstance(found, dict) else {}


def _stated(checkpoint: Checkpoint) -> Settings:
    file = parse(os.path.basename(checkpoint.name))
    if checkpoint.format == "gguf" or (file and file.is_training_state):
        return {}
    for part in sections(read_object(checkpoint, CONFIG) or {}):
        for key in QUANTISATION_KEYS:
            if found := section(part, key):
                return found
    if all(each.dtype.kind == "float" and each.dtype.bits > 8 for each in checkpoint.values()):
        return {}
    return next(filter(None, (read_object(checkpoint, name) for name in QUANTISATION_FILES)), {})


def _unstated_method(settings: Settings) -> str:
    """Older releases of these libraries did not write their names."""
    if settings.get("load_in_8bit") or settings.get("load_in_4bit"):
        return "bitsandbytes"
    if "desc_act" in settings:
        return "gptq"
    if "weight_block_size" in settings:
        return "fp8"
    if "w_bit" in settings:
        return "awq"
    return str(section(settings, "producer").get("name", UNNAMED))


def read_settings(checkpoint: Checkpoint) -> Settings:
    """Empty, or with a `quant_method` in lower case."""
    if not (found := _stated(checkpoint)):
        return {}
    method = str(found.get("quant_method") or _unstated_method(found))
    return {**found, "quant_method": method.lower().replace("_", "-")}


def weight_groups(settings: Settings) -> list[Settings]:
    """How compressed-tensors quantised the weights of each group of layers."""
    groups = section(settings, "config_groups")
    return list(filter(None, (section(section(groups, name), "weights") for name in groups)))


def stated_blocks(settings: Settings) -> list[tuple[int, ...]]:
    """The last axes of each block that may share a scale."""
    found: list[Any] = [settings.get("weight_block_size")]
    for group in weight_groups(settings):
        found += [group.get("block_structure"), [group.get("group_size")]]
    return [tuple(block) for block in found if is_lengths(block)]


def is_lengths(value: Any) -> bool:
    return type(value) is list and bool(value) and all(type(n) is int and n > 0 for n in value)
