import re

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, is_flat, tensors_of
from hptio.errors import FormatError, warn
from hptio.formats.common.damage import check_size, parsing, read_exactly
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.parts import Cursor, Span
from hptio.formats.common.zip.reader import ZIP_MAGICS, Archive
from hptio.formats.torch.rebuild import rebuild
from hptio.formats.torch.storages import Data, Storages
from hptio.formats.torch.unpickle import unpickle
from hptio.runtime import limits
from hptio.storage.source import Source

# torch's magic number, as the binary and the text protocols of pickle spell it.
_LEGACY_MAGICS = (b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", b"L119547037146038801333356")
_LEGACY_VERSION = 1001
_PICKLE = re.compile(r"[^/]+/data\.pkl")


def _read_zip(source: Source, verify: bool) -> tuple[Node, bool]:
    archive = Archive(source)
    members = archive.members
    pickles = [member for name, member in members.items() if _PICKLE.fullmatch(name)]
    if len(pickles) != 1:
        raise FormatError(
            f"{source.name} is a zip archive, but neither torch's nor NumPy's: expected one "
            f"data.pkl or some .npy files, found {list(members)[:3]}. Unpack it first"
        )
    (pickle,) = pickles
    folder = pickle.name.removesuffix("data.pkl")
    if f"{folder}constants.pkl" in members:
        raise FormatError(
            f"{source.name} is a TorchScript archive, which only its own code can rebuild; "
            "save torch.jit.load(path).state_dict() instead"
        )
    # torch can be told to write 0 for every CRC.
    verify = verify and any(member.crc for member in members.values())

    order = b"little"
    if member := members.get(f"{folder}byteorder"):
        order = archive.open(member, verify).read(0, 16)
    if order not in (b"little", b"big"):
        raise ValueError(f"its byte order is {order!r}")
    storages = Storages(source.name, big_endian=order == b"big")

    limits.INDEX_BYTES.check(pickle.size, source.name)
    inflated = pickle.size - limits.FREE_INFLATION * pickle.stored_bytes
    limits.INFLATED_BYTES.check(inflated, source.name)
    cursor = Cursor(archive.open(pickle, verify))
    cursor.read(pickle.size)  # All of it, so that the CRC is compared first.
    cursor.position = 0
    pickled = unpickle(cursor, storages.declare)
    for key, storage in storages.declared.items():
        member = members[f"{folder}data/{key}"]
        if member.size != storage.dtype.nbytes((storage.length,)):
            raise ValueError(f"{member.name!r} is not as long as its storage")
        storages.data[key] = Data(archive.open(member, verify), member.algo, member.stored_bytes)
    root = rebuild(pickled, storages, source.name, pickle.size)
    return root, verify and storages.covered_by(tensors_of(root))


def _read_legacy(source: Source) -> Node:
    """Five pickles, and then each storage's length and little-endian elements."""
    cursor, storages = Cursor(source), Storages(source.name)
    _magic, version, _system = (unpickle(cursor) for _ in range(3))
    if version != _LEGACY_VERSION:
        raise ValueError("its version is unknown")
    pickled = unpickle(cursor, storages.declare)
    keys = unpickle(cursor)
    if {type(key) for key in keys} - {str} or sorted(keys) != sorted(storages.declared):
        raise ValueError("it lists other storages than it uses")
    sizes = [storages.declared[key].dtype.nbytes((storages.declared[key].length,)) for key in keys]
    position = cursor.position
    check_size(source, position + 8 * len(keys) + sum(sizes))
    for key, size in zip(keys, sizes, strict=True):
        length = int.from_bytes(read_exactly(source, position, 8), "little")
        if length != storages.declared[key].length:
            raise ValueError(f"the storage {key!r:.40} has two lengths")
        storages.data[key] = Data(Span(source, position + 8, size, source.name))
        position += 8 + size
    if stray := source.size - position:
        warn(f"{source.name}: ignoring {stray:,} bytes after the last storage")
    return rebuild(pickled, storages, source.name, cursor.position)


def recognises(source: Source, head: bytes) -> bool:
    """After npz, so that any other zip archive is explained here."""
    return head.startswith(ZIP_MAGICS) or any(magic in head[:32] for magic in _LEGACY_MAGICS)


def read(source: Source, options: ReadOptions) -> Checkpoint:
    with parsing(source.name, "its pickle"):
        is_zip = source.read(0, 2) == b"PK"
        root, checksums = (
            _read_zip(source, options.verify) if is_zip else (_read_legacy(source), False)
        )
    return Checkpoint(
        root,
        format="torch",
        name=source.name,
        stored_bytes=source.size,
        flat=is_flat(root),
        checksums=checksums,
        close=source.close,
    )
