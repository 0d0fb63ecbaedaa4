"""One writer for a folder of steps."""

import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager, suppress

from hptio.errors import HptioError
from hptio.storage import platform
from hptio.storage.folder import LocalFolder, WritableFolder
from hptio.storage.publish.locks import open_lock_file

# Of the form that a sweep removes once its holder is dead.
_NAME = ".hptio-00000000.lock"

#: Those that this process holds, by folder.
_held: weakref.WeakValueDictionary[str, "WriterLock"] = weakref.WeakValueDictionary()
_changing = threading.RLock()


def _leave_to_the_parent() -> None:
    """A data loader's workers may outlive a run that is killed, and must not keep its lock."""
    global _changing
    _changing = threading.RLock()
    for lock in list(_held.values()):
        lock.disown()


platform.after_fork(_leave_to_the_parent)


def _in_use(folder: WritableFolder, how: str = "is saving to") -> HptioError:
    return HptioError(
        f"another CheckpointManager {how} {folder.name}; give each run a folder of its own"
    )


def _unlock(descriptor: int, path: str) -> None:
    with suppress(OSError):
        if platform.is_at(descriptor, path):
            platform.remove(path)
    os.close(descriptor)


class _LockedFile:
    """The system frees it when its process ends, however that happens."""

    def __init__(self, folder: WritableFolder) -> None:
        self._path = platform.join(folder.name, _NAME)
        while True:
            self._descriptor = open_lock_file(self._path)
            try:
                platform.lock(self._descriptor, wait=False)
            except BlockingIOError:
                os.close(self._descriptor)
                raise _in_use(folder) from None
            except OSError:
                pass  # Where there are no locks, a run must still be able to save.
            if self.holds():
                break
            os.close(self._descriptor)
        self.release = weakref.finalize(self, _unlock, self._descriptor, self._path)

    def holds(self) -> bool:
        return platform.is_at(self._descriptor, self._path)

    def disown(self) -> None:
        if self.release.detach():
            os.close(self._descriptor)


class _Token:
    """A store cannot tell a dead run from a live one, so the later run wins and the other stops."""

    def __init__(self, folder: WritableFolder) -> None:
        self._folder, self._token = folder, os.urandom(16).hex().encode()
        with folder.new_file(_NAME, durable=False) as sink:
            sink.write(self._token)

    def holds(self) -> bool:
        # A run that took over removes the file as it ends, so that counts against us too.
        with suppress(FileNotFoundError), closing(self._folder.open(_NAME)) as source:
            if source.read(0, len(self._token)) == self._token:
                return True
        raise _in_use(self._folder, "has taken over")

    def release(self) -> None:
        with suppress(HptioError, OSError):
            if self.holds():
                self._folder.remove(_NAME)

    def disown(self) -> None:
        pass


class WriterLock:
    """Within one process, a holder without `users` gives way once its save has ended."""

    def __init__(self, folder: WritableFolder) -> None:
        self._folder = folder
        self._claim: _LockedFile | _Token | None = None
        self.users = 0
        self.saving: Future[None] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with _changing:
            self.users += 1
        try:
            yield
        finally:
            self.users -= 1

    def acquire(self) -> bool:
        """Returns whether anyone else may have written since the last call."""
        if self._claim and self._claim.holds():
            return False
        with _changing:
            if holder := _held.get(self._folder.name):
                if holder is not self and holder.users:
                    raise _in_use(self._folder)
                wait([holder.saving] if holder.saving else [])
                holder.release()
            self._folder.create(durable=True)
            is_local = isinstance(self._folder, LocalFolder)
            self._claim = _LockedFile(self._folder) if is_local else _Token(self._folder)
            _held[self._folder.name] = self
        return True

    def release(self) -> None:
        with _changing:
            if self._claim:
                self._claim.release()
                self.disown()

    def disown(self) -> None:
        """Forget it, without freeing it for whoever shares it."""
        if self._claim:
            self._claim.disown()
            self._claim = self.saving = None
            del _held[self._folder.name]
