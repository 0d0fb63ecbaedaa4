from collections.abc import Iterator
from contextlib import contextmanager

from safetensors import SafetensorError

from hptio.errors import HptioError


@contextmanager
def as_safetensor_error(*others: type[Exception]) -> Iterator[None]:
    """hptio's errors, and these others, become the cause of the library's one error."""
    caught: tuple[type[Exception], ...] = (HptioError, *others)
    try:
        yield
    except caught as error:
        raise SafetensorError(str(error)) from error
