"""Which checkpoint of a base each file is stored over."""

import posixpath
from collections import defaultdict

from hptio.folders.choosing import exports_among
from hptio.folders.inventory import take_inventory
from hptio.folders.names import unpacked
from hptio.folders.options import CommonOptions
from hptio.schema.bases import as_base
from hptio.storage.folder import FileIn, Src
from hptio.storage.listing import Listing


class Bases:
    def __init__(self, src: str, tree: Listing, options: CommonOptions) -> None:
        self._for_any = given = as_base(options.base)
        self._by_file: dict[str, Src | None] = {}
        #: By subfolder and by the names of their originals.
        self._exports: dict[str, dict[str, Src]] = defaultdict(dict)
        if given is None or not tree.folders:
            return
        base = take_inventory(given, options.storage_options)
        self._by_file = {
            unpacked(path): base.src_for(component)
            for component in take_inventory(src, options.storage_options).components
            for path in component.files
        }
        if folder := base.folder:
            for inside, name in map(posixpath.split, base.others):
                if exports_among([name]):
                    file = FileIn(folder, posixpath.join(inside, name))
                    self._exports[inside].setdefault(unpacked(name), file)
            self._for_any = given if base.main.files or len(self._exports[""]) == 1 else None

    def _export_for(self, path: str) -> Src | None:
        """The export at the same path, or for `model.onnx_data` and its like, `model.onnx`."""
        inside, name = posixpath.split(path)
        exports = self._exports.get(inside, {})
        starts = (name[:end] for end in range(len(name), 0, -1))
        return next((exports[start] for start in starts if start in exports), None)

    def of(self, path: str) -> Src | None:
        """Of a file, packed or not: its counterpart, or else the base's own model.

        A shard has all of its model's counterpart.
        """
        return self._by_file.get(unpacked(path)) or self._export_for(path) or self._for_any
