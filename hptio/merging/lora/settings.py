"""PEFT's `LoraConfig`, as far as it bears on a merge."""

import math
import re
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import pydantic
from pydantic_core import SchemaError, SchemaValidator, core_schema

from hptio.errors import FormatError
from hptio.merging.structure.ties import has_head
from hptio.runtime.text import printable

# Options that are named like a variant, but only say how training starts or goes.
_UNDERSTOOD = ("use_dora", "use_rslora", "eva_config", "runtime_config", "megatron_config")
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
# The others, such as PiSSA, change the base before training.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_MOST_PATTERNS = 10_000


def _matcher(key: str) -> Callable[[str], bool]:
    """The pattern comes from a file. Unlike `re`, this engine takes linear time on any."""
    schema = core_schema.str_schema(pattern=rf"^(.*\.)?({key})$", regex_engine="rust-regex")
    try:
        return SchemaValidator(schema).isinstance_python
    except SchemaError:
        raise FormatError(
            f"the alpha_pattern key {key!r:.80} is no regular expression that can be matched in "
            "linear time; write it without lookaround and backreferences"
        ) from None


class Settings(pydantic.BaseModel, extra="allow"):
    lora_alpha: pydantic.FiniteFloat
    peft_type: str = "LORA"
    peft_version: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    alpha_pattern: dict[str, pydantic.FiniteFloat] | None = pydantic.Field(
        None, max_length=_MOST_PATTERNS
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
        if str(kind := fields.get("peft_type", "LORA")).upper() != "LORA":
            raise FormatError(f"{where} has peft_type={kind!r:.80}; only LoRA merges here")
        try:
            settings = cls.model_validate(fields)
        except pydantic.ValidationError as error:
            reason = printable(" ".join(str(error).split()))
            raise FormatError(f"{where} has no LoRA configuration: {reason}") from error
        used = (key for key, value in fields.items() if value and key not in _UNDERSTOOD)
        if variants := list(filter(_VARIANT.fullmatch, used)):
            raise FormatError(
                f"{where} uses {', '.join(variants)}, which is more than a product to add; use PEFT"
            )
        if (start := settings.init_lora_weights) not in _PLAIN_STARTS:
            raise FormatError(
                f"{where} uses init_lora_weights={start!r:.80}, and so belongs to a base that was "
                "changed before training. Have PEFT convert it to plain LoRA; or, if the base is "
                "the changed one, set init_lora_weights to true"
            )
        return settings

    @cached_property
    def _alphas(self) -> list[tuple[Callable[[str], bool], float]]:
        return [(_matcher(key), alpha) for key, alpha in (self.alpha_pattern or {}).items()]

    def scale(self, name: str, rank: int) -> float:
        alpha = next((alpha for matches, alpha in self._alphas if matches(name)), self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def release(self) -> tuple[int, ...] | None:
        """Of PEFT, which records it since 0.18."""
        found = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", self.peft_version or "")
        return tuple(map(int, found.groups())) if found else None

    @property
    def predicts(self) -> bool | None:
        """Whether it was trained with a head for tokens. None if it does not say."""
        if self.task_type:
            return self.task_type in ("CAUSAL_LM", "SEQ_2_SEQ_LM")
        mapping = self.auto_mapping or {}
        name = str(mapping.get("base_model_class"))
        if not str(mapping.get("parent_library")).startswith("transformers."):
            return None
        is_headless = re.search("(Model|Classification|QuestionAnswering)$", name)
        return has_head(name) or (False if is_headless else None)

    def is_copied(self, name: str) -> bool:
        """Whether the parameter lies in a module of which training made a copy."""
        return any(f"{module}." in name for module in self.modules_to_save or ())

    def tokens(self, module: str) -> list[int]:
        if isinstance(chosen := self.trainable_token_indices or [], list):
            return chosen
        return next((each for key, each in chosen.items() if module.endswith(key)), [])
