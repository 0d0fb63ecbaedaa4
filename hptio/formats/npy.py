"""Reads and writes .npy, NumPy's file of one array.

Its header is a Python literal that gives the dtype, the order and the shape.
"""

import ast
import re
from typing import NamedTuple

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import check_shape
from hptio.errors import FormatError, warn
from hptio.formats.common.numpy_dtypes import DTYPES, dtype_of
from hptio.formats.common.raw import DenseTensor
from hptio.formats.common.reading import (
    Omissions,
    ReadOptions,
    check_size,
    errors_as_damage,
    file_checkpoint,
    read_exactly,
)
from hptio.formats.common.sources import Span
from hptio.formats.common.strided import TransposeCache, is_contiguous, view_of
from hptio.formats.common.writing import (
    Content,
    TensorStream,
    check_dtypes,
    flatten,
    refuse_metadata,
)
from hptio.formats.pickle.reader import PickleTree, checkpoint_with_arrays, read_pickles
from hptio.formats.pickle.unpickle import Opcodes
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import Source
from hptio.tensor.dtype import DType, Shape

MAGIC = b"\x93NUMPY"
#: The `descr` of an array of Python objects.
OBJECTS = "|O"

_ALIGNMENT = 64
# The width of the header's length, by version.
_LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}


class ArrayHeader(NamedTuple):
    """The dtype, order and shape that a `.npy` header gives, and where its data starts."""

    #: NumPy's description of the dtype, such as `<f4`.
    descr: str
    fortran_order: bool
    shape: Shape
    data_offset: int


def parse_header(source: Source) -> ArrayHeader:
    """Read and check the header at the start of a source."""
    with errors_as_damage(source.name, "its header"):
        start = read_exactly(source, 0, len(MAGIC) + 2)
        if not start.startswith(MAGIC):
            raise ValueError(f"expected {MAGIC!r}, found {start[: len(MAGIC)]!r}")
        if (width := _LENGTH_BYTES.get(start[-2:])) is None:
            raise FormatError(f"{source.name} has .npy version {start[-2]}; upgrade hptio")
        length = int.from_bytes(read_exactly(source, len(start), width), "little")
        limits.NPY_HEADER_BYTES.check(length, source.name)
        text = read_exactly(source, len(start) + width, length).decode("latin-1")
        if not text.endswith("\n"):
            raise ValueError("expected a newline at its end")
        try:
            # Python 2 put an L after long integers. Python warns of an unknown escape, quoting it;
            # only the names of fields, which are refused, can hold one.
            fields = ast.literal_eval(re.sub(r"(?<=\d)L\b|\\.", "", text))
        except (SyntaxError, MemoryError) as error:
            raise ValueError("it is not a Python literal") from error
        check_shape(fields["shape"], source.name)
        if type(fields["fortran_order"]) is not bool:
            raise ValueError("expected True or False for fortran_order")
        data_offset = len(start) + width + length
        return ArrayHeader(
            str(fields["descr"]), fields["fortran_order"], fields["shape"], data_offset
        )


def render_header(dtype: DType, shape: Shape) -> bytes:
    """Encode a header of version 1, padded so that the data is aligned."""
    text = repr({"descr": dtype.storage.str, "fortran_order": False, "shape": shape}).encode()
    text += b" " * (-(len(MAGIC) + 5 + len(text)) % _ALIGNMENT) + b"\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text


def read_array(
    source: Source,
    array: ArrayHeader,
    bands: TransposeCache,
    algo: str = "none",
    stored_bytes: int = 0,
) -> StoredTensor:
    """Make the tensor for the array of numbers that `array` describes."""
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


def read_objects(source: Source, array: ArrayHeader, opcodes: Opcodes) -> PickleTree:
    """Read an array of objects, which is a pickle. NumPy makes one when asked to save a dict."""
    size = source.size - array.data_offset
    return read_pickles(Span(source, array.data_offset, size, source.name), opcodes)


def recognises(source: Source, head: bytes) -> bool:
    return head.startswith(MAGIC)


def read(source: Source, options: ReadOptions) -> Checkpoint:
    array = parse_header(source)
    if array.descr == OBJECTS:
        rebuilt = read_objects(source, array, Opcodes(blobs=True))
        return checkpoint_with_arrays(source, rebuilt, "npy", "an array of Python objects")
    tensor = read_array(source, array, TransposeCache())
    omissions = Omissions(stray_bytes=source.size - array.data_offset - tensor.nbytes)
    return omissions.attach_to(file_checkpoint(source, tensor, "npy"))


def flatten_to_arrays(content: Content, format: str) -> dict[str, StoredTensor]:
    """Flatten the content, and refuse the dtypes and metadata that NumPy's files cannot hold."""
    tensors = flatten(content.root, format, content.allow)
    check_dtypes(tensors, set(DTYPES.values()), format)
    refuse_metadata(content, format)
    return tensors


def write(content: Content, sink: Sink, workers: Workers) -> None:
    tensors = flatten_to_arrays(content, "npy")
    if len(tensors) != 1:
        raise FormatError(
            f"npy holds one tensor, not {len(tensors)} ({', '.join(map(repr, tensors)):.200}); "
            "choose one, or save as .npz"
        )
    ((name, tensor),) = tensors.items()
    if name:
        warn(f"npy holds no names (.npz does); left out: the name {name!r}")
    sink.write(render_header(tensor.dtype, tensor.shape))
    for part in TensorStream([tensor], workers).take(tensor.nbytes):
        sink.write(part)
