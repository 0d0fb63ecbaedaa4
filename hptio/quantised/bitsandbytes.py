"""bitsandbytes: 8 bits by rows, and NF4 or FP4 by blocks, whose scales may be quantised in turn."""

import json
import math
from contextlib import suppress
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.quantised.fields import Fields, Reshaped
from hptio.quantised.formulas import computed, scaled
from hptio.quantised.layer import FLOATS, INTEGERS, Layer, Model, UnknownError, stem
from hptio.quantised.scales import Spread
from hptio.quantised.settings import is_lengths
from hptio.tensor import DType

NAME = "bitsandbytes"
_HIGH_FIRST = (1, 0, 3, 2, 5, 4, 7, 6)
_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def recognise(name: str, model: Model) -> Layer | None:
    for kind in ("nf4", "fp4"):
        if (state := f"{name}.quant_state.bitsandbytes__{kind}") in model.tensors:
            parts = {role: f"{name}.{role}" for role in _PARTS}
            return Layer(model, name, {"codes": name, "state": state} | parts)
    if (module := stem(name, "weight")) is not None and f"{module}SCB" in model.tensors:
        return Layer(model, name, {"codes": name, "SCB": f"{module}SCB", "order": f"{name}_format"})
    return None


def _by_rows(layer: Layer) -> StoredTensor:
    codes = layer.matrix("codes", [DType.int8])
    # The first releases wrote the order as text.
    order = layer.model.checkpoint.root
    order = order.get(layer.names["order"], "row") if isinstance(order, dict) else "row"
    if layer.values("order", INTEGERS, 1)[0] if layer.has("order") else order != "row":
        raise UnknownError("its weight_format is tiled for a GPU")
    largest = Spread(layer.part("SCB", FLOATS, codes.shape[:1]), codes.shape, (1, codes.shape[1]))
    return computed(_of_127, [codes, largest])


def _of_127(codes: Any, largest: Any) -> Any:
    return codes * largest * (1 / 127)


def _plus_offset(codes: Any, scales: Any, offset: float) -> Any:
    return codes * scales + offset


def _state(layer: Layer) -> dict[str, Any]:
    text = layer.values("state", [DType.uint8]).tobytes()
    with suppress(ValueError, LookupError, TypeError, RecursionError, OverflowError):
        state: dict[str, Any] = json.loads(text)
        sizes = [state["blocksize"]]
        if "nested_offset" in state or layer.has("nested_absmax"):
            state["nested_offset"] = float(state["nested_offset"])
            sizes.append(state["nested_blocksize"])
        if is_lengths(state["shape"]) and is_lengths(sizes):
            return state
    raise UnknownError(f"{layer.names['state']!r} does not state a shape and a block size")


def _for_each(layer: Layer, role: str, count: int, block: int) -> tuple[int, ...]:
    """Checks that there is one for each block of `count` values, and gives the block."""
    layer.part(role, shape=(-(-count // block),))
    return (min(block, count),)


def _by_blocks(layer: Layer) -> StoredTensor:
    state, packed = _state(layer), layer.part("codes")
    count = math.prod(shape := tuple(state["shape"]))
    # For FSDP, the bytes may be stored as any dtype.
    if packed.nbytes != -(-count // 2):
        raise UnknownError(f"{packed.nbytes:,} bytes do not hold the shape {shape}")
    block = _for_each(layer, "absmax", count, state["blocksize"])
    if "nested_offset" in state:
        inner = layer.part("absmax", [DType.uint8])
        outer = _for_each(layer, "nested_absmax", inner.shape[0], state["nested_blocksize"])
        scales = Spread(layer.part("nested_absmax", FLOATS), inner.shape, outer)
        table = layer.values("nested_quant_map", FLOATS, 256)
        largest = computed(_plus_offset, [inner, scales], state["nested_offset"], table=table)
    else:
        largest = layer.part("absmax", FLOATS)
    inputs = [Fields(packed, 4, (count,), _HIGH_FIRST), Spread(largest, (count,), block)]
    return Reshaped(computed(scaled, inputs, table=layer.values("quant_map", FLOATS, 16)), shape)


def expand(layer: Layer) -> StoredTensor:
    return layer.from_linear(_by_blocks(layer) if layer.has("state") else _by_rows(layer))
