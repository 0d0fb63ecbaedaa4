"""The waist: every format is read into a `Checkpoint` and written from one."""

from hptio.checkpoint.checkpoint import Checkpoint
from hptio.checkpoint.stored import StoredTensor, TensorMeta

__all__ = ["Checkpoint", "StoredTensor", "TensorMeta"]
