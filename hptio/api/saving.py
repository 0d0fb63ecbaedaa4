from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, Unpack, overload

from hptio.api.keywords import LoadOptions
from hptio.checkpoint import Checkpoint
from hptio.checkpoint.computed import cast_floats
from hptio.checkpoint.threads import fit_to_save
from hptio.checkpoint.tree import Node, is_flat
from hptio.compress import Compress
from hptio.errors import SchemaError, listing
from hptio.files.destination import Destination
from hptio.files.opening import open_checkpoint
from hptio.files.order import wait_for_background
from hptio.formats.common.content import Content, checked_metadata
from hptio.runtime.collector import collector_paused_if_short
from hptio.runtime.workers import Workers
from hptio.schema import records
from hptio.schema.decode import Build
from hptio.schema.delivery import Delivery, Loading
from hptio.schema.encode import Encoder
from hptio.schema.flat import Flat
from hptio.schema.hints import ANY, Hint, Scope, parse
from hptio.schema.matching import Imitator, check_nesting, is_template
from hptio.storage.folder import Src, StorageOptions
from hptio.storage.publish.file import Dest
from hptio.tensor.frameworks import Framework

T = TypeVar("T")


@dataclass(frozen=True)
class Saving:
    """A save whose options and values have been accepted. Its tensors are still the caller's."""

    destination: Destination
    content: Content
    threads: int | None
    progress: bool

    def write(self) -> None:
        nbytes = sum([tensor.nbytes for tensor in self.content.settings])
        with (
            collector_paused_if_short(nbytes),
            Workers(self.threads, "Saving" if self.progress else None) as workers,
        ):
            fit_to_save(workers, self.content)
            self.destination.write(self.content, workers)


def prepare(
    obj: Any,
    dest: Dest,
    *,
    compress: Compress | str | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    base: Src | None = None,
    durable: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Saving:
    """The first half of `save` and of `save_async`."""
    destination = Destination(dest, format, max_shard_size, durable, storage_options, base)
    encoder = Encoder()
    root = encoder.encode(obj, destination.format.outermost(compress))
    kept = obj.metadata if isinstance(obj, Checkpoint) else {}
    content = Content(root, kept | checked_metadata(metadata), settings=encoder.settings)
    return Saving(destination, content, threads, progress)


def save(
    obj: Any,
    dest: Dest,
    *,
    compress: Compress | str | None = None,
    format: str | None = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    base: Src | None = None,
    durable: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Save a dataclass, or any tree of tensors and plain values.

    `dest` is replaced whole or not at all. Without `format`, a known suffix decides, and otherwise
    it is hpt. With `max_shard_size`, such as "5GB", `dest` is a folder of shards. With `base`,
    only the differences from that checkpoint are stored. With `durable`, the data is on the disk
    when this returns.
    """
    wait_for_background(dest)
    wait_for_background(base)
    prepare(
        obj,
        dest,
        compress=compress,
        format=format,
        max_shard_size=max_shard_size,
        metadata=metadata,
        base=base,
        durable=durable,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    ).write()


def hint_for(cls: Any) -> Hint:
    if isinstance(cls, type) and issubclass(cls, records.Record) and not any(records.family(cls)):
        raise SchemaError(f"{cls.__qualname__} lacks the @dataclass decorator")
    return ANY if cls is None else parse(cls, Scope())


def _is_spelled(root: Node) -> bool:
    return (
        isinstance(root, dict)
        and {type(key) for key in root} == {str}
        and any("." in key for key in root)
    )


def _plan(
    checkpoint: Checkpoint, cls: Any, delivery: Delivery, strict: bool, dtype: Any = None
) -> Build:
    decoder = Imitator(delivery, strict=strict, halves_as_bits=checkpoint.format == "ftz")
    root = cast_floats(checkpoint._root, dtype)
    if is_template(cls):
        check_nesting(cls, "the template")
        by_name = is_flat(root) and (checkpoint._flat or _is_spelled(root))
        build = decoder.imitate_flat(root, cls) if by_name else decoder.imitate(root, cls)
        verdict = "does not fit the template"
    else:
        hint = hint_for(cls)
        # No field's name has a dot, so such keys spell out the nesting in any format.
        by_name = checkpoint._flat or (records.is_record(hint.origin) and _is_spelled(root))
        build = decoder.plan(Flat(root) if by_name else root, hint)
        verdict = "cannot be loaded" if cls is None else f"does not fit {hint}"
    if decoder.problems:
        raise SchemaError(listing(f"{checkpoint._name} {verdict}", decoder.problems))
    return build


@overload
def load(src: Src, cls: type[T], **options: Unpack[LoadOptions]) -> T: ...
@overload
def load(src: Src, cls: Any = None, **options: Unpack[LoadOptions]) -> Any: ...
def load(
    src: Src,
    cls: Any = None,
    *,
    framework: Framework | None = None,
    device: Any = None,
    dtype: Any = None,
    base: Src | None = None,
    strict: bool = False,
    mmap: bool = False,
    verify: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Load a checkpoint of any format as an instance of `cls`, or without one as a plain tree.

    `cls` may also be an instance, such as a fresh Optax state, whose structure the result takes.
    A field's annotation decides what kind of tensor it gets; elsewhere `framework` does, or else
    the kind that was saved. `dtype` casts the floating tensors. `strict` refuses stored fields that
    the class lacks. `mmap` maps uncompressed tensors copy-on-write instead of reading them.
    `base` stands in for the base that a delta records.
    """
    loading = Loading(framework, device)
    checkpoint = open_checkpoint(src, base=base, verify=verify, storage_options=storage_options)
    with collector_paused_if_short(checkpoint._stored_bytes), checkpoint:
        build = _plan(checkpoint, cls, loading, strict, dtype)
        return loading.complete(build, threads=threads, progress=progress, mmap=mmap)


def read_meta(
    src: Src, cls: Any, *, strict: bool = False, storage_options: StorageOptions = None
) -> Any:
    with open_checkpoint(src, storage_options=storage_options) as checkpoint:
        return _plan(checkpoint, cls, Delivery(), strict)()
