"""Data that a reader had to leave out. It goes through a conversion's edits as placeholders,
so that the conversion fails unless the user has excluded it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.checkpoint import omitted_lines
from hptio.checkpoint.derived import LostTensor
from hptio.checkpoint.tree import Node, Path, dotted, leaves, like
from hptio.errors import Allow, FormatError, listing, losses_in, refuse_unless


class _Omitted(LostTensor):
    __slots__ = ()


class _OmittedValue(LostTensor):
    __slots__ = ()


def with_placeholders(root: Node, source: Checkpoint, allow: Allow) -> Node:
    """From here on, the tree answers for what `source` lacks."""
    omitted: dict[Path, LostTensor] = {at: _Omitted(why) for at, why in source.omitted.items()}
    if "drop" not in losses_in(allow):
        omitted |= {at: _OmittedValue(why) for at, why in source.omitted_values.items()}
    source.omitted = {}
    return _placed(root, omitted)


def _placed(node: Node, omitted: Mapping[Path, LostTensor]) -> Node:
    if not omitted:
        return node
    if not isinstance(node, dict | list | tuple):
        node = {"": node}
    children: dict[Any, Node] = dict(node.items() if isinstance(node, dict) else enumerate(node))
    deeper: dict[Any, dict[Path, LostTensor]] = defaultdict(dict)
    for path, placeholder in omitted.items():
        child = children.get(path[0]) if path else None
        if len(path) > 1 and isinstance(child, dict | list | tuple):
            deeper[path[0]][path[1:]] = placeholder
            continue
        key = path[0] if len(path) == 1 else dotted(path)
        old = children.get(key)
        if not path or not (old is None or (isinstance(old, StoredTensor) and not old.nbytes)):
            key = dotted((*path, "<attributes>"))
        children[key] = placeholder
    for key, paths in deeper.items():
        children[key] = _placed(children[key], paths)
    if isinstance(node, dict):
        return like(node, children.items())
    return type(node)(children.values()) if len(children) == len(node) else children


def _refuse(heading: str, missing: list[tuple[Path, str]]) -> None:
    if missing:
        raise FormatError(listing(heading, omitted_lines(missing)))


def require_whole(root: Node, sources: Sequence[Checkpoint]) -> None:
    """`root` is about to be written. The first of `sources` is the one that it stands for."""
    for each in sources:
        heading = f"{each.name} has weights that would be lost; convert it with --exclude first"
        _refuse(heading, list(each.omitted.items()))
    source = sources[0]
    tensors = [pair for pair in leaves(root) if isinstance(pair[1], StoredTensor)]
    missing = [(path, leaf.why) for path, leaf in tensors if isinstance(leaf, _Omitted)]
    _refuse(f"{source.name} has weights that would be lost; --exclude them to go on", missing)
    if values := [(path, leaf.why) for path, leaf in tensors if isinstance(leaf, _OmittedValue)]:
        problem = listing(f"{source.name} has values that cannot be read", omitted_lines(values))
        refuse_unless("drop", (), problem, "Leave them out with --exclude", FormatError)
    if all(leaf.shape == (0,) for _, leaf in tensors) and any(
        dotted(path).endswith(".weight") for path, _ in tensors
    ):
        raise FormatError(
            f"{source.name} holds only empty placeholders, as a model that is saved under "
            "DeepSpeed ZeRO stage 3 does; convert the folder with the files of its ranks"
        )
