"""Intercepts two of safetensors' public functions, for libraries that have no hook.

Only calls for the files of a temporary folder, which nobody else knows, are redirected. Any other
call goes to the real function. So it does not matter from which thread a library calls.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import safetensors

LIBRARIES = (
    *("safetensors", "transformers", "diffusers", "sentence_transformers", "peft"),
    *("accelerate", "huggingface_hub"),
)


class Interceptor:
    """Replaces a function in the libraries' modules, as long as any folder is redirected."""

    def __init__(self, name: str, position: int) -> None:
        """`position` is that of the argument `filename`."""
        self._name, self._position = name, position
        self.__wrapped__ = getattr(safetensors, name)
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        path = args[self._position] if len(args) > self._position else kwargs.get("filename")
        if isinstance(path, str | os.PathLike):
            for folder, handler in self._handlers.items():
                if os.path.normpath(os.fsdecode(path)).startswith(folder):
                    return handler(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.__wrapped__)  # `safe_open` is a class.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def _swap(self, old: object, new: object, libraries: tuple[str, ...]) -> None:
        """Replace `old` by `new` in the imported modules whose names have these prefixes."""
        for name, module in sys.modules.copy().items():
            if name.startswith(libraries) and issubclass(type(module), ModuleType):
                # Not `getattr` or `vars`, which would make a lazy module import things.
                names = object.__getattribute__(module, "__dict__")
                if names.get(self._name) is old:
                    names[self._name] = new

    @contextmanager
    def redirect(self, folder: str, handler: Callable[..., Any]) -> Iterator[None]:
        """Send the calls for the files in `folder` to `handler`, within this context."""
        key = os.path.join(os.path.normpath(folder), "")
        try:
            with self._lock:
                self._handlers = {**self._handlers, key: handler}  # Readers take no lock.
                # As prefixes, these also cover the packages of a model's own code.
                self._swap(self.__wrapped__, self, LIBRARIES)
            yield
        finally:
            with self._lock:
                self._handlers = {k: v for k, v in self._handlers.items() if k != key}
                if not self._handlers:
                    # Any module that was imported meanwhile may have imported the interceptor.
                    self._swap(self, self.__wrapped__, ("",))


SAFE_OPEN = Interceptor("safe_open", 0)
#: What `save_file` and `save_model` end in.
SERIALIZE_FILE = Interceptor("serialize_file", 1)
