"""Repositories on the Hugging Face Hub, each read at one commit through the Hub's cache."""

import errno
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from hptio.errors import warn
from hptio.runtime.lazy import require
from hptio.storage import platform
from hptio.storage.folder import Folder
from hptio.storage.names import USUAL_WEIGHTS, safe_paths
from hptio.storage.publish.file import publish, refuse_name
from hptio.storage.retries import retried, retry_delay
from hptio.storage.source import Source, open_path
from hptio.storage.stored import StoreAddress, is_file, is_folder, size_of, stored_at

# The Hub's client parses these differently from version to version, and only with the network.
_URL = re.compile(
    r"""hf:///*(?:(?P<type>model|dataset|space|kernel)s/)?
    (?P<id>[^/@]+(?:/[^/@]+)?+)
    (?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?
    (?:/(?P<path>.*))?""",
    re.VERBOSE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# Beyond this, the list that comes with a repository's description may be cut short.
_MOST_SIBLINGS = 1000


def _not_found(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


def _pause_after(error: BaseException) -> float | None:
    """The least wait before a retry after an error of the Hub's client, or None if it is final."""
    errors = require("huggingface_hub.errors", "hub")
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        return retry_delay(error.response.status_code, error.response.headers)
    # The client's HTTP library differs from version to version: requests, then httpx.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return 0 if kinds & {"RequestException", "TransportError"} else None


class Repo:
    """A repository at one commit: which files it has, and their copies in the Hub's cache.

    The commit is the one that the revision names when this is made.
    """

    def __init__(
        self, repo_type: str, repo_id: str, revision: str | None, options: Mapping[str, Any]
    ) -> None:
        self._hub = require("huggingface_hub", "hub")
        self._api = self._hub.HfApi(endpoint=options.get("endpoint"), token=options.get("token"))
        self._repo = {"repo_id": repo_id, "repo_type": repo_type}
        self._revision = revision or "main"
        prefix = "" if repo_type == "model" else f"{repo_type}s/"
        self.name = f"hf://{prefix}{repo_id}{f'@{revision}' if revision else ''}/"
        folder = f"{repo_type}s/{repo_id}".replace("/", "--")
        cache = options.get("cache_dir") or self._hub.constants.HF_HUB_CACHE
        self._cache = Path(cache).expanduser() / folder
        #: The files that have been fetched again, if the cache is not to be trusted.
        self._downloaded_again: set[str] | None = set() if options.get("force_download") else None
        #: The paths of all its files, where the Hub's API has given them.
        self.files: frozenset[str] | None = None
        #: Why the API has not given them.
        self.failure: Exception | None = None
        #: Whether the user has asked for nothing but the cache.
        self.wants_cache = options.get("local_files_only") or self._hub.constants.HF_HUB_OFFLINE
        if options.get("local_files_only"):
            commit, self.failure = None, ConnectionError("local_files_only is set")
        else:
            commit = self._commit_from_api() or self._commit_from_headers()
            if commit and self._downloaded_again is None and self._is_gated_since_cached(commit):
                warn(f"{self.name} has a newer commit, but refuses it, so the cached one is used")
                commit = self.files = None
        #: False if the commit is only what the cache remembers.
        self.is_online = commit is not None
        self._commit = commit or self._commit_from_cache()
        if not _COMMIT.fullmatch(self._commit):
            raise OSError(errno.EIO, f"expected a commit, found {self._commit!r:.60}", self.name)
        self.pinned = f"hf://{prefix}{repo_id}@{self._commit}"
        self.snapshot = self._cache / "snapshots" / self._commit
        if self.files is None and self.failure is None:
            self.list_files()

    def _commit_from_api(self) -> str | None:
        """Ask the API for the commit and the files. None if it does not answer."""
        errors, timeout = self._hub.errors, self._hub.constants.HF_HUB_ETAG_TIMEOUT
        try:
            info = self._api.repo_info(**self._repo, revision=self._revision, timeout=timeout)
        except (errors.RevisionNotFoundError, errors.HFValidationError):
            raise
        except Exception as error:  # Offline, the type depends on the HTTP library.
            self.failure = error
            return None
        if 0 < len(info.siblings or ()) <= _MOST_SIBLINGS:
            self.files = frozenset(file.rfilename for file in info.siblings)
        return str(info.sha)

    def _commit_from_headers(self) -> str | None:
        """Ask a file for its commit, since mirrors and a rate-limited Hub still serve files."""
        if isinstance(self.failure, self._hub.errors.HfHubHTTPError):
            try:
                return self._head("config.json", self._revision)[1]
            except self._hub.errors.RevisionNotFoundError:
                raise
            except Exception as error:
                if _pause_after(error) is not None:
                    self.failure = error
        return None

    def _is_gated_since_cached(self, commit: str) -> bool:
        """Whether the cache has an older commit, and the Hub refuses us the files of this one.

        A gated repository describes itself to anyone, and serves its card too.
        """
        try:
            cached = (self._cache / "refs" / self._revision).read_text().strip()
            old = self._cache / "snapshots" / cached
            if cached != commit:
                largest = max(filter(is_file, old.rglob("*")), key=size_of)
                self._head(largest.relative_to(old).as_posix(), commit)
        except Exception as error:  # Any other failure is for the download to meet.
            if getattr(getattr(error, "response", None), "status_code", None) in (401, 403):
                self.failure = error
                return True
        return False

    def _commit_from_cache(self) -> str:
        """The commit that the revision named when the cache last saw it."""
        if (self._cache / "snapshots" / self._revision).is_dir():
            return self._revision
        with suppress(FileNotFoundError):
            return (self._cache / "refs" / self._revision).read_text().strip()
        if isinstance(self.failure, self._hub.errors.HfHubHTTPError):
            raise self.failure
        raise self._hub.errors.LocalEntryNotFoundError(
            f"{self.name} is not in the cache, and the Hub cannot be reached: {self.failure}"
        ) from self.failure

    def _head(self, path: str, revision: str) -> tuple[bool, str | None]:
        """Whether the file exists, and at which commit."""
        url = self._hub.hf_hub_url(
            **self._repo, filename=path, revision=revision, endpoint=self._api.endpoint
        )
        try:
            return True, self._api.get_hf_file_metadata(url=url).commit_hash
        except self._hub.errors.EntryNotFoundError as error:
            return False, error.response.headers.get("X-Repo-Commit")

    def list_files(self) -> frozenset[str] | None:
        """Ask for `files` if they are not known yet, and wait for an API that is busy."""
        if self.files is None and self.is_online:
            ask = partial(self._api.list_repo_files, **self._repo, revision=self._commit)
            try:
                self.files = frozenset(retried(ask, _pause_after))
            except Exception as error:
                self.failure = error
        return self.files

    def cached(self) -> list[str]:
        """The paths of the commit's files that are in the cache."""
        files = filter(is_file, self.snapshot.rglob("*"))
        return [file.relative_to(self.snapshot).as_posix() for file in files]

    def has(self, path: str) -> bool:
        if self.files is not None:
            return path in self.files
        if not platform.name_fault(path) and is_file(self.snapshot / path):
            return True
        return self.is_online and retried(partial(self._head, path, self._commit), _pause_after)[0]

    @cached_property
    def _folders(self) -> set[str]:
        return {str(folder) for file in self.files or () for folder in PurePosixPath(file).parents}

    def has_folder(self, path: str) -> bool:
        return is_folder(self.snapshot / path) if self.files is None else path in self._folders

    def fetch(self, path: str) -> str:
        """Download a file unless it is cached, and give its path in the cache."""
        refuse_name(path, self.name + path)
        local = self.snapshot / path
        if not is_file(local) or (
            self._downloaded_again is not None and path not in self._downloaded_again
        ):
            self._download(path)
            if not is_file(local):
                raise OSError(errno.ESTALE, "the server sends the wrong commit", self.name + path)
        self._write_ref()
        return str(local)

    def _download(self, path: str) -> None:
        errors, name = self._hub.errors, self.name + path
        if not self.is_online:
            raise errors.LocalEntryNotFoundError(
                f"{name} is not in the cache, and the Hub cannot be reached: {self.failure}"
            )
        if self.files is not None and path not in self.files:
            raise _not_found(name)
        ask = partial(self._api.hf_hub_download, **self._repo, filename=path, revision=self._commit)
        ask = partial(
            ask, cache_dir=self._cache.parent, force_download=self._downloaded_again is not None
        )
        try:
            retried(ask, _pause_after)  # The client tries again after some failures, but not all.
        except errors.LocalEntryNotFoundError as error:
            # That is a FileNotFoundError, and would pass for a file that the repository lacks.
            raise ConnectionError(
                f"{name} cannot be fetched: {error.__cause__ or error}"
            ) from error
        except errors.EntryNotFoundError as error:
            raise _not_found(name) from error
        if self._downloaded_again is not None:
            self._downloaded_again.add(path)

    def _write_ref(self) -> None:
        """Record the revision's commit in the cache, if that is writable, for use offline.

        The Hub's client does so only when it is asked for the revision, and we ask for the commit.
        """
        ref = self._cache / "refs" / self._revision
        if self.is_online and self._revision != self._commit:
            with suppress(OSError):
                if not (ref.exists() and ref.read_text() == self._commit):
                    ref.parent.mkdir(parents=True, exist_ok=True)
                    with publish(ref, durable=False) as sink:
                        sink.write(self._commit.encode())


class HubFolder(Folder):
    """A folder of a repository. Files are fetched into the Hub's cache when they are opened."""

    def __init__(self, repo: Repo, path: str) -> None:
        self._repo, self._prefix = repo, f"{path}/" if path else ""
        self.name = repo.name + self._prefix

    def pinned(self, name: str) -> str:
        """The URL of a file, or of the folder, at this very commit."""
        return f"{self._repo.pinned}/{self._prefix}{name}".rstrip("/")

    def names(self) -> list[str]:
        # An API that is busy is not waited for, if the usual names find the weights.
        usual = list(filter(self.has, USUAL_WEIGHTS)) if self._repo.files is None else []
        paths = self._inside(self._repo.cached()) if usual else self.walk()
        return sorted({*usual, *(path for path in paths if "/" not in path)})

    def walk(self, complete: bool = False) -> list[str]:
        paths, is_complete = self.known(complete)
        if not is_complete:
            if not paths or (complete and not self._repo.wants_cache):
                why = f"{self.name} cannot be listed: {self._repo.failure}. Try again"
                if paths:
                    why += ", or set HF_HUB_OFFLINE=1 to take only its files in the cache"
                raise ConnectionError(why)
            warn(f"{self.name} cannot be listed, so only its files in the cache are used")
        return paths

    def known(self, complete: bool = False) -> tuple[list[str], bool]:
        """The listing, or without one the files in the cache, and whether that is all of them."""
        files = self._repo.list_files()
        return self._inside(files or self._repo.cached(), complete), files is not None

    def _inside(self, paths: Iterable[str], complete: bool = False) -> list[str]:
        inside = (
            path.removeprefix(self._prefix) for path in paths if path.startswith(self._prefix)
        )
        return safe_paths(self.name, inside, complete)

    def has(self, name: str) -> bool:
        return self._repo.has(posixpath.normpath(self._prefix + name))

    def stored(self, name: str) -> StoreAddress | None:
        return stored_at(self._repo.snapshot / self._prefix / name)

    def open(self, name: str) -> Source:
        path = posixpath.normpath(self._prefix + name)
        if self._repo.has_folder(path):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), self.name + name)
        source = open_path(self._repo.fetch(path))
        source.name = self.name + name
        return source

    def at(self, relative: str) -> Folder:
        path = posixpath.normpath(posixpath.join(self._prefix, relative))
        if path.partition("/")[0] in ("..", ""):
            return super().at(relative)
        return HubFolder(self._repo, "" if path == "." else path)

    def download(self, name: str | None) -> str:
        """Fetch a file, or with no name all the folder's files, and give the local path."""
        if name:
            return self._repo.fetch(self._prefix + name)
        if not (paths := self.walk(complete=True)):
            raise _not_found(self.name)
        for path in paths:
            self._repo.fetch(self._prefix + path)
        return str(self._repo.snapshot / self._prefix)


def is_repo_url(url: str) -> bool:
    """Whether a URL names a repository. The Hub's buckets are ordinary file systems."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def _own_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The storage options that are meant for the Hub."""
    # Other backends have a `token` and an `endpoint` too, and none may get another's token.
    are_ours = str(options.get("token")).startswith("hf_")
    return {**(options if are_ours else {}), **options.get("hf", {})}


def _open_repo(url: str, options: Mapping[str, Any]) -> tuple[Repo, str]:
    """The repository that a URL names, and the path in it."""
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


def locate_on_hub(
    url: str, storage_options: Mapping[str, Any] | None
) -> tuple[HubFolder, str | None]:
    """The folder that a URL names, or the one that holds its file and the file's name."""

    repo, path = retried(
        partial(_open_repo, url, _own_options(storage_options or {})), _pause_after
    )
    if _is_folder(repo, path) or (url.endswith("/") and not repo.has(path)):
        return HubFolder(repo, path), None
    parent, name = posixpath.split(path)
    return HubFolder(repo, parent), name


def cached_path(url: str, storage_options: Mapping[str, Any] | None) -> str | None:
    """Where the cache holds what a URL with a commit names. Nothing is asked of the Hub."""
    match = _URL.fullmatch(url)
    if not (match and _COMMIT.fullmatch(match["revision"] or "")):
        return None
    cache = _own_options(storage_options or {}).get("cache_dir")
    repo, path = _open_repo(url, {"cache_dir": cache, "local_files_only": True})
    return str(repo.snapshot / path)


def snapshot(url: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """Fetch the file or the whole folder that a URL names, and give its path in the cache."""
    folder, name = locate_on_hub(url, storage_options)
    return folder.download(name)
