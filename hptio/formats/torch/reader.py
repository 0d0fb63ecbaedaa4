"""Reads torch's three layouts: the zip archive of 1.6 and later, the legacy stream, and the tar."""

import re
import struct
from typing import Any

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import tensors_of
from hptio.errors import FormatError
from hptio.formats.common.reading import ReadOptions, errors_as_damage
from hptio.formats.common.sources import Cursor
from hptio.formats.containers.tar import is_tar, tar_members
from hptio.formats.containers.zip import ZIP_MAGICS, ZipArchive
from hptio.formats.pickle.builder import Rebuilder
from hptio.formats.pickle.reader import PickleTree, build_tree
from hptio.formats.pickle.storages import Storage, StorageData, Storages, part_of, read_legacy
from hptio.formats.pickle.unpickle import Call, Opcodes, unpickle
from hptio.runtime import limits
from hptio.storage.source import Source

_PICKLE = re.compile(r"[^/]+/data\.pkl")
# Other archives that torch writes, by the end of a member's name.
_OTHER_ARCHIVES = {
    "/archive_format": "an archive of torch.export; save torch.export.load(path).state_dict",
    "serialized_exported_program.json": "an old archive of torch.export; save its state_dict",
    "/.data/extern_modules": "an archive of torch.package; save the state_dict() of its model",
    "/model.json": "a TorchScript archive of torch 1.2 or earlier; save its state_dict()",
}


def _refusal(source: Source, names: list[str]) -> FormatError:
    """Make the error for a zip archive that is not torch's, with these member names."""
    for ending, what in _OTHER_ARCHIVES.items():
        if any(name.endswith(ending) for name in names):
            return FormatError(f"{source.name} is {what} instead")
    return FormatError(
        f"{source.name} is a zip archive, but neither torch's, NumPy's nor Keras's: expected one "
        f"data.pkl, some .npy files or model.weights.h5, found {names[:3]}. Unpack it first"
    )


class TorchArchive:
    """The zip archive of torch 1.6 and later: pickles, and a member for each storage."""

    def __init__(self, source: Source, verify: bool) -> None:
        self._archive, self._where = ZipArchive(source), source.name
        members = self._archive.members
        pickles = list(filter(_PICKLE.fullmatch, members))
        if len(pickles) != 1:
            raise _refusal(source, list(members))
        folder = pickles[0].removesuffix("data.pkl")
        #: The members, by their names inside the archive's one folder.
        self.members = {name.removeprefix(folder): member for name, member in members.items()}
        # torch can be told to write 0 for every CRC.
        self._verify = verify and any(member.crc for member in members.values())
        self.storages, self.opcodes = Storages(source.name), Opcodes()
        #: The total size of the members that were read whole.
        self.index_bytes = self._inflation = 0
        order = self._open("byteorder").read(0, 16) if "byteorder" in self.members else b"little"
        if order not in (b"little", b"big"):
            raise ValueError(f"expected the byte order little or big, found {order!r}")
        self._big_endian = order == b"big"

    def _open(self, name: str) -> Source:
        return self._archive.open(self.members[name], self._verify)

    def read(self, name: str) -> bytes:
        """Read a whole member, so that its CRC is compared before it is used."""
        member = self.members[name]
        self.index_bytes += member.size
        limits.INDEX_BYTES.check(self.index_bytes, self._where)
        self._inflation += member.size - limits.FREE_INFLATION * member.stored_bytes
        limits.INFLATED_BYTES.check(self._inflation, self._where)
        return self._open(name).read(0, member.size)

    def unpickle(self, name: str) -> Any:
        """Unpickle `NAME.pkl`, and supply its storages from the folder `NAME`."""
        cursor = self.opcodes.cursor(self._open(f"{name}.pkl"), whole=self.read(f"{name}.pkl"))
        storages = self.storages
        pickled = unpickle(cursor, self.opcodes, lambda each: storages.declare(each, f"{name}/"))
        for key, storage in storages.declared.items():
            if (member := self.members[key]).size != storage.nbytes:
                raise ValueError(f"{member.name!r} is not as long as its storage")
            data = StorageData(self._open(key), member.algo, member.stored_bytes, self._big_endian)
            storages.supply(key, data)
        return pickled

    def build_tree(self, pickled: Any, more: dict[str, Rebuilder] | None = None) -> PickleTree:
        """Turn what `unpickle` gave into a tree. `more` has rebuilders for further calls."""
        tree = build_tree(pickled, self.storages, self.opcodes, self.index_bytes, more)
        checksums = self._verify and self.storages.covered_by(tensors_of(tree.root))
        return tree._replace(checksums=checksums)


_TAR_MEMBERS = {"storages", "tensors", "pickle"}


def _key(value: Any) -> str:
    """Turn a storage's or a tensor's number into text, since numbers can be made to collide."""
    if type(value) is not int or value.bit_length() > 64:
        raise ValueError(f"expected a storage key or a count, found {type(value).__name__}")
    return str(value)


def _count(cursor: Cursor, opcodes: Opcodes) -> int:
    count = int(_key(unpickle(cursor, opcodes)))
    limits.TENSORS.check(count, cursor.source.name)
    return count


def _tar_storages(cursor: Cursor, opcodes: Opcodes, storages: Storages) -> dict[str, Storage]:
    for _ in range(_count(cursor, opcodes)):
        number, location, cls = unpickle(cursor, opcodes)
        key = _key(number)
        (length,) = struct.unpack("<q", cursor.read(8))
        storages.declare(("storage", cls, key, location, length))
        storages.supply(key, StorageData(cursor.skip(storages.declared[key].nbytes)))
    found = dict(storages.declared)
    for key, whole, start, length in unpickle(cursor, opcodes):
        found[_key(key)] = part_of(found[_key(whole)], start, length)
    return found


def _tar_tensors(cursor: Cursor, opcodes: Opcodes, storages: dict[str, Storage]) -> dict[str, Call]:
    tensors = {}
    for _ in range(_count(cursor, opcodes)):
        key, storage, _ = unpickle(cursor, opcodes)
        (rank,) = struct.unpack("<I4x", cursor.read(8))
        limits.RANK.check(rank, cursor.source.name)
        *axes, offset = struct.unpack(f"<{2 * rank + 1}q", cursor.read(16 * rank + 8))
        args = storages[_key(storage)], offset, tuple(axes[:rank]), tuple(axes[rank:])
        tensors[_key(key)] = Call("torch._utils._rebuild_tensor", args)
    return tensors


def _read_tar(source: Source) -> PickleTree:
    """Read torch's first layout: a tar archive with storages, tensors and a pickle of the rest."""
    members = tar_members(source)
    if not members.keys() >= _TAR_MEMBERS:
        raise FormatError(
            f"{source.name} is a tar archive, but neither torch's nor NeMo's: it holds "
            f"{list(members)[:3]}. Unpack it first"
        )
    opcodes, storages = Opcodes(), Storages(source.name)
    found = _tar_storages(Cursor(members["storages"]), opcodes, storages)
    objects = found | _tar_tensors(Cursor(members["tensors"]), opcodes, found)

    def persistent(identifier: Any) -> Any:
        # A tuple has a module's class, and its source code.
        return identifier[0] if type(identifier) is tuple else objects[identifier]

    pickled = unpickle(opcodes.cursor(members["pickle"]), opcodes, persistent)
    return build_tree(pickled, storages, opcodes, members["pickle"].size + members["tensors"].size)


# torch's magic number, as the binary and the text protocols of pickle spell it.
_LEGACY_MAGICS = (b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", b"L119547037146038801333356")


def _read_zip(source: Source, verify: bool) -> PickleTree:
    archive = TorchArchive(source, verify)
    if "constants.pkl" in archive.members:
        raise FormatError(f"{source.name} is a TorchScript archive, where a state dict should be")
    return archive.build_tree(archive.unpickle("data"))


def _read_legacy(source: Source) -> PickleTree:
    storages, opcodes = Storages(source.name), Opcodes()
    pickled, pickle_bytes, end = read_legacy(source, storages, opcodes)
    stray = source.size - end
    if stray and _is_legacy(source.read(end, 32)):
        raise FormatError(f"{source.name} is several torch files in a row; save each on its own")
    rebuilt = build_tree(pickled, storages, opcodes, pickle_bytes)
    rebuilt.omissions.stray_bytes = stray
    return rebuilt


def _is_legacy(head: bytes) -> bool:
    return any(magic in head[:32] for magic in _LEGACY_MAGICS)


def read_torch_tree(source: Source, options: ReadOptions) -> PickleTree:
    """Read a torch file's tree, for a caller that makes it part of a larger checkpoint."""
    head = source.read(0, 32)
    with errors_as_damage(source.name, "its pickle"):
        if head.startswith(b"PK"):
            return _read_zip(source, options.verify)
        return _read_legacy(source) if _is_legacy(head) else _read_tar(source)


def recognises(source: Source, head: bytes) -> bool:
    """Accept any zip or tar archive that no earlier format did, so that `read` explains it."""
    return head.startswith(ZIP_MAGICS) or _is_legacy(head) or is_tar(head)


def read(source: Source, options: ReadOptions) -> Checkpoint:
    return read_torch_tree(source, options).checkpoint(source, "torch")
