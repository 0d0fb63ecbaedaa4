"""Which files a checkpoint is made of, and which base it needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hptio.checkpoint.stored import StoredTensor
from hptio.errors import BaseMismatchError
from hptio.storage.source import Source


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

    def release(self) -> None:
        """The base's tensors may hold buffers and temporary files, which go with them."""
        self.tensors, self.trouble = None, "it has been closed"


@dataclass
class Lineage:
    files: list[Source] = field(default_factory=list)
    links: list[BaseLink] = field(default_factory=list)
    #: Those of its bases, and of theirs.
    base_files: list[Source] = field(default_factory=list)
