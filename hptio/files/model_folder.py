"""Replacing the model in a folder, while its other files stay."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from hptio.errors import FormatError, listing, warn
from hptio.files.names import INDEX_SUFFIX
from hptio.files.weights import weights_in
from hptio.formats.common.content import Content
from hptio.formats.registry import SUFFIXES, Format
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder
from hptio.storage.publish.file import publish
from hptio.storage.publish.folder import publish_folder
from hptio.storage.remote.publishing import NewFile, upload_folder

_SUFFIXES = "|".join(map(re.escape, SUFFIXES))
_MODEL_FILE = re.compile(
    rf"(pytorch_)?model((\.safetensors|-[0-9a-f]{{16}})?-\d+-of-\d+)?"
    rf"({_SUFFIXES})({re.escape(INDEX_SUFFIX)})?"
)


class _Afterwards(LocalFolder):
    """A folder as it will be."""

    def __init__(self, path: str, names: Iterable[str]) -> None:
        self.name, self._names = path, sorted(names)

    def names(self) -> list[str]:
        return self._names


def with_fresh_names(
    shards: dict[str, Content], index: dict[str, Any]
) -> tuple[dict[str, Content], dict[str, Any]]:
    """No remote shard is ever overwritten, so an index can only name those of its own save."""
    save = os.urandom(8).hex()
    fresh = {name: name.replace("-", f"-{save}-", 1) for name in shards}
    ((index_name, fields),) = index.items()
    fields["weight_map"] = {tensor: fresh[name] for tensor, name in fields["weight_map"].items()}
    return ({fresh[name]: shard for name, shard in shards.items()}, {index_name: fields})


def present(folder: Folder) -> list[str]:
    with suppress(FileNotFoundError):
        return folder.names()
    return []


def model_files(folder: Folder) -> list[str]:
    """The folder's model in any format, which a new one replaces."""
    return [name for name in present(folder) if _MODEL_FILE.fullmatch(name)]


def check_rivals(folder: Folder, names: list[str]) -> None:
    """Weights under other names are not ours to remove, but must not pass for the new ones."""
    where, kept = folder.name, set(present(folder)) - set(model_files(folder))
    found = weights_in(_Afterwards(where, kept | set(names)))
    rivals = [repr(name) for name in found if name not in names]
    if len(rivals) == len(found):
        raise FormatError(listing(f"{where} holds weights that would hide the new", rivals))
    if rivals:
        warn(f"{where} also holds {', '.join(rivals)}, so name the file when loading from it")


@contextmanager
def new_model(folder: Folder, names: list[str], format: Format, durable: bool) -> Iterator[NewFile]:
    """The files that are made inside take the old model's place together, on a clean exit."""
    check_rivals(folder, names)
    stale = model_files(folder)
    if foreign := [
        name for name in stale if not name.removesuffix(INDEX_SUFFIX).endswith(format.suffixes)
    ]:
        warn(f"the new model in {folder.name} replaces one of another format: {', '.join(foreign)}")
    if isinstance(folder, RemoteFolder):
        # An index goes before its shards, so that it never names one that is gone.
        stale.sort(key=lambda name: "-of-" in name)
        with upload_folder(folder.store, folder.path, stale, fresh=names[:-1]) as new_file:
            yield new_file
        return
    sharded = any("-of-" in name or name.endswith(INDEX_SUFFIX) for name in stale)
    with publish_folder(
        folder.name, lambda: model_files(folder), only_atomically=sharded, durable=durable
    ) as new:
        yield lambda name: publish(os.path.join(new, name), durable=durable)
