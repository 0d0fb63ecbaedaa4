"""A checkpoint with its quantised weights expanded, or the reasons why they cannot be."""

import re
from dataclasses import replace
from functools import cached_property

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import LostTensor
from hptio.checkpoint.tree import Node, Path, Tagged, dotted, like, plain_key
from hptio.errors import CorruptError, FormatError, listing
from hptio.quantised import (
    awq,
    bitsandbytes,
    float8,
    gguf,
    gptq,
    int8,
    mxfp4,
    nvfp4,
    packed,
    torchao,
)
from hptio.quantised.layer import COMFY_KEY, Layer, Model, Scheme, UnknownError, stem
from hptio.quantised.unknown import comfy_marks, leftovers, unknown_method

#: The first that recognises a tensor has it.
SCHEMES: tuple[Scheme, ...] = (
    *(gguf, bitsandbytes, torchao, awq, gptq),
    *(nvfp4, mxfp4, packed, int8, float8),
)
_MOST_LISTED = 20
# What quantises activations and the cache of keys and values, which a plain model does not do.
_OF_ACTIVATIONS = re.compile(
    r"""((input|output)_(global_)?(scale(_ub)?|zero_point)
    | scale_input | activation_scale | comfy_quant)$""",
    re.VERBOSE,
)
_OF_THE_CACHE = re.compile(r"\.(q|k|v|kv)_(scale|zero_point)$")
_METADATA = (COMFY_KEY, "general.file_type", "general.quantization_version")


class Quantisation:
    """The quantised weights of a checkpoint. Finding them reads only its config."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._model = checkpoint, Model(checkpoint)
        self._layers: list[tuple[Scheme, Layer]] = []
        for name in self._model.tensors:
            found = ((scheme, scheme.recognise(name, self._model)) for scheme in SCHEMES)
            self._layers += [(scheme, layer) for scheme, layer in found if layer][:1]

    @property
    def codes(self) -> list[str]:
        return [layer.names["codes"] for _, layer in self._layers]

    @cached_property
    def parts(self) -> set[str]:
        """The names of all that goes with the quantisation."""
        names = {name for _, layer in self._layers for name in layer.names.values()}
        starts = {_start(layer.weight) for _, layer in self._layers}
        for name, tensor in self._model.tensors.items() if names or self._model.method else ():
            of_activations = _OF_ACTIVATIONS.search(name)
            if of_activations and name[: of_activations.start()] in starts:
                names.add(name)
            elif _OF_THE_CACHE.search(name) and self._model.method:
                is_stated = self._model.settings.get("kv_cache_scheme")
                names |= {name} if is_stated or tensor.shape in ((), (1,)) else set()
            elif stem(name, "scaled_fp8") is not None:
                names.add(name)
        return names

    def plain(self) -> Checkpoint:
        """Raises `FormatError` for whatever is quantised in a way that no scheme knows."""
        source, model = self._checkpoint, self._model
        if problem := unknown_method(model):
            raise FormatError(f"cannot dequantise {source.name}: {problem}")
        if model.method == "torchao" and not self._layers:
            raise FormatError(
                f"cannot dequantise {source.name}: its config names torchao, whose tensors are "
                "read only from safetensors"
            )
        weights, problems = self._expanded()
        others = [name for name in model.tensors if name not in self.parts]
        problems += leftovers(model, others, [layer.weight for _, layer in self._layers])
        if problems:
            more = len(problems) - _MOST_LISTED
            problems[_MOST_LISTED:] = [f"and {more:,} more"] if more > 0 else []
            raise FormatError(listing(f"cannot dequantise {source.name}", problems))
        if not self.parts:
            return source
        result = Checkpoint(
            _rebuilt(source.root, weights, self.parts),
            format=source.format,
            name=source.name,
            metadata=self._metadata(),
            stored_bytes=source.stored_bytes,
            flat=source.is_flat,
            lineage=source.lineage,
        )
        result.folder = source.folder
        return result

    def _expanded(self) -> tuple[dict[str, tuple[str, StoredTensor]], list[str]]:
        """By the name of its codes, each weight's name and values."""
        weights, problems = {}, []
        tied: dict[tuple[StoredTensor, ...], StoredTensor] = {}
        for scheme, layer in self._layers:
            try:
                if layer.weight != layer.names["codes"] and layer.weight in self._model.tensors:
                    raise UnknownError("there is a plain tensor of that name too")
                if (parts := tuple(layer.parts.values())) not in tied:
                    tied[parts] = _values(scheme, layer)
                weights[layer.names["codes"]] = layer.weight, tied[parts]
            except UnknownError as error:
                problems.append(f"{layer.weight!r} ({scheme.NAME}): {error}")
        return weights, problems

    def _metadata(self) -> dict[str, str]:
        metadata, stale = self._checkpoint.metadata, set(_METADATA)
        if any(scheme is torchao for scheme, _ in self._layers):
            stale |= {"tensor_names", *self._model.tensors}
            stale |= {layer.weight for _, layer in self._layers}
        return {key: value for key, value in metadata.items() if key not in stale}


def _start(weight: str) -> str:
    """Of the names that belong to it: `fc.` for `fc.weight`, and `up_proj_` for `up_proj`."""
    module = stem(weight, "weight")
    return f"{weight}_" if module is None else module


def _values(scheme: Scheme, layer: Layer) -> StoredTensor:
    """Damage shows when the weight is read, so that a rescue can leave out just that one."""
    if lost := [part for part in layer.parts.values() if isinstance(part, LostTensor)]:
        return lost[0]
    try:
        if problem := comfy_marks(layer.model, layer):
            raise UnknownError(problem)
        values = scheme.expand(layer)
    except CorruptError as error:
        return LostTensor(str(error))
    values.framework = layer.part("codes").framework
    return values


def _rebuilt(
    node: Node, weights: dict[str, tuple[str, StoredTensor]], parts: set[str], path: Path = ()
) -> Node:
    if isinstance(node, Tagged) and node.has_children:
        return replace(node, value=_rebuilt(node.value, weights, parts, path))
    if isinstance(node, list | tuple):
        return type(node)(_rebuilt(x, weights, parts, (*path, n)) for n, x in enumerate(node))
    if not isinstance(node, dict):
        return node
    items = []
    for key, child in node.items():
        inner = (*path, plain_key(key))
        if (name := dotted(inner)) in weights and isinstance(child, StoredTensor):
            weight, values = weights[name]
            items.append((key if weight == name else weight[len(name) - len(key) :], values))
        elif name not in parts:
            items.append((key, _rebuilt(child, weights, parts, inner)))
    return like(node, items)


def plain_weights(checkpoint: Checkpoint) -> Checkpoint:
    """With each quantised weight as float32 under its plain name, and without its other parts.

    A checkpoint with none comes back itself. GGUF must have been opened with `dequantize`, and a
    delta must have its base by now.

    Raises:
        FormatError: If anything is quantised in a way that no scheme knows.
    """
    return Quantisation(checkpoint).plain()
