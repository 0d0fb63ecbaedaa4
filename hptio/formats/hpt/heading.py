"""What an index says about its file as a whole, without the work of opening that."""

from typing import NamedTuple

from hptio.formats.common.content import checked_metadata
from hptio.formats.common.damage import parsing
from hptio.formats.hpt import container
from hptio.formats.hpt.delta import read_links
from hptio.formats.hpt.index import Index
from hptio.formats.hpt.nodes import expect
from hptio.storage.source import Source


class Heading(NamedTuple):
    metadata: dict[str, str]
    #: Where a delta says that its first base lies.
    base: str | None
    #: The same for each file that it needs, with None for a base that the user must name.
    needs: tuple[str | None, ...]


def read_heading(source: Source) -> Heading:
    _, packed = container.read_index(source)
    with parsing(source.name, "its index"):
        index = Index(packed, source.name)
        bases = (
            [link.location for link in read_links(index["base"], source.name)]
            if "base" in index
            else []
        )
        siblings = (
            filter(None, expect(index["shared"]["files"], tuple)) if "shared" in index else ()
        )
        needs = tuple(None if each is None else expect(each, str) for each in (*bases, *siblings))
        metadata = checked_metadata(expect(index["metadata"], dict))
        return Heading(metadata, needs[0] if bases else None, needs)
