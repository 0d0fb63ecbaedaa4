"""Everything that `from_safetensors` and `load_into` take as their source."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.compress.settings import Inherited
from hptio.errors import FormatError
from hptio.folders.index import read_json
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.formats.safetensors.header import DTYPES
from hptio.runtime.scratch import Scratch
from hptio.schema.encode import Encoder
from hptio.schema.values import MismatchError


class _HandleTensor(StoredTensor):
    """A tensor of an open `safetensors.safe_open` handle."""

    __slots__ = ("_handle", "_name")

    def __init__(self, handle: Any, name: str) -> None:
        self._handle, self._name = handle, name
        part = handle.get_slice(name)
        self.dtype, self.shape, self.framework = (
            DTYPES[part.get_dtype()],
            tuple(part.get_shape()),
            None,
        )
        self.nbytes = self.dtype.nbytes(self.shape)

    @property
    def granule(self) -> int:
        return self.nbytes

    def read_into(self, start: int, out: memoryview, scratch: Scratch) -> None:
        if self.dtype.kind == "float":
            _ = self.dtype.numpy  # A NumPy handle knows bfloat16 only once ml_dtypes is imported.
        MemoryTensor(self._handle.get_tensor(self._name), None).read_into(start, out, scratch)


def _is_handle(src: Any) -> bool:
    library = sys.modules.get("safetensors")
    return library is not None and isinstance(src, library.safe_open)


def open_source(src: Any, options: LoadOptions) -> AbstractContextManager[Checkpoint]:
    if isinstance(src, Checkpoint):
        return nullcontext(src)
    if isinstance(src, Mapping):
        return Checkpoint(Encoder().encode(src, Inherited()), format="dict", name="the dict")
    if _is_handle(src):
        names = src.keys()
        return Checkpoint(
            {name: _HandleTensor(src, name) for name in names},
            format="safetensors",
            name="the handle",
            metadata=src.metadata() or {},
        )
    return open_checkpoint(src, options)


def read_config(checkpoint: Checkpoint) -> Mapping[str, Any]:
    try:
        if checkpoint.folder is None:
            raise FileNotFoundError
        source = checkpoint.folder.open("config.json")
    except FileNotFoundError:
        raise MismatchError("there is no config.json beside the weights; pass config=") from None
    with closing(source):
        config = read_json(source)
    if not isinstance(config, dict):
        raise FormatError(f"{source.name}: expected a JSON object, found {type(config).__name__}")
    return config
