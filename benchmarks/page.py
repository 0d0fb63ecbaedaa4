"""The parts of docs/reference/performance.md that a run writes: each lies between two comments."""

import platform
import re
import textwrap
from importlib.metadata import distributions
from pathlib import Path

from hptio import _core
from hptio.runtime.machine import usable_cpus

PAGE = Path(__file__).parent.parent / "docs/reference/performance.md"
CHART = PAGE.with_suffix(".svg")
PEERS = [
    "safetensors",
    "torch",
    "zipnn",
    "lmzip",
    "tensorizer",
    "zstandard",
    "runai-model-streamer",
    "fastsafetensors",
]


def machine() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = (f"{name} {each.version}" for name in PEERS for each in distributions(name=name))
    peers = textwrap.fill(", ".join(dict.fromkeys(found)), 110, break_on_hyphens=False)
    return (
        f"Measured on {usable_cpus()} cores of {(names or [platform.machine()])[0]} "
        f"({_core.active_isa()}), with Python {platform.python_version()},\n{peers}."
    )


def replaced(page: str, part: str, text: str) -> str:
    opening, closing = f"<!-- {part} -->\n", f"<!-- /{part} -->"
    return f"{page[: page.index(opening)]}{opening}\n{text}\n\n{page[page.index(closing) :]}"
