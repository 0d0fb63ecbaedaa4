"""The `base` entry of the index: which tensors and chunks lean on another checkpoint."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hptio import _core
from hptio.checkpoint import StoredTensor
from hptio.checkpoint.derived import DeviceTensor, LostTensor, MemoryTensor
from hptio.checkpoint.lineage import BaseLink, ChangedBaseError
from hptio.checkpoint.tree import Node, Path, dotted, paths_by_tensor
from hptio.errors import BaseMismatchError, warn
from hptio.formats.hpt.nodes import expect


def _fits(tensor: StoredTensor, other: StoredTensor | None) -> bool:
    return other is not None and (other.dtype, other.shape) == (tensor.dtype, tensor.shape)


def _has_name(path: Path) -> bool:
    """Only strings and integers make a name: the text of other keys can change between runs."""
    return all(type(step) in (str, int) for step in path)


def counterparts_in(base: Node) -> dict[str, StoredTensor]:
    """A name that two places share names neither."""
    named = [
        (dotted(path), tensor)
        for tensor, paths in paths_by_tensor(base).items()
        for path in filter(_has_name, paths)
    ]
    uses = Counter(name for name, _ in named)
    return {name: tensor for name, tensor in named if uses[name] == 1}


@dataclass
class DeltaColumns:
    """What a writer gathers for the entry."""

    link: BaseLink
    names: list[str | None] = field(default_factory=list)
    crc: bytearray = field(default_factory=bytearray)

    def match(self, tensor: StoredTensor, paths: Iterable[Path]) -> StoredTensor | None:
        """The next tensor's counterpart. A base may hold tied tensors under one of their names."""
        base = self.link.tensors or {}
        names = map(dotted, filter(_has_name, paths))
        name = next((name for name in names if _fits(tensor, base.get(name))), None)
        self.names.append(name)
        return None if name is None else base[name]

    def packed(self, tensors: slice, crcs: slice) -> dict[str, Any]:
        return {
            "location": self.link.location,
            "name": self.link.name,
            "tensors": self.names[tensors],
            "crc": self.crc[crcs],
        }


def _is_same_memory(tensor: StoredTensor, other: StoredTensor) -> bool:
    if isinstance(tensor, MemoryTensor) and isinstance(other, MemoryTensor):
        return _core.address(tensor.memory) == _core.address(other.memory)
    if isinstance(tensor, DeviceTensor) and isinstance(other, DeviceTensor):
        return bool(tensor.memory.data_ptr() == other.memory.data_ptr())
    return False


def useful_base(root: Node, base: BaseLink | None) -> BaseLink | None:
    """The base, unless it has nothing to offer or is the very memory that is being saved."""
    if base and (paths := paths_by_tensor(root)):
        columns = DeltaColumns(base)
        pairs = ((tensor, columns.match(tensor, each)) for tensor, each in paths.items())
        if any(other and not _is_same_memory(tensor, other) for tensor, other in pairs):
            return base
        if all(name is None for name in columns.names):
            warn(f"no tensor has the name, dtype and shape of one in {base.name}, so all are whole")
        elif None in columns.names:
            return base  # Frozen tensors, beside new ones.
        else:
            warn("the base holds the very tensors that are saved, so all are whole; give a copy")
    return None


class Delta:
    """The entry of an open file. Chunks go by their number in the file."""

    def __init__(self, fields: Any, where: str, owners: Sequence[int], needed: Iterable[int]):
        """`owners` has the tensor of each chunk, and `needed` the chunks that lean on the base."""
        location = expect(fields, dict)["location"]
        self.link = BaseLink(
            None if location is None else expect(location, str), expect(fields["name"], str)
        )
        names = expect(fields["tensors"], tuple)
        self._names = {number: expect(names[owners[number]], str) for number in needed}
        self.crc = np.frombuffer(expect(fields["crc"], bytes), "<u4").tolist()
        if len(self.crc) != len(owners):
            raise ValueError("the base has checksums for another number of chunks")
        self._where = where

    def counterpart(self, tensor: StoredTensor, number: int) -> StoredTensor:
        link, name = self.link, self._names[number]
        if link.tensors is None:
            raise (ChangedBaseError if link.is_damaged else BaseMismatchError)(
                f"{self._where} is a delta over {link.name!r:.200}, but {link.trouble}. Name the "
                "base with base= or --base (in a conversion to .hpt, --source-base)"
            )
        found = link.tensors.get(name)
        if isinstance(found, LostTensor):
            raise ChangedBaseError(found.why)
        if found is None or not _fits(tensor, found):
            what = "none" if found is None else f"{found.dtype} of shape {found.shape}"
            raise self.mismatch(number, f"{tensor.dtype} of shape {tensor.shape}, found {what}")
        return found

    def mismatch(self, number: int, expected: str) -> ChangedBaseError:
        name = self._names[number]
        return ChangedBaseError(
            f"{self._where} has the wrong base, or one that has changed: in {name!r:.200} it "
            f"expected {expected}. It was saved over {self.link.name!r:.200}; name that with base= "
            "or --base"
        )
