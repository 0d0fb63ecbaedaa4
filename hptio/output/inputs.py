"""The open checkpoints that one model of the output is made from."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeAlias

from hptio.checkpoint import Checkpoint
from hptio.errors import CorruptError, FormatError, warn
from hptio.folders.destination import Destination
from hptio.folders.inventory import Component
from hptio.folders.options import LoadOptions
from hptio.output.companions import Carried
from hptio.storage.access import access_if_any
from hptio.storage.urls import is_url

#: How to open a component.
Load: TypeAlias = Callable[[Component], LoadOptions]
OpenInput: TypeAlias = Callable[[Component], Checkpoint]


class Inputs:
    def __init__(self, load: Load, place: Destination) -> None:
        self._load, self._place, self._opened = load, place, ExitStack()
        self.sources: list[Checkpoint] = []

    def open(self, component: Component) -> Checkpoint:
        source = self._opened.enter_context(component.open(self._load(component)))
        self._place.keep_source(source, is_update=bool(component.path))
        self.sources.append(source)
        files = [file.name for file in source.lineage.files if not is_url(file.name)]
        self._place.limits += filter(None, map(access_if_any, files))
        return source

    def open_or_carry(
        self, component: Component, carried: Carried, models: int
    ) -> Checkpoint | None:
        """What does not parse is carried as it is, unless it is surely a model and is asked for."""
        try:
            return self.open(component)
        except (FormatError, CorruptError) as error:
            if models == 1 or (component.is_main and component.is_certain):
                raise
            if component.is_certain and not self._load(component).salvage:
                remedy = "Move it away, or give `convert` --skip-damaged to copy it as it is"
                raise type(error)(f"{error}. {remedy}") from error
            warn(f"{component.path!r} is left as it is, since it cannot be read: {error}")
            carried.add(component)
            return None

    def close(self) -> None:
        self._opened.close()
