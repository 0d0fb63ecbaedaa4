"""Text for people. Whatever came from a file goes through `printable`."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hptio.cli.outline import outline
from hptio.runtime.text import printable

if TYPE_CHECKING:
    from hptio.commands.diff import Difference
    from hptio.commands.tune import Tuned
    from hptio.commands.verify import Verified
    from hptio.output.output import Written

_BARS = " ▁▂▃▄▅▆▇█"
# Behind a pipe there is no width, and one long name would pad every row.
_WIDEST_NAME = 200
# Metadata may hold a whole vocabulary.
_WIDEST_METADATA = 200


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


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
    line = f"OK: {count(result.tensors, 'tensor')}, {size(result.nbytes)} {speed}"
    parts = result.components or {"": result}
    lines = [
        *(f"{path}: {count(each.tensors, 'tensor')}" for path, each in result.components.items()),
        *(f"{path}: no checkpoint, so not checked" for path in result.skipped),
        line,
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


def _short(number: float) -> str:
    for unit in ("", "k", "M", "B"):
        if number < 999.95:
            return f"{number:.1f}{unit}" if unit else str(number)
        number /= 1000
    return f"{number:.1f}T"


def _shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def table(rows: list[list[str]], width: int) -> Iterator[str]:
    """The first cell is a name, which gets a line to itself if it is too long."""
    rows = [[printable(name), *cells] for name, *cells in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    room = width - sum(widths[1:]) - 2 * len(widths[1:])
    name_width = max(4, min(widths[0], room, _WIDEST_NAME))
    for name, *cells in rows:
        if len(name) > name_width:
            yield name
            name = ""
        padded = (cell.rjust(w) for cell, w in zip(cells, widths[1:], strict=True))
        if line := "  ".join([name.ljust(name_width), *padded]).rstrip():
            yield line


def _size_rows(tensors: list[dict[str, Any]]) -> Iterator[list[str]]:
    yield ["name", "dtype", "shape", "params", "size", "stored"]
    for label, group, is_leaf in outline(tensors, fold=True):
        kind = [group[0]["dtype"], _shape(group[0]["shape"])] if is_leaf else ["", ""]
        own = [tensor for tensor in group if tensor["tied_to"] is None]
        nbytes, stored = (sum(tensor[key] for tensor in own) for key in ("nbytes", "stored_bytes"))
        parameters = sum(math.prod(tensor["shape"]) for tensor in own)
        sizes = [_short(parameters), size(nbytes), _share(stored, nbytes)]
        yield [label, *kind, *(sizes if own else ["", "", "tied"])]


def _statistics_rows(tensors: list[dict[str, Any]]) -> Iterator[list[str]]:
    figures = ["min", "max", "mean", "std"]
    # These columns take room, and most checkpoints have nothing to show in them.
    counts = [k for k in ("nan", "inf") if any(t["stats"] and t["stats"][k] for t in tensors)]
    yield ["name", *figures, *counts, "histogram"]
    for label, group, is_leaf in outline(tensors, fold=False):
        if is_leaf and (stats := group[0]["stats"]):
            tallest = max(stats["histogram"], default=1)
            bars = "".join(_BARS[math.ceil(8 * each / tallest)] for each in stats["histogram"])
            cells = [_figure(stats[key]) for key in figures]
            yield [label, *cells, *(_short(stats[key]) for key in counts), bars]
        else:
            yield [label, *[""] * (len(figures) + len(counts) + 1)]


def _clipped(text: str, width: int) -> str:
    text = printable(text[: width + 1])
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _overview(components: dict[str, dict[str, Any]], width: int) -> Iterator[str]:
    rows = [["file", "format", "tensors", "params", "size", "stored"]]
    for path, each in components.items():
        counts = [f"{len(each['tensors']):,}", _short(each["parameters"]), size(each["nbytes"])]
        rows.append([path, each["format"], *counts, _share(each["stored_bytes"], each["nbytes"])])
    return table(rows, width)


def info(summary: dict[str, Any], width: int) -> str:
    if not (components := summary.get("components")):
        return _checkpoint_info(summary, width)
    parts = [
        f"{printable(path)}\n{_checkpoint_info(each, width)}" for path, each in components.items()
    ]
    return "\n\n".join([*parts, "\n".join(_overview(components, width))])


def _checkpoint_info(summary: dict[str, Any], width: int) -> str:
    tensors, raw, stored = summary["tensors"], summary["nbytes"], summary["stored_bytes"]
    counts = f"{count(len(tensors), 'tensor')}, {count(summary['parameters'], 'parameter')}"
    dtypes = ", ".join(f"{_short(number)} {dtype}" for dtype, number in summary["dtypes"].items())
    metadata = (f"{key} = {value}" for key, value in summary["metadata"].items())
    lines = [
        f"{summary['format']}: {counts}",
        f"{size(raw)} raw, {size(stored)} stored ({_share(stored, raw)})",
        *([_clipped(f"a delta over {summary['base']}", width)] if summary["base"] else []),
        *(_clipped(f"shares tensors with {each}", width) for each in summary["needs"]),
        *textwrap.wrap(dtypes, width),
        *(_clipped(each, min(width, _WIDEST_METADATA)) for each in metadata),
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
