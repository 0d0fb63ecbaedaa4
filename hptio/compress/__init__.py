"""Compression settings, and the codecs that encode and decode buffers."""

from hptio.compress.settings import Compress

__all__ = ["Compress"]
