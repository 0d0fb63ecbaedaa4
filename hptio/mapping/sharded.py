"""`load_into` for a model that is sharded over ranks: each fills its own part."""

import sys
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import Path, dotted, map_tensors
from hptio.formats.common.arranged import Cache
from hptio.mapping.steps import selected
from hptio.mapping.targets import named_tensors
from hptio.schema.targets import Targets, TensorSlot
from hptio.tensor import DType


def _local_part(tensor: Any) -> tuple[tuple[slice, ...], Any]:
    """Where this rank's part lies, and its memory. Raises `TypeError` or `ValueError`."""
    from hptio.tensor.interop.torch_shards import local_shards, slices

    if tensor.is_meta:
        raise TypeError("it is sharded and on the meta device; call the module's to_empty first")
    if shards := local_shards(tensor):
        return slices(shards[0].box), shards[0].values
    return (slice(0),), tensor.to_local().new_empty(0, *tensor.shape[1:])


def for_this_rank(source: Checkpoint, target: Any, targets: Targets) -> Checkpoint:
    """Aim `targets` at the local parts of the target's `DTensor`s, and cut the source to match."""
    library = sys.modules.get("torch.distributed.tensor")
    if library is None or not targets.refused:
        return source
    wanted, cache = dict(named_tensors(target)), Cache()
    parts: dict[str, StoredTensor] = {}
    for path in list(targets.refused):
        if not isinstance(tensor := wanted.get(name := dotted(path)), library.DTensor):
            continue
        try:
            box, values = _local_part(tensor)
            if (stored := source.get(name)) is not None:
                if stored.shape != (shape := tuple(tensor.shape)):
                    raise ValueError(f"expected the shape {shape}, found {stored.shape}")
                parts[name] = selected(stored, box, cache)
        except (TypeError, ValueError) as error:
            targets.refused[path] = str(error)
        else:
            del targets.refused[path]
            slot = TensorSlot(values, DType(values.dtype), tuple(values.shape), [])
            targets.tensors.setdefault(id(tensor), slot).paths.append(path)

    def cut(path: Path, tensor: StoredTensor) -> StoredTensor:
        return parts.get(dotted(path), tensor)

    return source.with_root(map_tensors(source.root, cut))
