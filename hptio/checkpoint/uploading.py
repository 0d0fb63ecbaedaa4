"""Ranges of local files on their way to a device, on the core's own threads."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hptio.checkpoint.ranges import MIB, Ranges
from hptio.gpu.decoder import UploadRequest
from hptio.gpu.ring import SLOT_BYTES, StagingRing
from hptio.runtime.memory import Scratch
from hptio.runtime.workers import Workers
from hptio.storage.fetch import Fetch


class Slots(NamedTuple):
    """Each thread has two of this size. Large copies leave the bus idle less often."""

    most_threads: int
    size: int


# Each is within 64 MiB, which stays in a server's cache. Ten threads that only read fill PCIe 5,
# and more would spin on the core that the decoder's planning needs.
FOR_DECODING, FOR_READING = Slots(16, 2 * MIB), Slots(10, 3 * MIB)


class Uploads:
    """What the uploads of one job of `nbytes` share."""

    def __init__(self, ring: StagingRing, workers: Workers, slots: Slots, nbytes: int) -> None:
        self.ring, self.workers = ring, workers
        threads = min(workers.threads, slots.most_threads, nbytes // slots.size + 1)
        self.uploader = partial(ring.uploader, threads, slots.size)
        #: Room for direct reads, from uploads that have ended.
        self.spare: list[Scratch] = []


class Upload:
    """Starts at once on those reads that the core can do by itself."""

    def __init__(self, shared: Uploads, reads: list[UploadRequest]) -> None:
        self._shared, self._fetch = shared, (fetch := Fetch())
        self._planned: list[UploadRequest] = []
        self._rest: list[UploadRequest] = []
        self._ends = [0]
        for read in reads:
            address = read.target.data_ptr() + read.at
            place = range(address, address + read.size)
            if not fetch.is_full and read.source.plan(read.start, place, fetch):
                self._planned.append(read)
                self._ends.append(len(fetch.steps))
                fetch.nbytes += read.size
            else:
                fetch.rewind(self._ends[-1])
                self._rest.append(read)
        self._scratch, self._job = shared.spare.pop() if shared.spare else Scratch(), None
        if fetch.steps and (uploader := shared.uploader()):
            self._job = fetch.upload(uploader, self._scratch)

    def wait(self, advance: Callable[[int], object]) -> list[UploadRequest]:
        """Returns the reads that are left, for which a plain read can say what the damage is."""
        done = self._fetch.finish(self._job, advance) if self._job else 0
        self._shared.spare.append(self._scratch)
        return self._planned[bisect_right(self._ends, done) - 1 :] + self._rest

    def finish(self) -> None:
        """`wait`, and then take the rest through Python. The targets are tensors of bytes."""
        parts = [
            UploadRequest(source, start + skip, min(SLOT_BYTES, size - skip), target, at + skip)
            for source, start, size, target, at in self.wait(lambda nbytes: None)
            for skip in range(0, size, SLOT_BYTES)
        ]
        if parts:
            self._shared.workers.run(self._relay, parts)

    def cancel(self) -> None:
        if self._job:
            self._job.stop()

    def _relay(self, read: UploadRequest, scratch: Scratch) -> None:
        source: Ranges = read.source

        def fill(at: int, out: memoryview) -> None:
            source.read_into(read.start + at - read.at, out, scratch)

        self._shared.ring.upload(read.target, read.at, read.size, fill)
