"""A model's tensors put back into the tree of the checkpoint that it was loaded from."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.blocks import same_bits
from hptio.checkpoint.computed import cast_floats, matching
from hptio.checkpoint.tree import Node, dotted, is_flat, map_tensors, plain
from hptio.compress.settings import Inherited
from hptio.errors import Allow, SchemaError, listing, losses_in, warn
from hptio.formats.outline import Outline, outline_metadata
from hptio.mapping.config import Config, Setting, update
from hptio.mapping.instances import Instance
from hptio.mapping.names import Names, missing_lines
from hptio.mapping.remap import Plan, Remap
from hptio.mapping.sizes import Sizes
from hptio.mapping.steps import Concat, Forward, Source, Step
from hptio.mapping.targets import named_tensors
from hptio.mapping.undoing import Backward
from hptio.mapping.values import Values
from hptio.runtime.scratch import Scratch
from hptio.schema.encode import Encoder
from hptio.tensor import DType


def as_stored(values: Mapping[str, Any]) -> dict[str, Node]:
    """A caller's tensors by name, with tied ones as one."""
    stored: dict[str, Node] = Encoder().encode(dict(values), Inherited())
    return stored


def _sample(tensor: StoredTensor) -> bytes:
    """Its first bytes, which tell most tensors apart."""
    scratch = Scratch()
    with scratch.borrowed():
        return bytes(tensor.view(0, min(tensor.nbytes, 1 << 16), scratch))


def _is_constant(tensor: StoredTensor) -> bool:
    sample, width = _sample(tensor), tensor.dtype.nbytes((1,))
    return sample[width:] == sample[:-width]


class Export:
    """Collects all that is wrong, and `finish` raises it as one error."""

    def __init__(
        self,
        like: Checkpoint,
        config: dict[str, Any],
        ignore: Sequence[str],
        dtype: DType | None,
        allow: Allow,
    ) -> None:
        """`config` is that of `like`, and is changed in place."""
        self._like, self._config, self._ignore = like, config, ignore
        self._dtype, self._allow, self._is_ignored = dtype, allow, matching(ignore)
        before = self._old_config = deepcopy(config)
        self._original = Forward(Names(like.root), Config(lambda: before))
        self._backward = Backward(
            Config(lambda: config),
            self._original,
            is_whole=True,
            is_ignored=self._is_ignored,
            dtype=dtype,
            allow=allow,
        )
        self._problems = self._backward.problems
        #: What the original has no place for.
        self._extra: list[str] = []
        #: The old and the new value of each key of the config that changed.
        self.changes: dict[str, tuple[Any, Any]] = {}
        self._sizes, self._values = self._backward.sizes, Values(self._is_ignored)
        #: That of `like`, and after `finish` with the model's plain values.
        self.metadata = like.metadata

    def _configure(self, settings: Mapping[str, Setting]) -> None:
        self.changes = update(self._config, {**self._values.settings, **settings})
        self._sizes = self._backward.sizes = Sizes(self._old_config, self._config, self.changes)
        self._sizes.in_rules = self._original.config.sizes

    def take_instance(self, instance: Instance, settings: Mapping[str, Setting]) -> None:
        self._values.add_instance(instance)
        self._configure(settings)
        self._problems += instance.problems
        tensors = as_stored({field: value for field, (_, value) in instance.tensors.items()})
        for field, (step, _) in instance.tensors.items():
            self._give(step, tensors[field], field)

    def take_named(self, model: Any, remap: Remap, settings: Mapping[str, Setting]) -> None:
        if isinstance(model, Checkpoint):
            model, outline = model.tree, Outline.of(model, model.root)
            # A file does not tell a module's architecture from its state.
            self._values.add(plain(outline.root) if outline else model, is_needed=False)
            named = named_tensors(model)
        else:
            named = named_tensors(model)
            self._values.add(model)
        self._configure(settings)
        values: dict[str, Any] = {}
        for name, value in named:
            if values.setdefault(name, value) is not value:
                self._problems.append(f"several tensors of the model are named {name!r}")
        tensors = as_stored(values)
        rules = Remap(remap.rules, ignore=self._ignore, keep_others=remap.keep_others)
        plan = Plan(rules, self._original)
        self._problems += [f"in the original, {line}" for line in plan.misfits()]
        expected = {name: t for name, t in plan.nodes.items() if isinstance(t, StoredTensor)}
        self._values.rename(
            {
                name: self._original.name_of(step) or name
                for name, step in plan.steps.items()
                if isinstance(step, Source) and name not in expected
            }
        )
        for name in plan.steps.keys() - plan.nodes.keys():
            self._backward.refuse(plan.steps[name], None)
        for name in expected:
            if name in tensors:
                self._give(plan.steps[name], tensors[name], name)
        others = tensors.keys() - plan.steps.keys() - self._original.names.leaves.keys()
        heads = [
            name
            for name in sorted(others if remap.keep_others else ())
            if isinstance(t := tensors[name], StoredTensor) and self._sizes.is_new_head(t.shape)
        ]
        for name in heads:
            self._give(Source((), (name,)), tensors[name], name)
        # Any one of a tied tensor's names will do, on either side.
        taken = {tensors[name] for name in tensors.keys() & {*plan.steps, *heads}}
        given = {expected[name] for name in tensors.keys() & expected.keys()}
        lacking = [name for name, tensor in expected.items() if tensor not in given]
        for name in lacking:
            self._backward.refuse(plan.steps[name], None)
        self._problems += missing_lines(lacking, list(tensors), expected, "is not in the model")
        extra = [name for name, tensor in tensors.items() if tensor not in taken]
        self._extra += missing_lines(extra, list(expected), tensors, "has no place in the original")

    def _give(self, step: Step, tensor: Node, name: str) -> None:
        before = self._backward.before(step)
        if not isinstance(tensor, StoredTensor):
            self._backward.refuse(step, f"{name!r} is a kind of array that no other library loads")
        elif before and not self._may_fit(step, tensor, before):
            problem = f"{name!r} has the shape {tensor.shape}, but {before.shape} from {step}"
            self._backward.refuse(step, f"{problem}; if a size has changed, pass config=")
        else:
            self._backward.give(step, tensor, repr(name))

    def _may_fit(self, step: Step, tensor: StoredTensor, before: StoredTensor) -> bool:
        """The parts of a concat may each follow a size of their own, and are checked once cut."""
        is_cut = isinstance(step, Concat) and bool(self.changes)
        return is_cut or self._sizes.fits(tensor.shape, before.shape)

    def finish(self) -> Node:
        """The original's tree, with the model's tensors and plain values."""
        sources, names = self._backward.finish(), self._original.names
        originals = {name: names[name] for name in names.tensor_names()}
        made: dict[StoredTensor, dict[str, StoredTensor]] = defaultdict(dict)
        for name in filter(originals.__contains__, sources):
            made[originals[name]][name] = sources[name]
        new: dict[StoredTensor, StoredTensor] = {}
        # The names of one tensor that the config now unties.
        by_name: dict[str, StoredTensor] = {}
        for before, tied in made.items():
            if self._sizes.is_new_head(next(iter(tied.values())).shape):
                by_name |= {name: self._checked(before, {name: t}) for name, t in tied.items()}
                tied = dict([min(tied.items(), key=lambda item: "head" in item[0])])
            new[before] = self._checked(before, tied)
        left = {name: tensor for name, tensor in originals.items() if tensor not in made}
        new |= self._kept({t: name for name, t in left.items() if self._is_ignored(name)}, new)
        gaps = [
            f"{name!r} would be left out: no rule gives it, and it is not ignored"
            for name in left
            if not (self._is_ignored(name) or name in self._backward.failed)
        ]
        final = {name: new[tensor] for name, tensor in originals.items() if tensor in new} | by_name
        shapes = {name: (originals[name].shape, tensor.shape) for name, tensor in final.items()}
        self._problems += self._sizes.unmet(shapes)
        extra = {name: tensor for name, tensor in sources.items() if name not in originals}
        heads = self._new_heads(extra, originals) if is_flat(self._like.root) else {}
        lost = [name for name in extra if name not in heads]
        self._extra += missing_lines(lost, list(originals), sources, "is not in the original")
        self._check_tie(final | heads, originals)
        root = self._with_values()
        self._refuse(self._problems + gaps)
        root = map_tensors(root, lambda path, tensor: final[dotted(path)])
        return cast_floats(root | heads if heads else root, self._dtype, self._allow)

    def _with_values(self) -> Node:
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
        """What a tie had stood for, in the dtype of the embedding."""
        words = (self._sizes.old_vocabulary,)
        dtypes = [tensor.dtype for tensor in originals.values() if tensor.shape[:1] == words]
        return {
            name: self._backward.cast(tensor, self._dtype or dtypes[0], name)
            for name, tensor in extra.items()
            if dtypes and self._sizes.is_new_head(tensor.shape)
        }

    def _check_tie(
        self, tensors: Mapping[str, StoredTensor], originals: Mapping[str, StoredTensor]
    ) -> None:
        """The head is stored if the config unties it, and is the embedding if that ties it."""
        sizes, by_shape = self._sizes, defaultdict(list)
        for name, tensor in tensors.items():
            if len(tensor.shape) == 2 and tensor.shape[0] == sizes.vocabulary:
                by_shape[tensor.shape].append(name)
        if sizes.unties and all(len(names) < 2 for names in by_shape.values()):
            self._problems.append(
                "'tie_word_embeddings' is now false, but there is no head beside the embedding; "
                "give the model one, with a rule such as Map(tensor_name=(HEAD, EMBEDDING))"
            )
        for first, *others in by_shape.values() if sizes.is_tied and not sizes.unties else ():
            self._problems += [
                f"the config ties {name!r} to {first!r}, but they have different values; "
                'pass config={"tie_word_embeddings": False}'
                for name in others
                if not same_bits(tensors[first], tensors[name])
                and (sizes.ties or same_bits(originals[first], originals[name]))
            ]

    def _kept(
        self, ignored: Mapping[StoredTensor, str], new: Mapping[StoredTensor, StoredTensor]
    ) -> dict[StoredTensor, StoredTensor]:
        """What the ignored tensors become. Safetensors stores a tie as a copy."""
        words = (self._sizes.old_vocabulary,)
        # Norms and biases start out equal, so only in a head do constants suggest a tie.
        suspects = [t for t in ignored if t.dtype.kind == "float" and t.nbytes]
        shapes = {t.shape for t in suspects} & {t.shape for t in new}
        suspects = [
            t
            for t in suspects
            if t.shape in shapes and (t.shape[:1] == words or not _is_constant(t))
        ]
        shapes, alike = {t.shape for t in suspects}, defaultdict(list)
        for tensor in (each for each in new if each.shape in shapes):
            alike[hash(_sample(tensor))].append(tensor)
        kept = {tensor: tensor for tensor in ignored}
        for tensor in suspects:
            if duplicates := [
                each for each in alike[hash(_sample(tensor))] if same_bits(tensor, each)
            ]:
                kept[tensor] = self._copy(tensor, ignored[tensor], {t: new[t] for t in duplicates})
        return kept

    def _copy(
        self, tensor: StoredTensor, name: str, duplicates: Mapping[StoredTensor, StoredTensor]
    ) -> StoredTensor:
        """What becomes of an ignored tensor, given what has become of those that it equalled."""
        cast, (first, *others) = self._backward.cast, duplicates.values()
        changed = [
            t for t, now in duplicates.items() if not same_bits(cast(t, now.dtype, name), now)
        ]
        if not changed:
            return tensor
        if tensor.shape[:1] == (self._sizes.old_vocabulary,):
            if self._sizes.was_tied is False:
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

    def _checked(self, before: StoredTensor, tied: dict[str, StoredTensor]) -> StoredTensor:
        """One tensor for all the names of one in the original, in its dtype."""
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
        if not self._sizes.fits(tensor.shape, before.shape):
            self._problems.append(f"{name!r} has the shape {before.shape}, not {tensor.shape}")
        return tensor

    def _refuse(self, problems: list[str]) -> None:
        heading = f"cannot export like {self._like.name}"
        if self._extra and "drop" not in losses_in(self._allow):
            remedy = 'To leave out what has no place, pass allow="drop" (--allow drop)'
            raise SchemaError(f"{listing(heading, problems + self._extra)}\n{remedy}")
        if problems:
            raise SchemaError(listing(heading, problems))
        if self._extra:
            warn(listing("these are left out of the export", self._extra))
