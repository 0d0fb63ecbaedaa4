"""The zip archive of torch 1.6 and later: pickles, and a member for each storage."""

import re
from typing import Any, NamedTuple

from hptio.checkpoint.tree import Node, tensors_of
from hptio.errors import FormatError
from hptio.formats.common.omissions import Omissions
from hptio.formats.common.zip.reader import Archive
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.rebuild import Rebuilt
from hptio.formats.pickle.storages import Data, Storages
from hptio.formats.pickle.unpickle import unpickle
from hptio.runtime import limits
from hptio.storage.source import Source

_PICKLE = re.compile(r"[^/]+/data\.pkl")
#: By the end of a member's name.
_OTHER_ARCHIVES = {
    "/archive_format": "an archive of torch.export; save torch.export.load(path).state_dict",
    "serialized_exported_program.json": "an old archive of torch.export; save its state_dict",
    "/.data/extern_modules": "an archive of torch.package; save the state_dict() of its model",
    "/model.json": "a TorchScript archive of torch 1.2 or earlier; save its state_dict()",
}


class Contents(NamedTuple):
    root: Node
    omissions: Omissions
    checksums: bool = False


def _refusal(source: Source, names: list[str]) -> FormatError:
    for ending, what in _OTHER_ARCHIVES.items():
        if any(name.endswith(ending) for name in names):
            return FormatError(f"{source.name} is {what} instead")
    return FormatError(
        f"{source.name} is a zip archive, but neither torch's, NumPy's nor Keras's: expected one "
        f"data.pkl, some .npy files or model.weights.h5, found {names[:3]}. Unpack it first"
    )


class TorchArchive:
    def __init__(self, source: Source, verify: bool) -> None:
        self._archive, self._where = Archive(source), source.name
        members = self._archive.members
        pickles = list(filter(_PICKLE.fullmatch, members))
        if len(pickles) != 1:
            raise _refusal(source, list(members))
        folder = pickles[0].removesuffix("data.pkl")
        #: By their names inside the archive's one folder.
        self.members = {name.removeprefix(folder): member for name, member in members.items()}
        # torch can be told to write 0 for every CRC.
        self._verify = verify and any(member.crc for member in members.values())
        self.storages, self.opcodes = Storages(source.name), Opcodes()
        #: Of the members that were read whole.
        self.index_bytes = self._inflation = 0
        order = self._open("byteorder").read(0, 16) if "byteorder" in self.members else b"little"
        if order not in (b"little", b"big"):
            raise ValueError(f"its byte order is {order!r}")
        self._big_endian = order == b"big"

    def _open(self, name: str) -> Source:
        return self._archive.open(self.members[name], self._verify)

    def read(self, name: str) -> bytes:
        """All of a member, so that its CRC is compared first."""
        member = self.members[name]
        self.index_bytes += member.size
        limits.INDEX_BYTES.check(self.index_bytes, self._where)
        self._inflation += member.size - limits.FREE_INFLATION * member.stored_bytes
        limits.INFLATED_BYTES.check(self._inflation, self._where)
        return self._open(name).read(0, member.size)

    def unpickle(self, name: str) -> Any:
        """`NAME.pkl`, whose storages lie in the folder `NAME`."""
        cursor = self.opcodes.cursor(self._open(f"{name}.pkl"), whole=self.read(f"{name}.pkl"))
        storages = self.storages
        pickled = unpickle(cursor, self.opcodes, lambda each: storages.declare(each, f"{name}/"))
        for key, storage in storages.declared.items():
            if (member := self.members[key]).size != storage.nbytes:
                raise ValueError(f"{member.name!r} is not as long as its storage")
            data = Data(self._open(key), member.algo, member.stored_bytes, self._big_endian)
            storages.supply(key, data)
        return pickled

    def contents(self, rebuilt: Rebuilt) -> Contents:
        checksums = self._verify and self.storages.covered_by(tensors_of(rebuilt.root))
        return Contents(*rebuilt, checksums)
