"""The index, which is a msgpack map: its entries, its binary columns, and the `envelope` entry.

Only a file from `pack` has an envelope, which says how to put its original together again.
"""

import io
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgpack

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import ByteRange
from hptio.checkpoint.virtual_file import Envelope, VirtualFile
from hptio.formats.common.survey import survey
from hptio.formats.hpt import nodes
from hptio.formats.hpt.nodes import expect
from hptio.runtime import limits
from hptio.runtime.lazy import np
from hptio.tensor.dtype import Array


class Index(Mapping[str, Any]):
    """The entries of an index. Each is unpacked when asked for, so limits can be checked first.

    msgpack allocates an array's declared length before it reads the items, at every level of
    nesting. So every entry is skipped first, which allocates nothing and fails unless the items
    exist.
    """

    def __init__(self, packed: bytes, where: str) -> None:
        survey("hpt", packed, where)
        stream = msgpack.Unpacker(io.BytesIO(packed), max_buffer_size=len(packed))

        def skip_value() -> Any:
            start = stream.tell()
            stream.skip()
            return memoryview(packed)[start : stream.tell()]

        try:
            self._packed = {
                nodes.expect(nodes.loads(skip_value()), str): skip_value()
                for _ in range(stream.read_map_header())
            }
        except msgpack.StackError:
            raise limits.NESTING.exceeded(where) from None
        except msgpack.UnpackException as error:
            raise ValueError("expected a complete msgpack map") from error
        if stream.tell() != len(packed):
            raise ValueError(f"{len(packed) - stream.tell():,} bytes follow its end")

    def __getitem__(self, key: str) -> Any:
        return nodes.loads(self._packed[key])

    def __contains__(self, key: object) -> bool:
        return key in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)


def pack_column(values: Sequence[int], code: str) -> bytes:
    """Pack integers as a binary column, with a type code of the array module.

    That is little-endian, since the core runs on no other machines.
    """
    return array(code, values).tobytes()


def unpack_columns(table: Any, **codes: str) -> "list[array[int]]":
    """Unpack the named columns of a table, by their type codes. They must be of one length."""
    found = [array(code, expect(table[name], bytes)) for name, code in codes.items()]
    if len(set(map(len, found))) > 1:
        raise ValueError("columns differ in length")
    return found


def unpack_int64_columns(table: Any, **codes: str) -> list[Array]:
    """Unpack columns as `unpack_columns` does, into int64 arrays for arithmetic."""
    return [np.asarray(each).astype(np.int64) for each in unpack_columns(table, **codes)]


#: The feature of a packed file without a tree of its own, whose original is parsed to open it.
OPAQUE = "opaque"
_DIGEST_BYTES = 32


def pack_envelope(envelope: Envelope, numbers: Mapping[StoredTensor, int]) -> dict[str, Any]:
    """Make the `envelope` entry, which says how the tensors make up the file that was packed."""
    ranges = envelope.original.ranges
    return {
        "size": envelope.original.size,
        "sha256": envelope.sha256,
        "mode": envelope.mode,
        "mtime": envelope.mtime,
        "pieces": {
            "tensor": pack_column([numbers[each.tensor] for each in ranges], "I"),
            "size": pack_column([each.size for each in ranges], "Q"),
        },
        "copied": envelope.copied,
    }


def _digest(value: Any) -> bytes:
    if len(expect(value, bytes)) != _DIGEST_BYTES:
        raise ValueError(f"expected {_DIGEST_BYTES} bytes in a SHA-256, found {len(value)}")
    return bytes(value)


def read_envelope(
    fields: Any, tensors: Sequence[StoredTensor], where: str, *, is_opaque: bool
) -> Envelope:
    """Read and check the `envelope` entry."""
    numbers, sizes = unpack_columns(expect(fields, dict)["pieces"], tensor="I", size="Q")
    used, ranges = [0] * len(tensors), []
    for number, size in zip(numbers, sizes, strict=True):
        ranges.append(ByteRange(tensors[number], used[number], size))
        used[number] += size
    if 0 in sizes or used != [tensor.nbytes for tensor in tensors]:
        raise ValueError("the envelope does not use each byte of each tensor once")
    if expect(fields["size"], int) != sum(used):
        raise ValueError("the envelope's size is not the sum of its pieces")
    mode, mtime = expect(fields["mode"], int), expect(fields["mtime"], int)
    if not (0 <= mode <= 0o777 and abs(mtime) < 2**63):
        raise ValueError("the envelope has an impossible mode or time")
    copied = {path: _digest(each) for path, each in expect(fields["copied"], dict).items()}
    return Envelope(
        VirtualFile(ranges, where), _digest(fields["sha256"]), mode, mtime, is_opaque, copied
    )
