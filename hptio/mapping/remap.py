"""`Remap`: rules for a whole checkpoint, their JSON file, and the checkpoint that they give."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeAlias

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.computed import glob_matcher
from hptio.checkpoint.tree import Node, dotted
from hptio.errors import FormatError, SchemaError, format_list
from hptio.mapping.config import LazyConfig
from hptio.mapping.map import Map, as_map
from hptio.mapping.names import NameIndex, fill_placeholders, missing_lines, placeholders
from hptio.mapping.slices import format_index, parse_index
from hptio.mapping.steps import Findings, Forward, Step, step_for
from hptio.runtime import limits
from hptio.schema import modules
from hptio.schema.encode import as_tree
from hptio.schema.records import is_tensor, named_leaves
from hptio.schema.sources import read_config
from hptio.schema.values import MismatchError
from hptio.storage.publish.file import publish
from hptio.tensor.frameworks import framework_of

_VERSION = 1


class Remap:
    """Rules that give a checkpoint other names and layouts, and that `export` runs backwards.

    Args:
        rules: For each wanted name, the source's name or a `Map`. A placeholder such as `{i}`
            stands for one segment, or a part of one, and has the same value on both sides.
        ignore: Globs for the source's tensors that are not wanted. An export copies them back.
        keep_others: Whether a tensor that no rule uses keeps its name. Otherwise it is an error.

    Raises:
        TypeError: For a rule that is neither a name nor a `Map`.
        ValueError: For a rule whose two sides differ in their placeholders.

    Example:
        >>> hptio.save({"h.0.w": np.zeros((2, 3)), "h.1.w": np.ones((2, 3))}, "net.safetensors")
        >>> rules = hptio.Remap({"layers.{i}.kernel": hptio.Map("h.{i}.w", rearrange="o i -> i o")})
        >>> hptio.load("net.safetensors", remap=rules)["layers.1.kernel"].shape
        (3, 2)
    """

    def __init__(
        self,
        rules: Mapping[str, str | Map],
        *,
        ignore: str | Iterable[str] = (),
        keep_others: bool = False,
    ) -> None:
        if not isinstance(rules, Mapping):
            raise TypeError(f"rules must be a dict by wanted name, not a {type(rules).__name__}")
        self.rules = dict(rules)
        self.ignore = (ignore,) if isinstance(ignore, str) else tuple(ignore)
        self.keep_others = keep_others
        if not all(isinstance(glob, str) for glob in self.ignore):
            raise TypeError(f"ignore must be a list of globs, not {ignore!r}")
        if not isinstance(keep_others, bool):
            raise TypeError(f"keep_others must be True or False, not {keep_others!r}")
        for name, rule in self.rules.items():
            _check_rule(name, rule)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rules as JSON.

        Raises:
            SchemaError: If a rule has a function, since the file holds no code.
        """
        with publish(path, durable=True) as sink:
            sink.write(self.to_json().encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read what `save` wrote. Nothing in it is run.

        Raises:
            FormatError: If the file is not JSON, or holds no such rules.
        """
        try:
            fields = json.loads(
                Path(path).read_bytes(), object_pairs_hook=_checked_object, parse_float=_number
            )
            if not isinstance(fields, dict) or not isinstance(fields.get("rules"), dict):
                raise ValueError('expected an object with "rules"')
            if (version := fields.pop("version", _VERSION)) != _VERSION:
                raise ValueError(
                    f"expected version {_VERSION}, not {version!r}; if newer, upgrade hptio"
                )
            _check_keys(fields, ["rules", "ignore", "keep_others"])
            if not isinstance(fields.get("ignore", []), list | str):
                raise ValueError('expected a list of globs as "ignore"')
            rules = {name: _named_rule(name, rule) for name, rule in fields.pop("rules").items()}
            return cls(rules, **fields)
        except (ValueError, TypeError, RecursionError) as error:
            raise FormatError(f"{os.fspath(path)} is not a file of rules: {error}") from None

    def to_json(self) -> str:
        """The text of its file, with a line for each rule, or for each part of a long one."""
        lines = []
        for name, rule in self.rules.items():
            fields = _as_json(as_map(rule), name)
            line = f"    {json.dumps(name)}: {json.dumps(fields)}"
            if len(line) > 100 and isinstance(fields, dict) and "concat" in fields:
                parts = ",\n".join(f"      {json.dumps(each)}" for each in fields["concat"])
                line = line.replace(json.dumps(fields["concat"]), f"[\n{parts}\n    ]", 1)
            lines.append(line)
        fields = {"version": _VERSION, "ignore": self.ignore, "keep_others": self.keep_others}
        head = "".join(
            f'  "{key}": {json.dumps(value)},\n' for key, value in fields.items() if value
        )
        return "{\n" + head + '  "rules": {\n' + ",\n".join(lines) + "\n  }\n}\n"

    def __repr__(self) -> str:
        return f"Remap({self.rules!r}, ignore={self.ignore!r}, keep_others={self.keep_others})"


Rules: TypeAlias = Remap | str | os.PathLike[str]


def as_remap(remap: Rules) -> Remap:
    """Convert a `remap=` argument, which may be the path of a file."""
    if isinstance(remap, str | os.PathLike):
        return Remap.load(remap)
    if not isinstance(remap, Remap):
        raise TypeError(f"remap takes a Remap or the path of one, not a {type(remap).__name__}")
    return remap


def _unstacked_placeholders(rule: Map) -> list[set[str]]:
    """For each name in a map, the placeholders that are not stacked over."""
    if rule.concat:
        found = [each for part in rule.concat for each in _unstacked_placeholders(part)]
    else:
        found = [set(placeholders(name)) for name in rule.names()]
    return [each - {rule.stack} for each in found]


def _stacked(rule: Map) -> set[str | None]:
    """The placeholders that a map or any of its parts stacks over."""
    return {rule.stack}.union(*map(_stacked, rule.concat or ()))


def _check_rule(name: str, rule: str | Map) -> None:
    """Raise unless the wanted name and its source have the same placeholders."""
    if not (isinstance(name, str) and isinstance(rule, str | Map)):
        raise TypeError(f"a rule maps a name to a name or a Map, not {name!r} to {rule!r}")
    rule, wanted = as_map(rule), set(placeholders(name))
    rule.check_names_tensors(f"the rule for {name!r}")
    found = _unstacked_placeholders(rule)
    if stacked := wanted & _stacked(rule):
        raise ValueError(f"{name!r} cannot have {{{stacked.pop()}}}, which its rule stacks")
    if extra := set().union(*found) - wanted:
        key = min(extra)
        raise ValueError(f"{name!r} lacks its source's {{{key}}}; add it, or pass stack={key!r}")
    if wanted not in found:
        raise ValueError(f"{name!r} needs a source with all of its placeholders")


def _as_json(rule: Map, name: str) -> Any:
    fields = rule.options()
    if rule.forward:
        raise SchemaError(f"the rule for {name!r} has a function, which JSON cannot hold")
    if rule.concat:
        fields["concat"] = [_as_json(each, name) for each in rule.concat]
    if rule.select is not None:
        fields["select"] = format_index(rule.select)
    return rule.name if list(fields) == ["name"] else fields


def _number(text: str) -> int | float:
    """Parse a JSON float. Some writers spell 2 as 2.0, so a whole one becomes an int."""
    return int(number) if (number := float(text)).is_integer() else number


def _checked_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a JSON object, refusing repeated keys and nulls."""
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        if value is None:
            raise ValueError(f"{key!r} is null; give it a value, or leave it out")
        fields[key] = value
    return fields


def _check_keys(fields: dict[str, Any], known: list[str]) -> None:
    if unknown := fields.keys() - known:
        raise ValueError(f"{min(unknown)!r} is not one of {', '.join(known)}")


_JSON_KEYS = "name tensor_name concat split part axis stack rearrange sizes transpose select"


def _from_json(fields: Any, depth: int = 0) -> str | Map:
    limits.NESTING.check(depth, "a rule")
    if isinstance(fields, str):
        return fields
    if not isinstance(fields, dict):
        raise ValueError(f"expected a name or an object, found {json.dumps(fields):.80}")
    _check_keys(fields, _JSON_KEYS.split())
    if isinstance(parts := fields.get("concat"), list):
        fields["concat"] = [_from_json(each, depth + 1) for each in parts]
    if "select" in fields:
        fields["select"] = parse_index(str(fields["select"]))
    return Map(**fields)


def _named_rule(name: str, fields: Any) -> str | Map:
    try:
        return _from_json(fields)
    except (TypeError, ValueError) as error:
        raise ValueError(f"in the rule for {name!r}, {error}") from None


class RemapPlan:
    """The lazy tensors that a `Remap` makes of one checkpoint, and all that does not fit."""

    def __init__(self, remap: Remap, forward: Forward) -> None:
        self.forward, self.findings = forward, Findings()
        self.is_ignored = forward.is_ignored = glob_matcher(remap.ignore)
        #: By wanted name. A step that cannot be run has no node.
        self.steps: dict[str, Step] = {}
        self.nodes: dict[str, Node] = {}
        self._first_source: dict[str, str] = {}
        for name, rule in remap.rules.items():
            template = step_for(as_map(rule))
            for values in self._bindings(template, placeholders(name)):
                self._add(fill_placeholders(name, values), template.with_placeholders(values))
        used = set(self.findings.used)
        for name, leaf in forward.names.leaves.items():
            is_kept = remap.keep_others or not isinstance(leaf, StoredTensor)
            if is_kept and not (name in used or self.is_ignored(name)):
                self._add(name, step_for(Map(name)))
        # In the source's order, so that the parts of a fused tensor are read together.
        order = {name: number for number, name in enumerate(forward.names.leaves)}
        names = sorted(self.nodes, key=lambda name: order[self._first_source[name]])
        self.nodes = {name: self.nodes[name] for name in names}

    def _bindings(self, template: Step, keys: list[str]) -> list[dict[str, str]]:
        """The values of the placeholders for which any source exists. The others may be missing."""
        found = {
            tuple(values[key] for key in keys): None
            for name in template.templates()
            if keys and set(keys) <= set(placeholders(name))
            for values in self.forward.names.matches(name)
            if not self.is_ignored(fill_placeholders(name, values))
        }
        return [dict(zip(keys, each, strict=True)) for each in found] or [{}]

    def _add(self, name: str, step: Step) -> None:
        findings = self.findings
        if (other := self.steps.setdefault(name, step)) != step:
            findings.problems.append(f"{name!r} would come both from {other} and from {step}")
        first = len(findings.used)
        try:
            if (node := self.forward.run(step, findings)) is not None:
                self.nodes[name], self._first_source[name] = node, findings.used[first]
        except MismatchError as error:
            findings.problems.append(f"{name!r}, from {error}")

    def misfits(self) -> list[str]:
        """A problem for each rule that cannot be run."""
        findings, real = self.findings, self.forward.names.tensor_names()
        return missing_lines(findings.missing, real, set(findings.used)) + findings.problems

    def unused(self) -> list[str]:
        """A problem for each tensor that would be lost. One that is tied to a used one is not."""
        names, taken = self.forward.names, {use.tensor for use in self.findings.uses}
        left = [name for name in names.tensor_names() if names.leaves[name] not in taken]
        return self.findings.unused(left, self.is_ignored)


def plan_remap(remap: Remap, root: Node, source: Checkpoint) -> RemapPlan:
    """Apply rules to `root`, which is the tree of `source` or one made from it."""
    return RemapPlan(remap, Forward(NameIndex(root), LazyConfig(partial(read_config, source))))


def checked_tree(
    plan: RemapPlan, source: Checkpoint, more_problems: Iterable[str] = ()
) -> dict[str, Node]:
    """Return the plan's tensors by name. Raises one `SchemaError` for all that does not fit."""
    if problems := [*plan.misfits(), *plan.unused(), *more_problems]:
        raise SchemaError(format_list(f"{source.name} does not fit the rules", problems))
    return plan.nodes


def remap_checkpoint(
    source: Checkpoint,
    remap: Rules,
    target: Any = None,
    *,
    needs_all: bool = True,
    takes_all: bool = True,
) -> Checkpoint:
    """Apply rules to a checkpoint lazily. Closing the result closes the source.

    Args:
        target: A module or a template that the result must fit.
        needs_all: Whether each tensor of the target must have a rule.
        takes_all: Whether each rule must have a tensor in the target.

    Raises:
        SchemaError: For all that does not fit the rules or the target.
    """
    plan = plan_remap(as_remap(remap), source.root, source)
    leaves = dict(named_leaves(target))
    if any(map(is_tensor, leaves.values())):
        given = checked_tree(plan, source, _target_problems(plan, leaves, needs_all, takes_all))
        root = as_tree(_random_states(leaves))
        for name, node in given.items():
            if isinstance(node, StoredTensor) or name in leaves:
                root[name] = node
    else:
        root = checked_tree(plan, source)

    def close() -> None:
        plan.forward.cache.clear()
        source.close()

    result = source.with_root(root)
    result.is_flat, result.on_close = True, close
    result.omitted = {
        at: why for at, why in source.omitted.items() if not plan.is_ignored(dotted(at))
    }
    return result


def _random_states(leaves: dict[str, Any]) -> dict[str, Any]:
    """An NNX target's keys for dropout, which it keeps unless the rules give others."""
    return {
        name: modules.unbox(leaf)
        for name, leaf in leaves.items()
        if modules.is_random_state(leaf) and framework_of(type(modules.unbox(leaf)))
    }


def _target_problems(
    plan: RemapPlan, leaves: dict[str, Any], needs_all: bool, takes_all: bool
) -> list[str]:
    """Compare the results of the rules with the leaves of a target, in the terms of the rules."""
    wanted = {name: leaf for name, leaf in leaves.items() if is_tensor(leaf)}
    given = {name: node for name, node in plan.nodes.items() if isinstance(node, StoredTensor)}
    lines = [
        f"{name!r} has the shape {tuple(wanted[name].shape)} in the target, "
        f"but {node.shape} from {plan.steps[name]}"
        for name, node in given.items()
        if name in wanted and tuple(wanted[name].shape) != node.shape
    ]
    if needs_all:
        # Any one of a tied tensor's names will do.
        filled = {id(wanted[name]) for name in wanted.keys() & plan.steps.keys()}
        lacking = [name for name, leaf in wanted.items() if id(leaf) not in filled]
        lines += missing_lines(lacking, list(given), wanted, "is in the target, but has no rule")
    if takes_all:
        extra = [name for name in given if name not in leaves]
        lines += missing_lines(extra, list(wanted), given, "has a rule, but is not in the target")
    return lines
