"""Changes to the names in a tree. None reads a tensor, and none lets one name replace another."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from hptio.checkpoint.tree import Node, Path, Tagged, dotted, like, plain_key
from hptio.errors import SchemaError, listing
from hptio.output.patterns import Globs, listed, matches, require_match

Renames: TypeAlias = Mapping[str, str] | Iterable[tuple[str, str]]
_Items: TypeAlias = list[tuple[Any, Node]]

_WRAPPERS = ("module", "_orig_mod")
_REMOVED = object()


def _inside(node: Node) -> Node:
    while isinstance(node, Tagged) and node.has_children:
        node = node.value
    return node


def _items(node: Node) -> _Items:
    node = _inside(node)
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _entries(node: Node, path: Path = ()) -> Iterator[tuple[str, Node]]:
    """Tensors, plain values and empty containers, by dotted name."""
    if not (items := _items(node)):
        yield dotted(path), node
    for key, child in items:
        yield from _entries(child, (*path, plain_key(key)))


def _rebuilt(node: Node, items: _Items) -> Node:
    """A container like `node`. A list that lost items becomes a dict, so that no index shifts."""
    if [key for key, _ in items] != [key for key, _ in _items(node)]:
        inner = _inside(node)
        _refuse_repeats(repr(key) for key, _ in items)
        return like(inner if isinstance(inner, dict) else {}, items)
    if isinstance(node, Tagged):
        return replace(node, value=_rebuilt(node.value, items))
    return like(node, items) if isinstance(node, dict) else type(node)(item for _, item in items)


def _repeats(names: Iterable[str]) -> list[str]:
    return [name for name, uses in Counter(names).items() if uses > 1]


def _refuse_repeats(names: Iterable[str]) -> None:
    if repeats := _repeats(names):
        raise SchemaError(listing("each of these names would stand for several values", repeats))


def _with_prefixes(result: Node, model: Node, change: Callable[[str], str | None]) -> Node:
    """A torch state dict's `_metadata` goes by the names of modules, which change with the rest."""
    if isinstance(old := getattr(model, "_metadata", None), dict) and hasattr(result, "_metadata"):
        changed = ((change(str(key)), value) for key, value in old.items())
        result._metadata = OrderedDict((key, value) for key, value in changed if key is not None)
    return result


def _subtrees(node: Node, name: str) -> Iterator[Node]:
    prefix, items = f"{name}.", _items(node)
    for key, child in items:
        if (text := str(plain_key(key))) == name:
            yield child
        elif name.startswith(f"{text}."):
            yield from _subtrees(child, name.removeprefix(f"{text}."))
    if spelled := [
        (key.removeprefix(prefix), child)
        for key, child in items
        if isinstance(key, str) and key.startswith(prefix)
    ]:
        yield _with_prefixes(
            _rebuilt(node, spelled),
            node,
            lambda key: key[len(prefix) :] if f"{key}.".startswith(prefix) else None,
        )


def has_subtree(root: Node, name: str) -> bool:
    return any(True for _ in _subtrees(root, name.removesuffix(".")))


def subtree_of(root: Node, name: str) -> Node:
    """What lies under a dotted name, whether the tree nests there or its keys spell it out."""
    found = list(_subtrees(root, name.removesuffix(".")))
    if len(found) > 1:
        raise SchemaError(f"the subtree {name!r} is ambiguous: {len(found)} places have that name")
    if not found:
        tops = dict.fromkeys(repr(each.partition(".")[0]) for each, _ in _entries(root))
        raise SchemaError(f"there is no subtree {name!r}; the top has {', '.join(list(tops)[:20])}")
    return found[0]


def _bare(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _unwrap(node: Node) -> Node:
    items: _Items = []
    for key, wrapped in _items(node):
        child = _unwrap(wrapped)
        if not isinstance(key, str):
            items.append((key, child))
        elif not _items(child):
            # A last segment names the value itself, and wraps nothing.
            prefix, _, last = key.rpartition(".")
            is_wrapped = _bare(prefix) != prefix
            items.append(
                (f"{_bare(prefix)}.{last}".removeprefix(".") if is_wrapped else key, child)
            )
        elif _bare(key) or not key:
            items.append((_bare(key), child))
        elif len(_items(node)) == 1:
            return child
        else:
            items += _items(child)
    return _with_prefixes(_rebuilt(node, items), node, _bare) if items else node


def unwrapped(root: Node) -> Node:
    """Without the segments that DataParallel and torch.compile add."""
    result = _unwrap(root)
    before, after = ([name for name, _ in _entries(tree)] for tree in (root, result))
    if len(set(after)) < len(set(before)):
        _refuse_repeats(map(repr, after))
    return result


def _prune(node: Node, kept: set[str], path: Path = ()) -> Node:
    if not (items := _items(node)):
        return node if dotted(path) in kept else _REMOVED
    pruned = ((key, _prune(child, kept, (*path, plain_key(key)))) for key, child in items)
    left = [(key, child) for key, child in pruned if child is not _REMOVED]
    return _rebuilt(node, left) if left else _REMOVED


def has_match(root: Node, globs: Globs) -> bool:
    return any(fnmatchcase(name, glob) for glob in listed(globs) for name, _ in _entries(root))


def filtered(root: Node, include: Globs, exclude: Globs) -> Node:
    include, exclude = listed(include), listed(exclude)
    if not (include or exclude):
        return root
    names = {name for name, _ in _entries(root)}
    wanted = {name for glob in include for name in matches("include", glob, names)}
    unwanted = {name for glob in exclude for name in matches("exclude", glob, names)}
    result = _prune(root, (wanted if include else names) - unwanted)
    if result is _REMOVED:
        raise SchemaError("include and exclude leave nothing to write")
    return result


def renamed(root: Node, renames: Renames) -> Node:
    """Each expression rewrites the dotted names in turn. A tree in which one changes turns flat."""
    rules = list(renames.items() if isinstance(renames, Mapping) else renames)
    if not rules:
        return root
    entries = list(_entries(root))
    names = old = [name for name, _ in entries]
    for pattern, replacement in rules:
        try:
            results = [re.subn(pattern, replacement, name) for name in names]
        except re.error as error:
            raise ValueError(f"cannot rename {pattern!r} to {replacement!r}: {error}") from error
        is_found = any(count for _, count in results)
        require_match(is_found, f"the rename pattern {pattern!r} matches nothing")
        names = [name for name, _ in results]
    if names == old:
        return root
    if repeats := set(_repeats(names)):
        clashes = [f"{a!r} -> {b!r}" for a, b in zip(old, names, strict=True) if b in repeats]
        raise SchemaError(listing("renaming would give several values one name", clashes))
    model = root if hasattr(root, "_metadata") else {}
    return like(model, zip(names, (value for _, value in entries), strict=True))
