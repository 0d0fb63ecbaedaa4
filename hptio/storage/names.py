"""Names to look for where there is no listing, and names to pass over where there is one."""

import os
import zlib
from collections.abc import Iterable

from hptio.errors import FormatError


def forms_of(weights: str) -> tuple[str, ...]:
    """One file, that file packed, and an index of shards."""
    packed = () if weights.endswith(".hpt") else (f"{weights}.hpt",)
    return weights, *packed, f"{weights}.index.json"


_USUAL_FILES = (
    *("model.hpt", "model.safetensors", "pytorch_model.bin"),
    *(f"adapter_model.{suffix}" for suffix in ("hpt", "safetensors", "bin")),
    *(f"diffusion_pytorch_model.{suffix}" for suffix in ("hpt", "safetensors", "bin")),
)
USUAL_WEIGHTS = (*(form for name in _USUAL_FILES for form in forms_of(name)), "ranks.manifest")
USUAL_COMPANIONS = (
    *("config.json", "adapter_config.json", "generation_config.json", "preprocessor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
)


#: Where a write that has been committed, but not finished, keeps what is left to do.
JOURNAL = ".hptio-commit"


def host_mark(host: str) -> str:
    return f"{zlib.crc32(os.fsencode(host)):08x}"


def temporary_name(host: str) -> str:
    """A new name that a sweep knows for a temporary of that machine."""
    return f".hptio-{host_mark(host)}{os.urandom(8).hex()}.tmp"


def is_internal(name: str) -> bool:
    """Whether an entry is one of hptio's temporaries, locks, pins or journals."""
    return name.startswith(".hptio-")


def is_version_control(name: str) -> bool:
    return name in (".git", ".hg", ".svn")


def is_ignored(name: str) -> bool:
    return is_internal(name) or is_version_control(name)


def content_of(folder: str, listed: Iterable[str], complete: bool = False) -> list[str]:
    """The paths of a server's listing, sorted, that are safe to join to another folder.

    Any other is left out, or is an error if the result has to be `complete`.
    """
    paths = []
    for path in sorted(set(listed)):
        parts = path.split("/")
        if not ({"", ".", ".."} & set(parts) or "\0" in path):
            paths += [] if any(map(is_ignored, parts)) else [path]
        elif complete:
            raise FormatError(
                f"{folder} lists {path!r}, which is no plain relative path and cannot be copied; "
                "rename it, or name the model's own file"
            )
    return paths
