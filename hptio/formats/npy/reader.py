from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.errors import FormatError, warn
from hptio.formats.common.damage import check_size
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.strided import Bands, is_contiguous, view_of
from hptio.formats.npy import header
from hptio.storage.source import Source


def array_in(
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


def recognises(source: Source, head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    array = header.parse(source)
    tensor = array_in(source, array, Bands())
    if stray := source.size - array.data_offset - tensor.nbytes:
        warn(f"{source.name}: ignoring {stray:,} bytes after the array")
    return Checkpoint(
        tensor, format="npy", name=source.name, stored_bytes=source.size, close=source.close
    )
