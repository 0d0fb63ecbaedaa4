"""What hptio raises. Failures of the operating system stay `OSError`."""

import warnings
from collections.abc import Sequence


class HptioError(Exception):
    """The base of every error about a checkpoint or a class."""


class FormatError(HptioError, ValueError):
    """Not a checkpoint that this release reads, or content that the chosen format cannot hold."""


class CorruptError(HptioError, ValueError):
    """A checkpoint is damaged. `tensors` names the damaged tensors, where they are known."""

    def __init__(self, message: str, tensors: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.tensors = tuple(tensors)


class SchemaError(HptioError, ValueError):
    """A value cannot be saved, or a checkpoint does not fit a class."""


class LimitError(HptioError, ValueError):
    """Input exceeds one of the stated limits."""


class BaseMismatchError(HptioError, ValueError):
    """A delta was given a base other than the one that it was saved against."""


class HptioWarning(UserWarning):
    """Something was ignored or left out."""


def warn(message: str) -> None:
    warnings.warn(message, HptioWarning, stacklevel=2)


def listing(heading: str, items: Sequence[str]) -> str:
    return "\n  ".join([f"{heading}:", *items])
