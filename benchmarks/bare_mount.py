"""Serves one file from memory through mfusepy, to show what FUSE allows a server in Python.

Usage: python -m benchmarks.bare_mount FILE FOLDER
"""

import ctypes
import stat
import sys
from pathlib import Path
from typing import Any

import mfusepy

DATA = Path(sys.argv[1]).read_bytes()
ADDRESS = ctypes.cast(DATA, ctypes.c_void_p).value


class _Operations:
    use_ns = True

    def getattr(self, path: str, fh: int | None = None) -> dict[str, int]:
        kind = stat.S_IFDIR if path == "/" else stat.S_IFREG
        return {"st_mode": kind | 0o555, "st_nlink": 1, "st_size": len(DATA)}

    def read(self, *arguments: object) -> None:
        """Its presence makes mfusepy register `_Server.read`."""


class _Server(mfusepy.FUSE):
    def read(self, path: bytes, buffer: Any, size: int, offset: int, info: Any) -> int:
        size = max(0, min(size, len(DATA) - offset))
        ctypes.memmove(buffer, ADDRESS + offset, size)
        return size


_Server(
    _Operations(), sys.argv[2], foreground=True, ro=True, kernel_cache=True, attr_timeout=86_400
)
