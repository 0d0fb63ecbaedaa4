"""GGUF. Its reader expands the blocks, and some weights have one more scale beside them."""

from hptio.checkpoint import StoredTensor
from hptio.quantised.formulas import computed, scaled
from hptio.quantised.layer import FLOATS, Layer, Model, stem
from hptio.quantised.scales import Spread, block_shape

NAME = "GGUF"


def recognise(name: str, model: Model) -> Layer | None:
    if model.checkpoint.format != "gguf" or (kind := model.tensors[name].meta.algo) == "none":
        return None
    names, module = {"codes": name}, stem(name, "weight")
    scale = None if module is None else model.tensors.get(f"{module}scale")
    # A longer one beside another type is a parameter of the model, as in Gemma's router.
    if scale is not None and (kind == "NVFP4" or scale.shape == (1,)):
        names["scale"] = f"{module}scale"
    return Layer(model, name, names)


def expand(layer: Layer) -> StoredTensor:
    values = layer.part("codes")
    if not layer.has("scale"):
        return values
    scale = layer.part("scale", FLOATS)
    block = block_shape(values.shape, scale.shape)
    return computed(scaled, [values, Spread(scale, values.shape, block)])
