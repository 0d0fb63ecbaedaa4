"""A GGUF model in several parts, as llama.cpp splits one."""

import os
import re
from contextlib import ExitStack

from hptio.checkpoint import Checkpoint
from hptio.errors import CorruptError, warn
from hptio.folders.names import parts_of
from hptio.folders.sets.inside import Read
from hptio.folders.sets.joining import whole_of
from hptio.storage.folder import Folder

_NUMBER, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"


def _alone(part: Checkpoint, count: int, missing: list[str]) -> Checkpoint:
    warn(f"{part.name} is one of {count} parts of a model, and has only its own tensors")
    why = f"it is one of {count} parts, which must lie in one folder under their own names"
    part.omitted[("<other parts>",)] = f"{missing[0]!r} is missing" if missing else why
    return part


def joined(part: Checkpoint, folder: Folder | None, read: Read) -> Checkpoint:
    """The whole model, if this is a part of one."""
    stated = part.metadata.get(_COUNT, "")
    if not re.fullmatch(r"[0-9]{1,5}", stated) or (count := int(stated)) < 2:
        return part
    # They follow from the name of one part, and never from its content.
    names = parts_of(os.path.basename(part.name))
    names = names if len(names) == count else []
    if not (names or part.format.startswith("gguf")):
        return part
    missing = next(([name] for name in names if folder and not folder.has(name)), [])
    if folder is None or missing or not names:
        return _alone(part, count, missing)
    with ExitStack() as opened:
        opened.enter_context(part)
        own = os.path.basename(part.name)
        parts = [
            part if name == own else opened.enter_context(read(folder.open(name))) for name in names
        ]
        tensors = {name: each[name] for each in parts for name in each}
        for number, each in enumerate(parts):
            found = [each.metadata.get(key) for key in (_NUMBER, _COUNT, _TENSORS)]
            if found != [str(number), stated, str(len(tensors))] or (
                number == 0 and len(tensors) != sum(map(len, parts))
            ):
                raise CorruptError(
                    f"{each.name} is not part {number + 1} of {count} of a model with these "
                    f"{len(tensors):,} tensors; copy all the parts of one split"
                )
        return whole_of(parts, tensors, parts[0].name, opened, (_NUMBER, _COUNT, _TENSORS))
