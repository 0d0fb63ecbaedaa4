"""Names to look for where there is no listing, and names to pass over where there is one."""

from collections.abc import Iterable

from hptio.errors import warn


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


def is_ignored(name: str) -> bool:
    """Version control's entries and our own temporaries are no part of a folder's content."""
    return name in (".git", ".hg", ".svn") or name.startswith(".hptio-")


def content_of(folder: str, listed: Iterable[str]) -> list[str]:
    """The paths of a server's listing, sorted, that are safe to join to another folder."""
    paths = []
    for path in sorted(set(listed)):
        parts = path.split("/")
        if {"", ".", ".."} & set(parts) or "\0" in path:
            warn(f"{folder} lists {path!r}, which is no plain relative path and is left out")
        elif not any(map(is_ignored, parts)):
            paths.append(path)
    return paths
