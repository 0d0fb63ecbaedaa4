"""The drop-in's readers: `safe_open` with its slices, and `deserialize`."""

import operator
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
from safetensors import SafetensorError

from hptio.checkpoint.selection import Selection
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.gpu.ring import resolve_device
from hptio.runtime.lazy import require
from hptio.runtime.memory import Scratch
from hptio.safetensors.compat import FROM_NUMPY, as_safetensor_error, to_paddle
from hptio.safetensors.reader import Reader
from hptio.storage import platform
from hptio.tensor.frameworks import Framework, to_framework

Filename: TypeAlias = str | os.PathLike[str]

_FRAMEWORKS: dict[str, Framework] = {
    **dict.fromkeys(["pt", "torch", "pytorch"], "torch"),
    **dict.fromkeys(["np", "numpy"], "numpy"),
    **dict.fromkeys(["flax", "jax"], "jax"),
    **dict.fromkeys(FROM_NUMPY, "numpy"),
}
_LIBRARY_ERRORS = as_safetensor_error()
_OPEN_OPTIONS = LoadOptions(takes_slices=True)


def as_filename(filename: Filename) -> str:
    if not isinstance(name := os.fspath(filename), str):
        raise TypeError("filename must be a str or a path, not bytes")
    return name


def _checked_device(device: Any, framework: Framework) -> Any:
    """Check a `device` argument as the library does. Returns None for the CPU."""
    if device is None or str(device) == "cpu":
        return None
    if framework != "torch":
        raise SafetensorError(f"Device {device} is not supported for framework {framework}")
    if type(device) is int and device >= 0:
        return device
    try:
        checked = require("torch", "torch").device(device)
    except (RuntimeError, TypeError) as error:
        raise SafetensorError(f"device {device} is invalid") from error
    return resolve_device(checked)  # Other threads may do the reading.


def _open(src: str | bytes, framework: str, device: Any, backend: str) -> "OpenFile":
    """Check the arguments of `safe_open`, and open the file."""
    if framework not in _FRAMEWORKS:
        names = ", ".join(_FRAMEWORKS)
        raise SafetensorError(f"framework {framework} is invalid (expected one of: {names})")
    if backend not in ("mmap", "pread"):
        raise SafetensorError(f"backend {backend!r} is invalid (expected mmap or pread)")
    kind = _FRAMEWORKS[framework]
    convert = _to_jax if kind == "jax" else FROM_NUMPY.get(framework)
    if framework == "paddle":
        convert, device = partial(to_paddle, device=device), None
    device = _checked_device(device, kind)
    indexes_like_torch = kind == "torch" and backend == "mmap"
    options = LoadOptions(
        framework="torch" if kind == "torch" else "numpy",
        device=device,
        mmap=indexes_like_torch and device is None and platform.HAS_CHEAP_MAPPINGS,
    )
    with _LIBRARY_ERRORS:
        reader = Reader(open_checkpoint(src, _OPEN_OPTIONS), options)
    return OpenFile(reader, _LIBRARY_ERRORS, indexes_like_torch, convert)


def _to_jax(array: Any) -> Any:
    """Convert an array for JAX, which may narrow 64 bits: the library allows that, `load` not."""
    return require("jax", "jax").device_put(array)


@dataclass
class OpenFile:
    """An open file, which its slices keep open after `safe_open` ends, as in the library."""

    reader: Reader
    #: Surrounds each read, and deals with its errors.
    errors: AbstractContextManager[None]
    #: Whether the library would map the file, and leave indexing to torch.
    indexes_like_torch: bool
    convert: Callable[[Any], Any] | None = None

    def checked(self, name: str) -> str:
        """Return the name. Raises `SafetensorError` if the file has no such tensor."""
        if name not in self.reader.tensors:
            raise SafetensorError(f"File does not contain tensor {name}")
        return name

    def _converted(self, value: Any) -> Any:
        return self.convert(value) if self.convert else value

    def read_tensor(self, name: str) -> Any:
        with self.errors:
            return self._converted(self.reader.read(name))

    def read_tensors(self) -> dict[str, Any]:
        with self.errors:
            return {name: self._converted(each) for name, each in self.reader.read_all().items()}

    def read_slice(self, name: str, index: tuple[Any, ...]) -> Any:
        tensor, options = self.reader.tensors[name], self.reader.options
        everything = Selection.everything(tensor.shape)
        if everything.select(index) == everything.select(...):
            return self.read_tensor(name)
        with self.errors:
            part = tensor.select(index)
            return self._converted(to_framework(part, options.framework or "numpy", options.device))


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer)


def _check_stops(items: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    """Refuse a slice that ends beyond its axis, as the library does. NumPy would clip it."""
    axes = [item for item in items if item is not None]
    if ... in axes:
        at = axes.index(...)
        axes[at : at + 1] = [None] * (len(shape) - len(axes) + 1)
    for axis, (item, length) in enumerate(zip(axes, shape, strict=False)):
        if isinstance(item, slice) and (item.stop or 0) > length:
            raise IndexError(f"a slice ends at {item.stop}, beyond axis {axis} with size {length}")


class Slice:
    """A tensor that is read in part, by indexing."""

    def __init__(self, file: OpenFile, name: str) -> None:
        self._file, self._name, self._tensor = file, name, file.reader.tensors[name]

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        """The dtype as the header names it, such as "BF16"."""
        return self._tensor.dtype.safetensors or self._tensor.dtype.value

    def __getitem__(self, index: Any) -> Any:
        if index is ...:
            return self._file.read_tensor(self._name)
        items = index if isinstance(index, tuple) else (index,)
        if not self._file.indexes_like_torch:
            # To the library, an empty list is an empty range.
            items = tuple(slice(0) if type(item) is list and not item else item for item in items)
            with as_safetensor_error(IndexError, TypeError, ValueError):
                items = tuple(item if _is_basic(item) else operator.index(item) for item in items)
                Selection.everything(self._tensor.shape).select(items)
                _check_stops(items, self._tensor.shape)
            return self._file.read_slice(self._name, items)
        # torch judges the index, on a tensor that takes no memory.
        torch = require("torch", "torch")
        torch.empty((), dtype=torch.uint8, device="cpu").expand(self._tensor.shape)[index]
        if all(map(_is_basic, items)) and items.count(...) < 2:
            return self._file.read_slice(self._name, items)
        return self._file.read_tensor(self._name)[index]


class safe_open:
    """Open a checkpoint of any format as `safetensors.safe_open` does, with or without `with`.

    Args:
        filename: What `hptio.open` takes by name. `X.hpt` stands in for an absent `X`.
        framework: "pt", "np", "flax", "tf", "mlx" or "paddle", or another of the library's
            words for those.
        device: Where the tensors of torch or Paddle go.
        backend: With "mmap", torch's tensors on the host map a plain safetensors file
            copy-on-write. "pread" always gives memory of their own.

    Raises:
        SafetensorError: If an argument is invalid, or the file is damaged or not a checkpoint.
        FileNotFoundError: If there is no such file.

    Example:
        >>> hptio.save({"w": np.arange(6).reshape(2, 3)}, "model.safetensors")
        >>> _ = hptio.pack("model.safetensors")
        >>> with hptio.safetensors.safe_open("model.safetensors", "np") as file:
        ...     file.keys(), file.get_slice("w")[1, :2]
        (['w'], array([3, 4]))
    """

    def __init__(
        self, filename: Filename, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        self._opened: OpenFile | None = _open(as_filename(filename), framework, device, backend)

    @property
    def _file(self) -> OpenFile:
        if (file := self._opened) is None:
            raise SafetensorError("File is closed")
        return file

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened = None

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._file.reader.tensors)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their data."""
        return list(self._file.reader.by_offset)

    def metadata(self) -> dict[str, str] | None:
        """The header's metadata, or None if it has no entry for that."""
        return self._file.reader.metadata()

    def get_tensor(self, name: str) -> Any:
        """Read one tensor. Raises `SafetensorError` if it is absent or damaged."""
        file = self._file
        return file.read_tensor(file.checked(name))

    def get_tensors(self) -> dict[str, Any]:
        """All tensors, in the order of `offset_keys`."""
        return self._file.read_tensors()

    def get_slice(self, name: str) -> Slice:
        """A tensor whose parts are read by indexing it."""
        return Slice(self._file, self._file.checked(name))


def _open_bytes(data: bytes, framework: str, device: Any = None) -> OpenFile:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"data must be bytes, not {type(data).__name__}")
    return _open(data, framework, device, "pread")


def load_bytes(data: bytes, framework: str, device: Any = None) -> dict[str, Any]:
    """Read all tensors of a checkpoint in memory."""
    return _open_bytes(data, framework, device).read_tensors()


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Give each tensor of a checkpoint in memory as its name, and its shape, dtype and raw data.

    Args:
        bytes: The content of a file of any format.

    Raises:
        SafetensorError: If it is damaged, or not a checkpoint.

    Example:
        >>> from hptio.safetensors.numpy import save
        >>> hptio.safetensors.deserialize(save({"w": np.ones(1, np.uint8)}))
        [('w', {'shape': [1], 'dtype': 'U8', 'data': bytearray(b'\\x01')})]
    """
    file, found = _open_bytes(bytes, "np"), []
    for name, tensor in file.reader.tensors.items():
        with _LIBRARY_ERRORS:
            data = bytearray(tensor.nbytes)
            tensor.read_into(0, memoryview(data), Scratch())
        part = Slice(file, name)
        found.append((name, {"shape": part.get_shape(), "dtype": part.get_dtype(), "data": data}))
    return found
