"""A checkpoint's tensors, with as much of `safe_open`'s interface as the libraries use."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.filling import fill
from hptio.checkpoint.on_device import Decode
from hptio.checkpoint.reading import read_all
from hptio.devices.ring import is_linked
from hptio.errors import HptioError
from hptio.integrations.pretrained.read_ahead import ReadAhead, natural_order
from hptio.runtime.workers import Workers
from hptio.tensor.frameworks import export, from_bytes
from hptio.tensor.interop import torch_interop


class Failures:
    """The libraries turn our errors into vaguer ones, and might carry on without the weights."""

    def __init__(self) -> None:
        self._first: BaseException | None = None

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except (HptioError, OSError) as error:
            self._first = self._first or error
            raise

    @contextmanager
    def raised(self) -> Iterator[None]:
        """The first failure, in place of whatever came of it."""
        try:
            yield
        except Exception:
            if self._first is None:
                raise
        if self._first is not None:
            raise self._first


class Handle:
    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        metadata: Mapping[str, str],
        failures: Failures,
        device: Any = "cpu",
        decode: Decode = "auto",
    ) -> None:
        self._tensors, self._metadata, self._failures = tensors, metadata, failures
        self._device = None if device == "cpu" else device
        self.ahead = ReadAhead(tensors)
        self.decodes_on_device = decode == "device" and device != "cpu" and is_linked(device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.ahead.close()

    def keys(self) -> list[str]:
        return sorted(self._tensors, key=natural_order)

    offset_keys = keys

    def metadata(self) -> dict[str, str]:
        return {"format": "pt", **self._metadata}

    def _as_torch(self, tensor: StoredTensor, data: memoryview) -> Any:
        return from_bytes(data, tensor.dtype, tensor.shape, "torch", self._device)

    def _on_device(self, tensors: Iterable[StoredTensor]) -> dict[StoredTensor, Any]:
        made = {each: torch_interop.empty(each.dtype, each.shape, self._device) for each in tensors}
        fill(made.items(), Workers(), "device")
        return made

    def read(self, tensor: StoredTensor, index: Any = ...) -> Any:
        with self._failures.noted():
            if index is ... or (isinstance(index, slice) and index == slice(None)):
                if self.decodes_on_device:
                    return self._on_device([tensor])[tensor]
                return self._as_torch(tensor, self.ahead.take(tensor))
            return export(tensor.select(index), "torch", self._device)

    def get_tensor(self, name: str) -> Any:
        return self.read(self._tensors[name])

    def get_tensors(self) -> dict[str, Any]:
        if self.decodes_on_device:
            with self._failures.noted():
                made = self._on_device(dict.fromkeys(self._tensors.values()))
            return {name: made[each] for name, each in self._tensors.items()}
        if self._device is not None:
            return {name: self.get_tensor(name) for name in self.keys()}
        with self._failures.noted(), Workers() as workers:
            data = read_all(list(dict.fromkeys(self._tensors.values())), workers)
        return {name: self._as_torch(each, data[each]) for name, each in self._tensors.items()}

    def get_slice(self, name: str) -> "LazyTensor":
        return LazyTensor(self, self._tensors[name])


class LazyTensor:
    """Read by indexing. It describes itself both as safetensors' slices do and as torch does."""

    def __init__(self, handle: Handle, tensor: StoredTensor) -> None:
        self._handle, self._tensor, self.shape = handle, tensor, tensor.shape

    def __getitem__(self, index: Any) -> Any:
        return self._handle.read(self._tensor, index)

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return self._tensor.dtype.safetensors or str(self._tensor.dtype)

    @property
    def dtype(self) -> Any:
        return self._tensor.dtype.torch

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)
