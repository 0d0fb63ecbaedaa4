"""Reading Orbax's checkpoints: the folder of one tree, or of a step with a subfolder per item.

`_METADATA` has a tree's paths, and the arrays are named for those. The classes of handlers that a
checkpoint names are compared as text, and never imported.
"""

import os
from contextlib import ExitStack
from typing import Any

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import Node, Path
from hptio.errors import CorruptError
from hptio.folders.index import read_json
from hptio.folders.multifile.parts import insert_at
from hptio.folders.multifile.zarr import Entries, ZarrArrays
from hptio.folders.names import ORBAX_STEP, ORBAX_TREE, orbax_items
from hptio.formats.common.reading import errors_as_damage
from hptio.runtime import limits
from hptio.storage.folder import Folder

_EMPTY: dict[str, Any] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple}
_EMPTY["NamedTuple"] = type(None)
_INDEX_KEY = 1
_STRINGS, _AGGREGATE = "_strings.json", "checkpoint"
_AGGREGATED = f"an older Orbax kept it in the file {_AGGREGATE!r}; save it again with Orbax"


class _Item:
    """Reads one tree. `inside` is its subfolder with a slash; `prefix` its path in the result."""

    def __init__(self, arrays: ZarrArrays, inside: str, paths: list[str], prefix: Path) -> None:
        self._arrays, self._inside, self._paths, self._prefix = arrays, inside, paths, prefix
        self._unused: dict[str, Entries] = arrays.entries(inside, paths)
        self._strings, self._metadata = self._json(_STRINGS), self._json(ORBAX_TREE)

    def _json(self, name: str) -> Any:
        return read_json(self._arrays.file(self._inside + name)) if name in self._paths else {}

    def _omit(self, path: Path, why: str) -> None:
        self._arrays.omissions.add((*self._prefix, *path), why, weights=True)

    def _tensor(self, name: str, path: Path) -> Node:
        is_dense = self._metadata.get("store_array_data_equal_to_fill_value") is True
        return self._arrays.tensor(name, self._unused.pop(name), (*self._prefix, *path), is_dense)

    def _leaf(self, path: Path, stated: dict[str, Any], where: str) -> Node:
        name, kind = ".".join(map(str, path)), stated["value_type"]
        if kind == "string" and name in self._strings:
            return str(self._strings[name])
        if name in self._unused:
            leaf = self._tensor(name, path)
            if kind == "scalar" and isinstance(leaf, StoredTensor) and not leaf.shape:
                self._arrays.check_sizes()
                return np.asarray(leaf).item()
            return leaf
        if not stated.get("skip_deserialize"):
            raise CorruptError(f"{where} lacks the array {name!r:.200}; copy the whole folder")
        if kind in _EMPTY:
            return _EMPTY[kind]()
        self._omit(path, _AGGREGATED)
        return None

    def tree(self, where: str) -> Node:
        if not self._metadata:
            # Before there was `_METADATA`, only the names of the arrays told their places.
            if _AGGREGATE in self._paths:
                self._omit(("<aggregated values>",), _AGGREGATED)
            tensors = {name: self._tensor(name, (name,)) for name in list(self._unused)}
            return tensors | {name: str(text) for name, text in self._strings.items()}
        stated, top, gaps = self._metadata["tree_metadata"], dict[str, Node](), 0
        for each in stated.values():
            keys = each["key_metadata"]
            path = tuple((int if k["key_type"] == _INDEX_KEY else str)(k["key"]) for k in keys)
            limits.NESTING.check(len(path), where)
            if any(type(key) is int and not 0 <= key < len(stated) for key in path):
                raise ValueError("a list is longer than the whole tree")
            gaps += insert_at(top, ("root", *path), self._leaf(path, each["value_metadata"], where))
            limits.TENSORS.check(gaps, where)
        for name in self._unused:
            self._omit((name,), f"an array that {ORBAX_TREE} does not list")
        return top.get("root", {})


def _json_file(item: str, paths: list[str]) -> str:
    """The path of a JSON item's file, to which its handler may have given any name."""
    own = [p for p in paths if p.startswith(f"{item}/") and p != f"{item}/commit_success.txt"]
    return own[0] if len(own) == 1 else f"{item}/metadata"


def _read_step(arrays: ZarrArrays, folder: Folder, paths: list[str], where: str) -> Node:
    """A step's items by name, or the only one if Orbax chose its name. Metrics are left out."""
    handlers = read_json(arrays.file(ORBAX_STEP)).get("item_handlers")
    handlers = handlers if isinstance(handlers, dict) else {}
    jsons = [name for name, each in handlers.items() if each.endswith(".JsonCheckpointHandler")]
    items, jsons = orbax_items(paths), [name for name in jsons if name != "metrics"]
    is_bare = len([*items, *jsons]) == 1 and ("default" in items or "orbax.checkpoint" in paths)
    root: dict[str, Node] = {}
    for name, own in items.items():
        path = tuple(name.split("/"))
        insert_at(root, path, _Item(arrays, f"{name}/", own, () if is_bare else path).tree(where))
    for name, handler in handlers.items():
        if name in jsons:
            root[name] = read_json(arrays.file(_json_file(name, folder.walk())))
        elif handler.endswith(".ArrayCheckpointHandler") and name in root:
            (root[name],) = root[name].values()
        elif name not in root and ("PyTree" in handler or "Standard" in handler):
            arrays.omissions.add((name,), "an item whose folder is missing", weights=True)
    return next(iter(root.values())) if is_bare else root


def read_orbax(folder: Folder, paths: list[str], is_step: bool) -> Checkpoint:
    """Read the folder of a tree, or with `is_step` that of a step."""
    where = f"the Orbax checkpoint in {folder.name or '.'}"
    if ".orbax-checkpoint-tmp" in os.path.basename(os.path.abspath(folder.name)):
        raise CorruptError(f"{where} was never finished; use an earlier step")
    with ExitStack() as opened, errors_as_damage(where, "its metadata"):
        arrays = ZarrArrays(folder, where, opened)
        if is_step:
            return arrays.checkpoint(_read_step(arrays, folder, paths, where), "orbax")
        return arrays.checkpoint(_Item(arrays, "", paths, ()).tree(where), "orbax")
