"""Opens an `.hpt` file. The whole index is checked before any of it is exposed."""

from typing import NamedTuple

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import is_flat
from hptio.errors import CorruptError
from hptio.formats.common.reading import ReadOptions, errors_as_damage, too_new_error
from hptio.formats.common.tree_limits import check_tree
from hptio.formats.common.writing import OUTLINE_KEY, validate_metadata
from hptio.formats.hpt import framing, nodes
from hptio.formats.hpt.delta import OwnTensors, read_links
from hptio.formats.hpt.index import OPAQUE, Index, read_envelope
from hptio.formats.hpt.nodes import UnknownIdError, expect, expect_known
from hptio.formats.hpt.predictions import PREDICTIONS
from hptio.formats.hpt.tensor import read_tables
from hptio.storage.source import Source


def recognises(source: Source, head: bytes) -> bool:
    # Either magic will do, so that damage to the other is reported as damage.
    end = framing.END_MAGIC
    starts = len(head) >= 4 and framing.MAGIC.startswith(head[: len(framing.MAGIC)])
    return starts or (
        head[8:9] != b"{" and source.read(max(0, source.size - len(end)), len(end)) == end
    )


def read(source: Source, options: ReadOptions) -> Checkpoint:
    try:
        try:
            data_end, packed = framing.read_index(source)
        except CorruptError as damage:
            if not options.rescue:
                raise
            from hptio.formats.hpt.rescue import read_by_records

            return read_by_records(source, damage)
        return _read_by_index(source, data_end, packed, options)
    except UnknownIdError as error:
        raise too_new_error(source, str(error)) from None


def _read_by_index(
    source: Source, data_end: int, packed: bytes, options: ReadOptions
) -> Checkpoint:
    with errors_as_damage(source.name, "its index"):
        index = Index(packed, source.name)
        features = [
            expect_known(each, [OPAQUE, OUTLINE_KEY, PREDICTIONS], "feature")
            for each in expect(index["requires"], tuple)
        ]
        own = OwnTensors()
        chunks, tensors = read_tables(index, source, data_end, options.verify, own)
        if own.sources:
            own.add(tensors)
            own.check()
        chunks.root = nodes.Unpacker(tensors, source.name).node(index["tree"])
        check_tree(chunks.root, source.name)
        metadata = validate_metadata(expect(index["metadata"], dict))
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
        dependencies=chunks.dependencies(),
        close=chunks.close,
    )
    if envelope:
        checkpoint.envelope, checkpoint.dependencies.packed = envelope, list(tensors)
    return checkpoint


class IndexSummary(NamedTuple):
    """What an index says about its file as a whole."""

    metadata: dict[str, str]
    #: The location of the first base, if the file is a delta.
    base: str | None
    #: The location of each file that it needs, or None for a base that the user must name.
    needs: tuple[str | None, ...]


def read_index_summary(source: Source) -> IndexSummary:
    """Read a file's metadata and the files that it needs, without building its tensors."""
    _, packed = framing.read_index(source)
    with errors_as_damage(source.name, "its index"):
        index = Index(packed, source.name)
        links = read_links(index["base"], source.name) if "base" in index else []
        bases = [link.location for link in links]
        shared = expect(index["shared"]["files"], tuple) if "shared" in index else ()
        siblings = [expect(location, str) for location in shared if location]
        metadata = validate_metadata(expect(index["metadata"], dict))
        return IndexSummary(metadata, bases[0] if bases else None, (*bases, *siblings))
