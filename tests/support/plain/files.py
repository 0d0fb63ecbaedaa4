"""A whole file with its chain of bases, and a set of shards."""

import json
from dataclasses import dataclass

from tests.support.plain.container import Tensor, read_index, read_tensors
from tests.support.plain.packed import original_of, sharing
from tests.support.plain.tree import named_tensors, read_node
from tests.support.plain.wire import Cursor

SAFETENSORS_DTYPES = {"U8": "uint8", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}


@dataclass
class Contents:
    tree: object
    index: dict  # or the body of a manifest
    original: bytes | None = None


def read_file(path, met):
    data = path.read_bytes()
    index, index_offset = read_index(data)
    first = index.get("base", {"name": None})
    places = [] if first["name"] is None else [first, *first.get("others", [])]
    met.add(("bases", len(places)))
    bases = [_read_base(path.parent / each["location"], met) for each in places]
    shared = sharing(index, lambda location: read_file(path.parent / location, met).original, met)
    tensors = read_tensors(data, index, index_offset, bases, met, shared)
    original = original_of(index, tensors) if "envelope" in index else None
    met.update(("feature", feature) for feature in index["requires"])
    return Contents(read_node(index["tree"], tensors, met), index, original)


def read_shards(folder, met):
    """The tensors by name."""
    index = json.loads((folder / "model.hpt.index.json").read_text())
    weight_map = index["weight_map"]
    for file, trailer in index.get("trailers", {}).items():
        assert (folder / file).read_bytes()[-32:].hex() == trailer
    shards = {file: read_file(folder / file, met).tree for file in set(weight_map.values())}
    assert all(name in weight_map for shard in shards.values() for name in shard)
    return {name: shards[file][name] for name, file in weight_map.items()}


def _read_base(path, met):
    met.add(("base", path.suffix))
    if path.suffix == ".hpt":
        return dict(named_tensors(read_file(path, met).tree))
    cursor = Cursor(path.read_bytes())
    header = json.loads(cursor.take(cursor.integer(8)))
    header.pop("__metadata__", None)
    data = cursor.data[cursor.at :]
    return {
        name: Tensor(
            SAFETENSORS_DTYPES[entry["dtype"]],
            tuple(entry["shape"]),
            data[slice(*entry["data_offsets"])],
        )
        for name, entry in header.items()
    }
