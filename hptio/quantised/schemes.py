"""The quantisation schemes, each as two functions. `SCHEMES`, at the end, lists them.

`find(name, model)` gives the layer whose codes have this name, or None. It reads no tensor.
`dequantise(layer)` checks the layer's tensors, and gives its weight as a lazy float32 tensor.
"""

import json
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from operator import add, mul, truediv
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import ComputedTensor
from hptio.quantised.layer import (
    FLOAT8S,
    FLOATS,
    INTEGERS,
    DequantiseError,
    QuantisedLayer,
    QuantisedModel,
    is_size_list,
    module_prefix,
    subconfig,
)
from hptio.quantised.tensors import (
    PerElement,
    Reshaped,
    UnpackedCodes,
    block_counts,
    in_float32,
    infer_block,
    trailing_block,
)
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.expression.evaluation import ElementwiseFunction


def _affine(codes: Any, scales: Any, zeros: Any) -> Any:
    return (codes - zeros) * scales


def _scale_blocks(
    codes: StoredTensor, scale: StoredTensor, block: Shape, table: Array | None = None
) -> StoredTensor:
    """Multiply each block of codes, or of their entries in `table`, by the block's scale."""
    return in_float32(mul, [codes, PerElement(scale, codes.shape, block)], table=table)


def _first_present(names: Iterable[str], model: QuantisedModel) -> str | None:
    return next((name for name in names if name in model.tensors), None)


# GGUF. Its reader dequantises the blocks, but some weights have one more scale beside them.


def _find_gguf(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    if model.checkpoint.format != "gguf":
        return None
    kind = model.tensors[name].meta.algo
    if kind == "none":
        return None
    names, module = {"codes": name}, module_prefix(name, "weight")
    scale = None if module is None else model.tensors.get(f"{module}scale")
    # A longer scale beside another type is a parameter of the model, as in Gemma's router.
    if scale is not None and (kind == "NVFP4" or scale.shape == (1,)):
        names["scale"] = f"{module}scale"
    return QuantisedLayer(model, name, names)


def _dequantise_gguf(layer: QuantisedLayer) -> StoredTensor:
    values = layer.part("codes")
    if not layer.has("scale"):
        return values
    scale = layer.part("scale", FLOATS)
    return _scale_blocks(values, scale, infer_block(values.shape, scale.shape))


# float8, with a scale for the tensor, for each row or for each block. MXFP8 is one of these.


def _float8_scale_names(name: str) -> list[str]:
    """Give a scale's names in transformers, vLLM, ComfyUI and DeepSeek. `_inv` multiplies too."""
    names = [f"{name}_scale", f"{name}_scale_inv"]
    if (module := module_prefix(name, "weight")) is not None:
        names += [f"{module}scale_weight", f"{module}scale"]
    return names


def _find_float8(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    if model.tensors[name].dtype not in FLOAT8S:
        return None
    scale = _first_present(_float8_scale_names(name), model)
    return QuantisedLayer(model, name, {"codes": name, "scale": scale}) if scale else None


def _dequantise_float8(layer: QuantisedLayer) -> StoredTensor:
    codes, model = layer.part("codes"), layer.model
    scale = layer.part("scale", (*FLOATS, *FLOAT8S, DType.float8_e8m0fnu, DType.uint8))
    if model.method == "fbgemm-fp8" and len(codes.shape) > 2:
        raise DequantiseError("hptio does not know the order of scales in FBGEMM's stacked experts")
    if scale.dtype is DType.uint8:
        return _scale_blocks(codes, _mx_scale(layer, codes.shape), trailing_block(codes.shape, 32))
    return _scale_blocks(codes, scale, infer_block(codes.shape, scale.shape, model.block_sizes))


# MXFP4: 4-bit floats, with a power of two for every 32.

#: What the 16 codes of a 4-bit float stand for.
_E2M1 = np.outer([1, -1], [0.0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(np.float32).reshape(-1)
_FP4_DTYPES = (DType.uint8, DType.int8, DType.float4_e2m1fn_x2)
_EXPONENT_DTYPES = (DType.uint8, DType.float8_e8m0fnu)


def _find_mxfp4(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    if model.tensors[name].dtype not in _FP4_DTYPES:
        return None
    if name.endswith(("_blocks", ".blocks")):  # gpt-oss, in transformers and in its own files.
        weight, scales = name[: -len("_blocks")], [name.removesuffix("blocks") + "scales"]
    elif name.endswith("_packed"):  # compressed-tensors.
        weight = name.removesuffix("_packed")
        scales = [f"{weight}_scale"]
    elif model.method == "fp8":  # DeepSeek.
        weight, scales = name, _float8_scale_names(name)
    else:
        return None
    scale = _first_present(scales, model)
    if scale is None or model.tensors[scale].dtype not in _EXPONENT_DTYPES:
        return None
    return QuantisedLayer(model, weight, {"codes": name, "scale": scale})


def _fp4_shape(packed: StoredTensor) -> Shape:
    """Give the shape of the 4-bit floats that are packed into a tensor."""
    if not packed.shape or not packed.nbytes:
        raise DequantiseError(f"its codes have the shape {packed.shape}")
    return (*packed.shape[:-1], packed.shape[-1] * packed.dtype.bits // 4)


def _mx_scale(layer: QuantisedLayer, shape: Shape) -> StoredTensor:
    """Give the scales of MXFP4 or MXFP8 codes of this shape, as powers of two."""
    scale = layer.part("scale", _EXPONENT_DTYPES, block_counts(shape, trailing_block(shape, 32)))
    return Reshaped(scale, scale.shape, DType.float8_e8m0fnu)


def _dequantise_mxfp4(layer: QuantisedLayer) -> StoredTensor:
    name, packed = layer.names["codes"], layer.part("codes")
    shape = _fp4_shape(packed)
    has_block_axis = name.endswith("blocks") and name != layer.weight
    if has_block_axis:
        if len(shape) < 3 or shape[-1] != 32:
            raise DequantiseError(f"expected blocks of 32 codes, found the shape {packed.shape}")
        shape = (*shape[:-2], 32 * shape[-2])
    scale, codes = _mx_scale(layer, shape), UnpackedCodes(packed, 4, shape)
    # Unquantised, transformers' experts are (experts, in, out), and OpenAI's (experts, out, in).
    if has_block_axis and name.endswith("_blocks"):
        swapped = layer.transpose("codes", codes), layer.transpose("scale", scale)
        return _scale_blocks(*swapped, trailing_block(shape, 32, 1), _E2M1)
    return _scale_blocks(codes, scale, trailing_block(shape, 32), _E2M1)


# NVFP4: 4-bit floats, with a float8 for every 16 and a float32 for the tensor.


def _find_nvfp4(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    weight = name.removesuffix("_packed")
    if weight != name:
        role, global_scale = "divisor", f"{weight}_global_scale"
    elif model.method == "modelopt":  # ComfyUI has these names too, but tiles its scales.
        role, global_scale = "factor", f"{weight}_scale_2"
    else:
        return None
    if model.tensors[name].dtype not in _FP4_DTYPES or global_scale not in model.tensors:
        return None
    names = {"codes": name, "scale": f"{weight}_scale", role: global_scale}
    return QuantisedLayer(model, weight, names)


def _dequantise_nvfp4(layer: QuantisedLayer) -> StoredTensor:
    packed = layer.part("codes", _FP4_DTYPES)
    shape = _fp4_shape(packed)
    block = trailing_block(shape, 16)
    scale = layer.part("scale", [DType.float8_e4m3fn], block_counts(shape, block))
    role, formula = ("divisor", truediv) if layer.has("divisor") else ("factor", mul)
    global_scale = layer.part(role, FLOATS)
    repeated = PerElement(global_scale, scale.shape, infer_block(scale.shape, global_scale.shape))
    scale = in_float32(formula, [scale, repeated])
    return _scale_blocks(UnpackedCodes(packed, 4, shape), scale, block, _E2M1)


# compressed-tensors' int8: one code in each byte, with scales and perhaps zero points.


def _find_int8(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    if model.tensors[name].dtype is not DType.int8:
        return None
    scale = _first_present([f"{name}_scale", f"{name}_scale_inv"], model)
    if scale is None:
        return None
    optional = {"zeros": f"{name}_zero_point", "groups": f"{name}_g_idx"}
    return QuantisedLayer(model, name, {"codes": name, "scale": scale} | optional)


def _column_groups(layer: QuantisedLayer, shape: Shape, scale: Shape) -> Array | None:
    """Read `g_idx`, the group of each column, which is there under activation ordering."""
    if not layer.has("groups"):
        return None
    groups = layer.read("groups", INTEGERS, shape[-1] if shape else 0)
    if (groups == -1).all():  # compressed-tensors' mark for none.
        return None
    if len(scale) != len(shape) or scale[:-1] != shape[:-1]:
        raise DequantiseError(f"a scale of shape {scale} does not fit the shape {shape}")
    if groups.min() < 0 or groups.max() >= scale[-1]:
        raise DequantiseError(f"{layer.names['groups']!r} names groups that have no scale")
    return groups


def _per_element(
    layer: QuantisedLayer, shape: Shape, parts: list[StoredTensor], block_sizes: list[Shape]
) -> list[StoredTensor]:
    """Repeat `parts`, the scales and any zero points, for each element of a weight."""
    groups = _column_groups(layer, shape, parts[0].shape)
    block = infer_block(shape, parts[0].shape, block_sizes) if groups is None else (1,) * len(shape)
    return [PerElement(part, shape, block, groups) for part in parts]


def _needs_zeros(layer: QuantisedLayer) -> bool:
    """Whether the layer has zero points, or the config says that every layer has them."""
    groups = layer.model.group_configs
    is_asymmetric = bool(groups) and all(each.get("symmetric") is False for each in groups)
    return layer.has("zeros") or is_asymmetric


def _dequantise_int8(layer: QuantisedLayer) -> StoredTensor:
    codes, parts = layer.part("codes"), [layer.part("scale", FLOATS)]
    if _needs_zeros(layer):
        parts.append(layer.part("zeros", INTEGERS, parts[0].shape))
    repeated = _per_element(layer, codes.shape, parts, layer.model.block_sizes)
    return in_float32(_affine if len(parts) > 1 else mul, [codes, *repeated])


# compressed-tensors' integers of 1 to 8 bits, packed along each row into int32.


def _find_packed(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    weight = name.removesuffix("_packed")
    if weight == name or model.tensors[name].dtype is not DType.int32:
        return None
    if f"{weight}_scale" not in model.tensors:
        return None
    endings = {"scale": "scale", "zeros": "zero_point", "groups": "g_idx", "shape": "shape"}
    names = {role: f"{weight}_{ending}" for role, ending in endings.items()}
    return QuantisedLayer(model, weight, {"codes": name} | names)


def _word_count(length: int, bits: int) -> int:
    return -(-length * bits // 32)


def _packed_bits(layer: QuantisedLayer, shape: Shape, packed: Shape) -> int:
    """Find the layer's `num_bits`. Groups of layers may differ, and the packed width decides."""
    stated = [each.get("num_bits", 8) for each in layer.model.group_configs]
    if not stated:
        raise DequantiseError("no quantization_config in config.json gives its num_bits")
    fitting = [
        bits
        for bits in range(1, 9)
        if bits in stated and packed == (*shape[:-1], _word_count(shape[-1], bits))
    ]
    if len(fitting) != 1:
        raise DequantiseError(f"no single num_bits of {stated} packs the shape {shape} as {packed}")
    return fitting[0]


def _dequantise_packed(layer: QuantisedLayer) -> StoredTensor:
    packed, scale = layer.part("codes"), layer.part("scale", FLOATS)
    shape = tuple(layer.read("shape", INTEGERS, len(packed.shape)).tolist())
    if len(shape) < 2 or min(shape) < 1:
        raise DequantiseError(f"expected the shape of a matrix, found {shape}")
    bits, block_sizes = _packed_bits(layer, shape, packed.shape), layer.model.block_sizes
    # The codes are signed, and stored with this offset.
    codes, offset = UnpackedCodes(packed, bits, shape), 2 ** (bits - 1)
    if not _needs_zeros(layer):
        repeated = _per_element(layer, shape, [scale], block_sizes)
        return in_float32(_affine, [codes, *repeated], offset)
    if layer.part("zeros").dtype is DType.int8:
        zeros = in_float32(add, [layer.part("zeros", shape=scale.shape)], offset)
    elif len(scale.shape) == len(shape):
        # They are packed down each column, and have the offset already.
        *stack, rows, columns = scale.shape
        words = layer.part("zeros", [DType.int32], (*stack, _word_count(rows, bits), columns))
        zeros = UnpackedCodes(layer.transpose("packed zeros", words), bits, (*stack, columns, rows))
        zeros = layer.transpose("zeros", zeros)
    else:
        raise DequantiseError(f"packed zero points do not fit a scale of shape {scale.shape}")
    return in_float32(_affine, [codes, *_per_element(layer, shape, [scale, zeros], block_sizes)])


# GPTQ: 2, 3, 4 or 8 bits, packed along the inputs, as AutoGPTQ, GPTQModel and AutoRound write.

#: By layout, how much less than its value a zero point is stored.
_GPTQ_ZERO_OFFSETS = {
    "gptq": 1,
    "gptq_v2": 0,
    "auto_round:auto_gptq": 1,
    "auto_round:gptqmodel": 0,
    "auto_round": 0,
}


def _find_qweight(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    """Find the GPTQ or AWQ tensors of one layer. The two schemes use the same names."""
    if (module := module_prefix(name, "qweight")) is None:
        return None
    endings = {"codes": "qweight", "zeros": "qzeros", "scale": "scales", "groups": "g_idx"}
    names = {role: module + ending for role, ending in endings.items()}
    return QuantisedLayer(model, f"{module}weight", names)


def _find_gptq(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    return _find_qweight(name, model) if model.method in ("gptq", "auto-round") else None


def _gptq_layout(model: QuantisedModel) -> str:
    """Give the layout that the config names, after checking that hptio knows it."""
    config, keys = model.config, ["checkpoint_format", "format", "packing_format"]
    default = "gptq" if model.method == "gptq" else "no packing_format"
    layout = str(next(filter(None, map(config.get, keys)), default)).lower()
    if config.get("is_marlin_format"):
        layout = "marlin"
    if layout not in _GPTQ_ZERO_OFFSETS:
        raise DequantiseError(f"the layout {layout!r:.80} is unknown")
    if config.get("rotation") or subconfig(config, "meta").get("rotation"):
        raise DequantiseError("its config has a rotation, which an unquantised model lacks")
    return layout


@cache
def _compile_masked_add(dtype: DType, addend: int, mask: int) -> ElementwiseFunction:
    return ElementwiseFunction(lambda value: (value + addend) & mask, [dtype])


def _gptq_zeros(layer: QuantisedLayer, layout: str, bits: int, shape: Shape) -> StoredTensor:
    """Unpack the zero points, and undo the layout's offset."""
    words = layer.part("zeros")
    if not _GPTQ_ZERO_OFFSETS[layout]:
        return UnpackedCodes(words, bits, shape)
    if bits != 3 and "gptqmodel" in str(subconfig(layer.model.config, "meta").get("quantizer")):
        # GPTQModel subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        add_ones = _compile_masked_add(DType.int32, (2**32 - 1) // (2**bits - 1), -1)
        return UnpackedCodes(ComputedTensor(add_ones, [words]), bits, shape)
    add_one = _compile_masked_add(DType.uint8, 1, 2**bits - 1)
    return ComputedTensor(add_one, [UnpackedCodes(words, bits, shape)])


def _dequantise_groups(
    layer: QuantisedLayer, codes: StoredTensor, zeros: StoredTensor
) -> StoredTensor:
    """Finish GPTQ or AWQ, from codes of (out, in) and zero points of (groups, out)."""
    config = layer.model.config
    scale, zeros = layer.transpose("scale", layer.part("scale")), layer.transpose("zeros", zeros)
    needs_groups = config.get("desc_act") and scale.shape[1] > 1
    if needs_groups and _column_groups(layer, codes.shape, scale.shape) is None:
        raise DequantiseError(f"desc_act is set, but {layer.names['groups']!r} is missing")
    size = config.get("group_size", config.get("q_group_size"))
    block_sizes: list[Shape] = [(size,)] if is_size_list([size]) else []
    repeated = _per_element(layer, codes.shape, [scale, zeros], block_sizes)
    return layer.restore_conv1d(in_float32(_affine, [codes, *repeated]))


def _dequantise_gptq(layer: QuantisedLayer) -> StoredTensor:
    layout = _gptq_layout(layer.model)
    packed, zeros = layer.matrix("codes", [DType.int32]), layer.matrix("zeros", [DType.int32])
    groups, outputs = layer.matrix("scale", FLOATS).shape
    # A layer's bits may differ from the config's, so its shapes decide.
    bits, zeros_rest = divmod(32 * zeros.shape[1], outputs)
    inputs, codes_rest = divmod(32 * packed.shape[0], bits or 1)
    if zeros_rest or codes_rest or packed.shape[1] != outputs or zeros.shape[0] != groups:
        shapes = ", ".join(str(part.shape) for part in layer.parts)
        raise DequantiseError(f"the shapes of its tensors do not agree: {shapes}")
    if bits not in (2, 3, 4, 8):
        raise DequantiseError(f"expected 2, 3, 4 or 8 bits, found {bits}")
    codes = UnpackedCodes(layer.transpose("codes", packed), bits, (outputs, inputs))
    return _dequantise_groups(layer, codes, _gptq_zeros(layer, layout, bits, (groups, outputs)))


# AWQ's GEMM layout: 4 bits, packed along the outputs.

#: A word holds its four even columns, then its four odd ones.
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def _find_awq(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    is_awq = model.method == "awq" or model.config.get("packing_format") == "auto_round:auto_awq"
    return _find_qweight(name, model) if is_awq else None


def _dequantise_awq(layer: QuantisedLayer) -> StoredTensor:
    config = layer.model.config
    for key in ("version", "format", "checkpoint_format"):
        layout = str(config.get(key) or "gemm").lower()
        if layout != "gemm":
            raise DequantiseError(f"the layout {layout!r:.80} is unknown")
    if config.get("backend") == "llm-awq":
        raise DequantiseError("the layout 'llm-awq' is unknown")
    packed, scale = layer.matrix("codes", [DType.int32]), layer.matrix("scale", FLOATS)
    (inputs, width), (groups, outputs) = packed.shape, scale.shape
    if outputs != 8 * width:
        raise DequantiseError(f"expected 4 bits for {outputs} outputs, found {packed.shape} words")
    zero_words = layer.part("zeros", [DType.int32], (groups, width))
    zeros = UnpackedCodes(zero_words, 4, scale.shape, _AWQ_ORDER)
    codes = UnpackedCodes(packed, 4, (inputs, outputs), _AWQ_ORDER)
    return _dequantise_groups(layer, layer.transpose("codes", codes), zeros)


# bitsandbytes: 8 bits with a scale for each row, or NF4 or FP4 with one for each block.

_HIGH_NIBBLE_FIRST = (1, 0, 3, 2, 5, 4, 7, 6)


def _find_bnb(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    states = [f"{name}.quant_state.bitsandbytes__{kind}" for kind in ("nf4", "fp4")]
    if state := _first_present(states, model):
        roles = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
        names = {role: f"{name}.{role}" for role in roles}
        return QuantisedLayer(model, name, {"codes": name, "state": state} | names)
    module = module_prefix(name, "weight")
    if module is not None and f"{module}SCB" in model.tensors:
        names = {"codes": name, "SCB": f"{module}SCB", "format": f"{name}_format"}
        return QuantisedLayer(model, name, names)
    return None


def _bnb_int8(codes: Any, absmax: Any) -> Any:
    return codes * absmax * (1 / 127)


def _bnb_nested_absmax(codes: Any, scales: Any, offset: float) -> Any:
    return codes * scales + offset


def _dequantise_bnb8(layer: QuantisedLayer) -> StoredTensor:
    codes, root = layer.matrix("codes", [DType.int8]), layer.model.checkpoint.root
    if layer.has("format"):
        is_tiled = layer.read("format", INTEGERS, 1)[0] != 0
    else:  # Early releases of bitsandbytes wrote it as text.
        is_tiled = isinstance(root, dict) and root.get(layer.names["format"], "row") != "row"
    if is_tiled:
        raise DequantiseError("its weight_format is tiled for a GPU")
    absmax = layer.part("SCB", FLOATS, codes.shape[:1])
    return in_float32(_bnb_int8, [codes, PerElement(absmax, codes.shape, (1, codes.shape[1]))])


def _bnb_quant_state(layer: QuantisedLayer) -> dict[str, Any]:
    """Read and check the JSON that gives a 4-bit weight's shape and block sizes."""
    text = layer.read("state", [DType.uint8]).tobytes()
    with suppress(ValueError, LookupError, TypeError, RecursionError, OverflowError):
        state: dict[str, Any] = json.loads(text)
        sizes = [state["blocksize"]]
        if "nested_offset" in state or layer.has("nested_absmax"):
            state["nested_offset"] = float(state["nested_offset"])
            sizes.append(state["nested_blocksize"])
        if is_size_list(state["shape"]) and is_size_list(sizes):
            return state
    raise DequantiseError(f"{layer.names['state']!r} does not state a shape and a block size")


def _dequantise_bnb4(layer: QuantisedLayer) -> StoredTensor:
    state, packed = _bnb_quant_state(layer), layer.part("codes")
    shape = tuple(state["shape"])
    count = math.prod(shape)
    # For FSDP, the bytes may be stored as any dtype.
    if packed.nbytes != -(-count // 2):
        raise DequantiseError(f"{packed.nbytes:,} bytes do not hold the shape {shape}")
    block = (min(state["blocksize"], count),)
    blocks = block_counts((count,), block)
    if "nested_offset" in state:  # Double quantisation: the scales are codes too.
        nested_block = (min(state["nested_blocksize"], blocks[0]),)
        absmax = layer.part("absmax", [DType.uint8], blocks)
        nested = layer.part("nested_absmax", FLOATS, block_counts(blocks, nested_block))
        inputs = [absmax, PerElement(nested, blocks, nested_block)]
        table = layer.read("nested_quant_map", FLOATS, 256)
        absmax = in_float32(_bnb_nested_absmax, inputs, state["nested_offset"], table=table)
    else:
        absmax = layer.part("absmax", FLOATS, blocks)
    codes = UnpackedCodes(packed, 4, (count,), _HIGH_NIBBLE_FIRST)
    return Reshaped(_scale_blocks(codes, absmax, block, layer.read("quant_map", FLOATS, 16)), shape)


def _dequantise_bnb(layer: QuantisedLayer) -> StoredTensor:
    weight = _dequantise_bnb4(layer) if layer.has("state") else _dequantise_bnb8(layer)
    return layer.restore_conv1d(weight)


# torchao's tensors in safetensors, whose metadata gives each one's class and attributes.

_TORCHAO_CLASSES = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")


def _find_torchao(name: str, model: QuantisedModel) -> QuantisedLayer | None:
    module, _, leaf = name.rpartition(".")
    if not (leaf.startswith("_") and leaf.endswith("_qdata")):
        return None
    roles = ("scale", "zero_point", "act_quant_scale", "act_quant_zero_point")
    names = {"codes": name} | {role: name.removesuffix("qdata") + role for role in roles}
    return QuantisedLayer(model, f"{module}.{leaf[1:].removesuffix('_qdata')}", names)


def _torchao_block(layer: QuantisedLayer) -> Shape:
    """Read the layer's `block_size` from the metadata, and check its class and its tensors."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        described = json.loads(layer.model.checkpoint.metadata[layer.weight])
        if described["_type"] not in _TORCHAO_CLASSES:
            raise DequantiseError(f"the class {described['_type']!r:.80} is unknown")
        for role in described["_tensor_data_names"]:
            if role != "qdata" and not layer.has(role):
                raise DequantiseError(f"its {role!r:.80} is missing, or is unknown to hptio")
        block = described["_data"]["block_size"]
        if is_size_list(block):
            return tuple(block)
    raise DequantiseError("the file's metadata does not give its class and its block_size")


def _dequantise_torchao(layer: QuantisedLayer) -> StoredTensor:
    block, codes = _torchao_block(layer), layer.part("codes", (DType.int8, *FLOAT8S))
    shape, parts = codes.shape, [layer.part("scale", FLOATS)]
    if layer.has("zero_point"):
        parts.append(layer.part("zero_point", INTEGERS))
    sizes = {math.prod(part.shape) for part in parts}
    if len(block) != len(shape) or sizes != {math.prod(block_counts(shape, block))}:
        raise DequantiseError(f"its scales do not fit blocks of {block} in the shape {shape}")
    repeated = [PerElement(part, shape, block) for part in parts]
    return in_float32(_affine if len(parts) > 1 else mul, [codes, *repeated])


class Scheme(NamedTuple):
    """One way to store a quantised weight."""

    name: str
    find: Callable[[str, QuantisedModel], QuantisedLayer | None]
    dequantise: Callable[[QuantisedLayer], StoredTensor]


#: A tensor belongs to the first scheme that finds a layer for it.
SCHEMES = (
    Scheme("GGUF", _find_gguf, _dequantise_gguf),
    Scheme("bitsandbytes", _find_bnb, _dequantise_bnb),
    Scheme("torchao", _find_torchao, _dequantise_torchao),
    Scheme("AWQ", _find_awq, _dequantise_awq),
    Scheme("GPTQ", _find_gptq, _dequantise_gptq),
    Scheme("NVFP4", _find_nvfp4, _dequantise_nvfp4),
    Scheme("MXFP4", _find_mxfp4, _dequantise_mxfp4),
    Scheme("packed integers", _find_packed, _dequantise_packed),
    Scheme("int8", _find_int8, _dequantise_int8),
    Scheme("float8", _find_float8, _dequantise_float8),
)
