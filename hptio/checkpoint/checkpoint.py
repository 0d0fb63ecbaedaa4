"""`Checkpoint`: an open checkpoint of any format."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from hptio.checkpoint.dependencies import Dependencies
from hptio.checkpoint.stored import StoredTensor
from hptio.checkpoint.tree import (
    KEYS_COLLIDE,
    Node,
    Path,
    dotted,
    index_by_name,
    is_flat,
    leaves,
    to_plain,
)
from hptio.errors import Allow, FormatError, SchemaError, format_list, refuse_unless
from hptio.storage.folder import Folder

if TYPE_CHECKING:
    from hptio.checkpoint.virtual_file import Envelope

_MAX_LISTED = 20


def omitted_lines(omitted: Collection[tuple[Path, str]]) -> list[str]:
    """A line of a message for each of the first omitted paths, with its reason."""
    lines = [f"{dotted(path)!r:.200}: {why}" for path, why in islice(omitted, _MAX_LISTED)]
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
        dependencies: Dependencies | None = None,
        omitted: dict[Path, str] | None = None,
        close: Callable[[], object] = lambda: None,
    ) -> None:
        self.format = format
        self.metadata = metadata or {}
        # The rest is for hptio's own packages, and is no part of the public API.
        # The tree as it is stored, with tags where `tree` has plain values.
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
        # Warnings about what the reader skipped.
        self.notices: list[str] = []
        self.on_close = close
        self.folder: Folder | None = None
        # For a packed file, the original that it was packed from.
        self.envelope: Envelope | None = None
        # The files that it reads, and its links to bases and to files that it shares tensors with.
        self.dependencies = dependencies or Dependencies()

    @cached_property
    def tree(self) -> Any:
        """The plain tree, with a `StoredTensor` for each tensor."""
        return to_plain(self.root)

    @cached_property
    def _by_path(self) -> dict[Path, StoredTensor]:
        found = [pair for pair in leaves(self.root) if isinstance(pair[1], StoredTensor)]
        by_path = dict(found)
        if len(by_path) < len(found):
            raise SchemaError(KEYS_COLLIDE)
        return by_path

    @cached_property
    def _by_name(self) -> dict[Any, StoredTensor]:
        return dict(self.root) if is_flat(self.root) else index_by_name(self._by_path.items())

    def __getitem__(self, key: Any) -> StoredTensor:
        return (self._by_path if isinstance(key, tuple) else self._by_name)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.name!r}: {self.format}, {len(self)} tensors>"

    def with_root(self, root: Node) -> Checkpoint:
        """A checkpoint of the same files with another tree. Closing it closes this."""
        other = Checkpoint(
            root,
            format=self.format,
            name=self.name,
            metadata=self.metadata,
            stored_bytes=self.stored_bytes,
            flat=self.is_flat,
            checksums=self.has_checksums,
            dependencies=self.dependencies,
            omitted=self.omitted,
            close=self.close,
        )
        other.folder = self.folder
        return other

    def describe_omitted(self) -> str:
        """A message that lists the weights that could not be read."""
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


class LoadedBase(Checkpoint):
    """A delta's base that the caller has in memory or open. It is neither looked for nor closed."""

    def __init__(
        self, root: Node, name: str = "tensors in memory", dependencies: Dependencies | None = None
    ) -> None:
        super().__init__(root, format="memory", name=name, dependencies=dependencies)
