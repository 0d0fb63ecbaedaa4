import re
from contextlib import closing

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.errors import FormatError, warn
from hptio.formats.common.damage import check_size, damaged
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.strided import Bands, is_contiguous, view_of
from hptio.formats.common.zip.reader import Archive, first_name
from hptio.formats.npy import header
from hptio.storage.prefetch import Plan
from hptio.storage.source import Source

_TEXT_OR_TIME = re.compile(r"[<>|=]?[USMm]\d")


def _tensor(
    source: Source, array: header.Header, bands: Bands, algo: str = "none", stored_bytes: int = 0
) -> StoredTensor:
    if (dtype := header.dtype_of(array.descr)) is None:
        what = "Python objects" if array.descr == "|O" else f"the dtype {array.descr!r:.80}"
        raise FormatError(f"{source.name} is an array of {what}; hptio reads arrays of numbers")
    tensor = DenseTensor(
        source,
        array.data_offset,
        dtype,
        array.shape,
        big_endian=array.descr.startswith(">"),
        algo=algo,
        stored_bytes=stored_bytes,
    )
    check_size(source, array.data_offset + tensor.nbytes)
    columns = Selection(0, array.shape, Selection.everything(array.shape[::-1]).strides[::-1])
    if array.fortran_order and not is_contiguous(columns):
        return view_of(tensor, columns, bands)
    return tensor


def read_npy(source: Source, verify: bool) -> Checkpoint:
    array = header.parse(source)
    tensor = _tensor(source, array, Bands())
    if stray := source.size - array.data_offset - tensor.nbytes:
        warn(f"{source.name}: ignoring {stray:,} bytes after the array")
    return Checkpoint(
        tensor, format="npy", name=source.name, stored_bytes=source.size, close=source.close
    )


def holds_arrays(source: Source) -> bool:
    """Whether a zip archive is NumPy's. Its first name nearly always tells."""
    first = first_name(source)
    if first.endswith((b".npy", b"/data.pkl")):
        return first.endswith(b".npy")
    names = Archive(source).members
    return not names or any(name.endswith(".npy") for name in names)


def _foresee_headers(source: Source, archive: Archive) -> Plan:
    starts = (
        (each.offset, min(each.stored_bytes, 32 << 10 if each.algo != "none" else 4096))
        for each in archive.members.values()
    )
    return Plan(extent for start in starts for extent in source.extents(*start))


def read_npz(source: Source, verify: bool) -> Checkpoint:
    archive, bands = Archive(source), Bands()
    tensors, left_out = {}, []
    with closing(_foresee_headers(source, archive)):
        for name, member in archive.members.items():
            if name.endswith("/") and not member.size:
                continue
            data = archive.open(member, verify)
            array = header.parse(data) if name.endswith(".npy") else None
            name = name.removesuffix(".npy")
            if array is None or _TEXT_OR_TIME.match(array.descr):
                left_out.append(repr(name))
                continue
            tensors[name] = _tensor(data, array, bands, member.algo, member.stored_bytes)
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
        checksums=verify and not left_out,
        close=source.close,
    )
