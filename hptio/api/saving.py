from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.threads import fit_to_save
from hptio.compress import Compress
from hptio.errors import Allow, FormatError, refuse_unless
from hptio.folders.destination import Destination
from hptio.folders.options import SaveOptions
from hptio.folders.order import wait_for_background
from hptio.folders.writing import write
from hptio.formats.common.content import Content, checked_metadata
from hptio.runtime.collector import collector_paused, collector_paused_if_short
from hptio.schema.bases import as_base
from hptio.schema.encode import Encoder
from hptio.schema.records import emptied
from hptio.storage.folder import StorageOptions
from hptio.storage.publish.file import Dest


@dataclass(frozen=True)
class Saving:
    """A save whose options and values have been accepted. Its tensors are still the caller's."""

    destination: Destination
    content: Content

    def write(self) -> None:
        nbytes = sum([tensor.nbytes for tensor in self.content.settings])
        options = self.destination.options
        with collector_paused_if_short(nbytes), options.workers("Saving") as workers:
            fit_to_save(workers, self.content.settings)
            write(self.content, self.destination, workers)


def _check_nothing_is_lost(encoder: Encoder, destination: Destination) -> None:
    """Refuse what would load otherwise from a format that has no place for an outline."""
    name = destination.format.name
    lost = ["that a parameter is frozen"] if encoder.has_frozen else []
    if name in ("npz", "npy") or destination.limit is not None:
        fields = (field for record in encoder.records for field in emptied(record))
        lost += [f"that {field} is None or empty" for field in dict.fromkeys(fields)]
    if lost:
        problem = f"{name} cannot record {', or '.join(lost)}"
        allow = destination.options.allow
        refuse_unless("drop", allow, problem, "Write .hpt or safetensors", FormatError)


def prepare(obj: Any, dest: Dest, options: SaveOptions) -> Saving:
    """The first half of `save` and of `save_async`."""
    destination = Destination(dest, options)
    with collector_paused():  # Until the encoder's notes on each tensor are freed.
        return Saving(destination, _content(obj, destination, options))


def _content(obj: Any, destination: Destination, options: SaveOptions) -> Content:
    encoder = Encoder()
    root = encoder.encode(obj, destination.format.outermost(options.compress))
    if isinstance(obj, Checkpoint):
        destination.keep_source(obj, is_update=True)
        obj.refuse_omitted(options.allow)
    kept = obj.metadata if isinstance(obj, Checkpoint) else {}
    metadata = kept | checked_metadata(options.metadata)
    if not destination.format.holds_metadata:
        _check_nothing_is_lost(encoder, destination)
    return Content(
        root,
        metadata,
        settings=encoder.settings,
        allow=options.allow,
        needs_classes=encoder.needs_classes,
    )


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
        format: Without it a known suffix decides, and otherwise it is hpt.
        max_shard_size: Such as "5GB". `dest` is then a folder of shards.
        metadata: Strings by string, kept in the header.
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
    prepare(obj, dest, options).write()
