"""The `safe_open` that libraries get during `from_pretrained`. It keeps ties and errors."""

import re
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.errors import HptioError
from hptio.folders.options import LoadOptions
from hptio.gpu.ring import resolve_device
from hptio.safetensors.opening import OpenFile, Slice, safe_open
from hptio.safetensors.reader import Reader
from hptio.tensor.frameworks import Decode


def _natural_order(name: str) -> list[tuple[bool, int, str]]:
    """A sort key that puts layer 2 before layer 10, which is how transformers asks."""
    parts = name.split(".")
    return [(True, 0, p) if re.search(r"[^0-9]", p) else (False, len(p), p) for p in parts]


class FirstError:
    """Records the first error of a read, since the libraries hide it or go on without weights."""

    def __init__(self) -> None:
        self._first: BaseException | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, HptioError | OSError):
            self._first = self._first or error

    @contextmanager
    def reraise(self) -> Iterator[None]:
        """Raise the recorded error at the end, in place of whatever the library made of it."""
        try:
            yield
        except Exception:
            if self._first is None:
                raise
        if self._first is not None:
            raise self._first


class _TiedFile(OpenFile):
    """Reads a tensor with several names once, and gives each name an object of its own."""

    def __init__(
        self, checkpoint: Checkpoint, options: LoadOptions, first_error: FirstError
    ) -> None:
        firsts: dict[StoredTensor, str] = {}
        self._first_name = {name: firsts.setdefault(t, name) for name, t in checkpoint.items()}
        checkpoint.names_by_offset = list(firsts.values())
        super().__init__(
            Reader(checkpoint, options, background=True), first_error, indexes_like_torch=True
        )
        uses = Counter(self._first_name.values())
        self.tied: dict[str, Any] = {name: None for name in uses if uses[name] > 1}
        self._lock = threading.Lock()

    def read_tensor(self, name: str) -> Any:
        tied = self.tied
        if (first := self._first_name[name]) not in tied:
            return super().read_tensor(first)
        with self._lock:
            if tied[first] is None:
                tied[first] = super().read_tensor(first)
            return tied[first].detach()

    def read_tensors(self) -> dict[str, Any]:
        tensors = super().read_tensors()
        return {name: tensors[first].detach() for name, first in self._first_name.items()}


class TensorFile(safe_open):
    """A `safe_open` over tensors that are open already. It reads ahead as the library works."""

    _opened: _TiedFile

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        metadata: Mapping[str, str],
        first_error: FirstError,
        device: Any = "cpu",
        decode: Decode = "auto",
    ) -> None:
        root = {name: tensors[name] for name in sorted(tensors, key=_natural_order)}
        checkpoint = Checkpoint(root, format="", name="", metadata={"format": "pt", **metadata})
        # The library's threads, which do the reading, have a current GPU of their own.
        device = None if device in (None, "cpu") else resolve_device(device)
        options = LoadOptions(framework="torch", device=device, decode=decode)
        self._opened = _TiedFile(checkpoint, options, first_error)
        self.reader = self._opened.reader

    def __exit__(self, *exception: object) -> None:
        self._opened.tied = {}
        self.reader.stop()

    def keys(self) -> list[str]:
        return list(self.reader.tensors)

    offset_keys = keys

    def get_slice(self, name: str) -> Slice:
        return LazySlice(self._opened, self._opened.checked(name))


class LazySlice(Slice):
    """A slice that also has the `shape` and the `dtype` of a torch tensor."""

    def __init__(self, file: OpenFile, name: str) -> None:
        super().__init__(file, name)
        tensor = file.reader.tensors[name]
        self.shape, self._dtype = tensor.shape, tensor.dtype

    @property
    def dtype(self) -> Any:
        return self._dtype.torch

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)
