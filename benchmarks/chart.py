"""Size beside load and save speed, as an SVG whose colours suit light and dark pages alike."""

from html import escape
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from benchmarks.speed import Result

#: Each row's label, and its contenders, of which the fastest is shown.
ROWS = {
    "hptio": ["hptio"],
    "hptio, level 9": ["hptio, level 9"],
    "safetensors": ["safetensors, mapped and cloned", "safetensors, pread"],
    "torch.save": ["torch.save"],
    "tensorizer": ["tensorizer"],
    "ZipNN": ["ZipNN, in memory"],
    "lmz": ["lmz, file to file"],
    "zstd -3": ["zstd -3, in memory"],
    "raw bytes, no format": ["raw bytes"],
}
HEADINGS = {
    "size": "Size, % (less is better)",
    "load": "Load, GB/s",
    "save": "Save, GB/s",
}
OURS, GREY = "#2f81f7", "#768390"
LEFT, TOP, COLUMN, BAR, ROW = 156, 34, 210, 156, 24


def _text(x: float, y: float, text: str, style: str) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def draw(caption: str, results: dict[str, "Result"]) -> str:
    values = {
        label: {kind: max(getattr(results[name], kind) or 0 for name in names) for kind in HEADINGS}
        for label, names in ROWS.items()
    }
    # Loads and saves share one scale.
    fastest = max(max(row["load"], row["save"]) for row in values.values())
    parts = [
        _text(LEFT + COLUMN * column, TOP - 14, heading, 'font-weight="bold"')
        for column, heading in enumerate(HEADINGS.values())
    ]
    for number, (label, row) in enumerate(values.items()):
        y, is_ours = TOP + ROW * number, label.startswith("hptio")
        style = f'fill="{OURS}" font-weight="bold"' if is_ours else f'fill="{GREY}"'
        paint = f'fill="{OURS}"' if is_ours else f'fill="{GREY}" fill-opacity="0.55"'
        parts.append(_text(LEFT - 12, y + 12, label, f'{style} text-anchor="end"'))
        for column, (kind, value) in enumerate(row.items()):
            x, length = LEFT + COLUMN * column, BAR * value / (100 if kind == "size" else fastest)
            parts.append(f'<rect x="{x}" y="{y}" width="{length:.1f}" height="15" {paint}/>')
            parts.append(_text(x + length + 6, y + 12, f"{value:.1f}", style))
    width, height = LEFT + COLUMN * len(HEADINGS), TOP + ROW * len(ROWS) + 24
    parts.append(_text(LEFT, height - 8, caption, 'font-size="12"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" '
        f'font-size="13" fill="{GREY}">'
    )
    return "\n".join([opening, f"<title>{escape(caption)}</title>", *parts, "</svg>\n"])
