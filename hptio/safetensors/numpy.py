"""The functions of `safetensors.numpy`, for checkpoints of any format."""

from hptio.safetensors.opening import Filename, load_bytes, safe_open
from hptio.safetensors.saving import Metadata, to_bytes, to_file
from hptio.tensor.dtype import Array

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(filename: Filename, *, backend: str = "mmap") -> dict[str, Array]:
    """Load a checkpoint of any format, in the order of its data.

    Args:
        filename: What `hptio.open` takes by name. `X.hpt` stands in for an absent `X`.
        backend: "mmap" or "pread". Either gives arrays with memory of their own.

    Raises:
        SafetensorError: If the file is damaged, or not a checkpoint.
        FileNotFoundError: If there is no such file.

    Example:
        >>> from hptio.safetensors.numpy import load_file
        >>> hptio.save({"w": np.ones(2, np.float32)}, "model.npz")
        >>> load_file("model.npz")
        {'w': array([1., 1.], dtype=float32)}
    """
    with safe_open(filename, "np", backend=backend) as file:
        return file.get_tensors()


def load(data: bytes) -> dict[str, Array]:
    """Load a checkpoint of any format from memory.

    Args:
        data: The content of a file.

    Raises:
        SafetensorError: If it is damaged, or not a checkpoint.

    Example:
        >>> from hptio.safetensors.numpy import load, save
        >>> load(save({"w": np.ones(2, np.float32)}))
        {'w': array([1., 1.], dtype=float32)}
    """
    return load_bytes(data, "np")


def save_file(tensor_dict: dict[str, Array], filename: Filename, metadata: Metadata = None) -> None:
    """Save as `.hpt` if that is the suffix, and otherwise as safetensors.

    Args:
        tensor_dict: Arrays by name, with any strides and byte order.
        filename: A path or a URL. The file is replaced whole or not at all.
        metadata: Strings by string, kept in the header.

    Raises:
        SafetensorError: If safetensors lacks a dtype, or the file cannot be written.

    Example:
        >>> from hptio.safetensors.numpy import save_file
        >>> save_file({"w": np.ones(2, np.float32)}, "model.hpt", {"step": "7"})
        >>> hptio.safetensors.safe_open("model.hpt", "np").metadata()
        {'step': '7'}
    """
    to_file(tensor_dict, filename, metadata)


def save(tensor_dict: dict[str, Array], metadata: Metadata = None) -> bytes:
    """The bytes of a safetensors file.

    Args:
        tensor_dict: Arrays by name, with any strides and byte order.
        metadata: Strings by string, kept in the header.

    Raises:
        SafetensorError: If safetensors lacks a dtype.

    Example:
        >>> from hptio.safetensors.numpy import save
        >>> save({"w": np.ones(2, np.float32)})[8:27]
        b'{"w":{"dtype":"F32"'
    """
    return to_bytes(tensor_dict, metadata)
