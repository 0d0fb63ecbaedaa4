"""A checkpoint's tensors, with as much of `safe_open`'s interface as the libraries use."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from hptio.checkpoint import StoredTensor
from hptio.devices.ring import with_index
from hptio.errors import HptioError
from hptio.folders.options import LoadOptions
from hptio.integrations.pretrained.read_ahead import ReadAhead, Tensors, natural_order
from hptio.schema.delivery import Loading
from hptio.tensor.frameworks import Decode, check_holds, export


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
        # The library's threads, which do the reading, have a current GPU of their own.
        self._device = None if device in (None, "cpu") else with_index(device)
        self._decode = decode
        self.ahead = ReadAhead(tensors, self._read)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.ahead.close()

    def keys(self) -> list[str]:
        return sorted(self._tensors, key=natural_order)

    offset_keys = keys

    def metadata(self) -> dict[str, str]:
        return {"format": "pt", **self._metadata}

    def _read(self, tensors: list[StoredTensor]) -> Tensors:
        loading = Loading(LoadOptions(framework="torch", device=self._device, decode=self._decode))
        for tensor in tensors:
            check_holds("torch", tensor.dtype, tensor.shape)
            loading.request(tensor)
        made: Tensors = loading.complete(lambda: {each: loading.tensor(each) for each in tensors})
        return made

    def read(self, tensor: StoredTensor, index: Any = ...) -> Any:
        with self._failures.noted():
            if index is ... or (isinstance(index, slice) and index == slice(None)):
                return self.ahead.take(tensor).detach()  # Each name gets an object of its own.
            return export(tensor.select(index), "torch", self._device)

    def get_tensor(self, name: str) -> Any:
        return self.read(self._tensors[name])

    def get_tensors(self) -> dict[str, Any]:
        with self._failures.noted():
            made = self._read(list(dict.fromkeys(self._tensors.values())))
        return {name: made[each].detach() for name, each in self._tensors.items()}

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
