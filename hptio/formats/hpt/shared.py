"""The `shared` entry, in which earlier releases gave the tensors that equal another."""

from collections.abc import Mapping, Sequence
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import ChangedBaseError, SiblingLink
from hptio.formats.hpt.columns import columns
from hptio.formats.hpt.nodes import expect


class Shared:
    """The entry of an open file. Chunks go by their number in the file."""

    def __init__(
        self, fields: Any, where: str, owners: Mapping[int, int], crc: Sequence[int]
    ) -> None:
        """`owners` has the tensor of each shared chunk, and `crc` is the chunk table's column."""
        self.links = [
            SiblingLink(None if location is None else expect(location, str))
            for location in expect(fields["files"], tuple)
        ]
        rows = (each.tolist() for each in columns(fields, tensor="I", file="I", offset="Q"))
        places = {n: (self.links[file], offset) for n, file, offset in zip(*rows, strict=True)}
        self._places: dict[int, tuple[SiblingLink, int]] = {
            number: places[owner] for number, owner in owners.items()
        }
        self._where, self.crc = where, crc

    def counterpart(self, tensor: StoredTensor, number: int) -> StoredTensor:
        link, offset = self._places[number]
        if link.lend is None:
            raise ChangedBaseError(
                f"{self._where} shares tensors with {_named(link)}, which cannot be reached"
            )
        return link.lend(offset, tensor)

    def mismatch(self, number: int, expected: str) -> ChangedBaseError:
        link, offset = self._places[number]
        return ChangedBaseError(
            f"{self._where} shares tensors with {_named(link)}, which has changed since they were "
            f"packed: in the tensor at byte {offset:,} it expected {expected}. Restore that file"
        )


def _named(link: SiblingLink) -> str:
    return "its own original" if link.location is None else f"{link.location!r:.200}"
