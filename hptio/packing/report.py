from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class FileReport:
    """What became of one file. In place, a file that needed no change is `kept`."""

    path: str
    new_path: str
    action: Literal["packed", "unpacked", "copied", "kept"]
    source_bytes: int
    stored_bytes: int
    #: The other files that it needs: its base, and those that hold tensors equal to its own.
    needs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """What `pack` or `unpack` did, or after a dry run would do."""

    files: list[FileReport]
    source_bytes: int
    stored_bytes: int
    seconds: float
    dry_run: bool
