"""`match`: the rules between two checkpoints of the same weights, and a report on them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from hptio.errors import Allow, format_list, parse_allow, refuse_unless, warn
from hptio.folders.options import LoadOptions
from hptio.mapping.content.matching import Match, find_match
from hptio.mapping.remap import Remap
from hptio.relatives.derivations import layer_pattern
from hptio.relatives.exact import CONSTANT
from hptio.runtime.workers import Workers
from hptio.schema.sources import open_source
from hptio.storage.folder import Src, StorageOptions

_MAX_LISTED, _MAX_SOURCES = 30, 3


def _section(heading: str, names: Iterable[str], remarks: Mapping[str, str]) -> list[str]:
    """A paragraph with one line for the same tensor of every layer, or nothing if it is empty."""
    by_pattern = defaultdict(list)
    for name in names:
        by_pattern[layer_pattern(name)].append(name)
    lines = [
        repr(first)
        + (f" and {len(rest):,} more like it" if rest else "")
        + (f": {remarks[first]}" if first in remarks else "")
        for first, *rest in by_pattern.values()
    ]
    if more := sum(map(len, list(by_pattern.values())[_MAX_LISTED:])):
        lines[_MAX_LISTED:] = [f"and {more:,} more"]
    return [format_list(heading, lines)] if lines else []


def _first_few(names: list[str]) -> str:
    more = len(names) - _MAX_SOURCES
    return ", ".join(map(repr, names[:_MAX_SOURCES])) + (f" and {more:,} more" if more > 0 else "")


def gaps(found: Match) -> list[str]:
    """The tensors of `b` that have no rule, in paragraphs."""
    ambiguous = {name: f"equals {_first_few(sources)}" for name, sources in found.ambiguous.items()}
    return [
        *_section("In B, and not found in A", found.unexplained, found.unexplained),
        *_section("In B, and neither values nor names tell its source", ambiguous, ambiguous),
    ]


def remarks(found: Match) -> list[str]:
    """What there is to know about the rules that were found, in paragraphs."""
    chosen = {name: f"from {_first_few(sources)}" for name, sources in found.chosen_by_name.items()}
    roundings = [f"{cast}: {count:,} tensors" for cast, count in found.roundings.items()]
    paragraphs = [
        *_section("Chosen by name, since the values cannot tell; check these", chosen, chosen),
        *_section("In A, and unused", found.unused, {}),
        *_section("In A, and only partly used", found.partly_used, {}),
    ]
    if roundings:
        paragraphs.append(format_list("A is rounded, and equals B only once B is cast", roundings))
    if found.doubts:
        paragraphs.append(format_list("For other sizes of the model, check", found.doubts))
    return paragraphs


def remedy(found: Match) -> str:
    """What to do about the tensors that have no rule."""
    if found.unexplained and found.proved + len(found.ambiguous) == 0:
        return "Check that both hold the very same weights"
    if found.ambiguous or any(CONSTANT in why for why in found.unexplained.values()):
        return (
            "Fill every tensor with random values before converting, or write these rules by hand"
        )
    return "Write these rules by hand"


def compare(
    a: Src | Mapping[Any, Any],
    b: Src | Mapping[Any, Any],
    *,
    allow: Allow = (),
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> Match:
    """All that `match` finds, with nothing refused for want of a rule."""
    options = LoadOptions(allow=parse_allow(allow), storage_options=storage_options)
    with Workers(threads) as workers, open_source(a, options) as x, open_source(b, options) as y:
        x.refuse_omitted(allow)
        y.refuse_omitted(allow)
        return find_match(x, y, workers)


def match(
    a: Src | Mapping[Any, Any],
    b: Src | Mapping[Any, Any],
    *,
    allow: Allow = (),
    threads: int | None = None,
    storage_options: StorageOptions = None,
) -> Remap:
    """Find the rules that turn `a` into `b`, from the values of two copies of the same weights.

    It finds renamed, cast, permuted, fused, split and stacked tensors, and checks every rule bit
    for bit. Layers become placeholders, and sizes become keys of the `config.json` beside `a`.
    A warning lists the tensors of `a` that the rules ignore, and each choice among equal tensors.

    Args:
        a: What `load` takes, or a dict of tensors.
        b: The same.
        allow: "unmatched" returns the rules that were found, though some tensors of `b` have none.
            "drop" goes on without weights that cannot be read. May be a list.
        threads: How many to use. By default one for each core.
        storage_options: For the file system of a URL.

    Returns:
        The rules, for `remap=`. They change no dtype: `dtype=` does that.

    Raises:
        SchemaError: If a tensor of `b` is not in `a`, or could be any of several there.
        FormatError: If either is no checkpoint that this release reads.
        CorruptError: If either is damaged.

    Example:
        >>> w = np.arange(12.0).reshape(2, 2, 3)
        >>> a = {"h.0.weight": w[0], "h.1.weight": w[1]}
        >>> hptio.match(a, {"layers.0.kernel": w[0].T, "layers.1.kernel": w[1].T}).rules
        {'layers.{i}.kernel': Map(name='h.{i}.weight', rearrange='a b -> b a')}
    """
    found = compare(a, b, allow=allow, threads=threads, storage_options=storage_options)
    if not found.is_complete:
        refuse_unless("unmatched", allow, "\n".join(gaps(found) + remarks(found)), remedy(found))
    elif paragraphs := remarks(found):
        warn("\n".join(paragraphs))
    return found.remap
