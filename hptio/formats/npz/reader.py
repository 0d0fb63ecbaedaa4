import re
from contextlib import closing

from hptio.checkpoint import Checkpoint
from hptio.errors import warn
from hptio.formats.common.damage import damaged
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.strided import Bands
from hptio.formats.common.zip.reader import ZIP_MAGICS, Archive, first_name
from hptio.formats.npy import header
from hptio.formats.npy.reader import array_in
from hptio.storage.prefetch import Plan
from hptio.storage.source import Source

_TEXT_OR_TIME = re.compile(r"[<>|=]?[USMm]\d")


def recognises(source: Source, head: bytes) -> bool:
    """The first name of a zip archive nearly always tells whether it is NumPy's."""
    if not head.startswith(ZIP_MAGICS):
        return False
    first = first_name(source)
    if first.endswith((b".npy", b"/data.pkl")):
        return first.endswith(b".npy")
    names = Archive(source).members
    return not names or any(name.endswith(".npy") for name in names)


def _prefetch_headers(source: Source, archive: Archive) -> Plan:
    starts = (
        (each.offset, min(each.stored_bytes, 32 << 10 if each.algo != "none" else 4096))
        for each in archive.members.values()
    )
    return Plan(extent for start in starts for extent in source.extents(*start))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    archive, bands = Archive(source), Bands()
    tensors, left_out = {}, []
    with closing(_prefetch_headers(source, archive)):
        for name, member in archive.members.items():
            if name.endswith("/") and not member.size:
                continue
            data = archive.open(member, options.verify)
            array = header.parse(data) if name.endswith(".npy") else None
            name = name.removesuffix(".npy")
            if array is None or _TEXT_OR_TIME.match(array.descr):
                left_out.append(repr(name))
                continue
            tensors[name] = array_in(data, array, bands, member.algo, member.stored_bytes)
            # Bytes that nobody reads would keep the CRC from ever being compared.
            if array.data_offset + tensors[name].nbytes != member.size:
                raise damaged(data.name, "it is longer than its array")
    if left_out:
        warn(f"{source.name}: left out what is no array of numbers: {', '.join(left_out)}")
    return Checkpoint(
        tensors,
        format="npz",
        name=source.name,
        stored_bytes=source.size,
        flat=True,
        checksums=options.verify and not left_out,
        close=source.close,
    )
