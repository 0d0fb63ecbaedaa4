"""Detects quantisation that no scheme here handles, so that it is refused and not passed on."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from hptio.quantised.layer import (
    FLOAT8S,
    UNNAMED,
    DequantiseError,
    QuantisedLayer,
    QuantisedModel,
    subconfig,
)
from hptio.runtime.memory import Scratch
from hptio.tensor import DType

_KNOWN_METHODS = {
    *("fp8", "mxfp8", "fbgemm-fp8", "blockwise-int8", "w8a8-int8", "w8a8-fp8", "modelopt"),
    *("compressed-tensors", "gptq", "awq", "auto-round", "bitsandbytes", "mxfp4", "torchao"),
}
#: The `format`s of compressed-tensors.
_KNOWN_FORMATS = {
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
}
#: Names that only the tensors of a quantised layer have.
_QUANTISED_NAME = re.compile(
    r"""(^|\.)(q_?weight|qzeros|W_q|SCB|int_repr|trellis|weight_packed|weight_scale_inv
    |pre_quant_scale|(absmax|qmap)[12]|weight\.(absmax|_data(\._data)?)|bitsandbytes__\w+
    |\w*weight\.blocks)$""",
    re.VERBOSE,
)
#: Names that codes may have, and names of scales and other quantisation parameters.
_CODES_NAME = re.compile(r"weight|kernel|codes|indices|blocks|qdata|_proj$", re.IGNORECASE)
_QPARAM_NAME = re.compile(r"scale|zero|offset|absmax|quant|codebook|smooth|hadamard|g_idx|_perm")
#: Where a transform of compressed-tensors is already part of the stored weight.
_FUSED_LOCATIONS = ("weight_input", "weight_output")


def config_problem(model: QuantisedModel) -> str | None:
    """Say what in the model's config cannot be dequantised, if anything."""
    config = model.config
    if model.method == UNNAMED:
        keys = [key for key in config if key != "quant_method"]
        return f"its quantization_config has no quant_method, only {keys!r:.200}"
    if model.method is not None and model.method not in _KNOWN_METHODS:
        return f"its config has the quant_method {model.method!r:.80}, which hptio does not know"
    if model.method != "compressed-tensors":
        return None
    groups, sparsity = subconfig(config, "config_groups"), subconfig(config, "sparsity_config")
    for part in (config, sparsity, *(subconfig(groups, name) for name in groups)):
        layout = str(part.get("format") or "dense")
        if layout not in _KNOWN_FORMATS:
            return f"its config has the format {layout!r:.80}, which hptio does not know"
    transforms = subconfig(subconfig(config, "transform_config"), "config_groups")
    for name in transforms:
        with suppress(LookupError, TypeError):
            if all(each["location"] in _FUSED_LOCATIONS for each in transforms[name]["apply"]):
                continue
        return f"its transform {name!r:.80} acts on activations, which weights alone cannot do"
    return None


def check_comfy_format(layer: QuantisedLayer) -> None:
    """Refuse a layer that ComfyUI describes, in a tensor or in the metadata, as not float8."""
    module = layer.weight.removesuffix("weight")
    tensor = layer.model.tensors.get(f"{module}comfy_quant")
    try:
        if tensor is not None:
            described = json.loads(bytes(tensor.view(0, min(tensor.nbytes, 4096), Scratch())))
        else:
            described = layer.model.comfy_layers.get(module[:-1], {"format": "float8"})
        kind = str(described.get("format"))
    except (json.JSONDecodeError, UnicodeError, AttributeError, RecursionError):
        raise DequantiseError("ComfyUI's description of it cannot be read") from None
    if not kind.startswith("float8"):
        raise DequantiseError(f"ComfyUI's format {kind!r:.80} is unknown")


def _tensor_problem(
    name: str, model: QuantisedModel, qparams: dict[str, str], dequantised: set[str]
) -> str | None:
    """Say why a tensor looks quantised. `qparams` has a scale or the like by its module."""
    tensor, (module, _, leaf) = model.tensors[name], name.rpartition(".")
    dtype = tensor.dtype
    is_narrow = dtype.kind in ("int", "uint", "packed") and dtype.bits <= 32
    if _QUANTISED_NAME.search(name):
        if leaf == "qweight" and model.method is None:
            return "may be GPTQ or AWQ, and no quantization_config in config.json says which"
        return "belongs to a quantisation that hptio does not know"
    if _QPARAM_NAME.search(leaf):
        if module in dequantised and f"{module}.weight".lstrip(".") in dequantised:
            return "lies beside a quantised weight, and its meaning is unknown"
        if "scale" in leaf and dtype in (DType.uint8, DType.float8_e8m0fnu):
            return "holds the exponents of a weight that is missing, or is packed in an unknown way"
        if model.method and (leaf.startswith("weight_") or name.endswith(".act.scales")):
            return "is applied only while the model runs, so it cannot become part of a weight"
    elif (is_narrow or dtype in FLOAT8S) and _CODES_NAME.search(leaf):
        if module in qparams:
            return f"is {dtype} with {qparams[module]!r} beside it, in a scheme unknown to hptio"
        if model.method and dtype is not DType.int32 and len(tensor.shape) > 1:
            return f"is {dtype}, and has no scale"
    return None


def leftover_problems(model: QuantisedModel, names: list[str], weights: list[str]) -> Iterator[str]:
    """Describe the tensors among `names` that look quantised. `weights` are those dequantised."""
    qparams = {}
    for name in names:
        module, _, leaf = name.rpartition(".")
        if _QPARAM_NAME.search(leaf):
            qparams[module] = name
    dequantised = {*weights, *(name.rpartition(".")[0] for name in weights)}
    for name in names:
        if problem := _tensor_problem(name, model, qparams, dequantised):
            yield f"{name!r} {problem}"
