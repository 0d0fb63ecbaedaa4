"""Reads NVIDIA's .nemo: a tar archive with torch weights, and a YAML file that becomes metadata."""

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.formats.common.reading import ReadOptions
from hptio.formats.containers.tar import is_tar, tar_members
from hptio.formats.torch.reader import read_torch_tree
from hptio.runtime import limits
from hptio.storage.source import Source

_WEIGHTS, _CONFIG = "model_weights.ckpt", "model_config.yaml"


def recognises(source: Source, head: bytes) -> bool:
    return is_tar(head) and any(name.endswith((_WEIGHTS, _CONFIG)) for name in tar_members(source))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    members = tar_members(source)
    weights = [name for name in members if f"/{name}".endswith(f"/{_WEIGHTS}")]
    if len(weights) > 1:
        raise FormatError(
            f"{source.name} is a NeMo archive with a file for each of {len(weights)} "
            "model-parallel ranks, and does not say how they join; merge them with NeMo"
        )
    if not weights:
        raise FormatError(
            f"{source.name} is a NeMo archive without {_WEIGHTS}. If it has a distributed "
            "checkpoint, unpack it and name the folder model_weights"
        )
    contents, metadata = read_torch_tree(members.pop(weights[0]), options), {}
    if config := members.pop(_CONFIG, None):
        limits.INDEX_BYTES.check(config.size, source.name)
        metadata[_CONFIG] = config.read(0, config.size).decode(errors="replace")
    for name in members:
        if name.endswith((".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".nemo")):
            contents.omissions.add((name,), "a further file of weights; unpack it", weights=True)
    checkpoint = contents.checkpoint(source, "nemo")
    checkpoint.metadata = metadata
    return checkpoint
