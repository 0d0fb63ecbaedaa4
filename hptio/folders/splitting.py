"""Cuts a checkpoint into shards, with the Hub's file names and index."""

import re
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import leaves, like
from hptio.errors import FormatError
from hptio.folders.index import ShardIndex
from hptio.folders.names import ModelName
from hptio.formats.common.content import Content
from hptio.formats.common.flat import flatten
from hptio.formats.outline import flattened
from hptio.formats.registry import HPT, SAFETENSORS, TORCH, Format

_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def shard_limit(size: int | str | None, format: Format) -> int | None:
    """In bytes, from a number or a text such as "5GB" or "500MiB"."""
    if size is None:
        return None
    if format not in (HPT, SAFETENSORS, TORCH):
        raise FormatError(f"{format.name} is never sharded; hpt, safetensors and torch can be")
    limit = 0
    if match := _SIZE.fullmatch(str(size)):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        limit = int(Fraction(number) * (1024 if binary else 1000) ** power)
    if limit < 1:
        raise ValueError(f"max_shard_size must be a size such as '5GB' or '500MiB', not {size!r}")
    return limit


def _shard_numbers(tensors: list[StoredTensor], limit: int, keeps_ties: bool) -> list[int]:
    """Shards fill in order. A tensor over the limit gets one to itself."""
    numbers, number, held = [], 0, 0
    placed: dict[StoredTensor, int] = {}
    for tensor in tensors:
        if not (keeps_ties and tensor in placed):
            if held and tensor.nbytes and held + tensor.nbytes > limit:
                number, held = number + 1, 0
            placed[tensor], held = number, held + tensor.nbytes
        numbers.append(placed[tensor])
    return numbers


def split(
    content: Content,
    model: ModelName,
    format: Format,
    limit: int | None,
    rename: Callable[[str], str],
) -> tuple[dict[str, Content], dict[str, ShardIndex]]:
    """The shards and the index, by name. What fits into one keeps its tree, and has no index."""
    root, keeps_ties = content.root, format.keeps_ties
    found = [leaf for _, leaf in leaves(root) if isinstance(leaf, StoredTensor)]
    if not (content.shards or (limit and any(_shard_numbers(found, limit, keeps_ties)))):
        return {model.file(format): content}, {}
    if format.holds_metadata:
        content = flattened(content, "a sharded checkpoint")
    tensors = flatten(content.root, "a sharded checkpoint", content.allow)
    if content.shards:
        numbers = [content.shards.get(name, 0) for name in tensors]
    else:
        numbers = _shard_numbers(list(tensors.values()), limit or 0, keeps_ties)
    last = max(numbers)
    weight_map = {
        name: rename(model.shard(format, number + 1, last + 1))
        for name, number in zip(tensors, numbers, strict=True)
    }
    kind = root if hasattr(root, "_metadata") else {}
    shards = {file: like(kind, ()) for file in dict.fromkeys(weight_map.values())}
    for name, file in weight_map.items():
        shards[file][name] = tensors[name]
    stored = set(tensors.values()) if keeps_ties else tensors.values()
    index = ShardIndex(weight_map, {}, {"metadata": {"total_size": sum(t.nbytes for t in stored)}})
    return (
        {
            file: replace(content, root=shard, safetensors_header=None)
            for file, shard in shards.items()
        },
        {model.index_file(format): index},
    )
