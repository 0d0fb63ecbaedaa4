"""Keras's sharded weights: HDF5 files, and a JSON index of the files that hold each group."""

from contextlib import ExitStack, closing

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.tree import Node, leaves
from hptio.errors import CorruptError
from hptio.folders.index import read_json
from hptio.folders.sets.inside import Read, path_inside
from hptio.folders.sets.joining import place, whole_of
from hptio.formats.common.damage import parsing
from hptio.formats.hdf5.reader import OTHER_SHARDS
from hptio.storage.folder import Folder
from hptio.storage.source import Source


def groups_by_shard(index: Source) -> dict[str, set[str]]:
    """Read an index, and close it."""
    shards: dict[str, set[str]] = {}
    with closing(index), parsing(index.name, "its weight_map"):
        for group, names in read_json(index)["weight_map"].items():
            for name in names if isinstance(names, list) else [names]:
                shards.setdefault(str(name), set()).add(group)
    return shards


def read_keras(index: Source, folder: Folder, read: Read) -> Checkpoint:
    root: dict[str, Node] = {}
    with ExitStack() as opened, parsing(index.name, "the tree of its shards"):
        parts = []
        for name, groups in sorted(groups_by_shard(index).items()):
            source = folder.open(path_inside(folder, name, index.name, or_packed=True))
            parts.append(part := opened.enter_context(read(source)))
            part.omitted.pop(OTHER_SHARDS, None)
            found = dict(leaves(part.root))
            for path, leaf in found.items():
                place(root, path, leaf)
            held = (*found, *part.omitted, *part.omitted_values)
            if lacking := groups - {"/".join(("", *path[:-1])) for path in held}:
                raise CorruptError(
                    f"{part.name} lacks {min(lacking)!r:.200}, which {index.name} places there; "
                    "copy all the files of one save"
                )
        whole = whole_of(parts, root, index.name, opened)
    whole.omitted_values = {at: why for each in parts for at, why in each.omitted_values.items()}
    return whole
