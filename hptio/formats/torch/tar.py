"""torch's first format: a tar archive with the storages, the tensors and a pickle of the rest."""

import struct
from typing import Any

from hptio.errors import FormatError
from hptio.formats.common.parts import Cursor
from hptio.formats.common.tar import members_of
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.rebuild import Rebuilt, rebuild
from hptio.formats.pickle.storages import Data, Storage, Storages, part_of
from hptio.formats.pickle.unpickle import Call, unpickle
from hptio.runtime import limits
from hptio.storage.source import Source

_MEMBERS = {"storages", "tensors", "pickle"}


def _key(value: Any) -> str:
    """An address in the process that saved the file. As text, since numbers can share a hash."""
    if type(value) is not int or value.bit_length() > 64:
        raise ValueError("a key is no address")
    return str(value)


def _count(cursor: Cursor, opcodes: Opcodes) -> range:
    limits.TENSORS.check(count := int(_key(unpickle(cursor, opcodes))), cursor.source.name)
    return range(count)


def _storages(cursor: Cursor, opcodes: Opcodes, storages: Storages) -> dict[str, Storage]:
    for _ in _count(cursor, opcodes):
        key, location, cls = unpickle(cursor, opcodes)
        (length,) = struct.unpack("<q", cursor.read(8))
        storages.declare(("storage", cls, key := _key(key), location, length))
        storages.supply(key, Data(cursor.skip(storages.declared[key].nbytes)))
    found = dict(storages.declared)
    for key, whole, start, length in unpickle(cursor, opcodes):
        found[_key(key)] = part_of(found[_key(whole)], start, length)
    return found


def _tensors(cursor: Cursor, opcodes: Opcodes, storages: dict[str, Storage]) -> dict[str, Call]:
    tensors = {}
    for _ in _count(cursor, opcodes):
        key, storage, _ = unpickle(cursor, opcodes)
        (rank,) = struct.unpack("<I4x", cursor.read(8))
        limits.RANK.check(rank, cursor.source.name)
        *axes, offset = struct.unpack(f"<{2 * rank + 1}q", cursor.read(16 * rank + 8))
        args = storages[_key(storage)], offset, tuple(axes[:rank]), tuple(axes[rank:])
        tensors[_key(key)] = Call("torch._utils._rebuild_tensor", args)
    return tensors


def read_tar(source: Source) -> Rebuilt:
    members = members_of(source)
    if not members.keys() >= _MEMBERS:
        raise FormatError(
            f"{source.name} is a tar archive, but neither torch's nor NeMo's: it holds "
            f"{list(members)[:3]}. Unpack it first"
        )
    opcodes, storages = Opcodes(), Storages(source.name)
    found = _storages(Cursor(members["storages"]), opcodes, storages)
    objects = found | _tensors(Cursor(members["tensors"]), opcodes, found)

    def persistent(identifier: Any) -> Any:
        # A tuple has a module's class, and its source code.
        return identifier[0] if type(identifier) is tuple else objects[identifier]

    pickled = unpickle(opcodes.cursor(members["pickle"]), opcodes, persistent)
    return rebuild(pickled, storages, opcodes, members["pickle"].size + members["tensors"].size)
