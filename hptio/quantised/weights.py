"""Dequantises a whole checkpoint, or lists the reasons why that cannot be done."""

import re
from dataclasses import replace
from functools import cached_property

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import glob_matcher
from hptio.checkpoint.stored import UnreadableTensor
from hptio.checkpoint.tree import Node, Path, Tagged, dict_like, dotted, plain_key
from hptio.errors import CorruptError, FormatError, format_list, warn
from hptio.quantised.layer import (
    COMFY_KEY,
    FLOAT8S,
    DequantiseError,
    QuantisedLayer,
    QuantisedModel,
    module_prefix,
)
from hptio.quantised.schemes import SCHEMES, Scheme
from hptio.quantised.unsupported import check_comfy_format, config_problem, leftover_problems

#: By the name of its codes, each dequantised weight's name and tensor.
_Replacements = dict[str, tuple[str, StoredTensor]]

_MAX_PROBLEMS = 20
# What quantises activations and the KV cache, which an unquantised model does not do.
_ACTIVATION_QPARAM = re.compile(
    r"""((input|output)_(global_)?(scale(_ub)?|zero_point)
    | scale_input | activation_scale | comfy_quant)$""",
    re.VERBOSE,
)
_KV_CACHE_QPARAM = re.compile(r"\.(q|k|v|kv)_(scale|zero_point)$")
_STALE_METADATA = (COMFY_KEY, "general.file_type", "general.quantization_version")


def dequantise(checkpoint: Checkpoint) -> Checkpoint:
    """Give each quantised weight as float32 under its usual name, without its scales and the like.

    A checkpoint with none comes back itself. GGUF must have been opened with `dequantize`, and a
    delta must have its base by now.

    Raises:
        FormatError: If anything is quantised in a way that no scheme knows.
    """
    return _Dequantiser(checkpoint).run()


def dequantise_for_convert(
    source: Checkpoint, dequantize: bool, casts: bool, keep: list[str]
) -> tuple[Checkpoint | None, list[StoredTensor]]:
    """Give the dequantised checkpoint, or else None and the tensors that a cast must leave alone.

    A cast dequantises too, unless the globs in `keep` match every quantised weight.
    """
    if not (dequantize or casts):
        return None, []
    dequantiser = _Dequantiser(source)
    codes = [layer.names["codes"] for _, layer in dequantiser.layers]
    kept = [] if dequantize else list(filter(glob_matcher(keep), codes))
    if kept and len(kept) == len(codes) and source.format != "gguf":
        return None, [source[name] for name in dequantiser.quantised_names if name in source]
    if kept:
        raise FormatError(
            f"keep matches the quantised {kept[0]!r}, but a cast of {source.name} expands all its "
            "quantised weights or none; with --dequantize, the kept ones come out as float32"
        )
    result = dequantiser.run()
    unscaled = [repr(name) for name, tensor in result.items() if tensor.dtype in FLOAT8S]
    if dequantize and unscaled:
        warn(f"float8 tensors with no scale beside them keep their values: {', '.join(unscaled)}")
    return result, []


class _Dequantiser:
    """Finds the quantised layers of a checkpoint, from names and its config, and replaces them."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = QuantisedModel(checkpoint)
        self.layers: list[tuple[Scheme, QuantisedLayer]] = []
        for name in self._model.tensors:
            for scheme in SCHEMES:
                if layer := scheme.find(name, self._model):
                    self.layers.append((scheme, layer))
                    break

    @cached_property
    def quantised_names(self) -> set[str]:
        """The names of all tensors that only the quantised model has: codes, scales and so on."""
        model = self._model
        names = {name for _, layer in self.layers for name in layer.names.values()}
        if not (names or model.method):
            return names
        prefixes = {_sibling_prefix(layer.weight) for _, layer in self.layers}
        for name, tensor in model.tensors.items():
            activation = _ACTIVATION_QPARAM.search(name)
            if activation and name[: activation.start()] in prefixes:
                names.add(name)
            elif model.method and _KV_CACHE_QPARAM.search(name):
                if model.config.get("kv_cache_scheme") or tensor.shape in ((), (1,)):
                    names.add(name)
            elif module_prefix(name, "scaled_fp8") is not None:
                names.add(name)
        return names

    def run(self) -> Checkpoint:
        model, source = self._model, self._model.checkpoint
        heading = f"cannot dequantise {source.name}"
        if problem := config_problem(model):
            raise FormatError(f"{heading}: {problem}")
        if model.method == "torchao" and not self.layers:
            raise FormatError(
                f"{heading}: its config names torchao, whose tensors are read only from safetensors"
            )
        replacements, problems = self._dequantise_layers()
        others = [name for name in model.tensors if name not in self.quantised_names]
        problems += leftover_problems(model, others, [layer.weight for _, layer in self.layers])
        if len(problems) > _MAX_PROBLEMS:
            problems[_MAX_PROBLEMS:] = [f"and {len(problems) - _MAX_PROBLEMS:,} more"]
        if problems:
            raise FormatError(format_list(heading, problems))
        if not self.quantised_names:
            return source
        result = Checkpoint(
            _replace_weights(source.root, replacements, self.quantised_names),
            format=source.format,
            name=source.name,
            metadata=self._metadata(),
            stored_bytes=source.stored_bytes,
            flat=source.is_flat,
            dependencies=source.dependencies,
        )
        result.folder = source.folder
        return result

    def _dequantise_layers(self) -> tuple[_Replacements, list[str]]:
        """Give the weights that can be dequantised, and the problems of the others."""
        replacements, problems = {}, []
        # Layers that are stored as the same tensors stay tied.
        by_parts: dict[tuple[StoredTensor, ...], StoredTensor] = {}
        for scheme, layer in self.layers:
            parts = tuple(layer.parts)
            try:
                if layer.weight != layer.names["codes"] and layer.weight in self._model.tensors:
                    raise DequantiseError("there is a plain tensor of that name too")
                if parts not in by_parts:
                    by_parts[parts] = _dequantise_layer(scheme, layer)
                replacements[layer.names["codes"]] = layer.weight, by_parts[parts]
            except DequantiseError as error:
                problems.append(f"{layer.weight!r} ({scheme.name}): {error}")
        return replacements, problems

    def _metadata(self) -> dict[str, str]:
        """Give the checkpoint's metadata without what describes its quantisation."""
        metadata, stale = self._model.checkpoint.metadata, set(_STALE_METADATA)
        if any(scheme.name == "torchao" for scheme, _ in self.layers):
            stale |= {"tensor_names", *self._model.tensors}
            stale |= {layer.weight for _, layer in self.layers}
        return {key: value for key, value in metadata.items() if key not in stale}


def _sibling_prefix(weight: str) -> str:
    """Give how the names beside a weight start: `fc.` for `fc.weight`, `up_` for `up`."""
    module = module_prefix(weight, "weight")
    return f"{weight}_" if module is None else module


def _dequantise_layer(scheme: Scheme, layer: QuantisedLayer) -> StoredTensor:
    """Give a layer's weight. Damage shows only when it is read, so that it can be skipped."""
    for part in layer.parts:
        if isinstance(part, UnreadableTensor):
            return part
    try:
        check_comfy_format(layer)
        weight = scheme.dequantise(layer)
    except CorruptError as error:
        return UnreadableTensor(str(error))
    weight.framework = layer.part("codes").framework
    return weight


def _replace_weights(
    node: Node, replacements: _Replacements, dropped: set[str], path: Path = ()
) -> Node:
    """Copy a tree, with each weight in the place of its codes, and without the `dropped` names."""
    if isinstance(node, Tagged) and node.has_children:
        return replace(node, value=_replace_weights(node.value, replacements, dropped, path))
    if isinstance(node, list | tuple):
        return type(node)(
            _replace_weights(child, replacements, dropped, (*path, index))
            for index, child in enumerate(node)
        )
    if not isinstance(node, dict):
        return node
    items = []
    for key, child in node.items():
        inner = (*path, plain_key(key))
        name = dotted(inner)
        if name in replacements and isinstance(child, StoredTensor):
            new_name, weight = replacements[name]
            items.append((key if new_name == name else new_name[len(name) - len(key) :], weight))
        elif name not in dropped:
            items.append((key, _replace_weights(child, replacements, dropped, inner)))
    return dict_like(node, items)
