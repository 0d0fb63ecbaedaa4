"""Batches of reads from local files, which the core runs with their checks and decoding."""

import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, TypeAlias

from hptio.runtime import _core
from hptio.runtime.machine import may_share_host, memory_budget
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers

#: What the core makes of stored bytes. For a delta, sparse or not, the buffer holds the base.
AS_STORED, AS_WEIGHTS, AS_DELTA, _CHECK, AS_ENTROPY, AS_SPARSE = range(6)
NO_CRC = -1
DIRECT_VARIABLE = "HPTIO_DIRECT"
_DIRECT = {False: 0, None: 1, True: 2}
# A smaller batch always goes through the page cache.
_LEAST_DIRECT_BYTES = 4 << 20
# Buffers for direct reads hold what the threads are decoding and what is coming from the disk.
_BUFFER_ALONE, _BUFFER_SHARED, _BUFFER_PER_THREAD = 12 << 20, 24 << 20, 4 << 20
# Ctrl-C and the progress bar wait so long. Beside a busy thread, each return to Python costs 5 ms.
_UNLOCKED_SECONDS = 0.05
# A fetch holds its files open until the end, and a process may have few descriptors to spare.
_MOST_REOPENED = 4
# Each step takes some hundreds of bytes, and none starts before all are planned.
_MOST_STEPS = 16384
# A chunk's offset, stored size, checksum, decoding and raw size.
_ROW = struct.Struct("5q")

#: Memory to fill: the host's, or for an upload a range of a device's addresses.
ReadTarget: TypeAlias = memoryview | range


def direct_by_environment() -> bool | None:
    """Whether `HPTIO_DIRECT` asks to bypass the page cache. None if it is not set."""
    if (text := os.environ.get(DIRECT_VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{DIRECT_VARIABLE} must be 0 or 1, not {text!r}")
    return text == "1" if text else None


def choose_direct(given: bool | None) -> bool | None:
    """Whether reads bypass the page cache: by the caller's choice, or else the environment's."""
    direct = direct_by_environment() if given is None else given
    if direct is None and may_share_host():
        return False  # The ranks of one host often read the same bytes.
    return direct


class LocalFile(Hashable, Protocol):
    """What a `Fetch` needs of a `Source`."""

    direct: bool | None

    @property
    def descriptor(self) -> int | None: ...

    @property
    def stays_open(self) -> bool: ...


class Fetch:
    """A list of steps for the core: reads, checks and computations that fill memory.

    Plan the steps with `read`, `decode`, `check` and `compute`, and then call `run`, `share` or
    `upload`. A step may build on what those just before it have left in the same memory.
    """

    def __init__(self) -> None:
        self.steps: list[tuple[Any, ...]] = []
        #: Callbacks, each with the number of steps that must be done before it.
        self.afterwards: deque[tuple[int, Callable[[], object]]] = deque()
        #: The size of the memory that the steps fill. Whoever plans them adds to it.
        self.nbytes = 0
        self._files: dict[LocalFile, tuple[int, int]] = {}
        self._reopened, self._lock = 0, threading.Lock()

    @property
    def is_full(self) -> bool:
        return self._reopened >= _MOST_REOPENED or len(self.steps) >= _MOST_STEPS

    def read(self, file: LocalFile, offset: int, out: ReadTarget) -> bool:
        """Plan a plain read. Returns False, and does nothing, if the core cannot read that file."""
        return self.decode(file, _ROW.pack(offset, len(out), NO_CRC, AS_STORED, len(out)), 0, out)

    def decode(self, file: LocalFile, table: bytes, first: int, out: ReadTarget) -> bool:
        """Plan to decode chunks into `out`, from row `first` of a table. Returns as `read` does."""
        if (entry := self._files.get(file)) is None:
            if (descriptor := file.descriptor) is None:
                return False
            entry = self._files[file] = descriptor, _DIRECT[file.direct]
            self._reopened += not file.stays_open
        self.steps.append((table, first, out, *entry))
        return True

    def check(self, out: ReadTarget, crc: int = NO_CRC, *change: object) -> None:
        """Plan to check `out` against a CRC, which also keeps its steps on one thread."""
        row = _ROW.pack(0, 0, crc, _CHECK, len(out))
        self.steps.append((row, 0, out, -1, _DIRECT[False], *change))

    def compute(self, out: ReadTarget, program: _core.Program, input_item: int, item: int) -> None:
        """Plan to fill `out` by a program, from the inputs that lie at its end and are no wider."""
        self.check(out, NO_CRC, program, input_item, item)

    def then(self, call: Callable[[], object]) -> None:
        """Plan a callback, which any thread may make once the steps so far are done."""
        self.afterwards.append((len(self.steps), call))

    def rewind(self, steps: int) -> None:
        """Forget all but the first `steps` steps, and their callbacks."""
        del self.steps[steps:]
        while self.afterwards and self.afterwards[-1][0] > steps:
            self.afterwards.pop()

    def run(self, scratch: Scratch) -> int:
        """Run the steps on this thread, and return how many succeeded.

        If one fails, a plain read of the same range can say what the damage is.
        """
        with self._started(self.nbytes, 1, scratch, _BUFFER_ALONE) as job:
            self._work(job, lambda nbytes: None)
            return job.done

    def share(
        self, scratch: Scratch, workers: Workers, task_bytes: int, meanwhile: Callable[[], object]
    ) -> int:
        """As `run`, on all threads. If there are several, the last first calls `meanwhile`."""
        threads = max(1, min(workers.threads, -(-self.nbytes // task_bytes)))
        wanted = _BUFFER_SHARED + _BUFFER_PER_THREAD * threads
        buffer_bytes = max(_BUFFER_ALONE, min(wanted, memory_budget()))

        def take_part(number: int, _: Scratch) -> None:
            try:
                if number and number == threads - 1:
                    meanwhile()
                self._work(job, workers.advance)
            except BaseException:
                job.cancel()
                raise

        with self._started(task_bytes, threads, scratch, buffer_bytes) as job:
            workers.run(take_part, range(threads))
            return job.done

    def upload(self, uploader: _core.Uploader, scratch: Scratch) -> _core.Fetching:
        """Start steps that fill a device's memory. Call `finish`, or else stop the job."""
        buffer = self._direct_buffer(scratch, _BUFFER_SHARED)
        return _core.Fetching(self.steps, uploader.slot_bytes, 1, buffer, uploader)

    def finish(self, job: _core.Fetching, advance: Callable[[int], object]) -> int:
        """Wait until an upload has queued its copies, and return how many steps succeeded."""
        try:
            self._work(job, advance)
            return job.done
        finally:
            job.stop()

    def _direct_buffer(self, scratch: Scratch, size: int) -> memoryview | bytearray:
        """Memory for direct reads, which is empty if there will be none."""
        is_large = self.nbytes >= _LEAST_DIRECT_BYTES
        reads_ahead = any(file.direct or (is_large and file.direct is None) for file in self._files)
        return scratch.peek(size) if reads_ahead else bytearray()

    @contextmanager
    def _started(
        self, task_bytes: int, threads: int, scratch: Scratch, buffer_bytes: int
    ) -> Iterator[_core.Fetching]:
        job = _core.Fetching(
            self.steps, task_bytes, threads, self._direct_buffer(scratch, buffer_bytes)
        )
        try:
            yield job
        finally:
            job.stop()

    def _work(self, job: _core.Fetching, advance: Callable[[int], object]) -> None:
        # Callbacks should find their bytes still in the CPU's cache.
        seconds = 0 if self.afterwards else _UNLOCKED_SECONDS
        while job.has_work:
            advance(job.work(seconds))
            while call := self._next_due(job.done):
                call()

    def _next_due(self, done: int) -> Callable[[], object] | None:
        with self._lock:
            is_due = self.afterwards and self.afterwards[0][0] <= done
            return self.afterwards.popleft()[1] if is_due else None
