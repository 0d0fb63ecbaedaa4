"""Which checkpoint of a base each file is stored over."""

from hptio.folders.components import find_components, unpacked
from hptio.folders.options import CommonOptions
from hptio.packing.tree import FileTree
from hptio.schema.bases import as_base
from hptio.storage.folder import Src


class Bases:
    def __init__(self, tree: FileTree, options: CommonOptions) -> None:
        self._for_any = given = as_base(options.base)
        self._by_file: dict[str, Src | None] = {}
        if given is not None and tree.folders:
            base = find_components(given, options.storage_options)
            self._for_any = given if base.folder is None else None
            self._by_file = {
                unpacked(path): base.src_for(component)
                for component in find_components(tree.root, None).components
                for path in component.files
            }

    def of(self, path: str) -> Src | None:
        """Of a file, packed or not. A shard has all of its model's counterpart."""
        return self._by_file.get(unpacked(path), self._for_any)
