"""Makes a base compute what it computes with its adapters."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.blocks import all_same_bits
from hptio.checkpoint.tree import Node, dotted, map_tensors
from hptio.errors import warn
from hptio.folders.config import Config
from hptio.merging.blend import mismatch, refuse
from hptio.merging.formulas import Dora, Sum, computed, rounded
from hptio.merging.lora.adapter import Adapter
from hptio.merging.lora.additions import Additions
from hptio.merging.lora.products import WithRows
from hptio.merging.lora.vocabulary import resize, set_size, sizes
from hptio.merging.recipe import Recipe
from hptio.merging.structure.structure import Structure
from hptio.merging.structure.ties import untie
from hptio.schema.values import MismatchError
from hptio.tensor import DType

Tensors = dict[str, StoredTensor]
_TASK_HEAD = re.compile(r"(?:^|\.)(?:\w*classifier|score|qa_outputs|pooler|\w+_head)\.")


def _differs(a: StoredTensor, b: StoredTensor) -> bool:
    if a.dtype.kind == b.dtype.kind == "float":
        b = rounded(b, a.dtype, "", "overflow")
    return not all_same_bits([(a, b)], 1)


def _total(terms: Sequence[tuple[float, StoredTensor]]) -> StoredTensor:
    factors, tensors = zip(*terms, strict=True)
    return computed(Sum(factors, may_be_mean=False), tensors)


class Fold:
    """If the adapters were trained without the head, it just follows what it is tied to."""

    def __init__(self, base: Checkpoint, adapters: Sequence[tuple[Adapter, float]]) -> None:
        uses = {each.settings and each.settings.predicts for each, _ in adapters}
        self._is_head_unused = uses == {False}
        self._base, self._structure = base, Structure(base, predicts=True in uses)
        self._adapters, self._ties = adapters, self._structure.ties
        #: What additions are added to, where it is not the base's tensor.
        self._starts: Tensors = {}
        self._new: Tensors = {}
        self._terms: dict[str, list[tuple[float, StoredTensor]]] = defaultdict(list)
        self._problems: list[str] = []
        #: What the config must now say, in words, and how to make it so.
        self.config_changes: dict[str, Callable[[Config], None]] = {}
        self.has_config = bool(self._structure.config)

    def _start(self, name: str) -> StoredTensor:
        return self._starts[name] if name in self._starts else self._ties.tensor(name)

    def _is_new(self, name: str, tensor: StoredTensor) -> bool:
        """Rather than a tensor of the base, under a name that transformers changes."""
        structure = self._structure
        if not isinstance(self._base.root, dict):
            return False
        shapes = (each.shape for each in structure.tensors.values())
        is_loaded_as_named = "model_type" not in structure.config
        is_head = _TASK_HEAD.search(name) and not re.search(r"(?:layers?|blocks)\.\d", name)
        return bool(is_loaded_as_named or is_head or tensor.shape not in shapes)

    def _placed(self, adapter: Adapter, parameters: Tensors) -> Tensors:
        placed: Tensors = {}
        for name, tensor in parameters.items():
            try:
                if layout := self._structure.layout(name):
                    if not layout.name and layout.shape != tensor.shape:
                        raise MismatchError(f"has the shape {tensor.shape}, not {layout.shape}")
                    placed |= layout.split(tensor)
                elif self._is_new(name, tensor):
                    placed[name] = self._new[name] = tensor
                else:
                    raise MismatchError("is either new or a tensor of the base by another name")
            except MismatchError as error:
                adapter.problems[name] = str(error)
        return placed

    def _spread(self, changes: Tensors) -> Tensors:
        """To the tied names that have no change of their own."""
        known = (name for name in changes if name not in self._new)
        return {each: changes[name] for name in known for each in self._ties.of(name)} | changes

    def _with_tokens(
        self, adapter: Adapter, replaced: Tensors
    ) -> Iterator[tuple[str, StoredTensor]]:
        for module, rows in adapter.tokens.items():
            indices = adapter.settings.tokens(module) if adapter.settings else []
            layout = self._structure.layout(parameter := f"{module}.weight")
            if not (layout and layout.name):
                adapter.problems[parameter] = "has trained tokens, but the base lacks it"
                continue
            table = replaced.get(layout.name, self._ties.tensor(layout.name))
            is_inside = len(table.shape) == 2 and all(0 <= n < table.shape[0] for n in indices)
            if not is_inside or rows.shape != (len(indices), table.shape[1]):
                adapter.problems[layout.name] = "does not fit the trainable_token_indices"
                continue
            table, rows = (rounded(each, DType.float32, parameter) for each in (table, rows))
            yield layout.name, WithRows(table, indices, rows)

    def _replace(self, adapter: Adapter) -> None:
        replaced = self._spread(self._placed(adapter, adapter.originals))
        replaced |= self._spread(dict(self._with_tokens(adapter, replaced)))
        for name, tensor in (replaced | self._placed(adapter, adapter.copies)).items():
            if name in self._starts and _differs(self._starts[name], tensor):
                adapter.problems[name] = "is replaced, and otherwise by another adapter"
            self._starts[name] = tensor

    def _add(self, adapter: Adapter, weight: float) -> None:
        changed_before = set(self._terms)
        for name, tensor, factor, gains in Additions(adapter, self._structure, self._start):
            terms = self._terms[name]
            if problem := mismatch(tensor, self._start(name)):
                adapter.problems[name] = f"of the base {problem}"
            elif gains is not None:
                if f"{name.removesuffix('weight')}bias" in changed_before:
                    adapter.problems[name] = "has DoRA, which would scale an earlier lora_bias"
                inputs = [self._start(name), tensor, gains, *([_total(terms)] if terms else [])]
                terms[:] = [(1.0, computed(Dora(weight), inputs))]
                continue
            terms.append((weight * factor, tensor))

    def _result(self, name: str, recipe: Recipe) -> StoredTensor:
        start = self._start(name)
        if name in self._new:
            return start
        old = self._ties.tensor(name)
        if old.dtype.kind == "float" and old.dtype.bits > 8 and start.dtype.kind == "float":
            total = _total([(1.0, start), *self._terms[name]]) if name in self._terms else start
            start = rounded(total, recipe.dtype_of(old), name, recipe.allow)
        elif start.dtype != old.dtype:
            self._problems.append(f"{name!r} is {start.dtype}, but {old.dtype} in the base")
        start.framework = old.framework
        return start

    def _settle_ties(self, changed: Tensors, recipe: Recipe) -> bool:
        """Names whose values still agree share a tensor again. Gives whether any others part."""
        ties, parts = self._ties, False
        groups = {frozenset(ties.of(name)) for name in changed if name not in self._new}
        for group in (sorted(each) for each in groups if len(each) > 1):
            # Tensors that only the file leaves out must not take the place of one that is there.
            first, *others = sorted(
                group, key=lambda name: (name in ties.head, name in ties.implied)
            )
            values = {name: changed.get(name, self._as_it_was(name, recipe)) for name in group}
            for name in others:
                is_idle = self._is_head_unused and name in ties.head
                if is_idle or not _differs(values[first], values[name]):
                    values[name] = values[first]
                else:
                    ties.check_parting(first, name)
                    parts = True
            changed |= values
        return parts

    def _as_it_was(self, name: str, recipe: Recipe) -> StoredTensor:
        return rounded(old := self._ties.tensor(name), recipe.dtype_of(old), name, recipe.allow)

    def _changed(self, recipe: Recipe, label: Callable[[str], str]) -> Tensors:
        for adapter, _ in self._adapters:
            self._replace(adapter)
        for adapter, weight in self._adapters:
            self._add(adapter, weight)
        troubled = [name for adapter, _ in self._adapters for name in adapter.problems]
        names = dict.fromkeys([*self._structure.names, *self._new, *troubled])
        left_alone = recipe.left_alone([[name] for name in names], label)
        refuse(
            [
                f"{adapter.name}: {name!r} {problem}"
                for adapter, _ in self._adapters
                for name, problem in adapter.problems.items()
                if name not in left_alone
            ]
        )
        touched = (name for name in self._starts | self._terms if name not in left_alone)
        return {name: self._result(name, recipe) for name in touched}

    def root(self, recipe: Recipe, label: Callable[[str], str]) -> Node:
        ties = self._ties
        try:
            changed = self._changed(recipe, label)
            parts = self._settle_ties(changed, recipe)
        except MismatchError as error:
            refuse([str(error)])
        refuse(self._problems + resize(self._structure, changed))
        old, new = sizes(self._structure, changed)
        if old != new:
            self.config_changes[f"vocab_size={new}"] = partial(set_size, old, new)
        added = {name: changed[name] for name in self._new if name in changed}
        if added:
            warn(f"the adapter adds tensors that the base lacks: {', '.join(map(repr, added))}")
        if parts:
            # Without the flag a loader ties nothing, so it must find every name.
            added |= {
                name: changed.get(name, changed.get(held, ties.tensor(held)))
                for name, held in ties.implied.items()
            }
            refuse(
                [
                    f"the base lacks {name!r}"
                    for name in added
                    if not isinstance(self._base.root, dict)
                ]
            )
            self.config_changes["tie_word_embeddings=False"] = untie
        root = map_tensors(self._base.root, lambda path, tensor: changed.get(dotted(path), tensor))
        return root | added if added else root
