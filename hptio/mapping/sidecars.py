"""The other files of an export's folder: which are copied, and which old ones are in the way."""

import posixpath
from contextlib import suppress
from dataclasses import replace

from hptio.errors import FormatError, format_list
from hptio.folders.index import json_in
from hptio.folders.inventory import Inventory, Role
from hptio.folders.names import (
    RUNTIME_STEMS,
    ModelName,
    is_config,
    is_document,
    is_export,
    parse_name,
)
from hptio.folders.plan import ExistingFiles
from hptio.storage.folder import Folder


def _component_folders(folder: Folder, paths: list[str]) -> list[str]:
    """The subfolders that a sentence-transformers or a diffusers model names as its own."""
    names: list[object] = []
    if "modules.json" in paths and isinstance(found := json_in(folder, "modules.json"), list):
        names += [each.get("path") for each in found if isinstance(each, dict)]
    if "model_index.json" in paths:
        with suppress(TypeError):
            names += json_in(folder, "model_index.json")
    return [f"{posixpath.normpath(name)}/" for name in names if name and isinstance(name, str)]


def without_old_weights(tree: Inventory) -> Inventory:
    """Drop the original's other weights, such as ONNX copies, from the files to be copied.

    They hold the values from before the fine-tuning. Only the model's own components stay.
    """
    if tree.folder is None or not (main := tree.main).path:
        return tree
    parts = tuple(_component_folders(tree.folder, tree.others))
    weights = [path for each in tree.components for path in each.files]
    weights += [path for path in tree.others if not is_document(path)]
    # A folder with weights goes as a whole, since its config and tokenizer are theirs.
    left_out = {path.partition("/")[0] for path in weights if not path.startswith(parts)}

    def is_copied(path: str) -> bool:
        return f"{path}/".startswith(parts) or path.partition("/")[0] not in left_out

    components = [
        replace(each, role=Role.EXTRA)
        for each in tree.components
        if each.role in (Role.MODEL, Role.EXTRA) and each.path.startswith(parts)
    ]
    if listed := tree.listing:
        links = {path: link for path, link in listed.links.items() if is_copied(path)}
        listed = replace(listed, folders=list(filter(is_copied, listed.folders)), links=links)
    others = list(filter(is_copied, tree.others))
    return replace(tree, components=[main, *components], others=others, listing=listed)


def _is_loadable_weights(name: str) -> bool:
    """Whether some library would load a file of this name as the folder's weights."""
    if file := parse_name(name):
        return file.model.is_usual
    is_model = is_export(name) and "model" in name
    return not is_document(name) and (is_model or name.partition(".")[0] in RUNTIME_STEMS)


def refuse_leftovers(dest: Folder, origin: Folder | None, model: ModelName, force: bool) -> None:
    """Refuse a folder where files of an earlier model would stay, to be loaded with the new one."""
    present = ExistingFiles(dest)
    replaced = {file.name for file in present.models.get(model, ()) if file.is_saved}
    weights = set(filter(_is_loadable_weights, present.names - replaced))
    # Without force, the write itself says that the model exists.
    if not (force if replaced else weights):
        return
    configs = {n for n in present.names if is_config(n) and not (origin and origin.has(n))}
    if left := sorted(weights | configs):
        why = f"{dest.name} holds files of another model, which loaders would take with the new one"
        raise FormatError(
            format_list(f"{why}. Remove them, or write elsewhere", [*map(repr, left)])
        )
