"""A model's tensors put back into the tree of the checkpoint that it was loaded from."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import cast_floats, matching
from hptio.checkpoint.tree import Node, map_tensors
from hptio.compress.settings import Inherited
from hptio.errors import Allow, SchemaError, listing, losses_in, warn
from hptio.mapping.config import Config, Setting, update
from hptio.mapping.instances import Instance
from hptio.mapping.names import Names, missing_lines
from hptio.mapping.remap import Plan, Remap
from hptio.mapping.steps import Forward, Step
from hptio.mapping.tensors import same_bits
from hptio.mapping.undoing import Backward
from hptio.schema.encode import Encoder
from hptio.tensor import DType
from hptio.tensor.dtype import Shape


def as_stored(values: Mapping[str, Any]) -> dict[str, Node]:
    """A caller's tensors by name, with tied ones as one."""
    stored: dict[str, Node] = Encoder().encode(dict(values), Inherited())
    return stored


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
        before = deepcopy(config)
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

    def take_instance(self, instance: Instance, settings: Mapping[str, Setting]) -> None:
        self.changes = update(self._config, {**instance.settings, **settings})
        self._problems += instance.problems
        tensors = as_stored({field: value for field, (_, value) in instance.tensors.items()})
        for field, (step, _) in instance.tensors.items():
            self._give(step, tensors[field], field)
        self._extra += [
            f"{name!r} is a plain value, which the original has no place for"
            for name, value in instance.values.items()
            if value is not None and repr(self._original.names.leaves.get(name)) != repr(value)
        ]

    def take_named(
        self, named: Iterable[tuple[str, Any]], remap: Remap, settings: Mapping[str, Setting]
    ) -> None:
        self.changes = update(self._config, settings)
        values: dict[str, Any] = {}
        for name, value in named:
            if values.setdefault(name, value) is not value:
                self._problems.append(f"several tensors of the model are named {name!r}")
        tensors = as_stored(values)
        rules = Remap(remap.rules, ignore=self._ignore, keep_others=remap.keep_others)
        plan = Plan(rules, self._original)
        self._problems += [f"in the original, {line}" for line in plan.misfits()]
        expected = {name: t for name, t in plan.nodes.items() if isinstance(t, StoredTensor)}
        for name in plan.steps.keys() - plan.nodes.keys():
            self._backward.refuse(plan.steps[name], None)
        for name in expected:
            if name in tensors:
                self._give(plan.steps[name], tensors[name], name)
        # Any one of a tied tensor's names will do, on either side.
        taken = {tensors[name] for name in tensors.keys() & plan.steps.keys()}
        given = {expected[name] for name in tensors.keys() & expected.keys()}
        lacking = [name for name, tensor in expected.items() if tensor not in given]
        for name in lacking:
            self._backward.refuse(plan.steps[name], None)
        self._problems += missing_lines(lacking, list(tensors), expected, "is not in the model")
        extra = [name for name, tensor in tensors.items() if tensor not in taken]
        self._extra += missing_lines(extra, list(expected), tensors, "has no place in the original")

    def _fits(self, shape: Shape, original: Shape) -> bool:
        """A length may differ only in the proportion in which a size in the config has changed."""
        ratios = [
            (1, 1),
            *(pair for pair in self.changes.values() if set(map(type, pair)) == {int}),
        ]
        return len(shape) == len(original) and all(
            any(length * old == before * new for old, new in ratios)
            for length, before in zip(shape, original, strict=True)
        )

    def _give(self, step: Step, tensor: Node, name: str) -> None:
        before = self._backward.before(step)
        if not isinstance(tensor, StoredTensor):
            self._backward.refuse(step, f"{name!r} is a kind of array that no other library loads")
        elif before and not self._fits(tensor.shape, before.shape):
            problem = f"{name!r} has the shape {tensor.shape}, but {before.shape} from {step}"
            self._backward.refuse(step, f"{problem}; if a size has changed, pass config=")
        else:
            self._backward.give(step, tensor, repr(name))

    def _follows(self, tensor: StoredTensor, made: Mapping[StoredTensor, Any]) -> StoredTensor:
        """The embedding that an ignored head is a copy of, since safetensors stores no ties."""
        config = self._config
        if config.get("tie_word_embeddings", True) and len(tensor.shape) == 2:
            sizes = self.changes.get("vocab_size", [config.get("vocab_size")])
            if tensor.shape[0] == sizes[0]:
                return next((other for other in made if same_bits(tensor, other)), tensor)
        return tensor

    def finish(self) -> Node:
        """The original's tree, with the model's tensors."""
        sources, names = self._backward.finish(), self._original.names
        originals = {name: names[name] for name in names.tensor_names()}
        made: dict[StoredTensor, dict[str, StoredTensor]] = defaultdict(dict)
        for name in filter(originals.__contains__, sources):
            made[originals[name]][name] = sources[name]
        new = {before: self._checked(before, tied) for before, tied in made.items()}
        gaps = []
        for name, tensor in originals.items():
            if tensor not in made and self._is_ignored(name):
                new[tensor] = new.get(self._follows(tensor, made), tensor)
            elif tensor not in made and name not in self._backward.failed:
                gaps.append(f"{name!r} would be left out: no rule gives it, and it is not ignored")
        extra = [name for name in sources if name not in originals]
        self._extra += missing_lines(extra, list(originals), sources, "is not in the original")
        self._refuse(self._problems + gaps)
        root = map_tensors(self._like.root, lambda path, tensor: new[tensor])
        return cast_floats(root, self._dtype, self._allow)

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
        if not self._fits(tensor.shape, before.shape):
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
