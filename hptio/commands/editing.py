"""`convert`'s edits of the names in a tree. None reads a tensor, or lets a name replace another."""

import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from hptio.checkpoint.tree import Node, Path, Tagged, dict_like, dotted, plain_key
from hptio.errors import SchemaError, format_list
from hptio.output.patterns import Globs, as_list, matching_names, require_match

Renames: TypeAlias = Mapping[str, str] | Iterable[tuple[str, str]]
_Children: TypeAlias = list[tuple[Any, Node]]

_WRAPPERS = ("module", "_orig_mod")
_REMOVED = object()


def _untagged(node: Node) -> Node:
    while isinstance(node, Tagged) and node.has_children:
        node = node.value
    return node


def _children(node: Node) -> _Children:
    """The keys and values of a container. A leaf has none."""
    node = _untagged(node)
    if isinstance(node, dict):
        return list(node.items())
    return list(enumerate(node)) if isinstance(node, list | tuple) else []


def _named_leaves(node: Node, path: Path = ()) -> Iterator[tuple[str, Node]]:
    """Tensors, plain values and empty containers, by dotted name."""
    if not (items := _children(node)):
        yield dotted(path), node
    for key, child in items:
        yield from _named_leaves(child, (*path, plain_key(key)))


def _with_children(node: Node, items: _Children) -> Node:
    """A container like `node`. A list that lost items becomes a dict, so that no index shifts."""
    if [key for key, _ in items] != [key for key, _ in _children(node)]:
        inner = _untagged(node)
        _refuse_repeats(repr(key) for key, _ in items)
        return dict_like(inner if isinstance(inner, dict) else {}, items)
    if isinstance(node, Tagged):
        return replace(node, value=_with_children(node.value, items))
    return (
        dict_like(node, items) if isinstance(node, dict) else type(node)(item for _, item in items)
    )


def _repeats(names: Iterable[str]) -> list[str]:
    return [name for name, uses in Counter(names).items() if uses > 1]


def _refuse_repeats(names: Iterable[str]) -> None:
    if repeats := _repeats(names):
        raise SchemaError(
            format_list("each of these names would stand for several values", repeats)
        )


def _with_module_metadata(
    result: Node, old_node: Node, change: Callable[[str], str | None]
) -> Node:
    """Apply a change of names to a torch state dict's `_metadata`, whose keys name modules."""
    old = getattr(old_node, "_metadata", None)
    if isinstance(old, dict) and hasattr(result, "_metadata"):
        changed = ((change(str(key)), value) for key, value in old.items())
        result._metadata = OrderedDict((key, value) for key, value in changed if key is not None)
    return result


def _subtrees(node: Node, name: str) -> Iterator[Node]:
    """Each subtree that has this dotted name: nested, or as keys that start with it."""
    prefix, items = f"{name}.", _children(node)
    for key, child in items:
        text = str(plain_key(key))
        if text == name:
            yield child
        elif name.startswith(f"{text}."):
            yield from _subtrees(child, name.removeprefix(f"{text}."))
    prefixed = [
        (key.removeprefix(prefix), child)
        for key, child in items
        if isinstance(key, str) and key.startswith(prefix)
    ]
    if prefixed:
        yield _with_module_metadata(
            _with_children(node, prefixed),
            node,
            lambda key: key[len(prefix) :] if f"{key}.".startswith(prefix) else None,
        )


def has_subtree(root: Node, name: str) -> bool:
    return any(True for _ in _subtrees(root, name.removesuffix(".")))


def take_subtree(root: Node, name: str) -> Node:
    """What lies under a dotted name, whether the tree nests there or its keys spell it out."""
    found = list(_subtrees(root, name.removesuffix(".")))
    if len(found) > 1:
        raise SchemaError(f"the subtree {name!r} is ambiguous: {len(found)} places have that name")
    if not found:
        tops = dict.fromkeys(repr(each.partition(".")[0]) for each, _ in _named_leaves(root))
        raise SchemaError(f"there is no subtree {name!r}; the top has {', '.join(list(tops)[:20])}")
    return found[0]


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _unwrap(node: Node) -> Node:
    items: _Children = []
    for key, wrapped in _children(node):
        child = _unwrap(wrapped)
        if not isinstance(key, str):
            items.append((key, child))
        elif not _children(child):
            # A last segment names the value itself, and wraps nothing.
            prefix, _, last = key.rpartition(".")
            if _without_wrappers(prefix) != prefix:
                key = f"{_without_wrappers(prefix)}.{last}".removeprefix(".")
            items.append((key, child))
        elif _without_wrappers(key) or not key:
            items.append((_without_wrappers(key), child))
        elif len(_children(node)) == 1:
            return child
        else:
            items += _children(child)
    return (
        _with_module_metadata(_with_children(node, items), node, _without_wrappers)
        if items
        else node
    )


def remove_wrappers(root: Node) -> Node:
    """Remove the segments of names that DataParallel and torch.compile add."""
    result = _unwrap(root)
    names = [name for name, _ in _named_leaves(result)]
    if len(set(names)) < len(dict(_named_leaves(root))):
        _refuse_repeats(map(repr, names))
    return result


def _prune(node: Node, kept: set[str], path: Path = ()) -> Node:
    """The tree with only the `kept` leaves, or `_REMOVED` if it has none of them."""
    if not (items := _children(node)):
        return node if dotted(path) in kept else _REMOVED
    pruned = ((key, _prune(child, kept, (*path, plain_key(key)))) for key, child in items)
    left = [(key, child) for key, child in pruned if child is not _REMOVED]
    return _with_children(node, left) if left else _REMOVED


def has_match(root: Node, globs: Globs) -> bool:
    return any(
        fnmatchcase(name, glob) for glob in as_list(globs) for name, _ in _named_leaves(root)
    )


def filter_names(root: Node, include: Globs, exclude: Globs) -> Node:
    """Keep the leaves that `include` matches, or all if it is empty, but none of `exclude`."""
    include, exclude = as_list(include), as_list(exclude)
    if not (include or exclude):
        return root
    names = {name for name, _ in _named_leaves(root)}
    wanted = {name for glob in include for name in matching_names("include", glob, names)}
    unwanted = {name for glob in exclude for name in matching_names("exclude", glob, names)}
    result = _prune(root, (wanted if include else names) - unwanted)
    if result is _REMOVED:
        raise SchemaError("include and exclude leave nothing to write")
    return result


def rename_all(root: Node, renames: Renames) -> Node:
    """Apply regular expressions to the dotted names, in order. Any change makes the tree flat."""
    rules = list(renames.items() if isinstance(renames, Mapping) else renames)
    if not rules:
        return root
    entries = list(_named_leaves(root))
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
        raise SchemaError(format_list("renaming would give several values one name", clashes))
    template = root if hasattr(root, "_metadata") else {}
    return dict_like(template, zip(names, (value for _, value in entries), strict=True))
