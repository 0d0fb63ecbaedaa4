"""Which checkpoint of a base each file is stored over."""

from hptio.folders.inventory import take_inventory
from hptio.folders.names import unpacked
from hptio.folders.options import CommonOptions
from hptio.schema.bases import as_base
from hptio.storage.folder import Src
from hptio.storage.listing import Listing


class Bases:
    def __init__(self, tree: Listing, options: CommonOptions) -> None:
        self._for_any = given = as_base(options.base)
        self._by_file: dict[str, Src | None] = {}
        if given is not None and tree.folders:
            base = take_inventory(given, options.storage_options)
            self._for_any = given if base.folder is None else None
            self._by_file = {
                unpacked(path): base.src_for(component)
                for component in take_inventory(tree.root, None).components
                for path in component.files
            }

    def of(self, path: str) -> Src | None:
        """Of a file, packed or not. A shard has all of its model's counterpart."""
        return self._by_file.get(unpacked(path), self._for_any)
