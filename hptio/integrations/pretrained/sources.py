"""Finds the folder that a user's name for a model means, and its files and models.

A web server cannot be listed, so there the usual names of files are tried one by one.
"""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

from hptio.errors import FormatError, HptioError
from hptio.folders.index import ShardIndex, json_in
from hptio.folders.inventory import Component, Role, components_among
from hptio.folders.names import (
    RANKS_MANIFEST,
    RUNTIME_STEMS,
    ModelName,
    is_export,
    is_training_state,
    parse_name,
)
from hptio.folders.options import LoadOptions
from hptio.formats.registry import HPT, SAFETENSORS, TORCH
from hptio.runtime.lazy import require
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder, Src, StorageOptions
from hptio.storage.hub import HubFolder
from hptio.storage.locating import folder_at
from hptio.storage.names import USUAL_COMPANIONS, safe_paths
from hptio.storage.prefetch import IN_FLIGHT, in_background
from hptio.storage.publish.folder import finish_pending_commit
from hptio.storage.remote.http import HttpBackend
from hptio.storage.stored import exists, is_file, stored_at
from hptio.storage.urls import as_path, is_url, redacted
from hptio.tensor.frameworks import Decode

_REPO_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_NOT_FOR_LOADING = re.compile(r"(checkpoint-\d+|onnx|openvino)/")
#: The libraries' keywords about the Hub, and what `storage_options` calls them.
HUB_KEYWORDS = {
    **{name: name for name in ("revision", "token", "cache_dir")},
    **{name: name for name in ("local_files_only", "force_download")},
    "cache_folder": "cache_dir",
}
#: Deep enough for a pipeline's components, and the modules in a sentence-transformers `Router`.
MAX_DEPTH = 3
#: The files to ask for where a folder cannot be listed.
_COMPANIONS = (
    *USUAL_COMPANIONS,
    *("added_tokens.json", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("processor_config.json", "video_preprocessor_config.json", "chat_template.json"),
    *("model_index.json", "scheduler_config.json", "modules.json", "router_config.json"),
    *("config_sentence_transformers.json", "sentence_bert_config.json", "README.md"),
)


def _list_local(root: str, inside: str, depth: int) -> Iterator[str]:
    """Yield a local folder's files. Unreadable ones are skipped: the library may need none."""
    finish_pending_commit(os.path.join(root, inside))
    with suppress(OSError), os.scandir(os.path.join(root, inside)) as entries:
        for entry in entries:
            path = posixpath.join(inside, entry.name)
            if is_file(entry):
                yield path
            elif depth and not entry.name.startswith("."):
                yield from _list_local(root, path, depth - 1)


def _has(folder: Folder, path: str) -> bool:
    with suppress(PermissionError):  # What some servers say of a file that they lack.
        return folder.has(path)
    return False


def _existing(folder: Folder, paths: list[str]) -> Iterator[str]:
    """Yield those of the paths that exist, asking for several at a time."""
    for first in range(0, len(paths), IN_FLIGHT):
        asked = {p: in_background(partial(_has, folder, p)) for p in paths[first:][:IN_FLIGHT]}
        yield from (path for path, answer in asked.items() if answer.result())


def _usual_weight_files(names: Iterable[ModelName]) -> Iterator[str]:
    for name, format in product(names, (SAFETENSORS, HPT, TORCH)):
        yield from (name.file(format), name.index_file(format))
        if format is not HPT:
            yield name.file(format) + HPT.suffix


def _named_subfolders(folder: Folder, path: str) -> list[str]:
    """Give the subfolders that a config file names. The library reports a malformed one."""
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


def _probe(folder: Folder, inside: str, variant: str, depth: int) -> Iterator[str]:
    """Yield the files of a folder that cannot be listed, by trying the usual names."""
    stems = ("model", "diffusion_pytorch_model", "adapter_model")
    models = [ModelName(*each) for each in product(stems, dict.fromkeys(("", variant)))]
    names = [*_COMPANIONS, *_usual_weight_files(models)]
    for path in _existing(folder, [posixpath.join(inside, name) for name in names]):
        yield path
        if ".index." in posixpath.basename(path):
            shards = (posixpath.join(inside, each) for each in ShardIndex.at(folder, path).shards)
            yield from _existing(folder, [s + end for s in shards for end in ("", HPT.suffix)])
        for part in safe_paths(folder.name, _named_subfolders(folder, path)) if depth else ():
            yield from _probe(folder, posixpath.join(inside, part), variant, depth - 1)


def _list_files(folder: Folder, inside: str, variant: str, depth: int) -> list[str]:
    """List the files at the top, and those in the subfolder `inside` to `depth` below it."""
    depths = {"": 0, inside: depth}
    if isinstance(folder, LocalFolder):
        return sorted(path for each in depths.items() for path in _list_local(folder.name, *each))
    if isinstance(folder, HubFolder):
        paths, is_complete = folder.known()
    elif isinstance(folder, RemoteFolder) and isinstance(folder.backend, HttpBackend):
        paths, is_complete = [], False
    else:
        paths, is_complete = folder.walk(), True
    if not is_complete:
        for subfolder, its_depth in depths.items():
            paths += _probe(folder, subfolder, variant, its_depth)
    start = posixpath.join(inside, "")
    return sorted(
        path
        for path in set(paths)
        if "/" not in path or (path.startswith(start) and path.count("/", len(start)) <= depth)
    )


@dataclass(frozen=True, kw_only=True)
class LoadRequest:
    """What the arguments of `from_pretrained` say about finding and reading the weights."""

    subfolder: str = ""
    variant: str = ""
    #: How far below `subfolder` the library may look.
    depth: int = 0
    prefers_torch: bool = False
    #: Whether the class loads in a way of its own, and whether code in the folder may run.
    has_own_loader: bool = False
    trusts_code: bool = False
    base: Src | None = None
    storage_options: StorageOptions = None
    decode: Decode = "auto"
    #: The GPU that the whole model is bound for, if it is to be decoded there.
    device: Any = None
    #: The call's `HUB_KEYWORDS`.
    hub: Mapping[str, Any] = field(default_factory=dict)

    def storage_for(self, *, with_revision: bool) -> StorageOptions:
        """Give the storage options with the Hub's keywords. The revision is not for a base."""
        given = self.storage_options or {}
        hub = {key: value for key, value in self.hub.items() if with_revision or key != "revision"}
        return {**given, "hf": {**given.get("hf", {}), **hub}} if hub else given


def is_repo_id(name: str) -> bool:
    return bool(_REPO_ID.fullmatch(name)) and not exists(name)


def hub_url(src: Src) -> Src:
    """Turn a name such as `org/model`, if no such path exists, into an `hf://` URL."""
    return f"hf://{src}" if isinstance(src, str) and "/" in src and is_repo_id(src) else src


def model_name(model: Component) -> ModelName:
    file = parse_name(posixpath.basename(model.path))
    return file.model if file else ModelName()


@dataclass
class ModelFolder:
    """The folder that a model is loaded from, with its files and the models among them."""

    #: The folder as the user named it, without credentials.
    name: str
    folder: Folder
    paths: list[str]
    #: Those of all subfolders, each in one format.
    models: list[Component]
    #: If the model's own code runs: the other files, which it may read by their names.
    extras: list[str] = field(default_factory=list)


def _is_hpt(path: str) -> bool:
    return path.lower().endswith(HPT.suffix) or f"{HPT.suffix}.index" in path


def _find_models(folder: Folder, paths: list[str], prefers_torch: bool) -> list[Component]:
    models = []
    for model in components_among(folder, paths):
        name = posixpath.basename(model.path)
        file = parse_name(name)
        if model.role is Role.MODEL and (name == RANKS_MANIFEST or (file and file.is_model)):
            copies = model.copies if prefers_torch else []
            models.append(next((c for c in copies if _is_torch(c.path)), model))
    return [model for model in models if not model.problem]


def _is_torch(path: str) -> bool:
    file = parse_name(posixpath.basename(path))
    return file is not None and file.suffix in TORCH.suffixes


def is_unpacked(model: Component, folder: Folder) -> bool:
    """Whether all of a model's files are there as the library knows them."""
    if any(map(folder.stored, model.files)):
        return False
    if _is_hpt(model.path):
        return False
    packed = filter(_is_hpt, model.files[1:])
    return all(path.removesuffix(HPT.suffix) in model.files for path in packed)


def _runs_own_code(source: ModelFolder, request: LoadRequest) -> bool:
    """Whether code other than the library's will load the model, and may read any file."""
    if request.has_own_loader or not request.trusts_code:
        return request.has_own_loader
    with suppress(OSError, HptioError, TypeError):
        if "auto_map" in json_in(source.folder, posixpath.join(request.subfolder, "config.json")):
            return True
    return any(path.endswith(".py") for path in source.paths)


def _extra_files(source: ModelFolder, request: LoadRequest) -> list[str]:
    """List the files at any depth, except the weights that the library itself loads."""
    deeper = _list_files(source.folder, request.subfolder, request.variant, MAX_DEPTH)
    loaded = {(model.inside, model_name(model).stem) for model in source.models}
    loaded |= {(request.subfolder, stem) for stem in RUNTIME_STEMS}

    def is_extra(path: str) -> bool:
        inside, name = posixpath.split(path)
        file = parse_name(name)
        stem = file.model.stem if file and file.is_model else name.partition(".")[0]
        is_loaded = (inside, stem) in loaded and (file.is_model if file else is_export(name))
        return not (is_loaded or is_training_state(stem) or _NOT_FOR_LOADING.match(path))

    return sorted(filter(is_extra, {*source.paths, *deeper}))


def _open_folder(name: str, request: LoadRequest) -> Folder | None:
    options = request.storage_for(with_revision=True)
    if is_repo_id(name):
        errors = require("huggingface_hub.errors", "hub")
        try:
            return folder_at(f"hf://{name}/", options)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError):
            return None  # The library says why, or knows better what a short name means.
    if is_url(name):
        path, mark, _ = name.partition("?")
        if mark or not (folder := folder_at(path.rstrip("/") + "/", options)):
            raise FormatError(f"{redacted(name)} is not a folder; name the one with the config")
        return folder
    if stored_at(name) or (os.path.isfile(name) and _is_hpt(name)):
        raise FormatError(f"{name} is a file; name the folder that holds it and the config")
    return LocalFolder(name) if os.path.isdir(name) else None


def find_model_folder(src: str | os.PathLike[str], request: LoadRequest) -> ModelFolder | None:
    """Find and list the folder that `src` means, or give None to leave `src` to the library."""
    name = as_path(src)
    folder = _open_folder(name, request)
    if folder is None:
        return None
    paths = _list_files(folder, request.subfolder, request.variant, request.depth)
    if is_url(name) and not paths:
        raise FormatError(f"{folder.name} holds no model, or may not be read")
    is_needed = is_url(name) or any(map(_is_hpt, paths)) or any(map(folder.stored, paths))
    models = _find_models(folder, paths, request.prefers_torch) if is_needed else []
    for model in models:
        model.check_duplicate_formats(
            LoadOptions(storage_options=request.storage_for(with_revision=False))
        )
    source = ModelFolder(redacted(name), folder, paths, models)
    if _runs_own_code(source, request):
        source.extras = _extra_files(source, request)
    return source
