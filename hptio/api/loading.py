"""`load`, `open` and `load_into`."""

from collections.abc import Mapping
from typing import Any, TypedDict, TypeVar, Unpack, overload

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.checkpoint import LoadedBase
from hptio.checkpoint.tree import tensors_of
from hptio.errors import Allow
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from hptio.mapping.remap import Rules, remap_checkpoint
from hptio.runtime.memory import gc_paused_if_small
from hptio.schema.builders import TensorBuilder
from hptio.schema.in_place import InPlaceLoad, Targets, Unmatched, refuse_source_in_memory
from hptio.schema.matching import plan_load
from hptio.schema.sources import as_base, open_source
from hptio.storage.folder import Src, StorageOptions
from hptio.tensor.frameworks import Decode, Framework, check_framework

T = TypeVar("T")


class LoadKeywords(TypedDict, total=False):
    """The options of `load`, for the functions that pass them on."""

    remap: Rules | None
    framework: Framework | None
    device: Any
    dtype: Any
    base: Any
    strict: bool
    allow: Allow
    mmap: bool
    direct: bool | None
    decode: Decode
    verify: bool
    threads: int | None
    progress: bool
    storage_options: StorageOptions


@overload
def load(src: Src, cls: type[T], **options: Unpack[LoadKeywords]) -> T: ...
@overload
def load(src: Src, cls: Any = None, **options: Unpack[LoadKeywords]) -> Any: ...
def load(
    src: Src,
    cls: Any = None,
    *,
    remap: Rules | None = None,
    framework: Framework | None = None,
    device: Any = None,
    dtype: Any = None,
    base: Any = None,
    strict: bool = False,
    allow: Allow = (),
    mmap: bool = False,
    direct: bool | None = None,
    decode: Decode = "auto",
    verify: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Load a checkpoint of any format as an instance of `cls`, or without one as a plain tree.

    Args:
        src: A file or a model's folder, by path, URL or `hf://org/name`; bytes; a binary file.
        cls: A class, or an instance, such as a fresh Optax state, whose structure the result takes.
        remap: A `Remap`, or the path of one, that gives the tensors other names and layouts.
        framework: "numpy", "torch", "jax" or "hptio", for the tensors that have no annotation.
            By default, the framework that each was saved from.
        device: Where torch or JAX tensors go. It also decides the framework, if nothing else does.
        dtype: Casts the floating tensors.
        base: Replaces the base that a delta file names. May be a module or a tree of tensors.
        strict: Whether to refuse stored fields that the class lacks.
        allow: "overflow" lets `dtype` turn values into inf or NaN. "drop" goes on without weights
            that cannot be read, such as those in a model's missing parts. May be a list.
        mmap: Whether to map uncompressed tensors copy-on-write instead of reading them.
        direct: True bypasses the page cache, and False uses it. By default, large reads bypass it
            if their data is not cached.
        decode: Where chunks bound for a GPU are decoded: "host" or "device". "auto" takes the
            device for large loads, once its kernels have been compiled.
        verify: Whether to check the checksums.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the file system of a URL.

    Raises:
        FormatError: If `src` is not a checkpoint that this release reads, or lacks weights.
        CorruptError: If it is damaged.
        SchemaError: If it does not fit `cls`, `remap` or `dtype`. The message lists every mismatch.
        BaseMismatchError: If it is a delta whose base is missing or has changed.

    Example:
        >>> hptio.save({"weight": np.ones(3, np.float32)}, "model.safetensors")
        >>> hptio.load("model.safetensors", dtype="float16")
        {'weight': array([1., 1., 1.], dtype=float16)}
    """
    options = LoadOptions(
        framework=framework,
        device=device,
        dtype=dtype,
        base=as_base(base),
        strict=strict,
        allow=allow,
        mmap=mmap,
        direct=direct,
        decode=decode,
        verify=verify,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )
    builder = TensorBuilder(options)
    checkpoint = _open(src, options, remap, cls)
    with gc_paused_if_small(checkpoint.stored_bytes), checkpoint:
        checkpoint.refuse_omitted(allow)
        build = plan_load(checkpoint, cls, builder, options)  # Checks all, and reads no tensor.
        result = builder.complete(build)
        del builder, build  # Freed now, so that the garbage collector need not walk them.
        return result


def open(
    src: Src,
    *,
    remap: Rules | None = None,
    framework: Framework | None = None,
    base: Any = None,
    direct: bool | None = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Open a checkpoint of any format without reading its tensors.

    Args:
        src: A file or a model's folder, by path, URL or `hf://org/name`; bytes; a binary file.
        remap: A `Remap`, or the path of one. A slice of its tensors reads only what it needs.
        framework: The framework of the tensors that reads give. By default, the one saved from.
        base: Replaces the base that a delta file names.
        direct: As for `load`.
        storage_options: For the file system of a URL.

    Raises:
        FormatError: If `src` is not a checkpoint that this release reads.
        CorruptError: If its header is damaged. Damaged data is found by the read that meets it.
        SchemaError: If it does not fit `remap`.

    Example:
        >>> hptio.save({"layers": [np.arange(1000)]}, "net.hpt")
        >>> with hptio.open("net.hpt") as checkpoint:
        ...     checkpoint["layers.0"][100:103]
        array([100, 101, 102])
    """
    check_framework(framework)
    options = LoadOptions(base=as_base(base), direct=direct, storage_options=storage_options)
    checkpoint = _open(src, options, remap)
    if framework:
        for tensor in tensors_of(checkpoint.root):
            tensor.framework = framework
    return checkpoint


def load_into(
    target: Any,
    src: Src | Mapping[Any, Any],
    *,
    remap: Rules | None = None,
    strict: bool = True,
    allow: Allow = (),
    device: Any = "cpu",
    base: Any = None,
    direct: bool | None = None,
    decode: Decode = "auto",
    verify: bool = True,
    threads: int | None = None,
    progress: bool = False,
    storage_options: StorageOptions = None,
) -> Unmatched:
    """Fill a `torch.nn.Module`, or a tree of tensors and modules, in place.

    Floating tensors are cast to the target's dtype. Of a tensor that is sharded, as under FSDP,
    each rank reads only its own part.

    Args:
        target: What to fill.
        src: What `load` takes, an open `Checkpoint`, or a part of its `tree`.
        remap: A `Remap`, or the path of one, from the source's names and layouts to the target's.
        strict: Whether to refuse names that only one side has.
        allow: As for `load`. Without "overflow", tensors that are cast to a narrower range, such as
            float16's, are read twice: first to check that they fit.
        device: Where tensors on the meta device get their memory.
        base: As for `load`. If it is the target itself, all is checked first and then patched.
        direct: As for `load`.
        decode: As for `load`.
        verify: Whether to check the checksums.
        threads: How many to use. By default one for each core.
        progress: Whether to draw a bar, if standard error is a terminal.
        storage_options: For the file system of a URL.

    Returns:
        `missing_keys` and `unexpected_keys`, as torch's `load_state_dict` does.

    Raises:
        SchemaError: Before anything is changed. The message lists every mismatch.
        CorruptError: If the file is damaged. The target is then partly filled, unless the base is
            in memory.
        BaseMismatchError: If it is a delta whose base is missing or has changed.

    Example:
        >>> hptio.save({"weight": np.ones(2)}, "model.hpt")
        >>> target = {"weight": np.zeros(2)}
        >>> hptio.load_into(target, "model.hpt").missing_keys, target["weight"]
        ([], array([1., 1.]))
    """
    refuse_source_in_memory(src)
    options = LoadOptions(
        strict=strict,
        allow=allow,
        device=device,
        base=as_base(base),
        direct=direct,
        decode=decode,
        verify=verify,
        threads=threads,
        progress=progress,
        storage_options=storage_options,
    )
    is_base_in_memory = isinstance(options.base, LoadedBase) and not isinstance(base, Checkpoint)
    if remap is not None and is_base_in_memory:
        # It might be the target's own memory, which a patch reads in the order that it writes.
        raise TypeError("with remap, base must be a checkpoint, and not tensors in memory")
    targets = Targets(target)
    with open_source(src, options) as checkpoint:
        if remap is not None:
            checkpoint = remap_checkpoint(
                checkpoint, remap, target, needs_all=strict, takes_all=strict
            )
        checkpoint.refuse_omitted(allow)
        return InPlaceLoad(targets, checkpoint, options).run()


def _open(src: Src, options: LoadOptions, remap: Rules | None, cls: Any = None) -> Checkpoint:
    """Open a checkpoint, and apply the rules of `remap` to it."""
    checkpoint = open_checkpoint(src, options)
    if remap is None:
        return checkpoint
    try:
        return remap_checkpoint(checkpoint, remap, cls, takes_all=options.strict)
    except BaseException:
        checkpoint.close()
        raise
