"""Where a checkpoint goes: a file, a stream, or a model's folder."""

import errno
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Never

from hptio.checkpoint.ranges import MIB
from hptio.errors import FormatError, listing, warn
from hptio.formats.content import Content
from hptio.formats.opening import weights_in
from hptio.formats.registry import READABLE, choose
from hptio.formats.shards import INDEX_SUFFIX
from hptio.formats.splitting import model_name, shard_limit, split
from hptio.runtime.workers import Workers
from hptio.storage.folder import Folder, LocalFolder, StorageOptions
from hptio.storage.sink import Dest, Sink, is_stream, publish
from hptio.storage.staging import publish_folder

_SUFFIXES = "|".join(re.escape(suffix) for format in READABLE for suffix in format.suffixes)
_MODEL_FILE = re.compile(
    rf"(pytorch_)?model((\.safetensors)?-\d+-of-\d+)?({_SUFFIXES})({re.escape(INDEX_SUFFIX)})?"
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


class Destination:
    """Made before any work is done, so that a wrong option fails at once."""

    def __init__(
        self,
        dest: Dest,
        format: str | None,
        max_shard_size: int | str | None,
        durable: bool,
        storage_options: StorageOptions = None,
    ) -> None:
        self.format = choose(dest, format)
        self.limit = shard_limit(max_shard_size, self.format)
        self._dest, self._durable = dest, durable
        self._path = path = os.fspath(dest) if isinstance(dest, str | os.PathLike) else None
        self.folder: str | None = None
        if path is None:
            if self.limit:
                raise ValueError("max_shard_size needs a folder to write to, not a stream")
        elif "://" in path:
            raise FormatError(f"cannot write to {path!r}: expected a local path or a file object")
        elif self.limit or path.endswith("/") or os.path.isdir(path):
            if os.path.exists(os.path.realpath(path)) and not os.path.isdir(path):
                raise NotADirectoryError(errno.ENOTDIR, "expected a folder, found a file", path)
            self.folder = path

    def _present(self) -> list[str]:
        exists = self.folder is not None and os.path.isdir(self.folder)
        return LocalFolder(str(self.folder)).names() if exists else []

    def _stale(self) -> list[str]:
        """The folder's model in any format, which the new one replaces."""
        return [name for name in self._present() if _MODEL_FILE.fullmatch(name)]

    def replaced(self, companions: Iterable[str] = ()) -> list[str]:
        """The existing files that writing would replace or remove."""
        if self.folder is not None:
            names = self._stale() + sorted(set(companions) & set(self._present()))
            return [os.path.join(self.folder, name) for name in names]
        path = self._path
        return [path] if path and os.path.lexists(path) and not is_stream(path) else []

    def spool_folder(self) -> str | None:
        """A place for temporary data that is on the destination's disk."""
        if self._path is None or (self.folder is None and is_stream(self._path)):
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

    def _staging(self, folder: str, names: list[str]) -> AbstractContextManager[str]:
        self._check_rivals(folder, names)
        stale = self._stale()
        if foreign := [
            name
            for name in stale
            if not name.removesuffix(INDEX_SUFFIX).endswith(self.format.suffixes)
        ]:
            warn(f"the new model in {folder} replaces one of another format: {', '.join(foreign)}")
        sharded = any("-of-" in name or name.endswith(INDEX_SUFFIX) for name in stale)
        return publish_folder(folder, stale, only_atomically=sharded, durable=self._durable)

    def _file(self, folder: str, name: str) -> AbstractContextManager[Sink]:
        return publish(os.path.join(folder, name), durable=self._durable)

    @contextmanager
    def single_file(self) -> Iterator[Sink]:
        name = model_name(self.format)
        if self.folder is None:
            with publish(self._dest, durable=self._durable) as sink:
                yield sink
        else:
            with self._staging(self.folder, [name]) as new, self._file(new, name) as sink:
                yield sink

    def _files(self, content: Content) -> tuple[dict[str, Content], dict[str, bytes]]:
        if self.folder is None:
            return {os.path.basename(self._path or "-"): content}, {}
        return split(content, self.format, self.limit)

    def rehearse(self, content: Content) -> list[str]:
        """Raise and warn as `write` would before its first byte. Returns the files' names."""
        files, index = self._files(content)
        if self.folder is not None:
            self._check_rivals(self.folder, [*files, *index])
        for part in files.values():
            with suppress(_AcceptedError):
                self.format.write(part, Sink(_Nowhere()), Workers(1))
        return [*files, *index]

    def write(
        self, content: Content, workers: Workers, companions: Iterable[tuple[Folder, str]] = ()
    ) -> dict[str, int]:
        """Returns the sizes of the files that make up the checkpoint. `companions` are copied."""
        files, index = self._files(content)
        if self.folder is None:
            with self.single_file() as sink:
                self.format.write(content, sink, workers)
            return dict.fromkeys(files, sink.position)
        sizes = {}
        with self._staging(self.folder, [*files, *index]) as new:
            for origin, name in companions:
                with closing(origin.open(name)) as source, self._file(new, name) as sink:
                    for start in range(0, source.size, MIB):
                        sink.write(source.read(start, MIB))
            for name, part in files.items():
                with self._file(new, name) as sink:
                    self.format.write(part, sink, workers)
                sizes[name] = sink.position
            for name, text in index.items():
                with self._file(new, name) as sink:
                    sink.write(text)
                sizes[name] = sink.position
        return sizes
