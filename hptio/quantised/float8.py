"""float8 with a scale for the tensor, each row or each block, and MXFP8."""

from hptio.checkpoint import StoredTensor
from hptio.quantised.fields import Reshaped
from hptio.quantised.formulas import computed, scaled
from hptio.quantised.layer import FLOAT8S, FLOATS, Layer, Model, UnknownError, stem
from hptio.quantised.scales import Spread, block_shape, grid_of, last_axes
from hptio.quantised.settings import stated_blocks
from hptio.tensor import DType

NAME = "float8"


def scale_names(name: str) -> list[str]:
    """As transformers, vLLM, ComfyUI and DeepSeek name them. All multiply, `_inv` too."""
    names = [f"{name}_scale", f"{name}_scale_inv"]
    if (module := stem(name, "weight")) is not None:
        names += [f"{module}scale_weight", f"{module}scale"]
    return names


def recognise(name: str, model: Model) -> Layer | None:
    if model.tensors[name].dtype not in FLOAT8S:
        return None
    if not (scales := [each for each in scale_names(name) if each in model.tensors]):
        return None
    return Layer(model, name, {"codes": name, "scale": scales[0]})


def expand(layer: Layer) -> StoredTensor:
    codes, model = layer.part("codes"), layer.model
    scale = layer.part("scale", (*FLOATS, *FLOAT8S, DType.float8_e8m0fnu, DType.uint8))
    if model.method == "fbgemm-fp8" and len(codes.shape) > 2:
        raise UnknownError("FBGEMM's stacked experts have their scales in another order")
    if scale.dtype is DType.uint8:
        block = last_axes(codes.shape, 32)
        layer.part("scale", shape=grid_of(codes.shape, block))
        scale = Reshaped(scale, scale.shape, DType.float8_e8m0fnu)
    else:
        block = block_shape(codes.shape, scale.shape, stated_blocks(model.settings))
    return computed(scaled, [codes, Spread(scale, codes.shape, block)])
