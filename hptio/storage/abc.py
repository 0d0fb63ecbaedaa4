"""What every kind of folder can do."""

import errno
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from hptio.storage.publish.file import Sink
from hptio.storage.source import Source
from hptio.storage.stored import Stored


class Folder(ABC):
    name: str

    @abstractmethod
    def names(self) -> list[str]:
        """The files directly inside. Where there is no listing, those with the usual names."""

    @abstractmethod
    def walk(self, complete: bool = False) -> list[str]:
        """The sorted relative paths of the files at any depth, without version control's and ours.

        A web server has no listing, and gives only the usual names. With `complete`, any other
        reason to leave a file out is an error.
        """

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether that is a file. Nothing is downloaded, and the folder is not walked."""

    @abstractmethod
    def open(self, name: str) -> Source:
        """Raises `FileNotFoundError`."""

    def stored(self, name: str) -> Stored | None:
        """What that stands for if it is a link into a store, for which others need the mount."""
        return None

    def at(self, relative: str) -> "Folder":
        """Another folder of the same file system. `relative` is a path, whatever it looks like."""
        raise FileNotFoundError(errno.ENOENT, f"{relative!r} cannot be reached from it", self.name)


class WritableFolder(Folder):
    @abstractmethod
    def at(self, relative: str) -> "WritableFolder": ...

    @abstractmethod
    def create(self, durable: bool) -> None: ...

    @abstractmethod
    def new_file(
        self, name: str, durable: bool, replace: bool = True
    ) -> AbstractContextManager[Sink]:
        """A sink whose content takes the place of the file on a clean exit.

        Without `replace`, a file that is there by then stays, and raises `FileExistsError`.
        """

    @abstractmethod
    def remove(self, name: str) -> None:
        """A file that is gone already is no error."""
