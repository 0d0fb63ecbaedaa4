"""A drop-in for the safetensors library, and flat tensor names to nested dataclasses and back.

`SafetensorError` is the library's own class, so a handler for either catches the errors of both.
"""

from safetensors import SafetensorError

from hptio.safetensors.opening import safe_open

__all__ = ["SafetensorError", "safe_open"]
