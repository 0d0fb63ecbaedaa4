"""Reads .keras: a zip archive with HDF5 weights, and JSON files that become metadata."""

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.formats import hdf5
from hptio.formats.common.reading import ReadOptions
from hptio.formats.containers.zip import ZIP_MAGICS, ZipArchive, first_member_name, has_member
from hptio.runtime import limits
from hptio.storage.source import Source

_WEIGHTS = "model.weights.h5"
_TEXTS = ("config.json", "metadata.json")


def recognises(source: Source, head: bytes) -> bool:
    return (
        head.startswith(ZIP_MAGICS)
        and not first_member_name(source).endswith(b"/data.pkl")
        and has_member(source, _WEIGHTS.encode())
    )


def read(source: Source, options: ReadOptions) -> Checkpoint:
    archive = ZipArchive(source)
    if _WEIGHTS not in archive.members:
        raise FormatError(f"{source.name} is a zip archive of Keras's files in a folder; unpack it")
    metadata = {}
    for name in _TEXTS:
        if member := archive.members.get(name):
            limits.INDEX_BYTES.check(member.size, source.name)
            text = archive.open(member, options.verify).read(0, member.size)
            metadata[name] = text.decode(errors="replace")
    # h5py never reads every byte of the member, so its CRC could not be compared.
    weights = archive.open(archive.members[_WEIGHTS], verify=False)
    checkpoint = hdf5.read(weights, options)
    close_weights = checkpoint.on_close
    checkpoint.on_close = lambda: (close_weights(), source.close())
    checkpoint.format, checkpoint.name, checkpoint.stored_bytes = "keras", source.name, source.size
    checkpoint.metadata |= metadata
    return checkpoint
