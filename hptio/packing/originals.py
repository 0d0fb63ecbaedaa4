"""From an original to a packed file, and back."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from itertools import pairwise

from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.envelope import Envelope
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import paths_by_tensor
from hptio.compress.settings import Settings
from hptio.errors import CorruptError, FormatError
from hptio.folders.manifest import Digest
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.formats.hpt import nodes
from hptio.formats.hpt.envelope import OPAQUE, pack_envelope
from hptio.formats.hpt.writer import HptWriter
from hptio.formats.packing import Packing
from hptio.runtime import _core
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.folder import Location, Src, StorageOptions
from hptio.storage.prefetch import in_background
from hptio.storage.publish.file import Sink
from hptio.storage.source import Source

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
    bases: Sequence[BaseLink] = (),
    sha256: bytes | None = None,
) -> tuple[Digest, list[BaseLink]]:
    """Write a packed file. Returns its original's digest, and those of `bases` that it needs.

    `sha256` saves the hashing where it is known.
    """
    checkpoint, (rest, original) = packing.checkpoint, packing.assembled()
    paths, tensors = paths_by_tensor(checkpoint.root), [rest, *packing.regions.values()]
    others = paths.keys() - set(tensors)
    # What the reader passed over must be reported whenever the packed file is opened.
    is_opaque = bool(checkpoint.notices or checkpoint.omitted) or any(t.nbytes for t in others)
    if not is_opaque:
        tensors += [tensor for tensor in paths if tensor in others]
    with (
        _hashing(packing.source, workers) if sha256 is None else nullcontext(lambda: sha256) as wait
    ):
        writer = HptWriter(sink, workers, bases)
        numbers = writer.add(((tensor, settings) for tensor in tensors), paths)
        digest = wait()
    envelope = pack_envelope(Envelope(original, digest, mode, mtime), numbers)
    if is_opaque:
        writer.finish(None, {}, requires=[OPAQUE], envelope=envelope)
    else:
        tree, header = nodes.pack_tree(checkpoint.root, numbers), checkpoint.safetensors_header
        writer.finish(tree, checkpoint.metadata, safetensors_header=header, envelope=envelope)
    return Digest(digest.hex(), is_packed=True), writer.needed_bases


@contextmanager
def opened_original(
    place: Location, base: Src | None, storage_options: StorageOptions
) -> Iterator[Envelope]:
    """The envelope of a packed file, given with the folder where it lies or will lie."""
    options, name = LoadOptions(storage_options=storage_options), getattr(place.source, "name", "")
    own = os.path.abspath(name)
    with open_packed(
        place, options, lambda file: base if os.path.abspath(file.name) == own else None
    ) as packed:
        if packed.envelope is None:
            raise FormatError(f"{name} is no longer a packed file")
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
