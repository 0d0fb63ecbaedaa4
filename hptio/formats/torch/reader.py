from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import is_flat
from hptio.errors import FormatError
from hptio.formats.common.damage import parsing
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.tar import is_tar
from hptio.formats.common.zip.reader import ZIP_MAGICS
from hptio.formats.pickle.legacy import read_legacy
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.rebuild import Rebuilt, rebuild
from hptio.formats.pickle.storages import Storages
from hptio.formats.torch.archive import Contents, TorchArchive
from hptio.formats.torch.tar import read_tar
from hptio.storage.source import Source

# torch's magic number, as the binary and the text protocols of pickle spell it.
_LEGACY_MAGICS = (b"\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19", b"L119547037146038801333356")


def _read_zip(source: Source, verify: bool) -> Contents:
    archive = TorchArchive(source, verify)
    if "constants.pkl" in archive.members:
        raise FormatError(f"{source.name} is a TorchScript archive, where a state dict should be")
    pickled = archive.unpickle("data")
    rebuilt = rebuild(pickled, archive.storages, archive.opcodes, archive.index_bytes)
    return archive.contents(rebuilt)


def _read_legacy(source: Source) -> Rebuilt:
    storages, opcodes = Storages(source.name), Opcodes()
    pickled, pickle_bytes, end = read_legacy(source, storages, opcodes)
    stray = source.size - end
    if stray and _is_legacy(source.read(end, 32)):
        raise FormatError(f"{source.name} is several torch files in a row; save each on its own")
    rebuilt = rebuild(pickled, storages, opcodes, pickle_bytes)
    rebuilt.omissions.stray_bytes = stray
    return rebuilt


def _is_legacy(head: bytes) -> bool:
    return any(magic in head[:32] for magic in _LEGACY_MAGICS)


def contents_of(source: Source, options: ReadOptions) -> Contents:
    """For a file that is a part of another, or of a folder."""
    head = source.read(0, 32)
    with parsing(source.name, "its pickle"):
        if head.startswith(b"PK"):
            return _read_zip(source, options.verify)
        return Contents(*(_read_legacy(source) if _is_legacy(head) else read_tar(source)))


def as_checkpoint(source: Source, contents: Contents, format: str) -> Checkpoint:
    checkpoint = Checkpoint(
        contents.root,
        format=format,
        name=source.name,
        stored_bytes=source.size,
        flat=is_flat(contents.root),
        checksums=contents.checksums,
        close=source.close,
    )
    return contents.omissions.noted_in(checkpoint)


def recognises(source: Source, head: bytes) -> bool:
    """After the other formats in zip and tar archives, so that any other is explained here."""
    return head.startswith(ZIP_MAGICS) or _is_legacy(head) or is_tar(head)


def read(source: Source, options: ReadOptions) -> Checkpoint:
    return as_checkpoint(source, contents_of(source, options), "torch")
