"""Edits to a class that keep old files loading, as docs/reference/models.md lists them."""

import enum
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import pytest

from hptio import Renamed, Savable, SchemaError
from tests.support import CountingFile, assert_same, saved, weights


@dataclass
class Old(Savable):
    a: np.ndarray
    b: np.ndarray
    rate: int
    sizes: list[int]
    act: enum.Enum("Act", "RELU GELU")


A, B = weights(3), weights(400_000)
FILE = saved(Old(A, B, 1, [2], Old.__annotations__["act"].GELU))


def test_reordering_adding_widening_and_renaming_the_class():
    activation = enum.Enum("Activation", "SILU RELU GELU")

    @dataclass
    class New(Savable):
        act: activation
        sizes: tuple[int, ...]
        rate: float | None
        b: np.ndarray
        a: np.ndarray
        added: list[int] = field(default_factory=list)

    assert_same(New.load(FILE, strict=True), New(activation.GELU, (2,), 1.0, B, A, []))


def test_a_dropped_field_is_not_read():
    @dataclass
    class New(Savable):
        a: np.ndarray

    file = CountingFile(FILE)
    assert_same(New.load(file).a, A)
    assert file.bytes_read() < 2000
    with pytest.raises(SchemaError, match="'b': is in the file"):
        New.load(FILE, strict=True)


def test_a_renamed_field_whose_name_is_taken_over():
    @dataclass
    class New(Savable):
        first: Annotated[np.ndarray, Renamed("never", "a")]
        a: np.ndarray | None = None

    assert_same(New.load(FILE), New(A, None))
    assert_same(New.load(saved(New(B, A))), New(B, A))


def test_renames_in_a_chain():
    @dataclass
    class New(Savable):
        b: Annotated[np.ndarray | None, Renamed("a")] = None
        c: Annotated[np.ndarray | None, Renamed("b")] = None

    assert_same(New.load(FILE), New(A, B))


def test_edits_that_old_files_cannot_follow():
    @dataclass
    class New(Savable):
        act: enum.Enum("Act", "RELU SWISH")
        needed: int

    with pytest.raises(SchemaError, match=r"(?s)no member 'GELU'.*'needed': is not in the file"):
        New.load(FILE)
