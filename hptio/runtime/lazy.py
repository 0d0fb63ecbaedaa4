"""Modules that are imported when first used, so that reading a header does not wait for them."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = ["lazy_module", "np"]


def lazy_module(name: str) -> Any:
    """Stand in for a module. After its first use, a name is found as quickly as in the real one."""

    def find(attribute: str) -> Any:
        value = vars(module)[attribute] = getattr(importlib.import_module(name), attribute)
        return value

    module = ModuleType(name)
    vars(module)["__getattr__"] = find
    return module


if TYPE_CHECKING:
    import numpy as np
else:
    np = lazy_module("numpy")
