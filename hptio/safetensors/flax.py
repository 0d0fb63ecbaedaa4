"""The functions of `safetensors.flax`, for checkpoints of any format."""

import numpy as np
from jax import Array

from hptio.safetensors.opening import Filename, load_bytes, safe_open
from hptio.safetensors.saving import Metadata, to_bytes, to_file

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(filename: Filename, *, backend: str = "mmap") -> dict[str, Array]:
    """Load a checkpoint of any format, in the order of its data.

    Args:
        filename: What `hptio.open` takes by name. `X.hpt` stands in for an absent `X`.
        backend: "mmap" or "pread". Either gives arrays with memory of their own.

    Raises:
        SafetensorError: If the file is damaged or no checkpoint.
        FileNotFoundError: If there is no such file.

    Example:
        >>> from hptio.safetensors.flax import load_file
        >>> hptio.save({"w": np.ones(2, np.float32)}, "model.npz")
        >>> load_file("model.npz")
        {'w': Array([1., 1.], dtype=float32)}
    """
    with safe_open(filename, "flax", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, Array]:
    """Load a checkpoint of any format from memory.

    Args:
        data: The content of a file.

    Raises:
        SafetensorError: If it is damaged or no checkpoint.

    Example:
        >>> import jax.numpy as jnp
        >>> from hptio.safetensors.flax import load, save
        >>> load(save({"w": jnp.ones(2)}))
        {'w': Array([1., 1.], dtype=float32)}
    """
    return load_bytes(data, "flax")


def save_file(tensors: dict[str, Array], filename: Filename, metadata: Metadata = None) -> None:
    """Save as `.hpt` if that is the suffix, and otherwise as safetensors.

    Args:
        tensors: Arrays by name.
        filename: A path or a URL. The file is replaced whole or not at all.
        metadata: Strings by string, kept in the header.

    Raises:
        SafetensorError: If safetensors lacks a dtype, or the file cannot be written.

    Example:
        >>> import jax.numpy as jnp
        >>> from hptio.safetensors.flax import save_file
        >>> save_file({"w": jnp.ones(2)}, "model.hpt", {"step": "7"})
        >>> hptio.safetensors.safe_open("model.hpt", "flax").metadata()
        {'step': '7'}
    """
    to_file(_on_host(tensors), filename, metadata)


def save(tensors: dict[str, Array], metadata: Metadata = None) -> bytes:
    """The bytes of a safetensors file.

    Args:
        tensors: Arrays by name.
        metadata: Strings by string, kept in the header.

    Raises:
        SafetensorError: If safetensors lacks a dtype.

    Example:
        >>> import jax.numpy as jnp
        >>> from hptio.safetensors.flax import save
        >>> save({"w": jnp.ones(2)})[8:27]
        b'{"w":{"dtype":"F32"'
    """
    return to_bytes(_on_host(tensors), metadata)


def _on_host(tensors: dict[str, Array]) -> dict[str, Array]:
    return {name: np.asarray(array) for name, array in tensors.items()}
