"""Writes docs/reference/benchmarks.md, in which each suite's part lies between two comments.

A run replaces only the parts of its own suites, so the tables from the GPU's machine stay.
"""

import inspect
import platform
import re
import textwrap
from collections.abc import Callable, Iterable
from importlib.metadata import distributions
from pathlib import Path

from hptio.runtime import _core
from hptio.runtime.machine import usable_cpus

PAGE = Path(__file__).parent.parent / "docs/reference/benchmarks.md"
CHART = PAGE.with_name("performance.svg")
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


def section(suite: str, report: Callable, tables: Iterable[str]) -> str:
    """Join a suite's name, its notes on method (the docstring of `report`) and its tables."""
    return "\n\n".join([f"## {suite}", inspect.cleandoc(report.__doc__), *tables])


def replaced(page: str, part: str, text: str) -> str:
    opening, closing = f"<!-- {part} -->\n", f"<!-- /{part} -->"
    return f"{page[: page.index(opening)]}{opening}\n{text}\n\n{page[page.index(closing) :]}"
