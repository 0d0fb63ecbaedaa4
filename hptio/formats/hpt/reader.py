"""Opening a file: the index is validated in full before any of it is exposed."""

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import is_flat
from hptio.errors import CorruptError
from hptio.formats.common.bounds import check_tree
from hptio.formats.common.content import checked_metadata
from hptio.formats.common.damage import parsing, too_new
from hptio.formats.common.flat import OUTLINE_KEY
from hptio.formats.common.options import ReadOptions
from hptio.formats.hpt import container, nodes
from hptio.formats.hpt.delta import OwnTensors
from hptio.formats.hpt.envelope import OPAQUE, read_envelope
from hptio.formats.hpt.index import Index
from hptio.formats.hpt.nodes import UnknownIdError, expect, known
from hptio.formats.hpt.predictions import PREDICTIONS
from hptio.formats.hpt.tables import read_tables
from hptio.storage.source import Source


def recognises(source: Source, head: bytes) -> bool:
    # Either magic will do, so that damage to the other is reported as damage.
    end = container.END_MAGIC
    starts = len(head) >= 4 and container.MAGIC.startswith(head[: len(container.MAGIC)])
    return starts or (
        head[8:9] != b"{" and source.read(max(0, source.size - len(end)), len(end)) == end
    )


def read(source: Source, options: ReadOptions) -> Checkpoint:
    try:
        try:
            data_end, packed = container.read_index(source)
        except CorruptError as damage:
            if not options.rescue:
                raise
            from hptio.formats.hpt.rescue import rescued

            return rescued(source, damage)
        return _indexed(source, data_end, packed, options)
    except UnknownIdError as error:
        raise too_new(source, str(error)) from None


def _indexed(source: Source, data_end: int, packed: bytes, options: ReadOptions) -> Checkpoint:
    with parsing(source.name, "its index"):
        index = Index(packed, source.name)
        features = [
            known(each, [OPAQUE, OUTLINE_KEY, PREDICTIONS], "feature")
            for each in expect(index["requires"], tuple)
        ]
        chunks, tensors = read_tables(index, source, data_end, options.verify, own := OwnTensors())
        if own.sources:
            own.add(tensors)
            own.check()
        chunks.root = nodes.Unpacker(tensors, source.name).node(index["tree"])
        check_tree(chunks.root, source.name)
        metadata = checked_metadata(expect(index["metadata"], dict))
        header = expect(index.get("safetensors_header", b""), bytes)
        envelope = None
        if OPAQUE in features or "envelope" in index:
            fields = index["envelope"]
            envelope = read_envelope(fields, tensors, source.name, is_opaque=OPAQUE in features)
    checkpoint = Checkpoint(
        chunks.root,
        format="hpt",
        name=source.name,
        metadata=metadata,
        stored_bytes=source.size,
        flat=envelope is not None and is_flat(chunks.root),
        checksums=True,
        safetensors_header=header or None,
        lineage=chunks.lineage(),
        close=chunks.close,
    )
    if envelope:
        checkpoint.envelope, checkpoint.lineage.packed = envelope, list(tensors)
    return checkpoint
