from contextlib import closing

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import Node, is_flat
from hptio.errors import FormatError
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.damage import damaged
from hptio.formats.common.dtypes import dtype_of, is_text_or_time
from hptio.formats.common.omissions import Omissions
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.strided import Bands
from hptio.formats.common.zip.reader import ZIP_MAGICS, Archive, Member, first_name, lists
from hptio.formats.npy import header
from hptio.formats.npy.reader import array_in, objects_in
from hptio.formats.pickle.opcodes import Opcodes
from hptio.storage.prefetch import Plan
from hptio.storage.source import Source


def recognises(source: Source, head: bytes) -> bool:
    """The first name of a zip archive nearly always tells whether it is NumPy's."""
    if not head.startswith(ZIP_MAGICS):
        return False
    first = first_name(source)
    if first.endswith((b".npy", b"/data.pkl")):
        return first.endswith(b".npy")
    return not first or lists(source, b".npy")


def _prefetch_headers(source: Source, archive: Archive) -> Plan:
    starts = (
        (each.offset, min(each.stored_bytes, 32 << 10 if each.algo != "none" else 4096))
        for each in archive.members.values()
    )
    return Plan(extent for start in starts for extent in source.extents(*start))


class _Members:
    def __init__(self, archive: Archive, verify: bool) -> None:
        self._archive, self._verify = archive, verify
        self._bands, self._opcodes = Bands(), Opcodes(blobs=True)
        self.values: dict[str, Node] = {}
        self.omissions = Omissions()
        self.has_objects = False

    def add(self, member: Member) -> None:
        data, name = self._archive.open(member, self._verify), member.name.removesuffix(".npy")
        array = header.parse(data) if member.name.endswith(".npy") else None
        if array is None or is_text_or_time(array.descr):
            self.omissions.add((name,), "no array of numbers", weights=False, data=True)
        elif array.descr == header.OBJECTS:
            self._add_objects(name, data, array)
        elif dtype_of(array.descr) is None:
            # Only its CRC tells an odd dtype from a damaged one.
            for start in range(0, member.size if self._verify else 0, MIB):
                data.read(start, MIB)
            self.omissions.add((name,), f"an array of {array.descr:.80}", weights=True)
        else:
            tensor = array_in(data, array, self._bands, member.algo, member.stored_bytes)
            # Bytes that nobody reads would keep the CRC from ever being compared.
            if array.data_offset + tensor.nbytes != member.size:
                raise damaged(data.name, "it is longer than its array")
            self.values[name] = tensor

    def _add_objects(self, name: str, data: Source, array: header.Header) -> None:
        self.has_objects = True
        try:
            self.values[name], omissions = objects_in(data, array, self._opcodes)
        except FormatError:
            self.omissions.add((name,), "objects that only their code can rebuild", weights=True)
        else:
            self.omissions.include(omissions, (name,))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    archive = Archive(source)
    members = _Members(archive, options.verify)
    with closing(_prefetch_headers(source, archive)):
        for name, member in archive.members.items():
            if member.size or not name.endswith("/"):
                members.add(member)
    if members.has_objects:
        check_tree(members.values, source.name)
    checkpoint = Checkpoint(
        members.values,
        format="npz",
        name=source.name,
        stored_bytes=source.size,
        flat=is_flat(members.values),
        checksums=options.verify and not (members.omissions.listed or members.has_objects),
        close=source.close,
    )
    return members.omissions.noted_in(checkpoint)
