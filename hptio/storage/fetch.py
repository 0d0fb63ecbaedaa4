"""Reads of local files that the core does in one go, with their checks and their decoding."""

import os
from collections.abc import Callable, Hashable
from typing import Protocol

from hptio import _core
from hptio.runtime.scratch import Scratch

#: What the core makes of stored bytes. For a delta, sparse or not, the buffer holds the base.
AS_STORED, AS_WEIGHTS, AS_DELTA, _CHECK, AS_ENTROPY, AS_SPARSE = range(6)
DIRECT_VARIABLE = "HPTIO_DIRECT"
_DIRECT = {False: 0, None: 1, True: 2}
# Less is not worth a look at the page cache, and is better kept there.
_LEAST_DIRECT_BYTES = 4 << 20
# Each is held open until the end, and a process may have few to spare.
_MOST_FILES = 4


def direct_by_environment() -> bool | None:
    if (text := os.environ.get(DIRECT_VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{DIRECT_VARIABLE} must be 0 or 1, not {text!r}")
    return text == "1" if text else None


def choose_direct(given: bool | None) -> bool | None:
    """For reads: the caller's choice, or else the environment's."""
    if given is not None or (given := direct_by_environment()) is not None:
        return given
    # Ranks that torchrun starts on one host often read the same bytes.
    return None if os.environ.get("LOCAL_WORLD_SIZE", "1") == "1" else False


class LocalFile(Hashable, Protocol):
    direct: bool | None

    @property
    def descriptor(self) -> int | None: ...


class Fetch:
    """Steps are done in order, so one may build on what an earlier one left in its buffer."""

    def __init__(self) -> None:
        self.steps: list[tuple[int, int, int | None, int, memoryview, int, int]] = []
        #: To be called once the steps are done.
        self.afterwards: list[Callable[[], object]] = []
        self._files: dict[LocalFile, tuple[int, int]] = {}
        self._stored_bytes = 0

    @property
    def is_full(self) -> bool:
        return len(self._files) >= _MOST_FILES

    def read(
        self, file: LocalFile, offset: int, size: int, crc: int | None, how: int, out: memoryview
    ) -> bool:
        """Returns False, and does nothing, if the core cannot read that file."""
        if (place := self._files.get(file)) is None:
            if (descriptor := file.descriptor) is None:
                return False
            place = self._files[file] = descriptor, _DIRECT[file.direct]
        self.steps.append((offset, size, crc, how, out, *place))
        self._stored_bytes += size
        return True

    def check(self, out: memoryview, crc: int) -> None:
        self.steps.append((0, 0, crc, _CHECK, out, -1, _DIRECT[False]))

    def run(self, scratch: Scratch) -> bool:
        """Returns False after damage, and leaves it to a plain read to say what that is."""
        is_large = self._stored_bytes >= _LEAST_DIRECT_BYTES
        reads_ahead = any(file.direct or (is_large and file.direct is None) for file in self._files)
        room = scratch.peek(_core.READ_AHEAD_BYTES) if reads_ahead else bytearray()
        if self.steps and not _core.fetch_steps(self.steps, room):
            return False
        for call in self.afterwards:
            call()
        return True
