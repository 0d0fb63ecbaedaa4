"""Options that apply to the names that a glob matches."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, TypeVar

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves
from hptio.compress import Compress
from hptio.compress.settings import Settings
from hptio.errors import warn
from hptio.formats.registry import Format

T = TypeVar("T")
Globs: TypeAlias = str | Iterable[str]
#: One value for all tensors, or values by glob.
ByGlob: TypeAlias = T | Mapping[str, T] | None


def listed(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


_verdicts: ContextVar[dict[str, bool] | None] = ContextVar("verdicts", default=None)


def warn_unless(is_found: object, message: str) -> None:
    if (verdicts := _verdicts.get()) is not None:
        verdicts[message] = verdicts.get(message) or bool(is_found)
    elif not is_found:
        warn(message)


@contextmanager
def matched_together(report: bool = True) -> Iterator[None]:
    """Inside, a pattern may apply to several checkpoints, and needs a match in only one."""
    verdicts: dict[str, bool] = {}
    token = _verdicts.set(verdicts)
    try:
        yield
    finally:
        _verdicts.reset(token)
    for message, is_found in verdicts.items():
        warn_unless(is_found or not report, message)


def matches(option: str, glob: str, names: Collection[str]) -> list[str]:
    """A pattern that matches nothing is most likely mistyped, and is reported."""
    found = [name for name in names if fnmatchcase(name, glob)]
    warn_unless(found, f"the {option} pattern {glob!r} matches nothing")
    return found


def _by_glob(option: Any) -> dict[str, Any]:
    return dict(option) if isinstance(option, Mapping) else {"*": option}


class CompressionRules:
    """Each setting is chosen on its own: `*` is the default, and the last glob to match wins."""

    def __init__(
        self,
        format: Format,
        compress: ByGlob[Compress | str],
        level: ByGlob[int],
        endian: ByGlob[str],
    ) -> None:
        self._rules = {
            "compress": _by_glob(compress),
            "level": _by_glob(level),
            "endian": _by_glob(endian),
        }
        self._default = format.outermost(*(rule.pop("*", None) for rule in self._rules.values()))
        self.default = self._default.settings
        for algo in self._rules["compress"].values():
            format.outermost(algo)
        for order in self._rules["endian"].values():
            format.outermost(None, None, order)

    def settings(self, root: Node) -> dict[StoredTensor, Settings]:
        """Of the tensors that a glob matches, under any of their names."""
        if not any(self._rules.values()):
            return {}
        named: dict[str, list[StoredTensor]] = {}
        for path, leaf in leaves(root):
            if isinstance(leaf, StoredTensor):
                named.setdefault(dotted(path), []).append(leaf)
        chosen: dict[StoredTensor, dict[str, Any]] = {}
        for option, rule in self._rules.items():
            for glob, value in rule.items():
                for name in matches(option, glob, named):
                    for tensor in named[name]:
                        chosen.setdefault(tensor, {})[option] = value
        return {tensor: self._resolve(**options) for tensor, options in chosen.items()}

    def _resolve(self, compress: Compress | str | None = None, **more: Any) -> Settings:
        inherited = self._default.then(compress)
        return inherited.then(Compress(inherited.algo, **more)).settings
