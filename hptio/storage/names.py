"""The names of hptio's hidden files, and the names to try on a server that has no listing."""

import os
import zlib
from collections.abc import Iterable

from hptio.errors import FormatError


def _forms_of(weights: str) -> tuple[str, ...]:
    """The names of a weights file, of its packed form, and of its index of shards."""
    packed = () if weights.endswith(".hpt") else (f"{weights}.hpt",)
    return weights, *packed, f"{weights}.index.json"


_USUAL_FILES = (
    *("model.hpt", "model.safetensors", "pytorch_model.bin"),
    *(f"adapter_model.{suffix}" for suffix in ("hpt", "safetensors", "bin")),
    *(f"diffusion_pytorch_model.{suffix}" for suffix in ("hpt", "safetensors", "bin")),
)
USUAL_WEIGHTS = (*(form for name in _USUAL_FILES for form in _forms_of(name)), "ranks.manifest")
USUAL_COMPANIONS = (
    *("config.json", "adapter_config.json", "generation_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
)


#: Holds the remaining steps of a write that has been committed but not finished.
JOURNAL = ".hptio-commit"


def host_mark(host: str) -> str:
    """Eight hex digits that stand for a host in the names of its temporaries."""
    return f"{zlib.crc32(os.fsencode(host)):08x}"


def temporary_name(host: str) -> str:
    """A new name for a temporary, from which a sweep can tell the host that made it."""
    return f".hptio-{host_mark(host)}{os.urandom(8).hex()}.tmp"


def is_internal(name: str) -> bool:
    """Whether an entry is one of hptio's temporaries, locks, markers or journals."""
    return name.startswith(".hptio-")


def is_version_control(name: str) -> bool:
    return name in (".git", ".hg", ".svn")


def is_ignored(name: str) -> bool:
    return is_internal(name) or is_version_control(name)


def safe_paths(folder: str, listed: Iterable[str], complete: bool = False) -> list[str]:
    """Sort a server's listing, and keep the paths that are safe to join to another folder.

    An unsafe path is an error if the result has to be `complete`. Ignored names are left out.
    """
    paths = []
    for path in sorted(set(listed)):
        parts = path.split("/")
        if {"", ".", ".."} & set(parts) or "\0" in path:
            if complete:
                raise FormatError(
                    f"{folder} lists {path!r}, which is not a plain relative path and cannot be "
                    "copied; rename it, or name the model's own file"
                )
        elif not any(map(is_ignored, parts)):
            paths.append(path)
    return paths
