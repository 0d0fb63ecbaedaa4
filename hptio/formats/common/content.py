from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.tree import Node
from hptio.compress.settings import Inherited, Settings
from hptio.errors import Allow

if TYPE_CHECKING:
    from hptio.relatives.counterparts import Placement


@dataclass
class Content:
    """What a format is asked to write."""

    root: Node
    metadata: dict[str, str] = field(default_factory=dict)
    #: For the tensors that have none of their own in `settings`.
    default: Settings = field(default_factory=lambda: Inherited().settings)
    settings: Mapping[StoredTensor, Settings] = field(default_factory=dict)
    #: The header of the safetensors file that this came from.
    safetensors_header: bytes | None = None
    #: Given with a header that was made for these very tensors, and so needs no check.
    names_by_offset: list[str] | None = None
    #: An open base, to store differences from.
    base: BaseLink | None = None
    #: For the tensors that are pieces of larger ones, which the base may hold whole.
    placements: Mapping[StoredTensor, Placement] = field(default_factory=dict)
    allow: Allow = ()
    #: Whether its records would come back otherwise from their tensors' names alone.
    needs_classes: bool = False
    #: For a folder: the number of each name's shard, in place of a limit on their size.
    shards: Mapping[str, int] | None = None


def checked_metadata(metadata: Mapping[str, str] | None) -> dict[str, str]:
    for key, value in (metadata or {}).items():
        if not (isinstance(key, str) and isinstance(value, str)):
            raise TypeError(f"metadata maps strings to strings, not {key!r} to {value!r}")
    return {str.__str__(key): str.__str__(value) for key, value in (metadata or {}).items()}
