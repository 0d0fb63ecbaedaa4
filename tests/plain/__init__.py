"""A slow reader that follows docs/reference/format.md and shares no code with hptio.

It asserts what the specification requires. Each function notes the parts of the format that it
meets in the set `met`, so that tests can tell what their files cover.
"""

from tests.plain.container import Tensor
from tests.plain.files import read_file, read_shards
from tests.plain.ranks import read_ranks
from tests.plain.tree import Instance
from tests.plain.wire import UnknownError

__all__ = ["Instance", "Tensor", "UnknownError", "read_file", "read_ranks", "read_shards"]
