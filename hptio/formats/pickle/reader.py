"""What `pickle.dump` wrote, if it holds arrays or tensors. Their bytes stay in the file."""

import re

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import is_flat, tensors_of
from hptio.formats.common.damage import parsing
from hptio.formats.common.omissions import NoArraysError
from hptio.formats.common.options import ReadOptions
from hptio.formats.pickle.opcodes import Opcodes
from hptio.formats.pickle.rebuild import Rebuilt, rebuild
from hptio.formats.pickle.storages import Storages
from hptio.formats.pickle.unpickle import unpickle
from hptio.storage.source import Source

# Protocols 0 and 1 have no mark. They start with a container or with the name of a class.
_START = re.compile(rb"\x80[\2-\5]|\(*(\([dl]p\d+\n|[}\]]q[\0\1]|[ci][\w.]+\n\w+\n[pq(])")


def read_pickles(source: Source, opcodes: Opcodes) -> Rebuilt:
    """Several pickles in a row are a list."""
    with parsing(source.name, "its pickle"):
        cursor = opcodes.cursor(source, "pickles")
        pickles = [unpickle(cursor, opcodes)]
        while cursor.position < source.size:
            pickles.append(unpickle(cursor, opcodes))
        pickled = pickles[0] if len(pickles) == 1 else pickles
        return rebuild(pickled, Storages(source.name), opcodes, cursor.position - cursor.skipped)


def checkpoint_of(source: Source, rebuilt: Rebuilt, format: str, what: str) -> Checkpoint:
    root, omissions = rebuilt
    if not (omissions.weights or tensors_of(root)):
        raise NoArraysError(f"{source.name} is {what}, but no checkpoint: it holds no arrays")
    checkpoint = Checkpoint(
        root,
        format=format,
        name=source.name,
        stored_bytes=source.size,
        flat=is_flat(root),
        close=source.close,
    )
    return omissions.noted_in(checkpoint)


def recognises(source: Source, head: bytes) -> bool:
    return bool(_START.match(head))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    return checkpoint_of(source, read_pickles(source, Opcodes(blobs=True)), "pickle", "a pickle")
