import importlib
from functools import cache
from typing import Any


@cache
def require(module: str, extra: str) -> Any:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this needs {module}: install hptio with its [{extra}] extra", name=module
        ) from error
