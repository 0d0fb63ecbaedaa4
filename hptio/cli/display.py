"""Text for people. Whatever came from a file goes through `printable`."""

import re
from collections.abc import Iterator
from typing import Any

from hptio.tools.output import Written
from hptio.tools.verify import Verified


def printable(text: str) -> str:
    """With control and formatting characters spelled out, so that no terminal acts on them."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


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
    if not result.checksums:
        line += f"\n{result.format} has no checksums, so only the structure was checked."
    return line


def _folded(tensors: list[dict[str, Any]]) -> dict[tuple[Any, ...], list[dict[str, Any]]]:
    """Tensors that differ only in the first number in their names, together."""
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for tensor in tensors:
        before, number, after = (
            *re.split(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])", tensor["name"], maxsplit=1),
            "",
            "",
        )[:3]
        key = (
            before,
            bool(number),
            after,
            tensor["dtype"],
            tensor["shape"],
            tensor["algo"],
            tensor["tied_to"],
        )
        groups.setdefault(key, []).append(tensor | {"number": number})
    return groups


def _rows(tensors: list[dict[str, Any]]) -> Iterator[list[str]]:
    yield ["name", "dtype", "shape", "size", "stored"]
    for (before, _, after, dtype, shape, _, tied_to), group in _folded(tensors).items():
        numbers = group[0]["number"]
        if numbers and len(group) > 1:
            ordered = sorted(int(tensor["number"]) for tensor in group)
            is_run = ordered == list(range(ordered[0], ordered[0] + len(ordered)))
            numbers = (
                f"{{{ordered[0]}..{ordered[-1]}}}"
                if is_run
                else f"{{{','.join(map(str, ordered))}}}"
            )
        nbytes, stored = (
            sum(tensor[key] for tensor in group) for key in ("nbytes", "stored_bytes")
        )
        shown = "x".join(map(str, shape)) or "scalar"
        yield [
            printable(before + numbers + after),
            dtype,
            shown,
            size(nbytes),
            _share(stored, nbytes) if tied_to is None else "tied",
        ]


def info(summary: dict[str, Any], width: int) -> str:
    tensors, raw, stored = summary["tensors"], summary["nbytes"], summary["stored_bytes"]
    counts = f"{count(len(tensors), 'tensor')}, {count(summary['parameters'], 'parameter')}"
    lines = [
        f"{summary['format']}: {counts}",
        f"{size(raw)} raw, {size(stored)} stored ({_share(stored, raw)})",
        *(f"{printable(key)} = {printable(value)}" for key, value in summary["metadata"].items()),
        "",
    ]
    rows = list(_rows(tensors))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    name_width = max(12, min(widths[0], width - sum(widths[1:]) - 2 * len(widths[1:])))
    for name, *cells in rows:
        if len(name) > name_width:
            lines.append(name)
            name = ""
        lines.append(
            "  ".join(
                [
                    name.ljust(name_width),
                    *(cell.rjust(w) for cell, w in zip(cells, widths[1:], strict=True)),
                ]
            )
        )
    return "\n".join(lines)
