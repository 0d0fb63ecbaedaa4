"""`from_pretrained`: lets a library load a packed model by way of a proxy folder."""

import json
import os
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from hptio.errors import FormatError, HptioError, warn
from hptio.folders.config import ADAPTER_CONFIG
from hptio.folders.index import json_in
from hptio.folders.names import ModelName
from hptio.folders.packed import packed_name
from hptio.formats.registry import HPT
from hptio.gpu.ring import has_staging_ring, resolve_device
from hptio.integrations.pretrained.intercept import LIBRARIES
from hptio.integrations.pretrained.proxy import Placeholder, ProxyFolder
from hptio.integrations.pretrained.sources import (
    HUB_KEYWORDS,
    MAX_DEPTH,
    LoadRequest,
    ModelFolder,
    find_model_folder,
    is_unpacked,
    model_name,
)
from hptio.integrations.pretrained.tensor_file import FirstError
from hptio.schema.sources import as_base
from hptio.storage import platform
from hptio.storage.folder import LocalFolder, StorageOptions
from hptio.storage.urls import as_path, is_url
from hptio.tensor.frameworks import Decode, check_decode

# Those that can go with `state_dict=`. Any other may be meant for one of the folder's configs.
_STATE_DICT_KEYWORDS = {
    *("dtype", "torch_dtype", "device_map", "max_memory", "offload_folder", "offload_buffers"),
    *("attn_implementation", "experts_implementation", "quantization_config", "key_mapping"),
    *("output_loading_info", "ignore_mismatched_sizes", "low_cpu_mem_usage", "weights_only"),
    *("generation_config", "trust_remote_code", "subfolder", "variant", "use_safetensors"),
}


def _is_from(cls: Any, library: str) -> bool:
    """Whether a class, or one that it inherits from, belongs to this library."""
    return any(each.__module__.partition(".")[0] == library for each in cls.__mro__)


def _has_own_loader(cls: Any) -> bool:
    """Whether a class from outside the libraries overrides `from_pretrained`."""
    own = (each for each in cls.__mro__ if each.__module__.partition(".")[0] not in LIBRARIES)
    return any("from_pretrained" in vars(each) for each in own)


def _call_library(cls: Any, path: Any, kwargs: dict[str, Any]) -> Any:
    """Load a model from a folder in the way that its library does."""
    if _is_from(cls, "sentence_transformers"):
        # Its models are made by their constructors, and its modules by `load`.
        return (cls if hasattr(cls, "save_pretrained") else cls.load)(path, **kwargs)
    if _is_from(cls, "peft") and "model" in kwargs:
        return cls.from_pretrained(model_id=path, **kwargs)
    return cls.from_pretrained(path, **kwargs)


def _parse_request(cls: Any, kwargs: dict[str, Any]) -> LoadRequest:
    all_kwargs = {**(kwargs.get("model_kwargs") or {}), **kwargs}
    subfolder = posixpath.normpath(platform.slashed(os.fspath(all_kwargs.get("subfolder") or ".")))
    if subfolder.partition("/")[0] in ("", ".."):
        raise ValueError(f"subfolder must lie inside the folder, which {subfolder!r} does not")
    hub = {ours: kwargs[key] for key, ours in HUB_KEYWORDS.items() if kwargs.get(key) is not None}
    return LoadRequest(
        subfolder="" if subfolder == "." else subfolder,
        variant=all_kwargs.get("variant") or "",
        depth=0 if _is_from(cls, "transformers") or _is_from(cls, "peft") else MAX_DEPTH,
        prefers_torch=all_kwargs.get("use_safetensors") is False,
        has_own_loader=_has_own_loader(cls),
        trusts_code=bool(all_kwargs.get("trust_remote_code") or kwargs.get("custom_pipeline")),
        hub=hub,
    )


def _takes_lazy_tensors() -> bool:
    """Whether transformers reads each tensor only as it needs it, which it does from 5.0."""
    import transformers

    return int(transformers.__version__.partition(".")[0]) >= 5


def _target_gpu(cls: Any, kwargs: dict[str, Any], decode: Decode) -> Any:
    """Give the GPU to read all tensors to, or None for the host.

    A tensor is read before the library says where it goes, so all must go to one device. By default
    that is only for transformers 5: the others take whole files, perhaps in a wider dtype.
    """
    is_lazy = _is_from(cls, "transformers") and _takes_lazy_tensors()
    given = {**(kwargs.get("model_kwargs") or {}), **kwargs}.get("device_map")
    if given == "cuda" and is_lazy:
        given = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # As the library takes it.
    if is_lazy or decode == "device":
        with suppress(RuntimeError, TypeError, ValueError):
            places = given.values() if isinstance(given, dict) else [given]
            (device,) = set(map(resolve_device, places))
            if has_staging_ring(device):
                return device
    if decode == "device":
        warn(f'decoding on the host: decode="device" needs one GPU as device_map, not {given!r}')
    return None


def _proxy_kwargs(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Drop the keywords that choose a revision, a format or mmap, of which a proxy has none."""
    kept = {key: value for key, value in kwargs.items() if key not in ("revision", "disable_mmap")}
    if kept.get("use_safetensors") is False:
        del kept["use_safetensors"]
    if kept.get("model_kwargs"):
        kept["model_kwargs"] = _proxy_kwargs(kept["model_kwargs"])
    return kept


def _is_packed(source: ModelFolder) -> bool:
    """Whether the library cannot load this folder by itself."""
    if any(path.endswith(HPT.suffix) or source.folder.stored(path) for path in source.extras):
        return True
    return is_url(source.name) or not all(is_unpacked(m, source.folder) for m in source.models)


def _packed_adapter_base(
    source: ModelFolder, request: LoadRequest
) -> tuple[dict[str, Any], ModelFolder, LoadRequest] | None:
    """For an adapter over a packed model, give its config, that model and how to load it.

    The library would fetch that model itself, from a path or the Hub but from no other URL.
    """
    if (path := posixpath.join(request.subfolder, ADAPTER_CONFIG)) in source.paths:
        config, name = {}, None
        with suppress(HptioError, AttributeError):
            config = json_in(source.folder, path)
            name = config.get("base_model_name_or_path")
        if isinstance(name, str) and name and not is_url(name):
            request = replace(request, hub={**request.hub, "revision": config.get("revision")})
            if (base := find_model_folder(name, request)) and _is_packed(base):
                return config, base, request
    return None


@contextmanager
def _errors_with_source_names(proxies: list[ProxyFolder]) -> Iterator[None]:
    """Make an error name the user's folders, and not their proxies."""
    try:
        yield
    except Exception as error:
        for proxy in proxies:
            error.args = tuple(
                proxy.with_source_name(each) if type(each) is str else each for each in error.args
            )
        raise


def _needs_folder(folder: str) -> bool:
    """Whether it is an adapter, has its own code or file names, or comes from torchao."""
    with suppress(OSError, HptioError, AttributeError):
        config = json_in(LocalFolder(folder), "config.json")
        return (
            os.path.exists(os.path.join(folder, ADAPTER_CONFIG))
            or bool(config.keys() & {"auto_map", "transformers_weights"})
            or (config.get("quantization_config") or {}).get("quant_method") == "torchao"
        )
    return True


def _state_dict_weights(
    proxy: ProxyFolder, request: LoadRequest, kwargs: Mapping[str, Any]
) -> Placeholder | None:
    """Give the model's weights if transformers can take them as `state_dict=`, or None.

    That public hook takes no folder, so it serves only loads that need nothing else from there.
    """
    import transformers

    if (
        not _takes_lazy_tensors()
        or not kwargs.keys() <= _STATE_DICT_KEYWORDS
        or _needs_folder(os.path.join(proxy.root, request.subfolder))
        or transformers.integrations.is_deepspeed_zero3_enabled()
    ):
        return None
    place = request.subfolder, ModelName(variant=request.variant)
    models = (each.model for each in proxy.placeholders.values())
    return next((Placeholder(m) for m in models if (m.inside, model_name(m)) == place), None)


def _resolve_class(cls: Any, folder: str) -> tuple[Any, Any] | None:
    """Give the model's class and config, or None if the class needs the folder to load."""
    import transformers

    usual = transformers.PreTrainedModel.from_pretrained.__func__
    if issubclass(cls, transformers.PreTrainedModel):
        config = cls.config_class and cls.config_class.from_pretrained(folder)
    elif (
        getattr(cls.from_pretrained, "__code__", None)
        is transformers.AutoModel.from_pretrained.__code__
    ):
        config = transformers.AutoConfig.from_pretrained(folder)
        # An Auto class insists on a folder, and has no public way to say what it would choose.
        cls = getattr(cls, "_model_mapping", {}).get(type(config), None)
    else:
        return None
    is_usual = (
        getattr(cls, "config_class", None) is type(config)
        and getattr(cls.from_pretrained, "__func__", None) is usual
        and not getattr(config, "extra_files", ())
    )
    return (cls, config) if is_usual else None


def _load_from_state_dict(
    cls: Any,
    proxy: ProxyFolder,
    weights: Placeholder,
    request: LoadRequest,
    kwargs: Mapping[str, Any],
) -> Any:
    """Load a model from lazy tensors, or give None if its class does not allow that."""
    import transformers

    with proxy.open_weights(weights) as file:
        file.reader.start()
        if not (resolved := _resolve_class(cls, os.path.join(proxy.root, request.subfolder))):
            return None
        chosen, config = resolved
        # Without a dtype in the config, the first float of the first shard decides.
        shards = proxy.shards_of(weights.model) or [file.keys()]
        names = dict.fromkeys([*(name for each in shards for name in sorted(each)), *file.keys()])
        tensors = {name: file.get_slice(name) for name in names}
        result = chosen.from_pretrained(None, config=config, state_dict=tensors, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.name_or_path == "None":
            module.name_or_path = module.config.name_or_path = proxy.source.name
    if hasattr(model, "adjust_generation_fn"):
        model.adjust_generation_fn(
            kwargs.get("generation_config"),
            chosen is not cls,
            None,
            proxy.root,
            **dict.fromkeys(("cache_dir", "force_download", "proxies", "token", "revision")),
            local_files_only=True,
            subfolder=request.subfolder,
            trust_remote_code=kwargs.get("trust_remote_code"),
        )
    return result


def _load(
    cls: Any, proxies: list[ProxyFolder], request: LoadRequest, kwargs: dict[str, Any]
) -> Any:
    """Have the library load the first proxy: from a state dict if it can, or else from files."""
    if _is_from(cls, "transformers"):
        local = {key: value for key, value in kwargs.items() if key not in HUB_KEYWORDS}
        weights = _state_dict_weights(proxies[0], request, local)
        result = weights and _load_from_state_dict(cls, proxies[0], weights, request, local)
        if result is not None:
            return result
    with ExitStack() as stack:
        for proxy in proxies:
            stack.enter_context(proxy.redirect_safe_open())
        result = _call_library(cls, proxies[0].root, kwargs)
    for proxy in proxies:
        proxy.restore_paths(result[0] if type(result) is tuple else result)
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
    check_decode(decode)
    request = replace(
        _parse_request(cls, kwargs),
        base=as_base(base),
        storage_options=storage_options,
        decode=decode,
        device=_target_gpu(cls, kwargs, decode),
    )
    if (source := find_model_folder(src, request)) is None:
        return _call_library(cls, as_path(src), kwargs)
    if gguf := kwargs.get("gguf_file"):
        path = posixpath.join(request.subfolder, gguf)
        if is_url(source.name) or (packed_name(path) in source.paths and path not in source.paths):
            raise FormatError(f"gguf_file= needs {gguf} as a plain file; use `hptio mount`")
        if (stored := source.folder.stored(path)) and not os.path.exists(stored.link or ""):
            raise FormatError(f"gguf_file= needs {gguf} as a plain file; use `hptio store mount`")
        return _call_library(cls, as_path(src), kwargs)
    adapter_base = None if "model" in kwargs else _packed_adapter_base(source, request)
    if not (adapter_base or _is_packed(source)):
        return _call_library(cls, as_path(src), kwargs)
    first_error = FirstError()
    with first_error.reraise(), ExitStack() as stack:
        proxies = [stack.enter_context(ProxyFolder(source, request, first_error))]
        if adapter_base:
            config, model, its_request = adapter_base
            proxies.append(stack.enter_context(ProxyFolder(model, its_request, first_error)))
            text = json.dumps({**config, "base_model_name_or_path": proxies[1].root})
            proxies[0].write(posixpath.join(request.subfolder, ADAPTER_CONFIG), text.encode())
        with _errors_with_source_names(proxies):
            return _load(cls, proxies, request, _proxy_kwargs(kwargs))
