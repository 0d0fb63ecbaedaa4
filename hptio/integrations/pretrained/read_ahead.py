"""Libraries ask for tensors one by one. They are read in batches, while the library works."""

import re
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import MIB

BATCH_BYTES = 64 * MIB
#: How far reading runs ahead of the last request, which bounds what waits in memory.
AHEAD_BYTES = 256 * MIB

Tensors = dict[StoredTensor, Any]


def natural_order(name: str) -> list[tuple[bool, int, str]]:
    """With layer 2 before layer 10, which is how transformers asks."""
    parts = name.split(".")
    return [(True, 0, p) if re.search(r"[^0-9]", p) else (False, len(p), p) for p in parts]


class ReadAhead:
    """Hands each tensor over, and keeps none. Requests in another order are only slower."""

    def __init__(
        self, tensors: Mapping[str, StoredTensor], read: Callable[[list[StoredTensor]], Tensors]
    ) -> None:
        self._read = read
        uses = Counter(tensors[name] for name in sorted(tensors, key=natural_order))
        self._batches: list[list[StoredTensor]] = []
        self._starts: list[int] = []
        #: The batches of the tensors that nobody has asked for yet.
        self._waiting: dict[StoredTensor, int] = {}
        position = 0
        for tensor in uses:
            if not self._starts or position - self._starts[-1] >= BATCH_BYTES:
                self._batches.append([])
                self._starts.append(position)
            self._batches[-1].append(tensor)
            self._waiting[tensor] = len(self._batches) - 1
            position += tensor.nbytes
        #: A tensor with several names comes back tied.
        self._tied: dict[StoredTensor, Any] = {t: None for t in uses if uses[t] > 1}
        self._reads: dict[int, Future[Tensors]] = {}
        self._next = 0
        self._lock, self._tie_lock = threading.Lock(), threading.Lock()
        self._pool = ThreadPoolExecutor(1, "hptio-ahead")

    def start(self) -> None:
        with self._lock:
            if self._batches:
                self._move_to(0)

    def _move_to(self, number: int) -> None:
        start = self._starts[number]
        for passed in [each for each in self._reads if each < number - 2]:
            self._reads.pop(passed).cancel()  # The model has no use for what is left of it.
        self._next = max(self._next, number)
        while self._next < len(self._batches) and self._starts[self._next] - start < AHEAD_BYTES:
            self._reads[self._next] = self._pool.submit(self._read, self._batches[self._next])
            self._next += 1

    def _take(self, tensor: StoredTensor) -> Any:
        read = None
        with self._lock:
            if (number := self._waiting.pop(tensor, None)) is not None:
                self._move_to(number)
                read = self._reads.get(number)
        if read:
            # A tensor that torch cannot hold is for its own request to report.
            with suppress(CancelledError, TypeError):
                return read.result().pop(tensor)
        return self._read([tensor])[tensor]

    def take(self, tensor: StoredTensor) -> Any:
        if tensor not in self._tied:
            return self._take(tensor)
        with self._tie_lock:
            if (data := self._tied[tensor]) is None:
                data = self._tied[tensor] = self._take(tensor)
            return data

    def close(self) -> None:
        with self._lock:
            self._waiting, self._reads, self._tied = {}, {}, {}
        self._pool.shutdown(cancel_futures=True)
