"""Stand-ins for two of safetensors' public functions, for libraries that have no hook.

They serve only the files of a temporary folder, which nobody else knows. Any other call goes to the
real function. That needs no notion of a thread, and the libraries read from threads of their own.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import safetensors

LIBRARIES = (
    *("safetensors", "transformers", "diffusers", "sentence_transformers", "peft"),
    *("accelerate", "huggingface_hub"),
)


class StandIn:
    """Has the place of a function in the libraries' modules, while any folder is served."""

    def __init__(self, name: str, position: int) -> None:
        """`position` is that of the argument `filename`."""
        self._name, self._position = name, position
        self.__wrapped__ = getattr(safetensors, name)
        self._served: dict[str, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        path = args[self._position] if len(args) > self._position else kwargs.get("filename")
        if isinstance(path, str | os.PathLike):
            for folder, serve in self._served.items():
                if os.path.normpath(os.fsdecode(path)).startswith(folder):
                    return serve(*args, **kwargs)
        return self.__wrapped__(*args, **kwargs)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.__wrapped__)  # `safe_open` is a class.

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def _swap(self, old: object, new: object, libraries: tuple[str, ...]) -> None:
        for name, module in sys.modules.copy().items():
            if name.startswith(libraries):
                # Not `getattr` or `vars`, which would make a lazy module import things.
                names = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
                if names.get(self._name) is old:
                    names[self._name] = new

    @contextmanager
    def serving(self, folder: str, serve: Callable[..., Any]) -> Iterator[None]:
        """`serve` gets the calls for the files in `folder`."""
        key = os.path.join(os.path.normpath(folder), "")
        try:
            with self._lock:
                self._served = {**self._served, key: serve}  # Readers take no lock.
                # As prefixes, these cover the packages that a model's own code is imported into.
                self._swap(self.__wrapped__, self, LIBRARIES)
            yield
        finally:
            with self._lock:
                self._served = {each: call for each, call in self._served.items() if each != key}
                if not self._served:
                    # Any module that was imported meanwhile may have taken the stand-in.
                    self._swap(self, self.__wrapped__, ("",))


def _is_module(value: object) -> bool:
    return issubclass(type(value), type(sys))


SAFE_OPEN = StandIn("safe_open", 0)
#: What `save_file` and `save_model` end in.
SERIALIZE_FILE = StandIn("serialize_file", 1)
