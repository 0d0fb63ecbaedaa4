"""hptio's exceptions and its warning. Failures of the operating system stay `OSError`."""

import warnings
from collections.abc import Collection, Sequence
from typing import Literal, TypeAlias, get_args

#: A kind of data loss, which a call refuses unless its `allow=` names it.
Loss: TypeAlias = Literal["drop", "overflow", "unmatched"]
Allow: TypeAlias = Loss | Collection[Loss]
LOSSES: tuple[Loss, ...] = get_args(Loss)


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
    """A value cannot be saved or cast, or a checkpoint does not fit a class or a pattern.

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
    """The call did what was asked, and there is something to know about the result.

    Example:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=hptio.HptioWarning):
        ...     hptio.save({"step": 7}, "model.safetensors", allow="drop")
        Traceback (most recent call last):
        hptio.errors.HptioWarning: safetensors holds only tensors, ...
    """


def warn(message: str) -> None:
    """Issue an `HptioWarning`."""
    warnings.warn(message, HptioWarning, stacklevel=2)


def parse_allow(allow: Allow) -> Collection[Loss]:
    """The value of `allow=` as a collection. Raises `ValueError` for an unknown word."""
    losses = (allow,) if isinstance(allow, str) else allow
    if not (isinstance(losses, Collection) and all(each in LOSSES for each in losses)):
        raise ValueError(f"allow takes one of {', '.join(LOSSES)} or a list of them, not {allow!r}")
    return losses


def refuse_unless(
    loss: Loss, allow: Allow, problem: str, remedy: str, error: type[HptioError] = SchemaError
) -> None:
    """Raise `error`, or only warn of the problem if the caller has allowed this kind of loss."""
    if loss not in parse_allow(allow):
        raise error(f'{problem}\n{remedy}, or accept this with allow="{loss}" (--allow {loss})')
    warn(problem)


def format_list(heading: str, items: Sequence[str]) -> str:
    """A heading and its items for a message, with each item on an indented line."""
    return "\n  ".join([f"{heading}:", *items])
