"""The index as Python values, made only of what is known to be there."""

import io
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack

from hptio.formats.common.survey import survey
from hptio.formats.hpt import nodes
from hptio.runtime import limits


class Index(Mapping[str, Any]):
    """Unpacks a value each time it is asked for, so that a limit is met before the bulk is made.

    msgpack allocates an array's declared length before it reads the items, at every level of
    nesting. So all is skipped first, which allocates nothing and fails unless the items exist.
    """

    def __init__(self, packed: bytes, where: str) -> None:
        survey("hpt", packed, where)
        stream = msgpack.Unpacker(io.BytesIO(packed), max_buffer_size=len(packed))

        def skipped() -> Any:
            start = stream.tell()
            stream.skip()
            return memoryview(packed)[start : stream.tell()]

        try:
            self._packed = {
                nodes.expect(nodes.loads(skipped()), str): skipped()
                for _ in range(stream.read_map_header())
            }
        except msgpack.StackError:
            raise limits.NESTING.exceeded(where) from None
        except msgpack.UnpackException as error:
            raise ValueError("it is no complete msgpack map") from error
        if stream.tell() != len(packed):
            raise ValueError("bytes follow it")

    def __getitem__(self, key: str) -> Any:
        return nodes.loads(self._packed[key])

    def __contains__(self, key: object) -> bool:
        return key in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)
