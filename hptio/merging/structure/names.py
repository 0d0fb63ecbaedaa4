"""A tensor's name in a file, from its name in a loaded model.

transformers 5 renames on loading, and saves the old names again. Both spellings are brought to one
form, so it does not matter which side has which. No rule may be one under which values move.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from hptio.schema.values import MismatchError

#: Modules that only hold others, and whose place differs between releases.
_WRAPPERS = frozenset({"model", "language_model", "text_model", "vision_model"})
_RENAMED = [
    (re.compile(old), new)
    for old, new in {
        r"LayerNorm\.gamma$": "LayerNorm.weight",
        r"LayerNorm\.beta$": "LayerNorm.bias",
        r"^embed_out\.": "lm_head.",
        r"^backbone\.embeddings\.weight$": "model.embed_tokens.weight",
        r"^backbone\.(?=layers\.|norm_f\.)": "model.",
        # Mixtures of experts.
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.mlp\.router\.(?:layer\.)?weight$": ".mlp.gate.weight",
        r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"(\.experts\.\d+)\.w1\.": r"\1.gate_proj.",
        r"(\.experts\.\d+)\.w2\.": r"\1.down_proj.",
        r"(\.experts\.\d+)\.w3\.": r"\1.up_proj.",
        # Vision transformers.
        r"\bencoder\.layer\.": "layers.",
        r"\.attention\.(?:attention|self)\.(q|k|v)(?:uery|ey|alue)\.": r".attention.\1_proj.",
        r"\.attention\.output\.dense\.": ".attention.o_proj.",
        r"(\.\d+)\.intermediate\.dense\.": r"\1.mlp.fc1.",
        r"(\.\d+)\.output\.dense\.": r"\1.mlp.fc2.",
    }.items()
]


class _Form(NamedTuple):
    path: tuple[str, ...]
    wrappers: frozenset[str]


def _form(name: str) -> _Form:
    for old, new in _RENAMED:
        name = old.sub(new, name)
    segments = name.split(".")
    path = tuple(each for each in segments if each not in _WRAPPERS)
    return _Form(path, _WRAPPERS.intersection(segments) - {"model"})


class Names:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)

    @cached_property
    def _by_path(self) -> dict[tuple[str, ...], dict[str, frozenset[str]]]:
        found: dict[tuple[str, ...], dict[str, frozenset[str]]] = defaultdict(dict)
        for name in self._names:
            path, wrappers = _form(name)
            found[path][name] = wrappers
        return dict(found)

    @cached_property
    def _outermost(self) -> Counter[str]:
        return Counter(path[0] for path in self._by_path if path)

    def _paths(self, path: tuple[str, ...]) -> Iterable[tuple[str, ...]]:
        """Either side may be a body without its head: `h.0` for `transformer.h.0`."""
        yield path
        if len(path) < 2 or path[0] in self._outermost:
            return
        if len(path) > 2 and path[0] not in ("encoder", "decoder"):
            yield path[1:]
        for body, count in self._outermost.most_common(1):
            if 2 * count > len(self._by_path) and body not in ("encoder", "decoder"):
                yield body, *path

    def find(self, name: str) -> str | None:
        """Raises `MismatchError` if several fit equally well."""
        if name in self._names:
            return name
        path, wrappers = _form(name)
        for each in self._paths(path):
            alike = self._by_path.get(each, {})
            found = [other for other, own in alike.items() if own == wrappers] or [
                other for other, own in alike.items() if own < wrappers or own > wrappers
            ]
            if len(found) > 1:
                raise MismatchError(f"may mean {found[0]!r} or {found[1]!r}")
            if found:
                return found[0]
        return None
