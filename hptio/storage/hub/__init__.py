"""Repositories on the Hugging Face Hub, each read at one commit through the Hub's cache."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from hptio.runtime.extras import require

if TYPE_CHECKING:
    from hptio.storage.hub.folder import HubFolder
    from hptio.storage.hub.repo import Repo

__all__ = ["cached_path", "is_repo_url", "on_hub", "snapshot"]

# The Hub's client parses these differently from version to version, and only with the network.
_URL = re.compile(
    r"""hf:///*(?:(?P<type>model|dataset|space|kernel)s/)?
    (?P<id>[^/@]+(?:/[^/@]+)?+)
    (?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?
    (?:/(?P<path>.*))?""",
    re.VERBOSE,
)


def is_repo_url(url: str) -> bool:
    """The Hub's buckets have no commits, and are a file system like any other."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def _own_options(options: Mapping[str, Any]) -> dict[str, Any]:
    # Other stores have a `token` and an `endpoint` too, and neither may get the other's token.
    are_ours = str(options.get("token")).startswith("hf_")
    return {**(options if are_ours else {}), **options.get("hf", {})}


def _open_repo(url: str, options: Mapping[str, Any]) -> tuple[Repo, str]:
    from hptio.storage.hub.repo import Repo

    match = _URL.fullmatch(url.rstrip("/"))
    path = (match and match["path"]) or ""
    if not match or (path and {"", ".", ".."} & set(path.split("/"))):
        raise ValueError(f"expected hf://[datasets/]org/name[@revision][/path], found {url!r}")
    revision = unquote(match["revision"] or "") or options.get("revision")
    if options.get("revision") not in (None, revision):
        raise ValueError(f"{url} and storage_options name different revisions")
    if revision and {"", ".", ".."} & set(revision.split("/")):
        raise ValueError(f"expected a branch, a tag or a commit, found {revision!r}")
    repo_type = match["type"] or "model"
    errors = require("huggingface_hub.errors", "hub")
    try:
        return Repo(repo_type, match["id"], revision, options), path
    except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError):
        # The oldest repositories have no owner, so hf://gpt2/config.json may be a file of one.
        name, _, first = match["id"].partition("/")
        if first and not match["revision"]:
            with suppress(OSError, errors.HFValidationError):
                repo = Repo(repo_type, name, revision, options)
                if repo.has(first) or repo.has_folder(first):
                    return repo, f"{first}/{path}".rstrip("/")
        raise


def _is_folder(repo: Repo, path: str) -> bool:
    if not path or repo.has_folder(path):
        return True
    # Without a listing, only the name can tell.
    return repo.files is None and "." not in posixpath.basename(path) and not repo.has(path)


def on_hub(url: str, storage_options: Mapping[str, Any] | None) -> tuple[HubFolder, str | None]:
    """The folder that a URL names, or the one that holds its file and the file's name."""
    from hptio.storage.hub.folder import HubFolder
    from hptio.storage.hub.repo import pause_after
    from hptio.storage.retries import retried

    repo, path = retried(partial(_open_repo, url, _own_options(storage_options or {})), pause_after)
    if _is_folder(repo, path) or (url.endswith("/") and not repo.has(path)):
        return HubFolder(repo, path), None
    parent, name = posixpath.split(path)
    return HubFolder(repo, parent), name


def cached_path(url: str, storage_options: Mapping[str, Any] | None) -> str | None:
    """Where the cache holds what a URL with a commit names. Nothing is asked of the Hub."""
    if not (
        (match := _URL.fullmatch(url)) and re.fullmatch("[0-9a-f]{40}", match["revision"] or "")
    ):
        return None
    cache = _own_options(storage_options or {}).get("cache_dir")
    repo, path = _open_repo(url, {"cache_dir": cache, "local_files_only": True})
    return str(repo.snapshot / path)


def snapshot(url: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """The path in the cache of the file or the whole folder that a URL names, at one commit."""
    folder, name = on_hub(url, storage_options)
    return folder.download(name)
