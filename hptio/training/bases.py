"""The base of a whole run, which each of its checkpoints is a delta over."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hptio.errors import HptioError
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.folders.packed import packed_name
from hptio.storage import platform
from hptio.storage.folder import Src
from hptio.storage.listing import names_used
from hptio.storage.urls import is_url


def holds_base(path: str | os.PathLike[str], base: object) -> bool:
    """Whether removing a file or a folder would take the base away from the saves to come."""
    if not isinstance(base, str) or is_url(base):
        return base == os.fspath(path)
    going = Path(platform.resolve(os.path.dirname(path)), os.path.basename(path))
    names = [*names_used(base), *names_used(packed_name(base)), platform.resolve(base)]
    return any(Path(name).is_relative_to(going) for name in names)


def base_to_resume(checkpoint: Src, base: Any) -> Any:
    """The run's base, unless the checkpoint finds its own, which may be another."""
    if base is None:
        return None
    with suppress(OSError, HptioError), open_checkpoint(checkpoint, LoadOptions()) as opened:
        if all(link.is_open for link in opened.lineage.links):
            return None
    return base
