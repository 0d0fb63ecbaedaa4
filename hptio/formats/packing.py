"""Another format's file as an `.hpt` file: its tensors, and an envelope for all between them."""

from dataclasses import dataclass
from itertools import accumulate

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.ranges import ByteRange
from hptio.checkpoint.tree import paths_by_tensor
from hptio.errors import FormatError, HptioError
from hptio.formats.common.damage import check_size
from hptio.formats.common.external import EXTERNAL_DATA, Layout, external_files
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Joined, Span
from hptio.formats.common.raw import RawTensor
from hptio.formats.registry import GGUF, HEAD_BYTES, READABLE, SAFETENSORS, TORCH, Format
from hptio.storage.source import Source
from hptio.tensor import DType

# These have codecs of their own, and to parse a stream is to decompress all of it.
_ENCODED = ("gzip", "zstd", "hpt", "ftz")
# Every file of these is packed, even one without a range, so that a model's files go alike.
_OF_MODELS = (SAFETENSORS, TORCH, GGUF)
# Other files start as these do, by chance.
_WITHOUT_MAGIC = ("pickle", "flax", "onnx")


def packable_format(source: Source) -> Format | None:
    """The format of a file, unless its tensors cannot be ranges of its bytes."""
    head = source.read(0, HEAD_BYTES)
    format = next((each for each in READABLE if each.recognises(source, head)), None)
    return None if format is None or format.name in _ENCODED else format


def contents_of(packed: Checkpoint, options: ReadOptions) -> Checkpoint:
    """The checkpoint itself, or if it is opaque, what its original holds."""
    if not (packed.envelope and packed.envelope.is_opaque):
        return packed
    if not (format := packable_format(original := packed.envelope.original)):
        raise FormatError(f"{packed.name} holds a file that only `hptio unpack` can give")
    inner = format.read(original, options)
    inner.format, inner.stored_bytes, inner.has_checksums = packed.format, packed.stored_bytes, True
    inner.envelope, inner.lineage, close = packed.envelope, packed.lineage, inner.on_close
    inner.on_close = lambda: (close(), packed.on_close())
    return inner


def external_layout(packed: Checkpoint) -> Layout | None:
    """Where the tensors lie in the original of a packed file, if that is external data."""
    if not (packed.envelope and EXTERNAL_DATA in packed.metadata):
        return None
    ranges = packed.envelope.original.ranges
    starts = accumulate((each.size for each in ranges), initial=0)
    offsets = {each.tensor: start for each, start in zip(ranges, starts, strict=False)}
    return {name: (offsets[t], t.dtype, t.shape) for name, t in packed.items() if t in offsets}


def repacking(original: Source, layout: Layout | None) -> "Packing":
    """Parse the original of a packed file, whose `external_layout` is given, to pack it anew."""
    if layout is not None:
        return Packing.of_external_data(original, layout)
    if not (format := packable_format(original)):
        raise FormatError(f"{original.name} holds a file that only `hptio unpack` can give")
    return Packing.of(original, format)


def find_packing(source: Source, layout: Layout | None = None) -> "Packing | None":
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
            if packing.regions or external_files(packing.checkpoint) or format in _OF_MODELS:
                return packing
            packing.checkpoint.close()
    except (HptioError, ImportError) as error:
        is_named = format and source.name.lower().endswith(format.suffixes)
        is_chance = format and format.name in _WITHOUT_MAGIC and not is_named
        if not (layout or (is_chance and isinstance(error, HptioError))):
            raise
    return Packing.of_external_data(source, layout) if layout else None


def _without_overlaps(placed: list[tuple[int, RawTensor]]) -> dict[int, StoredTensor]:
    regions: dict[int, StoredTensor] = {}
    end = 0
    for offset, stored in sorted(placed, key=lambda pair: (pair[0], -pair[1].nbytes)):
        if offset >= end and stored.nbytes:
            regions[offset], end = stored, offset + stored.nbytes
    return regions


@dataclass
class Packing:
    """A file that has been parsed, and where its tensors lie in it."""

    source: Source
    #: Closing it leaves the source open.
    checkpoint: Checkpoint
    #: By their offsets, in order. None overlaps another, and none is empty.
    regions: dict[int, StoredTensor]

    @classmethod
    def of(cls, source: Source, format: Format) -> "Packing":
        checkpoint = format.parse(Span(source, 0, source.size, source.name), ReadOptions())
        placed = [
            (offset, part)
            for tensor in paths_by_tensor(checkpoint.root)
            if isinstance(stored := tensor.underlying, RawTensor)
            for part in stored.parts()
            if (offset := part.offset_in(source)) is not None
        ]
        return cls(source, checkpoint, _without_overlaps(placed))

    @classmethod
    def of_external_data(cls, source: Source, layout: Layout) -> "Packing":
        """The checkpoint has the tensors under their model's names, and so stands alone."""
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

    def assembled(self) -> tuple[StoredTensor, Assembled]:
        """All bytes between the tensors as one more tensor, and the file as ranges."""
        source, offsets = self.source, [*self.regions, self.source.size]
        ends = [0, *(offset + tensor.nbytes for offset, tensor in self.regions.items())]
        gaps = [Span(source, a, b - a, source.name) for a, b in zip(ends, offsets, strict=True)]
        between = Joined([gap for gap in gaps if gap.size], source.name)
        rest = RawTensor(between, 0, DType.uint8, (between.size,), between.size)
        ranges: list[ByteRange[StoredTensor]] = []
        used = 0
        for gap, offset in zip(gaps, offsets, strict=True):
            ranges.append(ByteRange(rest, used, gap.size))
            used += gap.size
            if tensor := self.regions.get(offset):
                ranges.append(ByteRange(tensor, 0, tensor.nbytes))
        return rest, Assembled(ranges, source.name)
