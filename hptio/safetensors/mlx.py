"""The functions of `safetensors.mlx`. They behave as those of `hptio.safetensors.numpy`."""

from typing import Any

from hptio.safetensors.compat import from_mlx
from hptio.safetensors.opening import Filename, load_bytes, safe_open
from hptio.safetensors.saving import Metadata, to_bytes, to_file

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(filename: Filename, *, backend: str = "mmap") -> dict[str, Any]:
    """Load a checkpoint of any format, in the order of its data."""
    with safe_open(filename, "mlx", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, Any]:
    """Load a checkpoint of any format from memory."""
    return load_bytes(data, "mlx")


def save_file(tensors: dict[str, Any], filename: Filename, metadata: Metadata = None) -> None:
    """Save as `.hpt` if that is the suffix, and otherwise as safetensors."""
    to_file({name: from_mlx(each) for name, each in tensors.items()}, filename, metadata)


def save(tensors: dict[str, Any], metadata: Metadata = None) -> bytes:
    """The bytes of a safetensors file."""
    return to_bytes({name: from_mlx(each) for name, each in tensors.items()}, metadata)
