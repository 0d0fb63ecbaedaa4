"""Decides which adapters go into which models of a folder, and updates the files beside them."""

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node
from hptio.errors import FormatError, refuse_unless
from hptio.folders.config import ADAPTER_CONFIG, read_json_beside
from hptio.folders.inventory import Component, Inventory, Role
from hptio.folders.options import LoadOptions
from hptio.merging.blend import refuse_problems
from hptio.merging.lora import diffusion
from hptio.merging.lora.adapter import Adapter, read_peft
from hptio.merging.lora.fold import LoraFold
from hptio.merging.lora.vocabulary import tokenizer_files
from hptio.merging.recipe import ModelGroups, Recipe, refuse_unmerged, refuse_unused
from hptio.output.output import Output

_PIPELINE = "model_index.json"


def _peft_config(adapter: Checkpoint) -> dict[str, object] | None:
    """Read an adapter's config. A file of kohya's or diffusers' needs none, and gives None."""
    config = read_json_beside(adapter, ADAPTER_CONFIG)
    if diffusion.is_for_pipeline(adapter) and not (config and diffusion.may_be_peft(adapter)):
        return None
    if config is None:
        raise FormatError(
            f"{adapter.name} has no valid {ADAPTER_CONFIG} beside it, and is no LoRA of kohya's "
            "or diffusers'; name the base first"
        )
    return config


class LoraMerge:
    """A merge by the lora method. `trees` are the adapters' folders or files, then the base's."""

    def __init__(
        self, trees: list[Inventory], recipe: Recipe, output: Output, load: LoadOptions
    ) -> None:
        *self._adapters, self._base = trees
        self._recipe, self._output, self._load = recipe, output, load
        self._is_pipeline = _PIPELINE in self._base.others

    def _pipeline_parts(self, tree: Inventory) -> list[str]:
        """If the base is a pipeline, give the parts of it that this tree's file adapts."""
        if not (self._is_pipeline and any(each.is_main for each in tree.models)):
            return []
        if self._output.folder is None:
            raise ValueError("a pipeline has several models: write to a folder, or merge into one")
        with tree.main.open(self._load) as adapter:
            parts = [] if _peft_config(adapter) else diffusion.adapted_parts(adapter)
        subfolders = [model.inside for model in self._base.models if model.inside]
        present = set(map(diffusion.pipeline_part, subfolders))
        refuse_problems(
            [
                f"{adapter.name} also adapts the {part!r}, which the pipeline lacks"
                for part in parts
                if part not in present and not self._recipe.excludes(part)
            ]
        )
        return parts

    def _adapter_for(self, model: Component, tree: Inventory, parts: list[str]) -> Component | None:
        """Find a model's adapter in a tree: that for its part, or that in the same subfolder."""
        beside = [each for each in tree.models if each.inside == model.inside]
        if parts:
            is_adapted = model.inside and diffusion.pipeline_part(model.inside) in parts
            return tree.main if is_adapted else None
        if model.inside:
            return beside[0] if len(beside) == 1 else None
        is_own = model.name.stem == self._base.main.name.stem
        return tree.main if is_own and (beside or not tree.folder) else None

    def groups(self) -> ModelGroups:
        """Group each model of the base with its adapters, and refuse whatever is left over."""
        models, adapters = self._output.models_of(self._base), dict(enumerate(self._adapters))
        parts = {number: self._pipeline_parts(tree) for number, tree in adapters.items()}
        groups: ModelGroups = {}
        for model in models:
            found = {}
            for number, tree in adapters.items():
                if adapter := self._adapter_for(model, tree, parts[number]):
                    found[number] = adapter
            if found:
                groups[model] = found | {len(adapters): model}
        paths = ", ".join(repr(model.path) for model in models)
        refuse_problems(
            [
                f"adapter {number + 1} is for none of {paths}; name its model's folder as the base"
                for number in adapters
                if not any(number in group for group in groups.values())
            ]
        )
        refuse_unused(groups, adapters, self._recipe.allow)
        if self._output.folder:
            extras = [each for each in self._base.components if each.role is Role.EXTRA]
            extras += [each for each in models if self._is_pipeline and not each.inside]
            unmerged = [repr(each.path) for each in extras if each not in groups]
            heading = "these cannot be adapted, so they stay as in the base"
            refuse_unmerged(heading, unmerged, self._recipe.allow)
        return groups

    def fold(self, model: Component, base: Checkpoint, sources: dict[int, Checkpoint]) -> Node:
        """Fold a model's adapters, given by the index of their tree, and give the new tree."""
        output, weights = self._output, self._recipe.weights or ()
        folder = model.inside or (base.folder.name if base.folder else "")
        adapters: list[tuple[Adapter, float]] = []
        peft_sources = []
        for number, source in sources.items():
            if (config := _peft_config(source)) is not None:
                found = [read_peft(source, config)]
                peft_sources.append(source)
            else:
                is_only_model = not (self._is_pipeline and model.inside)
                names = list(map(str, base))
                found = diffusion.read_diffusion(source, names, folder, is_only_model)
            if not len(source):
                refuse_problems([f"{source.name} holds no tensors"])
            adapters += [(each, weights[number]) for each in found]
        fold = LoraFold(base, adapters)
        root = fold.run(self._recipe, model.label)
        if fold.config_changes and output.folder:
            for change in fold.config_changes.values():
                change(output.configs.edit(model.inside, base))
        if fold.config_changes and not (output.folder and self._base.folder and fold.has_config):
            changes = " and ".join(fold.config_changes)
            problem = f"the result must be loaded with {changes}, and gets no config.json to say so"
            remedy = "Merge from a folder with a config.json to a folder"
            refuse_unless("drop", self._recipe.allow, problem, remedy)
        files, stale = tokenizer_files(peft_sources, base, output.folder, model.inside)
        output.replacements |= files
        output.configs.stale.update(stale)
        return root
