"""What an adapter's layers add to the tensors of its base."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import NamedTuple

from hptio.checkpoint import StoredTensor
from hptio.folders.config import sections
from hptio.merging.formulas import Sum, computed, rounded
from hptio.merging.lora.adapter import Adapter, Layer
from hptio.merging.lora.products import Gains, Product, factors, floats
from hptio.merging.structure.structure import ParameterLayout, Structure
from hptio.schema.values import MismatchError
from hptio.tensor import DType
from hptio.tensor.dtype import Shape

# Their stacks of experts are (in, out), and say so to PEFT.
_MARKED_STACKS = ("gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter")
# Their stacks may be transposed as they load.
_TURNED_STACKS = ("qwen3_vl_moe",)


class Addition(NamedTuple):
    name: str
    tensor: StoredTensor
    factor: float = 1.0
    #: DoRA's, which scale the sum of this and all that came before it.
    gains: StoredTensor | None = None


class _Fit(NamedTuple):
    """A layer's product, and the parameter that it changes."""

    layer: Layer
    parameter: str
    layout: ParameterLayout
    #: How many matrices the parameter stacks. None for a plain layer.
    experts: int | None
    #: Whether the parameter holds the product's transpose. Both, if it is square.
    orientations: list[bool]


def _trimmed(shape: Shape) -> Shape:
    """A linear layer and a convolution of one pixel are the same."""
    return shape[:2] if set(shape[2:]) <= {1} else shape


class Additions:
    """`start` gives a base's tensor as training found it, which may be resized."""

    def __init__(
        self, adapter: Adapter, base: Structure, start: Callable[[str], StoredTensor]
    ) -> None:
        self._adapter, self._settings, self._base, self._start = (
            adapter,
            adapter.settings,
            base,
            start,
        )
        # Writers go through the tensors in order, so few layers are in memory at a time.
        self._factors = lru_cache(4)(factors)
        self._fits: list[_Fit] = []

    def __iter__(self) -> Iterator[Addition]:
        """What cannot be applied goes to the adapter's problems."""
        problems, fits = self._adapter.problems, self._fits
        for layer in self._adapter.layers.values():
            try:
                fits.append(self._fit(layer))
            except MismatchError as error:
                problems[f"{layer.module}.weight"] = str(error)
        for layer, _, layout, experts, orientations in fits:
            if len(orientations) == 1 and layout.name and not (experts or layer.is_embedding):
                self._base.orientation.note(layout.name, orientations[0])
        changed: set[str] = set()
        for fit in fits:
            try:
                if not changed.isdisjoint(fit.layout.parts):
                    raise MismatchError("is adapted twice")
                changed.update(fit.layout.parts)
                yield from self._of(fit)
            except MismatchError as error:
                problems[fit.layout.name or fit.parameter] = str(error)

    def _layout(self, parameter: str) -> ParameterLayout | None:
        layout = self._base.layout(parameter)
        return (
            layout._replace(shape=self._start(layout.name).shape)
            if layout and layout.name
            else layout
        )

    def _targeted(self, module: str) -> list[str]:
        """The parameters of the module that are adapted as such. Its keys do not name them."""
        targets = (self._settings and self._settings.target_parameters) or ()
        names = {target: f"{module}.{target.rpartition('.')[2]}" for target in targets}
        return sorted({name for target, name in names.items() if f".{name}".endswith(f".{target}")})

    def _fit(self, layer: Layer) -> _Fit:
        if absent := [role for role in "AB" if role not in layer.tensors]:
            raise MismatchError(f"lacks its factor {absent[0]}")
        a, b, module = layer.tensors["A"].shape, layer.tensors["B"].shape, layer.module
        if len(a) < 2 or not a[0] or _trimmed(b)[1:] != a[:1]:
            raise MismatchError(f"has factors of the shapes {a} and {b}, which do not multiply")
        product = _trimmed((b[0], *a[1:]))
        targeted = [name for name in self._targeted(module) if self._layout(name)]
        names = targeted or [f"{module}.weight", f"{module}.in_proj_weight"]
        layouts = {name: layout for name in names if (layout := self._layout(name))}
        if not layouts:
            raise MismatchError("is adapted, but the base lacks it")
        fits = []
        for name, layout in layouts.items():
            experts = layout.shape[0] if targeted and len(layout.shape) == 3 else None
            shape = _trimmed(layout.shape) if experts is None else layout.shape[1:]
            found = [False] * (shape == product and not layer.is_embedding)
            found += [True] * (shape == product[::-1] and len(layout.shape) == 2 + bool(experts))
            if found and a[0] % (experts or 1) == 0:
                fits.append(_Fit(layer, name if targeted else module, layout, experts, found))
        if not fits:
            shapes = " or ".join(str(layout.shape) for layout in layouts.values())
            raise MismatchError(f"has {shapes} in the base, but its factors give {product}")
        if len(fits) > 1:
            raise MismatchError(f"has factors that fit both {' and '.join(layouts)}")
        return fits[0]

    def _is_stack_transposed(self) -> bool | None:
        """Of a square one. Before 0.19, PEFT took every stack for (in, out)."""
        others = {
            each.orientations[0]
            for each in self._fits
            if each.experts and not each.orientations[1:]
        }
        if others:
            return others.pop() if len(others) == 1 else None
        types = [part.get("model_type") for part in sections(self._base.config)]
        release = self._settings and self._settings.release
        if any(kind in _MARKED_STACKS for kind in types):
            return True
        if not (release and types[0]) or release == (0, 19, 0) or types[0] in _TURNED_STACKS:
            return None
        return release < (0, 19)

    def _is_transposed(self, fit: _Fit) -> bool:
        if len(fit.orientations) == 1:
            return fit.orientations[0]
        if fit.experts:
            found = self._is_stack_transposed()
        elif fit.parameter != fit.layer.module or self._settings is None:
            found = False
        else:
            # PEFT saves one flag, that of the last layer that it met.
            flag = self._settings.fan_in_fan_out
            found = self._base.orientation.is_transposed(fit.layout.name or "", flag)
        if found is None:
            raise MismatchError(
                "is square, and the files do not say if it is (in, out) or (out, in)"
            )
        return found

    def _scale(self, fit: _Fit) -> float:
        tensors, settings = fit.layer.tensors, self._settings
        rank = tensors["A"].shape[0] // (fit.experts or 1)
        if "alpha" in tensors:
            if math.prod(tensors["alpha"].shape) != 1:
                raise MismatchError("has an alpha that is no single number")
            return float(floats(tensors["alpha"]).item()) / rank
        if settings is None:
            return 1.0
        scale = settings.scale(fit.layer.own_name or fit.parameter, rank)
        attention, _, leaf = fit.layer.module.rpartition(".")
        # Before 0.22, PEFT applied the output's adapter twice in torch's MultiheadAttention.
        if leaf == "out_proj" and attention in self._adapter.layers:
            release, is_dev = settings.release or (), "dev" in (settings.peft_version or "")
            scale *= 1 + (release < ((0, 21, 1) if is_dev else (0, 22)))
        return scale

    def _of(self, fit: _Fit) -> Iterator[Addition]:
        tensors, layout = fit.layer.tensors, fit.layout
        is_transposed, scale = self._is_transposed(fit), self._scale(fit)
        load = partial(self._factors, tensors["A"], tensors["B"], fit.experts or 1, is_transposed)
        change, gains = Product(load, scale, layout.shape), None
        if "magnitude" in tensors:
            gains = self._gains(fit, change, is_transposed)
        elif self._settings and self._settings.use_dora:
            raise MismatchError("lacks the magnitudes that use_dora calls for")
        if "bias" in tensors:
            bias = self._layout(f"{fit.layer.module}.bias")
            if not (bias and bias.name and bias.shape == tensors["bias"].shape):
                raise MismatchError("gains a bias by lora_bias, but has none like it in the base")
            yield Addition(bias.name, tensors["bias"], scale)
        yield from (
            Addition(name, part, gains=gains) for name, part in layout.split(change).items()
        )

    def _gains(self, fit: _Fit, product: StoredTensor, by_column: bool) -> StoredTensor:
        """DoRA's factors. As in PEFT, the norms are those without any other adapter."""
        name, magnitudes = fit.layout.name, fit.layer.tensors["magnitude"]
        outputs, rank = fit.layout.shape[by_column], len(fit.layout.shape)
        # PEFT's, kohya's, and PEFT's for a convolution.
        as_saved = [(outputs,), (outputs,) + (1,) * (rank - 1), (1, outputs) + (1,) * (rank - 2)]
        if name is None or fit.experts or magnitudes.shape not in as_saved:
            raise MismatchError(f"has DoRA magnitudes {magnitudes.shape}, not one for each output")
        start = self._start(name)
        if start.dtype.kind != "float":
            raise MismatchError(f"is {start.dtype} in the base")
        moved = rounded(computed(Sum((1, 1)), [start, product]), DType.float32, name)
        return Gains(moved, magnitudes, by_column)
