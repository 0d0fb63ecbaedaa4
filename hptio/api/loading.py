from collections.abc import Mapping
from typing import Any, TypeVar, Unpack, overload

from hptio.api.keywords import LoadKeywords
from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import tensors_of
from hptio.files.opening import open_checkpoint
from hptio.files.options import LoadOptions
from hptio.runtime.collector import collector_paused_if_short
from hptio.schema.delivery import Loading
from hptio.schema.in_place import InPlace, Unmatched
from hptio.schema.matching import plan_load
from hptio.schema.sources import open_source
from hptio.schema.targets import Targets, is_plain
from hptio.storage.folder import Src, StorageOptions
from hptio.tensor.frameworks import Framework, check_framework

T = TypeVar("T")


@overload
def load(src: Src, cls: type[T], **options: Unpack[LoadKeywords]) -> T: ...
@overload
def load(src: Src, cls: Any = None, **options: Unpack[LoadKeywords]) -> Any: ...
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
    options = LoadOptions(
        framework=framework,
        device=device,
        dtype=dtype,
        base=base,
        strict=strict,
        mmap=mmap,
        verify=verify,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )
    loading, checkpoint = Loading(options), open_checkpoint(src, options)
    with collector_paused_if_short(checkpoint.stored_bytes), checkpoint:
        return loading.complete(plan_load(checkpoint, cls, loading, options))


def open(
    src: Src,
    *,
    framework: Framework | None = None,
    base: Src | None = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint of any format without reading its tensors.

    `base` stands in for the base that a delta records.
    """
    check_framework(framework)
    checkpoint = open_checkpoint(src, LoadOptions(base=base, storage_options=storage_options))
    if framework:
        for tensor in tensors_of(checkpoint.root):
            tensor.framework = framework
    return checkpoint


def load_into(
    target: Any,
    src: Src | Mapping[Any, Any],
    *,
    strict: bool = True,
    device: Any = "cpu",
    base: Src | None = None,
    verify: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Unmatched:
    """Fill a `torch.nn.Module`, or a tree of tensors and modules, in place.

    One `SchemaError` lists every mismatch before anything is changed. Without `strict`, names that
    only one side has are returned instead. Floating tensors are cast to the target's dtype, and
    those on the meta device get memory on `device`. A damaged file leaves the target partly filled.
    """
    if isinstance(src, Mapping) and not is_plain(src):
        # They might be the target's own, and be overwritten before they are read.
        raise TypeError("expected a checkpoint or a part of its .tree, found tensors in memory")
    options = LoadOptions(
        strict=strict,
        device=device,
        base=base,
        verify=verify,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )
    targets = Targets(target)
    with open_source(src, options) as checkpoint:
        return InPlace(targets, checkpoint, options).carry_out()
