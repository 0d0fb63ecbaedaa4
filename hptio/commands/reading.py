"""Opens the checkpoints of a tree for the commands. It imports little, for `info`'s sake."""

import re
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.folders.inventory import Component, Inventory, take_inventory
from hptio.folders.options import LoadOptions
from hptio.formats.registry import HEAD_BYTES
from hptio.storage.folder import FileIn

# How torch's files, pickles, GGUF and NumPy's files start, and what a failed download leaves.
_WEIGHTS_MAGIC = re.compile(rb"PK|\x80[\2-\5]|GGUF|\x93NUMPY|version https://git-lfs|\0*\Z")


def _is_damaged_weights(component: Component) -> bool:
    """Whether a file that does not parse is a checkpoint that was cut off, emptied or zeroed."""
    if component.problem or not isinstance(component.src, FileIn):
        return False
    with closing(component.src.folder.open(component.path)) as source:
        head = source.read(0, HEAD_BYTES)
    # Any program may call its raw data `.bin`.
    return bool(_WEIGHTS_MAGIC.match(head)) and (any(head) or not component.path.endswith(".bin"))


class ComponentOpener:
    """Opens components. If `options.base` is a folder, each one's base is its counterpart there."""

    def __init__(self, options: LoadOptions) -> None:
        self._options, self._bases = options, None
        if options.base is not None:
            from hptio.schema.sources import as_base  # `info` should start quickly.

            self._bases = take_inventory(as_base(options.base), options.storage_options)

    def options_for(self, component: Component) -> LoadOptions:
        return replace(self._options, base=self._bases.src_for(component) if self._bases else None)

    def open(self, component: Component, tree: Inventory) -> Checkpoint | None:
        """Open one, or give None if it only has the suffix of weights, as `openvino_model.bin`."""
        try:
            return component.open(self.options_for(component))
        except FormatError:
            if component.is_certain or tree.models == [component] or _is_damaged_weights(component):
                raise
            return None


def require_any_weights(found: Collection[Component], tree: Inventory) -> None:
    if not found and tree.folder:
        raise FormatError(f"{tree.folder.name} holds no weights that can be read")
