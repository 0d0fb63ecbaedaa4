"""Which files a source has, even where it cannot be listed."""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product

from hptio.errors import HptioError
from hptio.folders.index import ShardIndex, json_in
from hptio.folders.names import ModelName
from hptio.formats.registry import HPT, SAFETENSORS, TORCH
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder
from hptio.storage.hub.folder import HubFolder
from hptio.storage.names import USUAL_COMPANIONS, content_of
from hptio.storage.prefetch import IN_FLIGHT, in_background
from hptio.storage.publish.journal import settle
from hptio.storage.remote.http import HttpStore
from hptio.storage.stored import is_file

#: The components of a pipeline, and the modules inside a sentence-transformers `Router`.
DEEPEST = 3
_COMPANIONS = (
    *USUAL_COMPANIONS,
    *("added_tokens.json", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("processor_config.json", "video_preprocessor_config.json", "chat_template.json"),
    *("model_index.json", "scheduler_config.json", "modules.json", "router_config.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json", "README.md"),
)


def _local(root: str, inside: str, depth: int) -> Iterator[str]:
    """What cannot be read is passed over, since the library may have no use for it."""
    settle(os.path.join(root, inside))
    with suppress(OSError), os.scandir(os.path.join(root, inside)) as entries:
        for entry in entries:
            path = posixpath.join(inside, entry.name)
            if is_file(entry):
                yield path
            elif depth and not entry.name.startswith("."):
                yield from _local(root, path, depth - 1)


def _has(folder: Folder, path: str) -> bool:
    with suppress(PermissionError):  # What some servers say of a file that they lack.
        return folder.has(path)
    return False


def _present(folder: Folder, paths: list[str]) -> Iterator[str]:
    for first in range(0, len(paths), IN_FLIGHT):
        asked = {p: in_background(partial(_has, folder, p)) for p in paths[first:][:IN_FLIGHT]}
        yield from (path for path, answer in asked.items() if answer.result())


def _usual_weights(names: Iterable[ModelName]) -> Iterator[str]:
    for name, format in product(names, (SAFETENSORS, HPT, TORCH)):
        yield from (name.file(format), name.index_file(format))
        if format is not HPT:
            yield name.file(format) + HPT.suffix


def _parts(folder: Folder, path: str) -> list[str]:
    """The subfolders that a file names. The library reports a malformed one."""
    with suppress(HptioError, LookupError, TypeError, AttributeError):
        match posixpath.basename(path):
            case "model_index.json":
                fields = json_in(folder, path).items()
                return [name for name, kind in fields if isinstance(kind, list) and kind[0]]
            case "modules.json":
                return [str(each["path"]) for each in json_in(folder, path) if each["path"]]
            case "router_config.json":
                return list(json_in(folder, path)["types"])
    return []


def _probed(folder: Folder, inside: str, variant: str, depth: int) -> Iterator[str]:
    stems = ("model", "diffusion_pytorch_model", "adapter_model")
    models = [ModelName(*each) for each in product(stems, dict.fromkeys(("", variant)))]
    names = [*_COMPANIONS, *_usual_weights(models)]
    for path in _present(folder, [posixpath.join(inside, name) for name in names]):
        yield path
        if ".index." in posixpath.basename(path):
            shards = (posixpath.join(inside, each) for each in ShardIndex.at(folder, path).shards)
            yield from _present(folder, [s + end for s in shards for end in ("", HPT.suffix)])
        for part in content_of(folder.name, _parts(folder, path)) if depth else ():
            yield from _probed(folder, posixpath.join(inside, part), variant, depth - 1)


def paths_in(folder: Folder, inside: str, variant: str, depth: int) -> list[str]:
    """The files at the top, and those in the subfolder `inside` down to `depth` below it."""
    homes = {"": 0, inside: depth}
    if isinstance(folder, LocalFolder):
        return sorted(path for home in homes.items() for path in _local(folder.name, *home))
    if isinstance(folder, HubFolder):
        paths, is_complete = folder.known()
    elif isinstance(folder, RemoteFolder) and isinstance(folder.store, HttpStore):
        paths, is_complete = [], False
    else:
        paths, is_complete = folder.walk(), True
    if not is_complete:
        paths += [p for home, deep in homes.items() for p in _probed(folder, home, variant, deep)]
    start = posixpath.join(inside, "")
    return sorted(
        path
        for path in set(paths)
        if "/" not in path or (path.startswith(start) and path.count("/", len(start)) <= depth)
    )
