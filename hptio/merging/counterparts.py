"""Which models of several trees are merged with each other."""

from dataclasses import replace
from typing import TypeAlias

from hptio.errors import Allow, SchemaError, listing, refuse_unless
from hptio.folders.inventory import Component, Inventory, Role
from hptio.folders.names import ModelName

#: For each model that is merged, its inputs by the number of their tree, in order.
Groups: TypeAlias = dict[Component, dict[int, Component]]


def _counterpart(tree: Inventory, model: Component) -> Component | None:
    """A variant such as `.fp16` that the tree lacks is merged with the model that it stands for."""
    plain = replace(model, name=ModelName(model.name.stem))
    return (
        tree.counterpart(model) or tree.counterpart(plain) or (tree.main if model.is_main else None)
    )


def refuse_unmerged(heading: str, paths: list[str], allow: Allow) -> None:
    """Refuse weights that the result would lack, or would have from only one source."""
    if paths:
        refuse_unless("unmatched", allow, listing(heading, paths), "Name the files to merge")


def refuse_unused(groups: Groups, trees: dict[int, Inventory], allow: Allow) -> None:
    for number, tree in trees.items():
        used = [group.get(number) for group in groups.values()]
        if tree.folder:
            unused = [repr(model.path) for model in tree.models if model not in used]
            heading = f"these in {tree.folder.name} have no counterpart, so the result lacks them"
            refuse_unmerged(heading, unused, allow)


def counterparts(
    models: list[Component], trees: list[Inventory], needed: int, allow: Allow
) -> Groups:
    """`models` are of the first tree. The first `needed` trees must all have a counterpart."""
    groups: Groups = {}
    for model in models:
        found = [model, *(_counterpart(tree, model) for tree in trees[1:])]
        if all(found[:needed]):
            groups[model] = {number: each for number, each in enumerate(found) if each}
    alone = [repr(model.path) for model in models if model not in groups]
    if not groups:
        raise SchemaError(listing("cannot merge: none of these is in every source", alone))
    if len(models) == len(trees[0].models):
        alone += [repr(each.path) for each in trees[0].components if each.role is Role.EXTRA]
        refuse_unused(groups, dict(list(enumerate(trees))[1:needed]), allow)
    refuse_unmerged("these cannot be merged, so they stay as in the first source", alone, allow)
    return groups
