"""One model that lies in its folder both as safetensors and as .hpt, as a conversion leaves it.

Either may have been written over since, and no name or date tells. So their bytes are compared.
"""

from collections.abc import Iterator
from contextlib import closing

from hptio import _core
from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import MIB, ByteRange, prefetch
from hptio.checkpoint.tree import leaves
from hptio.folders.names import parse
from hptio.formats.registry import HPT, SAFETENSORS
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers

_Pair = tuple[ByteRange[StoredTensor], ...]


def twins_among(heads: list[str]) -> list[str]:
    """The two heads, that of safetensors first, if they are one model's. Otherwise none."""
    files = {file.suffix: file for file in map(parse, heads) if file and file.kind != "shard"}
    if len(heads) != 2 or set(files) != {SAFETENSORS.suffix, HPT.suffix}:
        return []
    first, second = files[SAFETENSORS.suffix], files[HPT.suffix]
    return [first.name, second.name] if first.model == second.model else []


def _outline(checkpoint: Checkpoint) -> object:
    tensors = {
        path: isinstance(leaf, StoredTensor) and (leaf.dtype, leaf.shape)
        for path, leaf in leaves(checkpoint.root)
    }
    return tensors, checkpoint.metadata | {"format": ""}


def _pairs(a: Checkpoint, b: Checkpoint) -> Iterator[_Pair]:
    for name, tensor in a.items():
        for start in range(0, tensor.nbytes, MIB):
            size = min(MIB, tensor.nbytes - start)
            yield ByteRange(tensor, start, size), ByteRange(b[name], start, size)


def _are_equal(pair: _Pair, scratch: Scratch) -> bool:
    return _core.same_bytes(*(each.view(start, size, scratch) for each, start, size in pair))


def hold_the_same(a: Checkpoint, b: Checkpoint) -> bool:
    if _outline(a) != _outline(b):
        return False
    ranges = (each for pair in _pairs(a, b) for each in pair)
    with closing(prefetch(ranges)), Workers() as workers:
        return all(workers.stream(_are_equal, _pairs(a, b)))
