from dataclasses import replace

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.ranges import ByteRange
from hptio.errors import FormatError, HptioError
from hptio.formats.common.content import Content
from hptio.formats.common.feed import write_tensors
from hptio.formats.common.flat import check_dtypes
from hptio.formats.common.raw import RawTensor
from hptio.formats.outline import flattened
from hptio.formats.safetensors import header
from hptio.runtime import limits
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink
from hptio.storage.source import BytesSource
from hptio.tensor import DType


def _original_layout(
    content: Content, tensors: dict[str, StoredTensor]
) -> tuple[bytes, list[str]] | None:
    """The header that the content came with, and its order of data, if it is still true."""
    if content.safetensors_header is None:
        return None
    if content.names_by_offset is not None:
        return content.safetensors_header, content.names_by_offset
    try:
        original = header.parse(content.safetensors_header, "")
    except HptioError:
        return None
    described = {name: (entry.dtype, entry.shape) for name, entry in original.entries.items()}
    found = {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
    if described != found or original.metadata != content.metadata:
        return None
    return content.safetensors_header, original.names_by_offset


def _new_layout(content: Content, tensors: dict[str, StoredTensor]) -> tuple[bytes, list[str]]:
    # With the widest elements first, every tensor is aligned although the format has no padding.
    order = sorted(tensors, key=lambda name: -tensors[name].dtype.bits)
    entries = header.lay_out(tensors, order)
    metadata = content.metadata
    if any(tensor.framework == "torch" for tensor in tensors.values()):
        metadata = {"format": "pt", **metadata}  # transformers looks for it.
    return header.render({name: entries[name] for name in tensors}, metadata or None), order


def _ask_reference_parser(path: str) -> None:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy", backend="pread"):
            pass
    except safetensors.SafetensorError as error:
        raise FormatError(
            f"the safetensors library refuses the file, so it was not saved: {error}"
        ) from error


def _parts(content: Content) -> tuple[bytes, list[StoredTensor]]:
    """What comes before the tensors, and those in their order."""
    content = flattened(content, "safetensors")
    tensors = content.root
    check_dtypes(tensors, set(header.DTYPES.values()), "safetensors")
    if header.METADATA_KEY in tensors:
        raise FormatError(
            f"safetensors reserves the name {header.METADATA_KEY!r}. Rename it, or save as .hpt"
        )
    text, order = _original_layout(content, tensors) or _new_layout(content, tensors)
    limits.INDEX_BYTES.check(len(text), "the safetensors header")
    return header.LENGTH.pack(len(text)) + text, [tensors[name] for name in order]


def as_source(content: Content, name: str) -> Assembled:
    """The file that `write` would make. Its tensors are read only as its bytes are."""
    head, tensors = _parts(replace(content, allow="drop"))
    first = RawTensor(BytesSource(head), 0, DType.uint8, (len(head),), len(head))
    return Assembled((ByteRange(each, 0, each.nbytes) for each in [first, *tensors]), name)


def write(content: Content, sink: Sink, workers: Workers) -> None:
    head, tensors = _parts(content)
    sink.write(head)
    write_tensors(tensors, sink, workers)
    if sink.preview:
        _ask_reference_parser(sink.preview)
