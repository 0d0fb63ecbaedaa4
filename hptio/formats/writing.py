"""From tensors to a published file: all at once, or one at a time with `Writer`."""

import io
import os
import tempfile
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from types import TracebackType
from typing import Any, Self

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.compress import Compress
from hptio.errors import FormatError, HptioError, SchemaError, listing
from hptio.formats.content import Content, checked_metadata
from hptio.formats.hpt.writer import HptWriter
from hptio.formats.opening import weights_in
from hptio.formats.registry import HPT, Format, choose
from hptio.runtime.workers import Workers
from hptio.storage.folder import LocalFolder
from hptio.storage.sink import Dest, Sink, publish
from hptio.storage.source import FileSource
from hptio.tensor import Tensor
from hptio.tensor.frameworks import framework_of


def file_for(dest: Dest, format: Format) -> Dest:
    """`dest` itself, or the model file inside it if it is a folder."""
    if not isinstance(dest, str | os.PathLike):
        return dest
    path = os.fspath(dest)
    if "://" in path:
        raise FormatError(f"cannot write to {path!r}: expected a local path or a file object")
    if not (path.endswith("/") or os.path.isdir(path)):
        return path
    name = f"model{format.suffix}"
    if os.path.isdir(path) and (
        shards := [n for n in weights_in(LocalFolder(path)) if n.startswith(f"{name}.")]
    ):
        raise FormatError(
            listing(f"{path} holds a sharded checkpoint, which would hide the new one", shards)
        )
    return os.path.join(path, name)


def _publishing(dest: Dest, format: Format, durable: bool) -> AbstractContextManager[Sink]:
    file = file_for(dest, format)
    if isinstance(dest, str) and dest.endswith("/"):
        os.makedirs(dest, exist_ok=True)
    return publish(file, durable=durable)


def write(content: Content, dest: Dest, format: Format, workers: Workers, *, durable: bool) -> int:
    """Returns the size of the file."""
    with _publishing(dest, format, durable) as sink:
        format.write(content, sink, workers)
    return sink.position


class Writer:
    """Writes tensors one at a time, so that they need never be in memory together.

        with hptio.Writer("model.hpt") as writer:
            writer.add("wte.weight", tensor)

    The file appears on a clean exit. The options are those of `save`.
    """

    def __init__(
        self,
        dest: Dest,
        *,
        compress: Compress | str | None = None,
        format: str | None = None,
        metadata: Mapping[str, str] | None = None,
        durable: bool = True,
        threads: int | None = None,
        progress: bool = False,
    ) -> None:
        self._dest, self._durable, self._threads, self._progress = dest, durable, threads, progress
        self._format = choose(dest, format)
        self._compress = self._format.outermost(compress)
        self._metadata = checked_metadata(metadata)
        self._lock = threading.Lock()
        self._file: HptWriter | None = None

    def __enter__(self) -> Self:
        self._names: dict[str, None] = {}
        with ExitStack() as stack:
            self._sink = stack.enter_context(_publishing(self._dest, self._format, self._durable))
            self._workers = stack.enter_context(
                Workers(self._threads, "Saving" if self._progress else None)
            )
            sink = self._sink
            if self._format is not HPT:
                # Other formats start with their header, so the tensors wait in a temporary .hpt.
                self._spool = stack.enter_context(
                    tempfile.TemporaryFile(buffering=0, dir=sink.folder)
                )
                sink = Sink(self._spool)
            self._file = HptWriter(sink, self._workers)
            self._stack = stack.pop_all()
        return self

    def add(self, name: str, tensor: Any, compress: Compress | str | None = None) -> None:
        """Write a tensor. It may be changed or freed as soon as this returns, and is never tied."""
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {name!r}")
        self._format.outermost(compress)
        settings = self._compress.then(compress).settings
        stored = _as_stored(name, tensor)
        if self._format is not HPT:
            # A dry run without the data: a refusal at the exit would cost the whole file.
            empty = MemoryTensor(Tensor.frombuffer(b"", stored.dtype, (0,)), None)
            self._format.write(Content({name: empty}), Sink(io.BytesIO()), Workers(1))
        with self._lock:
            if self._file is None:
                raise HptioError("this Writer is not open, or an earlier write failed")
            if name in self._names:
                raise SchemaError(f"the tensor {name!r} has been added already")
            # Half a tensor cannot be taken back, so a failure here spoils the file for good.
            file, self._file = self._file, None
            file.add([(stored, settings)])
            self._file, self._names[str.__str__(name)] = file, None

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with self._lock:
            file, self._file = self._file, None
        if error is not None:
            self._stack.__exit__(kind, error, traceback)
            return
        with self._stack:
            if file is None:
                raise HptioError("a write failed, so nothing was saved")
            file.finish_flat(list(self._names), self._metadata)
            if self._format is not HPT:
                spooled = HPT.read(FileSource(self._spool, "the temporary file"), True)
                self._format.write(
                    Content(spooled._root, self._metadata), self._sink, self._workers
                )


def _as_stored(name: str, tensor: Any) -> StoredTensor:
    if isinstance(tensor, StoredTensor):
        return tensor
    try:
        if not (framework := framework_of(type(tensor))):
            raise TypeError(f"expected a tensor, found {type(tensor).__name__}")
        return MemoryTensor(tensor, framework)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"cannot save {name!r}: {error}") from error
