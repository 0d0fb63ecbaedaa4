"""Reading JSON files, and the Hub's index that says in which shard each tensor lies."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from hptio.errors import FormatError, HptioError
from hptio.runtime import limits
from hptio.storage.folder import Folder
from hptio.storage.source import Source


def read_json(source: Source, make_object: Callable[[Any], Any] | None = None) -> Any:
    """Parse a source as JSON, within the limit on an index's size."""
    limits.INDEX_BYTES.check(source.size, source.name)
    try:
        return json.loads(source.read(0, source.size), object_pairs_hook=make_object)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{source.name} is not valid JSON: {error}") from error


def json_in(folder: Folder, path: str) -> Any:
    """Parse the JSON file at a path in a folder."""
    with closing(folder.open(path)) as source:
        return read_json(source)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict, but refuse a repeated key: one flipped bit could otherwise hide a shard."""
    if len(fields := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it repeats the key {key!r:.200}")
    return fields


def _maps_to_text(value: object) -> bool:
    return isinstance(value, dict) and all(isinstance(each, str) for each in value.values())


class ShardIndex(NamedTuple):
    """The content of `*.index.json`. No shard that it names lies outside its folder."""

    #: The shard of each tensor.
    weight_map: dict[str, str]
    #: The trailer of each .hpt shard, in hex.
    trailers: dict[str, str]
    #: Its other keys, such as `metadata`.
    others: dict[str, Any]

    @classmethod
    def read(cls, source: Source) -> "ShardIndex":
        fields = read_json(source, _without_repeats)
        fields = fields if isinstance(fields, dict) else {}
        index = cls(fields.pop("weight_map", None), fields.pop("trailers", {}), fields)
        if not (_maps_to_text(index.weight_map) and _maps_to_text(index.trailers)):
            raise FormatError(
                f"{source.name} is not an index of shards: expected a weight_map from tensors to "
                "files"
            )
        for shard in index.shards:
            path, start = PurePosixPath(shard), f"{source.name} names the shard {shard!r}, which is"
            if not shard.isprintable():
                raise FormatError(f"{start} not printable")
            if path.is_absolute() or ".." in path.parts or not path.parts or "\\" in shard:
                raise FormatError(f"{start} outside its folder")
        return index

    @classmethod
    def at(cls, folder: Folder, path: str) -> "ShardIndex":
        """Read the index at a path, or give an empty one if it is damaged."""
        with suppress(HptioError), closing(folder.open(path)) as source:
            return cls.read(source)
        return cls({}, {}, {})

    @property
    def shards(self) -> list[str]:
        return sorted(set(self.weight_map.values()))

    def renamed(self, rename: Callable[[str], str]) -> "ShardIndex":
        """The same index with each shard under a new name."""
        names = {shard: rename(shard) for shard in self.shards}
        return self._replace(
            weight_map={tensor: names[shard] for tensor, shard in self.weight_map.items()},
            trailers={rename(shard): trailer for shard, trailer in self.trailers.items()},
        )

    def encode(self) -> bytes:
        fields = self.others | {"weight_map": self.weight_map}
        fields |= {"trailers": self.trailers} if self.trailers else {}
        return json.dumps(fields, indent=2).encode() + b"\n"
