"""torchao's tensors in safetensors, whose metadata gives each one's class and attributes."""

import json
import math
from contextlib import suppress

from hptio.checkpoint import StoredTensor
from hptio.quantised.formulas import affine, computed, scaled
from hptio.quantised.layer import FLOAT8S, FLOATS, INTEGERS, Layer, Model, UnknownError
from hptio.quantised.scales import Spread, grid_of
from hptio.quantised.settings import is_lengths
from hptio.tensor import DType

NAME = "torchao"
_CLASSES = ("Int8Tensor", "IntxUnpackedToInt8Tensor", "Float8Tensor")


def recognise(name: str, model: Model) -> Layer | None:
    module, _, leaf = name.rpartition(".")
    if not (leaf.startswith("_") and leaf.endswith("_qdata")):
        return None
    start = name.removesuffix("qdata")
    parts = ("scale", "zero_point", "act_quant_scale", "act_quant_zero_point")
    names = {"codes": name} | {role: start + role for role in parts}
    return Layer(model, f"{module}.{leaf[1:].removesuffix('_qdata')}", names)


def _block(layer: Layer) -> tuple[int, ...]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        described = json.loads(layer.model.checkpoint.metadata[layer.weight])
        if described["_type"] not in _CLASSES:
            raise UnknownError(f"the class {described['_type']!r:.80} is unknown")
        for role in described["_tensor_data_names"]:
            if role != "qdata" and not layer.has(role):
                raise UnknownError(f"its {role!r:.80} is missing, or is no part of a plain layer")
        if is_lengths(block := described["_data"]["block_size"]):
            return tuple(block)
    raise UnknownError("the file's metadata does not give its class and its block_size")


def expand(layer: Layer) -> StoredTensor:
    block, codes = _block(layer), layer.part("codes", (DType.int8, *FLOAT8S))
    parts = [layer.part("scale", FLOATS)]
    parts += [layer.part("zero_point", INTEGERS)] if layer.has("zero_point") else []
    count = math.prod(grid_of(codes.shape, block)) if len(block) == len(codes.shape) else -1
    if any(math.prod(part.shape) != count for part in parts):
        raise UnknownError(f"its scales do not fit blocks of {block} in the shape {codes.shape}")
    spread = [Spread(part, codes.shape, block) for part in parts]
    return computed(affine if len(parts) > 1 else scaled, [codes, *spread])
