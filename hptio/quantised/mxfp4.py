"""MXFP4: 4-bit floats, with a power of two for every 32."""

from hptio.checkpoint import StoredTensor
from hptio.quantised.fields import Fields, Reshaped
from hptio.quantised.float8 import scale_names
from hptio.quantised.formulas import E2M1, computed, scaled
from hptio.quantised.layer import Layer, Model, UnknownError
from hptio.quantised.scales import Spread, grid_of, last_axes
from hptio.tensor import DType
from hptio.tensor.dtype import Shape

NAME = "MXFP4"
_EXPONENTS = (DType.uint8, DType.float8_e8m0fnu)
PAIRS = (DType.uint8, DType.int8, DType.float4_e2m1fn_x2)


def recognise(name: str, model: Model) -> Layer | None:
    """As gpt-oss in transformers and in its own files, compressed-tensors and DeepSeek have it."""
    tensors = model.tensors
    if tensors[name].dtype not in PAIRS:
        return None
    if name.endswith(("_blocks", ".blocks")):
        weight, scales = name[: -len("_blocks")], [name.removesuffix("blocks") + "scales"]
    elif name.endswith("_packed"):
        weight = name.removesuffix("_packed")
        scales = [f"{weight}_scale"]
    elif model.method == "fp8":
        weight, scales = name, scale_names(name)
    else:
        return None
    scale = next((each for each in scales if each in tensors), None)
    if scale is None or tensors[scale].dtype not in _EXPONENTS:
        return None
    return Layer(model, weight, {"codes": name, "scale": scale})


def unpacked_shape(packed: StoredTensor) -> Shape:
    if not packed.shape or not packed.nbytes:
        raise UnknownError(f"its codes have the shape {packed.shape}")
    return (*packed.shape[:-1], packed.shape[-1] * packed.dtype.bits // 4)


def by_exponents(layer: Layer, shape: Shape, is_transposed: bool = False) -> StoredTensor:
    block = last_axes(shape, 32)
    scale = layer.part("scale", _EXPONENTS, grid_of(shape, block))
    scale = Reshaped(scale, scale.shape, DType.float8_e8m0fnu)
    codes: StoredTensor = Fields(layer.part("codes"), 4, shape)
    if is_transposed:
        codes, scale = layer.transposed("codes", codes), layer.transposed("scale", scale)
        block = last_axes(shape, 32, 1)
    return computed(scaled, [codes, Spread(scale, codes.shape, block)], table=E2M1)


def expand(layer: Layer) -> StoredTensor:
    name, shape = layer.names["codes"], unpacked_shape(layer.part("codes"))
    if not name.endswith("blocks") or name == layer.weight:
        return by_exponents(layer, shape)
    if len(shape) < 3 or shape[-1] != 32:
        raise UnknownError(f"its blocks have the shape {layer.part('codes').shape}")
    # Unquantised, transformers' experts are (experts, in, out), and OpenAI's (experts, out, in).
    return by_exponents(layer, (*shape[:-2], 32 * shape[-2]), name.endswith("_blocks"))
