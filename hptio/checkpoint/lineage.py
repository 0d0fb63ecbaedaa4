"""Which files a checkpoint is made of, and which others it needs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from hptio.checkpoint.stored import StoredTensor
from hptio.errors import BaseMismatchError
from hptio.storage.source import Source
from hptio.tensor.dtype import Array


class ChangedBaseError(BaseMismatchError):
    """The base is there, but lacks what one tensor needs. Others may still be readable."""


@dataclass(eq=False)
class BaseLink:
    """What a delta's file says about its base, and then what was found."""

    #: Relative to the file's folder.
    location: str | None
    name: str
    #: None until the base is open. Only reading a tensor needs it.
    tensors: Mapping[str, StoredTensor] | None = None
    #: Why it is not open.
    trouble: str = "it was not looked for"
    #: Whether it was found, but is too damaged to open.
    is_damaged: bool = False
    #: For a delta that is being written: the base's files, and those that they lean on.
    files: Sequence[Source] = ()
    #: Likewise: the samples that the search for counterparts has read, and whether it found any.
    samples: dict[Any, Array] = field(default_factory=dict)
    has_counterparts: bool = False

    @property
    def is_open(self) -> bool:
        return self.tensors is not None

    def release(self) -> None:
        """The base's tensors may hold buffers and temporary files, which go with them."""
        self.tensors, self.trouble = None, "it has been closed"


#: Gives the tensor that lies at an offset of some original file, and is as large as another.
Lender: TypeAlias = Callable[[int, StoredTensor], StoredTensor]


@dataclass(eq=False)
class SiblingLink:
    """A file that holds tensors which are equal to ours, and so are not stored again."""

    #: Relative to our file's folder. None for our file itself.
    location: str | None
    #: None until it is looked for. It raises `BaseMismatchError` if the file cannot be had.
    lend: Lender | None = None

    @property
    def is_open(self) -> bool:
        return self.lend is not None


@dataclass
class Lineage:
    files: list[Source] = field(default_factory=list)
    links: list[BaseLink] = field(default_factory=list)
    #: Those of its bases and siblings, and of theirs.
    base_files: list[Source] = field(default_factory=list)
    siblings: list[SiblingLink] = field(default_factory=list)
    #: What the originals of packed files are made of, which is more than their trees hold.
    packed: list[StoredTensor] = field(default_factory=list)
