"""transformers' public hook: `from_pretrained(None, config=..., state_dict=...)`, with lazy values.

It takes no folder beside the tensors, so it serves only loads that need nothing else from there.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import transformers

from hptio.errors import HptioError
from hptio.folders.index import json_in
from hptio.folders.names import ModelName
from hptio.integrations.pretrained.mirror import Mirror, Weights
from hptio.integrations.pretrained.sources import Request, name_of
from hptio.storage.folder import LocalFolder

# Any other keyword may be meant for a config, and only the library knows for which.
_KEYWORDS = {
    *("dtype", "torch_dtype", "device_map", "max_memory", "offload_folder", "offload_buffers"),
    *("attn_implementation", "experts_implementation", "quantization_config", "key_mapping"),
    *("output_loading_info", "ignore_mismatched_sizes", "low_cpu_mem_usage", "weights_only"),
    *("generation_config", "trust_remote_code", "subfolder", "variant", "use_safetensors"),
}


def _needs_its_files(folder: str) -> bool:
    """As an adapter does, a model with code or file names of its own, and one from torchao."""
    with suppress(OSError, HptioError, AttributeError):
        config = json_in(LocalFolder(folder), "config.json")
        return (
            os.path.exists(os.path.join(folder, "adapter_config.json"))
            or bool(config.keys() & {"auto_map", "transformers_weights"})
            or (config.get("quantization_config") or {}).get("quant_method") == "torchao"
        )
    return True


def hookable(mirror: Mirror, request: Request, kwargs: Mapping[str, Any]) -> Weights | None:
    """The weights of the folder's model, unless the folder or the call rules the hook out."""
    if (
        int(transformers.__version__.partition(".")[0]) < 5  # It takes no lazy values.
        or not kwargs.keys() <= _KEYWORDS
        or _needs_its_files(os.path.join(mirror.root, request.subfolder))
        or transformers.integrations.is_deepspeed_zero3_enabled()
    ):
        return None
    place = request.subfolder, ModelName(variant=request.variant)
    models = (each.model for each in mirror.weights.values())
    return next((Weights(m) for m in models if (m.inside, name_of(m)) == place), None)


def _resolved(cls: Any, folder: str) -> tuple[Any, Any] | None:
    """The model's class and config. None if the class has its own way to load, or more files."""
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


def load(
    cls: Any, mirror: Mirror, weights: Weights, request: Request, kwargs: Mapping[str, Any]
) -> Any:
    """None if the class rules the hook out."""
    with mirror.handle(weights) as handle:
        handle.reader.start()
        if not (resolved := _resolved(cls, os.path.join(mirror.root, request.subfolder))):
            return None
        chosen, config = resolved
        # Without a dtype in the config, the first float of the first shard decides.
        shards = mirror.shards_of(weights.model) or [handle.keys()]
        names = dict.fromkeys([*(name for each in shards for name in sorted(each)), *handle.keys()])
        tensors = {name: handle.get_slice(name) for name in names}
        result = chosen.from_pretrained(None, config=config, state_dict=tensors, **kwargs)
    model = result[0] if isinstance(result, tuple) else result
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and module.name_or_path == "None":
            module.name_or_path = module.config.name_or_path = mirror.origin.name
    if hasattr(model, "adjust_generation_fn"):
        model.adjust_generation_fn(
            kwargs.get("generation_config"),
            chosen is not cls,
            None,
            mirror.root,
            **dict.fromkeys(("cache_dir", "force_download", "proxies", "token", "revision")),
            local_files_only=True,
            subfolder=request.subfolder,
            trust_remote_code=kwargs.get("trust_remote_code"),
        )
    return result
