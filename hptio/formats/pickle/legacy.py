"""torch's files before 1.6. A plain pickle still holds each storage as one of these."""

from typing import Any, NamedTuple

from hptio.formats.common.damage import check_size, read_exactly
from hptio.formats.common.parts import Span
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.storages import Data, Storages
from hptio.formats.pickle.unpickle import unpickle
from hptio.storage.source import Source

_VERSION = 1001


class Legacy(NamedTuple):
    pickled: Any
    pickle_bytes: int
    #: Where the last storage ends.
    end: int


def read_legacy(source: Source, storages: Storages, opcodes: Opcodes) -> Legacy:
    """Five pickles, and then each storage's length and little-endian elements."""
    cursor = opcodes.cursor(source, "legacy torch")
    _magic, version, _system = (unpickle(cursor, opcodes) for _ in range(3))
    if version != _VERSION:
        raise ValueError("its version is unknown")
    pickled = unpickle(cursor, opcodes, storages.declare)
    keys = unpickle(cursor, opcodes)
    if {type(key) for key in keys} - {str} or sorted(keys) != sorted(storages.declared):
        raise ValueError("it lists other storages than it uses")
    sizes = [storages.declared[key].nbytes for key in keys]
    position = cursor.position
    check_size(source, position + 8 * len(keys) + sum(sizes))
    for key, size in zip(keys, sizes, strict=True):
        length = int.from_bytes(read_exactly(source, position, 8), "little")
        if length != storages.declared[key].length:
            raise ValueError(f"the storage {key!r:.40} has two lengths")
        storages.supply(key, Data(Span(source, position + 8, size, source.name)))
        position += 8 + size
    return Legacy(pickled, cursor.position, position)
