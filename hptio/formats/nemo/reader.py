"""A tar archive with torch's weights and a YAML configuration, which becomes metadata."""

from hptio.checkpoint import Checkpoint
from hptio.errors import FormatError
from hptio.formats.common.options import ReadOptions
from hptio.formats.common.tar import is_tar, members_of
from hptio.formats.torch.reader import as_checkpoint, contents_of
from hptio.runtime import limits
from hptio.storage.source import Source

_WEIGHTS, _CONFIG = "model_weights.ckpt", "model_config.yaml"


def recognises(source: Source, head: bytes) -> bool:
    return is_tar(head) and any(name.endswith((_WEIGHTS, _CONFIG)) for name in members_of(source))


def read(source: Source, options: ReadOptions) -> Checkpoint:
    members = members_of(source)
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
    contents, metadata = contents_of(members.pop(weights[0]), options), {}
    if config := members.pop(_CONFIG, None):
        limits.INDEX_BYTES.check(config.size, source.name)
        metadata[_CONFIG] = config.read(0, config.size).decode(errors="replace")
    for name in members:
        if name.endswith((".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".nemo")):
            contents.omissions.add((name,), "a further file of weights; unpack it", weights=True)
    checkpoint = as_checkpoint(source, contents, "nemo")
    checkpoint.metadata = metadata
    return checkpoint
