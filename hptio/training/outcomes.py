"""Failures in the background. One that nobody asks for makes the program itself fail."""

import sys
import threading
from concurrent.futures import Future
from typing import Any

from hptio.errors import HptioError
from hptio.storage import platform

_unseen: set[Future[None]] = set()
_is_exiting = False

platform.after_fork(_unseen.clear)


class Outcome(Future[None]):
    """A running job's future, which knows whether anybody has seen its failure."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def set_exception(self, exception: BaseException | None) -> None:
        _unseen.add(self)
        super().set_exception(exception)
        if _is_exiting:
            _fail_the_exit_if_unseen()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        _unseen.discard(self)
        return failure

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


class _FailingOutput:
    """Standard output, but its last flush fails if a failure is still unseen.

    That is the one way to change the exit status which skips no clean-up, as `os._exit` would.
    """

    closed = False

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        # A child that multiprocessing has forked flushes, and ends without finalising.
        processes = sys.modules.get("multiprocessing")
        self._is_forked = bool(processes and processes.parent_process())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def flush(self) -> None:
        if self._stream is not None and not self._stream.closed:
            self._stream.flush()
        if _unseen and (self._is_forked or sys.is_finalizing()):
            failure = Future.exception(next(iter(_unseen)))
            raise HptioError(f"a background save failed: {failure!r}")


def _fail_the_exit_if_unseen() -> None:
    """Make the exit that has begun fail, unless every failure has been seen by its end."""
    global _is_exiting
    _is_exiting = True
    if _unseen and not isinstance(sys.stdout, _FailingOutput):
        sys.stdout = _FailingOutput(sys.stdout)


try:
    # Unlike `atexit`, this hook also runs in a child that multiprocessing has forked.
    threading._register_atexit(_fail_the_exit_if_unseen)  # type: ignore[attr-defined]
except RuntimeError:
    _is_exiting = True
