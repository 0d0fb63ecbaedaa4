"""A checkpoint's tensors by name, read ahead for a caller that goes through them in order."""

import json
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.ranges import MIB
from hptio.checkpoint.tree import is_flat
from hptio.errors import FormatError, HptioError
from hptio.folders.options import LoadOptions
from hptio.formats.common.flat import flatten
from hptio.formats.safetensors.header import METADATA_KEY
from hptio.runtime.collector import collector_paused_if_short
from hptio.schema.delivery import Loading
from hptio.schema.values import MismatchError
from hptio.tensor.frameworks import from_bytes

MOST_AHEAD = 64 * MIB


class Reader:
    """Closes the checkpoint when nothing refers to it any more. No two results share memory.

    One small tensor keeps one thread busy, and fills no huge page. So a caller that has taken
    some bytes in order gets as many more read at once, and is never made to wait for more than
    twice what it uses.
    """

    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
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
        self._maps = options.mmap and checkpoint.format == "safetensors"
        self._loading = LoadOptions(framework=options.framework, device=options.device)
        self._lock = threading.Lock()
        self._ahead: dict[str, Any] = {}
        self._last: str | None = None
        self._bytes_in_order = 0

    @cached_property
    def _header(self) -> dict[str, Any]:
        """Of the safetensors file that this is or came from."""
        with suppress(ValueError, TypeError, RecursionError):
            return dict(json.loads(self._checkpoint.safetensors_header or b"{}"))
        return {}

    def metadata(self) -> dict[str, str] | None:
        if self._checkpoint.metadata or self._header.get(METADATA_KEY) == {}:
            return dict(self._checkpoint.metadata)
        return None

    @cached_property
    def by_offset(self) -> list[str]:
        if (names := self._checkpoint.names_by_offset) is not None:
            return names
        with suppress(KeyError, TypeError):
            return sorted(self.tensors, key=lambda name: self._header[name]["data_offsets"])
        return list(self.tensors)

    @cached_property
    def _orders(self) -> list[dict[str | None, str]]:
        """The name that follows each, in the two orders in which names are given out."""
        orders = sorted(self.tensors), self.by_offset
        return [dict(zip([None, *names], names, strict=False)) for names in orders]

    def _mapped(self, name: str) -> Any:
        tensor = self.tensors[name]
        data = tensor.mapped()
        return from_bytes(data, tensor.dtype, tensor.shape, "torch", None) if data else None

    def _load(self, names: Sequence[str]) -> dict[str, Any]:
        results: dict[str, Any] = {}
        # A load gives tied names one tensor, so each of those needs a load of its own.
        rounds: list[dict[str, StoredTensor]] = []
        uses: dict[StoredTensor, int] = {}
        for name in names:
            tensor = self.tensors[name]
            uses[tensor] = (number := uses.get(tensor, 0)) + 1
            if number == len(rounds):
                rounds.append({})
            rounds[number][name] = tensor
        with collector_paused_if_short(sum([tensor.nbytes for tensor in uses])):
            for tensors in rounds:
                results |= _load_distinct(tensors, self._loading)
        return results

    def read_all(self) -> dict[str, Any]:
        results = {name: self._mapped(name) if self._maps else None for name in self.by_offset}
        return results | self._load([name for name, value in results.items() if value is None])

    def read(self, name: str) -> Any:
        if self._maps and (mapped := self._mapped(name)) is not None:
            return mapped
        with self._lock:
            last, self._last, order = self._last, name, None
            for each in self._orders:
                if each.get(last) == name:
                    order = each
                    break
            self._bytes_in_order = self._bytes_in_order + self.tensors[name].nbytes if order else 0
            if name not in self._ahead and order and (following := self._following(name, order)):
                self._ahead.clear()
                try:
                    self._ahead = self._load([name, *following])
                except (HptioError, OSError, TypeError):
                    # A fault is for the read of its own tensor to report.
                    self._bytes_in_order = 0
            if name in self._ahead:
                return self._ahead.pop(name)
        return self._load([name])[name]

    def _following(self, name: str, order: dict[str | None, str]) -> list[str]:
        names = []
        room = min(self._bytes_in_order, MOST_AHEAD) - self.tensors[name].nbytes
        # What a device holds is the caller's to decide.
        while self.options.device is None and name in order:
            name = order[name]
            if (room := room - self.tensors[name].nbytes) < 0:
                break
            names.append(name)
        return names


def _load_distinct(tensors: dict[str, StoredTensor], options: LoadOptions) -> dict[str, Any]:
    loading = Loading(options)
    for name, tensor in tensors.items():
        try:
            loading.request(tensor)
        except MismatchError as error:
            raise TypeError(f"{name!r}: {error}") from None
    results: dict[str, Any] = loading.complete(
        lambda: {name: loading.tensor(tensor) for name, tensor in tensors.items()}
    )
    return results
