"""Uploads in parts, which the server joins in one step."""

import errno
import io
from abc import abstractmethod
from collections import deque
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from hptio.runtime import _core
from hptio.storage.prefetch import in_background
from hptio.storage.remote.backend import Backend, Upload

S = TypeVar("S", bound=Backend)

_FIRST_PART_BYTES = 8 << 20
_SENDING_BYTES = 64 << 20


def part_bytes(number: int) -> int:
    """The size of a part. A file's size is not known beforehand, so after 5,000 the parts grow.

    10,000 of them hold over 5 TiB.
    """
    return _FIRST_PART_BYTES << min(max(0, (number - 4501) // 500), 9)


class _SentPart(NamedTuple):
    """A part that has been sent."""

    size: int
    crc: int
    #: What `send` returned for it.
    receipt: Any = None


class Multipart(Upload, Generic[S]):
    """An upload that sends its parts in the background. Subclasses supply the requests.

    An fsspec file would wait for each part, and commit when it is garbage-collected. Without
    `replace`, `put` and `complete` raise `FileExistsError` if there is a file.
    """

    most_parts: int

    def __init__(self, backend: S, path: str) -> None:
        self.backend, self.path = backend, path
        # It gives `bytes` without a copy, and botocore copies any other kind of body.
        self._buffer = io.BytesIO()
        self._created: Future[Any] | None = None
        self._sending: deque[Future[_SentPart]] = deque()
        self._parts: list[_SentPart] = []

    @abstractmethod
    def put(self, body: bytes, replace: bool) -> None:
        """Write a small file by one request."""

    @abstractmethod
    def create(self) -> Any:
        """Start an upload, and return what the other steps need of it."""

    @abstractmethod
    def send(self, upload: Any, number: int, body: bytes) -> Any:
        """Upload one part, counted from 1, and return what `complete` needs of it."""

    @abstractmethod
    def complete(self, upload: Any, parts: list[Any], replace: bool) -> None:
        """Join the parts, and make the file appear."""

    @abstractmethod
    def discard(self, upload: Any) -> None:
        """Remove the parts of an upload."""

    def part_bytes(self, number: int) -> int:
        return part_bytes(number)

    @property
    def _next_number(self) -> int:
        return len(self._parts) + len(self._sending) + 1

    def write(self, data: memoryview) -> None:
        while data:
            if self._buffer.tell() == self.part_bytes(self._next_number):
                self._send_buffer()
            room = self.part_bytes(self._next_number) - self._buffer.tell()
            self._buffer.write(data[:room])
            data = data[room:]

    def _send_buffer(self) -> None:
        if (number := self._next_number) > self.most_parts:
            raise OSError(
                errno.EFBIG, f"an object has at most {self.most_parts:,} parts; use max_shard_size"
            )
        if self._created is None:
            # In the background, so that `abort` learns the id even after Ctrl-C.
            self._created = in_background(self.create)
        self._wait_for_parts(max(2, _SENDING_BYTES // self.part_bytes(number)) - 1)
        send = partial(self._send_part, self._created.result(), number, self._buffer.getvalue())
        self._sending.append(in_background(send))
        self._buffer = io.BytesIO()

    def _send_part(self, upload: Any, number: int, body: bytes) -> _SentPart:
        return _SentPart(len(body), _core.crc32c(body), self.send(upload, number, body))

    def _wait_for_parts(self, left: int) -> None:
        """Wait until no more than `left` parts are being sent."""
        while len(self._sending) > left:
            self._parts.append(self._sending[0].result())
            self._sending.popleft()

    def flush(self) -> None:
        if self._buffer.tell():
            self._send_buffer()
        self._wait_for_parts(0)

    def commit(self, replace: bool) -> None:
        if self._created is None:
            body = self._buffer.getvalue()
            finish, parts = partial(self.put, body), [_SentPart(len(body), _core.crc32c(body))]
        else:
            self.flush()
            receipts, parts = [part.receipt for part in self._parts], self._parts
            finish = partial(self.complete, self._created.result(), receipts)
        if not replace:  # Some servers ignore the condition. Some keys may write but not look.
            with suppress(PermissionError):
                self.backend.check_absent(self.path)
        try:
            finish(replace)
        except (FileExistsError, FileNotFoundError):
            # A client repeats a request whose answer is lost. The second meets what the first did.
            if not self._is_in_place(parts):
                raise
            self.abort()
        self._created = None
        self.backend.fs.invalidate_cache(self.path)

    def _is_in_place(self, parts: list[_SentPart]) -> bool:
        """Whether the file holds these very parts. An ETag need not be a digest, so it is read."""
        starts = list(accumulate((part.size for part in parts), initial=0))
        with suppress(OSError), closing(self.backend.open(self.path)) as source:
            return source.size == starts[-1] and all(
                _core.crc32c(source.read(start, part.size)) == part.crc
                for start, part in zip(starts, parts, strict=False)
            )
        return False

    def abort(self) -> None:
        if self._created and not self._created.exception():
            wait(self._sending)  # A part that arrives after the abort may be kept, and billed.
            self.discard(self._created.result())
