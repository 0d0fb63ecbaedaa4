"""From an original to a packed file, and back."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import pairwise

from hptio import _core
from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.envelope import Envelope
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.compress.settings import Settings
from hptio.errors import CorruptError, FormatError
from hptio.folders.manifest import Digest
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.formats.packing import Packing
from hptio.packing.equal import equal_tensors
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.folder import LocalFolder, Location, Src, StorageOptions
from hptio.storage.prefetch import in_background
from hptio.storage.publish.file import Sink
from hptio.storage.source import Source, open_path

_BLOCK_BYTES = 2 * MIB
# Much at once, since each step must win the interpreter's lock back.
_HASHED_BYTES = 8 * MIB


@contextmanager
def _hashing(source: Source, workers: Workers) -> Iterator[Callable[[], bytes]]:
    """Give a function that waits for the SHA-256. It is serial, so it starts at once."""
    stopped = threading.Event()

    def run() -> bytes:
        digest, scratch = hashlib.sha256(), Scratch()
        for start in range(0, source.size, _HASHED_BYTES):
            if stopped.is_set():
                break
            with scratch.borrowed():
                digest.update(source.view(start, min(_HASHED_BYTES, source.size - start), scratch))
        return digest.digest()

    if workers.threads == 1 or source.size < MIB:
        yield run
        return
    future = in_background(run)
    try:
        yield future.result
    finally:
        stopped.set()
        future.exception()


def write_packed(
    packing: Packing,
    sink: Sink,
    workers: Workers,
    settings: Settings,
    mode: int,
    mtime: int,
    *,
    base: BaseLink | None = None,
    sha256: bytes | None = None,
) -> tuple[Digest, bool]:
    """Write a packed file. Returns its original's digest, and whether it needs `base`.

    `sha256` saves the hashing where it is known.
    """
    with (
        _hashing(packing.source, workers) if sha256 is None else nullcontext(lambda: sha256) as wait
    ):
        digest, shares = cache(wait), equal_tensors(packing.source, packing.regions, workers)

        def seal(original: Assembled) -> Envelope:
            return Envelope(original, digest(), mode, mtime)

        is_delta = packing.write(sink, workers, settings, seal, base=base, shares=shares)
        return Digest(digest().hex(), is_packed=True), is_delta


@contextmanager
def opened_original(
    path: str, home: str, base: Src | None, storage_options: StorageOptions
) -> Iterator[Envelope]:
    """The envelope of a local packed file that lies, or will lie, in the folder `home`."""
    place, options = (
        Location(open_path(path), LocalFolder(home)),
        LoadOptions(storage_options=storage_options),
    )
    own = os.path.abspath(path)
    with open_packed(
        place, options, lambda file: base if os.path.abspath(file.name) == own else None
    ) as packed:
        if packed.envelope is None:
            raise FormatError(f"{path} is no longer a packed file")
        yield packed.envelope


def gives_back(original: Assembled, source: Source, threads: int | None) -> bool:
    """Whether a packed file decodes to the bytes of `source`."""

    def compare(span: tuple[int, int], scratch: Scratch) -> bool:
        part = span[0], span[1] - span[0], scratch
        return _core.same_bytes(original.view(*part), source.view(*part))

    with Workers(threads) as workers:
        spans = pairwise(original.cuts(_BLOCK_BYTES))
        return original.size == source.size and all(workers.stream(compare, spans))


def write_original(envelope: Envelope, sink: Sink, workers: Workers) -> None:
    """Decode a packed file, and check the result against its SHA-256."""
    original, digest = envelope.original, hashlib.sha256()
    blocks = workers.stream(
        lambda span, scratch: original.view(span[0], span[1] - span[0], scratch),
        pairwise(original.cuts(_BLOCK_BYTES)),
    )
    with ThreadPoolExecutor(1, "hptio-hash") as hasher:
        for block in blocks:
            hashed = hasher.submit(digest.update, block)
            sink.write(block)
            hashed.result()
            workers.advance(len(block))
    if digest.digest() != envelope.sha256:
        raise CorruptError(
            f"{original.name} does not give the file that was packed: its SHA-256 differs. "
            "Restore it from another copy"
        )
