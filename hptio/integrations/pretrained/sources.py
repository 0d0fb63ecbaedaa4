"""From what a user calls a model to a folder, and the models in that."""

import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from hptio.errors import FormatError, HptioError
from hptio.folders.index import json_in
from hptio.folders.inventory import Component, Role, components_among
from hptio.folders.names import (
    MANIFEST,
    RUNTIME_STEMS,
    ModelName,
    is_export,
    is_training_state,
    parse,
)
from hptio.folders.options import LoadOptions
from hptio.formats.registry import HPT, TORCH
from hptio.integrations.pretrained.listing import DEEPEST, paths_in
from hptio.runtime.extras import require
from hptio.storage.folder import Folder, LocalFolder, Src, StorageOptions, folder_at
from hptio.storage.stored import exists, stored_at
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


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a call says about where the weights lie."""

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
    hub: Mapping[str, Any] = field(default_factory=dict)

    def options(self, *, pinned: bool) -> StorageOptions:
        """The revision is that of the model, and is not `pinned` for a base."""
        given = self.storage_options or {}
        hub = {key: value for key, value in self.hub.items() if pinned or key != "revision"}
        return {**given, "hf": {**given.get("hf", {}), **hub}} if hub else given


def is_repo_id(name: str) -> bool:
    return bool(_REPO_ID.fullmatch(name)) and not exists(name)


def hub_url(src: Src) -> Src:
    return f"hf://{src}" if isinstance(src, str) and "/" in src and is_repo_id(src) else src


def name_of(model: Component) -> ModelName:
    file = parse(posixpath.basename(model.path))
    return file.model if file else ModelName()


@dataclass
class Origin:
    #: As it was given, without credentials.
    name: str
    folder: Folder
    paths: list[str]
    #: One form of each, in any subfolder.
    models: list[Component]
    #: If the model's own code runs: the other files, which it may read by their names.
    extras: list[str] = field(default_factory=list)


def _is_ours(path: str) -> bool:
    return path.lower().endswith(HPT.suffix) or f"{HPT.suffix}.index" in path


def _models(folder: Folder, paths: list[str], prefers_torch: bool) -> list[Component]:
    models = []
    for model in components_among(folder, paths):
        file = parse(name := posixpath.basename(model.path))
        if model.role is Role.MODEL and (name == MANIFEST or (file and file.is_model)):
            copies = model.copies if prefers_torch else []
            models.append(next((c for c in copies if _is_torch(c.path)), model))
    return [model for model in models if not model.trouble]


def _is_torch(path: str) -> bool:
    file = parse(posixpath.basename(path))
    return file is not None and file.suffix in TORCH.suffixes


def is_plain(model: Component, folder: Folder) -> bool:
    """Whether all of its files are there as the library knows them."""
    if any(map(folder.stored, model.files)):
        return False
    return all(
        not _is_ours(path) or path.removesuffix(HPT.suffix) in model.files
        for path in model.files[1:]
    ) and not _is_ours(model.path)


def _runs_own_code(origin: Origin, request: Request) -> bool:
    if request.has_own_loader or not request.trusts_code:
        return request.has_own_loader
    with suppress(OSError, HptioError, TypeError):
        if "auto_map" in json_in(origin.folder, posixpath.join(request.subfolder, "config.json")):
            return True
    return any(path.endswith(".py") for path in origin.paths)


def _extras(origin: Origin, request: Request) -> list[str]:
    """The files at any depth, but for the forms of the models that the library itself loads."""
    paths = {*origin.paths, *paths_in(origin.folder, request.subfolder, request.variant, DEEPEST)}
    served = {(model.inside, name_of(model).stem) for model in origin.models}
    served |= {(request.subfolder, stem) for stem in RUNTIME_STEMS}

    def is_extra(path: str) -> bool:
        inside, name = posixpath.split(path)
        file = parse(name)
        stem = file.model.stem if file and file.is_model else name.partition(".")[0]
        is_form = (inside, stem) in served and (file.is_model if file else is_export(name))
        return not (is_form or is_training_state(stem) or _NOT_FOR_LOADING.match(path))

    return sorted(filter(is_extra, paths))


def _folder(name: str, request: Request) -> Folder | None:
    options = request.options(pinned=True)
    if is_repo_id(name):
        errors = require("huggingface_hub.errors", "hub")
        try:
            return folder_at(f"hf://{name}/", options)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError):
            return None  # The library says why, or knows better what a short name means.
    if is_url(name):
        path, mark, _ = name.partition("?")
        if mark or not (folder := folder_at(path.rstrip("/") + "/", options)):
            raise FormatError(f"{redacted(name)} is no folder; name the one with the config")
        return folder
    if stored_at(name) or (os.path.isfile(name) and _is_ours(name)):
        raise FormatError(f"{name} is a file; name the folder that holds it and the config")
    return LocalFolder(name) if os.path.isdir(name) else None


def find_origin(src: str | os.PathLike[str], request: Request) -> Origin | None:
    """None if only the library can make sense of `src`."""
    if (folder := _folder(name := as_path(src), request)) is None:
        return None
    paths = paths_in(folder, request.subfolder, request.variant, request.depth)
    if is_url(name) and not paths:
        raise FormatError(f"{folder.name} holds no model, or may not be read")
    is_needed = is_url(name) or any(map(_is_ours, paths)) or any(map(folder.stored, paths))
    models = _models(folder, paths, request.prefers_torch) if is_needed else []
    for model in models:
        model.check_rivals(LoadOptions(storage_options=request.options(pinned=False)))
    origin = Origin(redacted(name), folder, paths, models)
    if _runs_own_code(origin, request):
        origin.extras = _extras(origin, request)
    return origin
