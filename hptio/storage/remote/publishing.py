"""Remote files and folders that appear whole or not at all."""

import base64
import json
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from hptio.errors import CorruptError, HptioError
from hptio.runtime import limits
from hptio.storage.names import JOURNAL
from hptio.storage.publish.file import Sink
from hptio.storage.publish.journal import interrupted
from hptio.storage.remote.store import Store, Upload
from hptio.storage.urls import failures_at


class _File:
    """An upload, as the file of a `Sink`, with its failures named."""

    def __init__(self, store: Store, path: str) -> None:
        self._name = store.name(path)
        with failures_at(self._name):
            self._upload: Upload = store.upload(path)

    def write(self, data: memoryview) -> int:
        with failures_at(self._name):
            self._upload.write(data)
        return len(data)

    def park(self) -> None:
        with failures_at(self._name):
            self._upload.park()

    def commit(self, replace: bool) -> None:
        with failures_at(self._name):
            self._upload.commit(replace)

    def abort(self, cause: BaseException) -> None:
        try:
            with failures_at(self._name):
                self._upload.abort()
        except OSError as error:
            cause.add_note(f"An unfinished upload may be left behind: {error}")


@contextmanager
def upload(store: Store, path: str, replace: bool = True) -> Iterator[Sink]:
    """A sink whose content takes the place of `path` on a clean exit.

    Without `replace`, a file that is there by then stays, and raises `FileExistsError`.
    """
    file = _File(store, path)
    try:
        yield Sink(file)
        file.commit(replace)
    except BaseException as error:
        file.abort(error)
        raise


class Uploads:
    """Files of one folder that are sent now, and appear one by one when they are committed."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._files: dict[str, _File] = {}
        self._made: set[str] = set()

    @contextmanager
    def new_file(self, name: str) -> Iterator[Sink]:
        path = self._store.join(self._folder, name)
        if (parent := posixpath.dirname(path)) not in self._made:
            self._store.make_folder(parent)
            self._made.add(parent)
        file = self._files[name] = _File(self._store, path)
        yield Sink(file)
        file.park()

    def commit(self, name: str, replace: bool) -> None:
        self._files[name].commit(replace)

    def abort(self, cause: BaseException) -> None:
        for file in self._files.values():
            file.abort(cause)


def _put(store: Store, path: str, data: bytes) -> None:
    with upload(store, path) as sink:
        sink.write(data)


def _finish(store: Store, folder: str, steps: list[Any]) -> None:
    for name, version, content in steps:
        if name in ("", ".", "..") or "/" in name:
            raise ValueError(f"it names {name!r:.200}")
        if store.version_text(path := store.join(folder, name)) != version:
            continue
        if content is None:
            store.remove(path)
        else:
            _put(store, path, base64.b64decode(content))
    store.remove(store.join(folder, JOURNAL))


@contextmanager
def following(
    store: Store, folder: str, head: str, changes: Mapping[str, bytes | None]
) -> Iterator[None]:
    """Write or remove small files if and only if `head` is replaced inside.

    A store cannot change two files at once. So a journal holds these changes first, and if the
    writer dies, whoever finds that the head has been replaced makes them.
    """
    steps = [
        [
            name,
            store.version_text(store.join(folder, name)),
            None if data is None else base64.b64encode(data).decode(),
        ]
        for name, data in changes.items()
    ]
    fields = {"head": head, "version": store.version_text(store.join(folder, head)), "steps": steps}
    _put(store, store.join(folder, JOURNAL), json.dumps(fields).encode())
    try:
        yield
    except BaseException:
        with suppress(OSError, HptioError):  # A commit that fails may yet have happened.
            if not resume(store, folder):
                store.remove(store.join(folder, JOURNAL))
        raise
    _finish(store, folder, steps)


def resume(store: Store, folder: str) -> bool:
    """Finish a write whose head has been replaced. Returns False if it has not."""
    try:
        with closing(store.open(store.join(folder, JOURNAL))) as source:
            limits.INDEX_BYTES.check(source.size, source.name)
            fields = json.loads(source.read(0, source.size))
        if store.version_text(store.join(folder, fields["head"])) in (None, fields["version"]):
            return False
        _finish(store, folder, fields["steps"])
    except FileNotFoundError:
        pass  # Its writer has finished.
    except OSError as error:
        raise interrupted(store.name(folder), error) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        where = store.name(store.join(folder, JOURNAL))
        raise CorruptError(f"{where} is no journal that hptio wrote; remove it") from error
    return True
