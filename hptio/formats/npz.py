"""Reads and writes .npz, NumPy's zip archive of .npy files."""

import re
from contextlib import closing
from itertools import chain

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import Node
from hptio.errors import FormatError, format_list
from hptio.formats import npy
from hptio.formats.common.numpy_dtypes import dtype_of, is_text_or_time
from hptio.formats.common.reading import Omissions, ReadOptions, damage_error, file_checkpoint
from hptio.formats.common.strided import TransposeCache
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.common.writing import Content, TensorStream
from hptio.formats.containers.zip import (
    LONGEST_NAME,
    ZIP_MAGICS,
    ZipArchive,
    ZipMember,
    ZipWriter,
    first_member_name,
    has_member,
)
from hptio.formats.npy import flatten_to_arrays, read_array, read_objects
from hptio.formats.pickle.unpickle import Opcodes
from hptio.runtime.workers import Workers
from hptio.storage.prefetch import Extent, PrefetchPlan
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import Source


def recognises(source: Source, head: bytes) -> bool:
    """Look for .npy members. The name of the first member nearly always tells."""
    if not head.startswith(ZIP_MAGICS):
        return False
    first = first_member_name(source)
    if first.endswith((b".npy", b"/data.pkl")):
        return first.endswith(b".npy")
    return not first or has_member(source, b".npy")


def _prefetch_headers(source: Source, archive: ZipArchive) -> PrefetchPlan:
    """Start to fetch the header of each member, if the archive is remote."""
    extents: list[Extent] = []
    for member in archive.members.values():
        size = 4096 if member.algo == "none" else 32 << 10
        extents += source.extents(member.offset, min(member.stored_bytes, size))
    return PrefetchPlan(extents)


class _Members:
    """Collects the arrays of an archive, and what has to be left out."""

    def __init__(self, archive: ZipArchive, verify: bool) -> None:
        self._archive, self._verify = archive, verify
        self._bands, self._opcodes = TransposeCache(), Opcodes(blobs=True)
        self.values: dict[str, Node] = {}
        self.omissions = Omissions()
        self.has_objects = False

    def add(self, member: ZipMember) -> None:
        data, name = self._archive.open(member, self._verify), member.name.removesuffix(".npy")
        array = npy.parse_header(data) if member.name.endswith(".npy") else None
        if array is None or is_text_or_time(array.descr):
            self.omissions.add((name,), "no array of numbers", weights=False, data=True)
        elif array.descr == npy.OBJECTS:
            self._add_objects(name, data, array)
        elif dtype_of(array.descr) is None:
            # Read all of it, since only its CRC tells an unknown dtype from a damaged header.
            for start in range(0, member.size if self._verify else 0, MIB):
                data.read(start, MIB)
            self.omissions.add((name,), f"an array of {array.descr:.80}", weights=True)
        else:
            tensor = read_array(data, array, self._bands, member.algo, member.stored_bytes)
            # Bytes that nobody reads would keep the CRC from ever being compared.
            if array.data_offset + tensor.nbytes != member.size:
                raise damage_error(data.name, "it is longer than its array")
            self.values[name] = tensor

    def _add_objects(self, name: str, data: Source, array: npy.ArrayHeader) -> None:
        self.has_objects = True
        try:
            self.values[name], omissions, _ = read_objects(data, array, self._opcodes)
        except FormatError:
            self.omissions.add((name,), "objects that only their code can rebuild", weights=True)
        else:
            self.omissions.include(omissions, (name,))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    archive = ZipArchive(source)
    members = _Members(archive, options.verify)
    with closing(_prefetch_headers(source, archive)):
        for name, member in archive.members.items():
            if member.size or not name.endswith("/"):
                members.add(member)
    if members.has_objects:
        check_tree(members.values, source.name)
    checksums = options.verify and not (members.omissions.listed or members.has_objects)
    checkpoint = file_checkpoint(source, members.values, "npz", checksums=checksums)
    return members.omissions.attach_to(checkpoint)


_NOT_IN_A_NAME = re.compile("[\0\ud800-\udfff]")


def _check_names(tensors: dict[str, StoredTensor]) -> None:
    refused = [
        f"{name!r:.200}"
        for name in tensors
        if _NOT_IN_A_NAME.search(name)
        or len(f"{name}.npy".encode()) > LONGEST_NAME
        # Asked for "a.npy", NumPy gives the array "a" if there is one.
        or (name.endswith(".npy") and name.removesuffix(".npy") in tensors)
    ]
    if refused:
        raise FormatError(format_list("npz cannot hold these names (.hpt can)", refused))


def write(content: Content, sink: Sink, workers: Workers) -> None:
    tensors = flatten_to_arrays(content, "npz")
    _check_names(tensors)
    archive, feed = ZipWriter(sink), TensorStream(tensors.values(), workers)
    for name, tensor in tensors.items():
        head = npy.render_header(tensor.dtype, tensor.shape)
        algo, level, _ = content.settings.get(tensor, content.default)
        archive.add(
            f"{name}.npy",
            len(head) + tensor.nbytes,
            chain([head], feed.take(tensor.nbytes)),
            level if algo == "deflate" else None,
        )
    archive.finish()
