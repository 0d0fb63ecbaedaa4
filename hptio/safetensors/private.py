from collections.abc import Callable
from types import ModuleType
from typing import Any


def private_names_of(library: ModuleType) -> Callable[[str], Any]:
    """A module's `__getattr__` that gives the library's private helpers, which programs import."""

    def private_name(name: str) -> Any:
        if name.startswith("__") or not name.startswith("_"):
            raise AttributeError(f"module 'hptio.{library.__name__}' has no attribute {name!r}")
        return getattr(library, name)

    return private_name
