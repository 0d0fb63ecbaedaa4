"""One file at a time: finding its tensors, writing its packed form, and getting it back."""

import hashlib
import os
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from itertools import pairwise

from hptio.checkpoint.dependencies import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import paths_by_tensor
from hptio.checkpoint.virtual_file import Envelope, VirtualFile
from hptio.compress.settings import Settings
from hptio.errors import CorruptError, FormatError, HptioError
from hptio.folders.multifile.parts import path_inside
from hptio.folders.names import unpacked
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.packed import Digest
from hptio.formats.common.reading import ReadOptions
from hptio.formats.common.sources import ExternalFile, ExternalLayout, external_files
from hptio.formats.hpt import nodes
from hptio.formats.hpt.index import OPAQUE, pack_envelope
from hptio.formats.hpt.writer import HptWriter
from hptio.formats.packing import Packing, find_packing
from hptio.formats.registry import HEAD_BYTES, HPT, ONNX
from hptio.runtime import _core
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, Location, Src, StorageOptions
from hptio.storage.prefetch import in_background
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import Source, open_path

_BLOCK_BYTES = 2 * MIB
# Much at once, since each step must win the interpreter's lock back.
_HASH_STEP_BYTES = 8 * MIB


class SkipFileError(Exception):
    """Leaves one file as it is, and lets the command go on. The message, if any, says why."""


class NullFile:
    """A file that discards what is written, for measuring and checking."""

    def write(self, data: memoryview) -> int:
        return len(data)


def _onnx_data_files(model: Source, folder: Folder) -> list[ExternalFile]:
    """The external data files that an ONNX model names, packed or not. Closes `model`."""
    with closing(model):
        if not HPT.recognises(model, model.read(0, HEAD_BYTES)):
            return external_files(ONNX.parse(model, ReadOptions()))
        with open_packed(Location(model, folder), LoadOptions(), lambda _: None) as packed:
            if not (packed.envelope and packed.envelope.is_opaque):
                return []
            return external_files(ONNX.parse(packed.envelope.original, ReadOptions()))


def _data_layouts(folder: Folder, name: str) -> Iterator[tuple[str, ExternalLayout]]:
    """If `name` is an ONNX model, the path in `folder` and the layout of each of its data files."""
    files = []
    if unpacked(name).lower().endswith(ONNX.suffix):
        with suppress(OSError, HptioError, ImportError):
            files = _onnx_data_files(folder.open(name), folder)
    for file in files:
        with suppress(HptioError):
            yield path_inside(folder, file.location, name), file.layout


def external_layouts(paths: Iterable[str]) -> dict[str, ExternalLayout]:
    """Where the tensors lie in the data files of the ONNX models among `paths`, by real path.

    Such a file has no header of its own. In a Hub cache, give the links, which have the suffixes.
    """
    layouts: dict[str, ExternalLayout] = {}
    for folder, name in map(os.path.split, paths):
        for data_file, layout in _data_layouts(LocalFolder(folder), name):
            layouts.setdefault(platform.resolve(platform.join(folder, data_file)), layout)
    return layouts


def remote_layouts(folder: Folder, paths: Iterable[str]) -> dict[str, ExternalLayout]:
    """`external_layouts` for a remote folder, by paths relative to it."""
    layouts: dict[str, ExternalLayout] = {}
    for subfolder, name in map(posixpath.split, paths):
        for data_file, layout in _data_layouts(folder.at(subfolder), name):
            layouts.setdefault(posixpath.join(subfolder, data_file), layout)
    return layouts


@contextmanager
def parse_original(source: Source, layout: ExternalLayout | None) -> Iterator[Packing | None]:
    """Find a file's tensors, or give None if it has nothing to pack. Closes `source` at the end."""
    with closing(source), ExitStack() as stack:
        if packing := find_packing(source, layout):
            stack.enter_context(packing.checkpoint)
        yield packing


def open_packing(
    path: str, layouts: Mapping[str, ExternalLayout]
) -> AbstractContextManager[Packing | None]:
    """`parse_original` for a local file of any name. `layouts` is from `external_layouts`."""
    return parse_original(open_path(path), layouts.get(platform.resolve(path)))


@contextmanager
def _background_sha256(
    source: Source, known: bytes | None, workers: Workers
) -> Iterator[Callable[[], bytes]]:
    """Start hashing a file on another thread, and give a function that waits for the digest."""
    stopped = threading.Event()

    def run() -> bytes:
        digest, scratch = hashlib.sha256(), Scratch()
        for start in range(0, source.size, _HASH_STEP_BYTES):
            if stopped.is_set():
                break
            size = min(_HASH_STEP_BYTES, source.size - start)
            with scratch.borrowed():
                digest.update(source.view(start, size, scratch))
        return digest.digest()

    if known or workers.threads == 1 or source.size < MIB:
        yield lambda: known or run()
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

    `mode` and `mtime` are the original's. `sha256` saves the hashing where it is known.
    """
    checkpoint, (rest, original) = packing.checkpoint, packing.assembled()
    paths, tensors = paths_by_tensor(checkpoint.root), [rest, *packing.regions.values()]
    others = paths.keys() - set(tensors)
    # An opaque file has no tree, so its original is parsed whenever it is opened. That gives the
    # tensors that are no plain ranges of bytes, and reports what the reader passes over.
    is_opaque = bool(checkpoint.notices or checkpoint.omitted) or any(t.nbytes for t in others)
    if not is_opaque:
        tensors += [tensor for tensor in paths if tensor in others]
    with _background_sha256(packing.source, sha256, workers) as wait_for_digest:
        writer = HptWriter(sink, workers, bases)
        numbers = writer.add(((tensor, settings) for tensor in tensors), paths)
        digest = wait_for_digest()
    envelope = pack_envelope(Envelope(original, digest, mode, mtime), numbers)
    if is_opaque:
        writer.finish(None, {}, requires=[OPAQUE], envelope=envelope)
    else:
        tree, header = nodes.pack_tree(checkpoint.root, numbers), checkpoint.safetensors_header
        writer.finish(tree, checkpoint.metadata, safetensors_header=header, envelope=envelope)
    return Digest(digest.hex(), is_packed=True), writer.needed_bases


@contextmanager
def open_envelope(
    location: Location, base: Src | None, storage_options: StorageOptions
) -> Iterator[Envelope]:
    """Open a packed file for its original. `base` stands in for the one that it records."""
    name = getattr(location.source, "name", "")
    path, options = os.path.abspath(name), LoadOptions(storage_options=storage_options)
    with open_packed(
        location, options, lambda file: base if os.path.abspath(file.name) == path else None
    ) as packed:
        if packed.envelope is None:
            raise FormatError(f"{name} is no longer a packed file; run the command again")
        yield packed.envelope


def decodes_to(original: VirtualFile, expected: Source, threads: int | None) -> bool:
    """Whether a packed file's original has the bytes of `expected`."""

    def compare(span: tuple[int, int], scratch: Scratch) -> bool:
        part = span[0], span[1] - span[0], scratch
        return _core.same_bytes(original.view(*part), expected.view(*part))

    with Workers(threads) as workers:
        spans = pairwise(original.cuts(_BLOCK_BYTES))
        return original.size == expected.size and all(workers.stream(compare, spans))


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
