"""The new files of a folder: models, and files that go with them. None shows before all is done."""

import errno
import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import NamedTuple

from hptio.folders.commit import Commit
from hptio.folders.model_folder import Slot
from hptio.storage.folder import RemoteFolder, WritableFolder
from hptio.storage.publish.file import Sink, publish, rename_if_free, sync_folder
from hptio.storage.publish.folder import keep_mode, make_folders, rename_folder, staged
from hptio.storage.publish.locks import turn
from hptio.storage.remote.publishing import NewFile, upload_folder


class NewModel(NamedTuple):
    #: The subfolder, or "".
    inside: str
    slot: Slot
    #: The head is last.
    names: list[str]

    def paths(self, names: list[str]) -> list[str]:
        return [posixpath.join(self.inside, name) for name in names]


@dataclass
class Staging:
    """Paths are relative to the folder."""

    _new_file: NewFile
    _on_model: Callable[[NewModel], None] = lambda model: None
    models: list[NewModel] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    #: Subfolders to make even if no file lies in them. An object store has none.
    folders: list[str] = field(default_factory=list)

    def new_file(self, path: str) -> AbstractContextManager[Sink]:
        self.paths.append(path)
        return self._new_file(path)

    def announce(self, model: NewModel) -> None:
        """Its files replace the earlier ones of its slot together."""
        self.models.append(model)
        self._on_model(model)


def exists(path: str) -> FileExistsError:
    return FileExistsError(errno.EEXIST, "it exists, and only --force replaces it", path)


def _refuse_earlier(models: list[NewModel]) -> None:
    for model in models:
        for name in model.slot.earlier():
            raise exists(os.path.join(model.slot.folder.name, name))


def _move_in(new: str, folder: str, content: Staging, durable: bool, replace: bool) -> None:
    """The models come last, since a loader starts from their heads."""
    of_models = {path for model in content.models for path in model.paths(model.names)}
    others = [path for path in content.paths if path not in of_models]
    if not replace:
        _refuse_earlier(content.models)
    for path in others:
        if not replace and os.path.lexists(os.path.join(folder, path)):
            raise exists(os.path.join(folder, path))
        keep_mode(os.path.join(folder, path), os.path.join(new, path))
    for inside in {*map(posixpath.dirname, content.paths), *content.folders}:
        make_folders(os.path.join(folder, inside).rstrip("/") or "/", durable)
    for path in others:
        move = os.replace if replace else rename_if_free
        move(os.path.join(new, path), os.path.join(folder, path))
    for inside in set(map(posixpath.dirname, others)) if durable else ():
        sync_folder(os.path.join(folder, inside))
    for inside, slot, names in content.models:
        # A subfolder may be a link to the folder itself, whose turn it is already.
        is_other = not os.path.samefile(slot.folder.name, folder)
        with turn(slot.folder.name, "") if is_other else nullcontext():
            if not replace:
                _refuse_earlier([NewModel(inside, slot, names)])
            Commit(os.path.join(new, inside), slot, names, durable, replace).run()


@contextmanager
def _local(path: str, durable: bool, replace: bool) -> Iterator[Staging]:
    with staged(path, durable) as new:

        def new_file(name: str) -> AbstractContextManager[Sink]:
            make_folders(os.path.dirname(os.path.join(new, name)), durable)
            return publish(os.path.join(new, name), durable=durable)

        yield (content := Staging(new_file))
        for inside in content.folders:
            make_folders(os.path.join(new, inside), durable)
        if not rename_folder(new, path, durable):
            with turn(path, ""):
                _move_in(new, os.path.realpath(path), content, durable, replace)


@contextmanager
def _remote(folder: RemoteFolder, replace: bool) -> Iterator[Staging]:
    stale: list[str] = []
    fresh: list[str] = []
    heads: list[str] = []

    def note(model: NewModel) -> None:
        names = model.slot.names()
        stale.extend(model.paths(model.slot.earlier(names) + model.slot.pins(names)))
        fresh.extend(model.paths(model.names[:-1]))
        heads.extend(model.paths(model.names[-1:]))

    with upload_folder(folder.store, folder.path, stale, fresh, replace, heads) as new_file:
        yield (content := Staging(new_file, note))
        if not replace:
            _refuse_earlier(content.models)


def staging(
    folder: WritableFolder, durable: bool, replace: bool
) -> AbstractContextManager[Staging]:
    """Without `replace`, a file or an earlier model that is there by the exit is an error."""
    if isinstance(folder, RemoteFolder):
        return _remote(folder, replace)
    return _local(folder.name, durable, replace)
