"""GPTQ: 2, 3, 4 or 8 bits, packed along the inputs, as AutoGPTQ, GPTQModel and AutoRound write."""

from functools import cache

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.computed import ComputedTensor
from hptio.quantised.fields import Fields
from hptio.quantised.formulas import affine, computed
from hptio.quantised.int8 import groups_of
from hptio.quantised.layer import FLOATS, Layer, Model, UnknownError, stem
from hptio.quantised.scales import Spread, block_shape
from hptio.quantised.settings import Settings, is_lengths, section
from hptio.tensor import DType
from hptio.tensor.dtype import Shape
from hptio.tensor.expression.running import Streaming

NAME = "GPTQ"
#: By layout: how much less than its value a zero point is stored.
_OFFSETS = {
    "gptq": 1,
    "gptq_v2": 0,
    "auto_round:auto_gptq": 1,
    "auto_round:gptqmodel": 0,
    "auto_round": 0,
}


def layer_at(name: str, model: Model) -> Layer | None:
    """AWQ has the same names."""
    if (module := stem(name, "qweight")) is None:
        return None
    leaves = {"codes": "qweight", "zeros": "qzeros", "scale": "scales", "groups": "g_idx"}
    return Layer(model, f"{module}weight", {role: module + leaf for role, leaf in leaves.items()})


def recognise(name: str, model: Model) -> Layer | None:
    return layer_at(name, model) if model.method in ("gptq", "auto-round") else None


def _offset(settings: Settings) -> int:
    keys = ["checkpoint_format", "format", "packing_format"]
    usual = "gptq" if settings["quant_method"] == "gptq" else "no packing_format"
    layout = str(next(filter(None, map(settings.get, keys)), usual)).lower()
    layout = "marlin" if settings.get("is_marlin_format") else layout
    if layout not in _OFFSETS:
        raise UnknownError(f"the layout {layout!r:.80} is unknown")
    if settings.get("rotation") or section(settings, "meta").get("rotation"):
        raise UnknownError("its config has a rotation, which a plain model lacks")
    return _OFFSETS[layout]


@cache
def _plus(dtype: DType, addend: int, mask: int) -> Streaming:
    return Streaming(lambda value: (value + addend) & mask, [dtype])


def _zeros(words: StoredTensor, bits: int, shape: Shape, settings: Settings) -> StoredTensor:
    if not _offset(settings):
        return Fields(words, bits, shape)
    if bits != 3 and "gptqmodel" in str(section(settings, "meta").get("quantizer")):
        # It subtracts from whole words, so a zero point of 0 borrows from its neighbour.
        ones = (2**32 - 1) // (2**bits - 1)
        return Fields(ComputedTensor(_plus(DType.int32, ones, -1), [words]), bits, shape)
    return ComputedTensor(_plus(DType.uint8, 1, 2**bits - 1), [Fields(words, bits, shape)])


def by_groups(layer: Layer, codes: StoredTensor, zeros: StoredTensor) -> StoredTensor:
    """From codes of (out, in), and zero points of (groups, out) like the scales."""
    settings, shape = layer.model.settings, codes.shape
    parts = [layer.transposed("scale", layer.part("scale")), layer.transposed("zeros", zeros)]
    groups, block = groups_of(layer, shape, parts[0].shape), (1,) * len(shape)
    if groups is None:
        if settings.get("desc_act") and parts[0].shape[1] > 1:
            raise UnknownError(f"desc_act is set, but {layer.names['groups']!r} is missing")
        size = [settings.get("group_size", settings.get("q_group_size"))]
        block = block_shape(shape, parts[0].shape, [tuple(size)] if is_lengths(size) else [])
    spread = [Spread(part, shape, block, groups) for part in parts]
    return layer.from_linear(computed(affine, [codes, *spread]))


def expand(layer: Layer) -> StoredTensor:
    _offset(layer.model.settings)
    packed, words = (layer.matrix(role, [DType.int32]) for role in ("codes", "zeros"))
    groups, outputs = layer.matrix("scale", FLOATS).shape
    # Layers may differ from the config's bits, and their shapes settle it.
    bits, rest = divmod(32 * words.shape[1], outputs)
    inputs, spare = divmod(32 * packed.shape[0], bits or 1)
    if rest or spare or packed.shape[1] != outputs or words.shape[0] != groups:
        shapes = ", ".join(str(part.shape) for part in layer.parts.values())
        raise UnknownError(f"the shapes of its parts do not agree: {shapes}")
    if bits not in (2, 3, 4, 8):
        raise UnknownError(f"it has {bits} bits")
    codes = Fields(layer.transposed("codes", packed), bits, (outputs, inputs))
    return by_groups(layer, codes, _zeros(words, bits, (groups, outputs), layer.model.settings))
