"""Reads a PEFT LoRA adapter as changes to the tensors of its base."""

import math
import re
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.errors import FormatError
from hptio.files.shards import read_json
from hptio.runtime.scratch import Scratch
from hptio.runtime.text import printable
from hptio.schema.values import MismatchError
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.strided import boxes

_FACTOR = re.compile(
    r"(?P<module>.+)\.(?:lora_(?P<side>[AB])\.weight|lora_embedding_(?P<embedding>[AB])|lora_B\.bias)"
)
# Variants whose merge is more than adding a product, or whose base was changed before training.
_OTHER_MERGES = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def _as_float32(tensor: StoredTensor, index: Any = ...) -> Array:
    return tensor.select(index).astype(DType.float32).numpy()


class _Product(StoredTensor):
    """`scale * B @ A`, or its transpose, in the shape of the tensor that it changes."""

    __slots__ = ("_a", "_b", "_scale", "_transposed")

    def __init__(
        self, a: StoredTensor, b: StoredTensor, scale: float, transposed: bool, shape: Shape
    ) -> None:
        self._a, self._b, self._scale, self._transposed = a, b, scale, transposed
        self.dtype, self.shape, self.framework = DType.float32, shape, None
        self.nbytes = self.dtype.nbytes(shape)

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        target = np.frombuffer(out, np.float32)
        matrix, rank = (self.shape[0], math.prod(self.shape[1:])), self._a.shape[0]
        right = (
            _as_float32(self._b).T if self._transposed else _as_float32(self._a).reshape(rank, -1)
        )
        for rows, *columns in boxes(matrix, start // 4, start // 4 + target.size):
            left = (
                _as_float32(self._a, np.s_[:, rows]).T
                if self._transposed
                else _as_float32(self._b, rows).reshape(-1, rank)
            )
            part = left @ right[(slice(None), *columns)]
            np.multiply(part.reshape(-1), self._scale, out=target[: part.size])
            target = target[part.size :]


class Change(NamedTuple):
    name: str
    tensor: StoredTensor
    #: What to multiply the tensor by before adding it; None if it replaces the base's.
    factor: float | None


def _read_config(adapter: Checkpoint) -> Any:
    import pydantic

    class Config(pydantic.BaseModel, extra="allow"):
        peft_type: str
        lora_alpha: float
        alpha_pattern: dict[str, float] | None = None
        use_rslora: bool = False
        fan_in_fan_out: bool = False
        init_lora_weights: bool | str = True

    try:
        if adapter.folder is None:
            raise FileNotFoundError
        with closing(adapter.folder.open("adapter_config.json")) as source:
            config = Config.model_validate(read_json(source))
    except FileNotFoundError:
        raise FormatError(
            f"{adapter.name} has no adapter_config.json beside it; name the base first"
        ) from None
    except pydantic.ValidationError as error:
        raise FormatError(
            f"{source.name} is no LoRA configuration: {printable(' '.join(str(error).split()))}"
        ) from error
    other = [option for option in _OTHER_MERGES if getattr(config, option, None)]
    other += [f"peft_type={config.peft_type!r}"] * (config.peft_type.upper() != "LORA")
    other += [f"init_lora_weights={config.init_lora_weights!r}"] * (
        config.init_lora_weights not in _PLAIN_STARTS
    )
    if other:
        raise FormatError(
            f"{adapter.name} uses {', '.join(other)}; only plain LoRA merges here, so use PEFT"
        )
    return config


def _alpha(config: Any, module: str) -> float:
    # PEFT takes these keys as regular expressions. They come from a file, and one that is more than
    # a name could run for ever, so only anchors, dots and wildcards are honoured.
    for key, alpha in (config.alpha_pattern or {}).items():
        if not re.fullmatch(
            r"\^?(?:[\w.-]|\\\.)*(?:(?:\.\*|\\d\+)(?:[\w.-]|\\\.)*){0,2}\$?", key[:400]
        ):
            raise FormatError(
                f"the alpha_pattern key {key!r:.80} is more than a module's name; use PEFT"
            )
        if re.match(rf"(.*\.)?({key})$", module[:400]):
            return float(alpha)
    return float(config.lora_alpha)


class Adapter:
    def __init__(self, adapter: Checkpoint, base: Checkpoint) -> None:
        self._config, self._base = _read_config(adapter), base
        self._tensors = {
            str(name).removeprefix("base_model.model."): tensor for name, tensor in adapter.items()
        }
        self.problems: list[str] = []

    def _in_base(self, name: str) -> str:
        """A base may be saved without the outermost module, as `h.0` for `transformer.h.0`."""
        inner = name.partition(".")[2]
        return inner if name not in self._base and inner in self._base else name

    def changes(self) -> Iterator[Change]:
        for name, tensor in self._tensors.items():
            try:
                factor = _FACTOR.fullmatch(name)
                if factor is None and ".lora_" in name:
                    raise MismatchError("is no part of plain LoRA")
                if factor is None:
                    yield Change(self._in_base(name.replace(".base_layer.", ".")), tensor, None)
                else:
                    yield from self._addition(name, factor)
            except MismatchError as error:
                self.problems.append(f"{name!r} {error}")

    def _addition(self, name: str, factor: re.Match[str]) -> Iterator[Change]:
        module, side = factor["module"], factor["side"] or factor["embedding"]
        pair = [
            f"{module}.lora_embedding_{each}"
            if factor["embedding"]
            else f"{module}.lora_{each}.weight"
            for each in "AB"
        ]
        target = self._in_base(f"{module}.{'weight' if side else 'bias'}")
        if absent := [each for each in pair if each not in self._tensors]:
            raise MismatchError(f"lacks its partner {absent[0]!r}")
        if side == "B":
            return
        if target not in self._base:
            raise MismatchError(f"changes {target!r}, which the base lacks")
        a, b, shape = *(self._tensors[each] for each in pair), self._base[target].shape
        rank = a.shape[0] if len(a.shape) > 1 else 0
        if not rank or b.shape[1:] != (rank,) + (1,) * (len(a.shape) - 2):
            raise MismatchError(f"has the shape {a.shape}, which does not go with {b.shape}")
        scale = _alpha(self._config, module) / (
            math.sqrt(rank) if self._config.use_rslora else rank
        )
        if not side:
            yield Change(target, self._tensors[name], scale)
            return
        straight = (b.shape[0], *a.shape[1:])
        fits = [
            transposed
            for transposed in (False, True)
            if shape == (straight[::-1] if transposed else straight)
            and not (transposed and len(shape) != 2)
        ]
        if not fits:
            raise MismatchError(f"gives the shape {straight}, but {target!r} has {shape}")
        # Only a square weight leaves the orientation open.
        transposed = (
            fits[0] if len(fits) == 1 else bool(factor["embedding"] or self._config.fan_in_fan_out)
        )
        yield Change(target, _Product(a, b, scale, transposed, shape), 1.0)
