"""Imports that wait until they are needed: slow modules and optional dependencies."""

import importlib
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["lazy_module", "np", "require"]


@cache
def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module}: install hptio with its [{extra}] extra", name=module
        ) from error


def lazy_module(name: str) -> Any:
    """A proxy that imports the module at first use. Later look-ups cost no more than usual."""

    def find(attribute: str) -> Any:
        value = vars(module)[attribute] = getattr(importlib.import_module(name), attribute)
        return value

    module = ModuleType(name)
    vars(module)["__getattr__"] = find
    return module


# Importing NumPy takes longer than reading a header does.
if TYPE_CHECKING:
    import numpy as np
else:
    np = lazy_module("numpy")
