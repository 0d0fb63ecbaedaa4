"""Small checkpoints of every kind, and which tensors each of their bytes belongs to."""

import itertools
import json
import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.numpy

import hptio
from hptio import Compress, DType
from tests.folders.test_ranks_format import file_of, write_folder
from tests.support import ALGOS, index_of, noise, weights
from tests.support.steps import stepped

CHUNK_BYTES = 4096
OVER_BASE = 6, 7, 10


@dataclass
class Target:
    """A file to damage."""

    path: Path
    #: (start, stop, names): what is lost with a byte there. None where that cannot be foretold.
    regions: list
    #: What is lost if the file does not open. None if that is the whole checkpoint.
    held: set | None = None

    def lost_with(self, at):
        return next((names for start, stop, names in self.regions if start <= at < stop), set())


@dataclass
class Victim:
    src: Path
    tree: dict
    targets: list


def chunks_of(path):
    """(name, number in its tensor, codec, start, stop), for a flat file without ties."""
    _, index = index_of(path.read_bytes())
    columns = zip(
        index["chunks"]["codec"],
        np.frombuffer(index["chunks"]["size"], "<u4").tolist(),
        strict=True,
    )
    layouts = np.frombuffer(index["tensors"]["layout"], "<u4")
    offsets = np.frombuffer(index["tensors"]["offset"], "<u8").tolist()
    for name, layout, start in zip(index["tree"][1], layouts, offsets, strict=True):
        fields = index["layouts"][layout]
        count = -(-DType(fields["dtype"]).nbytes(fields["shape"]) // index["chunk_bytes"])
        for number, (codec, size) in enumerate(itertools.islice(columns, count)):
            yield name, number, codec, start, start + size
            start += size


def hpt_target(path, held=None, lost=lambda name, number: {name}):
    data = path.read_bytes()
    regions = [
        (start, stop, lost(name, number)) for name, number, _, start, stop in chunks_of(path)
    ]
    frame = [(0, 16), (index_of(data)[0], len(data) - 32), (len(data) - 32, len(data))]
    return Target(path, [*regions, *((*ends, held) for ends in frame)], held)


def safetensors_target(path, held, lost):
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    regions = [(0, end, None)]
    for name, fields in json.loads(data[8:end]).items():
        first, last = (end + at for at in fields["data_offsets"])
        for number, start in enumerate(range(first, last, CHUNK_BYTES)):
            regions.append((start, min(start + CHUNK_BYTES, last), lost(name, number)))
    return Target(path, regions, held)


def save(tree, dest, **options):
    """With the smallest chunks, so that a small tensor has several."""
    with mock.patch("hptio.formats.hpt.framing.CHUNK_BYTES", CHUNK_BYTES):
        hptio.save(tree, dest, durable=False, **options)


def model():
    return {
        "w0": weights((50, 70), "float16"),
        "w1": weights((40, 30), seed=1),
        "w2": np.arange(700) % 7,
        "w3": noise((9, 11), "uint8"),
    }


def single(folder, compress):
    save(model(), folder / "x.hpt", compress=compress)
    return Victim(folder / "x.hpt", model(), [hpt_target(folder / "x.hpt")])


def skewed(folder):
    """Mostly one byte, for which level 9 takes the entropy codec."""
    codes = np.random.default_rng(0).geometric(0.8, 20_000).astype(np.uint8)
    tree = {"codes": codes, "bias": weights(9)}
    hptio.save(tree, folder / "x.hpt", compress=Compress(level=9), durable=False)
    return Victim(folder / "x.hpt", tree, [hpt_target(folder / "x.hpt")])


def modelled(folder):
    """Rows and columns of very different scales, which level 9 models."""
    scales = np.exp2(np.arange(128) * 5 % 11)
    matrix = (weights((128, 128)) * scales * scales[:, None]).astype(DType.bfloat16.numpy)
    tree = {"matrix": matrix, "bias": weights(9)}
    hptio.save(tree, folder / "x.hpt", compress=Compress("weights", level=9), durable=False)
    return Victim(folder / "x.hpt", tree, [hpt_target(folder / "x.hpt")])


def _leaning(*paths):
    """The names lost with a chunk of the base, and with all of it."""
    found = {
        (name, number)
        for path in paths
        for name, number, codec, _, _ in chunks_of(path)
        if codec in OVER_BASE
    }
    return (
        {name for name, _ in found},
        lambda name, number: {name} if (name, number) in found else set(),
    )


def _shard_targets(folder):
    index = folder / "model.hpt.index.json"
    held = defaultdict(set)
    for name, shard in json.loads(index.read_text())["weight_map"].items():
        held[shard].add(name)
    targets = [hpt_target(folder / shard, names) for shard, names in held.items()]
    return [*targets, Target(index, [(0, index.stat().st_size, None)])]


def delta(folder, base_name, max_shard_size=None):
    """With changed, unchanged and unrelated chunks."""
    base, tuned = folder / base_name, model()
    if base.suffix == ".safetensors":
        safetensors.numpy.save_file(model(), base)
    else:
        save(model(), base)
    tuned["w0"][:20, ::9] *= 1.01
    tuned["w1"].reshape(-1)[1024:] = 0
    tuned["w3"] = noise((9, 11), "uint8", seed=5)
    src = folder / ("tuned" if max_shard_size else "tuned.hpt")
    save(tuned, src, base=base, max_shard_size=max_shard_size)
    targets = _shard_targets(src) if max_shard_size else [hpt_target(src)]
    of_base = safetensors_target if base.suffix == ".safetensors" else hpt_target
    leaning = _leaning(*(each.path for each in targets if each.path.suffix == ".hpt"))
    return Victim(src, tuned, [*targets, of_base(base, *leaning)])


def cut(folder):
    tree = {"w": weights((100, 200)).astype(np.float16)}
    hptio.save(tree, folder / "x.hpt", durable=False)
    return Victim(folder / "x.hpt", tree, [hpt_target(folder / "x.hpt")])


def sparse(folder):
    base = {"w": weights((100, 200), "bfloat16")}
    tree = {"w": stepped(base["w"])}
    hptio.save(base, folder / "base.hpt", durable=False)
    hptio.save(tree, folder / "x.hpt", base=folder / "base.hpt", durable=False)
    return Victim(folder / "x.hpt", tree, [hpt_target(folder / "x.hpt")])


def predicted(folder):
    """A transpose of the base in another dtype, and a cast of that within the file."""
    base = {"w": weights((60, 70), "bfloat16")}
    full = base["w"].T.astype(np.float32) * (1 + weights((70, 60), seed=1))
    tree = {"full": full, "half": full.astype(np.float16)}
    hptio.save(base, folder / "base.hpt", durable=False)
    hptio.save(tree, folder / "x.hpt", base=folder / "base.hpt", durable=False)
    return Victim(folder / "x.hpt", tree, [hpt_target(folder / "x.hpt", None, lambda *_: {*tree})])


def sharded(folder):
    save(model(), folder, max_shard_size=6000)
    return Victim(folder, model(), _shard_targets(folder))


def ranks(folder):
    tree = {"a": weights((7, 6)), "b": weights((4, 9), seed=1), "c": np.arange(30)}
    write_folder(folder, tree, {"a": [[4, 3], [6]], "b": [[4], [5, 4]], "c": [[30]]}, count=3)
    manifest = folder / "ranks.manifest"
    targets = [Target(manifest, [(0, manifest.stat().st_size, None)])]
    for path in (file_of(folder, rank) for rank in range(3)):
        held = {name[0] for name, *_ in chunks_of(path)}
        targets.append(hpt_target(path, held, lambda name, _: {name[0]}))
    return Victim(folder, tree, targets)


VICTIMS = {
    **{algo: lambda folder, algo=algo: single(folder, algo) for algo in ALGOS},
    "big-endian zstd": lambda folder: single(folder, Compress("zstd", endian="big")),
    "big-endian none": lambda folder: single(folder, Compress("none", endian="big")),
    "level 9": lambda folder: single(folder, Compress(level=9)),
    "modelled": modelled,
    "entropy": skewed,
    "cut planes": cut,
    "delta over hpt": lambda folder: delta(folder, "base.hpt"),
    "delta over safetensors": lambda folder: delta(folder, "base.safetensors"),
    "sharded delta": lambda folder: delta(folder, "base.safetensors", 12_000),
    "sparse delta": sparse,
    "predicted": predicted,
    "shards": sharded,
    "ranks": ranks,
}
