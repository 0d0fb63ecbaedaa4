"""The `envelope` entry of the index: how the tensors make up the file that was packed."""

from collections.abc import Mapping, Sequence
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.envelope import Envelope
from hptio.checkpoint.ranges import ByteRange
from hptio.formats.hpt.columns import column, values_of
from hptio.formats.hpt.nodes import expect

#: The feature of a file whose checkpoint is that of its original.
OPAQUE = "opaque"
_DIGEST_BYTES = 32


def pack_envelope(envelope: Envelope, numbers: Mapping[StoredTensor, int]) -> dict[str, Any]:
    ranges = envelope.original.ranges
    return {
        "size": envelope.original.size,
        "sha256": envelope.sha256,
        "mode": envelope.mode,
        "mtime": envelope.mtime,
        "pieces": {
            "tensor": column([numbers[each.tensor] for each in ranges], "I"),
            "size": column([each.size for each in ranges], "Q"),
        },
        "copied": envelope.copied,
    }


def _digest(value: Any) -> bytes:
    if len(expect(value, bytes)) != _DIGEST_BYTES:
        raise ValueError("a SHA-256 has the wrong size")
    return bytes(value)


def read_envelope(
    fields: Any, tensors: Sequence[StoredTensor], where: str, *, is_opaque: bool
) -> Envelope:
    numbers, sizes = values_of(expect(fields, dict)["pieces"], tensor="I", size="Q")
    used, ranges = [0] * len(tensors), []
    for number, size in zip(numbers, sizes, strict=True):
        ranges.append(ByteRange(tensors[number], used[number], size))
        used[number] += size
    if 0 in sizes or used != [tensor.nbytes for tensor in tensors]:
        raise ValueError("the envelope does not use each byte of each tensor once")
    if expect(fields["size"], int) != sum(used):
        raise ValueError("the envelope has two sizes")
    mode, mtime = expect(fields["mode"], int), expect(fields["mtime"], int)
    if not (0 <= mode <= 0o777 and abs(mtime) < 2**63):
        raise ValueError("the envelope has an impossible mode or time")
    copied = {path: _digest(each) for path, each in expect(fields["copied"], dict).items()}
    return Envelope(
        Assembled(ranges, where), _digest(fields["sha256"]), mode, mtime, is_opaque, copied
    )
