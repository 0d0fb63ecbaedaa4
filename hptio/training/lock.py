"""The lock that lets only one `CheckpointManager` save to a folder."""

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

# Named like a temporary file, so that it is cleaned up once its holder has died.
_LOCK_FILE = ".hptio-00000000.lock"

#: The locks that this process holds, by folder.
_held: weakref.WeakValueDictionary[str, "WriterLock"] = weakref.WeakValueDictionary()
_mutex = threading.RLock()


def _on_fork() -> None:
    """Drop the locks in a child: a data loader's workers may outlive a run that is killed."""
    global _mutex
    _mutex = threading.RLock()
    for lock in list(_held.values()):
        lock.forget()


platform.after_fork(_on_fork)


def _in_use_error(folder: WritableFolder, how: str = "is saving to") -> HptioError:
    return HptioError(
        f"another CheckpointManager {how} {folder.name}; give each run a folder of its own"
    )


def _unlock(descriptor: int, path: str) -> None:
    """Remove the lock file, unless another has taken its place, and close it."""
    try:
        with suppress(OSError):
            if platform.is_at(descriptor, path):
                platform.remove(path)
    finally:
        os.close(descriptor)


class _FileLock:
    """A lock on a local file. The system frees it when its process ends, in whatever way."""

    def __init__(self, folder: WritableFolder) -> None:
        self._path = platform.join(folder.name, _LOCK_FILE)
        while True:
            self._descriptor = open_lock_file(self._path)
            try:
                platform.lock(self._descriptor, wait=False)
            except BlockingIOError:
                os.close(self._descriptor)
                raise _in_use_error(folder) from None
            except OSError:
                pass  # Where there are no locks, a run must still be able to save.
            if self.is_held():
                break
            os.close(self._descriptor)
        self.release = weakref.finalize(self, _unlock, self._descriptor, self._path)

    def is_held(self) -> bool:
        """Whether the locked file is still the one at its path."""
        return platform.is_at(self._descriptor, self._path)

    def forget(self) -> None:
        if self.release.detach():
            os.close(self._descriptor)


class _TokenLock:
    """A lock for an object store: a file with a random token.

    A store cannot tell a dead run from a live one, so the later run wins and the other stops.
    """

    def __init__(self, folder: WritableFolder) -> None:
        self._folder, self._token = folder, os.urandom(16).hex().encode()
        with folder.new_file(_LOCK_FILE, durable=False) as sink:
            sink.write(self._token)

    def is_held(self) -> bool:
        """Return True, or raise if another run has replaced the token."""
        # A run that took over removes the file as it ends, so that counts against us too.
        with suppress(FileNotFoundError), closing(self._folder.open(_LOCK_FILE)) as source:
            if source.read(0, len(self._token)) == self._token:
                return True
        raise _in_use_error(self._folder, "has taken over")

    def release(self) -> None:
        with suppress(HptioError, OSError):
            if self.is_held():
                self._folder.remove(_LOCK_FILE)

    def forget(self) -> None:
        pass


class WriterLock:
    """A manager's lock on its folder.

    Within one process, a holder that has no `users` gives way to another once its save has ended.
    """

    def __init__(self, folder: WritableFolder) -> None:
        self._folder = folder
        self._lock: _FileLock | _TokenLock | None = None
        #: How many `with` blocks and calls of `save` are open, and the last save.
        self.users = 0
        self.saving: Future[None] | None = None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with _mutex:
            self.users += 1
        try:
            yield
        finally:
            self.users -= 1

    def acquire(self) -> bool:
        """Take the lock, and return whether another may have written since the last call."""
        if self._lock and self._lock.is_held():
            return False
        with _mutex:
            if holder := _held.get(self._folder.name):
                if holder is not self and holder.users:
                    raise _in_use_error(self._folder)
                wait([holder.saving] if holder.saving else [])
                holder.release()
            self._folder.create(durable=True)
            is_local = isinstance(self._folder, LocalFolder)
            self._lock = _FileLock(self._folder) if is_local else _TokenLock(self._folder)
            _held[self._folder.name] = self
        return True

    def release(self) -> None:
        with _mutex:
            if self._lock:
                self._lock.release()
                self.forget()

    def forget(self) -> None:
        """Forget the lock, without freeing it for another process that shares it."""
        if self._lock:
            self._lock.forget()
            self._lock = self.saving = None
            del _held[self._folder.name]
