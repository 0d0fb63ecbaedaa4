"""Which files a checkpoint is made of, and which other checkpoints it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hptio.checkpoint.stored import StoredTensor
from hptio.errors import BaseMismatchError
from hptio.storage.source import Source
from hptio.tensor.dtype import Array


class ChangedBaseError(BaseMismatchError):
    """The base is there, but lacks what one tensor needs. Others may still be readable."""


@dataclass(eq=False)
class BaseLink:
    """A delta's reference to its base, and the base's tensors once that is open."""

    #: The base's path, relative to the delta's folder.
    location: str | None
    name: str
    #: None until the base is open. Only reading a tensor needs it.
    tensors: Mapping[str, StoredTensor] | None = None
    #: Why the base is not open, for an error message.
    problem: str = "it was not looked for"
    #: Whether the base was found, but is too damaged to open.
    is_damaged: bool = False

    # The rest is only for writing a delta, and lasts from one shard to the next.
    #: The files of the base, and of all that it depends on.
    files: Sequence[Source] = ()
    #: The samples of the base's tensors that the search for counterparts has read.
    samples: dict[Any, Array] = field(default_factory=dict)
    #: Whether any tensor has a counterpart in the base.
    has_counterparts: bool = False

    @property
    def is_open(self) -> bool:
        return self.tensors is not None

    def release(self) -> None:
        """Drop the base's tensors, and with them their buffers and temporary files."""
        self.tensors, self.problem = None, "it has been closed"


@dataclass(eq=False)
class SiblingLink:
    """A packed file's reference to another, which stores tensors that the two have in common."""

    #: The sibling's path, relative to this file's folder. None for this file itself.
    location: str | None
    #: `resolve_reference(offset, like)` gives the tensor of `like`'s size at that offset of the
    #: sibling's original, or raises `BaseMismatchError`. None until the sibling is looked for.
    resolve_reference: Callable[[int, StoredTensor], StoredTensor] | None = None

    @property
    def is_open(self) -> bool:
        return self.resolve_reference is not None


@dataclass
class Dependencies:
    """Everything that reading a checkpoint needs."""

    #: The checkpoint's own files.
    files: list[Source] = field(default_factory=list)
    links: list[BaseLink] = field(default_factory=list)
    #: The files of its bases and siblings, and of theirs.
    base_files: list[Source] = field(default_factory=list)
    siblings: list[SiblingLink] = field(default_factory=list)
    #: All tensors that the originals of packed files are made of, some of which are in no tree.
    packed: list[StoredTensor] = field(default_factory=list)
