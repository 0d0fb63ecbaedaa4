"""Which local files can be packed, and where their tensors lie."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress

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
from hptio.storage.folder import LocalFolder, Location
from hptio.storage.source import open_path


def _named_by(path: str) -> list[ExternalFile]:
    """The files that an ONNX model names, whether it is packed or not."""
    with closing(source := open_path(path)), ExitStack() as stack:
        if HPT.recognises(source, source.read(0, HEAD_BYTES)):
            place = Location(source, LocalFolder(os.path.dirname(path)))
            packed = stack.enter_context(open_packed(place, LoadOptions(), lambda _: None))
            if not (packed.envelope and packed.envelope.is_opaque):
                return []
            return external_files(ONNX.parse(packed.envelope.original, ReadOptions()))
        return external_files(ONNX.parse(source, ReadOptions()))


def external_layouts(paths: Iterable[str]) -> dict[str, Layout]:
    """By its real path, the layout of each file that an ONNX model among `paths` has as data.

    Models go by their suffix, so in a Hub cache give the links. One that fails is passed over.
    """
    layouts: dict[str, Layout] = {}
    for path in (path for path in paths if unpacked(path).lower().endswith(ONNX.suffix)):
        home, files = os.path.dirname(path), []
        with suppress(OSError, HptioError, ImportError):
            files = _named_by(path)
        for file in files:
            with suppress(HptioError):
                data = platform.join(home, path_inside(LocalFolder(home), file.location, path))
                layouts.setdefault(platform.resolve(data), file.layout)
    return layouts


def layout_in(packed: str) -> Layout | None:
    """That of a packed file's original, if that is external data. It needs no base."""
    with closing(open_path(packed)) as source:
        return external_layout(HPT.read(source, ReadOptions()))


@contextmanager
def open_packing(
    path: str, layouts: Mapping[str, Layout] | None = None
) -> Iterator[Packing | None]:
    """Give the `Packing` of a local file of any name, or None if there is nothing to pack in it.

    `layouts` is from `external_layouts`, which for many files is called once. By default, it is
    that of the files beside this one. Raises as `find_packing` does.
    """
    if layouts is None:
        home = os.path.dirname(path)
        layouts = external_layouts(platform.join(home, name) for name in os.listdir(home or "."))
    with closing(open_path(path)) as source, ExitStack() as stack:
        if packing := find_packing(source, layouts.get(platform.resolve(path))):
            stack.enter_context(packing.checkpoint)
        yield packing
