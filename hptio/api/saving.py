"""`save`, in two halves, so that `save_async` can run the second in the background."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.threads import limit_save_threads
from hptio.compress import Compress
from hptio.errors import Allow, FormatError, refuse_unless
from hptio.folders.destination import Destination
from hptio.folders.options import SaveOptions
from hptio.folders.save_queue import wait_for_background
from hptio.folders.writing import write
from hptio.formats.common.writing import Content, validate_metadata
from hptio.runtime.memory import gc_paused, gc_paused_if_small
from hptio.schema.encode import Encoder
from hptio.schema.records import cleared_fields
from hptio.schema.sources import as_base
from hptio.storage.folder import StorageOptions
from hptio.storage.publish.file import Dest


class SaveKeywords(TypedDict, total=False):
    """The options of `save`, for the functions that pass them on."""

    compress: Compress | str | None
    format: str | None
    max_shard_size: int | str | None
    metadata: Mapping[str, str] | None
    base: Any
    allow: Allow
    durable: bool
    threads: int | None
    progress: bool
    storage_options: StorageOptions


def save(
    obj: Any,
    dest: Dest,
    *,
    compress: Compress | str | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    base: Any = None,
    allow: Allow = (),
    durable: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Save a dataclass, a module, or any tree of tensors and plain values.

    Args:
        obj: What to save. Tensors may be NumPy's, torch's, JAX's or hptio's.
        dest: A path, a URL or a binary file. It is replaced whole or not at all.
        compress: An algorithm's name, or a `Compress`.
        format: Such as "safetensors". By default the suffix decides, and otherwise it is "hpt".
        max_shard_size: Such as "5GB". `dest` is then a folder of shards.
        metadata: A dict of strings, kept in the header.
        base: A checkpoint, a module or a tree of tensors. Only the differences from it are stored.
        allow: "drop" leaves out the plain values and metadata that the format has no place for.
        durable: Whether the data is on the disk when this returns.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the file system of a URL.

    Raises:
        SchemaError: If a value cannot be saved. Nothing is written then.
        FormatError: If the format cannot hold the content.

    Example:
        >>> hptio.save({"weight": np.ones((2, 3)), "step": 7}, "state.hpt")
        >>> hptio.load("state.hpt")["step"]
        7
    """
    wait_for_background(dest)
    wait_for_background(base)
    options = SaveOptions(
        compress=compress,
        format=format,
        max_shard_size=max_shard_size,
        metadata=metadata,
        base=as_base(base),
        allow=allow,
        durable=durable,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )
    prepare_save(obj, dest, options).write()


@dataclass(frozen=True)
class PreparedSave:
    """A save that has been checked, but not written. It still refers to the caller's tensors."""

    destination: Destination
    content: Content

    def write(self) -> None:
        nbytes = sum([tensor.nbytes for tensor in self.content.settings])
        options = self.destination.options
        with gc_paused_if_small(nbytes), options.workers("Saving") as workers:
            limit_save_threads(workers, self.content.settings)
            write(self.content, self.destination, workers)


def prepare_save(obj: Any, dest: Dest, options: SaveOptions) -> PreparedSave:
    """Check the destination and options, and convert the object to a tree. Nothing is written."""
    destination = Destination(dest, options)
    with gc_paused():  # The encoder makes many objects, which are freed at the end.
        return PreparedSave(destination, _content(obj, destination, options))


def _content(obj: Any, destination: Destination, options: SaveOptions) -> Content:
    """Gather what the format's writer needs: the tree, the metadata and the compression."""
    encoder = Encoder()
    root = encoder.encode(obj, destination.format.default_compression(options.compress))
    if isinstance(obj, Checkpoint):
        destination.keep_source(obj, is_update=True)
        obj.refuse_omitted(options.allow)
    kept = obj.metadata if isinstance(obj, Checkpoint) else {}
    metadata = kept | validate_metadata(options.metadata)
    if not destination.format.holds_metadata:
        _check_nothing_is_lost(encoder, destination)
    return Content(
        root,
        metadata,
        settings=encoder.settings,
        allow=options.allow,
        needs_classes=encoder.needs_classes,
    )


def _check_nothing_is_lost(encoder: Encoder, destination: Destination) -> None:
    """Refuse an object that would load differently from a format without metadata."""
    name = destination.format.name
    lost = ["that a parameter is frozen"] if encoder.has_frozen else []
    if name in ("npz", "npy") or destination.limit is not None:
        fields = (
            f"{type(record).__name__}.{field}"
            for record in encoder.records
            for field in cleared_fields(record)
        )
        lost += [f"that {field} is None or empty" for field in dict.fromkeys(fields)]
    if lost:
        problem = f"{name} cannot record {', or '.join(lost)}"
        allow = destination.options.allow
        refuse_unless("drop", allow, problem, "Write .hpt or safetensors", FormatError)
