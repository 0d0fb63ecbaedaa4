"""Digests of a file: of all its bytes, or quickly of a few samples."""

import os
import stat
from collections.abc import Callable
from contextlib import closing, suppress

from hptio.storage.source import Source, open_path

_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES, _SAMPLES = 4096, 8


def sha256_of(source: Source, each_block: Callable[[bytes], object] = len) -> str:
    import hashlib

    digest = hashlib.sha256()
    for start in range(0, source.size, _BLOCK_BYTES):
        digest.update(block := source.read(start, _BLOCK_BYTES))
        each_block(block)
    return digest.hexdigest()


def file_sha256(open_file: Callable[[str], Source], path: str) -> str:
    """Hash the file that `open_file` gives for a path, and close it."""
    with closing(open_file(path)) as source:
        return sha256_of(source)


def fingerprint(source: Source) -> str:
    """Recognise a file after it has been moved or copied, by its size and samples of its bytes."""
    import hashlib

    span = max(0, source.size - _SAMPLE_BYTES)
    count = min(_SAMPLES, source.size // _SAMPLE_BYTES + 1)
    digest = hashlib.blake2b(str(source.size).encode(), digest_size=12)
    for number in range(count):
        digest.update(source.read(span * number // max(1, count - 1), _SAMPLE_BYTES))
    return digest.hexdigest()


def fingerprint_at(path: str) -> str | None:
    """The fingerprint of a file, or for any other entry what stands for one. None if absent."""
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISLNK(status.st_mode):
        return f"link to {os.readlink(path)}"
    if stat.S_ISREG(status.st_mode):
        with suppress(PermissionError), closing(open_path(path)) as source:
            return fingerprint(source)
    return f"{status.st_size} bytes"
