"""One commit of a repository: which files it has, and their copies in the Hub's cache."""

import errno
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from hptio.errors import warn
from hptio.runtime.extras import require
from hptio.storage import platform
from hptio.storage.publish.file import publish, refuse_name
from hptio.storage.retries import asked_pause, retried
from hptio.storage.stored import is_file, is_folder, size_of

_COMMIT = re.compile(r"[0-9a-f]{40}")
# Beyond this, the list that comes with a repository's description may be cut short.
_MOST_SIBLINGS = 1000


def missing(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


def pause_after(error: BaseException) -> float | None:
    """For `retried`, from a failure of the Hub's client."""
    errors = require("huggingface_hub.errors", "hub")
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HfHubHTTPError):
        return asked_pause(error.response.status_code, error.response.headers)
    # The client's HTTP library differs from version to version: requests, then httpx.
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return 0 if kinds & {"RequestException", "TransportError"} else None


class Repo:
    """A repository at the commit that its revision names when this is made."""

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
        self._renewed: set[str] | None = set() if options.get("force_download") else None
        #: The paths of all its files, where the Hub's API has given them.
        self.files: frozenset[str] | None = None
        #: Why it has not.
        self.failure: Exception | None = None
        #: Whether the user has asked for nothing but the cache.
        self.wants_cache = options.get("local_files_only") or self._hub.constants.HF_HUB_OFFLINE
        if options.get("local_files_only"):
            commit, self.failure = None, ConnectionError("local_files_only is set")
        else:
            commit = self._described() or self._served()
            if commit and self._renewed is None and self._is_gated_since_cached(commit):
                warn(f"{self.name} has a newer commit, but refuses it, so the cached one is used")
                commit = self.files = None
        #: False if the commit is only what the cache remembers.
        self.is_online = commit is not None
        self._commit = commit or self._remembered()
        if not _COMMIT.fullmatch(self._commit):
            raise OSError(errno.EIO, f"expected a commit, found {self._commit!r:.60}", self.name)
        self.pinned = f"hf://{prefix}{repo_id}@{self._commit}"
        self.snapshot = self._cache / "snapshots" / self._commit
        if self.files is None and self.failure is None:
            self.list_files()

    def _described(self) -> str | None:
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

    def _served(self) -> str | None:
        """Files name their commit, and are served by mirrors and past the API's rate limit."""
        if isinstance(self.failure, self._hub.errors.HfHubHTTPError):
            try:
                return self._head("config.json", self._revision)[1]
            except self._hub.errors.RevisionNotFoundError:
                raise
            except Exception as error:
                if pause_after(error) is not None:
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

    def _remembered(self) -> str:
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
        """Unlike `files`, this waits for an API that is busy."""
        if self.files is None and self.is_online:
            ask = partial(self._api.list_repo_files, **self._repo, revision=self._commit)
            try:
                self.files = frozenset(retried(ask, pause_after))
            except Exception as error:
                self.failure = error
        return self.files

    def cached(self) -> list[str]:
        files = filter(is_file, self.snapshot.rglob("*"))
        return [file.relative_to(self.snapshot).as_posix() for file in files]

    def has(self, path: str) -> bool:
        if self.files is not None:
            return path in self.files
        if not platform.name_fault(path) and is_file(self.snapshot / path):
            return True
        return self.is_online and retried(partial(self._head, path, self._commit), pause_after)[0]

    @cached_property
    def _folders(self) -> set[str]:
        return {str(folder) for file in self.files or () for folder in PurePosixPath(file).parents}

    def has_folder(self, path: str) -> bool:
        return is_folder(self.snapshot / path) if self.files is None else path in self._folders

    def fetch(self, path: str) -> str:
        """Its path in the cache."""
        refuse_name(path, self.name + path)
        local = self.snapshot / path
        if not is_file(local) or (self._renewed is not None and path not in self._renewed):
            self._download(path)
            if not is_file(local):
                raise OSError(errno.ESTALE, "the server sends another commit's", self.name + path)
        self._remember()
        return str(local)

    def _download(self, path: str) -> None:
        errors, name = self._hub.errors, self.name + path
        if not self.is_online:
            raise errors.LocalEntryNotFoundError(
                f"{name} is not in the cache, and the Hub cannot be reached: {self.failure}"
            )
        if self.files is not None and path not in self.files:
            raise missing(name)
        ask = partial(self._api.hf_hub_download, **self._repo, filename=path, revision=self._commit)
        ask = partial(ask, cache_dir=self._cache.parent, force_download=self._renewed is not None)
        try:
            retried(ask, pause_after)  # The client tries again after some failures, but not all.
        except errors.LocalEntryNotFoundError as error:
            # That is a FileNotFoundError, and would pass for a file that the repository lacks.
            raise ConnectionError(
                f"{name} cannot be fetched: {error.__cause__ or error}"
            ) from error
        except errors.EntryNotFoundError as error:
            raise missing(name) from error
        if self._renewed is not None:
            self._renewed.add(path)

    def _remember(self) -> None:
        """The client notes which commit a revision names only when it is asked for the revision.

        That note is how the cache is found offline. The cache may be read-only.
        """
        ref = self._cache / "refs" / self._revision
        if self.is_online and self._revision != self._commit:
            with suppress(OSError):
                if not (ref.exists() and ref.read_text() == self._commit):
                    ref.parent.mkdir(parents=True, exist_ok=True)
                    with publish(ref, durable=False) as sink:
                        sink.write(self._commit.encode())
