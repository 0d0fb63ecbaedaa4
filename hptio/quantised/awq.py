"""AWQ's GEMM layout: 4 bits, packed along the outputs."""

from hptio.checkpoint import StoredTensor
from hptio.quantised.fields import Fields
from hptio.quantised.gptq import by_groups, layer_at
from hptio.quantised.layer import FLOATS, Layer, Model, UnknownError
from hptio.tensor import DType

NAME = "AWQ"
# A word holds its four even columns, then its four odd ones.
_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)


def recognise(name: str, model: Model) -> Layer | None:
    is_awq = model.method == "awq" or model.settings.get("packing_format") == "auto_round:auto_awq"
    return layer_at(name, model) if is_awq else None


def expand(layer: Layer) -> StoredTensor:
    settings = layer.model.settings
    for key in ("version", "format", "checkpoint_format"):
        if (layout := str(settings.get(key) or "gemm").lower()) != "gemm":
            raise UnknownError(f"the layout {layout!r:.80} is unknown")
    if settings.get("backend") == "llm-awq":
        raise UnknownError("the layout 'llm-awq' is unknown")
    packed, scale = layer.matrix("codes", [DType.int32]), layer.matrix("scale", FLOATS)
    (inputs, width), (groups, outputs) = packed.shape, scale.shape
    if outputs != 8 * width:
        raise UnknownError(f"{packed.shape} words do not hold 4 bits for each of {outputs} outputs")
    zeros = Fields(layer.part("zeros", [DType.int32], (groups, width)), 4, scale.shape, _ORDER)
    codes = layer.transposed("codes", Fields(packed, 4, (inputs, outputs), _ORDER))
    return by_groups(layer, codes, zeros)
