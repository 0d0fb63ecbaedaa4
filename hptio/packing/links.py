"""A link follows its file's change of name, so that `X` is a link to a file of its own kind."""

import os
from collections import defaultdict
from collections.abc import Callable, Container

from hptio.packing.tree import FileTree, Link


def relinked(
    tree: FileTree, renamed: Container[str], changed: Callable[[str], str], *, resuming: bool
) -> dict[str, tuple[str, Link]]:
    """The new name and text of each link that leads, by whatever steps, to a renamed file."""

    def has_moved(target: str) -> bool:
        before, after = (os.path.lexists(tree.path(each)) for each in (target, changed(target)))
        return after and not before

    by_target = defaultdict(list)
    for path, link in tree.links.items():
        by_target[link.target].append(path)
    moved = [each for each in by_target if each in renamed or (resuming and has_moved(each))]
    links: dict[str, tuple[str, Link]] = {}
    while moved:
        for path in by_target.pop(target := moved.pop(), ()):
            links[path] = changed(path), Link(changed(tree.links[path].text), changed(target))
            if changed(path) != path:
                moved.append(path)
    return links
