"""Freeing large files without keeping Ctrl-C waiting."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from hptio.runtime.interrupts import uninterrupted
from hptio.storage import platform
from hptio.storage.stored import stored_at

_LARGE_BYTES = 64 << 20
_MOST_PINNED = 64


@contextmanager
def freeing() -> Iterator[Callable[[str], None]]:
    """Gives a function to call on files that are about to go.

    Freeing a file takes up to a second a gigabyte, in the call that drops the last reference. So
    large ones are held open until the exit, and closed by a thread that Ctrl-C does not wait for.
    """
    pinned: list[int] = []

    def pin(path: str) -> None:
        if not platform.MOVES_OPEN_FILES or stored_at(path):  # Only a link goes.
            return
        with suppress(OSError):
            status = os.stat(path)
            if (
                len(pinned) < _MOST_PINNED
                and status.st_size >= _LARGE_BYTES
                and status.st_nlink < 2
            ):
                pinned.append(os.open(path, os.O_RDONLY))

    def close() -> None:
        for descriptor in pinned:
            os.close(descriptor)

    try:
        yield pin
    finally:
        if pinned:
            closer = threading.Thread(target=close, name="hptio-free", daemon=True)
            try:
                with uninterrupted():
                    closer.start()
            except RuntimeError:  # The interpreter is exiting.
                close()
            else:
                if not isinstance(sys.exception(), KeyboardInterrupt):
                    closer.join()
