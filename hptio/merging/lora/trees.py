"""Which adapters go into which models of a tree, and the files that change with them."""

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node
from hptio.errors import FormatError, refuse_unless
from hptio.folders.config import ADAPTER_CONFIG, read_object
from hptio.folders.inventory import Component, Inventory, Role
from hptio.folders.options import LoadOptions
from hptio.merging.blend import refuse
from hptio.merging.counterparts import Groups, refuse_unmerged, refuse_unused
from hptio.merging.lora import diffusion
from hptio.merging.lora.adapter import Adapter
from hptio.merging.lora.fold import Fold
from hptio.merging.lora.peft import read_peft
from hptio.merging.lora.vocabulary import tokenizer_files
from hptio.merging.recipe import Recipe
from hptio.output.output import Output

_PIPELINE = "model_index.json"


def _peft_config(adapter: Checkpoint) -> dict[str, object] | None:
    """None for a file of kohya's or diffusers', which needs none."""
    config = read_object(adapter, ADAPTER_CONFIG)
    if diffusion.is_for_pipeline(adapter) and not (config and diffusion.may_be_peft(adapter)):
        return None
    if config is None:
        raise FormatError(
            f"{adapter.name} has no valid {ADAPTER_CONFIG} beside it, and is no LoRA of kohya's "
            "or diffusers'; name the base first"
        )
    return config


class Adaptation:
    """`trees` are the adapters, then the base."""

    def __init__(
        self, trees: list[Inventory], recipe: Recipe, output: Output, load: LoadOptions
    ) -> None:
        *self._adapters, self._base = trees
        self._recipe, self._output, self._load = recipe, output, load
        self._is_pipeline = _PIPELINE in self._base.others

    def _parts(self, tree: Inventory) -> list[str]:
        """Of a pipeline, those that the tree's own file adapts."""
        if not (self._is_pipeline and any(each.is_main for each in tree.models)):
            return []
        if self._output.folder is None:
            raise ValueError("a pipeline has several models: write to a folder, or merge into one")
        with tree.main.open(self._load) as adapter:
            parts = [] if _peft_config(adapter) else diffusion.parts_of(adapter)
        held = {diffusion.part_at(model.inside) for model in self._base.models if model.inside}
        refuse(
            [
                f"{adapter.name} also adapts the {part!r}, which the pipeline lacks"
                for part in parts
                if part not in held and not self._recipe.excludes(part)
            ]
        )
        return parts

    def _for(self, model: Component, tree: Inventory, parts: list[str]) -> Component | None:
        """An adapter applies to the model in the same subfolder, and to its variants."""
        beside = [each for each in tree.models if each.inside == model.inside]
        if parts:
            return tree.main if model.inside and diffusion.part_at(model.inside) in parts else None
        if model.inside:
            return beside[0] if len(beside) == 1 else None
        is_own = model.name.stem == self._base.main.name.stem
        return tree.main if is_own and (beside or not tree.folder) else None

    def groups(self) -> Groups:
        models, adapters = self._output.models_of(self._base), dict(enumerate(self._adapters))
        parts = {number: self._parts(tree) for number, tree in adapters.items()}
        groups: Groups = {}
        for model in models:
            found = {n: each for n in adapters if (each := self._for(model, adapters[n], parts[n]))}
            if found:
                groups[model] = found | {len(adapters): model}
        paths = ", ".join(repr(model.path) for model in models)
        refuse(
            [
                f"adapter {number + 1} lies beside none of {paths}; name that model's folder"
                for number in adapters
                if not any(number in group for group in groups.values())
            ]
        )
        refuse_unused(groups, adapters, self._recipe.allow)
        if self._output.folder:
            extras = [each for each in self._base.components if each.role is Role.EXTRA]
            extras += [each for each in models if self._is_pipeline and not each.inside]
            alone = [repr(each.path) for each in extras if each not in groups]
            heading = "these cannot be adapted, so they stay as in the base"
            refuse_unmerged(heading, alone, self._recipe.allow)
        return groups

    def fold(self, model: Component, base: Checkpoint, sources: dict[int, Checkpoint]) -> Node:
        """`sources` are the model's adapters, by the number of their tree."""
        output, weights = self._output, self._recipe.weights or ()
        folder = model.inside or (base.folder.name if base.folder else "")
        adapters: list[tuple[Adapter, float]] = []
        with_files = []
        for number, source in sources.items():
            if (config := _peft_config(source)) is not None:
                found = [read_peft(source, config)]
                with_files.append(source)
            else:
                names, is_alone = list(map(str, base)), not (self._is_pipeline and model.inside)
                found = diffusion.read_diffusion(source, names, folder, is_alone)
            refuse([] if len(source) else [f"{source.name} holds no tensors"])
            adapters += [(each, weights[number]) for each in found]
        fold = Fold(base, adapters)
        root = fold.root(self._recipe, model.label)
        if fold.config_changes and output.folder:
            for change in fold.config_changes.values():
                change(output.configs.edit(model.inside, base))
        if fold.config_changes and not (output.folder and self._base.folder and fold.has_config):
            changes = " and ".join(fold.config_changes)
            problem = f"the result must be loaded with {changes}, and gets no config.json to say so"
            remedy = "Merge from a folder with a config.json to a folder"
            refuse_unless("drop", self._recipe.allow, problem, remedy)
        files, stale = tokenizer_files(with_files, base, output.folder, model.inside)
        output.replacements |= files
        output.configs.stale.update(stale)
        return root
