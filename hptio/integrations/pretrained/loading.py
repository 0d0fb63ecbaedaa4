import json
import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from hptio.errors import FormatError, HptioError, warn
from hptio.folders.index import json_in
from hptio.folders.packed import packed_name
from hptio.formats.registry import HPT
from hptio.gpu.ring import is_linked, with_index
from hptio.integrations.pretrained.handles import Failures
from hptio.integrations.pretrained.listing import DEEPEST
from hptio.integrations.pretrained.mirror import Mirror
from hptio.integrations.pretrained.renaming import renamed, restore_names
from hptio.integrations.pretrained.sources import (
    HUB_KEYWORDS,
    Origin,
    Request,
    find_origin,
    is_plain,
)
from hptio.integrations.pretrained.stand_ins import LIBRARIES, SAFE_OPEN
from hptio.schema.bases import as_base
from hptio.storage import platform
from hptio.storage.folder import StorageOptions
from hptio.storage.urls import as_path, is_url
from hptio.tensor.frameworks import Decode, check_decode

_ADAPTER_CONFIG = "adapter_config.json"


def _is_of(cls: Any, library: str) -> bool:
    return any(each.__module__.partition(".")[0] == library for each in cls.__mro__)


def _has_own_loader(cls: Any) -> bool:
    own = (each for each in cls.__mro__ if each.__module__.partition(".")[0] not in LIBRARIES)
    return any("from_pretrained" in vars(each) for each in own)


def _call(cls: Any, path: Any, kwargs: dict[str, Any]) -> Any:
    if _is_of(cls, "sentence_transformers"):
        # Its models are made by their constructors, and its modules by `load`.
        return (cls if hasattr(cls, "save_pretrained") else cls.load)(path, **kwargs)
    if _is_of(cls, "peft") and "model" in kwargs:
        return cls.from_pretrained(model_id=path, **kwargs)
    return cls.from_pretrained(path, **kwargs)


def _request(cls: Any, kwargs: dict[str, Any]) -> Request:
    all_kwargs = {**(kwargs.get("model_kwargs") or {}), **kwargs}
    subfolder = posixpath.normpath(platform.slashed(os.fspath(all_kwargs.get("subfolder") or ".")))
    if subfolder.partition("/")[0] in ("", ".."):
        raise ValueError(f"subfolder must lie inside the folder, which {subfolder!r} does not")
    return Request(
        subfolder="" if subfolder == "." else subfolder,
        variant=all_kwargs.get("variant") or "",
        depth=0 if _is_of(cls, "transformers") or _is_of(cls, "peft") else DEEPEST,
        prefers_torch=all_kwargs.get("use_safetensors") is False,
        has_own_loader=_has_own_loader(cls),
        trusts_code=bool(all_kwargs.get("trust_remote_code") or kwargs.get("custom_pipeline")),
        hub={
            ours: kwargs[key] for key, ours in HUB_KEYWORDS.items() if kwargs.get(key) is not None
        },
    )


def _only_gpu(cls: Any, kwargs: dict[str, Any], decode: Decode) -> Any:
    """The device to read tensors to, if any.

    A tensor is read before the library says where it goes, so all must go to one device. Unasked,
    that is only for transformers 5: the others take whole files, perhaps in a wider dtype.
    """
    is_lazy = _is_of(cls, "transformers") and not sys.modules[
        "transformers"
    ].__version__.startswith("4.")
    given = {**(kwargs.get("model_kwargs") or {}), **kwargs}.get("device_map")
    if given == "cuda" and is_lazy:
        given = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # As the library takes it.
    if is_lazy or decode == "device":
        with suppress(RuntimeError, TypeError, ValueError):
            places = given.values() if isinstance(given, dict) else [given]
            (device,) = set(map(with_index, places))
            if is_linked(device):
                return device
    if decode == "device":
        warn(f'decoding on the host: decode="device" needs one GPU as device_map, not {given!r}')
    return None


def _for_mirror(kwargs: dict[str, Any]) -> dict[str, Any]:
    """The mirror is of one revision and shows one format, and its placeholders are not mapped."""
    kept = {key: value for key, value in kwargs.items() if key not in ("revision", "disable_mmap")}
    if kept.get("use_safetensors") is False:
        del kept["use_safetensors"]
    if kept.get("model_kwargs"):
        kept["model_kwargs"] = _for_mirror(kept["model_kwargs"])
    return kept


def _is_packed(origin: Origin) -> bool:
    if any(path.endswith(HPT.suffix) or origin.folder.stored(path) for path in origin.extras):
        return True
    return is_url(origin.name) or not all(is_plain(m, origin.folder) for m in origin.models)


def _adapted(origin: Origin, request: Request) -> tuple[dict[str, Any], Origin, Request] | None:
    """An adapter's config and the model that it names, if that is packed.

    The library would fetch that model itself, from a path or the Hub but from no other URL.
    """
    if (path := posixpath.join(request.subfolder, _ADAPTER_CONFIG)) in origin.paths:
        config, name = {}, None
        with suppress(HptioError, AttributeError):
            config = json_in(origin.folder, path)
            name = config.get("base_model_name_or_path")
        if isinstance(name, str) and name and not is_url(name):
            request = replace(request, hub={**request.hub, "revision": config.get("revision")})
            if (base := find_origin(name, request)) and _is_packed(base):
                return config, base, request
    return None


@contextmanager
def _named_as_given(mirrors: list[Mirror]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for mirror in mirrors:
            error.args = tuple(renamed(a, mirror) if type(a) is str else a for a in error.args)
        raise


def _load(
    cls: Any, mirrors: list[Mirror], request: Request, kwargs: dict[str, Any], stack: ExitStack
) -> Any:
    if _is_of(cls, "transformers"):
        from hptio.integrations.pretrained import transformers

        local = {key: value for key, value in kwargs.items() if key not in HUB_KEYWORDS}
        weights = transformers.hookable(mirrors[0], request, local)
        result = weights and transformers.load(cls, mirrors[0], weights, request, local)
        if result is not None:
            return result
    for mirror in mirrors:
        stack.enter_context(SAFE_OPEN.serving(mirror.root, mirror.safe_open))
    result = _call(cls, mirrors[0].root, kwargs)
    for mirror in mirrors:
        restore_names(result[0] if type(result) is tuple else result, mirror)
    return result


def from_pretrained(
    cls: Any,
    src: str | os.PathLike[str],
    *,
    base: Any = None,
    decode: Decode = "auto",
    storage_options: StorageOptions = None,
    **kwargs: Any,
) -> Any:
    """Load a model of transformers, diffusers, sentence-transformers or PEFT from `.hpt` weights.

    The library builds the model as it always does, and gets each tensor straight from the file.

    Args:
        cls: A model, pipeline or `Auto` class. `PeftModel` also needs `model=`, the one to adapt.
        src: A folder, a name on the Hub or a folder's URL. Its weights may be packed, deltas,
            written by `convert` or `save`, or plain.
        base: Stands in for the base that a delta records, if that has moved.
        decode: As for `load`. "device" needs a `device_map` that names one GPU.
        storage_options: For the file system of a URL.
        **kwargs: For the library, such as `dtype`, `device_map`, `subfolder` or `revision`.

    Returns:
        What `cls.from_pretrained(src, **kwargs)` gives for the unpacked folder, or for
        sentence-transformers `cls(src, **kwargs)`.

    Raises:
        CorruptError: If the weights are damaged.
        BaseMismatchError: If a delta's base is missing, or has changed.
        FormatError: If `src` is a file, or the library would need an unpacked file on the disk.

    Example:
        >>> from transformers import AutoModel, GPT2Config
        >>> config = GPT2Config(n_layer=1, n_embd=12)
        >>> AutoModel.from_config(config).save_pretrained("model")
        >>> _ = hptio.pack("model")
        >>> hptio.from_pretrained(AutoModel, "model", dtype="bfloat16").dtype
        torch.bfloat16
    """
    if not isinstance(cls, type):
        raise TypeError(f"expected a class, such as AutoModel, and then the source; found {cls!r}")
    request = replace(_request(cls, kwargs), base=as_base(base), storage_options=storage_options)
    check_decode(decode)
    request = replace(request, decode=decode, device=_only_gpu(cls, kwargs, decode))
    if (origin := find_origin(src, request)) is None:
        return _call(cls, as_path(src), kwargs)
    if gguf := kwargs.get("gguf_file"):
        path = posixpath.join(request.subfolder, gguf)
        if is_url(origin.name) or (packed_name(path) in origin.paths and path not in origin.paths):
            raise FormatError(f"gguf_file= needs {gguf} as a plain file; use `hptio mount`")
        if (stored := origin.folder.stored(path)) and not os.path.exists(stored.link or ""):
            raise FormatError(f"gguf_file= needs {gguf} as a plain file; use `hptio store mount`")
        return _call(cls, as_path(src), kwargs)
    adapted = None if "model" in kwargs else _adapted(origin, request)
    if not (adapted or _is_packed(origin)):
        return _call(cls, as_path(src), kwargs)
    failures = Failures()
    with failures.raised(), ExitStack() as stack:
        mirrors = [stack.enter_context(Mirror(origin, request, failures))]
        if adapted:
            config, model, its_request = adapted
            mirrors.append(stack.enter_context(Mirror(model, its_request, failures)))
            text = json.dumps({**config, "base_model_name_or_path": mirrors[1].root})
            mirrors[0].write(posixpath.join(request.subfolder, _ADAPTER_CONFIG), text.encode())
        with _named_as_given(mirrors):
            return _load(cls, mirrors, request, _for_mirror(kwargs), stack)
