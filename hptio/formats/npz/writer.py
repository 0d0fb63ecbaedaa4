import re
from itertools import chain

from hptio.checkpoint import StoredTensor
from hptio.errors import FormatError, listing
from hptio.formats.common.content import Content
from hptio.formats.common.feed import Feed
from hptio.formats.common.zip.writer import LONGEST_NAME, ZipWriter
from hptio.formats.npy import header
from hptio.formats.npy.writer import arrays_of
from hptio.runtime.workers import Workers
from hptio.storage.publish.file import Sink

_NOT_IN_A_NAME = re.compile("[\0\ud800-\udfff]")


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


def write(content: Content, sink: Sink, workers: Workers) -> None:
    tensors = arrays_of(content, "npz")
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
