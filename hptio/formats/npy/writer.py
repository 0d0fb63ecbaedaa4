from hptio.checkpoint import StoredTensor
from hptio.errors import FormatError, warn
from hptio.formats.common.content import Content
from hptio.formats.common.dtypes import DTYPES
from hptio.formats.common.feed import Feed
from hptio.formats.common.flat import check_dtypes, check_metadata, flatten
from hptio.formats.npy import header
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink


def arrays_of(content: Content, format: str) -> dict[str, StoredTensor]:
    tensors = flatten(content.root, format, content.allow)
    check_dtypes(tensors, set(DTYPES.values()), format)
    check_metadata(content, format)
    return tensors


def write(content: Content, sink: Sink, workers: Workers) -> None:
    tensors = arrays_of(content, "npy")
    if len(tensors) != 1:
        raise FormatError(
            f"npy holds one tensor, not {len(tensors)} ({', '.join(map(repr, tensors)):.200}); "
            "choose one, or save as .npz"
        )
    ((name, tensor),) = tensors.items()
    if name:
        warn(f"npy holds no names (.npz does); left out: the name {name!r}")
    sink.write(header.render(tensor.dtype, tensor.shape))
    for part in Feed([tensor], workers).take(tensor.nbytes):
        sink.write(part)
