"""Opens every checkpoint of a tree in turn, for the commands that only read."""

from dataclasses import replace
from typing import TypeVar

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.components import Component, Tree, find_components
from hptio.folders.options import LoadOptions

T = TypeVar("T")


class Opener:
    """A folder given as the base stands in for each component's with the counterpart there."""

    def __init__(self, options: LoadOptions) -> None:
        self._options, self._bases = options, None
        if options.base is not None:
            from hptio.schema.bases import as_base  # `info` should start quickly.

            self._bases = find_components(as_base(options.base), options.storage_options)

    def open(self, component: Component, tree: Tree) -> Checkpoint | None:
        """None for a file that only has the suffix of weights, such as `openvino_model.bin`."""
        base = self._bases.src_for(component) if self._bases else None
        try:
            return component.open(replace(self._options, base=base))
        except FormatError:
            if component.is_certain or tree.models == [component]:
                raise
            return None


def require_any(found: dict[Component, T], tree: Tree) -> None:
    if not found and tree.folder:
        raise FormatError(f"{tree.folder.name} holds no weights that can be read")
