"""A quantised model's config, and checked access to the tensors of one of its layers.

A quantised weight is stored as several tensors. Each has a *role*: the "codes" are the quantised
values themselves, and others hold the "scale", the "zeros" (zero points) and so on.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.folders.config import (
    CONFIG,
    QUANTISATION_FILES,
    QUANTISATION_KEYS,
    read_json_beside,
    sections,
)
from hptio.folders.names import parse_name
from hptio.formats.common.strided import TransposeCache, view_of
from hptio.runtime.memory import Scratch
from hptio.tensor import DType, Tensor
from hptio.tensor.dtype import Array, Shape

FLOATS = (DType.float16, DType.bfloat16, DType.float32, DType.float64)
FLOAT8S = tuple(each for each in DType if each.startswith(("float8_e4", "float8_e5")))
INTEGERS = tuple(each for each in DType if each.kind in ("int", "uint"))

#: A `quantization_config`. Nothing in it can be trusted to have the right type.
QuantConfig = Mapping[str, Any]
#: The `quant_method` of a config that names none.
UNNAMED = "unnamed"
#: The key under which ComfyUI describes its layers in a file's metadata.
COMFY_KEY = "_quantization_metadata"
# The models of transformers whose layers of these names hold (in, out), not (out, in).
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder")
_CONV1D_WEIGHTS = tuple(f".{name}.weight" for name in ("c_attn", "c_proj", "c_fc", "q_attn"))
#: The most elements of a tensor that is read whole, such as a lookup table.
_MAX_VALUES = 1 << 22


class DequantiseError(Exception):
    """Why one weight cannot be dequantised."""


def module_prefix(name: str, leaf: str) -> str | None:
    """Give `fc.` for `fc.weight` and the leaf `weight`, or None if the name has another leaf."""
    return name.removesuffix(leaf) if f".{name}".endswith(f".{leaf}") else None


def subconfig(config: QuantConfig, key: str) -> QuantConfig:
    """Give the dict under `key`, or an empty one."""
    found = config.get(key)
    return found if isinstance(found, dict) else {}


def is_size_list(value: Any) -> bool:
    """Whether a JSON value is a list of one or more positive integers."""
    return type(value) is list and bool(value) and all(type(n) is int and n > 0 for n in value)


def _find_config(checkpoint: Checkpoint) -> QuantConfig:
    """Read the quantisation config from config.json, or else from a file of its own."""
    file = parse_name(os.path.basename(checkpoint.name))
    if checkpoint.format == "gguf" or (file and file.is_training_state):
        return {}
    for part in sections(read_json_beside(checkpoint, CONFIG) or {}):
        for key in QUANTISATION_KEYS:
            if found := subconfig(part, key):
                return found
    if all(each.dtype.kind == "float" and each.dtype.bits > 8 for each in checkpoint.values()):
        return {}
    return next(
        filter(None, (read_json_beside(checkpoint, name) for name in QUANTISATION_FILES)), {}
    )


def _quant_method(config: QuantConfig) -> str:
    """Give the config's `quant_method`, or infer it from its keys: older libraries wrote none."""
    if config.get("quant_method"):
        return str(config["quant_method"])
    if config.get("load_in_8bit") or config.get("load_in_4bit"):
        return "bitsandbytes"
    if "desc_act" in config:
        return "gptq"
    if "weight_block_size" in config:
        return "fp8"
    if "w_bit" in config:
        return "awq"
    return str(subconfig(config, "producer").get("name", UNNAMED))


class QuantisedModel:
    """A checkpoint's tensors by name, with its quantisation config."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tensors = {name: each for name, each in checkpoint.items() if isinstance(name, str)}
        self.config = _find_config(checkpoint)
        #: The `quant_method`, in lower case and with hyphens. None if there is no config.
        self.method = _quant_method(self.config).lower().replace("_", "-") if self.config else None
        #: A cache of transposed rows for each role, since codes and scales are read side by side.
        self.transpose_caches: dict[str, TransposeCache] = defaultdict(TransposeCache)

    @cached_property
    def model_types(self) -> list[str]:
        """Each `model_type` in config.json."""
        parts = sections(read_json_beside(self.checkpoint, CONFIG) or {})
        return [str(part["model_type"]) for part in parts if "model_type" in part]

    @cached_property
    def comfy_layers(self) -> Any:
        """ComfyUI's description of each layer, from the file's metadata."""
        return json.loads(self.checkpoint.metadata.get(COMFY_KEY, "{}")).get("layers", {})

    @cached_property
    def group_configs(self) -> list[QuantConfig]:
        """How compressed-tensors quantised the weights of each group of layers."""
        groups = subconfig(self.config, "config_groups")
        configs = [subconfig(subconfig(groups, name), "weights") for name in groups]
        return [config for config in configs if config]

    @cached_property
    def block_sizes(self) -> list[Shape]:
        """The blocks that share a scale, as far as the config states them, by their last axes."""
        found: list[Any] = [self.config.get("weight_block_size")]
        for group in self.group_configs:
            found += [group.get("block_structure"), [group.get("group_size")]]
        return [tuple(block) for block in found if is_size_list(block)]


@dataclass
class QuantisedLayer:
    """One weight, and the tensors that it is stored as. Its methods raise `DequantiseError`."""

    model: QuantisedModel
    #: The name of the dequantised weight, which takes the place of the codes.
    weight: str
    #: The tensors' names by role. Not all need be in the checkpoint.
    names: dict[str, str]

    @property
    def parts(self) -> list[StoredTensor]:
        """The layer's tensors that are in the checkpoint."""
        return [self.model.tensors[name] for role, name in self.names.items() if self.has(role)]

    def has(self, role: str) -> bool:
        return self.names.get(role) in self.model.tensors

    def part(
        self, role: str, dtypes: Iterable[DType] = DType, shape: Shape | None = None
    ) -> StoredTensor:
        """Give the tensor with this role, after checking its dtype and its shape."""
        name = self.names[role]
        if (tensor := self.model.tensors.get(name)) is None:
            raise DequantiseError(f"{name!r} is missing")
        if tensor.dtype not in dtypes:
            raise DequantiseError(f"{name!r} is {tensor.dtype}, not {' or '.join(dtypes)}")
        if shape is not None and tensor.shape != shape:
            raise DequantiseError(f"{name!r} has the shape {tensor.shape}, not {shape}")
        return tensor

    def matrix(self, role: str, dtypes: Iterable[DType]) -> StoredTensor:
        """Give the tensor with this role, which must have two axes and not be empty."""
        tensor, name = self.part(role, dtypes), self.names[role]
        if len(tensor.shape) != 2 or not tensor.nbytes:
            raise DequantiseError(f"expected {name!r} to be a matrix, found {tensor.shape}")
        return tensor

    def read(self, role: str, dtypes: Iterable[DType], count: int | None = None) -> Array:
        """Read a small tensor whole, as a flat array. Floats come as float32."""
        tensor, name = self.part(role, dtypes), self.names[role]
        size = tensor.nbytes // tensor.dtype.storage.itemsize
        if size > _MAX_VALUES or count not in (None, size):
            raise DequantiseError(f"{name!r} has {size:,} values, not {count or 'a few'}")
        data = tensor.view(0, tensor.nbytes, Scratch())
        values = Tensor.frombuffer(data, tensor.dtype, (size,))
        is_float = tensor.dtype.kind == "float"
        return (values.astype(DType.float32) if is_float else values).numpy().copy()

    def transpose(self, role: str, tensor: StoredTensor) -> StoredTensor:
        """Swap the last two axes of a tensor, using the cache of this role."""
        layout = Selection.everything(tensor.shape).transposed()
        return view_of(tensor, layout, self.model.transpose_caches[role])

    def restore_conv1d(self, weight: StoredTensor) -> StoredTensor:
        """Transpose the weight back if it is of a GPT-2 `Conv1D`, which was quantised as linear."""
        if not self.weight.endswith(_CONV1D_WEIGHTS) or len(weight.shape) != 2:
            return weight
        if not self.model.model_types:
            raise DequantiseError("it may be a Conv1D, and no model_type in config.json says so")
        is_conv1d = any(each in _CONV1D_MODELS for each in self.model.model_types)
        return self.transpose("weight", weight) if is_conv1d else weight
