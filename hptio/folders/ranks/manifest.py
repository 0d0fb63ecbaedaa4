"""The manifest of ranks: the tree, how each tensor is cut, and which file holds each piece."""

import math
import os
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

from hptio.checkpoint.stored import check_shape
from hptio.formats.common.reading import damage_error, errors_as_damage, read_exactly, too_new_error
from hptio.formats.common.writing import validate_metadata
from hptio.formats.hpt import nodes
from hptio.formats.hpt.framing import TRAILER_BYTES, with_crc
from hptio.formats.hpt.index import Index
from hptio.formats.hpt.nodes import UnknownIdError, expect, expect_known
from hptio.runtime import _core, limits
from hptio.runtime.lazy import np
from hptio.storage.source import Source
from hptio.tensor import DType
from hptio.tensor.dtype import Array, Shape
from hptio.tensor.frameworks import FRAMEWORKS, Framework

MAGIC = b"\x89HPR\r\n\x1a\n"
VERSION = 1
#: The key in the metadata of a run's step, for the name of the step that it is a delta over.
BASE_STEP_KEY = "hptio.base"

_FIELDS = struct.Struct("<8sIQI")
_HEADER_BYTES = len(with_crc(bytes(_FIELDS.size)))
_ID_BYTES = 8
_DTYPES = {dtype.value for dtype in DType if dtype.kind != "packed"}


def new_save_id() -> bytes:
    return os.urandom(_ID_BYTES)


def rank_file(save_id: bytes, rank: int) -> str:
    """The name of a rank's file. It is never stored, so it cannot lead outside the folder."""
    return f"rank-{rank:05}-{save_id.hex()}.hpt"


def rank_metadata(save_id: bytes, rank: int) -> dict[str, str]:
    """The metadata by which a rank's file says which save and rank it is from."""
    return {"save": save_id.hex(), "rank": str(rank)}


class Grid(NamedTuple):
    """How a tensor is cut into pieces along each axis, which leaves neither gaps nor overlaps."""

    dtype: DType
    framework: Framework | None
    #: For each axis, the lengths of the pieces along it.
    cuts: tuple[tuple[int, ...], ...]
    #: The rank that holds each piece, in C order.
    ranks: Array

    @property
    def shape(self) -> Shape:
        return tuple(map(sum, self.cuts))


@dataclass
class Manifest:
    """The content of `ranks.manifest`, whose arrival commits a save."""

    save_id: bytes
    #: The last bytes of each rank's file, by which a wrong file is noticed.
    trailers: list[bytes]
    grids: list[Grid]
    #: The encoded tree, in which each tensor is a number in `grids`.
    packed_tree: Any
    metadata: dict[str, str]

    def encode(self) -> bytes:
        body = nodes.dumps(
            {
                "requires": [],
                "metadata": dict(sorted(self.metadata.items())),
                "save": self.save_id,
                "trailers": self.trailers,
                "tensors": [
                    {
                        "dtype": grid.dtype.value,
                        "framework": grid.framework,
                        "cuts": grid.cuts,
                        "ranks": grid.ranks.astype("<u4").tobytes(),
                    }
                    for grid in self.grids
                ],
                "tree": self.packed_tree,
            }
        )
        limits.INDEX_BYTES.check(len(body), "the checkpoint (store large values as tensors)")
        fields = _FIELDS.pack(MAGIC, VERSION, len(body), _core.crc32c(body))
        return with_crc(fields) + body


def _read_body(source: Source) -> bytes:
    header = read_exactly(source, 0, _HEADER_BYTES)
    fields = header[: _FIELDS.size]
    magic, version, size, crc = _FIELDS.unpack(fields)
    if magic != MAGIC or header != with_crc(fields):
        raise damage_error(source.name, "its header fails its checksum")
    if version != VERSION:
        raise too_new_error(source, f"manifest version {version}")
    limits.INDEX_BYTES.check(size, source.name)
    if source.size != (expected := _HEADER_BYTES + size):
        raise damage_error(source.name, f"expected {expected:,} bytes, found {source.size:,}")
    body = source.read(_HEADER_BYTES, size)
    if _core.crc32c(body) != crc:
        raise damage_error(source.name, "it fails its checksum")
    return body


def _read_grid(fields: Any, rank_count: int, where: str) -> Grid:
    dtype = DType(expect_known(fields["dtype"], _DTYPES, "dtype"))
    cuts = expect(fields["cuts"], tuple)
    if any(expect(length, int) < 1 for axis in cuts for length in expect(axis, tuple)):
        raise ValueError("a piece is empty")
    ranks = np.frombuffer(expect(fields["ranks"], bytes), "<u4")
    framework = fields["framework"] if fields["framework"] in FRAMEWORKS else None
    grid = Grid(dtype, framework, cuts, ranks)
    check_shape(grid.shape, where)
    if len(ranks) != (needed := math.prod(map(len, cuts))):
        raise ValueError(f"a tensor needs {needed} pieces, not {len(ranks)}")
    if len(ranks) and ranks.max() >= rank_count:
        raise ValueError(f"a piece is with rank {ranks.max()}, of {rank_count}")
    return grid


def read_manifest(source: Source) -> Manifest:
    """Read a manifest and check all but its tree, which is checked as it is unpacked."""
    body = _read_body(source)
    try:
        with errors_as_damage(source.name, "its content"):
            fields = Index(body, source.name)
            for feature in expect(fields["requires"], tuple):
                expect_known(feature, (), "feature")
            if len(save_id := expect(fields["save"], bytes)) != _ID_BYTES:
                raise ValueError(f"the id of the save has {len(save_id)} bytes")
            trailers = [expect(each, bytes) for each in expect(fields["trailers"], tuple)]
            if any(len(each) != TRAILER_BYTES for each in trailers):
                raise ValueError("a trailer has the wrong size")
            tensors = expect(fields["tensors"], tuple)
            limits.TENSORS.check(len(tensors), source.name)
            grids = [_read_grid(each, len(trailers), source.name) for each in tensors]
            nbytes = sum(grid.dtype.nbytes(grid.shape) for grid in grids)
            limits.TENSOR_BYTES.check(nbytes, source.name)
            metadata = validate_metadata(expect(fields["metadata"], dict))
            return Manifest(save_id, trailers, grids, fields["tree"], metadata)
    except UnknownIdError as error:
        raise too_new_error(source, str(error)) from None
