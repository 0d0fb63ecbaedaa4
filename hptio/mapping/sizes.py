"""What the changes to a config mean for the tensors beside it, as far as its keys' names tell."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from hptio.folders.config import sections
from hptio.tensor.dtype import Shape

_TIE = "tie_word_embeddings"
_DEPTH = re.compile(r"((num|n|encoder|decoder)_\w*)?layers?|depth")
#: An axis may be a multiple of these.
_FACTOR = re.compile(r"size|dim|width|embd|head|inner|channel|feature|expert|^d_")
#: These are sure to be the length of an axis, if any has their value.
_LENGTH = re.compile(
    r"(vocab|hidden|intermediate|embedding)_size|n_(embd|inner)|d_(model|ff)|(\w+_)?ffn_dim"
)
#: These are only that of a table of positions, which rotary models lack.
_POSITIONS = re.compile(r"max_position_embeddings|n_positions")
_POSITION_TABLE = re.compile(r"position_embed|embed_positions|wpe")


def _last(key: str) -> str:
    return key.rpartition(".")[2]


def _value(config: dict[str, Any], key: str) -> Any:
    return next((part[key] for part in sections(config) if key in part), None)


class Sizes:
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
        self.old_vocabulary, self.vocabulary = (_value(c, "vocab_size") for c in (old, new))
        #: Whether the head is the embedding. None where the config does not say.
        self.was_tied, self.is_tied = (_value(config, _TIE) for config in (old, new))
        ties = {bool(now) for key, (_, now) in changes.items() if _last(key) == _TIE}
        self.unties, self.ties = False in ties, True in ties

    def is_new_head(self, shape: Shape) -> bool:
        """Whether the original may lack it because of a tie that the config now undoes."""
        return self.unties and shape[:1] == (self.vocabulary,)

    def lengths(self, before: int) -> set[int]:
        """Those that an axis of the original may have now."""
        found = {before}
        for key, (old, new) in self._changes.items():
            is_factor = key in self.in_rules or _FACTOR.search(_last(key))
            if before == old or (is_factor and before * new % old == 0 and before > old):
                found.add(before * new // old)
        return found

    def fits(self, shape: Shape, original: Shape) -> bool:
        return len(shape) == len(original) and all(
            length in self.lengths(before) for length, before in zip(shape, original, strict=True)
        )

    def _other_lengths(self) -> set[int]:
        """Those that the keys which have not changed account for."""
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

    def unmet(self, shapes: Mapping[str, tuple[Shape, Shape]]) -> Iterator[str]:
        """A line for each change that the tensors, by their old and new shapes, do not follow."""
        axes = {name: set(zip(*pair, strict=False)) for name, pair in shapes.items()}
        for key, (old, new) in self._changes.items():
            is_followed = any((old, new) in pairs for pairs in axes.values())
            left = [name for name, pairs in axes.items() if (old, old) in pairs]
            if _DEPTH.fullmatch(_last(key)):
                if new > old and not is_followed:
                    yield f"{key!r} is now {new}, but the original has names for only {old} layers"
                continue
            if _POSITIONS.fullmatch(_last(key)):
                left = list(filter(_POSITION_TABLE.search, left))
            elif is_followed and old in self._other_lengths():
                left = []  # These may be another size's.
            elif not (is_followed or _LENGTH.fullmatch(_last(key))):
                continue
            for name in left:
                yield (
                    f"{name!r} has the shape {shapes[name][1]}, but {key!r} is now {new}, not "
                    f"{old}; resize it in the model, and do not ignore it"
                )
