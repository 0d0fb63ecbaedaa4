"""The `base` entry of the index: which chunks are predicted from other tensors, and how."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.lineage import BaseLink, ChangedBaseError
from hptio.errors import BaseMismatchError, CorruptError, HptioError
from hptio.formats.hpt.nodes import expect
from hptio.formats.hpt.predictions import (
    BlockValues,
    Entry,
    check_depth,
    check_entry,
    counterpart_of,
    entry_of,
    is_quantised,
    leaves_in,
)
from hptio.relatives.predictions import DEEPEST_WITHIN, Leaf, Prediction, leaves_of
from hptio.runtime import limits
from hptio.runtime.lazy import np
from hptio.tensor import DType


@dataclass
class DeltaColumns:
    """What a writer gathers for the entry. Tensors go by their numbers."""

    links: Sequence[BaseLink]
    predictions: dict[int, Prediction] = field(default_factory=dict)
    #: Those that are just a base's tensor of the same dtype and shape.
    plain: set[int] = field(default_factory=set)
    #: Those with a chunk that came to need its prediction.
    used: set[int] = field(default_factory=set)
    crc: bytearray = field(default_factory=bytearray)
    #: Whether any is predicted from the file itself.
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
        found = {leaf.base for n in self.used for leaf in leaves_of(self.predictions[n])}
        return [link for number, link in enumerate(self.links) if number in found]

    def packed(self, tensors: range, crcs: slice) -> dict[str, Any]:
        """Only the bases that these tensors need are listed, in the order of their first use."""
        numbers: dict[int, int] = {}

        def entry(number: int) -> Entry | str:
            found = entry_of(
                self.predictions[number], lambda n: numbers.setdefault(n, len(numbers))
            )
            return str(found[2]) if number in self.plain and found[1] == 0 else found

        entries = [entry(number) if number in self.used else None for number in tensors]
        places = [{"location": self.links[n].location, "name": self.links[n].name} for n in numbers]
        first, *others = places or [{"location": None, "name": None}]
        fields = {**first, "tensors": entries, "crc": self.crc[crcs]}
        return fields | {"others": others} if others else fields


def read_links(fields: Any, where: str) -> list[BaseLink]:
    """The bases that the entry names. It has none if the file predicts only from itself."""
    if expect(fields, dict)["name"] is None:
        return []
    places = [fields, *expect(fields.get("others", ()), tuple)]
    limits.BASES.check(len(places), where)
    return [
        BaseLink(
            None if at["location"] is None else expect(at["location"], str), expect(at["name"], str)
        )
        for at in places
    ]


@dataclass
class OwnTensors:
    """A file's tensors by number, for those that are predicted from them."""

    tensors: dict[int, StoredTensor] = field(default_factory=dict)
    #: For each that is so predicted, the numbers of its sources.
    sources: dict[int, set[int]] = field(default_factory=dict)
    #: The number of the first tensor in the table that is being read.
    first: int = 0

    def add(self, tensors: Iterable[StoredTensor]) -> None:
        self.tensors.update(enumerate(tensors, self.first))

    def check(self) -> None:
        check_depth(self.sources, DEEPEST_WITHIN)


class Delta:
    """The entry of an open file. Chunks go by their number in the file."""

    def __init__(
        self,
        fields: Any,
        where: str,
        tensors: Sequence[StoredTensor],
        owners: Sequence[int],
        needed: Mapping[int, bool],
        own: OwnTensors,
    ) -> None:
        """`owners` has the tensor of each chunk.

        `needed` has the chunks that are predicted, and whether each is of quantised blocks.
        """
        from hptio.formats.common.arranged import Cache

        self.links, self._where, self._own = read_links(fields, where), where, own
        self._first = own.first
        self._owners, self._entries = owners, expect(fields["tensors"], tuple)
        self.crc = np.frombuffer(expect(fields["crc"], bytes), "<u4").tolist()
        if len(self.crc) != len(owners):
            raise ValueError("the base has checksums for another number of chunks")
        for owner, is_blocks in {(owners[n], is_blocks) for n, is_blocks in needed.items()}:
            if type(entry := self._entries[owner]) is not str or not self.links:
                check_entry(entry, tensors[owner], len(self.links), where)
                if sources := {key for base, key, *_ in leaves_in(entry) if base is None}:
                    own.sources[own.first + owner] = sources
            if is_quantised(entry) != is_blocks:
                raise ValueError("a chunk's codec does not suit its prediction")
        self._is_closed = False
        self._cache, self._made = Cache(), dict[int, StoredTensor | BlockValues]()

    def close(self) -> None:
        self._made.clear()
        self._cache.clear()
        self._own.tensors.clear()
        self._is_closed = True

    def _named(self, base: int, name: str) -> StoredTensor | None:
        from hptio.checkpoint.derived import LostTensor

        link = self.links[base]
        if link.tensors is None:
            raise (ChangedBaseError if link.is_damaged else BaseMismatchError)(
                f"{self._where} is a delta over {link.name!r:.200}, but {link.trouble}. Name the "
                "base with base= or --base (in a conversion to .hpt, --source-base)"
            )
        if isinstance(found := link.tensors.get(name), LostTensor):
            raise ChangedBaseError(found.why)
        return found

    def _resolve(self, base: int | None, key: Any, dtype: DType, size: int) -> StoredTensor:
        if base is None and self._is_closed:
            raise ValueError(f"I/O operation on closed file {self._where}")
        found = self._own.tensors.get(key) if base is None else self._named(base, key)
        found = found and (found.blocks or found)
        if found is None or (found.dtype, math.prod(found.shape)) != (dtype, size):
            raise self._mismatch(base, key, f"{size:,} values of {dtype}, found {_kind(found)}")
        return found

    def prediction(self, tensor: StoredTensor, number: int) -> Any:
        """For a chunk's tensor: a tensor with the bytes that are expected, or `BlockValues`."""
        entry = self._entries[owner := self._owners[number]]
        if type(entry) is str:
            found = self._named(0, entry)
            if found is None or (found.dtype, found.shape) != (tensor.dtype, tensor.shape):
                raise self._mismatch(0, entry, f"{_kind(tensor)}, found {_kind(found)}")
            return found
        if (made := self._made.get(owner)) is None:
            made = counterpart_of(entry, tensor.dtype, self._resolve, self._cache)
            made = self._made.setdefault(owner, made)
        return made

    def counterpart(self, tensor: StoredTensor, number: int) -> StoredTensor:
        found: StoredTensor = self.prediction(tensor, number)
        return found

    def sources(self, tensor: StoredTensor, number: int) -> list[StoredTensor]:
        """The tensors that a chunk's prediction reads."""
        if type(entry := self._entries[self._owners[number]]) is str:
            return [self.counterpart(tensor, number)]
        return [self._resolve(base, key, DType(d), n) for base, key, d, n in leaves_in(entry)]

    def source_within(self, number: int) -> StoredTensor | None:
        """The tensor of this file, if any, that a chunk's tensor is predicted from."""
        sources = self._own.sources.get(self._first + self._owners[number])
        return self._own.tensors.get(min(sources)) if sources else None

    def mismatch(self, number: int, expected: str) -> HptioError:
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


def _kind(tensor: StoredTensor | None) -> str:
    return "none" if tensor is None else f"{tensor.dtype} of shape {tensor.shape}"
