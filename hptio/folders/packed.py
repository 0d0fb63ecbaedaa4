"""`X.hpt` stands for a file `X` that has been packed, wherever that is named and absent."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.envelope import Envelope
from hptio.errors import CorruptError
from hptio.formats.registry import HPT
from hptio.storage import platform
from hptio.storage.folder import Location, Src, StorageOptions, locate
from hptio.storage.stored import exists

T = TypeVar("T")


def packed_name(name: str) -> str:
    return name + HPT.suffix


def original_name(name: str) -> str:
    return name.removesuffix(HPT.suffix)


def envelope_of(packed: Checkpoint, sha256: str) -> Envelope:
    """The envelope of a packed file that is named for its original's SHA-256."""
    if packed.envelope is None or packed.envelope.sha256.hex() != sha256:
        raise CorruptError(f"{packed.name} holds another file than its name says")
    return packed.envelope


def either(use: Callable[[str], T], name: str, other: str) -> T:
    """If both are absent, the error is about the first."""
    try:
        return use(name)
    except FileNotFoundError:
        with suppress(FileNotFoundError, PermissionError):
            return use(other)
        raise


def or_packed(use: Callable[[str], T], name: str) -> T:
    return use(name) if name.endswith(HPT.suffix) else either(use, name, packed_name(name))


def locate_packed(src: Src, storage_options: StorageOptions) -> Location:
    if not isinstance(src, str | os.PathLike):
        return locate(src, storage_options)
    use = partial(locate, storage_options=storage_options)
    if os.path.islink(src) and not exists(src):
        # A link from elsewhere outlives the packing of its file.
        with suppress(FileNotFoundError):
            return use(packed_name(platform.resolve(src)))
    return or_packed(use, os.fspath(src))
