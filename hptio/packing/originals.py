"""Reading the original out of a packed file, and hashing one."""

import hashlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import NamedTuple

from hptio import _core
from hptio.checkpoint import Checkpoint
from hptio.checkpoint.envelope import Envelope
from hptio.checkpoint.ranges import MIB
from hptio.errors import CorruptError, FormatError, HptioError, warn
from hptio.folders.components import unpacked
from hptio.folders.opening import open_packed
from hptio.folders.options import CommonOptions, LoadOptions
from hptio.folders.packed import original_name
from hptio.formats.registry import HEAD_BYTES, HPT
from hptio.packing.bases import Bases
from hptio.packing.tree import FileTree, is_in_version_control
from hptio.runtime.scratch import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.folder import LocalFolder, Location, Src, StorageOptions
from hptio.storage.prefetch import in_background
from hptio.storage.source import Source, open_path

_BLOCK_BYTES = 2 * MIB
# Much at once, since each step must win the interpreter's lock back.
_HASHED_BYTES = 8 * MIB


class Packed(NamedTuple):
    checkpoint: Checkpoint
    envelope: Envelope

    def needs(self) -> set[Hashable]:
        """The addresses of the other files that have been opened for it."""
        return {file.address for file in self.checkpoint.lineage.base_files}

    def blocks(self, workers: Workers) -> Iterator[memoryview]:
        """The original, in order. Each block is valid until the next."""
        original = self.envelope.original
        return workers.stream(
            lambda span, scratch: original.view(span[0], span[1] - span[0], scratch),
            pairwise(original.cuts(_BLOCK_BYTES)),
        )

    def gives(self, source: Source, threads: int | None) -> bool:
        """Whether it decodes to the bytes of a file, and would without that file."""
        original = self.envelope.original

        def compare(span: tuple[int, int], scratch: Scratch) -> bool:
            part = span[0], span[1] - span[0], scratch
            return _core.same_bytes(original.view(*part), source.view(*part))

        with Workers(threads) as workers:
            return (
                original.size == source.size
                and all(workers.stream(compare, pairwise(original.cuts(_BLOCK_BYTES))))
                and source.address not in self.needs()
            )


def open_if_packed(
    tree: FileTree, path: str, bases: Bases, storage_options: StorageOptions, stack: ExitStack
) -> Packed | None:
    """It stays open as long as `stack`."""
    if not path.endswith(HPT.suffix) or is_in_version_control(path):
        return None

    def given(file: Source) -> Src | None:
        return bases.of(os.path.relpath(file.name, tree.root or "."))

    source = open_path(where := tree.path(path))
    if not HPT.recognises(source, source.read(0, HEAD_BYTES)):
        source.close()
        return None
    place = Location(source, LocalFolder(os.path.dirname(where)))
    checkpoint = open_packed(place, LoadOptions(storage_options=storage_options), given)
    if checkpoint.envelope is None:
        checkpoint.close()
        return None
    return Packed(stack.enter_context(checkpoint), checkpoint.envelope)


class Found(NamedTuple):
    """In a tree, by path."""

    packed: dict[str, Packed]
    #: Files that are named as packed ones, and do not open.
    damaged: dict[str, HptioError]
    #: The SHA-256 of the files that `pack` copied. Such a one is not to be unpacked.
    copied: dict[str, bytes]


def find_packed(tree: FileTree, options: CommonOptions, stack: ExitStack) -> Found:
    bases, packed, unreadable = Bases(tree, options), {}, {}
    for path in tree.files:
        try:
            if found := open_if_packed(tree, path, bases, options.storage_options, stack):
                packed[path] = found
        except (CorruptError, FormatError) as error:
            unreadable[path] = error
    listed = {
        os.path.normpath(os.path.join(os.path.dirname(path), name)): digest
        for path, each in packed.items()
        for name, digest in each.envelope.copied.items()
    }
    copied = {
        path: digest
        for path, digest in listed.items()
        if tree.folders and path.split("/")[0] not in ("", "..")
    }
    result = Found({path: packed[path] for path in packed if path not in copied}, {}, copied)
    for path in result.packed:
        if os.path.basename(original_name(path)) in ("", ".", ".."):
            raise FormatError(f"{path!r} is packed, but leaves no name for its original; rename it")
    for path in sorted(unreadable.keys() - copied.keys()):
        if unpacked(path) != path or not tree.folders:
            result.damaged[path] = unreadable[path]
        else:
            warn(f"{path} is left as it is: {unreadable[path]}")
    return result


@contextmanager
def hashing(source: Source, workers: Workers, pretend: bool) -> Iterator[Callable[[], bytes]]:
    """Gives a function that waits for the SHA-256. It is serial, so it starts at once."""
    stopped = threading.Event()

    def run() -> bytes:
        digest, scratch = hashlib.sha256(), Scratch()
        for start in range(0, 0 if pretend else source.size, _HASHED_BYTES):
            if stopped.is_set():
                break
            with scratch.borrowed():
                digest.update(source.view(start, min(_HASHED_BYTES, source.size - start), scratch))
        return digest.digest()

    if workers.threads == 1:
        yield run
        return
    future = in_background(run)
    try:
        yield future.result
    finally:
        stopped.set()
        future.exception()
