"""Another format's file as an `.hpt` file: its tensors, and an envelope for all between them."""

from dataclasses import dataclass

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.ranges import ByteRange
from hptio.checkpoint.tree import paths_by_tensor
from hptio.errors import FormatError
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Joined, Span
from hptio.formats.common.raw import RawTensor
from hptio.formats.registry import GGUF, HEAD_BYTES, READABLE, SAFETENSORS, TORCH, Format
from hptio.storage.source import Source
from hptio.tensor import DType

_PACKABLE = (SAFETENSORS, TORCH, GGUF)


def packable_format(source: Source) -> Format | None:
    head = source.read(0, HEAD_BYTES)
    format = next((each for each in READABLE if each.recognises(source, head)), None)
    return format if format in _PACKABLE else None


def contents_of(packed: Checkpoint, options: ReadOptions) -> Checkpoint:
    """The checkpoint itself, or if it is opaque, what its original holds."""
    if not (packed.envelope and packed.envelope.is_opaque):
        return packed
    if not (format := packable_format(original := packed.envelope.original)):
        raise FormatError(f"{packed.name} holds a file that only `hptio unpack` can give")
    inner = format.read(original, options)
    packed.root, packed.metadata, packed.is_flat = inner.root, inner.metadata, inner.is_flat
    packed.safetensors_header, packed.omitted = inner.safetensors_header, inner.omitted
    packed.omitted_values = inner.omitted_values
    return packed


@dataclass
class Packing:
    """A file that has been parsed, and where its tensors lie in it."""

    source: Source
    checkpoint: Checkpoint
    #: By their offsets, in order. None overlaps another, and none is empty.
    regions: dict[int, StoredTensor]

    @classmethod
    def of(cls, source: Source, format: Format) -> "Packing":
        checkpoint = format.parse(source, ReadOptions())
        placed = [
            (offset, stored)
            for tensor in paths_by_tensor(checkpoint.root)
            if isinstance(stored := tensor.underlying, RawTensor) and stored.nbytes
            if (offset := stored.offset_in(source)) is not None
        ]
        regions: dict[int, StoredTensor] = {}
        end = 0
        for offset, stored in sorted(placed, key=lambda pair: (pair[0], -pair[1].nbytes)):
            if offset >= end:
                regions[offset], end = stored, offset + stored.nbytes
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
