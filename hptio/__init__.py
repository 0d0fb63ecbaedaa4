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
    "Renamed",
    "Savable",
    "Save",
    "SchemaError",
    "Skip",
    "StoredTensor",
    "Tensor",
    "TensorMeta",
    "Writer",
    "convert",
    "diff",
    "fuse",
    "load",
    "load_into",
    "merge",
    "open",
    "ops",
    "register",
    "save",
    "save_async",
    "verify",
]

# Each module is imported when one of its names is first used, which keeps start-up short.
_EXPORTS = {
    "ops": ["ops"],
    "checkpoint": ["Checkpoint", "StoredTensor", "TensorMeta"],
    "compress": ["Compress"],
    "formats.opening": ["open"],
    "formats.writing": ["Writer"],
    "safetensors.map": ["Map"],
    "safetensors.mixin": ["FromSafeTensors"],
    "schema.api": ["load", "save"],
    "schema.custom": ["register"],
    "schema.markers": ["Renamed", "Skip"],
    "schema.mixins": ["Load", "Savable", "Save"],
    "tensor": ["DType", "Tensor"],
    "tensor.autotune": ["Anchor", "AutotuneKey"],
    "tensor.expression.fuse": ["fuse"],
    "tools.convert": ["convert"],
    "tools.diff": ["diff"],
    "tools.merge": ["merge"],
    "tools.verify": ["verify"],
    "training.background": ["save_async"],
    "training.in_place": ["load_into"],
    "training.manager": ["CheckpointManager"],
}
# Threads that entered one package by two of its modules would wait for each other.
_importing = threading.RLock()

if TYPE_CHECKING:
    from hptio import ops
    from hptio.checkpoint import Checkpoint, StoredTensor, TensorMeta
    from hptio.compress import Compress
    from hptio.formats.opening import open
    from hptio.formats.writing import Writer
    from hptio.safetensors.map import Map
    from hptio.safetensors.mixin import FromSafeTensors
    from hptio.schema.api import load, save
    from hptio.schema.custom import register
    from hptio.schema.markers import Renamed, Skip
    from hptio.schema.mixins import Load, Savable, Save
    from hptio.tensor import DType, Tensor
    from hptio.tensor.autotune import Anchor, AutotuneKey
    from hptio.tensor.expression.fuse import fuse
    from hptio.tools.convert import convert
    from hptio.tools.diff import diff
    from hptio.tools.merge import merge
    from hptio.tools.verify import verify
    from hptio.training.background import save_async
    from hptio.training.in_place import load_into
    from hptio.training.manager import CheckpointManager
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
