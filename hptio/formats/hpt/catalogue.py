"""What a writer remembers of its tensors, for the index and for the rescue records."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hptio.checkpoint.tree import Path
from hptio.compress.codecs import OVER_BASE, SHARED
from hptio.compress.settings import Settings
from hptio.formats.hpt.columns import column
from hptio.formats.hpt.delta import DeltaColumns
from hptio.formats.hpt.shared import Share, pack_shares
from hptio.tensor.dtype import DType, Shape
from hptio.tensor.frameworks import Framework


class Kind(NamedTuple):
    """What the index calls a layout."""

    dtype: DType
    shape: Shape
    framework: Framework | None
    settings: Settings


@dataclass
class Catalogue:
    chunk_bytes: int
    delta: DeltaColumns | None
    kinds: list[Kind] = field(default_factory=list)
    #: For each tensor.
    kind: list[int] = field(default_factory=list)
    offset: list[int] = field(default_factory=list)
    paths: list[list[Path]] = field(default_factory=list)
    shares: dict[int, Share] = field(default_factory=dict)
    #: For each chunk.
    codec: bytearray = field(default_factory=bytearray)
    size: list[int] = field(default_factory=list)
    crc: list[int] = field(default_factory=list)

    def tables(self, tensors: slice, chunks: slice) -> dict[str, Any]:
        """The entries of an index that has only these tensors, with their chunks."""
        kinds, codecs = self.kind[tensors], self.codec[chunks]
        layouts = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
        fields = {
            "chunk_bytes": self.chunk_bytes,
            "layouts": [
                {"dtype": dtype.value, "shape": shape, "framework": framework, **settings._asdict()}
                for dtype, shape, framework, settings in map(self.kinds.__getitem__, layouts)
            ],
            "tensors": {
                "layout": column([layouts[kind] for kind in kinds], "I"),
                "offset": column(self.offset[tensors], "Q"),
            },
            "chunks": {
                "codec": codecs,
                "size": column(self.size[chunks], "I"),
                "crc": column(self.crc[chunks], "I"),
            },
        }
        if self.delta and any(codec in codecs for codec in OVER_BASE):
            fields["base"] = self.delta.packed(tensors, chunks)
        if SHARED in codecs:
            numbers = enumerate(range(len(self.kind))[tensors])
            shares = {new: self.shares[old] for new, old in numbers if old in self.shares}
            fields["shared"] = pack_shares(shares)
        return fields
