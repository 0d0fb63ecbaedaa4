"""Compression settings and codecs, over buffers only."""

from hptio.compress.settings import Compress

__all__ = ["Compress"]
