import re
from itertools import chain

from hptio.checkpoint import StoredTensor
from hptio.errors import FormatError, listing, warn
from hptio.formats.common.content import Content
from hptio.formats.common.feed import Feed
from hptio.formats.common.flat import check_dtypes, flatten, report_metadata
from hptio.formats.common.zip.writer import LONGEST_NAME, ZipWriter
from hptio.formats.npy import header
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink

_NOT_IN_A_NAME = re.compile("[\0\ud800-\udfff]")


def _arrays(content: Content, format: str) -> dict[str, StoredTensor]:
    tensors = flatten(content.root, format)
    check_dtypes(tensors, set(header.DTYPES.values()), format)
    report_metadata(content.metadata, format)
    return tensors


def write_npy(content: Content, sink: Sink, workers: Workers) -> None:
    tensors = _arrays(content, "npy")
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


def _check_names(tensors: dict[str, StoredTensor]) -> None:
    refused = [
        f"{name!r:.200}"
        for name in tensors
        if _NOT_IN_A_NAME.search(name)
        or len(f"{name}.npy".encode()) > LONGEST_NAME
        # Asked for "a.npy", NumPy gives the array "a" if there is one.
        or (name.endswith(".npy") and name.removesuffix(".npy") in tensors)
    ]
    if refused:
        raise FormatError(listing("npz cannot hold these names (.hpt can)", refused))


def write_npz(content: Content, sink: Sink, workers: Workers) -> None:
    tensors = _arrays(content, "npz")
    _check_names(tensors)
    archive, feed = ZipWriter(sink), Feed(tensors.values(), workers)
    for name, tensor in tensors.items():
        head = header.render(tensor.dtype, tensor.shape)
        algo, level, _ = content.settings.get(tensor, content.default)
        archive.add(
            f"{name}.npy",
            len(head) + tensor.nbytes,
            chain([head], feed.take(tensor.nbytes)),
            level if algo == "deflate" else None,
        )
    archive.finish()
