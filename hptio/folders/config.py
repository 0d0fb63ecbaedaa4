"""Reading `config.json`, and keeping it true when the weights are cast or dequantised."""

import json
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.index import read_json
from hptio.tensor import DType

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
QUANTISATION_KEYS = ("quantization_config", "compression_config")
#: Where AutoGPTQ, AutoAWQ, Model Optimizer and AutoRound keep their settings.
QUANTISATION_FILES = (
    "quantize_config.json",
    "quant_config.json",
    "hf_quant_config.json",
    "quantization_config.json",
)
_DTYPE_KEYS = ("dtype", "torch_dtype")

Config = dict[str, Any]


def read_json_beside(checkpoint: Checkpoint, name: str) -> Config | None:
    """The JSON object in the file of this name beside a checkpoint, or None if there is none."""
    if checkpoint.folder is None:
        return None
    try:
        source = checkpoint.folder.open(name)
    except FileNotFoundError:
        return None
    try:
        with closing(source):
            found = read_json(source)
    except FormatError as error:
        why = "The weights depend on what it says, so repair it or move it away"
        raise FormatError(f"{error}. {why}") from error
    return found if isinstance(found, dict) else None


def sections(config: Config) -> Iterator[Config]:
    """The config, then those of its parts, such as `text_config` or `encoder`."""
    found = [config]
    for each in found:
        yield each
        found += [
            part
            for key, part in each.items()
            if isinstance(part, dict) and key not in QUANTISATION_KEYS
            if key.endswith("_config") or "model_type" in part
        ]


def _set_dtype(config: Config, dtype: DType) -> None:
    # No library builds a model in float8: such weights are widened as they load.
    for part in sections(config) if dtype.bits > 8 else ():
        part |= {key: dtype.value for key in _DTYPE_KEYS if isinstance(part.get(key), str)}


def _remove_quantisation(config: Config) -> None:
    for part in sections(config):
        for key in (*QUANTISATION_KEYS, "_pre_quantization_dtype"):
            part.pop(key, None)


class ConfigEdits:
    """The pending changes to the configs of a tree. They apply only to configs that are copied."""

    def __init__(self) -> None:
        #: By path: each config, and its JSON text before any edit.
        self._configs: dict[str, tuple[Config, str]] = {}
        #: By path, the files that describe a quantisation which is gone.
        self.stale: set[str] = set()

    def edit(self, inside: str, source: Checkpoint) -> Config:
        """The config beside `source`, to be changed in place. Empty if there is none."""
        if (path := posixpath.join(inside, CONFIG)) not in self._configs:
            if (config := read_json_beside(source, CONFIG)) is None:
                return {}
            self._configs[path] = config, json.dumps(config)
        return self._configs[path][0]

    def follow(self, inside: str, source: Checkpoint, dtype: Any, is_plain: bool) -> None:
        """Update a config after a cast to `dtype`, and with `is_plain` after dequantising."""
        config = self.edit(inside, source)
        if dtype is not None:
            _set_dtype(config, DType(dtype))
        if is_plain:
            _remove_quantisation(config)
            self.stale |= {posixpath.join(inside, name) for name in QUANTISATION_FILES}

    def changed(self) -> Mapping[str, bytes]:
        """The new content of each config that has changed, by path."""
        return {
            path: json.dumps(config, indent=2).encode() + b"\n"
            for path, (config, before) in self._configs.items()
            if json.dumps(config) != before
        }
