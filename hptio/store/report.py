"""What the store's methods return."""

from dataclasses import dataclass, field
from typing import Literal

from hptio.store.links import LinkStatus


@dataclass
class FileOutcome:
    """What became of one file."""

    #: As people know it: in a Hub cache, the snapshot's link to the blob.
    path: str
    #: "duplicate" is a file whose bytes were in the store, "learnt" a link that had been moved or
    #: copied, and "rebased" an earlier file that now lies over a better base.
    action: Literal["stored", "duplicate", "learnt", "rebased", "restored", "removed", "left"]
    #: What it took on the disk before, and takes now.
    source_bytes: int = 0
    stored_bytes: int = 0
    id: str | None = None
    #: The paths of the files that it is stored over.
    bases: list[str] = field(default_factory=list)
    #: Why it was left.
    why: str = ""


@dataclass
class StoreReport:
    """What a call did, or after a dry run would do."""

    files: list[FileOutcome]
    seconds: float
    dry_run: bool = False
    source_bytes: int = field(init=False)
    stored_bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.source_bytes = sum(file.source_bytes for file in self.files)
        self.stored_bytes = sum(file.stored_bytes for file in self.files)


@dataclass
class Member:
    """One object of a store."""

    #: The SHA-256 of its original.
    id: str
    #: The path that people know it by, or else the start of its id.
    name: str
    source_bytes: int
    stored_bytes: int
    #: The ids of those that it is stored over.
    bases: list[str]
    links: list[LinkStatus]


@dataclass
class VerifiedStore:
    """A store without damage. `nbytes` counts the originals."""

    objects: int
    nbytes: int
    seconds: float
