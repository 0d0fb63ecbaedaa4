"""Repositories on the Hugging Face Hub, read at one commit through its cache."""

import errno
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from hptio.errors import warn
from hptio.runtime.extras import require
from hptio.storage.abc import Folder
from hptio.storage.names import USUAL_WEIGHTS, content_of, forms_of
from hptio.storage.publish.file import publish
from hptio.storage.source import Source, open_path

# The Hub's client parses these differently from version to version, and only with the network.
_URL = re.compile(
    r"""hf://(?:(?P<type>model|dataset|space|kernel)s/)?
    (?P<id>[^/@]+(?:/[^/@]+)?)
    (?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?
    (?:/(?P<path>.*))?""",
    re.VERBOSE,
)
_COMMIT = re.compile(r"[0-9a-f]{40}")
# Beyond this, the list that comes with a repository's description may be cut short.
_MOST_SIBLINGS = 1000
# As in transformers, the first of these hides other weights, such as a consolidated copy.
_MAIN_WEIGHTS = forms_of("model.safetensors")
_MAIN_SHARD = re.compile(r"model-[\w-]+-of-\d+\.safetensors(\.hpt)?")


def is_repo_url(url: str) -> bool:
    """The Hub's buckets have no commits, and are a file system like any other."""
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


def _missing(name: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


class _Repo:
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
        self._cache = Path(self._hub.constants.HF_HUB_CACHE).expanduser() / folder
        self._siblings: frozenset[str] = frozenset()
        #: Why there is no listing.
        self.failure: Exception | None = None
        #: False if the commit is only what the cache remembers.
        self._is_online = True
        self._commit = self._resolve()
        if not _COMMIT.fullmatch(self._commit):
            raise OSError(errno.EIO, f"expected a commit, found {self._commit!r:.60}", self.name)
        self.snapshot = self._cache / "snapshots" / self._commit

    def _resolve(self) -> str:
        errors = self._hub.errors
        try:
            info = self._api.repo_info(
                **self._repo,
                revision=self._revision,
                timeout=self._hub.constants.HF_HUB_ETAG_TIMEOUT,
            )
        except (errors.RevisionNotFoundError, errors.HFValidationError):
            raise
        except Exception as error:  # Offline, the type depends on the HTTP library.
            self.failure = error
        else:
            self._siblings = frozenset(file.rfilename for file in info.siblings or ())
            return str(info.sha)
        # Files are served, and name their commit, even while the API is over its rate limit.
        if isinstance(self.failure, errors.HfHubHTTPError):
            with suppress(Exception):
                if commit := self._head("config.json", self._revision)[1]:
                    return commit
        self._is_online = False
        if (self._cache / "snapshots" / self._revision).is_dir():
            return self._revision
        with suppress(FileNotFoundError):
            return (self._cache / "refs" / self._revision).read_text().strip()
        if isinstance(self.failure, errors.HfHubHTTPError):
            raise self.failure
        raise errors.LocalEntryNotFoundError(
            f"{self.name} is not in the cache, and the Hub cannot be reached: {self.failure}"
        ) from self.failure

    def _head(self, path: str, revision: str) -> tuple[bool, str | None]:
        """Whether the file exists, and at which commit."""
        url = self._hub.hf_hub_url(
            **self._repo, filename=path, revision=revision, endpoint=self._api.endpoint
        )
        try:
            return True, self._api.get_hf_file_metadata(url=url).commit_hash
        except self._hub.errors.RemoteEntryNotFoundError as error:
            return False, error.response.headers.get("X-Repo-Commit")

    @cached_property
    def listing(self) -> frozenset[str] | None:
        if 0 < len(self._siblings) <= _MOST_SIBLINGS:
            return self._siblings
        if self.failure is None:
            try:
                return frozenset(self._api.list_repo_files(**self._repo, revision=self._commit))
            except Exception as error:
                self.failure = error
        return None

    def has(self, path: str) -> bool:
        if path in self._siblings or (self.snapshot / path).is_file():
            return True
        if 0 < len(self._siblings) <= _MOST_SIBLINGS or not self._is_online:
            return False
        return self._head(path, self._commit)[0]

    def cached(self) -> list[str]:
        files = filter(Path.is_file, self.snapshot.rglob("*"))
        return [file.relative_to(self.snapshot).as_posix() for file in files]

    def holds_files_under(self, path: str) -> bool:
        if self.has(path):
            return False
        files = self.cached() if self.listing is None else self.listing
        return any(file.startswith(f"{path}/") for file in files)

    def is_folder(self, path: str) -> bool:
        if not path or self.holds_files_under(path):
            return True
        # Without a listing, only the name can tell.
        return not self.has(path) and self.listing is None and "." not in posixpath.basename(path)

    def fetch(self, path: str) -> str:
        try:
            local = self._api.hf_hub_download(**self._repo, filename=path, revision=self._commit)
        except self._hub.errors.RemoteEntryNotFoundError as error:
            raise _missing(self.name + path) from error
        if self._commit not in Path(local).parts:
            raise OSError(errno.ESTALE, "the server sends another commit's file", self.name + path)
        self._remember()
        return str(local)

    def _remember(self) -> None:
        """The client notes which commit a revision names only when it is asked for the revision.

        That note is how the cache is found offline. The cache may be read-only.
        """
        ref = self._cache / "refs" / self._revision
        if self._is_online and self._revision != self._commit:
            with suppress(OSError):
                if not (ref.exists() and ref.read_text() == self._commit):
                    ref.parent.mkdir(parents=True, exist_ok=True)
                    with publish(ref, durable=False) as sink:
                        sink.write(self._commit.encode())


class HubFolder(Folder):
    """Files are fetched into the cache when they are opened."""

    def __init__(self, repo: _Repo, path: str) -> None:
        self._repo, self._prefix = repo, f"{path}/" if path else ""
        self.name = repo.name + self._prefix

    def names(self) -> list[str]:
        main = next(filter(self.has, _MAIN_WEIGHTS), None)
        if main and main.endswith(".json"):
            return [*filter(_MAIN_SHARD.fullmatch, self._inside(self._repo.listing or ())), main]
        if main:
            return [main]
        if self._repo.listing is None:
            if found := list(filter(self.has, forms_of("pytorch_model.bin"))):
                return sorted(found)
            if found := list(filter(self.has, USUAL_WEIGHTS)):
                warn(f"{self.name} cannot be listed, so {found[0]} is taken for its weights")
                return sorted(found)
            raise self._unlisted()
        return self.all_names()

    def all_names(self) -> list[str]:
        return [path for path in self.walk() if "/" not in path]

    def walk(self) -> list[str]:
        if self._repo.listing is not None:
            return self._inside(self._repo.listing)
        if not (cached := self._inside(self._repo.cached())):
            raise self._unlisted()
        warn(f"{self.name} cannot be listed, so only its files in the cache are used")
        return cached

    def _inside(self, paths: Iterable[str]) -> list[str]:
        start = len(self._prefix)
        return content_of(self.name, (p[start:] for p in paths if p.startswith(self._prefix)))

    def _unlisted(self) -> OSError:
        return ConnectionError(
            f"{self.name} cannot be listed, and the cache is no help: {self._repo.failure}"
        )

    def has(self, name: str) -> bool:
        return self._repo.has(self._prefix + name)

    def open(self, name: str) -> Source:
        path = self._prefix + name
        if self._repo.holds_files_under(path):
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
        """The local path of a file, or of the folder with all of its files."""
        if name:
            return self._repo.fetch(self._prefix + name)
        if not (paths := self.walk()):
            raise _missing(self.name)
        for path in paths:
            self._repo.fetch(self._prefix + path)
        return str(self._repo.snapshot / self._prefix)


def _hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    own = dict(options)
    # Other stores have a `token` too, and theirs must not be sent to the Hub.
    token = own.get("token")
    if not ("endpoint" in own or isinstance(token, bool) or str(token).startswith("hf_")):
        own.pop("token", None)
    return own | dict(own.get("hf", {}))


def _open_repo(url: str, options: Mapping[str, Any]) -> tuple[_Repo, str]:
    match = _URL.fullmatch(url.rstrip("/"))
    path = (match and match["path"]) or ""
    if not match or (path and {"", ".", ".."} & set(path.split("/"))):
        raise ValueError(f"expected hf://[datasets/]org/name[@revision][/path], found {url!r}")
    revision = unquote(match["revision"] or "") or options.get("revision")
    if options.get("revision") not in (None, revision):
        raise ValueError(f"{url} and storage_options name different revisions")
    if revision and {"", ".."} & set(revision.split("/")):
        raise ValueError(f"expected a branch, a tag or a commit, found {revision!r}")
    repo_type = match["type"] or "model"
    errors = require("huggingface_hub.errors", "hub")
    try:
        return _Repo(repo_type, match["id"], revision, options), path
    except (errors.RepositoryNotFoundError, errors.LocalEntryNotFoundError):
        # The oldest repositories have no owner, so hf://gpt2/config.json may be a file of one.
        name, _, first = match["id"].partition("/")
        if first and not match["revision"]:
            with suppress(OSError):
                repo = _Repo(repo_type, name, revision, options)
                if repo.has(first) or repo.holds_files_under(first):
                    return repo, f"{first}/{path}".rstrip("/")
        raise


def on_hub(url: str, storage_options: Mapping[str, Any] | None) -> tuple[HubFolder, str | None]:
    """The folder that a URL names, or the one that holds its file and the file's name."""
    repo, path = _open_repo(url, _hub_options(storage_options or {}))
    if url.endswith("/") or repo.is_folder(path):
        return HubFolder(repo, path), None
    parent, name = posixpath.split(path)
    return HubFolder(repo, parent), name


def snapshot(url: str, storage_options: Mapping[str, Any] | None = None) -> str:
    """The path in the cache of the file or the whole folder that a URL names, at one commit."""
    folder, name = on_hub(url, storage_options)
    return folder.download(name)
