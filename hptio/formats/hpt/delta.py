"""Finds the tensors that a file's chunks are differences from, in its bases or in the file itself.

The index's `base` entry says how each such tensor is predicted. Older files may instead have a
`shared` entry, for tensors that equal another.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.dependencies import BaseLink, ChangedBaseError, SiblingLink
from hptio.errors import BaseMismatchError, CorruptError, HptioError
from hptio.formats.hpt.index import unpack_int64_columns
from hptio.formats.hpt.nodes import expect
from hptio.formats.hpt.predictions import (
    BlockValues,
    Entry,
    check_entry,
    entry_of,
    evaluate_entry,
    is_quantised,
    leaves_in,
)
from hptio.relatives.predictions import MAX_SAME_FILE_DEPTH, Leaf, Prediction, leaves_of
from hptio.runtime import limits
from hptio.runtime.lazy import np
from hptio.tensor import DType


@dataclass
class BaseEntryBuilder:
    """Collects the `base` entry while a file is written. Tensors go by their numbers."""

    links: Sequence[BaseLink]
    predictions: dict[int, Prediction] = field(default_factory=dict)
    #: The tensors whose prediction is just a base's tensor of the same dtype and shape.
    plain: set[int] = field(default_factory=set)
    #: The tensors with a chunk that is stored over its prediction.
    used: set[int] = field(default_factory=set)
    crc: bytearray = field(default_factory=bytearray)
    #: Whether any tensor is predicted from another of the same file.
    has_own: bool = False

    def add(self, number: int, tensor: StoredTensor, prediction: Prediction) -> None:
        self.predictions[number] = prediction
        if isinstance(prediction, Leaf) and prediction.base is None:
            self.has_own = True
        elif isinstance(prediction, Leaf):
            named = (self.links[prediction.base or 0].tensors or {})[str(prediction.key)]
            if (named.dtype, named.shape) == (tensor.dtype, tensor.shape):
                self.plain.add(number)

    @property
    def needed(self) -> list[BaseLink]:
        """The bases that some chunk needs."""
        found = {leaf.base for n in self.used for leaf in leaves_of(self.predictions[n])}
        return [link for number, link in enumerate(self.links) if number in found]

    def packed(self, tensors: range, crcs: slice) -> dict[str, Any]:
        """Make the entry for some tensors. It lists only the bases they need, in order of use."""
        numbers: dict[int, int] = {}

        def entry(number: int) -> Entry | str:
            found = entry_of(
                self.predictions[number], lambda n: numbers.setdefault(n, len(numbers))
            )
            return str(found[2]) if number in self.plain and found[1] == 0 else found

        entries = [entry(number) if number in self.used else None for number in tensors]
        bases = [{"location": self.links[n].location, "name": self.links[n].name} for n in numbers]
        first, *others = bases or [{"location": None, "name": None}]
        fields = {**first, "tensors": entries, "crc": self.crc[crcs]}
        return fields | {"others": others} if others else fields


def read_links(fields: Any, where: str) -> list[BaseLink]:
    """Give the bases that a `base` entry names: none if the file predicts only from itself."""
    if expect(fields, dict)["name"] is None:
        return []
    bases = [fields, *expect(fields.get("others", ()), tuple)]
    limits.BASES.check(len(bases), where)
    return [BaseLink(_location(base["location"]), expect(base["name"], str)) for base in bases]


def _location(value: Any) -> str | None:
    return None if value is None else str(expect(value, str))


@dataclass
class OwnTensors:
    """A file's tensors by number, for those that are predicted from them."""

    tensors: dict[int, StoredTensor] = field(default_factory=dict)
    #: For each tensor that is predicted from others of the file, the numbers of those.
    sources: dict[int, set[int]] = field(default_factory=dict)
    #: The number of the first tensor in the table that is being read.
    first: int = 0

    def add(self, tensors: Iterable[StoredTensor]) -> None:
        self.tensors.update(enumerate(tensors, self.first))

    def check(self) -> None:
        """Refuse tensors that are predicted from each other in a circle, or too long a chain."""
        deep = self.sources
        for _ in range(MAX_SAME_FILE_DEPTH):
            deep = {n: each for n, each in deep.items() if any(map(deep.__contains__, each))}
        if deep:
            raise ValueError("tensors are predicted in a circle, or in too long a chain")


class BaseResolver:
    """The `base` entry of an open file. Its methods take a chunk's number in the file."""

    def __init__(
        self,
        fields: Any,
        where: str,
        tensors: Sequence[StoredTensor],
        owners: Sequence[int],
        needed: Mapping[int, bool],
        own: OwnTensors,
    ) -> None:
        """Check the entry. `owners` has the number of each chunk's tensor.

        `needed` has the chunks that are predicted, and whether each is of quantised blocks.
        """
        from hptio.formats.common.rearranged import RangeCache

        self.links, self._where, self._own = read_links(fields, where), where, own
        self._first = own.first
        self._owners, self._entries = owners, expect(fields["tensors"], tuple)
        self.crc = np.frombuffer(expect(fields["crc"], bytes), "<u4").tolist()
        if len(self.crc) != len(owners):
            raise ValueError(f"expected {len(owners)} checksums of the base, found {len(self.crc)}")
        for owner, is_blocks in {(owners[n], is_blocks) for n, is_blocks in needed.items()}:
            if type(entry := self._entries[owner]) is not str or not self.links:
                check_entry(entry, tensors[owner], len(self.links), where)
                if sources := {key for base, key, *_ in leaves_in(entry) if base is None}:
                    own.sources[own.first + owner] = sources
            if is_quantised(entry) != is_blocks:
                raise ValueError("a chunk's codec does not suit its prediction")
        self._is_closed = False
        self._cache, self._predictions = RangeCache(), dict[int, StoredTensor | BlockValues]()

    def close(self) -> None:
        self._predictions.clear()
        self._cache.clear()
        self._own.tensors.clear()
        self._is_closed = True

    def _base_tensor(self, base: int, name: str) -> StoredTensor | None:
        """Look a tensor up in a base. Raises if the base could not be opened."""
        from hptio.checkpoint.stored import UnreadableTensor

        link = self.links[base]
        if link.tensors is None:
            raise (ChangedBaseError if link.is_damaged else BaseMismatchError)(
                f"{self._where} is a delta over {link.name!r:.200}, but {link.problem}. Name the "
                "base with base= or --base (in a conversion to .hpt, --source-base)"
            )
        if isinstance(found := link.tensors.get(name), UnreadableTensor):
            raise ChangedBaseError(found.why)
        return found

    def _resolve(self, base: int | None, key: Any, dtype: DType, size: int) -> StoredTensor:
        """Find the tensor that a leaf of a prediction names, and check its dtype and size."""
        if base is None and self._is_closed:
            raise ValueError(f"I/O operation on closed file {self._where}")
        found = self._own.tensors.get(key) if base is None else self._base_tensor(base, key)
        found = found and (found.blocks or found)
        if found is None or (found.dtype, math.prod(found.shape)) != (dtype, size):
            raise self._mismatch(base, key, f"{size:,} values of {dtype}, found {_describe(found)}")
        return found

    def prediction(self, tensor: StoredTensor, number: int) -> Any:
        """Give the prediction for a chunk's tensor: a tensor, or `BlockValues`."""
        owner = self._owners[number]
        entry = self._entries[owner]
        if type(entry) is str:
            found = self._base_tensor(0, entry)
            if found is None or (found.dtype, found.shape) != (tensor.dtype, tensor.shape):
                raise self._mismatch(0, entry, f"{_describe(tensor)}, found {_describe(found)}")
            return found
        if (prediction := self._predictions.get(owner)) is None:
            prediction = evaluate_entry(entry, tensor.dtype, self._resolve, self._cache)
            prediction = self._predictions.setdefault(owner, prediction)
        return prediction

    def counterpart(self, tensor: StoredTensor, number: int) -> StoredTensor:
        """Give the prediction for a chunk that is not of quantised blocks."""
        found: StoredTensor = self.prediction(tensor, number)
        return found

    def sources(self, tensor: StoredTensor, number: int) -> list[StoredTensor]:
        """Give the tensors that a chunk's prediction reads."""
        if type(entry := self._entries[self._owners[number]]) is str:
            return [self.counterpart(tensor, number)]
        return [self._resolve(base, key, DType(d), n) for base, key, d, n in leaves_in(entry)]

    def source_within(self, number: int) -> StoredTensor | None:
        """Give the tensor of this file, if any, that a chunk's tensor is predicted from."""
        sources = self._own.sources.get(self._first + self._owners[number])
        return self._own.tensors.get(min(sources)) if sources else None

    def mismatch(self, number: int, expected: str) -> HptioError:
        """Make the error for a chunk whose base is not what was `expected`."""
        entry = self._entries[self._owners[number]]
        leaves = [(0, entry)] if type(entry) is str else [each[:2] for each in leaves_in(entry)]
        base, key = leaves[0] if leaves else (None, None)
        return self._mismatch(base, key, expected)

    def _mismatch(self, base: int | None, key: Any, expected: str) -> HptioError:
        if base is None:
            return CorruptError(
                f"{self._where} is damaged: a tensor is predicted from its tensor number {key}, in "
                f"which it expected {expected}. Restore the file from another copy"
            )
        return ChangedBaseError(
            f"{self._where} has the wrong base, or one that has changed: in {key!r:.200} it "
            f"expected {expected}. It was saved over {self.links[base].name!r:.200}; name that "
            "with base= or --base"
        )


def _describe(tensor: StoredTensor | None) -> str:
    return "none" if tensor is None else f"{tensor.dtype} of shape {tensor.shape}"


class SharedResolver:
    """The `shared` entry of an open file. Its methods take a chunk's number in the file."""

    def __init__(
        self, fields: Any, where: str, owners: Mapping[int, int], crc: Sequence[int]
    ) -> None:
        """`owners` has the tensor of each shared chunk, and `crc` is the chunk table's column."""
        self.links = [SiblingLink(_location(each)) for each in expect(fields["files"], tuple)]
        columns = unpack_int64_columns(fields, tensor="I", file="I", offset="Q")
        rows = zip(*(column.tolist() for column in columns), strict=True)
        targets = {tensor: (self.links[file], offset) for tensor, file, offset in rows}
        self._targets: dict[int, tuple[SiblingLink, int]] = {
            number: targets[owner] for number, owner in owners.items()
        }
        self._where, self.crc = where, crc

    def counterpart(self, tensor: StoredTensor, number: int) -> StoredTensor:
        link, offset = self._targets[number]
        if link.resolve_reference is None:
            raise ChangedBaseError(
                f"{self._where} shares tensors with {_file_name(link)}, which cannot be reached"
            )
        return link.resolve_reference(offset, tensor)

    def mismatch(self, number: int, expected: str) -> ChangedBaseError:
        link, offset = self._targets[number]
        return ChangedBaseError(
            f"{self._where} shares tensors with {_file_name(link)}, which has changed since they "
            f"were packed: in the tensor at byte {offset:,} it expected {expected}. Restore that "
            "file"
        )


def _file_name(link: SiblingLink) -> str:
    return "its own original" if link.location is None else f"{link.location!r:.200}"
