"""A model's config.json: reading sizes from it, changing it, and the shapes that changes allow."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from hptio.folders.config import sections
from hptio.schema.values import MismatchError
from hptio.tensor.dtype import Shape

_TIE = "tie_word_embeddings"
_DEPTH = re.compile(r"((num|n|encoder|decoder)_\w*)?layers?|depth")
#: Keys whose value the length of an axis may be a multiple of.
_FACTOR = re.compile(r"size|dim|width|embd|head|inner|channel|feature|expert|^d_")
#: Keys that are sure to be the length of any axis that has their value.
_LENGTH = re.compile(
    r"(vocab|hidden|intermediate|embedding)_size|n_(embd|inner)|d_(model|ff)|(\w+_)?ffn_dim"
)
#: Keys that are the length only of a table of positions, which rotary models lack.
_POSITIONS = re.compile(r"max_position_embeddings|n_positions")
_POSITION_TABLE = re.compile(r"position_embed|embed_positions|wpe")


def _lookup(config: Mapping[str, Any], key: str) -> Any:
    """The value of a key, in which dots reach into nested objects. Raises `KeyError`."""
    value: Any = config
    for part in [key] if key in config else key.split("."):
        if not isinstance(value, Mapping) or part not in value:
            raise KeyError(key)
        value = value[part]
    return value


class LazyConfig:
    """A config that is read only once a key is asked for."""

    def __init__(self, read: Callable[[], Mapping[str, Any]]) -> None:
        self._read = read
        self._values: Mapping[str, Any] | None = None
        #: The keys that `size` was asked for, with their values.
        self.sizes: dict[str, int] = {}

    def __getitem__(self, key: str) -> Any:
        """The value of a key. Raises `KeyError`, or `MismatchError` if there is no config."""
        if self._values is None:
            self._values = self._read()
        return _lookup(self._values, key)

    def size(self, size: int | str) -> int:
        """Resolve a size of a `Map`, which is a number or a key. Raises `MismatchError`."""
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


class ConfigValue(NamedTuple):
    """A value that is to be written to a key of the config."""

    value: Any
    #: The field that holds it.
    field: str = ""
    #: Whether a config without the key gives this value too.
    is_default: bool = False


class RecordJson(dict[str, Any]):
    """A record as JSON. It is merged into the config's object, which a dict would replace."""


def _merge(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, RecordJson):
        return old | {key: _merge(old.get(key), value) for key, value in new.items()}
    return old if old == new else new


def update_config(
    config: dict[str, Any], settings: Mapping[str, ConfigValue]
) -> dict[str, tuple[Any, Any]]:
    """Write values into a config. Returns the old and the new value of each key that changed."""
    changes = {}
    for key, setting in settings.items():
        try:
            old = _lookup(config, key)
            if (new := _merge(old, setting.value)) == old:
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


def _last_segment(key: str) -> str:
    return key.rpartition(".")[2]


def _find_in_sections(config: dict[str, Any], key: str) -> Any:
    return next((part[key] for part in sections(config) if key in part), None)


class ConfigChanges:
    """What the changes to a config mean for the tensors' shapes, judged by the keys' names."""

    def __init__(
        self, old: dict[str, Any], new: dict[str, Any], changes: Mapping[str, tuple[Any, Any]]
    ) -> None:
        self._old, self._new = old, new
        self._changes = {
            key: pair
            for key, pair in changes.items()
            if set(map(type, pair)) == {int} and min(pair) > 0 and not key.endswith("_id")
        }
        #: The keys that the rules take as sizes.
        self.in_rules: Mapping[str, int] = {}
        self.old_vocabulary, self.vocabulary = (
            _find_in_sections(c, "vocab_size") for c in (old, new)
        )
        #: Whether the head is the embedding. None where the config does not say.
        self.was_tied, self.is_tied = (_find_in_sections(config, _TIE) for config in (old, new))
        ties = {bool(now) for key, (_, now) in changes.items() if _last_segment(key) == _TIE}
        self.unties, self.ties = False in ties, True in ties

    def is_new_head(self, shape: Shape) -> bool:
        """Whether a tensor of this shape may be a head that the config has now untied."""
        return self.unties and shape[:1] == (self.vocabulary,)

    def lengths(self, before: int) -> set[int]:
        """The lengths that an axis may have now, given its length in the original."""
        found = {before}
        for key, (old, new) in self._changes.items():
            is_factor = key in self.in_rules or _FACTOR.search(_last_segment(key))
            if before == old or (is_factor and before * new % old == 0 and before > old):
                found.add(before * new // old)
        return found

    def fits(self, shape: Shape, original: Shape) -> bool:
        """Whether the changes explain the difference between a shape and the original's."""
        return len(shape) == len(original) and all(
            length in self.lengths(before) for length, before in zip(shape, original, strict=True)
        )

    def _other_lengths(self) -> set[int]:
        """The lengths of axes that the unchanged keys explain."""
        same = {
            (key, value)
            for old, new in zip(sections(self._old), sections(self._new), strict=False)
            for key, value in old.items()
            if type(value) is int and new.get(key) == value and _FACTOR.search(key)
        }
        heads = [value for key, value in same if key.endswith("heads")]
        widths = [value for key, value in same if key in ("head_dim", "d_kv")]
        fused = {3 * value for key, value in same if key in ("hidden_size", "n_embd", "d_model")}
        return {value for _, value in same} | {h * w for h in heads for w in widths} | fused

    def contradictions(self, shapes: Mapping[str, tuple[Shape, Shape]]) -> Iterator[str]:
        """Yield a problem for each change that the tensors' old and new shapes do not follow."""
        axes = {name: set(zip(*pair, strict=False)) for name, pair in shapes.items()}
        for key, (old, new) in self._changes.items():
            is_resized = any((old, new) in pairs for pairs in axes.values())
            unchanged = [name for name, pairs in axes.items() if (old, old) in pairs]
            if _DEPTH.fullmatch(_last_segment(key)):
                if new > old and not is_resized:
                    yield f"{key!r} is now {new}, but the original has names for only {old} layers"
                continue
            if _POSITIONS.fullmatch(_last_segment(key)):
                unchanged = list(filter(_POSITION_TABLE.search, unchanged))
            elif is_resized and old in self._other_lengths():
                unchanged = []  # These may be another size's.
            elif not (is_resized or _LENGTH.fullmatch(_last_segment(key))):
                continue
            for name in unchanged:
                yield (
                    f"{name!r} has the shape {shapes[name][1]}, but {key!r} is now {new}, not "
                    f"{old}; resize it in the model, and do not ignore it"
                )
