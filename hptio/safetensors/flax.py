"""The functions of `safetensors.flax`. They behave as those of `hptio.safetensors.numpy`."""

import numpy as np
from jax import Array

from hptio.safetensors.opening import Filename, load_bytes, safe_open
from hptio.safetensors.saving import Metadata, to_bytes, to_file

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(filename: Filename, *, backend: str = "mmap") -> dict[str, Array]:
    """Load the checkpoint `filename`, of any format. Either `backend` gives the same arrays.

    Example:
        >>> from hptio.safetensors.flax import load_file
        >>> hptio.save({"w": np.ones(2, np.float32)}, "model.npz")
        >>> load_file("model.npz")
        {'w': Array([1., 1.], dtype=float32)}
    """
    with safe_open(filename, "flax", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, Array]:
    """Load a checkpoint of any format from the bytes `data`.

    Example:
        >>> import jax.numpy as jnp
        >>> from hptio.safetensors.flax import load, save
        >>> load(save({"w": jnp.ones(2)}))
        {'w': Array([1., 1.], dtype=float32)}
    """
    return load_bytes(data, "flax")


def save_file(tensors: dict[str, Array], filename: Filename, metadata: Metadata = None) -> None:
    """Save `tensors` and `metadata` as safetensors, or as `.hpt` if `filename` ends so.

    Example:
        >>> import jax.numpy as jnp
        >>> from hptio.safetensors.flax import save_file
        >>> save_file({"w": jnp.ones(2)}, "model.hpt", {"step": "7"})
        >>> hptio.safetensors.safe_open("model.hpt", "flax").metadata()
        {'step': '7'}
    """
    to_file(_on_host(tensors), filename, metadata)


def save(tensors: dict[str, Array], metadata: Metadata = None) -> bytes:
    """Return the bytes of a safetensors file with these `tensors` and this `metadata`.

    Example:
        >>> import jax.numpy as jnp
        >>> from hptio.safetensors.flax import save
        >>> save({"w": jnp.ones(2)})[8:27]
        b'{"w":{"dtype":"F32"'
    """
    return to_bytes(_on_host(tensors), metadata)


def _on_host(tensors: dict[str, Array]) -> dict[str, Array]:
    return {name: np.asarray(array) for name, array in tensors.items()}
