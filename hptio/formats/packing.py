"""Another format's file as an `.hpt` file: its tensors, and an envelope for all between them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.envelope import Envelope
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import ByteRange
from hptio.checkpoint.tree import paths_by_tensor
from hptio.compress.settings import Settings
from hptio.errors import FormatError
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Joined, Span
from hptio.formats.common.raw import RawTensor
from hptio.formats.hpt import nodes
from hptio.formats.hpt.envelope import OPAQUE, pack_envelope
from hptio.formats.hpt.writer import HptWriter
from hptio.formats.registry import GGUF, HEAD_BYTES, READABLE, SAFETENSORS, TORCH, Format
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink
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

    def _assembled(self) -> tuple[StoredTensor, Assembled]:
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

    def write(
        self,
        sink: Sink,
        workers: Workers,
        settings: Settings,
        seal: Callable[[Assembled], Envelope],
        *,
        base: BaseLink | None = None,
        shares: Mapping[StoredTensor, int] = {},
    ) -> bool:
        """Returns whether it needs `base`. `seal` is asked last, so it can hash meanwhile."""
        checkpoint, (rest, original) = self.checkpoint, self._assembled()
        paths, tensors = paths_by_tensor(checkpoint.root), [rest, *self.regions.values()]
        others = paths.keys() - set(tensors)
        # What the reader passed over must be reported whenever the packed file is opened.
        is_opaque = bool(checkpoint.notices) or any(tensor.nbytes for tensor in others)
        if not is_opaque:
            tensors += [tensor for tensor in paths if tensor in others]
        writer = HptWriter(sink, workers, base)
        numbers = writer.add(((tensor, settings) for tensor in tensors), paths, shares)
        envelope = pack_envelope(seal(original), numbers)
        if is_opaque:
            writer.finish(None, {}, requires=[OPAQUE], envelope=envelope)
        else:
            tree, header = nodes.pack_tree(checkpoint.root, numbers), checkpoint.safetensors_header
            writer.finish(tree, checkpoint.metadata, safetensors_header=header, envelope=envelope)
        return writer.needs_base
