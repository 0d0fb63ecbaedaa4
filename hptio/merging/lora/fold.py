"""Folds adapters into one base, so that it alone computes what it computed with them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.scan import all_same_bits
from hptio.checkpoint.tree import Node, dotted, map_tensors
from hptio.errors import warn
from hptio.folders.config import Config
from hptio.merging.blend import incompatibility, refuse_problems
from hptio.merging.formulas import DoraUpdate, WeightedSum, apply_formula, round_to
from hptio.merging.lora.adapter import Adapter
from hptio.merging.lora.base_weights import BaseWeights
from hptio.merging.lora.tied_weights import untie
from hptio.merging.lora.updates import AdapterUpdates, ReplacedRows
from hptio.merging.lora.vocabulary import apply_resize, set_vocab_size, vocab_sizes
from hptio.merging.recipe import Recipe
from hptio.schema.values import MismatchError
from hptio.tensor import DType

Tensors = dict[str, StoredTensor]
_TASK_HEAD = re.compile(r"(?:^|\.)(?:\w*classifier|score|qa_outputs|pooler|\w+_head)\.")


def _differs(a: StoredTensor, b: StoredTensor) -> bool:
    """Whether two tensors differ, once the second is rounded to the first's dtype."""
    if a.dtype.kind == b.dtype.kind == "float":
        b = round_to(b, a.dtype, "", "overflow")
    return not all_same_bits([(a, b)], 1)


def _weighted_sum(terms: Sequence[tuple[float, StoredTensor]]) -> StoredTensor:
    factors, tensors = zip(*terms, strict=True)
    return apply_formula(WeightedSum(factors, may_be_mean=False), tensors)


class LoraFold:
    """One base with its adapters, each of which has a weight. `run` gives the merged tree."""

    def __init__(self, base: Checkpoint, adapters: Sequence[tuple[Adapter, float]]) -> None:
        uses = {each.config and each.config.uses_lm_head for each, _ in adapters}
        #: If all adapters were trained without the head, it just follows what it is tied to.
        self._is_head_unused = uses == {False}
        self._base, self._weights = base, BaseWeights(base, uses_lm_head=True in uses)
        self._adapters, self._ties = adapters, self._weights.ties
        #: The tensors that adapters replace whole, to which their updates are added.
        self._starts: Tensors = {}
        #: Those of them that the base lacks, such as a classifier.
        self._new: Tensors = {}
        #: The updates of each tensor, with their factors.
        self._terms: dict[str, list[tuple[float, StoredTensor]]] = defaultdict(list)
        self._problems: list[str] = []
        #: What the config must now say, in words, and how to make it so.
        self.config_changes: dict[str, Callable[[Config], None]] = {}
        self.has_config = bool(self._weights.config)

    def _start(self, name: str) -> StoredTensor:
        """Give the tensor that updates are added to: an adapter's replacement, or the base's."""
        return self._starts[name] if name in self._starts else self._ties.tensor(name)

    def _is_new(self, name: str, tensor: StoredTensor) -> bool:
        """Whether a tensor is surely new, and not one of the base that transformers renames."""
        weights = self._weights
        if not isinstance(self._base.root, dict):
            return False
        shapes = (each.shape for each in weights.tensors.values())
        is_loaded_as_named = "model_type" not in weights.config
        is_head = _TASK_HEAD.search(name) and not re.search(r"(?:layers?|blocks)\.\d", name)
        return bool(is_loaded_as_named or is_head or tensor.shape not in shapes)

    def _map_to_base(self, adapter: Adapter, parameters: Tensors) -> Tensors:
        """Give an adapter's whole parameters under the names that they have in the base."""
        mapped: Tensors = {}
        for name, tensor in parameters.items():
            try:
                if layout := self._weights.layout(name):
                    if not layout.name and layout.shape != tensor.shape:
                        raise MismatchError(f"has the shape {tensor.shape}, not {layout.shape}")
                    mapped |= layout.split(tensor)
                elif self._is_new(name, tensor):
                    mapped[name] = self._new[name] = tensor
                else:
                    raise MismatchError("is either new or a renamed tensor of the base")
            except MismatchError as error:
                adapter.problems[name] = str(error)
        return mapped

    def _with_tied(self, changes: Tensors) -> Tensors:
        """Extend changes to the tied names that have no change of their own."""
        known = (name for name in changes if name not in self._new)
        tied = {each: changes[name] for name in known for each in self._ties.tied_to(name)}
        return tied | changes

    def _trained_tokens(
        self, adapter: Adapter, replaced: Tensors
    ) -> Iterator[tuple[str, StoredTensor]]:
        """Yield each embedding or head with the rows that the adapter has trained."""
        for module, rows in adapter.token_rows.items():
            indices = adapter.config.token_indices(module) if adapter.config else []
            parameter = f"{module}.weight"
            layout = self._weights.layout(parameter)
            if not (layout and layout.name):
                adapter.problems[parameter] = "has trained tokens, but the base lacks it"
                continue
            table = replaced.get(layout.name, self._ties.tensor(layout.name))
            is_inside = len(table.shape) == 2 and all(0 <= n < table.shape[0] for n in indices)
            if not is_inside or rows.shape != (len(indices), table.shape[1]):
                adapter.problems[layout.name] = "does not fit the trainable_token_indices"
                continue
            table, rows = (round_to(each, DType.float32, parameter) for each in (table, rows))
            yield layout.name, ReplacedRows(table, indices, rows)

    def _apply_replacements(self, adapter: Adapter) -> None:
        """Take the tensors that an adapter holds whole, and those with its trained tokens."""
        replaced = self._with_tied(self._map_to_base(adapter, adapter.originals))
        replaced |= self._with_tied(dict(self._trained_tokens(adapter, replaced)))
        for name, tensor in (replaced | self._map_to_base(adapter, adapter.copies)).items():
            if name in self._starts and _differs(self._starts[name], tensor):
                adapter.problems[name] = "is replaced, and another adapter has other values"
            self._starts[name] = tensor

    def _add_updates(self, adapter: Adapter, weight: float) -> None:
        """Add an adapter's updates, times its weight, to the terms of their tensors."""
        changed_before = set(self._terms)
        for name, tensor, factor, gains in AdapterUpdates(adapter, self._weights, self._start):
            terms = self._terms[name]
            if problem := incompatibility(tensor, self._start(name)):
                adapter.problems[name] = f"of the base {problem}"
            elif gains is not None:
                if f"{name.removesuffix('weight')}bias" in changed_before:
                    adapter.problems[name] = "has DoRA, which would scale an earlier lora_bias"
                inputs = [self._start(name), tensor, gains]
                if terms:
                    inputs.append(_weighted_sum(terms))
                terms[:] = [(1.0, apply_formula(DoraUpdate(weight), inputs))]
                continue
            terms.append((weight * factor, tensor))

    def _result(self, name: str, recipe: Recipe) -> StoredTensor:
        """Give one tensor of the result: its start plus its updates, rounded once."""
        start = self._start(name)
        if name in self._new:
            return start
        old = self._ties.tensor(name)
        if old.dtype.kind == "float" and old.dtype.bits > 8 and start.dtype.kind == "float":
            if name in self._terms:
                start = _weighted_sum([(1.0, start), *self._terms[name]])
            start = round_to(start, recipe.dtype_of(old), name, recipe.allow)
        elif start.dtype != old.dtype:
            self._problems.append(f"{name!r} is {start.dtype}, but {old.dtype} in the base")
        start.framework = old.framework
        return start

    def _retie(self, changed: Tensors, recipe: Recipe) -> bool:
        """Tie again the names whose values still agree, and return whether any others differ."""
        ties, is_untied = self._ties, False
        groups = {frozenset(ties.tied_to(name)) for name in changed if name not in self._new}
        for group in (sorted(each) for each in groups if len(each) > 1):
            # Tensors that only the file leaves out must not take the place of one that is there.
            first, *others = sorted(
                group, key=lambda name: (name in ties.head, name in ties.implied)
            )
            values = {name: changed.get(name, self._unchanged(name, recipe)) for name in group}
            for name in others:
                is_unused = self._is_head_unused and name in ties.head
                if is_unused or not _differs(values[first], values[name]):
                    values[name] = values[first]
                else:
                    ties.check_can_untie(first, name)
                    is_untied = True
            changed |= values
        return is_untied

    def _unchanged(self, name: str, recipe: Recipe) -> StoredTensor:
        old = self._ties.tensor(name)
        return round_to(old, recipe.dtype_of(old), name, recipe.allow)

    def _changed_tensors(self, recipe: Recipe, label: Callable[[str], str]) -> Tensors:
        """Apply all adapters, and give the tensors that change, or raise with every problem."""
        for adapter, _ in self._adapters:
            self._apply_replacements(adapter)
        for adapter, weight in self._adapters:
            self._add_updates(adapter, weight)
        with_problems = [name for adapter, _ in self._adapters for name in adapter.problems]
        names = dict.fromkeys([*self._weights.names, *self._new, *with_problems])
        skipped = recipe.skipped_names([[name] for name in names], label)
        problems = []
        for adapter, _ in self._adapters:
            for name, problem in adapter.problems.items():
                if name not in skipped:
                    problems.append(f"{adapter.name}: {name!r} {problem}")
        refuse_problems(problems)
        touched = (name for name in self._starts | self._terms if name not in skipped)
        return {name: self._result(name, recipe) for name in touched}

    def run(self, recipe: Recipe, label: Callable[[str], str]) -> Node:
        """Give the base's tree with the adapters folded in, and fill in `config_changes`."""
        ties = self._ties
        try:
            changed = self._changed_tensors(recipe, label)
            is_untied = self._retie(changed, recipe)
        except MismatchError as error:
            refuse_problems([str(error)])
        refuse_problems(self._problems + apply_resize(self._weights, changed))
        old, new = vocab_sizes(self._weights, changed)
        if old != new:
            self.config_changes[f"vocab_size={new}"] = partial(set_vocab_size, old, new)
        added = {name: changed[name] for name in self._new if name in changed}
        if added:
            warn(f"the adapter adds tensors that the base lacks: {', '.join(map(repr, added))}")
        if is_untied:
            # Without the flag a loader ties nothing, so it must find every name.
            added |= {
                name: changed.get(name, changed.get(held, ties.tensor(held)))
                for name, held in ties.implied.items()
            }
            if not isinstance(self._base.root, dict):
                refuse_problems([f"the base lacks {name!r}" for name in added])
            self.config_changes["tie_word_embeddings=False"] = untie
        root = map_tensors(self._base.root, lambda path, tensor: changed.get(dotted(path), tensor))
        return root | added if added else root
