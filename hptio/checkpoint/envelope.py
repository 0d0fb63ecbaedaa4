from dataclasses import dataclass, field

from hptio.checkpoint.assembled import Assembled


@dataclass
class Envelope:
    """The file that a checkpoint was packed from."""

    original: Assembled
    sha256: bytes
    #: Its permission bits, and when it was last modified, in nanoseconds since 1970.
    mode: int
    mtime: int
    #: Whether the checkpoint has no tree of its own, and is whatever `original` holds.
    is_opaque: bool = False
    #: The SHA-256 of files that were copied along, by their paths from this file's folder.
    copied: dict[str, bytes] = field(default_factory=dict)
