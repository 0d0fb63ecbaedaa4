"""The one model of a checkpoint that all formats share.

Every format is read into a `Checkpoint`, and written from one. It is a `tree` of plain values and
`StoredTensor`s, each of which can read any of its byte `ranges`. A caller's tensors (`in_memory`),
slices (`stored`) and casts (`computed`) are `StoredTensor`s too.
"""

from hptio.checkpoint.checkpoint import Checkpoint
from hptio.checkpoint.stored import StoredTensor, TensorMeta

__all__ = ["Checkpoint", "StoredTensor", "TensorMeta"]
