"""A link follows its file's change of name, so that `X` is a link to a file of its own kind."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping

from hptio.storage.listing import Link, Listing


def relinked(
    tree: Listing, renamed: Mapping[str, str], changed: Callable[[str], str], *, resuming: bool
) -> dict[str, tuple[str, Link]]:
    """The new name and text of each link that leads, by whatever steps, to a renamed file."""

    def has_moved(target: str) -> bool:
        before, after = (os.path.lexists(tree.path(each)) for each in (target, changed(target)))
        return after and not before

    by_target = defaultdict(list)
    for path, link in tree.links.items():
        if link.target is not None:
            by_target[link.target].append(path)
    moved = [
        each
        for each in by_target
        if renamed.get(each, each) != each or (resuming and has_moved(each))
    ]
    links: dict[str, tuple[str, Link]] = {}
    while moved:
        for path in by_target.pop(target := moved.pop(), ()):
            text, portable_text, _ = tree.links[path]
            links[path] = (
                changed(path),
                Link(changed(text), changed(portable_text), changed(target)),
            )
            if changed(path) != path:
                moved.append(path)
    return links
