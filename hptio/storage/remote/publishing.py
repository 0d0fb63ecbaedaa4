"""Writing remote files atomically, and changing small files together with a model's weights."""

import base64
import json
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any

from hptio.errors import CorruptError, HptioError
from hptio.runtime import limits
from hptio.storage.names import JOURNAL
from hptio.storage.publish.folder import unfinished_commit_error
from hptio.storage.publish.sinks import Sink
from hptio.storage.remote.backend import Backend, Upload
from hptio.storage.urls import remote_errors


class _UploadFile:
    """An `Upload` as the file object of a `Sink`, with errors that name its URL."""

    def __init__(self, backend: Backend, path: str) -> None:
        self._name = backend.name(path)
        with remote_errors(self._name):
            self._upload: Upload = backend.upload(path)

    def write(self, data: memoryview) -> int:
        with remote_errors(self._name):
            self._upload.write(data)
        return len(data)

    def flush(self) -> None:
        with remote_errors(self._name):
            self._upload.flush()

    def commit(self, replace: bool) -> None:
        with remote_errors(self._name):
            self._upload.commit(replace)

    def abort(self, cause: BaseException) -> None:
        try:
            with remote_errors(self._name):
                self._upload.abort()
        except OSError as error:
            cause.add_note(f"An unfinished upload may be left behind: {error}")


@contextmanager
def upload(backend: Backend, path: str, replace: bool = True) -> Iterator[Sink]:
    """A sink whose content takes the place of `path` on a clean exit.

    Without `replace`, a file that is there by then stays, and raises `FileExistsError`.
    """
    file = _UploadFile(backend, path)
    try:
        yield Sink(file)
        file.commit(replace)
    except BaseException as error:
        file.abort(error)
        raise


class PendingUploads:
    """Files of one folder that are sent now, and appear one by one when they are committed."""

    def __init__(self, backend: Backend, folder: str) -> None:
        self._backend, self._folder = backend, folder
        self._files: dict[str, _UploadFile] = {}
        self._made_folders: set[str] = set()

    @contextmanager
    def new_file(self, name: str) -> Iterator[Sink]:
        path = self._backend.join(self._folder, name)
        if (parent := posixpath.dirname(path)) not in self._made_folders:
            self._backend.make_folder(parent)
            self._made_folders.add(parent)
        file = self._files[name] = _UploadFile(self._backend, path)
        yield Sink(file)
        file.flush()

    def commit(self, name: str, replace: bool) -> None:
        self._files[name].commit(replace)

    def abort(self, cause: BaseException) -> None:
        for file in self._files.values():
            file.abort(cause)


def _put(backend: Backend, path: str, data: bytes) -> None:
    with upload(backend, path) as sink:
        sink.write(data)


def _take_steps(backend: Backend, folder: str, steps: list[Any]) -> None:
    """Write or remove each file that still has the version it had, and remove the journal."""
    for name, version, content in steps:
        if name in ("", ".", "..") or "/" in name:
            raise ValueError(f"it names {name!r:.200}")
        if backend.version_text(path := backend.join(folder, name)) != version:
            continue
        if content is None:
            backend.remove(path)
        else:
            _put(backend, path, base64.b64decode(content))
    backend.remove(backend.join(folder, JOURNAL))


@contextmanager
def journaled_changes(
    backend: Backend, folder: str, entry_file: str, changes: Mapping[str, bytes | None]
) -> Iterator[None]:
    """Write or remove small files if and only if `entry_file` is replaced inside this context.

    A bucket cannot change two files at once. So a journal holds these changes first, and if the
    writer dies, whoever finds that the entry file has been replaced makes them.
    """
    steps = []
    for name, data in changes.items():
        content = None if data is None else base64.b64encode(data).decode()
        steps.append([name, backend.version_text(backend.join(folder, name)), content])
    version = backend.version_text(backend.join(folder, entry_file))
    fields = {"head": entry_file, "version": version, "steps": steps}
    _put(backend, backend.join(folder, JOURNAL), json.dumps(fields).encode())
    try:
        yield
    except BaseException:
        with suppress(OSError, HptioError):  # A commit that fails may yet have happened.
            if not finish_remote_commit(backend, folder):
                backend.remove(backend.join(folder, JOURNAL))
        raise
    _take_steps(backend, folder, steps)


def finish_remote_commit(backend: Backend, folder: str) -> bool:
    """Take a journal's steps if its entry file has been replaced, and return whether it has."""
    try:
        with closing(backend.open(backend.join(folder, JOURNAL))) as source:
            limits.INDEX_BYTES.check(source.size, source.name)
            fields = json.loads(source.read(0, source.size))
        if backend.version_text(backend.join(folder, fields["head"])) in (None, fields["version"]):
            return False
        _take_steps(backend, folder, fields["steps"])
    except FileNotFoundError:
        pass  # Its writer has finished.
    except OSError as error:
        raise unfinished_commit_error(backend.name(folder), error) from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        where = backend.name(backend.join(folder, JOURNAL))
        raise CorruptError(f"{where} is not a journal that hptio wrote; remove it") from error
    return True
