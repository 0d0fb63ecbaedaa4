"""Small, fast, checked and typed checkpoints for deep-learning weights."""

import importlib
import threading
from typing import TYPE_CHECKING

from hptio.errors import (
    BaseMismatchError,
    CorruptError,
    FormatError,
    HptioError,
    HptioWarning,
    LimitError,
    SchemaError,
)

# Not late: it explains a core that is not built, and an atexit handler cannot import a thread pool.
from hptio.runtime import workers as _workers  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "Anchor",
    "AutotuneKey",
    "BaseMismatchError",
    "Checkpoint",
    "CheckpointManager",
    "Compress",
    "CorruptError",
    "DType",
    "FormatError",
    "FromSafeTensors",
    "HptioError",
    "HptioWarning",
    "LimitError",
    "Load",
    "Map",
    "Remap",
    "Renamed",
    "Savable",
    "Save",
    "SchemaError",
    "Skip",
    "Store",
    "StoredTensor",
    "Tensor",
    "TensorMeta",
    "Writer",
    "convert",
    "diff",
    "export",
    "from_pretrained",
    "fuse",
    "load",
    "load_into",
    "match",
    "merge",
    "open",
    "ops",
    "pack",
    "register",
    "save",
    "save_async",
    "save_pretrained",
    "unpack",
    "verify",
]

# Each module is imported when one of its names is first used, which keeps start-up short.
_EXPORTS = {
    "ops": ["ops"],
    "checkpoint": ["Checkpoint", "StoredTensor", "TensorMeta"],
    "compress": ["Compress"],
    "integrations.pretrained.loading": ["from_pretrained"],
    "integrations.pretrained.saving": ["save_pretrained"],
    "api.writer": ["Writer"],
    "mapping.map": ["Map"],
    "mapping.remap": ["Remap"],
    "safetensors.mixin": ["FromSafeTensors"],
    "api.loading": ["load", "load_into", "open"],
    "api.saving": ["save"],
    "schema.custom": ["register"],
    "schema.hints": ["Renamed", "Skip"],
    "api.mixins": ["Load", "Savable", "Save"],
    "tensor": ["DType", "Tensor"],
    "tuning": ["Anchor", "AutotuneKey"],
    "tensor.expression.fuse": ["fuse"],
    "commands.convert": ["convert"],
    "commands.diff": ["diff"],
    "commands.export": ["export"],
    "commands.match": ["match"],
    "merging.merge": ["merge"],
    "packing.pack": ["pack"],
    "packing.unpack": ["unpack"],
    "store.store": ["Store"],
    "commands.verify": ["verify"],
    "training.background": ["save_async"],
    "training.manager": ["CheckpointManager"],
}
# Threads that entered one package by two of its modules would wait for each other.
_importing = threading.RLock()

if TYPE_CHECKING:
    from hptio import ops
    from hptio.api.loading import load, load_into, open
    from hptio.api.mixins import Load, Savable, Save
    from hptio.api.saving import save
    from hptio.api.writer import Writer
    from hptio.checkpoint import Checkpoint, StoredTensor, TensorMeta
    from hptio.commands.convert import convert
    from hptio.commands.diff import diff
    from hptio.commands.export import export
    from hptio.commands.match import match
    from hptio.commands.verify import verify
    from hptio.compress import Compress
    from hptio.integrations.pretrained.loading import from_pretrained
    from hptio.integrations.pretrained.saving import save_pretrained
    from hptio.mapping.map import Map
    from hptio.mapping.remap import Remap
    from hptio.merging.merge import merge
    from hptio.packing.pack import pack
    from hptio.packing.unpack import unpack
    from hptio.safetensors.mixin import FromSafeTensors
    from hptio.schema.custom import register
    from hptio.schema.hints import Renamed, Skip
    from hptio.store.store import Store
    from hptio.tensor import DType, Tensor
    from hptio.tensor.expression.fuse import fuse
    from hptio.training.background import save_async
    from hptio.training.manager import CheckpointManager
    from hptio.tuning import Anchor, AutotuneKey
else:

    def __getattr__(name):
        for home, names in _EXPORTS.items():
            if name in names:
                with _importing:
                    module = importlib.import_module(f"hptio.{home}")
                return globals().setdefault(name, module if name == home else getattr(module, name))
        raise AttributeError(f"module 'hptio' has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__all__})
