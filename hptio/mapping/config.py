"""The keys of a model's config.json: sizes read from it, and settings written back."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from hptio.schema.values import MismatchError


def _lookup(config: Mapping[str, Any], key: str) -> Any:
    """Dots reach into nested objects. Raises `KeyError`."""
    value: Any = config
    for part in [key] if key in config else key.split("."):
        if not isinstance(value, Mapping) or part not in value:
            raise KeyError(key)
        value = value[part]
    return value


class Config:
    """A config that is read only once a key is asked for."""

    def __init__(self, read: Callable[[], Mapping[str, Any]]) -> None:
        self._read = read
        self._values: Mapping[str, Any] | None = None
        #: Those that have been asked for.
        self.sizes: dict[str, int] = {}

    def __getitem__(self, key: str) -> Any:
        """Raises `KeyError`, or `MismatchError` if there is no config."""
        if self._values is None:
            self._values = self._read()
        return _lookup(self._values, key)

    def size(self, size: int | str) -> int:
        if isinstance(size, int):
            return size
        try:
            value = self[size]
        except KeyError:
            raise MismatchError(f"the config has no key {size!r}") from None
        except MismatchError:
            problem = f"there is no config.json beside the weights to give {size!r}"
            raise MismatchError(f"{problem}; put it there, or give the size as a number") from None
        # JSON has one kind of number, and some writers spell 2048 as 2048.0.
        if type(value) not in (int, float) or not (value >= 1 and value % 1 == 0):
            raise MismatchError(f"expected a size as the config's {size!r}, found {value!r:.80}")
        self.sizes[size] = int(value)
        return int(value)


class Setting(NamedTuple):
    """A value for a key of the config."""

    #: As JSON.
    value: Any
    #: The field that holds it.
    field: str = ""
    #: Whether a config without the key gives this value too.
    is_default: bool = False


class Fields(dict[str, Any]):
    """A record as JSON. Unlike a dict, it says nothing of the keys that it lacks."""


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, Fields):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return old if old == new else new


def update(config: dict[str, Any], settings: Mapping[str, Setting]) -> dict[str, tuple[Any, Any]]:
    """Write the settings into it. Returns the old and the new value of each key that changed."""
    changes = {}
    for key, setting in settings.items():
        try:
            old = _lookup(config, key)
            if (new := _merged(old, setting.value)) == old:
                continue
        except KeyError:
            if setting.is_default:
                continue
            old, new = None, setting.value
        *outer, last = [key] if key in config else key.split(".")
        section = config
        for part in outer:
            if not isinstance(section.get(part), dict):
                section[part] = {}
            section = section[part]
        section[last], changes[key] = new, (old, new)
    return changes
