"""What a writer remembers of its tensors, for the index and for the rescue records."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Path
from hptio.compress.codecs import PREDICTED, Encoded
from hptio.compress.settings import Settings
from hptio.formats.hpt.columns import column
from hptio.formats.hpt.delta import DeltaColumns


def layout_entry(tensor: StoredTensor, settings: Settings) -> dict[str, Any]:
    kind = {"dtype": tensor.dtype.value, "shape": tensor.shape, "framework": tensor.framework}
    return kind | settings._asdict()


@dataclass
class Catalogue:
    chunk_bytes: int
    delta: DeltaColumns
    layouts: list[dict[str, Any]] = field(default_factory=list)
    #: For each tensor.
    layout: list[int] = field(default_factory=list)
    offset: list[int] = field(default_factory=list)
    paths: list[list[Path]] = field(default_factory=list)
    #: For each chunk, as the index has them.
    codec: bytearray = field(default_factory=bytearray)
    size: bytearray = field(default_factory=bytearray)
    crc: bytearray = field(default_factory=bytearray)
    #: For some chunks, their number and the table of their blocks.
    blocks: list[tuple[int, bytes]] = field(default_factory=list)

    def add_chunks(self, chunks: Encoded) -> None:
        self.blocks += [(len(self.codec) + n, table) for n, table in chunks.blocks.items()]
        self.codec += chunks.codecs
        self.size += column(list(map(len, chunks.stored)), "I")
        self.crc += chunks.crcs
        self.delta.crc += chunks.base_crcs

    def tables(self, tensors: slice, chunks: slice) -> dict[str, Any]:
        """Give the entries of an index that has only these tensors, and their chunks."""
        layouts, codecs = self.layout[tensors], self.codec[chunks]
        renumbered = dict(zip(dict.fromkeys(layouts), count()))
        words = slice(4 * chunks.start, 4 * chunks.stop)
        fields = {
            "chunk_bytes": self.chunk_bytes,
            "layouts": [self.layouts[layout] for layout in renumbered],
            "tensors": {
                "layout": column([*map(renumbered.__getitem__, layouts)], "I"),
                "offset": column(self.offset[tensors], "Q"),
            },
            "chunks": {"codec": codecs, "size": self.size[words], "crc": self.crc[words]},
        }
        if self.delta.used and any(codec in codecs for codec in PREDICTED):
            fields["base"] = self.delta.packed(range(len(self.layout))[tensors], words)
        if tensors.start and self.delta.has_own:
            fields["first"] = tensors.start
        return fields
