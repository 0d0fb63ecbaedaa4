import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

_NO_CHANGE = nullcontext()


@contextmanager
def _paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    try:
        # Or a pause that another thread has just ended would be renewed for good.
        if was_enabled:
            gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def collector_paused() -> AbstractContextManager[None]:
    """For short phases that make an object or two for each tensor, and no garbage.

    With 100,000 tensors the cycle collector would take longer than the work itself.
    """
    return _paused() if gc.isenabled() else _NO_CHANGE


def collector_paused_if_short(nbytes: int) -> AbstractContextManager[None]:
    """For a whole job, if it moves so few bytes that other threads' garbage can wait."""
    return collector_paused() if nbytes <= 256 << 20 else _NO_CHANGE
