"""compressed-tensors' integers of 1 to 8 bits, packed along each row into int32."""

from hptio.checkpoint import StoredTensor
from hptio.quantised.fields import Fields
from hptio.quantised.formulas import affine, computed
from hptio.quantised.int8 import has_zeros, spread
from hptio.quantised.layer import FLOATS, INTEGERS, Layer, Model, UnknownError
from hptio.quantised.settings import weight_groups
from hptio.tensor import DType
from hptio.tensor.dtype import Shape

NAME = "packed integers"
_PARTS = {"scale": "scale", "zeros": "zero_point", "groups": "g_idx", "shape": "shape"}


def recognise(name: str, model: Model) -> Layer | None:
    weight = name.removesuffix("_packed")
    if weight == name or model.tensors[name].dtype is not DType.int32:
        return None
    if f"{weight}_scale" not in model.tensors:
        return None
    names = {role: f"{weight}_{ending}" for role, ending in _PARTS.items()}
    return Layer(model, weight, {"codes": name} | names)


def _words(length: int, bits: int) -> int:
    return -(-length * bits // 32)


def _bits(layer: Layer, shape: Shape, packed: Shape) -> int:
    """Groups of layers may differ. The packed width tells which this one is in."""
    stated = [each.get("num_bits", 8) for each in weight_groups(layer.model.settings)]
    if not stated:
        raise UnknownError("no quantization_config in config.json gives its num_bits")
    fitting = [
        bits
        for bits in range(1, 9)
        if bits in stated and packed == (*shape[:-1], _words(shape[-1], bits))
    ]
    if len(fitting) != 1:
        raise UnknownError(f"no single num_bits of {stated} packs the shape {shape} as {packed}")
    return fitting[0]


def expand(layer: Layer) -> StoredTensor:
    packed, scale = layer.part("codes"), layer.part("scale", FLOATS)
    shape = tuple(layer.values("shape", INTEGERS, len(packed.shape)).tolist())
    if len(shape) < 2 or min(shape) < 1:
        raise UnknownError(f"it has the shape {shape}")
    bits = _bits(layer, shape, packed.shape)
    codes, middle = Fields(packed, bits, shape), 2 ** (bits - 1)
    if not has_zeros(layer):
        return computed(affine, [codes, *spread(layer, shape, scale)], middle)
    if layer.part("zeros").dtype is DType.int8:
        zeros = computed(
            lambda zero, by: zero + by, [layer.part("zeros", shape=scale.shape)], middle
        )
    elif len(scale.shape) == len(shape):
        # They are packed down each column, and offset like the codes.
        *stack, rows, columns = scale.shape
        words = layer.part("zeros", [DType.int32], (*stack, _words(rows, bits), columns))
        zeros = Fields(layer.transposed("packed zeros", words), bits, (*stack, columns, rows))
        zeros = layer.transposed("zeros", zeros)
    else:
        raise UnknownError(f"packed zero points do not fit a scale of shape {scale.shape}")
    return computed(affine, [codes, *spread(layer, shape, scale, zeros)])
