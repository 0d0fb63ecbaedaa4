"""`Writer`, which saves a checkpoint one tensor at a time."""

import io
import threading
from contextlib import ExitStack
from types import TracebackType
from typing import Any, Self, Unpack

from hptio.api.saving import SaveKeywords
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.in_memory import MemoryTensor, wrap_tensor
from hptio.compress import Compress
from hptio.compress.settings import InheritedSettings, Settings
from hptio.errors import HptioError, SchemaError, parse_allow
from hptio.folders.destination import Destination
from hptio.folders.options import SaveOptions
from hptio.folders.writing import check_destination, opened_base, single_file, write
from hptio.formats.common.reading import ReadOptions
from hptio.formats.common.writing import Content, refuse_metadata, validate_metadata
from hptio.formats.hpt.nodes import pack_flat
from hptio.formats.hpt.writer import HptWriter
from hptio.formats.registry import HPT
from hptio.gpu.ring import StagingRings
from hptio.runtime.workers import Workers
from hptio.schema.sources import as_base
from hptio.storage.publish import temporaries
from hptio.storage.publish.file import Dest
from hptio.storage.publish.sinks import Sink
from hptio.storage.source import FileSource
from hptio.tensor import Tensor
from hptio.tensor.frameworks import framework_of


class Writer:
    """Writes tensors one at a time, so that they need never be in memory together.

    The file appears when the `with` block ends without an error.

    Args:
        dest: A path, a URL or a binary file.
        **options: Those of `save`.

    Raises:
        SchemaError: From `add`, for a name that is taken or a value that is not a tensor.
        FormatError: From `add`, for a tensor that the format cannot hold.

    Example:
        >>> with hptio.Writer("model.hpt") as writer:
        ...     for number in range(2):
        ...         writer.add(f"layers.{number}", np.ones(4))
        >>> list(hptio.load("model.hpt"))
        ['layers.0', 'layers.1']
    """

    def __init__(self, dest: Dest, **options: Unpack[SaveKeywords]) -> None:
        options["base"] = as_base(options.get("base"))
        self._options = SaveOptions(**options)
        self._destination = Destination(dest, self._options)
        self._format = self._destination.format
        # Shards cannot be named, nor a base be judged worthwhile, until all tensors are known.
        self._is_one_plain_file = self._destination.limit is None and self._options.base is None
        # Then, and for formats that start with their header, tensors wait in a temporary .hpt.
        self._spools = self._format is not HPT or not self._is_one_plain_file
        self._compress = self._format.default_compression(self._options.compress)
        self._metadata = validate_metadata(self._options.metadata)
        if not self._format.holds_metadata and "drop" not in parse_allow(self._options.allow):
            # A refusal at the exit would cost the whole file.
            refuse_metadata(Content({}, self._metadata), self._format.name)
        self._rings = StagingRings()
        self._lock = threading.Lock()
        self._file: HptWriter | None = None

    def __enter__(self) -> Self:
        self._settings: dict[str, Settings] = {}
        with ExitStack() as stack:
            self._base = stack.enter_context(opened_base(self._destination))
            if self._is_one_plain_file:
                sink = self._sink = stack.enter_context(single_file(self._destination))
            else:
                check_destination(self._destination, self._base)
            self._workers = stack.enter_context(self._options.workers("Saving"))
            if self._spools:
                self._spool = stack.enter_context(
                    temporaries.spool(self._destination.spool_folder())
                )
                sink = Sink(self._spool)
            self._file = HptWriter(sink, self._workers)
            self._stack = stack.pop_all()
        return self

    def add(self, name: str, tensor: Any, compress: Compress | str | None = None) -> None:
        """Write a tensor. It may be changed or freed as soon as this returns, and is never tied."""
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {name!r}")
        name = str.__str__(name)  # A subclass, such as an enum, is stored as a plain string.
        self._format.default_compression(compress)  # Refuses a compression that the format lacks.
        settings = self._compress.overridden_by(compress).settings
        stored = _as_stored(name, tensor, self._rings)
        if self._format is not HPT:
            # A dry run without the data: a refusal at the exit would cost the whole file.
            empty = MemoryTensor(Tensor.frombuffer(b"", stored.dtype, (0,)), None)
            self._format.write(Content({name: empty}), Sink(io.BytesIO()), Workers(1))
        with self._lock:
            if self._file is None:
                raise HptioError("this Writer is not open, or an earlier write failed")
            if name in self._settings:
                raise SchemaError(f"the tensor {name!r} has been added already")
            # Half a tensor cannot be taken back, so a failure here spoils the file for good.
            file, self._file = self._file, None
            now = InheritedSettings("none").settings if self._spools else settings
            file.add([(stored, now)], {stored: [(name,)]})
            self._file, self._settings[name] = file, settings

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
            file.finish(pack_flat(list(self._settings)), self._metadata)
            if self._spools:
                self._write_spooled()

    def _write_spooled(self) -> None:
        """Write the real output from the temporary file."""
        tensors = HPT.read(FileSource(self._spool, "the temporary file"), ReadOptions()).root
        settings = {tensors[name]: each for name, each in self._settings.items()}
        content = Content(
            tensors,
            self._metadata,
            self._compress.settings,
            settings,
            base=self._base,
            allow=self._options.allow,
        )
        if self._is_one_plain_file:
            self._format.write(content, self._sink, self._workers)
        else:
            write(content, self._destination, self._workers)


def _as_stored(name: str, tensor: Any, rings: StagingRings) -> StoredTensor:
    if isinstance(tensor, StoredTensor):
        return tensor
    try:
        if not (framework := framework_of(type(tensor))):
            raise TypeError(f"expected a tensor, found {type(tensor).__name__}")
        return wrap_tensor(tensor, framework, rings)
    except (TypeError, ValueError) as error:
        raise SchemaError(f"cannot save {name!r}: {error}") from error
