"""Puts a model's tensors and plain values back into the tree of the checkpoint it came from."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import cast_floats, glob_matcher
from hptio.checkpoint.scan import same_bits
from hptio.checkpoint.tree import (
    Node,
    Tagged,
    dict_like,
    dotted,
    is_flat,
    map_tensors,
    plain_key,
    tensors_of,
    to_plain,
)
from hptio.errors import Allow, SchemaError, format_list, parse_allow, warn
from hptio.formats.outline import Outline, outline_metadata
from hptio.mapping.backward import Backward
from hptio.mapping.config import ConfigChanges, ConfigValue, LazyConfig, update_config
from hptio.mapping.instances import MappedInstance, fields_at_default
from hptio.mapping.names import NameIndex, join, missing_lines
from hptio.mapping.remap import Remap, RemapPlan
from hptio.mapping.steps import Concat, Forward, Lookup, Step
from hptio.runtime.memory import Scratch
from hptio.schema import modules, records
from hptio.schema.encode import as_tree
from hptio.schema.records import children_of, is_tensor, named_leaves, stored_key
from hptio.tensor import DType


class Export:
    """One export: add the model, and `finish` gives the tree, or raises all problems at once."""

    def __init__(
        self,
        like: Checkpoint,
        config: dict[str, Any],
        ignore: Sequence[str],
        dtype: DType | None,
        allow: Allow,
    ) -> None:
        """Start an export like a pretrained checkpoint. `config` is its config, and is changed."""
        self._like, self._config, self._ignore = like, config, ignore
        self._dtype, self._allow, self._is_ignored = dtype, allow, glob_matcher(ignore)
        before = self._old_config = deepcopy(config)
        self._original = Forward(NameIndex(like.root), LazyConfig(lambda: before))
        self._backward = Backward(
            LazyConfig(lambda: config),
            self._original,
            has_values=True,
            is_ignored=self._is_ignored,
            dtype=dtype,
            allow=allow,
        )
        self._problems = self._backward.problems
        #: A line for each value that the original has no place for.
        self._extra: list[str] = []
        #: The old and the new value of each key of the config that changed.
        self.changes: dict[str, tuple[Any, Any]] = {}
        self._config_changes, self._values = (
            self._backward.config_changes,
            PlainValues(self._is_ignored),
        )
        #: The metadata of `like`. `finish` puts the model's plain values into it.
        self.metadata = like.metadata

    def _configure(self, settings: Mapping[str, ConfigValue]) -> None:
        """Change the config, which decides the shapes that are allowed from here on."""
        self.changes = update_config(self._config, {**self._values.settings, **settings})
        self._config_changes = self._backward.config_changes = ConfigChanges(
            self._old_config, self._config, self.changes
        )
        self._config_changes.in_rules = self._original.config.sizes

    def add_instance(self, instance: MappedInstance, settings: Mapping[str, ConfigValue]) -> None:
        """Add a model whose class has maps. `settings` are more values for the config."""
        self._values.add_instance(instance)
        self._configure(settings)
        self._problems += instance.problems
        tensors = as_tree({field: value for field, (_, value) in instance.tensors.items()})
        for field, (step, _) in instance.tensors.items():
            self._add_tensor(step, tensors[field], field)

    def add_model(self, model: Any, remap: Remap, settings: Mapping[str, ConfigValue]) -> None:
        """Add a module, a tree or a checkpoint whose tensors have the names that `remap` gives."""
        if isinstance(model, Checkpoint):
            model, outline = model.tree, Outline.of(model, model.root)
            tensors = self._named_tensors(model)
            # A file does not tell a module's architecture from its state.
            self._values.add(to_plain(outline.root) if outline else model, is_needed=False)
        else:
            tensors = self._named_tensors(model)
            self._values.add(model)
        self._configure(settings)

        rules = Remap(remap.rules, ignore=self._ignore, keep_others=remap.keep_others)
        plan = RemapPlan(rules, self._original)
        self._problems += [f"in the original, {line}" for line in plan.misfits()]
        expected = {name: t for name, t in plan.nodes.items() if isinstance(t, StoredTensor)}
        original_names = {
            name: self._original.name_of(step) or name
            for name, step in plan.steps.items()
            if isinstance(step, Lookup) and name not in expected
        }
        self._values.rename(original_names)
        for name in plan.steps.keys() - plan.nodes.keys():
            self._backward.refuse(plan.steps[name], None)
        for name in expected:
            if name in tensors:
                self._add_tensor(plan.steps[name], tensors[name], name)

        # A head that the config now unties has no rule, since the original lacks it.
        heads = []
        others = tensors.keys() - plan.steps.keys() - self._original.names.leaves.keys()
        for name in sorted(others if remap.keep_others else ()):
            tensor = tensors[name]
            if isinstance(tensor, StoredTensor) and self._config_changes.is_new_head(tensor.shape):
                heads.append(name)
                self._add_tensor(Lookup((), (name,)), tensor, name)

        # Any one of a tied tensor's names will do, on either side.
        taken = {tensors[name] for name in tensors.keys() & {*plan.steps, *heads}}
        given = {expected[name] for name in tensors.keys() & expected.keys()}
        lacking = [name for name, tensor in expected.items() if tensor not in given]
        for name in lacking:
            self._backward.refuse(plan.steps[name], None)
        self._problems += missing_lines(lacking, list(tensors), expected, "is not in the model")
        extra = [name for name, tensor in tensors.items() if tensor not in taken]
        self._extra += missing_lines(extra, list(expected), tensors, "has no place in the original")

    def _named_tensors(self, model: Any) -> dict[str, Node]:
        """The model's tensors by dotted name. Tied ones are one object."""
        values: dict[str, Any] = {}
        for name, value in named_leaves(model):
            if is_tensor(value) and values.setdefault(name, value) is not value:
                self._problems.append(f"several tensors of the model are named {name!r}")
        tensors: dict[str, Node] = as_tree(values)
        return tensors

    def _add_tensor(self, step: Step, tensor: Node, name: str) -> None:
        before = self._backward.original_of(step)
        if not isinstance(tensor, StoredTensor):
            self._backward.refuse(step, f"{name!r} is a kind of array that no other library loads")
        elif before and not self._may_fit(step, tensor, before):
            problem = f"{name!r} has the shape {tensor.shape}, but {before.shape} from {step}"
            self._backward.refuse(step, f"{problem}; if a size has changed, pass config=")
        else:
            self._backward.add(step, tensor, repr(name))

    def _may_fit(self, step: Step, tensor: StoredTensor, before: StoredTensor) -> bool:
        """Whether the config allows a tensor's shape. A concat is checked once it has been cut."""
        is_cut = isinstance(step, Concat) and bool(self.changes)
        return is_cut or self._config_changes.fits(tensor.shape, before.shape)

    def finish(self) -> Node:
        """Return the original's tree, with the model's tensors and plain values."""
        sources, names = self._backward.finish(), self._original.names
        originals = {name: names[name] for name in names.tensor_names()}

        # For each tensor of the original, what the model gives for each of its names.
        made: dict[StoredTensor, dict[str, StoredTensor]] = defaultdict(dict)
        for name in filter(originals.__contains__, sources):
            made[originals[name]][name] = sources[name]
        new: dict[StoredTensor, StoredTensor] = {}
        # The names of one tensor that the config now unties.
        untied: dict[str, StoredTensor] = {}
        for before, tied in made.items():
            if self._config_changes.is_new_head(next(iter(tied.values())).shape):
                untied |= {name: self._one_tensor(before, {name: t}) for name, t in tied.items()}
                # From here on, the embedding alone stands for the original's tensor.
                tied = dict([min(tied.items(), key=lambda item: "head" in item[0])])
            new[before] = self._one_tensor(before, tied)

        # The original's other tensors must be ignored ones, which are copied.
        left = {name: tensor for name, tensor in originals.items() if tensor not in made}
        ignored = {tensor: name for name, tensor in left.items() if self._is_ignored(name)}
        new |= self._ignored_tensors(ignored, new)
        gaps = [
            f"{name!r} would be left out: no rule gives it, and it is not ignored"
            for name in left
            if not (self._is_ignored(name) or name in self._backward.failed)
        ]
        final = {name: new[tensor] for name, tensor in originals.items() if tensor in new} | untied
        shapes = {name: (originals[name].shape, tensor.shape) for name, tensor in final.items()}
        self._problems += self._config_changes.contradictions(shapes)

        # The model's other tensors must be heads that the config now unties.
        extra = {name: tensor for name, tensor in sources.items() if name not in originals}
        heads = self._new_heads(extra, originals) if is_flat(self._like.root) else {}
        lost = [name for name in extra if name not in heads]
        self._extra += missing_lines(lost, list(originals), sources, "is not in the original")
        self._check_tie(final | heads, originals)

        root = self._tree_with_values()
        self._refuse(self._problems + gaps)
        root = map_tensors(root, lambda path, tensor: final[dotted(path)])
        return cast_floats(root | heads if heads else root, self._dtype, self._allow)

    def _tree_with_values(self) -> Node:
        """The original's tree with the model's plain values, which may go into the metadata."""
        root = self._like.root
        if outline := Outline.of(self._like, root):
            text = outline_metadata(self._values.put_into(outline.root))
            if text != outline_metadata(outline.root):
                self.metadata = self.metadata | text
        elif not is_flat(root):
            root = self._values.put_into(root)
        self._problems += self._values.problems
        self._extra += self._values.unplaced()
        return root

    def _new_heads(
        self, extra: Mapping[str, StoredTensor], originals: Mapping[str, StoredTensor]
    ) -> dict[str, StoredTensor]:
        """Find the newly untied heads among extra tensors, and cast them like the embedding."""
        old_rows = (self._config_changes.old_vocabulary,)
        dtypes = [tensor.dtype for tensor in originals.values() if tensor.shape[:1] == old_rows]
        return {
            name: self._backward.cast(tensor, self._dtype or dtypes[0], name)
            for name, tensor in extra.items()
            if dtypes and self._config_changes.is_new_head(tensor.shape)
        }

    def _check_tie(
        self, tensors: Mapping[str, StoredTensor], originals: Mapping[str, StoredTensor]
    ) -> None:
        """Check for a head if the config unties it, and for no different one if it ties it."""
        changes, by_shape = self._config_changes, defaultdict(list)
        for name, tensor in tensors.items():
            if len(tensor.shape) == 2 and tensor.shape[0] == changes.vocabulary:
                by_shape[tensor.shape].append(name)
        if changes.unties and all(len(names) < 2 for names in by_shape.values()):
            self._problems.append(
                "'tie_word_embeddings' is now false, but there is no head beside the embedding; "
                "give the model one, with a rule such as Map(tensor_name=(HEAD, EMBEDDING))"
            )
        if changes.unties or not changes.is_tied:
            return
        for first, *others in by_shape.values():
            self._problems += [
                f"the config ties {name!r} to {first!r}, but they have different values; "
                'pass config={"tie_word_embeddings": False}'
                for name in others
                if not same_bits(tensors[first], tensors[name])
                and (changes.ties or same_bits(originals[first], originals[name]))
            ]

    def _ignored_tensors(
        self, ignored: Mapping[StoredTensor, str], new: Mapping[StoredTensor, StoredTensor]
    ) -> dict[StoredTensor, StoredTensor]:
        """Decide what is written for each ignored tensor: usually itself.

        But safetensors stores a tie as a copy. So an ignored tensor that equals another of the
        original may have been tied to it, and must then follow it.
        """
        old_rows = (self._config_changes.old_vocabulary,)
        # Norms and biases start out equal, so only in a head do constants suggest a tie.
        suspects = [t for t in ignored if t.dtype.kind == "float" and t.nbytes]
        shapes = {t.shape for t in suspects} & {t.shape for t in new}
        suspects = [
            t
            for t in suspects
            if t.shape in shapes and (t.shape[:1] == old_rows or not _is_constant(t))
        ]
        shapes, alike = {t.shape for t in suspects}, defaultdict(list)
        for tensor in (each for each in new if each.shape in shapes):
            alike[hash(_first_bytes(tensor))].append(tensor)
        kept = {tensor: tensor for tensor in ignored}
        for tensor in suspects:
            candidates = alike[hash(_first_bytes(tensor))]
            duplicates = {each: new[each] for each in candidates if same_bits(tensor, each)}
            if duplicates:
                kept[tensor] = self._follow_duplicate(tensor, ignored[tensor], duplicates)
        return kept

    def _follow_duplicate(
        self, tensor: StoredTensor, name: str, duplicates: Mapping[StoredTensor, StoredTensor]
    ) -> StoredTensor:
        """Decide what is written for an ignored tensor, given the new values of its equals."""
        cast = self._backward.cast
        first, *others = duplicates.values()
        changed = [
            t for t, now in duplicates.items() if not same_bits(cast(t, now.dtype, name), now)
        ]
        if not changed:
            return tensor
        if tensor.shape[:1] == (self._config_changes.old_vocabulary,):
            if self._config_changes.was_tied is False:
                # That unties the head, but not an encoder's embedding from a decoder's.
                if "embed" not in name:
                    return tensor
            elif not _is_constant(tensor) and all(same_bits(first, each) for each in others):
                return first
        tied = next(n for n, leaf in self._original.names.leaves.items() if leaf is changed[0])
        self._problems.append(
            f"{name!r} is ignored, but may be tied to {tied!r}, which it equalled and which has "
            "changed; give it a rule and a value in the model"
        )
        return tensor

    def _one_tensor(self, before: StoredTensor, tied: dict[str, StoredTensor]) -> StoredTensor:
        """Check and cast the new value of an original tensor, on which all its names must agree."""
        (name, tensor), *others = tied.items()
        self._problems += [
            f"{other!r} is tied to {name!r} in the original, but has different values"
            for other, value in others
            if not same_bits(tensor, value)
        ]
        if self._dtype is None or tensor.dtype.kind != "float":
            tensor = self._backward.cast(tensor, before.dtype, name)
        is_castable = tensor.dtype.kind == before.dtype.kind == "float"
        if not (tensor.dtype == before.dtype or is_castable):
            self._problems.append(f"{name!r} is {before.dtype} in the original, not {tensor.dtype}")
        if not self._config_changes.fits(tensor.shape, before.shape):
            self._problems.append(f"{name!r} has the shape {before.shape}, not {tensor.shape}")
        return tensor

    def _refuse(self, problems: list[str]) -> None:
        """Raise all problems as one `SchemaError`, or warn of what may be dropped."""
        heading = f"cannot export like {self._like.name}"
        if self._extra and "drop" not in parse_allow(self._allow):
            remedy = 'To leave out what has no place, pass allow="drop" (--allow drop)'
            raise SchemaError(f"{format_list(heading, problems + self._extra)}\n{remedy}")
        if problems:
            raise SchemaError(format_list(heading, problems))
        if self._extra:
            warn(format_list("these are left out of the export", self._extra))


def _first_bytes(tensor: StoredTensor) -> bytes:
    """A tensor's first bytes, which tell most tensors apart."""
    scratch = Scratch()
    with scratch.borrowed():
        return bytes(tensor.view(0, min(tensor.nbytes, 1 << 16), scratch))


def _is_constant(tensor: StoredTensor) -> bool:
    """Whether a tensor's first elements are all equal."""
    sample, width = _first_bytes(tensor), tensor.dtype.nbytes((1,))
    return sample[width:] == sample[:-width]


class PlainValues:
    """A model's values other than tensors, which replace the original's where it has any."""

    def __init__(self, is_ignored: Callable[[str], bool]) -> None:
        self._is_ignored = is_ignored
        #: By name, each part without a tensor, and the parts of that.
        self._by_name: dict[str, Any] = {}
        #: The names of the values that are lost unless the original has a place for them.
        self._needed: list[str] = []
        self._placed: set[str] = set()
        #: The names of the values that a default, a constant or the config brings back.
        self._implied: set[str] = set()
        #: The records whose maps have been read.
        self._mapped: set[str] = set()
        self.settings: dict[str, ConfigValue] = {}
        self.problems: list[str] = []

    def add_instance(self, instance: MappedInstance) -> None:
        """Add an instance's plain values, under the names that its maps give."""
        for name, value in instance.defaults.items():
            self.add(value, name, is_needed=False)
        for name, value in (instance.values | instance.empty).items():
            self.add(value, name)
        self._needed += sorted(instance.cleared)
        self._by_name |= instance.containers
        self.settings |= instance.settings

    def add(self, value: Any, name: str = "", *, is_needed: bool = True) -> bool:
        """Add plain values under the names that a save gives. Returns whether it has no tensor."""
        value = modules.unbox(value)
        if is_tensor(value):
            return False
        if hasattr(value, "to_safetensors") and self._mapped.isdisjoint(["", *_prefixes(name)]):
            self._mapped.add(name)
            self._add_settings(MappedInstance(value, name, name))
        # A module's other attributes are its architecture, which its constructor sets.
        is_module = modules.is_module(type(value)) or modules.is_equinox_module(type(value))
        is_needed = is_needed and not is_module and name not in self._implied
        children, is_record = children_of(value), records.is_record(type(value))
        defaults = fields_at_default(value) if is_needed and is_record else ()
        are_plain = [
            self.add(
                child, join(name, str(stored_key(k))), is_needed=is_needed and k not in defaults
            )
            for k, child in (children or {}).items()
        ]
        if is_needed and is_record:
            self._needed += sorted(
                {join(name, each) for each in records.cleared_fields(value)} - self._implied
            )
        elif is_needed and children is None and value is not None:
            self._needed.append(name)
        if all(are_plain):
            self._by_name[name] = value
        return all(are_plain)

    def _add_settings(self, instance: MappedInstance) -> None:
        """Take the config keys of an instance with maps, inside a model that a `Remap` names."""
        self._implied |= instance.implied
        self.problems += instance.config_problems
        self.problems += [
            f"{field!r} has a Map that changes it, which remap= would ignore; use one or the other"
            for field, (step, _) in instance.tensors.items()
            if not isinstance(step, Lookup)
        ]
        for key, setting in instance.settings.items():
            if (first := self.settings.setdefault(key, setting)).value != setting.value:
                self.problems.append(f"{first.field!r} and {setting.field!r} differ on {key!r}")

    def rename(self, sources: Mapping[str, str]) -> None:
        """Give the values that rules have renamed their names in the original."""
        moved = {sources[n]: self._by_name.pop(n) for n in sources if n in self._by_name}
        self._by_name |= moved
        self._needed = [sources.get(name, name) for name in self._needed]

    def put_into(self, node: Node, name: str = "") -> Node:
        """Put the values into the original's tree. Any that the model lacks stay as they are."""
        if name in self._by_name and not tensors_of(node):
            value = self._by_name[name]
            try:
                new = node if self._is_ignored(name) else as_tree(value)
            except SchemaError:
                pass  # A module's functions cannot be saved, but the values beside them can.
            else:
                self._placed.add(name)
                return node if repr(to_plain(new)) == repr(to_plain(node)) else new
        if isinstance(node, Tagged) and node.has_children:
            return replace(node, value=self.put_into(node.value, name))
        if isinstance(node, dict):
            inner = (self.put_into(v, join(name, str(plain_key(k)))) for k, v in node.items())
            return dict_like(node, zip(node, inner, strict=True))
        if isinstance(node, list | tuple):
            return type(node)(self.put_into(v, join(name, str(n))) for n, v in enumerate(node))
        is_gone = name not in self._by_name and any(p in self._by_name for p in _prefixes(name))
        if is_gone and not (node is None or tensors_of(node) or self._is_ignored(name)):
            self.problems.append(f"{name!r} is a plain value of the original, but not of the model")
        return node

    def unplaced(self) -> list[str]:
        """A problem for each needed value that `put_into` has found no place for."""
        return [
            f"{name!r} is a plain value, which the original has no place for"
            for name in self._needed
            if self._placed.isdisjoint(_prefixes(name))
        ]


def _prefixes(name: str) -> Iterator[str]:
    """Yield a dotted name, and then the names of all its parents."""
    while name:
        yield name
        name = name.rpartition(".")[0]
