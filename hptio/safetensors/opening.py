"""`safe_open`, and the slices that it gives."""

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
from hptio.gpu.ring import with_index
from hptio.runtime.extras import require
from hptio.runtime.scratch import Scratch
from hptio.safetensors.errors import as_safetensor_error
from hptio.safetensors.frameworks import OTHERS, to_paddle
from hptio.safetensors.reader import Reader
from hptio.tensor.frameworks import Framework, export

Filename: TypeAlias = str | os.PathLike[str]

_FRAMEWORKS: dict[str, Framework] = {
    **dict.fromkeys(["pt", "torch", "pytorch"], "torch"),
    **dict.fromkeys(["np", "numpy"], "numpy"),
    **dict.fromkeys(["flax", "jax"], "jax"),
    **dict.fromkeys(OTHERS, "numpy"),
}
_TRANSLATING, _OPENING = as_safetensor_error(), LoadOptions(takes_slices=True)


def as_name(filename: Filename) -> str:
    if not isinstance(name := os.fspath(filename), str):
        raise TypeError("filename must be a str or a path, not bytes")
    return name


def _checked_device(device: Any, framework: Framework) -> Any:
    """None for the host."""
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
    return with_index(checked)  # Other threads may do the reading.


def _open(src: str | bytes, framework: str, device: Any, backend: str) -> "File":
    if framework not in _FRAMEWORKS:
        names = ", ".join(_FRAMEWORKS)
        raise SafetensorError(f"framework {framework} is invalid (expected one of: {names})")
    if backend not in ("mmap", "pread"):
        raise SafetensorError(f"backend {backend!r} is invalid (expected mmap or pread)")
    kind = _FRAMEWORKS[framework]
    convert = _to_jax if kind == "jax" else OTHERS.get(framework)
    if framework == "paddle":
        convert, device = partial(to_paddle, device=device), None
    device = _checked_device(device, kind)
    is_torchs = kind == "torch" and backend == "mmap"
    options = LoadOptions(
        framework="torch" if kind == "torch" else "numpy",
        device=device,
        mmap=is_torchs and device is None,
    )
    with _TRANSLATING:
        reader = Reader(open_checkpoint(src, _OPENING), options)
    return File(reader, _TRANSLATING, is_torchs, convert)


def _to_jax(array: Any) -> Any:
    """Unlike hptio.load, the library lets JAX narrow what has 64 bits."""
    return require("jax", "jax").device_put(array)


@dataclass
class File:
    """An open file, which its slices keep open after `safe_open` ends, as in the library."""

    reader: Reader
    #: Surrounds each read, and deals with its errors.
    errors: AbstractContextManager[None]
    #: Whether the library would map the file, and leave indexing to torch.
    is_torchs: bool
    convert: Callable[[Any], Any] | None = None

    def checked(self, name: str) -> str:
        if name not in self.reader.tensors:
            raise SafetensorError(f"File does not contain tensor {name}")
        return name

    def _delivered(self, value: Any) -> Any:
        return self.convert(value) if self.convert else value

    def whole(self, name: str) -> Any:
        with self.errors:
            return self._delivered(self.reader.read(name))

    def everything(self) -> dict[str, Any]:
        with self.errors:
            return {name: self._delivered(each) for name, each in self.reader.read_all().items()}

    def part(self, name: str, index: tuple[Any, ...]) -> Any:
        tensor, options = self.reader.tensors[name], self.reader.options
        everything = Selection.everything(tensor.shape)
        if everything.select(index) == everything.select(...):
            return self.whole(name)
        with self.errors:
            part = tensor.select(index)
            return self._delivered(export(part, options.framework or "numpy", options.device))


def _is_basic(item: Any) -> bool:
    return item is None or item is ... or type(item) in (int, slice) or isinstance(item, np.integer)


def _check_stops(items: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    """The library refuses a slice that ends beyond its axis, where NumPy would cut it short."""
    axes = [item for item in items if item is not None]
    if ... in axes:
        at = axes.index(...)
        axes[at : at + 1] = [None] * (len(shape) - len(axes) + 1)
    for axis, (item, length) in enumerate(zip(axes, shape, strict=False)):
        if isinstance(item, slice) and (item.stop or 0) > length:
            raise IndexError(f"a slice ends at {item.stop}, beyond axis {axis} with size {length}")


class Slice:
    """A tensor that is read in part, by indexing."""

    def __init__(self, file: File, name: str) -> None:
        self._file, self._name, self._tensor = file, name, file.reader.tensors[name]

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def get_dtype(self) -> str:
        """The header's word for it, such as "BF16"."""
        return self._tensor.dtype.safetensors or self._tensor.dtype.value

    def __getitem__(self, index: Any) -> Any:
        if index is ...:
            return self._file.whole(self._name)
        items = index if isinstance(index, tuple) else (index,)
        if not self._file.is_torchs:
            # To the library, an empty list is an empty range.
            items = tuple(slice(0) if type(item) is list and not item else item for item in items)
            with as_safetensor_error(IndexError, TypeError, ValueError):
                items = tuple(item if _is_basic(item) else operator.index(item) for item in items)
                Selection.everything(self._tensor.shape).select(items)
                _check_stops(items, self._tensor.shape)
            return self._file.part(self._name, items)
        # torch judges the index, on a tensor that takes no memory.
        torch = require("torch", "torch")
        torch.empty((), dtype=torch.uint8, device="cpu").expand(self._tensor.shape)[index]
        if all(map(_is_basic, items)) and items.count(...) < 2:
            return self._file.part(self._name, items)
        return self._file.whole(self._name)[index]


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
        SafetensorError: If an argument is invalid, or the file is damaged or no checkpoint.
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
        self._opened: File | None = _open(as_name(filename), framework, device, backend)

    @property
    def _file(self) -> File:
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
        """None if the header has no entry for it."""
        return self._file.reader.metadata()

    def get_tensor(self, name: str) -> Any:
        """Raises `SafetensorError` if the tensor is absent or damaged."""
        file = self._file
        return file.whole(file.checked(name))

    def get_tensors(self) -> dict[str, Any]:
        """All tensors, in the order of `offset_keys`."""
        return self._file.everything()

    def get_slice(self, name: str) -> Slice:
        """Nothing is read until the result is indexed."""
        return Slice(self._file, self._file.checked(name))


def _of_bytes(data: bytes, framework: str, device: Any = None) -> File:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise TypeError(f"data must be bytes, not {type(data).__name__}")
    return _open(data, framework, device, "pread")


def load_bytes(data: bytes, framework: str, device: Any = None) -> dict[str, Any]:
    return _of_bytes(data, framework, device).everything()


def deserialize(bytes: bytes) -> list[tuple[str, dict[str, Any]]]:
    """Give each tensor of a checkpoint in memory as its name, and its shape, dtype and raw data.

    Args:
        bytes: The content of a file of any format.

    Raises:
        SafetensorError: If it is damaged or no checkpoint.

    Example:
        >>> from hptio.safetensors.numpy import save
        >>> hptio.safetensors.deserialize(save({"w": np.ones(1, np.uint8)}))
        [('w', {'shape': [1], 'dtype': 'U8', 'data': bytearray(b'\\x01')})]
    """
    file, found = _of_bytes(bytes, "np"), []
    for name, tensor in file.reader.tensors.items():
        with _TRANSLATING:
            tensor.read_into(0, memoryview(data := bytearray(tensor.nbytes)), Scratch())
        part = Slice(file, name)
        found.append((name, {"shape": part.get_shape(), "dtype": part.get_dtype(), "data": data}))
    return found
