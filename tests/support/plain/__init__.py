"""A slow reader that follows docs/reference/format.md and shares no code with hptio.

It asserts what the specification requires. Each function notes the parts of the format that it
meets in the set `met`, so that tests can tell what their files cover.
"""

from tests.support.plain.container import Tensor
from tests.support.plain.files import read_file, read_shards
from tests.support.plain.ranks import read_ranks
from tests.support.plain.records import read_records
from tests.support.plain.tree import Instance
from tests.support.plain.wire import UnknownError

__all__ = [
    "Instance",
    "Tensor",
    "UnknownError",
    "read_file",
    "read_ranks",
    "read_records",
    "read_shards",
]
