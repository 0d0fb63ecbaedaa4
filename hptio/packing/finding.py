"""Which files can be packed, and where their tensors lie."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from hptio.errors import HptioError
from hptio.folders.names import unpacked
from hptio.folders.opening import open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.sets.inside import path_inside
from hptio.formats.common.external import ExternalFile, Layout, external_files
from hptio.formats.common.options import ReadOptions
from hptio.formats.packing import Packing, external_layout, find_packing
from hptio.formats.registry import HEAD_BYTES, HPT, ONNX
from hptio.storage import platform
from hptio.storage.folder import Folder, LocalFolder, Location
from hptio.storage.source import Source, open_path


def _named_by(source: Source, home: Folder) -> list[ExternalFile]:
    """The files that an ONNX model names, whether it is packed or not. Closes `source`."""
    with closing(source), ExitStack() as stack:
        if HPT.recognises(source, source.read(0, HEAD_BYTES)):
            place = Location(source, home)
            packed = stack.enter_context(open_packed(place, LoadOptions(), lambda _: None))
            if not (packed.envelope and packed.envelope.is_opaque):
                return []
            return external_files(ONNX.parse(packed.envelope.original, ReadOptions()))
        return external_files(ONNX.parse(source, ReadOptions()))


def _data_files(home: Folder, name: str) -> Iterator[tuple[str, Layout]]:
    """By its path in `home`, each file that a model has as data. Models go by their suffix."""
    files = []
    if unpacked(name).lower().endswith(ONNX.suffix):
        with suppress(OSError, HptioError, ImportError):
            files = _named_by(home.open(name), home)
    for file in files:
        with suppress(HptioError):
            yield path_inside(home, file.location, name), file.layout


def external_layouts(paths: Iterable[str]) -> dict[str, Layout]:
    """By its real path, the layout of each file that an ONNX model among `paths` has as data.

    In a Hub cache, give the links, which have the suffixes. A model that fails is passed over.
    """
    layouts: dict[str, Layout] = {}
    for home, name in map(os.path.split, paths):
        for data, layout in _data_files(LocalFolder(home), name):
            layouts.setdefault(platform.resolve(platform.join(home, data)), layout)
    return layouts


def remote_layouts(folder: Folder, paths: Iterable[str]) -> dict[str, Layout]:
    """`external_layouts` for a store, by paths in `folder`."""
    layouts: dict[str, Layout] = {}
    for inside, name in map(posixpath.split, paths):
        for data, layout in _data_files(folder.at(inside), name):
            layouts.setdefault(posixpath.join(inside, data), layout)
    return layouts


def layout_in(folder: Folder, packed: str) -> Layout | None:
    """That of a packed file's original, if that is external data. It needs no base."""
    with closing(folder.open(packed)) as source:
        return external_layout(HPT.read(source, ReadOptions()))


@contextmanager
def packing_in(source: Source, layout: Layout | None) -> Iterator[Packing | None]:
    """`find_packing`, which closes `source` at the end."""
    with closing(source), ExitStack() as stack:
        if packing := find_packing(source, layout):
            stack.enter_context(packing.checkpoint)
        yield packing


def open_packing(
    path: str, layouts: Mapping[str, Layout] | None = None
) -> AbstractContextManager[Packing | None]:
    """Give the `Packing` of a local file of any name, or None if there is nothing to pack in it.

    `layouts` is from `external_layouts`, which for many files is called once. By default, it is
    that of the files beside this one. Raises as `find_packing` does.
    """
    if layouts is None:
        home = os.path.dirname(path)
        layouts = external_layouts(platform.join(home, name) for name in os.listdir(home or "."))
    return packing_in(open_path(path), layouts.get(platform.resolve(path)))
