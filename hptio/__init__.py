"""Small, fast, checked and typed checkpoints for deep-learning weights."""

# isort: off
from hptio import runtime  # noqa: F401  (first, since it explains a core that is not built)

# isort: on
from hptio import ops
from hptio.checkpoint import Checkpoint, StoredTensor, TensorMeta
from hptio.compress import Compress
from hptio.errors import (
    BaseMismatchError,
    CorruptError,
    FormatError,
    HptioError,
    HptioWarning,
    LimitError,
    SchemaError,
)
from hptio.formats.opening import open
from hptio.formats.writing import Writer
from hptio.safetensors.map import Map
from hptio.safetensors.mixin import FromSafeTensors
from hptio.schema.api import load, save
from hptio.schema.custom import register
from hptio.schema.markers import Renamed, Skip
from hptio.schema.mixins import Load, Savable, Save
from hptio.tensor import DType, Tensor
from hptio.tensor.expression.fuse import fuse
from hptio.tools.convert import convert
from hptio.tools.diff import diff
from hptio.tools.merge import merge
from hptio.tools.verify import verify
from hptio.training.background import save_async
from hptio.training.in_place import load_into
from hptio.training.manager import CheckpointManager

__version__ = "0.1.0"

__all__ = [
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
