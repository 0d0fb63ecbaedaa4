"""Searches a checkpoint's dotted names, fills placeholders, and suggests names for missing ones."""

import re
from bisect import bisect_left
from collections.abc import Container, Iterable, Mapping, Sequence
from difflib import SequenceMatcher
from functools import lru_cache
from heapq import nsmallest

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, dotted, index_by_name, leaves
from hptio.errors import SchemaError

# Comparing every missing name with every real one is quadratic, so suggestions stop here.
_MOST_COMPARISONS = 1_000_000
_MOST_SUGGESTIONS = 1000
_MOST_PREFIXES = 64
_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}", re.ASCII)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def placeholders(template: str) -> list[str]:
    """The distinct placeholders of a name: "layers.{i}.weight" has "i"."""
    return list(dict.fromkeys(_PLACEHOLDER.findall(template)))


def fill_placeholders(template: str, values: Mapping[str, str]) -> str:
    """Replace the placeholders that have a value, and leave the others."""
    return _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), template)


@lru_cache(1024)
def _template_regex(template: str) -> re.Pattern[str]:
    """The regular expression for the names that a template stands for."""
    parts, seen = _PLACEHOLDER.split(template), set()
    text = re.escape(parts[0])
    for key, literal in zip(parts[1::2], parts[2::2], strict=True):
        text += (f"(?P={key})" if key in seen else f"(?P<{key}>[^.]+)") + re.escape(literal)
        seen.add(key)
    return re.compile(text)


class NameIndex:
    """The leaves of a tree by dotted name, sorted so that a prefix is quickly found."""

    def __init__(self, root: Node) -> None:
        named = index_by_name([pair for pair in leaves(root) if pair[1] is not None])
        self._ambiguous = {dotted(key) for key in named if isinstance(key, tuple)}
        #: Tensors, and plain values where the format has them.
        self.leaves = {k if isinstance(k, str) else dotted(k): leaf for k, leaf in named.items()}
        self._sorted = sorted(self.leaves)
        #: The names at the top that hold None or an empty container, which no default may replace.
        top = root.items() if isinstance(root, dict) else ()
        self.empty = {name: node for name, node in top if node is None or node in ([], (), {})}

    def __getitem__(self, name: str) -> Node:
        if name in self._ambiguous:
            raise SchemaError(f"several entries are named {name!r}; load the checkpoint as a tree")
        return self.leaves[name]

    def tensor_names(self) -> list[str]:
        return [name for name, leaf in self.leaves.items() if isinstance(leaf, StoredTensor)]

    def _span(self, prefix: str) -> slice:
        """Where the names under a prefix lie among the sorted ones."""
        if not prefix:
            return slice(0, len(self._sorted))
        # "/" is the character after ".".
        return slice(
            bisect_left(self._sorted, prefix + "."), bisect_left(self._sorted, prefix + "/")
        )

    def has(self, name: str) -> bool:
        """Whether it is a name or the prefix of one."""
        span = self._span(name)
        return name in self.leaves or bool(span.start < span.stop)

    def below(self, prefix: str) -> list[str]:
        """The rest of each name that starts with this prefix."""
        skip = len(prefix) + bool(prefix)
        return [name[skip:] for name in self._sorted[self._span(prefix)]]

    def matches(self, template: str) -> list[dict[str, str]]:
        """For each name that fits a template, the values of the placeholders."""
        prefix = _PLACEHOLDER.split(template)[0].rpartition(".")[0]
        found = map(_template_regex(template).fullmatch, self._sorted[self._span(prefix)])
        return [match.groupdict() for match in found if match]

    def segments(self, prefix: str) -> list[str]:
        """The distinct segments that follow a prefix."""
        return list(dict.fromkeys(rest.partition(".")[0] for rest in self.below(prefix)))


def _nearest(missing: Sequence[str], real: Sequence[str]) -> dict[str, str]:
    """For each missing name, find the real one that looks most alike."""
    segments = {name: frozenset(name.split(".")) for name in real}

    def closest(name: str) -> str:
        wanted = frozenset(name.split("."))
        shortlist = nsmallest(12, real, lambda other: len(wanted ^ segments[other]))
        return max(
            shortlist, key=lambda other: SequenceMatcher(None, name[:200], other[:200]).ratio()
        )

    most = min(_MOST_SUGGESTIONS, _MOST_COMPARISONS // len(real) + 1) if real else 0
    return {name: closest(name) for name in missing[:most]}


def missing_lines(
    missing: Iterable[str], real: Sequence[str], used: Container[str], verdict: str = "is missing"
) -> list[str]:
    """A line of an error for each missing name, with the nearest real one, unused ones first."""
    names = list(dict.fromkeys(missing))
    alike = _nearest(names, sorted(real, key=used.__contains__)) if names else {}
    return [
        f"{name!r} {verdict}" + (f"; the nearest is {alike[name]!r}" if name in alike else "")
        for name in names
    ]


def prefix_fix(missing: Sequence[str], real: Sequence[str]) -> tuple[str, str] | None:
    """Find an old and a new prefix whose exchange turns every missing name into a real one.

    Each is empty, or ends in a dot.
    """
    existing, segments = set(real), missing[0].split(".")
    for cut in range(len(segments)):
        old, rest = "".join(f"{segment}." for segment in segments[:cut]), ".".join(segments[cut:])
        if not all(name.startswith(old) for name in missing):
            break
        prefixes = [
            name.removesuffix(rest) for name in real if name == rest or name.endswith(f".{rest}")
        ]
        for new in prefixes[:_MOST_PREFIXES]:
            if all(new + name.removeprefix(old) in existing for name in missing):
                return old, new
    return None
