"""What an index says about its file as a whole, without the work of opening that."""

from typing import NamedTuple

from hptio.formats.common.content import checked_metadata
from hptio.formats.common.damage import parsing
from hptio.formats.hpt import container
from hptio.formats.hpt.index import Index
from hptio.formats.hpt.nodes import expect
from hptio.storage.source import Source


class Heading(NamedTuple):
    metadata: dict[str, str]
    #: Where a delta says that its base lies.
    base: str | None


def read_heading(source: Source) -> Heading:
    _, packed = container.read_index(source)
    with parsing(source.name, "its index"):
        index = Index(packed, source.name)
        base = index["base"]["location"] if "base" in index else None
        metadata = checked_metadata(expect(index["metadata"], dict))
        return Heading(metadata, None if base is None else expect(base, str))
