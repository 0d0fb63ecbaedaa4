"""NVFP4: 4-bit floats, with a float8 for every 16 and a float32 for the tensor."""

from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.quantised.fields import Fields
from hptio.quantised.formulas import E2M1, computed, scaled
from hptio.quantised.layer import FLOATS, Layer, Model
from hptio.quantised.mxfp4 import PAIRS, unpacked_shape
from hptio.quantised.scales import Spread, block_shape, grid_of, last_axes
from hptio.tensor import DType

NAME = "NVFP4"


def recognise(name: str, model: Model) -> Layer | None:
    weight = name.removesuffix("_packed")
    names = {"codes": name, "scale": f"{weight}_scale"}
    if weight != name:
        role, whole = "divisor", f"{weight}_global_scale"
    elif model.method == "modelopt":  # ComfyUI has these names too, but tiles its scales.
        role, whole = "factor", f"{weight}_scale_2"
    else:
        return None
    is_found = model.tensors[name].dtype in PAIRS and whole in model.tensors
    return Layer(model, weight, names | {role: whole}) if is_found else None


def _divided(scales: Any, divisor: Any) -> Any:
    return scales / divisor


def expand(layer: Layer) -> StoredTensor:
    packed = layer.part("codes", PAIRS)
    block = last_axes(shape := unpacked_shape(packed), 16)
    scale = layer.part("scale", [DType.float8_e4m3fn], grid_of(shape, block))
    role, formula = ("divisor", _divided) if layer.has("divisor") else ("factor", scaled)
    whole = layer.part(role, FLOATS)
    each = Spread(whole, scale.shape, block_shape(scale.shape, whole.shape))
    scale = computed(formula, [scale, each])
    return computed(scaled, [Fields(packed, 4, shape), Spread(scale, shape, block)], table=E2M1)
