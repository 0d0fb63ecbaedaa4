"""Computes what an adapter's layers add to the tensors of its base, range by range."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from hptio.checkpoint import StoredTensor
from hptio.folders.config import sections
from hptio.merging.formulas import WeightedSum, apply_formula, round_to
from hptio.merging.lora.adapter import Adapter, LoraLayer
from hptio.merging.lora.base_weights import BaseWeights, ParameterLayout
from hptio.runtime.memory import Scratch
from hptio.schema.values import MismatchError
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import boxes

#: Two stacks of matrices, with one for each expert, whose product is the update.
Factors: TypeAlias = tuple[Array, Array]
#: How many elements of a weight are read at a time for DoRA's norms.
_NORM_ELEMENTS = 1 << 18
# Models whose stacks of experts are (in, out), and say so to PEFT.
_IN_OUT_EXPERTS = ("gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter")
# Models whose stacks may be transposed as they load.
_AMBIGUOUS_EXPERTS = ("qwen3_vl_moe",)


def _read_float32(tensor: StoredTensor) -> Array:
    return tensor.select(...).astype(DType.float32).numpy()


def _read_factors(a: StoredTensor, b: StoredTensor, experts: int, is_transposed: bool) -> Factors:
    """Read B and A as stacks. In PEFT's B the expert varies fastest, and in its A the rank."""
    rank = a.shape[0] // experts
    left = _read_float32(b).reshape(b.shape[0], rank, experts).transpose(2, 0, 1)
    right = _read_float32(a).reshape(experts, rank, math.prod(a.shape[1:]))
    if is_transposed:
        left, right = right.mT, left.mT
    # A tied head and its table must come out the same to the bit, and BLAS goes by the layout.
    return np.ascontiguousarray(left), np.ascontiguousarray(right)


class _Float32(StoredTensor):
    """A lazy float32 tensor."""

    __slots__ = ()

    def __init__(self, shape: Shape) -> None:
        self.dtype, self.shape, self.framework = DType.float32, shape, None
        self.nbytes = self.dtype.nbytes(shape)


class _LoraProduct(_Float32):
    """`scale * B @ A`, in the shape of the weight."""

    __slots__ = ("_factors", "_scale")

    def __init__(self, factors: Callable[[], Factors], scale: float, shape: Shape) -> None:
        super().__init__(shape)
        self._factors, self._scale = factors, scale

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        target, (left, right) = np.frombuffer(out, np.float32), self._factors()
        stack = (*left.shape[:2], right.shape[2])
        for box in boxes(stack, start // 4, start // 4 + target.size):
            experts, rows, columns = (*box, slice(None), slice(None))[:3]
            part = left[experts, rows] @ right[experts, :, columns]
            np.multiply(part.reshape(-1), self._scale, out=target[: part.size])
            target = target[part.size :]


class _DoraGains(_Float32):
    """For each element of a float32 weight, DoRA's magnitude of its output over the norm."""

    __slots__ = ("_by_column", "_gains", "_lock", "_magnitudes", "_matrix", "inputs")
    inputs: list[StoredTensor]

    def __init__(self, weight: StoredTensor, magnitudes: StoredTensor, by_column: bool) -> None:
        super().__init__(weight.shape)
        self.inputs, self._magnitudes, self._by_column = [weight], magnitudes, by_column
        self._matrix = weight.shape[0], math.prod(weight.shape[1:])
        self._gains: Array | None = None
        self._lock = threading.Lock()

    def _compute(self, scratch: Scratch) -> Array:
        rows, columns = self._matrix
        squares, step = np.zeros(self._matrix[self._by_column]), max(1, _NORM_ELEMENTS // columns)
        for row in range(0, rows, step):
            with scratch.borrowed():
                size = 4 * columns * min(step, rows - row)
                data = self.inputs[0].view(4 * columns * row, size, scratch)
                part = np.square(np.frombuffer(data, np.float32).reshape(-1, columns), dtype=float)
            if self._by_column:
                squares += part.sum(0)
            else:
                squares[row : row + step] = part.sum(1)
        gains = (_read_float32(self._magnitudes).reshape(-1) / np.sqrt(squares)).astype(np.float32)
        return np.broadcast_to(gains if self._by_column else gains[:, None], self._matrix)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        with self._lock:
            if self._gains is None:
                self._gains = self._compute(scratch)
        target = np.frombuffer(out, np.float32)
        for box in boxes(self._matrix, start // 4, start // 4 + target.size):
            gains = self._gains[box]
            target[: gains.size].reshape(gains.shape)[...] = gains
            target = target[gains.size :]


class ReplacedRows(_Float32):
    """A float32 table, some of whose rows are replaced."""

    __slots__ = ("_indices", "_rows", "inputs")
    inputs: list[StoredTensor]

    def __init__(self, table: StoredTensor, indices: list[int], rows: StoredTensor) -> None:
        super().__init__(table.shape)
        self.inputs, self._indices, self._rows = [table], np.array(indices, np.int64), rows

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        self.inputs[0].read_into(start, out, scratch)
        size = 4 * self.shape[1]
        offsets = self._indices * size - start
        for number in np.flatnonzero((offsets > -size) & (offsets < len(out))).tolist():
            offset = int(offsets[number])
            first, last = max(offset, 0), min(offset + size, len(out))
            self._rows.read_into(number * size + first - offset, out[first:last], scratch)


class Update(NamedTuple):
    """What to add to the base's tensor of this name: `factor * tensor`."""

    name: str
    tensor: StoredTensor
    factor: float = 1.0
    #: For DoRA, what scales the weight after this update and all earlier ones.
    gains: StoredTensor | None = None


class _Match(NamedTuple):
    """A LoRA layer, and the parameter of the base that it adapts."""

    layer: LoraLayer
    parameter: str
    layout: ParameterLayout
    #: How many matrices the parameter stacks. None for a plain layer.
    experts: int | None
    #: Whether the parameter holds the product's transpose. Both, if it is square.
    orientations: list[bool]


def _squeeze(shape: Shape) -> Shape:
    """Drop the axes of a 1x1 convolution, which is the same as a linear layer."""
    return shape[:2] if set(shape[2:]) <= {1} else shape


class AdapterUpdates:
    """The updates of one adapter. `start` gives a base's tensor as training found it."""

    def __init__(
        self, adapter: Adapter, base: BaseWeights, start: Callable[[str], StoredTensor]
    ) -> None:
        self._adapter, self._config = adapter, adapter.config
        self._base, self._start_of = base, start
        # Writers go through the tensors in order, so few layers are in memory at a time.
        self._factors = lru_cache(4)(_read_factors)
        self._matches: list[_Match] = []

    def __iter__(self) -> Iterator[Update]:
        """Yield the updates. What cannot be applied goes to the adapter's problems."""
        problems, matches = self._adapter.problems, self._matches
        for layer in self._adapter.layers.values():
            try:
                matches.append(self._match(layer))
            except MismatchError as error:
                problems[f"{layer.module}.weight"] = str(error)
        for layer, _, layout, experts, orientations in matches:
            if len(orientations) == 1 and layout.name and not (experts or layer.is_embedding):
                self._base.orientation.record(layout.name, orientations[0])
        changed: set[str] = set()
        for match in matches:
            try:
                if not changed.isdisjoint(match.layout.parts):
                    raise MismatchError("is adapted twice")
                changed.update(match.layout.parts)
                yield from self._updates_of(match)
            except MismatchError as error:
                problems[match.layout.name or match.parameter] = str(error)

    def _layout(self, parameter: str) -> ParameterLayout | None:
        """Find a parameter in the base, with the shape that a resized vocabulary gives it."""
        layout = self._base.layout(parameter)
        if layout and layout.name:
            return layout._replace(shape=self._start_of(layout.name).shape)
        return layout

    def _target_parameters(self, module: str) -> list[str]:
        """Give the module's parameters among `target_parameters`, which its keys do not name."""
        targets = (self._config and self._config.target_parameters) or ()
        names = {target: f"{module}.{target.rpartition('.')[2]}" for target in targets}
        return sorted({name for target, name in names.items() if f".{name}".endswith(f".{target}")})

    def _match(self, layer: LoraLayer) -> _Match:
        """Find the one parameter whose shape fits the layer's product."""
        if absent := [role for role in "AB" if role not in layer.tensors]:
            raise MismatchError(f"lacks its factor {absent[0]}")
        a, b, module = layer.tensors["A"].shape, layer.tensors["B"].shape, layer.module
        if len(a) < 2 or not a[0] or _squeeze(b)[1:] != a[:1]:
            raise MismatchError(f"has factors of the shapes {a} and {b}, which do not multiply")
        product = _squeeze((b[0], *a[1:]))
        targeted = [name for name in self._target_parameters(module) if self._layout(name)]
        names = targeted or [f"{module}.weight", f"{module}.in_proj_weight"]
        layouts = {name: layout for name in names if (layout := self._layout(name))}
        if not layouts:
            raise MismatchError("is adapted, but the base lacks it")
        matches = []
        for name, layout in layouts.items():
            experts = layout.shape[0] if targeted and len(layout.shape) == 3 else None
            shape = _squeeze(layout.shape) if experts is None else layout.shape[1:]
            found = []
            if shape == product and not layer.is_embedding:
                found.append(False)
            if shape == product[::-1] and len(layout.shape) == (3 if experts else 2):
                found.append(True)
            if found and a[0] % (experts or 1) == 0:
                matches.append(_Match(layer, name if targeted else module, layout, experts, found))
        if not matches:
            shapes = " or ".join(str(layout.shape) for layout in layouts.values())
            raise MismatchError(f"has {shapes} in the base, but its factors give {product}")
        if len(matches) > 1:
            raise MismatchError(f"has factors that fit both {' and '.join(layouts)}")
        return matches[0]

    def _are_experts_transposed(self) -> bool | None:
        """Whether square experts are (in, out), if known. Before 0.19, PEFT always took them so."""
        others = {
            each.orientations[0]
            for each in self._matches
            if each.experts and len(each.orientations) == 1
        }
        if others:
            return others.pop() if len(others) == 1 else None
        types = [part.get("model_type") for part in sections(self._base.config)]
        version = self._config and self._config.version
        if any(kind in _IN_OUT_EXPERTS for kind in types):
            return True
        if not (version and types[0]) or version == (0, 19, 0) or types[0] in _AMBIGUOUS_EXPERTS:
            return None
        return version < (0, 19)

    def _is_transposed(self, match: _Match) -> bool:
        """Whether the parameter holds the transpose of the layer's product."""
        if len(match.orientations) == 1:
            return match.orientations[0]
        if match.experts:
            found = self._are_experts_transposed()
        elif match.parameter != match.layer.module or self._config is None:
            found = False
        else:
            # PEFT saves one flag, that of the last layer that it met.
            flag = self._config.fan_in_fan_out
            found = self._base.orientation.is_transposed(match.layout.name or "", flag)
        if found is None:
            raise MismatchError(
                "is square, and the files do not say if it is (in, out) or (out, in)"
            )
        return found

    def _scale(self, match: _Match) -> float:
        """Give the factor of the layer's product, from its own alpha or from the config."""
        tensors, config = match.layer.tensors, self._config
        rank = tensors["A"].shape[0] // (match.experts or 1)
        if "alpha" in tensors:
            if math.prod(tensors["alpha"].shape) != 1:
                raise MismatchError("has an alpha that is not a single number")
            return float(_read_float32(tensors["alpha"]).item()) / rank
        if config is None:
            return 1.0
        scale = config.scale(match.layer.config_name or match.parameter, rank)
        attention, _, leaf = match.layer.module.rpartition(".")
        # Before 0.22, PEFT applied the output's adapter twice in torch's MultiheadAttention.
        if leaf == "out_proj" and attention in self._adapter.layers:
            version, is_dev = config.version or (), "dev" in (config.peft_version or "")
            if version < ((0, 21, 1) if is_dev else (0, 22)):
                scale *= 2
        return scale

    def _updates_of(self, match: _Match) -> Iterator[Update]:
        """Yield a layer's updates: of its bias, if any, and of each tensor of its weight."""
        tensors, layout = match.layer.tensors, match.layout
        is_transposed, scale = self._is_transposed(match), self._scale(match)
        load = partial(self._factors, tensors["A"], tensors["B"], match.experts or 1, is_transposed)
        product, gains = _LoraProduct(load, scale, layout.shape), None
        if "magnitude" in tensors:
            gains = self._gains(match, product, is_transposed)
        elif self._config and self._config.use_dora:
            raise MismatchError("lacks the magnitudes that use_dora calls for")
        if "bias" in tensors:
            bias = self._layout(f"{match.layer.module}.bias")
            if not (bias and bias.name and bias.shape == tensors["bias"].shape):
                raise MismatchError("gains a bias by lora_bias, but has none like it in the base")
            yield Update(bias.name, tensors["bias"], scale)
        for name, part in layout.split(product).items():
            yield Update(name, part, gains=gains)

    def _gains(self, match: _Match, product: StoredTensor, by_column: bool) -> StoredTensor:
        """Give DoRA's gains. As in PEFT, the norms are those without any other adapter."""
        name, magnitudes = match.layout.name, match.layer.tensors["magnitude"]
        outputs, rank = match.layout.shape[by_column], len(match.layout.shape)
        known_shapes = [
            (outputs,),  # PEFT
            (outputs,) + (1,) * (rank - 1),  # kohya
            (1, outputs) + (1,) * (rank - 2),  # PEFT, for a convolution
        ]
        if name is None or match.experts or magnitudes.shape not in known_shapes:
            raise MismatchError(f"has DoRA magnitudes {magnitudes.shape}, not one for each output")
        start = self._start_of(name)
        if start.dtype.kind != "float":
            raise MismatchError(f"is {start.dtype} in the base")
        updated = round_to(
            apply_formula(WeightedSum((1, 1)), [start, product]), DType.float32, name
        )
        return _DoraGains(updated, magnitudes, by_column)
