"""Remote files and folders that appear whole or not at all."""

import posixpath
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


@contextmanager
def upload_folder(
    store: Store,
    folder: str,
    stale: Collection[str],
    fresh: Collection[str],
    replace: bool = True,
    heads: Collection[str] = (),
) -> Iterator[NewFile]:
    """Files that on a clean exit appear in the order written, after which those in `stale` go.

    Those in `heads` make the others count, and so come last. The names in `fresh` were never used
    before, and a failure before the heads' turn takes them back. `replace` is as for `upload`.
    """
    files: dict[str, _File] = {}
    made = {""}

    @contextmanager
    def new_file(name: str) -> Iterator[Sink]:
        path = store.join(folder, name)
        if (parent := posixpath.dirname(name)) not in made:
            store.make_folder(posixpath.dirname(path))
            made.add(parent)
        file = files[name] = _File(store, path)
        yield Sink(file)
        file.park()

    store.make_folder(folder)
    orphans = []
    try:
        yield new_file
        if not replace:  # Before the first commit, so that a refusal changes nothing.
            for name in files.keys() - set(fresh):
                store.check_absent(store.join(folder, name))
        last = heads or list(files)[-1:]
        for name in [name for name in files if name not in last]:
            orphans += [name] if name in fresh else []
            files[name].commit(replace or name in fresh)
        orphans = []  # A commit that fails may yet have happened.
        for name in last:
            files[name].commit(replace)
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
