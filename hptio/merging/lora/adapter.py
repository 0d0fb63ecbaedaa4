"""A LoRA adapter in memory, whichever program wrote it, and the reader for PEFT's files."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import pydantic
from pydantic_core import SchemaError, SchemaValidator, core_schema

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.errors import FormatError
from hptio.merging.lora.tied_weights import has_lm_head
from hptio.runtime.terminal import printable

# Options that are named like a variant, but only say how training starts or goes.
_HARMLESS_OPTIONS = ("use_dora", "use_rslora", "eva_config", "runtime_config", "megatron_config")
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
# Other initialisations, such as PiSSA, change the base before training.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MAX_PATTERNS = 10_000


def _compile_pattern(key: str) -> Callable[[str], bool]:
    """Compile a key of `alpha_pattern`, with an engine that unlike `re` takes linear time."""
    schema = core_schema.str_schema(pattern=rf"^(.*\.)?({key})$", regex_engine="rust-regex")
    try:
        return SchemaValidator(schema).isinstance_python
    except SchemaError:
        raise FormatError(
            f"the alpha_pattern key {key!r:.80} is no regular expression that can be matched in "
            "linear time; write it without lookaround and backreferences"
        ) from None


class LoraConfig(pydantic.BaseModel, extra="allow"):
    """PEFT's `LoraConfig`, as far as it bears on a merge."""

    lora_alpha: pydantic.FiniteFloat
    peft_type: str = "LORA"
    peft_version: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = pydantic.Field(
        None, max_length=_MAX_PATTERNS
    )
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    init_lora_weights: bool | str = True
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None

    @classmethod
    def read(cls, fields: dict[str, Any], where: str) -> Self:
        """Check the fields of a config, and refuse the variants of LoRA that cannot be folded."""
        kind = fields.get("peft_type", "LORA")
        if str(kind).upper() != "LORA":
            raise FormatError(f"{where} has peft_type={kind!r:.80}; only LoRA can be merged")
        try:
            lora_config = cls.model_validate(fields)
        except pydantic.ValidationError as error:
            reason = printable(" ".join(str(error).split()))
            raise FormatError(f"{where} has no LoRA configuration: {reason}") from error
        used = (key for key, value in fields.items() if value and key not in _HARMLESS_OPTIONS)
        if variants := list(filter(_VARIANT.fullmatch, used)):
            raise FormatError(
                f"{where} uses {', '.join(variants)}, which hptio cannot fold in; use PEFT"
            )
        init = lora_config.init_lora_weights
        if init not in _PLAIN_INITS:
            raise FormatError(
                f"{where} uses init_lora_weights={init!r:.80}, and so belongs to a base that was "
                "changed before training. Have PEFT convert it to plain LoRA; or, if the base is "
                "the changed one, set init_lora_weights to true"
            )
        return lora_config

    @cached_property
    def _alphas(self) -> list[tuple[Callable[[str], bool], float]]:
        return [(_compile_pattern(key), alpha) for key, alpha in (self.alpha_pattern or {}).items()]

    def scale(self, name: str, rank: int) -> float:
        """Give the factor of this module's product `B @ A`."""
        alpha = next((alpha for matches, alpha in self._alphas if matches(name)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def version(self) -> tuple[int, ...] | None:
        """The version of PEFT that saved the adapter. PEFT records it since 0.18."""
        found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self.peft_version or "")
        return tuple(map(int, found.groups())) if found else None

    @property
    def uses_lm_head(self) -> bool | None:
        """Whether it was trained with a head that predicts tokens. None if it does not say."""
        if self.task_type:
            return self.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM")
        mapping = self.auto_mapping or {}
        name = str(mapping.get("base_model_class"))
        if not str(mapping.get("parent_library")).startswith("transformers."):
            return None
        is_headless = re.search("(Model|Classification|QuestionAnswering)$", name)
        return has_lm_head(name) or (False if is_headless else None)

    def is_copied(self, name: str) -> bool:
        """Whether the parameter lies in a module of which training made a copy."""
        return any(f"{module}." in name for module in self.modules_to_save or ())

    def token_indices(self, module: str) -> list[int]:
        """Give the rows of this module that were trained."""
        chosen = self.trainable_token_indices or []
        if isinstance(chosen, list):
            return chosen
        return next((each for key, each in chosen.items() if module.endswith(key)), [])


@dataclass
class LoraLayer:
    """The tensors that adapt one module. Any may be missing from a file."""

    module: str
    is_embedding: bool = False
    #: The module's name in the adapter's config, if that differs.
    config_name: str | None = None
    #: By role: A, B, and perhaps bias, magnitude (DoRA) and alpha (kohya).
    tensors: dict[str, StoredTensor] = field(default_factory=dict)


@dataclass
class Adapter:
    """An adapter's tensors, sorted by what they do, under the names of the loaded model."""

    name: str
    #: None for a file that has only tensors. Its products count in full, or by their own alpha.
    config: LoraConfig | None
    #: By the stem of their keys. A module has several if several of its parameters are adapted.
    layers: dict[str, LoraLayer] = field(default_factory=dict)
    #: Whole parameters that training changed. They also replace the names tied to them.
    originals: dict[str, StoredTensor] = field(default_factory=dict)
    #: The parameters of `modules_to_save`, which are tied to nothing.
    copies: dict[str, StoredTensor] = field(default_factory=dict)
    #: New rows for some tokens, by module.
    token_rows: dict[str, StoredTensor] = field(default_factory=dict)
    #: What cannot be applied, by the name of the parameter, with the reason.
    problems: dict[str, str] = field(default_factory=dict)

    def add(self, stem: str, layer: LoraLayer, role: str, tensor: StoredTensor) -> None:
        """Add a tensor to the layer of this stem, which is `layer` if there is none yet."""
        tensors = self.layers.setdefault(stem, layer).tensors
        if role in tensors:
            self.problems[f"{layer.module}.weight"] = f"has its {role} twice"
        tensors[role] = tensor


PEFT_PREFIX = "base_model.model."
PEFT_ROLES = {
    "lora_A.weight": "A",
    "lora_B.weight": "B",
    "lora_B.bias": "bias",
    "lora_embedding_A": "A",
    "lora_embedding_B": "B",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_TOKENS = ".token_adapter.trainable_tokens_delta"
_WRAPPER = re.compile(r"\.(?:base_layer|original_module|modules_to_save|token_adapter)(?=\.|$)")


def _is_duplicate(key: str, checkpoint: Checkpoint) -> bool:
    """Whether it is a copied module's bias, which PEFT saves twice under `bias="all"`."""
    module, is_copy, rest = key.partition(".modules_to_save.")
    plain = (f"{module}.{each}" for each in (rest, rest.partition(".")[2]))
    return bool(is_copy) and any(each in checkpoint for each in plain)


def read_peft(checkpoint: Checkpoint, config: dict[str, Any]) -> Adapter:
    """Read an adapter that PEFT saved, given its adapter_config.json."""
    lora_config = LoraConfig.read(config, checkpoint.name)
    adapter = Adapter(checkpoint.name, lora_config)
    for key, tensor in checkpoint.items():
        if _is_duplicate(str(key), checkpoint):
            continue
        key = str(key).removeprefix(PEFT_PREFIX)
        stem, is_lora, leaf = key.rpartition(".lora_")
        name = _WRAPPER.sub("", key)
        if role := is_lora and PEFT_ROLES.get(f"lora_{leaf}"):
            adapter.add(stem, LoraLayer(_WRAPPER.sub("", stem)), role, tensor)
            adapter.layers[stem].is_embedding |= leaf.startswith("embedding")
        elif key.endswith(_TOKENS):
            adapter.token_rows[_WRAPPER.sub("", key.removesuffix(_TOKENS))] = tensor
        elif is_lora or "trainable_tokens_" in key:
            adapter.problems[key] = "is no part of LoRA or DoRA"
        elif ".original_module." not in key and lora_config.is_copied(name):
            adapter.copies[name] = tensor
        else:
            adapter.originals[name] = tensor
    return adapter
