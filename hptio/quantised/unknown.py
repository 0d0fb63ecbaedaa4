"""Signs of a quantisation that no scheme here accounts for."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from hptio.checkpoint import StoredTensor
from hptio.quantised.layer import FLOAT8S, Layer, Model
from hptio.quantised.settings import UNNAMED, section
from hptio.runtime.scratch import Scratch
from hptio.tensor import DType

_METHODS = {
    *("fp8", "mxfp8", "fbgemm-fp8", "blockwise-int8", "w8a8-int8", "w8a8-fp8", "modelopt"),
    *("compressed-tensors", "gptq", "awq", "auto-round", "bitsandbytes", "mxfp4", "torchao"),
}
_LAYOUTS = {
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "dense"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"),
}
# Only a quantised layer has a tensor whose name ends so.
_TELLING = re.compile(
    r"""(^|\.)(q_?weight|qzeros|W_q|SCB|int_repr|trellis|weight_packed|weight_scale_inv
    |pre_quant_scale|(absmax|qmap)[12]|weight\.(absmax|_data(\._data)?)|bitsandbytes__\w+
    |\w*weight\.blocks)$""",
    re.VERBOSE,
)
_CODES = re.compile(r"weight|kernel|codes|indices|blocks|qdata|_proj$", re.IGNORECASE)
_HELPER = re.compile(r"scale|zero|offset|absmax|quant|codebook|smooth|hadamard|g_idx|_perm")
_ON_THE_WEIGHT = ("weight_input", "weight_output")


def unknown_method(model: Model) -> str | None:
    """What is wrong with the model as a whole."""
    settings = model.settings
    if model.method == UNNAMED:
        keys = [key for key in settings if key != "quant_method"]
        return f"its quantization_config has no quant_method, only {keys!r:.200}"
    if model.method is not None and model.method not in _METHODS:
        return f"its config has the quant_method {model.method!r:.80}, which hptio does not know"
    if model.method != "compressed-tensors":
        return None
    groups, sparsity = section(settings, "config_groups"), section(settings, "sparsity_config")
    for part in (settings, sparsity, *(section(groups, name) for name in groups)):
        if (layout := str(part.get("format") or "dense")) not in _LAYOUTS:
            return f"its config has the format {layout!r:.80}, which hptio does not know"
    transforms = section(section(settings, "transform_config"), "config_groups")
    for name in transforms:
        with suppress(LookupError, TypeError):
            if all(each["location"] in _ON_THE_WEIGHT for each in transforms[name]["apply"]):
                continue
        return f"its transform {name!r:.80} acts on activations, which a plain model cannot do"
    return None


def comfy_marks(model: Model, layer: Layer) -> str | None:
    """ComfyUI describes a layer in a tensor or in the metadata. Only its float8 is plain."""
    module = layer.weight.removesuffix("weight")
    mark = model.tensors.get(f"{module}comfy_quant")
    with suppress(json.JSONDecodeError, UnicodeError, AttributeError, RecursionError):
        if mark is not None:
            described = json.loads(bytes(mark.view(0, min(mark.nbytes, 4096), Scratch())))
        else:
            described = model.comfy_layers.get(module[:-1], {"format": "float8"})
        if (kind := str(described.get("format"))).startswith("float8"):
            return None
        return f"ComfyUI's format {kind!r:.80} is unknown"
    return "ComfyUI's description of it cannot be read"


def _holds_codes(tensor: StoredTensor) -> bool:
    is_narrow = tensor.dtype.kind in ("int", "uint", "packed") and tensor.dtype.bits <= 32
    return is_narrow or tensor.dtype in FLOAT8S


def _why_not_plain(
    name: str, tensor: StoredTensor, helper: str | None, model: Model, expanded: set[str]
) -> str | None:
    module, _, leaf = name.rpartition(".")
    if _TELLING.search(name):
        if leaf == "qweight" and model.method is None:
            return "may be GPTQ or AWQ, and no quantization_config in config.json says which"
        return "belongs to a quantisation that hptio does not know"
    if _HELPER.search(leaf):
        if module in expanded and f"{module}.weight".lstrip(".") in expanded:
            return "lies beside a quantised weight, and its meaning is unknown"
        if "scale" in leaf and tensor.dtype in (DType.uint8, DType.float8_e8m0fnu):
            return "holds the exponents of a weight that is missing, or is packed in an unknown way"
        if model.method and (leaf.startswith("weight_") or name.endswith(".act.scales")):
            return "is applied only while the model runs, so no plain weight stands for it"
    elif _holds_codes(tensor) and _CODES.search(leaf):
        if helper:
            return f"is {tensor.dtype} with {helper!r} beside it, in a way that hptio does not know"
        if model.method and tensor.dtype is not DType.int32 and len(tensor.shape) > 1:
            return f"is {tensor.dtype}, and has no scale"
    return None


def leftovers(model: Model, names: list[str], weights: list[str]) -> Iterator[str]:
    """The problems among the tensors that belong to none of the `weights`."""
    helpers: dict[str, str | None] = defaultdict(lambda: None)
    for name in names:
        module, _, leaf = name.rpartition(".")
        if _HELPER.search(leaf):
            helpers[module] = name
    expanded = {*weights, *(name.rpartition(".")[0] for name in weights)}
    for name in names:
        helper = helpers[name.rpartition(".")[0]]
        if why := _why_not_plain(name, model.tensors[name], helper, model, expanded):
            yield f"{name!r} {why}"
