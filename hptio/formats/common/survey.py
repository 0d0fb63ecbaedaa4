"""Has the core scan a long index against the limits, before Python builds anything from it.

Python alone would take up to a minute to reach a limit at the end of a long index. A survey refuses
only what the reader would, and skips what it does not understand. So the readers keep their own
checks.
"""

from typing import Literal, TypeAlias

from hptio.runtime import _core, limits
from hptio.storage.source import BytesSource, Source

Syntax: TypeAlias = Literal[
    "hpt", "safetensors", "ftz", "gguf", "flax", "onnx", "pickle", "legacy torch", "pickles"
]

#: An index of so many bytes is built in under a second, whatever it holds.
SHORT_BYTES = 128 << 10
_WINDOW_BYTES = 256 << 10


def survey(syntax: Syntax, source: Source | bytes, where: str, opcodes_used: int = 0) -> None:
    """Raise `LimitError` if the index in `source` exceeds a limit. Short ones are not scanned.

    `opcodes_used` counts the opcodes of the file's earlier pickles.
    """
    if isinstance(source, bytes):
        source = BytesSource(source)
    if source.size <= SHORT_BYTES:
        return
    steps = limits.PROTOBUF_FIELDS if syntax == "onnx" else limits.PICKLE_OPCODES
    long_key = 10**limits.KEY_DIGITS.most
    found = _core.survey(
        syntax,
        lambda offset: source.read(offset, _WINDOW_BYTES),
        source.size,
        limits.INDEX_BYTES.most,
        steps.most - opcodes_used,
        limits.FREE_NAME_LENGTH,
        limits.FREE_VIEWS,
        long_key.to_bytes((long_key.bit_length() + 7) // 8),
    )
    if opcodes_used + found.opcodes > steps.most:
        raise steps.exceeded(where)
    if found.has_long_key:
        raise limits.KEY_DIGITS.exceeded(where)
    for limit, least in [
        (limits.INDEX_BYTES, found.index_bytes),
        (limits.RANK, found.rank),
        (limits.TENSOR_BYTES, found.elements),
        (limits.REPEATED_VALUES, found.values - found.end),
        (limits.NESTING, found.depth),
        (limits.TENSORS, found.tensors),
        (limits.COLLIDING_KEYS, found.colliding_keys),
        (limits.REPEATED_NAMES, found.repeated_names),
        (limits.VIEW_BYTES, found.view_bytes),
    ]:
        if least > limit.most:
            raise limit.exceeded(where)
