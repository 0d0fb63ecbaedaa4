"""Frozen weights go into shards of their own, which a checkpoint shares with the one before it.

What the model says is frozen only decides the shards. A file is linked once it has been compared.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.blocks import all_same_bits
from hptio.errors import HptioError
from hptio.folders.index import ShardIndex
from hptio.folders.manifest import Digest
from hptio.folders.names import ModelName
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.packed import packed_name
from hptio.formats.registry import SAFETENSORS
from hptio.storage import platform
from hptio.storage.folder import LocalFolder

INDEX = ModelName().index_file(SAFETENSORS)
# With less than this share of frozen bytes, the files stay as the stock class cuts them.
_LEAST_SHARE = 0.01


class Shard(NamedTuple):
    """What one safetensors file holds."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str] | None
    #: A hard link to a packed file that holds just that, and its digest.
    link: tuple[Path, Digest] | None = None


def untrained(model: Any, optimizer: Any) -> dict[str, str]:
    """By its name in a checkpoint, whether a tensor is a "frozen" parameter or a "buffer"."""
    groups = optimizer.param_groups if optimizer else ()
    trained = {id(each) for group in groups for each in group["params"] if each.requires_grad}
    parameters = set(map(id, model.parameters()))
    kinds: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in trained and hasattr(tensor, "detach"):
            kinds["frozen" if id(tensor) in parameters else "buffer"][name] = tensor
    found = {name: kind for kind, tensors in kinds.items() for name in tensors}
    if isinstance(model, transformers.PreTrainedModel):
        # Saving renames and splits some weights. A failure to foresee that costs only room.
        for kind, tensors in kinds.items():
            with suppress(Exception):
                empty = {name: tensor.detach().to("meta") for name, tensor in tensors.items()}
                saved = transformers.core_model_loading.revert_weight_conversion(model, empty)
                found |= dict.fromkeys(saved, kind)
    return found


def _linked_shards(previous: Path, into: Path, mode: int) -> Iterator[Path]:
    """New names for the shards of a checkpoint, so that what is compared is what gets linked."""
    folder = LocalFolder(str(previous))
    for number, name in enumerate(ShardIndex.at(folder, INDEX).shards if folder.has(INDEX) else ()):
        with suppress(OSError):
            path, link = previous / packed_name(name), into / f"linked-{number}.hpt"
            # Links share their permissions, and one that the user has changed is theirs.
            if os.lstat(path).st_mode == stat.S_IFREG | mode:
                platform.link(path, link)
                yield link


def _is_equal(ours: StoredTensor, theirs: StoredTensor) -> bool:
    with suppress(OSError, HptioError):
        return all_same_bits([(ours, theirs)])
    return False


def with_frozen_apart(
    shards: list[Shard], kinds: dict[str, str], previous: Path | None, work: Path, mode: int
) -> list[Shard] | None:
    """Cut a model's shards anew, or give None if too little is frozen. Links are made in `work`."""
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    steady = {name: tensor for name, tensor in tensors.items() if name in kinds}
    total = sum(tensor.nbytes for tensor in tensors.values())
    if sum(tensor.nbytes for tensor in steady.values()) <= _LEAST_SHARE * total:
        return None
    linked, unchanged, metadata = [], set[str](), shards[0].metadata
    for link in _linked_shards(previous, work, mode) if previous else ():
        with suppress(OSError, HptioError), open_checkpoint(link, LoadOptions()) as old:
            if not old.envelope or old.lineage.links or old.lineage.base_files:
                continue
            same = {n for n in old if n in steady and _is_equal(steady[n], old[n])} - unchanged
            unchanged |= same
            if same and len(same) == len(old) and old.metadata == (metadata or {}):
                digest = Digest(old.envelope.sha256.hex(), is_packed=True)
                # Damage to the header would be inherited too.
                old.envelope.original.read(0, old.envelope.original.ranges[0].size)
                linked.append(Shard({n: tensors.pop(n) for n in old}, metadata, (link, digest)))
    # What has changed although it is not trained may do so again, and must not cost the rest.
    groups: dict[Hashable, Shard] = {}
    for number, shard in enumerate(shards):
        for name in filter(tensors.__contains__, shard.tensors):
            key = number, kinds.get(name), name in unchanged
            groups.setdefault(key, Shard({}, metadata)).tensors[name] = tensors[name]
    return [*linked, *groups.values()]
