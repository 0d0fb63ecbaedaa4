"""One rank's share of a save: planned with the others, written alone, committed by the first."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch.distributed.checkpoint.stateful import Stateful

from hptio.checkpoint.lineage import BaseLink
from hptio.distributed.holdings import Holdings
from hptio.distributed.joining import Joined, Task
from hptio.distributed.ranks import Ranks
from hptio.distributed.writer import RanksWriter, content_of
from hptio.folders.options import SaveOptions
from hptio.folders.ranks.manifest import BASE, Manifest, new_save_id, rank_metadata
from hptio.formats.common.content import Content, checked_metadata
from hptio.formats.registry import HPT
from hptio.runtime.workers import Workers


def _plain(state: Any) -> Any:
    """With state dicts at its top, as `dcp.save` would make it."""
    if not isinstance(state, Mapping):
        return state
    return {
        key: each.state_dict() if isinstance(each, Stateful) else each
        for key, each in state.items()
    }


class Share:
    """Every rank makes one, and then calls `write`."""

    def __init__(self, ranks: Ranks, state: Any, place: str, options: SaveOptions) -> None:
        self._ranks, self._place, self._options = ranks, place, options
        self._metadata = checked_metadata(options.metadata)
        holdings = ranks.on_each(lambda: Holdings(_plain(state), HPT.outermost(options.compress)))
        self._rank, tasks = ranks.scatter(lambda: holdings.tree, self._share_out)
        self._contents = [ranks.on_each(partial(content_of, holdings, tasks))]

    def take(self) -> Content:
        """This rank's pieces. Only once, so that nothing here keeps the caller's tensors alive."""
        return self._contents.pop()

    def _share_out(self, trees: list[Any]) -> list[tuple[int, list[Task]]]:
        self._joined = Joined(trees, self._options.allow)
        return list(enumerate(self._joined.tasks))

    def write(self, content: Content, over: AbstractContextManager[BaseLink] | None = None) -> None:
        """Write what `take` gave, or a copy of that, and commit the folder.

        `over` opens a base in place of that of the options. The metadata records its name.
        """
        options, ranks = self._options, self._ranks
        base = None if over else options.base
        writer = ranks.on_each(
            lambda: RanksWriter(self._place, base, options.durable, options.storage_options)
        )
        save_id, versions = ranks.on_first(lambda: (new_save_id(), writer.check_base()))

        metadata = dict(self._metadata)

        def write_own() -> bytes:
            with over or nullcontext() as link, Workers(options.threads) as workers:
                metadata.update({BASE: link.name} if link else {})
                own = replace(content, base=link, metadata=rank_metadata(save_id, self._rank))
                return writer.write_rank(save_id, self._rank, own, workers)[1]

        def commit(trailers: list[bytes]) -> None:
            joined = self._joined
            manifest = Manifest(save_id, trailers, joined.grids, joined.packed_tree, metadata)
            with Workers(options.threads) as workers:
                writer.commit(manifest, versions, workers)

        ranks.agree(write_own, commit)
