"""Turns the commands' results into text. Whatever came from a file goes through `printable`."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from hptio.runtime.terminal import printable

if TYPE_CHECKING:
    from hptio.commands.diff import Difference
    from hptio.commands.tune import Tuned
    from hptio.commands.verify import Verified
    from hptio.output.output import Written
    from hptio.packing.rewriting import Report

#: One tensor, as `summarise` describes it.
_TensorInfo: TypeAlias = dict[str, Any]

_BARS = " ▁▂▃▄▅▆▇█"
# Behind a pipe there is no width, and one long name would pad every row.
_MAX_NAME_WIDTH = 200
# Metadata may hold a whole vocabulary.
_MAX_METADATA_WIDTH = 200
_LAYER_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_MAX_OUTLINE_DEPTH = 32


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def savings(before: int, after: int) -> list[str]:
    """The cells "before", "after" and "saved" of a table."""
    return [size(before), size(after), f"{1 - after / before:.1%}" if before > after else "-"]


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def _speed(nbytes: int, seconds: float) -> str:
    return f"in {seconds:.2f} s, {size(nbytes / seconds)}/s"


def written(result: Written) -> str:
    before, after = result.source_bytes, result.stored_bytes
    sizes = f"{size(before)} -> {size(after)} ({_share(after, before)})"
    return f"{count(result.tensors, 'tensor')}, {sizes} {_speed(result.nbytes, result.seconds)}"


def verified(result: Verified) -> str:
    speed = _speed(result.nbytes, result.seconds)
    total = f"OK: {count(result.tensors, 'tensor')}, {size(result.nbytes)} {speed}"
    parts = result.components or {"": result}
    lines = [
        *(f"{path}: {count(each.tensors, 'tensor')}" for path, each in result.components.items()),
        *(f"{path}: no checkpoint, so not checked" for path in result.skipped),
        total,
        *(
            f"{format} has no checksums, so only the structure was checked."
            for format in sorted({each.format for each in parts.values() if not each.checksums})
        ),
    ]
    return "\n".join(map(printable, lines))


def tuned(result: Tuned) -> str:
    lines = [result.cpu]
    for each in result.outcomes:
        gain = f"{each.gain:.2f} times as fast as {each.default}"
        verdict = "the default" if each.winner == each.default else gain
        lines.append(f"{each.key} -> {each.winner} ({verdict})")
    return "\n".join([*lines, f"Kept in {result.cache}"])


def _short_number(number: float) -> str:
    for unit in ("", "k", "M", "B"):
        if number < 999.95:
            return f"{number:.1f}{unit}" if unit else str(number)
        number /= 1000
    return f"{number:.1f}T"


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def table(rows: list[list[str]], width: int, notes: Sequence[str] = ()) -> Iterator[str]:
    """Align rows of cells. The first is a name, which gets a line to itself if it is too long.

    `notes` has a text to put after each row, which does not count towards the width.
    """
    rows = [[printable(name), *cells] for name, *cells in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = width - sum(widths[1:]) - 2 * len(widths[1:])
    name_width = max(4, min(widths[0], room, _MAX_NAME_WIDTH))
    for (name, *cells), note in zip(rows, notes or [""] * len(rows), strict=True):
        if len(name) > name_width:
            yield name
            name = ""
        padded = (cell.rjust(w) for cell, w in zip(cells, widths[1:], strict=True))
        if line := "  ".join([name.ljust(name_width), *padded, printable(note)]).rstrip():
            yield line


def packed(report: Report, verb: str, width: int) -> str:
    """What `pack` or `unpack` did. The files that they did not rewrite get one row together."""
    done = [file for file in report.files if file.action == verb]
    others = [file for file in report.files if file.action != verb]
    rows = [["file", "before", "after", "saved"]]
    rows += [[file.path, *savings(file.source_bytes, file.stored_bytes)] for file in done]
    if others:
        nbytes = sum(file.source_bytes for file in others)
        label = f"{count(len(others), 'other file')}, {others[0].action}"
        rows.append([label, *savings(nbytes, nbytes)])
    rows.append(["total", *savings(report.source_bytes, report.stored_bytes)])
    lines = list(table(rows if verb == "packed" else [row[:3] for row in rows], width))
    lines += [printable(f"{f.new_path} needs {', '.join(f.needs)}") for f in done if f.needs]
    files = count(len(done), "file")
    if report.dry_run:
        return "\n".join([*lines, f"Would have {verb} {files}. Nothing was written."])
    return "\n".join([*lines, f"{verb.capitalize()} {files} in {report.seconds:.2f} s."])


@dataclass
class _Branch:
    """A node in the tree of dotted names."""

    tensors: list[_TensorInfo] = field(default_factory=list)
    children: dict[str, _Branch] = field(default_factory=dict)

    def structure(self) -> tuple[Any, ...]:
        """A value that is equal for branches that can be shown as one."""
        own = tuple((t["dtype"], t["shape"], t["tied_to"] is None) for t in self.tensors)
        return own, frozenset((name, child.structure()) for name, child in self.children.items())

    def merge(self, other: _Branch) -> None:
        self.tensors += other.tensors
        for name, child in other.children.items():
            self.children[name].merge(child)

    def all_tensors(self) -> list[_TensorInfo]:
        return self.tensors + [t for child in self.children.values() for t in child.all_tensors()]


class _OutlineLine(NamedTuple):
    """A line of `info`'s tables, with all the tensors that it stands for."""

    label: str
    tensors: list[_TensorInfo]
    is_leaf: bool


def natural_sort_key(name: str) -> list[Any]:
    """A key that sorts `layers.2` before `layers.10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]{1,18})", name))]


def _number_ranges(numbers: list[str]) -> str:
    """Write sorted numbers in the form `{0..3,7}`."""
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(numbers), lambda pair: int(pair[1]) - pair[0])
    )
    text = ",".join(f"{run[0]}..{run[-1]}" if len(run) > 1 else run[0] for run in runs)
    return f"{{{text}}}"


def _children(branch: _Branch, fold: bool) -> list[tuple[str, _Branch]]:
    """The labelled children of a branch. `fold` merges numbered ones of the same structure."""
    groups: dict[Any, list[str]] = {}
    for name in sorted(branch.children, key=natural_sort_key):
        key = branch.children[name].structure() if fold and _LAYER_NUMBER.fullmatch(name) else name
        groups.setdefault(key, []).append(name)
    for first, *others in groups.values():
        for name in others:
            branch.children[first].merge(branch.children.pop(name))
    return [
        (_number_ranges(names) if len(names) > 1 else names[0], branch.children[names[0]])
        for names in groups.values()
    ]


def _outline_lines(
    children: list[tuple[str, _Branch]], indent: str, fold: bool
) -> Iterator[_OutlineLine]:
    for label, branch in children:
        inner = _children(branch, fold)
        while len(inner) == 1 and not branch.tensors:
            label, branch = f"{label}.{inner[0][0]}", inner[0][1]
            inner = _children(branch, fold)
        # Several tensors can have one dotted name, and need not be alike.
        alike: dict[Any, list[_TensorInfo]] = {}
        for tensor in branch.tensors:
            key = (tensor["dtype"], tensor["shape"]) if fold else id(tensor)
            alike.setdefault(key, []).append(tensor)
        yield from (_OutlineLine(indent + label, tensors, True) for tensors in alike.values())
        if inner:
            yield _OutlineLine(
                indent + label, [t for _, each in inner for t in each.all_tensors()], False
            )
            yield from _outline_lines(inner, indent + "  ", fold)


def _outline(tensors: list[_TensorInfo], *, fold: bool) -> Iterator[_OutlineLine]:
    """The tensors' names as an indented tree. With `fold`, repeated layers are shown once."""
    root = _Branch()
    for tensor in tensors:
        branch = root
        for segment in tensor["name"].split(".", _MAX_OUTLINE_DEPTH):
            branch = branch.children.setdefault(segment, _Branch())
        branch.tensors.append(tensor)
    return _outline_lines(_children(root, fold), "", fold)


def _size_rows(tensors: list[_TensorInfo]) -> Iterator[list[str]]:
    yield ["name", "dtype", "shape", "params", "size", "stored"]
    for label, group, is_leaf in _outline(tensors, fold=True):
        kind = [group[0]["dtype"], _shape(group[0]["shape"])] if is_leaf else ["", ""]
        own = [tensor for tensor in group if tensor["tied_to"] is None]
        nbytes, stored = (sum(tensor[key] for tensor in own) for key in ("nbytes", "stored_bytes"))
        parameters = sum(math.prod(tensor["shape"]) for tensor in own)
        sizes = [_short_number(parameters), size(nbytes), _share(stored, nbytes)]
        yield [label, *kind, *(sizes if own else ["", "", "tied"])]


def _statistics_rows(tensors: list[_TensorInfo]) -> Iterator[list[str]]:
    figures = ["min", "max", "mean", "std"]
    # These columns take room, and most checkpoints have nothing to show in them.
    counts = [k for k in ("nan", "inf") if any(t["stats"] and t["stats"][k] for t in tensors)]
    yield ["name", *figures, *counts, "histogram"]
    for label, group, is_leaf in _outline(tensors, fold=False):
        if is_leaf and (stats := group[0]["stats"]):
            tallest = max(stats["histogram"], default=1)
            bars = "".join(_BARS[math.ceil(8 * each / tallest)] for each in stats["histogram"])
            cells = [_figure(stats[key]) for key in figures]
            yield [label, *cells, *(_short_number(stats[key]) for key in counts), bars]
        else:
            yield [label, *[""] * (len(figures) + len(counts) + 1)]


def _clipped(text: str, width: int) -> str:
    text = printable(text[: width + 1])
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _overview(components: dict[str, dict[str, Any]], width: int) -> Iterator[str]:
    rows = [["file", "format", "tensors", "params", "size", "stored"]]
    for path, each in components.items():
        counts = [
            f"{len(each['tensors']):,}",
            _short_number(each["parameters"]),
            size(each["nbytes"]),
        ]
        rows.append([path, each["format"], *counts, _share(each["stored_bytes"], each["nbytes"])])
    return table(rows, width)


def info(summary: dict[str, Any], width: int) -> str:
    """The tables of each checkpoint, and if there are several an overview."""
    if not (components := summary.get("components")):
        return _checkpoint_info(summary, width)
    parts = [
        f"{printable(path)}\n{_checkpoint_info(each, width)}" for path, each in components.items()
    ]
    return "\n\n".join([*parts, "\n".join(_overview(components, width))])


def _checkpoint_info(summary: dict[str, Any], width: int) -> str:
    tensors, raw, stored = summary["tensors"], summary["nbytes"], summary["stored_bytes"]
    counts = f"{count(len(tensors), 'tensor')}, {count(summary['parameters'], 'parameter')}"
    dtypes = ", ".join(
        f"{_short_number(number)} {dtype}" for dtype, number in summary["dtypes"].items()
    )
    metadata = (f"{key} = {value}" for key, value in summary["metadata"].items())
    lines = [
        f"{summary['format']}: {counts}",
        f"{size(raw)} raw, {size(stored)} stored ({_share(stored, raw)})",
        *([_clipped(f"a delta over {summary['base']}", width)] if summary["base"] else []),
        *(_clipped(f"shares tensors with {each}", width) for each in summary["needs"]),
        *textwrap.wrap(dtypes, width),
        *(_clipped(each, min(width, _MAX_METADATA_WIDTH)) for each in metadata),
        "",
        *table(list(_size_rows(tensors)), width),
    ]
    if tensors and "stats" in tensors[0]:
        nan, inf = (
            sum(t["stats"][key] for t in tensors if t["stats"] and t["tied_to"] is None)
            for key in ("nan", "inf")
        )
        lines += ["", *table(list(_statistics_rows(tensors)), width)]
        lines += ["", f"{nan:,} NaN, {inf:,} infinite"]
    return "\n".join(lines)


def planned(result: Written, width: int) -> str:
    """What a dry run would write."""
    rows = [["name", "dtype", "shape", "size", "compress"]]
    for tensor in result.plan or ():
        level = f" {tensor['level']}" * (tensor["algo"] != "none")
        settings = tensor["algo"] + level + " big" * (tensor["endian"] == "big")
        kind = [tensor["dtype"], _shape(tensor["shape"])]
        rows.append([tensor["name"], *kind, size(tensor["nbytes"]), settings])
    total = f"Would write {count(result.tensors, 'tensor')}, {size(result.nbytes)} raw, as:"
    files = (f"  {printable(name)}" for name in result.files)
    return "\n".join([*table(rows, width), "", total, *files])


def difference(result: Difference, width: int) -> str:
    lines = [
        *(f"file only in A: {path}" for path in result.files_only_in_a),
        *(f"file only in B: {path}" for path in result.files_only_in_b),
        *(f"only in A: {name}" for name in result.only_in_a),
        *(f"only in B: {name}" for name in result.only_in_b),
        *(f"shape of {n}: {_shape(a)} -> {_shape(b)}" for n, (a, b) in result.shapes.items()),
        *(f"dtype of {n}: {a} -> {b}" for n, (a, b) in result.dtypes.items()),
        *(f"value of {n}: {a!r:.60} -> {b!r:.60}" for n, (a, b) in result.values.items()),
    ]
    lines = list(map(printable, lines))
    beyond = {name: change for name, change in result.tensors.items() if change.beyond_tolerance}
    if beyond:
        rows = [
            [name, _figure(c.max_error), _figure(c.relative_error), f"{100 * c.share:.3g}%"]
            for name, c in beyond.items()
        ]
        lines += table([["name", "max error", "relative", "changed"], *rows], width)
    verdict = f"{'Same' if result.same else 'Different'}: {count(result.compared, 'tensor')}"
    verdict += " in common" * (not result.same)
    if beyond:
        verdict += f", {len(beyond):,} with other values"
    if tolerated := len(result.tensors) - len(beyond):
        verdict += f", {tolerated:,} changed within the tolerance"
    return "\n".join([*lines, verdict])
