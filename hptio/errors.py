"""What hptio raises. Failures of the operating system stay `OSError`."""

import warnings
from collections.abc import Sequence


class HptioError(Exception):
    """The base of every error about a checkpoint or a class.

    Example:
        >>> try:
        ...     hptio.load(b"")
        ... except hptio.HptioError as error:
        ...     print(error)
        <bytes> is empty; download or copy it again
    """


class FormatError(HptioError, ValueError):
    """Not a checkpoint that this release reads, or content that the chosen format cannot hold.

    Example:
        >>> hptio.load(b"<html>Not found</html>")
        Traceback (most recent call last):
        hptio.errors.FormatError: ...
    """


class CorruptError(HptioError, ValueError):
    """A checkpoint is damaged.

    Args:
        message: What is wrong, and where.
        tensors: The names of the damaged tensors, where they are known.

    Example:
        >>> import os
        >>> hptio.save({"w": np.ones(9)}, "model.hpt")
        >>> os.truncate("model.hpt", 100)
        >>> hptio.load("model.hpt")
        Traceback (most recent call last):
        hptio.errors.CorruptError: ...
    """

    def __init__(self, message: str, tensors: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.tensors = tuple(tensors)


class SchemaError(HptioError, ValueError):
    """A value cannot be saved, or a checkpoint does not fit a class.

    Example:
        >>> hptio.save({"activation": print}, "model.hpt")
        Traceback (most recent call last):
        hptio.errors.SchemaError: ...
    """


class LimitError(HptioError, ValueError):
    """Input exceeds one of the stated limits.

    Example:
        >>> endless = []
        >>> endless.append(endless)
        >>> hptio.save(endless, "model.hpt")
        Traceback (most recent call last):
        hptio.errors.LimitError: ...
    """


class BaseMismatchError(HptioError, ValueError):
    """A delta was given a base other than the one that it was saved against.

    Example:
        >>> hptio.save({"w": np.ones(9)}, "base.hpt")
        >>> hptio.save({"w": np.ones(9)}, "delta.hpt", base="base.hpt")
        >>> import os
        >>> os.remove("base.hpt")
        >>> hptio.load("delta.hpt")
        Traceback (most recent call last):
        hptio.errors.BaseMismatchError: ...
    """


class HptioWarning(UserWarning):
    """Something was ignored or left out.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=hptio.HptioWarning):
        ...     hptio.save({"step": 7}, "model.safetensors")
        Traceback (most recent call last):
        hptio.errors.HptioWarning: safetensors holds only tensors ...
    """


def warn(message: str) -> None:
    warnings.warn(message, HptioWarning, stacklevel=2)


def listing(heading: str, items: Sequence[str]) -> str:
    return "\n  ".join([f"{heading}:", *items])
