"""Folders of ranks."""

import itertools

import numpy as np

from tests.support.plain.container import BITS, Tensor
from tests.support.plain.files import Contents, read_file
from tests.support.plain.tree import read_node
from tests.support.plain.wire import Cursor, crc32c, require_known, unpack_map


def read_ranks(folder, met):
    cursor = Cursor((folder / "ranks.manifest").read_bytes())
    assert cursor.take(8) == bytes.fromhex("89 48 50 52 0D 0A 1A 0A")
    version, length, crc = cursor.integer(4), cursor.integer(8), cursor.integer(4)
    cursor.check_crc()
    require_known("version", version, [1])
    body = cursor.take(length)
    cursor.finish()
    assert crc32c(body) == crc
    manifest = unpack_map(body)

    save, pieces = manifest["save"].hex(), []
    for rank, trailer in enumerate(manifest["trailers"]):
        path = folder / f"rank-{rank:05}-{save}.hpt"
        assert path.read_bytes()[-32:] == trailer
        file = read_file(path, met)
        assert file.index["metadata"].items() >= {"save": save, "rank": str(rank)}.items()
        pieces.append(list(file.tree.values()))
    tensors = [_assemble(grid, pieces) for grid in manifest["tensors"]]
    assert not any(pieces)
    return Contents(read_node(manifest["tree"], tensors, met), manifest)


def _assemble(grid, pieces):
    """Takes the grid's pieces from the front of each rank's list."""
    dtype = grid["dtype"]
    require_known("dtype", dtype, BITS)
    whole = np.empty([sum(axis) for axis in grid["cuts"]], f"V{BITS[dtype] // 8}")
    stretches = [itertools.pairwise([0, *itertools.accumulate(axis)]) for axis in grid["cuts"]]
    ranks = np.frombuffer(grid["ranks"], "<u4")
    for box, rank in zip(itertools.product(*stretches), ranks, strict=True):
        piece, place = pieces[rank].pop(0), whole[(*(slice(*ends) for ends in box), ...)]
        assert (piece.dtype, piece.shape) == (dtype, place.shape)
        place[...] = np.frombuffer(piece.data, whole.dtype).reshape(piece.shape)
    return Tensor(dtype, whole.shape, whole.tobytes())
