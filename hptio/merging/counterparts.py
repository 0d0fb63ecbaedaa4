"""Which models of several trees are merged with each other."""

from dataclasses import replace
from typing import TypeAlias

from hptio.errors import SchemaError, listing, warn
from hptio.folders.components import Component, Role, Tree
from hptio.folders.names import ModelName

#: For each model that is merged, its inputs by the number of their tree, in order.
Groups: TypeAlias = dict[Component, dict[int, Component]]


def _counterpart(tree: Tree, model: Component) -> Component | None:
    """A variant such as `.fp16` that the tree lacks is merged with the model that it stands for."""
    plain = replace(model, name=ModelName(model.name.stem))
    return (
        tree.counterpart(model) or tree.counterpart(plain) or (tree.main if model.is_main else None)
    )


def report_unused(groups: Groups, trees: dict[int, Tree]) -> None:
    for number, tree in trees.items():
        used = [group.get(number) for group in groups.values()]
        if tree.folder and (unused := [repr(m.path) for m in tree.models if m not in used]):
            warn(
                listing(
                    f"these in {tree.folder.name} have no counterpart, and are left out", unused
                )
            )


def counterparts(models: list[Component], trees: list[Tree], needed: int) -> Groups:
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
        report_unused(groups, dict(list(enumerate(trees))[1:needed]))
    if alone:
        warn(listing("these are not merged, and are as in the first source", alone))
    return groups
