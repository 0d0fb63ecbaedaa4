"""Remote files and folders that appear whole or not at all."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeAlias

from hptio.storage.publish.file import Sink
from hptio.storage.remote.store import Store, Upload
from hptio.storage.urls import failures_at

#: From a name to the sink of a new file.
NewFile: TypeAlias = Callable[[str], AbstractContextManager[Sink]]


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

    def commit(self) -> None:
        with failures_at(self._name):
            self._upload.commit()

    def abort(self, cause: BaseException) -> None:
        try:
            with failures_at(self._name):
                self._upload.abort()
        except OSError as error:
            cause.add_note(f"An unfinished upload may be left behind: {error}")


@contextmanager
def upload(store: Store, path: str) -> Iterator[Sink]:
    """A sink whose content takes the place of `path` on a clean exit."""
    file = _File(store, path)
    try:
        yield Sink(file)
        file.commit()
    except BaseException as error:
        file.abort(error)
        raise


@contextmanager
def upload_folder(
    store: Store, folder: str, stale: Collection[str], fresh: Collection[str]
) -> Iterator[NewFile]:
    """Files that on a clean exit appear in the order written, after which those in `stale` go.

    The last file makes the others count. The names in `fresh` were never used before, and a
    failure before the last file's turn takes them back.
    """
    files: dict[str, _File] = {}

    @contextmanager
    def new_file(name: str) -> Iterator[Sink]:
        file = files[name] = _File(store, store.join(folder, name))
        yield Sink(file)
        file.park()

    store.make_folder(folder)
    orphans = []
    try:
        yield new_file
        *others, last = files
        for name in others:
            orphans += [name] if name in fresh else []
            files[name].commit()
        orphans = []  # A commit that fails may yet have happened.
        files[last].commit()
    except BaseException as error:
        for file in files.values():
            file.abort(error)
        for name in orphans:
            with suppress(OSError):
                store.remove(store.join(folder, name))
        raise
    for name in stale:
        if name not in files:
            store.remove(store.join(folder, name))
