"""The safetensors files of torch's `HuggingFaceStorageWriter`, in which each rank saves slices.

Each file's metadata says where its slices start. No file has the shape of a whole tensor.
"""

import json
from collections import defaultdict
from contextlib import ExitStack

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.stored import check_shape
from hptio.errors import FormatError
from hptio.folders.names import SLICES_FILE
from hptio.folders.packed import original_name
from hptio.folders.sets.inside import Read
from hptio.folders.sets.joining import Box, Joiner, whole_of
from hptio.formats.common.damage import parsing
from hptio.storage.folder import Folder

OFFSETS_KEY = "DCP_SHARDING_INFO"


def boxes_in(part: Checkpoint) -> dict[str, Box]:
    """Each tensor of one file, with its offsets in the whole."""
    if OFFSETS_KEY not in part.metadata:
        raise FormatError(f"{part.name} has no {OFFSETS_KEY}, so its slices cannot be placed")
    with parsing(part.name, f"its {OFFSETS_KEY}"):
        stated = json.loads(part.metadata[OFFSETS_KEY])
        boxes = {name: (tuple(stated[name]["saved_offsets"]), part[name]) for name in part}
        for offsets, _ in boxes.values():
            check_shape(offsets, part.name)
    return boxes


def _joined(name: str, boxes: list[Box], joiner: Joiner) -> StoredTensor:
    # A rank that gets no rows of a tensor saves an empty slice.
    if not (filled := [box for box in boxes if box[1].nbytes]):
        return boxes[0][1]
    ends = [map(sum, zip(offsets, each.shape, strict=True)) for offsets, each in filled]
    return joiner.joined(name, tuple(map(max, zip(*ends, strict=True))), filled)


def read_slices(folder: Folder, names: list[str], read: Read) -> Checkpoint:
    where = f"the set of ranks' files in {folder.name or '.'}"
    names = [n for n in names if original_name(n) == n or original_name(n) not in names]
    files = [match for name in names if (match := SLICES_FILE.fullmatch(name))]
    if len(counts := {int(each["count"]) for each in files}) > 1:
        raise FormatError(f"{where} is of several saves; move the older files away")
    with ExitStack() as opened, parsing(where, "their layout"):
        parts = [opened.enter_context(read(folder.open(name))) for name in names]
        boxes: dict[str, list[Box]] = defaultdict(list)
        for part in parts:
            for name, box in boxes_in(part).items():
                boxes[name].append(box)
        joiner = Joiner(where, opened)
        root = {name: _joined(name, each, joiner) for name, each in boxes.items()}
        whole = whole_of(parts, root, folder.name, opened, without=(OFFSETS_KEY, "DCP_VERSION"))
    count = counts.pop()
    if absent := set(range(1, count + 1)) - {int(each["number"]) for each in files}:
        whole.omitted[("<other shards>",)] = f"no rank's file {min(absent)} of {count} is there"
    # Whole tensors, as of a pipeline's stage, leave no gap between slices.
    ranks = {int(each["rank"]) for each in files}
    if absent := set(range(1, len(ranks) + 1)) - ranks:
        whole.omitted[("<other ranks>",)] = f"no file shard-{min(absent):05}-* is there"
    return whole
