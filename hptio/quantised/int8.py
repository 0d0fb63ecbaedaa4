"""One integer in each byte, with scales and perhaps zero points, as compressed-tensors has it."""

from hptio.checkpoint import StoredTensor
from hptio.quantised.formulas import affine, computed, scaled
from hptio.quantised.layer import FLOATS, INTEGERS, Layer, Model, UnknownError
from hptio.quantised.scales import Spread, block_shape, last_axes
from hptio.quantised.settings import stated_blocks, weight_groups
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape

NAME = "int8"


def recognise(name: str, model: Model) -> Layer | None:
    scales = (f"{name}_scale", f"{name}_scale_inv")
    scale = next((each for each in scales if each in model.tensors), None)
    if scale is None or model.tensors[name].dtype is not DType.int8:
        return None
    others = {"zeros": f"{name}_zero_point", "groups": f"{name}_g_idx"}
    return Layer(model, name, {"codes": name, "scale": scale} | others)


def groups_of(layer: Layer, shape: Shape, scale: Shape) -> Array | None:
    """The group of each column, where they were quantised in the order of their activations."""
    if not layer.has("groups"):
        return None
    groups = layer.values("groups", INTEGERS, shape[-1] if shape else 0)
    if (groups == -1).all():  # compressed-tensors' mark for none.
        return None
    if len(scale) != len(shape) or scale[:-1] != shape[:-1]:
        raise UnknownError(f"a scale of shape {scale} does not fit the shape {shape}")
    if groups.min() < 0 or groups.max() >= scale[-1]:
        raise UnknownError(f"{layer.names['groups']!r} names groups that have no scale")
    return groups


def spread(layer: Layer, shape: Shape, *parts: StoredTensor) -> list[StoredTensor]:
    """The scales, and any zero points of the same shape, for each element."""
    groups = groups_of(layer, shape, parts[0].shape)
    block = last_axes(shape)
    if groups is None:
        block = block_shape(shape, parts[0].shape, stated_blocks(layer.model.settings))
    return [Spread(part, shape, block, groups) for part in parts]


def has_zeros(layer: Layer) -> bool:
    """Also if they are missing, but the config says that every layer has some."""
    groups = weight_groups(layer.model.settings)
    is_asymmetric = bool(groups) and all(each.get("symmetric") is False for each in groups)
    return layer.has("zeros") or is_asymmetric


def expand(layer: Layer) -> StoredTensor:
    codes, scale = layer.part("codes"), layer.part("scale", FLOATS)
    if not has_zeros(layer):
        return computed(scaled, [codes, *spread(layer, codes.shape, scale)])
    zeros = layer.part("zeros", INTEGERS, scale.shape)
    return computed(affine, [codes, *spread(layer, codes.shape, scale, zeros)])
