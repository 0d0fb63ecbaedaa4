"""Splits a file of another format into its tensors and the bytes between them, for `hptio pack`.

The packed `.hpt` file stores both, with an envelope that says how they make up the original again.
"""

from dataclasses import dataclass
from itertools import accumulate

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import ByteRange
from hptio.checkpoint.tree import paths_by_tensor
from hptio.checkpoint.virtual_file import VirtualFile
from hptio.errors import FormatError, HptioError
from hptio.formats.common.raw import RawTensor
from hptio.formats.common.reading import ReadOptions, check_size
from hptio.formats.common.sources import (
    EXTERNAL_DATA,
    ConcatSource,
    ExternalLayout,
    Span,
    external_files,
)
from hptio.formats.registry import GGUF, HEAD_BYTES, READABLE, SAFETENSORS, TORCH, Format
from hptio.storage.source import Source
from hptio.tensor import DType

# These are compressed already, so their tensors are no ranges of the file's bytes.
_COMPRESSED_FORMATS = ("gzip", "zstd", "hpt", "ftz")
# These are packed even without a tensor in them, so that a model's files are treated alike.
_MODEL_FORMATS = (SAFETENSORS, TORCH, GGUF)
# These have no magic number, so other files can look like them by chance.
_FORMATS_WITHOUT_MAGIC = ("pickle", "flax", "onnx")


def packable_format(source: Source) -> Format | None:
    """Detect a file's format. None if it is unknown, or its tensors cannot be byte ranges."""
    head = source.read(0, HEAD_BYTES)
    format = next((each for each in READABLE if each.recognises(source, head)), None)
    return None if format is None or format.name in _COMPRESSED_FORMATS else format


def _format_of_original(original: Source, where: str) -> Format:
    format = packable_format(original)
    if format is None:
        raise FormatError(f"{where} holds a file that only `hptio unpack` can give")
    return format


def unwrap_opaque(packed: Checkpoint, options: ReadOptions) -> Checkpoint:
    """Parse the original inside an opaque packed file. Any other checkpoint is returned as it is.

    An opaque file has no tree of its own: only its original knows the names of the tensors.
    """
    if not (packed.envelope and packed.envelope.is_opaque):
        return packed
    original = packed.envelope.original
    inner = _format_of_original(original, packed.name).read(original, options)
    inner.format, inner.stored_bytes, inner.has_checksums = packed.format, packed.stored_bytes, True
    inner.envelope, inner.dependencies = packed.envelope, packed.dependencies
    close_inner = inner.on_close
    inner.on_close = lambda: (close_inner(), packed.on_close())
    return inner


def external_layout(packed: Checkpoint) -> ExternalLayout | None:
    """Give the offsets of the tensors in a packed file's original, if that is ONNX data."""
    if not (packed.envelope and EXTERNAL_DATA in packed.metadata):
        return None
    ranges = packed.envelope.original.ranges
    starts = accumulate((each.size for each in ranges), initial=0)
    offsets = {each.tensor: start for each, start in zip(ranges, starts, strict=False)}
    return {name: (offsets[t], t.dtype, t.shape) for name, t in packed.items() if t in offsets}


def reparse_packed(original: Source, layout: ExternalLayout | None) -> "Packing":
    """Parse the original of a packed file, to pack it again. Pass its `external_layout`."""
    if layout is not None:
        return Packing.of_external_data(original, layout)
    return Packing.of(original, _format_of_original(original, original.name))


def find_packing(source: Source, layout: ExternalLayout | None = None) -> "Packing | None":
    """Parse a file whose tensors are ranges of its bytes. None for any other file.

    `layout` is for external data, which has no header. Close the result's `checkpoint`.

    Raises:
        HptioError: If the file is of such a format, and does not parse.
        ImportError: If its format needs a library that is missing.
    """
    format = None
    try:
        if format := packable_format(source):
            packing = Packing.of(source, format)
            if packing.regions or external_files(packing.checkpoint) or format in _MODEL_FORMATS:
                return packing
            packing.checkpoint.close()
    except (HptioError, ImportError) as error:
        has_its_suffix = format and source.name.lower().endswith(format.suffixes)
        may_be_lookalike = format and format.name in _FORMATS_WITHOUT_MAGIC and not has_its_suffix
        if not (layout or (may_be_lookalike and isinstance(error, HptioError))):
            raise
    return Packing.of_external_data(source, layout) if layout else None


def _without_overlaps(at_offsets: list[tuple[int, RawTensor]]) -> dict[int, StoredTensor]:
    """Key tensors by offset. Leave out the empty ones, and those that overlap an earlier one."""
    regions: dict[int, StoredTensor] = {}
    end = 0
    for offset, stored in sorted(at_offsets, key=lambda pair: (pair[0], -pair[1].nbytes)):
        if offset >= end and stored.nbytes:
            regions[offset], end = stored, offset + stored.nbytes
    return regions


@dataclass
class Packing:
    """A parsed file, and the offsets of its tensors in it."""

    source: Source
    #: Closing it leaves the source open.
    checkpoint: Checkpoint
    #: The tensors by offset, in order. They do not overlap, and none is empty.
    regions: dict[int, StoredTensor]

    @classmethod
    def of(cls, source: Source, format: Format) -> "Packing":
        """Parse a file of a known format."""
        checkpoint = format.parse(Span(source, 0, source.size, source.name), ReadOptions())
        at_offsets = [
            (offset, part)
            for tensor in paths_by_tensor(checkpoint.root)
            if isinstance(stored := tensor.underlying, RawTensor)
            for part in stored.parts()
            if (offset := part.offset_in(source)) is not None
        ]
        return cls(source, checkpoint, _without_overlaps(at_offsets))

    @classmethod
    def of_external_data(cls, source: Source, layout: ExternalLayout) -> "Packing":
        """Describe a file of ONNX external data, under the model's names for its tensors."""
        named = {}
        for name, (offset, dtype, shape) in layout.items():
            check_size(source, offset + dtype.nbytes(shape))
            named[name] = offset, RawTensor(source, offset, dtype, shape, dtype.nbytes(shape))
        regions = _without_overlaps(list(named.values()))
        root = {name: each for name, (at, each) in named.items() if regions.get(at) is each}
        checkpoint = Checkpoint(
            root, format="onnx", name=source.name, metadata={EXTERNAL_DATA: "onnx"}, flat=True
        )
        return cls(source, checkpoint, regions)

    def assembled(self) -> tuple[StoredTensor, VirtualFile]:
        """Give the bytes between the tensors as one tensor, and the file as ranges of tensors."""
        source, offsets = self.source, [*self.regions, self.source.size]
        ends = [0, *(offset + tensor.nbytes for offset, tensor in self.regions.items())]
        gaps = [Span(source, a, b - a, source.name) for a, b in zip(ends, offsets, strict=True)]
        between = ConcatSource([gap for gap in gaps if gap.size], source.name)
        rest = RawTensor(between, 0, DType.uint8, (between.size,), between.size)
        ranges: list[ByteRange[StoredTensor]] = []
        used = 0
        for gap, offset in zip(gaps, offsets, strict=True):
            ranges.append(ByteRange(rest, used, gap.size))
            used += gap.size
            if tensor := self.regions.get(offset):
                ranges.append(ByteRange(tensor, 0, tensor.nbytes))
        return rest, VirtualFile(ranges, source.name)
