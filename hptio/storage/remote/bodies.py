"""The bodies of answers, received into memory that is given."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

_PIECE_BYTES = 1 << 20


async def copy_body(read: Callable[[int], Awaitable[bytes]], out: memoryview) -> int:
    """Copy a stream into `out`, and count its bytes. One that is too long is given up."""
    count = 0
    while piece := await read(_PIECE_BYTES):
        start, count = count, count + len(piece)
        if count > len(out):
            break
        out[start:count] = piece
    return count


class _Receiver(asyncio.BufferedProtocol):
    """Has a connection for the rest of one body. Its timeouts and failures stay aiohttp's."""

    def __init__(self, response: Any, rest: memoryview) -> None:
        self.rest, self._content = rest, response.content
        self._transport, self._owner = response.connection.transport, response.connection.protocol
        self._transport.set_protocol(self)

    def give_back(self) -> None:
        if self._transport:
            self._transport.set_protocol(self._owner)
            self._transport = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.rest

    def buffer_updated(self, nbytes: int) -> None:
        self.rest = self.rest[nbytes:]
        self._owner.start_timeout()
        if not self.rest:
            self.give_back()
            self._content.feed_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._owner.connection_lost(exc)


async def receive(response: Any, out: memoryview) -> int:
    """`copy_body` for an answer of aiohttp. A plain body goes from the socket straight to `out`.

    aiohttp would copy it twice, holding the interpreter's lock, in the one thread of all requests.
    """
    content, count = response.content, 0
    is_coded = any(name in response.headers for name in ("Content-Encoding", "Transfer-Encoding"))
    if response.content_length == len(out) and not is_coded:
        while piece := content.read_nowait():
            out[count : count + len(piece)] = piece
            count += len(piece)
        if count < len(out) and response.connection and response.connection.transport:
            receiver = _Receiver(response, out[count:])
            try:
                await content.readany()
            finally:
                receiver.give_back()
            return len(out) - len(receiver.rest)
    return count + await copy_body(content.read, out[count:])
