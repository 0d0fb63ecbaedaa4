from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from hptio.checkpoint.lineage import Lineage
from hptio.checkpoint.stored import StoredTensor
from hptio.checkpoint.tree import Node, Path, by_name, dotted, is_flat, leaves, plain
from hptio.errors import Allow, FormatError, SchemaError, format_list, refuse_unless
from hptio.storage.folder import Folder

if TYPE_CHECKING:
    from hptio.checkpoint.envelope import Envelope

_MOST_LISTED = 20


def omitted_lines(omitted: Collection[tuple[Path, str]]) -> list[str]:
    """The first of these names with their reasons, for a message."""
    lines = [f"{dotted(path)!r:.200}: {why}" for path, why in islice(omitted, _MOST_LISTED)]
    more = len(omitted) - len(lines)
    return [*lines, f"and {more:,} more"] if more else lines


class Checkpoint(Mapping[Any, StoredTensor]):
    """What `hptio.open` gives: tensors by dotted name, or by exact path as a tuple.

    Paths whose dotted names collide have no name, and iterate as tuples.

    Attributes:
        format: Such as "hpt" or "safetensors".
        metadata: Strings by string.

    Example:
        >>> hptio.save({"layers": [np.ones(2)], "step": 7}, "net.hpt")
        >>> with hptio.open("net.hpt") as checkpoint:
        ...     list(checkpoint), checkpoint["layers", 0].shape, checkpoint.tree["step"]
        (['layers.0'], (2,), 7)
    """

    def __init__(
        self,
        root: Node,
        *,
        format: str,
        name: str,
        metadata: dict[str, str] | None = None,
        stored_bytes: int = 0,
        flat: bool = False,
        checksums: bool = False,
        safetensors_header: bytes | None = None,
        lineage: Lineage | None = None,
        omitted: dict[Path, str] | None = None,
        close: Callable[[], object] = lambda: None,
    ) -> None:
        self.format = format
        self.metadata = metadata or {}
        # The rest is for hptio's own packages, and is no part of the public API.
        self.root = root
        self.name = name
        self.stored_bytes = stored_bytes
        # Whether the format has only names, in which dots may stand for nesting.
        self.is_flat = flat
        self.has_checksums = checksums
        # What is needed to write the safetensors file that this came from again, byte for byte.
        self.safetensors_header = safetensors_header
        # The names in the order of their data, if the reader has sorted them.
        self.names_by_offset: list[str] | None = None
        # The weights that belong in the tree but could not be read, and why.
        self.omitted = omitted or {}
        # Other data that could not be read, such as arrays of text.
        self.omitted_values: dict[Path, str] = {}
        # What the reader passed over, as the texts of warnings.
        self.notices: list[str] = []
        self.on_close = close
        self.folder: Folder | None = None
        self.envelope: Envelope | None = None
        self.lineage = lineage or Lineage()

    @cached_property
    def tree(self) -> Any:
        """The plain tree, with a `StoredTensor` for each tensor."""
        return plain(self.root)

    @cached_property
    def _by_path(self) -> dict[Path, StoredTensor]:
        found = [pair for pair in leaves(self.root) if isinstance(pair[1], StoredTensor)]
        if len(by_path := dict(found)) < len(found):
            raise SchemaError("two keys are equal without their classes; load with a class")
        return by_path

    @cached_property
    def _by_name(self) -> dict[Any, StoredTensor]:
        return dict(self.root) if is_flat(self.root) else by_name(self._by_path.items())

    def __getitem__(self, key: Any) -> StoredTensor:
        return (self._by_path if isinstance(key, tuple) else self._by_name)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name!r}: {self.format}, {len(self)} tensors>"

    def with_root(self, root: Node) -> Checkpoint:
        """The same files under another tree. Closing it closes this one."""
        other = Checkpoint(
            root,
            format=self.format,
            name=self.name,
            metadata=self.metadata,
            stored_bytes=self.stored_bytes,
            flat=self.is_flat,
            checksums=self.has_checksums,
            lineage=self.lineage,
            omitted=self.omitted,
            close=self.close,
        )
        other.folder = self.folder
        return other

    def describe_omitted(self) -> str:
        heading = f"{self.name} has weights that cannot be read"
        return format_list(heading, omitted_lines(self.omitted.items()))

    def refuse_omitted(self, allow: Allow) -> None:
        """Raise if weights are missing from the tree, unless they may be dropped."""
        if self.omitted:
            remedy = "Use a complete checkpoint"
            refuse_unless("drop", allow, self.describe_omitted(), remedy, FormatError)

    def close(self) -> None:
        self.on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
