"""Where a checkpoint goes: a file, a stream, or a model's folder."""

import errno
import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Never

from hptio.checkpoint.lineage import BaseLink
from hptio.checkpoint.ranges import MIB
from hptio.errors import FormatError, listing, warn
from hptio.formats.content import Content
from hptio.formats.folders import weights_in
from hptio.formats.hpt.delta import check_matches
from hptio.formats.opening import open_base
from hptio.formats.registry import HPT, READABLE, choose
from hptio.formats.shards import INDEX_SUFFIX
from hptio.formats.splitting import model_name, shard_limit, split
from hptio.runtime.workers import Workers
from hptio.storage.folder import Folder, LocalFolder, RemoteFolder, Src, StorageOptions, locate
from hptio.storage.relative import is_same_file, relative_path
from hptio.storage.remote import Store, store_at
from hptio.storage.remote.publishing import NewFile, upload, upload_folder
from hptio.storage.sink import Dest, Sink, is_stream, publish
from hptio.storage.source import Source
from hptio.storage.staging import publish_folder
from hptio.storage.urls import as_path, is_url, redacted

_SUFFIXES = "|".join(re.escape(suffix) for format in READABLE for suffix in format.suffixes)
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


class _AcceptedError(Exception):
    """A format made its checks and began to write."""


class _Nowhere:
    def write(self, data: object) -> Never:
        raise _AcceptedError


def _with_fresh_names(
    shards: dict[str, Content], index: dict[str, bytes]
) -> tuple[dict[str, Content], dict[str, bytes]]:
    """No remote shard is ever overwritten, so an index can only name those of its own save."""
    save = os.urandom(8).hex()
    fresh = {name: name.replace("-", f"-{save}-", 1) for name in shards}
    ((index_name, text),) = index.items()
    fields = json.loads(text)
    fields["weight_map"] = {tensor: fresh[name] for tensor, name in fields["weight_map"].items()}
    return (
        {fresh[name]: shard for name, shard in shards.items()},
        {index_name: json.dumps(fields, indent=2).encode() + b"\n"},
    )


def _is_folder(path: str, asked: bool) -> bool:
    if asked and os.path.exists(os.path.realpath(path)) and not os.path.isdir(path):
        raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", path)
    return asked or os.path.isdir(path)


def _is_remote_folder(store: Store, path: str, asked: bool) -> bool:
    kind = None
    with suppress(PermissionError):  # Whoever may write need not be allowed to look.
        kind = store.kind(path)
    if asked and kind == "file":
        raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", store.name(path))
    return asked or kind == "directory"


class Destination:
    """Made before any work is done, so that a wrong option fails at once."""

    def __init__(
        self,
        dest: Dest,
        format: str | None,
        max_shard_size: int | str | None,
        durable: bool,
        storage_options: StorageOptions = None,
        base: Src | None = None,
    ) -> None:
        self._base, self._storage_options = base, storage_options
        self._store: Store | None = None
        self._path = path = as_path(dest) if isinstance(dest, str | os.PathLike) else None
        if path and path.startswith(("hf://", "http://", "https://")):
            raise FormatError(
                f"cannot write to {redacted(path)!r}: the Hub and web servers are only read from"
            )
        if path and is_url(path):
            self._store, self._path = store_at(path, storage_options)
        self._dest, self._durable = dest if self._path is None else self._path, durable
        self.format = choose(self._dest, format)
        if base is not None and self.format is not HPT:
            raise FormatError(f"only hpt can be stored over a base, not {self.format.name}")
        self.limit = shard_limit(max_shard_size, self.format)
        #: Where its files will lie. None for a file object.
        self.home: Folder | None = None
        #: The same, if the destination is that folder and not one file in it.
        self.folder: Folder | None = None
        if path is None or self._path is None:
            if self.limit:
                raise ValueError("max_shard_size needs a folder to write to, not a stream")
            return
        asked = bool(self.limit) or path.endswith("/")
        if store := self._store:
            is_folder = _is_remote_folder(store, self._path, asked)
            self.home = RemoteFolder(
                store, self._path if is_folder else os.path.dirname(self._path)
            )
        else:
            is_folder = _is_folder(path, asked)
            self.home = LocalFolder(path if is_folder else os.path.dirname(path))
        self.folder = self.home if is_folder else None

    def _present(self) -> list[str]:
        with suppress(FileNotFoundError):
            return self.folder.names() if self.folder else []
        return []

    def _stale(self) -> list[str]:
        """The folder's model in any format, which the new one replaces."""
        return [name for name in self._present() if _MODEL_FILE.fullmatch(name)]

    def replaced(self, companions: Iterable[str] = ()) -> list[str]:
        """The existing files that writing would replace or remove."""
        if self.folder is not None:
            names = self._stale() + sorted(set(companions) & set(self._present()))
            return [os.path.join(self.folder.name, name) for name in names]
        path = self._path
        if path and self._store:
            return [self._store.name(path)] if self._store.kind(path) else []
        return [path] if path and os.path.lexists(path) and not is_stream(path) else []

    def spare(self, base_files: Iterable[Source]) -> None:
        """Refuse to replace or remove a file that a delta needs."""
        names = self._stale() if self.folder else [os.path.basename(self._path or "")]
        for source in base_files:
            if self.home and any(is_same_file(self.home, name, source) for name in names):
                raise FormatError(
                    f"this would replace {source.name}, which the delta needs as its base; "
                    "write somewhere else"
                )

    @contextmanager
    def opened_base(self) -> Iterator[BaseLink | None]:
        if self._base is None:
            yield None
            return
        source, folder = place = locate(self._base, self._storage_options)
        with open_base(place, self._storage_options) as base:
            self.spare(base._lineage.files + base._lineage.base_files)
            file = os.path.basename(source.name) if source else ""
            location = relative_path(self.home, folder, file) if self.home and folder else None
            # A whole local path would make the file's bytes depend on where it was made.
            is_local = isinstance(folder, LocalFolder)
            name = (
                os.path.basename(os.path.abspath(os.path.join(folder.name, file)))
                if folder and is_local
                else base._name
            )
            yield BaseLink(location, name, base)

    def spool_folder(self) -> str | None:
        """A place for temporary data that is on the destination's disk."""
        if self._path is None or self._store or (self.folder is None and is_stream(self._path)):
            return None
        path = os.path.abspath(self._path)
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        return path

    def _check_rivals(self, folder: str, names: list[str]) -> None:
        """Weights under other names are not ours to remove, but must not pass for the new ones."""
        kept = set(self._present()) - set(self._stale())
        found = weights_in(_Afterwards(folder, kept | set(names)))
        rivals = [repr(name) for name in found if name not in names]
        if len(rivals) == len(found):
            raise FormatError(listing(f"{folder} holds weights that would hide the new", rivals))
        if rivals:
            warn(f"{folder} also holds {', '.join(rivals)}, so name the file when loading from it")

    @contextmanager
    def _staging(self, folder: Folder, names: list[str]) -> Iterator[NewFile]:
        self._check_rivals(folder.name, names)
        stale = self._stale()
        if foreign := [
            name
            for name in stale
            if not name.removesuffix(INDEX_SUFFIX).endswith(self.format.suffixes)
        ]:
            warn(
                f"the new model in {folder.name} replaces one of another format: "
                f"{', '.join(foreign)}"
            )
        if isinstance(folder, RemoteFolder):
            # An index goes before its shards, so that it never names one that is gone.
            stale.sort(key=lambda name: "-of-" in name)
            with upload_folder(folder.store, folder.path, stale, fresh=names[:-1]) as new_file:
                yield new_file
            return
        sharded = any("-of-" in name or name.endswith(INDEX_SUFFIX) for name in stale)
        with publish_folder(
            folder.name, self._stale, only_atomically=sharded, durable=self._durable
        ) as new:
            yield lambda name: publish(os.path.join(new, name), durable=self._durable)

    @contextmanager
    def single_file(self) -> Iterator[Sink]:
        name = model_name(self.format)
        if self.folder is not None:
            with self._staging(self.folder, [name]) as new_file, new_file(name) as sink:
                yield sink
        elif self._store and self._path:
            with upload(self._store, self._path) as sink:
                yield sink
        else:
            with publish(self._dest, durable=self._durable) as sink:
                yield sink

    def _files(self, content: Content) -> tuple[dict[str, Content], dict[str, bytes]]:
        if self.folder is None:
            return {os.path.basename(self._path or "-"): content}, {}
        shards, index = split(content, self.format, self.limit)
        return _with_fresh_names(shards, index) if self._store and index else (shards, index)

    def rehearse(self, content: Content) -> list[str]:
        """Raise and warn as `write` would before its first byte. Returns the files' names."""
        files, index = self._files(content)
        if self.folder is not None:
            self._check_rivals(self.folder.name, [*files, *index])
        with self.opened_base() as base:
            check_matches(content.root, base)
        for part in files.values():
            with suppress(_AcceptedError):
                self.format.write(part, Sink(_Nowhere()), Workers(1))
        return [*files, *index]

    def write(
        self, content: Content, workers: Workers, companions: Iterable[tuple[Folder, str]] = ()
    ) -> dict[str, int]:
        """Returns the sizes of the files that make up the checkpoint. `companions` are copied."""
        with self.opened_base() as base:
            check_matches(content.root, base)
            return self._write(replace(content, base=base), workers, companions)

    def _write(
        self, content: Content, workers: Workers, companions: Iterable[tuple[Folder, str]]
    ) -> dict[str, int]:
        files, index = self._files(content)
        if self.folder is None:
            with self.single_file() as sink:
                self.format.write(content, sink, workers)
            return dict.fromkeys(files, sink.position)
        sizes = {}
        with self._staging(self.folder, [*files, *index]) as new_file:
            for origin, name in companions:
                with closing(origin.open(name)) as source, new_file(name) as sink:
                    for start in range(0, source.size, MIB):
                        sink.write(source.read(start, MIB))
            for name, part in files.items():
                with new_file(name) as sink:
                    self.format.write(part, sink, workers)
                sizes[name] = sink.position
            for name, text in index.items():
                with new_file(name) as sink:
                    sink.write(text)
                sizes[name] = sink.position
        return sizes
