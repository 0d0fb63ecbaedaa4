from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Action: TypeAlias = Literal["packed", "unpacked", "copied", "kept"]


@dataclass(frozen=True)
class FileReport:
    """What became of one file. In place, a file that needed no change is `kept`."""

    path: str
    new_path: str
    action: Action
    source_bytes: int
    stored_bytes: int
    #: Its base, if it is a delta.
    needs: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    """What `pack` or `unpack` did, or after a dry run would do."""

    files: list[FileReport]
    source_bytes: int
    stored_bytes: int
    seconds: float
    dry_run: bool
