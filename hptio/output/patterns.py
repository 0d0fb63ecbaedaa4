"""Options that apply to the names that a glob matches."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeAlias, TypeVar

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves
from hptio.compress import Compress
from hptio.compress.settings import Settings
from hptio.errors import Allow, refuse_unless
from hptio.formats.registry import Format

T = TypeVar("T")
Globs: TypeAlias = str | Iterable[str]
#: One value for all tensors, or values by glob.
ByGlob: TypeAlias = T | Mapping[str, T] | None


def as_list(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)


@dataclass
class _PatternChecks:
    """How `require_match` treats a pattern that matches nothing."""

    allow: Allow = ()
    #: By the error text for each pattern, whether it has matched yet. None to raise at once.
    deferred: dict[str, bool] | None = None


_checks: ContextVar[_PatternChecks | None] = ContextVar("pattern_checks", default=None)


def require_match(is_found: object, problem: str, hint: str = "") -> None:
    """Refuse a pattern that matches nothing, since it is most likely mistyped."""
    checks = _checks.get() or _PatternChecks()
    if checks.deferred is not None:
        checks.deferred[problem] = checks.deferred.get(problem) or bool(is_found)
    elif not is_found:
        refuse_unless("unmatched", checks.allow, problem + hint, "Correct it")


@contextmanager
def checking_patterns(allow: Allow, defer: bool) -> Iterator[None]:
    """Set up `require_match`. With `defer`, a pattern need match in only one of several models."""
    deferred: dict[str, bool] = {}
    token = _checks.set(_PatternChecks(allow, deferred if defer else None))
    try:
        yield
    finally:
        _checks.reset(token)
    for problem, is_found in deferred.items():
        if not is_found:
            refuse_unless("unmatched", allow, problem, "Correct it")


def matching_names(option: str, glob: str, names: Collection[str]) -> list[str]:
    """The names that a glob matches, of which there must be one."""
    found = [name for name in names if fnmatchcase(name, glob)]
    hint = ""
    if not found and any(name.startswith(f"{glob}.") for name in names):
        hint = f"; {glob + '.*'!r} matches what lies under that name"
    require_match(found, f"the {option} pattern {glob!r} matches nothing", hint)
    return found


def _by_glob(option: Any) -> dict[str, Any]:
    return dict(option) if isinstance(option, Mapping) else {"*": option}


class CompressionRules:
    """The options `compress`, `level` and `endian`, by glob.

    Each is chosen on its own: `*` is the default, and the last glob to match wins.
    """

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
        self._default = format.default_compression(
            *(rule.pop("*", None) for rule in self._rules.values())
        )
        self.default = self._default.settings
        # These calls raise for a value that the format does not have.
        for algo in self._rules["compress"].values():
            format.default_compression(algo)
        for order in self._rules["endian"].values():
            format.default_compression(None, None, order)

    def settings(self, root: Node) -> dict[StoredTensor, Settings]:
        """The settings of the tensors that a glob matches, under any of their names."""
        if not any(self._rules.values()):
            return {}
        named: dict[str, list[StoredTensor]] = {}
        for path, leaf in leaves(root):
            if isinstance(leaf, StoredTensor):
                named.setdefault(dotted(path), []).append(leaf)
        chosen: dict[StoredTensor, dict[str, Any]] = {}
        for option, rule in self._rules.items():
            for glob, value in rule.items():
                for name in matching_names(option, glob, named):
                    for tensor in named[name]:
                        chosen.setdefault(tensor, {})[option] = value
        return {tensor: self._resolve(**options) for tensor, options in chosen.items()}

    def _resolve(self, compress: Compress | str | None = None, **more: Any) -> Settings:
        inherited = self._default.overridden_by(compress)
        return inherited.overridden_by(Compress(inherited.algo, **more)).settings
