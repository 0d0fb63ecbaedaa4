"""What `convert` does about quantised weights before it edits and casts."""

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import matching
from hptio.errors import FormatError, warn
from hptio.quantised.layer import FLOAT8S
from hptio.quantised.weights import Quantisation


def for_convert(
    source: Checkpoint, dequantize: bool, casts: bool, keep: list[str]
) -> tuple[Checkpoint | None, list[StoredTensor]]:
    """The expanded checkpoint, or else None and the tensors that a cast must leave alone."""
    if not (dequantize or casts):
        return None, []
    found = Quantisation(source)
    kept = [] if dequantize else list(filter(matching(keep), found.codes))
    if kept and len(kept) == len(found.codes) and source.format != "gguf":
        return None, [source[name] for name in found.parts if name in source]
    if kept:
        raise FormatError(
            f"keep matches the quantised {kept[0]!r}, but a cast of {source.name} expands all its "
            "quantised weights or none; with --dequantize, the kept ones come out as float32"
        )
    plain = found.plain()
    if dequantize and (rest := [name for name, t in plain.items() if t.dtype in FLOAT8S]):
        names = ", ".join(map(repr, rest))
        warn(f"float8 tensors with no scale beside them keep their values: {names}")
    return plain, []
