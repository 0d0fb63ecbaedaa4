"""Bounds on what a checkpoint may ask of us, each well above anything real."""

from typing import NamedTuple

from hptio.errors import LimitError


class Limit(NamedTuple):
    what: str
    most: int

    def check(self, found: int, where: str) -> None:
        if found > self.most:
            raise LimitError(f"{where}: {self.what} is {found:,}; the limit is {self.most:,}")


INDEX_BYTES = Limit("the size of the index in bytes", 100_000_000)
RANK = Limit("the rank of a tensor", 64)
NESTING = Limit("the depth of nesting", 64)
TENSOR_BYTES = Limit("the size of the tensors in bytes", 2**50)
PICKLE_OPCODES = Limit("the number of opcodes in the pickle", 10_000_000)
REPEATED_VALUES = Limit("the number of values that the pickle repeats by reference", 1_000_000)
REPEATED_BYTES = Limit("the number of bytes by which views exceed their storages", 2**33)
COLLIDING_KEYS = Limit("the number of keys in one dict or set that share a hash", 1_000)
NPY_HEADER_BYTES = Limit("the size of an array's header in bytes", 10_000)
