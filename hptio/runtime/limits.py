"""Limits on the sizes and counts that a file may declare, each well above any real model's."""

from typing import NamedTuple

from hptio.errors import LimitError


class Limit(NamedTuple):
    """The greatest value that is accepted for `what`."""

    what: str
    most: int

    def check(self, found: int, where: str) -> None:
        if found > self.most:
            raise LimitError(f"{where}: {self.what} is {found:,}; the limit is {self.most:,}")

    def exceeded(self, where: str) -> LimitError:
        """The error for a count that was stopped at the limit, and so is not known."""
        return LimitError(f"{where}: {self.what} is over the limit of {self.most:,}")


INDEX_BYTES = Limit("the size of the index in bytes", 100_000_000)
TENSORS = Limit("the number of tensors", 1_000_000)
RANK = Limit("the rank of a tensor", 64)
NESTING = Limit("the depth of nesting", 64)
BASES = Limit("the number of bases in a chain of deltas", 64)
PREDICTION_DEPTH = Limit("the depth of a prediction", 16)
SIBLINGS = Limit("the number of files through which a shared tensor is reached", 8)
TENSOR_BYTES = Limit("the size of the tensors in bytes", 2**50)
PICKLE_OPCODES = Limit("the number of opcodes in the pickle", 10_000_000)
REPEATED_VALUES = Limit("the number of values that the pickle repeats by reference", 1_000_000)
# Python's own, on turning an integer into text.
KEY_DIGITS = Limit("the number of digits in a key", 4300)
COLLIDING_KEYS = Limit("the number of keys in one dict or set that share a hash", 1_000)
NPY_HEADER_BYTES = Limit("the size of an array's header in bytes", 10_000)
TAR_HEADER_BYTES = Limit("the size of the headers of a tar archive in bytes", 8_000_000)
PROTOBUF_FIELDS = Limit("the number of fields in the protobuf messages", 10_000_000)

# Ways for a few bytes to stand for many. Each is free up to a point, and counted from there.
FREE_VIEWS, FREE_TIES, FREE_INFLATION, FREE_NAME_LENGTH = 16, 1000, 64, 256
FREE_DECOMPRESSION, FREE_STEPS = 1100, 16
DECOMPRESSED_BYTES = Limit(
    f"the decompressed size beyond {FREE_DECOMPRESSION:,} times the file's", 2**28
)
VIEW_BYTES = Limit(f"the size of the views beyond {FREE_VIEWS} times their storages", 2**27)
TIED_BYTES = Limit(f"the size of the tied tensors beyond {FREE_TIES:,} copies", 2**30)
INFLATED_BYTES = Limit(
    f"the size of the pickle beyond {FREE_INFLATION} times its stored size", 2**18
)
STACKED_STEPS = Limit(
    f"the number of steps that stacks expand to beyond {FREE_STEPS} for each tensor", 30_000
)
REPEATED_NAMES = Limit(
    f"the number of characters that names repeat of prefixes longer than {FREE_NAME_LENGTH}", 2**25
)
