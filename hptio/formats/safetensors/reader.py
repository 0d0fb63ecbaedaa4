from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import LostTensor
from hptio.errors import CorruptError, FormatError
from hptio.formats.common.damage import check_size
from hptio.formats.common.omissions import Omissions
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.raw import RawTensor
from hptio.formats.safetensors.header import LENGTH, parse
from hptio.runtime import limits
from hptio.storage.source import Source


def recognises(source: Source, head: bytes) -> bool:
    # The top bytes of the length are zero, which sets it apart from text.
    return head[5:8] == bytes(3) and head[LENGTH.size :].lstrip().startswith(b"{")


def read(source: Source, options: ReadOptions) -> Checkpoint:
    (length,) = LENGTH.unpack(source.read(0, LENGTH.size))
    data_start = LENGTH.size + length
    check_size(source, data_start)
    limits.INDEX_BYTES.check(length, source.name)
    text = source.read(LENGTH.size, length)
    entries, metadata, data_bytes, order = parse(text, source.name, any_metadata=True)
    tensors: dict[str, StoredTensor] = {
        name: RawTensor(source, data_start + start, dtype, shape, end - start)
        for name, (start, end, dtype, shape) in entries.items()
    }
    try:
        check_size(source, data_start + data_bytes, bound="")
    except CorruptError as cut:
        if not options.rescue:
            raise
        for name, (start, end, _, _) in entries.items():
            if start < end and data_start + end > source.size:
                tensors[name] = LostTensor(str(cut))
    if metadata.get("znn_compressed_vectors", "{}") != "{}":
        raise FormatError(
            f"{source.name} holds ZipNN's compressed bytes, not weights; decompress it with ZipNN"
        )
    checkpoint = Checkpoint(
        tensors,
        format="safetensors",
        name=source.name,
        metadata=metadata,
        stored_bytes=source.size,
        flat=True,
        safetensors_header=text,
        close=source.close,
    )
    checkpoint.names_by_offset = order
    return Omissions(stray_bytes=max(source.size - data_start - data_bytes, 0)).noted_in(checkpoint)
