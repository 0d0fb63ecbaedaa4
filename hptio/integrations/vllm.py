"""vLLM's `--load-format hpt`. vLLM imports this in each of its processes, as a plug-in.

vLLM passes over a plug-in that fails to import, but not one that fails when called. So all that
depends on vLLM's version is imported here at the top. hptio's own packages wait for a load.
"""

import copy
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.model_loader import (
    DefaultModelLoader,
    get_model_cls,
    register_model_loader,
)
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

if TYPE_CHECKING:
    from hptio.integrations.vllm_weights import WeightsFolder

_UNQUANTISED = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)


def _unquantised_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the weights and biases of the linear and embedding layers that are not quantised."""
    for prefix, module in model.named_modules():
        if type(getattr(module, "quant_method", None)) in _UNQUANTISED:
            for name, parameter in module.named_parameters(prefix, recurse=False):
                if name.endswith(("weight", "bias")) and parameter.numel():
                    yield name, parameter


class HptModelLoader(DefaultModelLoader):  # type: ignore[misc]
    """vLLM's default loader, with hptio to find and read the tensors."""

    def __init__(self, load_config: Any) -> None:
        load_config = copy.copy(load_config)
        extra = load_config.model_loader_extra_config = dict(load_config.model_loader_extra_config)
        self._base = extra.pop("base", None)
        self._reads_parts = extra.pop("partial_reads", True)
        if not isinstance(self._reads_parts, bool):
            raise ValueError(f"partial_reads must be true or false, not {self._reads_parts!r}")
        super().__init__(load_config)

    def _weights(self, model_config: Any, source: Any = None) -> "WeightsFolder":
        """Give the folder of the model's weights, or of one of its `secondary_weights`."""
        from hptio.integrations.vllm_weights import WeightsFolder

        hub = {"cache_dir": self.load_config.download_dir, "token": model_config.hf_token}
        if source is None:
            return WeightsFolder(model_config.model, model_config.revision, hub, base=self._base)
        return WeightsFolder(source.model_or_path, source.revision, hub, subfolder=source.subfolder)

    def download_model(self, model_config: Any) -> None:
        self._weights(model_config).readers()

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        # vLLM settles ties, and which layers are quantised, from the headers of safetensors files.
        # It found none, so it is asked again with headers that describe the checkpoint.
        patterns = getattr(get_model_cls(model_config), "allow_patterns_overrides", None)
        with self._weights(model_config).headers(patterns) as folder:
            described = copy.copy(model_config)
            described.model = folder
            described.maybe_untie_word_embeddings()
            model_config.word_embeddings_untied_by_checkpoint = (
                described.word_embeddings_untied_by_checkpoint
            )
            if vllm_config.quant_config and model_config.model == vllm_config.model_config.model:
                vllm_config.quant_config.maybe_update_config(folder, model_config.hf_config)
        return super().load_model(vllm_config, model_config, prefix)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise ValueError("--load-format hpt does not rebuild torchao's tensors; unpack them")
        self.counter_before_loading_weights = time.perf_counter()
        own = self.Source(
            model_config.model,
            model_config.revision,
            allow_patterns_overrides=getattr(model, "allow_patterns_overrides", None),
            is_unused_weight=getattr(model, "is_unused_checkpoint_weight", None),
        )
        yield from self._tensors(self._weights(model_config), own)
        for source in getattr(model, "secondary_weights", ()):
            yield from self._tensors(self._weights(model_config, source), source)

    def _tensors(self, weights: "WeightsFolder", source: Any) -> Iterator[tuple[str, Any]]:
        from hptio.integrations.vllm_weights import DeferredTensor

        # One rank alone needs everything, which is read faster in batches.
        has_ranks = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
        for reader in weights.readers(source.allow_patterns_overrides):
            for name, stored in sorted(reader.tensors.items()):
                if should_skip_weight(name, self.local_expert_ids):
                    continue
                if source.is_unused_weight and source.is_unused_weight(name):
                    continue
                is_divisible = len(stored.shape) > 1 and stored.dtype.kind != "packed"
                if has_ranks and is_divisible and self._reads_parts:
                    yield source.prefix + name, DeferredTensor.of(stored, reader)
                else:
                    yield source.prefix + name, reader.read(name)

    def track_weights_loading(
        self, model: Any, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """Refuse a linear or embedding layer that was not loaded, which vLLM's check allows."""
        if loaded_weights is not None:
            aliases = dict(model.named_parameters(remove_duplicate=False))
            filled = {id(aliases[name]) for name in loaded_weights & aliases.keys()}
            missing = [name for name, each in _unquantised_weights(model) if id(each) not in filled]
            if missing:
                raise ValueError(f"the checkpoint has no values for {', '.join(missing)}")
        super().track_weights_loading(model, loaded_weights, quantized)


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    register_model_loader("hpt")(HptModelLoader)
