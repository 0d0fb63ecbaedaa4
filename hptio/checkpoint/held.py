from hptio.checkpoint.checkpoint import Checkpoint
from hptio.checkpoint.lineage import Lineage
from hptio.checkpoint.tree import Node


class HeldBase(Checkpoint):
    """A base that the caller holds, in memory or open. It is neither looked for nor closed."""

    def __init__(
        self, root: Node, name: str = "tensors in memory", lineage: Lineage | None = None
    ) -> None:
        super().__init__(root, format="memory", name=name, lineage=lineage)
