from types import TracebackType

from safetensors import SafetensorError

from hptio.errors import HptioError


class as_safetensor_error:
    """hptio's errors, and these others, become the cause of the library's one error."""

    def __init__(self, *others: type[Exception]) -> None:
        self._caught: tuple[type[Exception], ...] = (HptioError, *others)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if error is not None and isinstance(error, self._caught):
            raise SafetensorError(str(error)) from error
