"""Reads a checkpoint's tensors by name, and reads ahead for a caller that takes them in order."""

import json
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import accumulate, pairwise, takewhile
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import is_flat
from hptio.errors import FormatError, HptioError
from hptio.folders.options import LoadOptions
from hptio.formats.common.writing import flatten
from hptio.formats.safetensors import METADATA_KEY
from hptio.runtime.memory import gc_paused_if_small
from hptio.schema.builders import TensorBuilder
from hptio.schema.values import MismatchError
from hptio.tensor.frameworks import from_bytes

BATCH_BYTES = 64 * MIB
#: How far a background thread runs ahead of the last request, which bounds what waits in memory.
AHEAD_BYTES = 256 * MIB
# A batch that fails with one of these is dropped, and the faulty tensor's own read reports it.
_READ_ERRORS = (HptioError, OSError, TypeError)

#: For each name, the one that follows it. The first follows None, and None the last.
Order = dict[str | None, str | None]


class Reader:
    """Reads tensors by name, in batches where it can. No two results share memory.

    Reading small tensors one by one uses only one thread. So once a caller has taken some bytes in
    order, as many more are read at once: it never waits for more than twice what it uses.

    With `background`, a thread reads the batches while the caller works. That expects the order of
    `by_offset`, and any other is only slower.

    The checkpoint is closed when nothing refers to the reader any more.
    """

    def __init__(
        self, checkpoint: Checkpoint, options: LoadOptions, *, background: bool = False
    ) -> None:
        weakref.finalize(self, checkpoint.close)
        self._checkpoint, self.options = checkpoint, options
        if checkpoint.omitted:
            remedy = "`hptio convert --exclude` makes a file without them"
            raise FormatError(f"{checkpoint.describe_omitted()}\n{remedy}")
        root = checkpoint.root
        self.tensors: dict[str, StoredTensor] = (
            dict(root) if is_flat(root) else flatten(root, "safetensors")
        )
        # In other formats, tensors may overlap.
        self._uses_mmap = options.mmap and checkpoint.format == "safetensors"
        self._load_options = LoadOptions(
            framework=options.framework, device=options.device, decode=options.decode
        )
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(1, "hptio-ahead") if background else None
        #: The batch of each tensor that is read ahead, and that nobody has asked for yet.
        self._ahead: dict[str, dict[str, Any] | Future[dict[str, Any]]] = {}
        #: The name with which the next batch starts.
        self._next: str | None = self.by_offset[0] if background and self.tensors else None
        self._last: str | None = None
        self._bytes_in_order = 0

    @cached_property
    def _header(self) -> dict[str, Any]:
        """The header of the safetensors file that this is, or was packed from. Else empty."""
        with suppress(ValueError, TypeError, RecursionError):
            return dict(json.loads(self._checkpoint.safetensors_header or b"{}"))
        return {}

    def metadata(self) -> dict[str, str] | None:
        if self._checkpoint.metadata or self._header.get(METADATA_KEY) == {}:
            return dict(self._checkpoint.metadata)
        return None

    @cached_property
    def by_offset(self) -> list[str]:
        """The names in the order of their data."""
        if (names := self._checkpoint.names_by_offset) is not None:
            return names
        with suppress(KeyError, TypeError):
            return sorted(self.tensors, key=lambda name: self._header[name]["data_offsets"])
        return list(self.tensors)

    @cached_property
    def _orders(self) -> list[Order]:
        """The two orders in which names are given out."""
        orders = sorted(self.tensors), self.by_offset
        return [dict(pairwise([None, *names, None])) for names in orders]

    @cached_property
    def _starts(self) -> dict[str, int]:
        """For each tensor, the number of bytes before it in the order of `by_offset`."""
        sizes = (self.tensors[name].nbytes for name in self.by_offset)
        return dict(zip(self.by_offset, accumulate(sizes, initial=0), strict=False))

    def _mapped(self, name: str) -> Any:
        """A torch tensor that maps the file, or None if this one cannot be mapped."""
        tensor = self.tensors[name]
        data = tensor.mapped()
        return from_bytes(data, tensor.dtype, tensor.shape, "torch", None) if data else None

    def _load(self, names: Sequence[str]) -> dict[str, Any]:
        """Read these tensors together."""
        results: dict[str, Any] = {}
        # A load gives tied names one tensor, so each of those needs a load of its own.
        rounds: list[dict[str, StoredTensor]] = []
        uses: dict[StoredTensor, int] = {}
        for name in names:
            tensor = self.tensors[name]
            number = uses.get(tensor, 0)
            uses[tensor] = number + 1
            if number == len(rounds):
                rounds.append({})
            rounds[number][name] = tensor
        with gc_paused_if_small(sum([tensor.nbytes for tensor in uses])):
            for tensors in rounds:
                results |= _load_distinct(tensors, self._load_options)
        return results

    def read_all(self) -> dict[str, Any]:
        results = {name: self._mapped(name) if self._uses_mmap else None for name in self.by_offset}
        return results | self._load([name for name, value in results.items() if value is None])

    def read(self, name: str) -> Any:
        if self._uses_mmap and (mapped := self._mapped(name)) is not None:
            return mapped
        with self._lock:
            if self._pool:
                self._read_ahead_in_background(name)
            elif self.options.device is None:  # What a device holds is the caller's to decide.
                self._read_ahead(name)
            batch = self._ahead.pop(name, None)
        if isinstance(batch, dict):
            return batch.pop(name)
        if batch:
            with suppress(CancelledError, *_READ_ERRORS):
                return batch.result().pop(name)
        return self._load([name])[name]

    def _next_batch(self, order: Order, room: int) -> list[str]:
        """The names from `_next` on that fit into so many bytes, and at least one."""
        names: list[str] = []
        while (name := self._next) is not None:
            room -= self.tensors[name].nbytes
            if room < 0 and names:
                break
            names.append(name)
            self._next = order[name]
        return names

    def _read_ahead(self, name: str) -> None:
        """Read a batch that starts with this name, if the caller is going through in order."""
        last, self._last = self._last, name
        for order in self._orders:
            if order.get(last) == name:
                break
        else:
            self._bytes_in_order = 0
            return
        self._bytes_in_order += self.tensors[name].nbytes
        if name in self._ahead:
            return
        self._next = name
        if len(names := self._next_batch(order, min(self._bytes_in_order, BATCH_BYTES))) > 1:
            self._ahead.clear()
            try:
                self._ahead = dict.fromkeys(names, self._load(names))
            except _READ_ERRORS:
                self._bytes_in_order = 0

    def _read_ahead_in_background(self, name: str) -> None:
        """Queue batches for the thread, until it is `AHEAD_BYTES` ahead of this name."""
        starts, at = self._starts, self._starts[name]
        # The caller has no use for what it has left far behind.
        for passed in list(takewhile(lambda n: starts[n] < at - 2 * BATCH_BYTES, self._ahead)):
            if isinstance(batch := self._ahead.pop(passed), Future):
                batch.cancel()
        if self._next is not None and starts[self._next] < at:
            self._next = name
        while self._pool and self._next is not None and starts[self._next] < at + AHEAD_BYTES:
            names = self._next_batch(self._orders[1], BATCH_BYTES)
            self._ahead |= dict.fromkeys(names, self._pool.submit(self._load, names))

    def start(self) -> None:
        """Have the background thread begin before the first request."""
        with self._lock:
            if self._next is not None:
                self._read_ahead_in_background(self._next)

    def stop(self) -> None:
        """End the background thread. Tensors can still be read, one by one."""
        with self._lock:
            self._ahead, self._next = {}, None
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _load_distinct(tensors: dict[str, StoredTensor], options: LoadOptions) -> dict[str, Any]:
    builder = TensorBuilder(options)
    for name, tensor in tensors.items():
        try:
            builder.request(tensor)
        except MismatchError as error:
            raise TypeError(f"{name!r}: {error}") from None
    results: dict[str, Any] = builder.complete(
        lambda: {name: builder.tensor(tensor) for name, tensor in tensors.items()}
    )
    return results
