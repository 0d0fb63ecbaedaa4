from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.errors import FormatError
from hptio.formats.common.damage import check_size
from hptio.formats.common.dtypes import dtype_of
from hptio.formats.common.omissions import Omissions
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Span
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.strided import Bands, is_contiguous, view_of
from hptio.formats.npy import header
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.reader import checkpoint_of, read_pickles
from hptio.formats.pickle.rebuild import Rebuilt
from hptio.storage.source import Source


def array_in(
    source: Source, array: header.Header, bands: Bands, algo: str = "none", stored_bytes: int = 0
) -> StoredTensor:
    if (dtype := dtype_of(array.descr)) is None:
        raise FormatError(
            f"{source.name} is an array of the dtype {array.descr!r:.80}; hptio reads arrays of "
            "numbers"
        )
    columns = Selection(0, array.shape, Selection.everything(array.shape[::-1]).strides[::-1])
    is_transposed = array.fortran_order and not is_contiguous(columns)
    tensor = DenseTensor(
        source,
        array.data_offset,
        dtype,
        array.shape[::-1] if is_transposed else array.shape,
        big_endian=array.descr.startswith(">"),
        algo=algo,
        stored_bytes=stored_bytes,
    )
    check_size(source, array.data_offset + tensor.nbytes)
    return view_of(tensor, columns, bands) if is_transposed else tensor


def objects_in(source: Source, array: header.Header, opcodes: Opcodes) -> Rebuilt:
    """NumPy pickles an array of objects, such as the one that it makes of a dict."""
    size = source.size - array.data_offset
    return read_pickles(Span(source, array.data_offset, size, source.name), opcodes)


def recognises(source: Source, head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    array = header.parse(source)
    if array.descr == header.OBJECTS:
        rebuilt = objects_in(source, array, Opcodes(blobs=True))
        return checkpoint_of(source, rebuilt, "npy", "an array of Python objects")
    tensor = array_in(source, array, Bands())
    checkpoint = Checkpoint(
        tensor, format="npy", name=source.name, stored_bytes=source.size, close=source.close
    )
    return Omissions(stray_bytes=source.size - array.data_offset - tensor.nbytes).noted_in(
        checkpoint
    )
