"""Adds the golden files that are not pinned yet: `python -m tests.support.golden.make`.

It never replaces or remakes one. They are the evidence that old files still open.
"""

import ctypes
import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import gguf
import jax
import numpy as np
import safetensors.torch
import torch
from torch.distributed.tensor import Replicate, Shard

import hptio
import hptio.distributed
from hptio import Compress
from hptio.compress.codecs import BLOCKS
from hptio.relatives.predictions import ConcatPrediction, Leaf, ScoredPrediction, Zeros
from tests.support import index_of, ranks, saved, with_index
from tests.support.golden import FOLDER, PINS, by_hand, digests, pinned, tensors, trees
from tests.support.golden.formulas import below
from tests.support.golden.tensors import BASE, CONTENTS, LEVELS, SMALL, WIDTHS
from tests.support.plain import Tensor
from tests.support.predicted import save_predicted, view

FAST, SMALLEST = Compress("weights", level=1), Compress("weights", level=9)
# The `compress` and the base of each file that is one plain save. A base comes before its deltas.
SAVES = {
    **{
        f"dtypes_{algo}_{endian}.hpt": (Compress(algo, endian=endian), None)
        for algo in ("none", "zstd", "weights")
        for endian in ("little", "big")
    },
    **{f"planes_{dtype}.hpt": (FAST, None) for dtype in WIDTHS},
    "sifted_over_stored.hpt": (FAST, None),
    "shapes.hpt": (None, None),
    "no_tensors.hpt": (None, None),
    "several_blocks.hpt": (FAST, None),
    "tables_of_blocks.hpt": (FAST, None),
    **{f"cut_{end}.hpt": (Compress(endian=end), None) for end in ("little", "big")},
    "several_chunks.hpt": ("zstd", None),
    "modelled.hpt": (SMALLEST, None),
    "modelled_several_spans.hpt": (SMALLEST, None),
    "modelled_several_chunks.hpt": (SMALLEST, None),
    "base.hpt": (FAST, None),
    "delta_level_1.hpt": (FAST, "base.hpt"),
    "delta_level_9.hpt": (SMALLEST, "base.hpt"),
    "delta_token_planes.hpt": (FAST, "base.hpt"),
    "delta_big_endian.hpt": (Compress(endian="big"), "base.hpt"),
    "delta_few_changes.hpt": (FAST, "base.hpt"),
    "delta_chain.hpt": (SMALLEST, "delta_level_1.hpt"),
    "delta_over_safetensors.hpt": (FAST, "base.safetensors"),
    "long_base.hpt": ("zstd", None),
    "records.hpt": ("zstd", None),
    **{f"entropy_{end}.hpt": (Compress(level=9, endian=end), None) for end in ("little", "big")},
    "delta_several_chunks.hpt": (SMALLEST, "long_base.hpt"),
    "delta_token_planes_several_chunks.hpt": (FAST, "long_base.hpt"),
    "sparse_base.hpt": (FAST, None),
    "predicted_base.hpt": (FAST, None),
    "sparse_little.hpt": (None, "sparse_base.hpt"),
    "sparse_big.hpt": (Compress(endian="big"), "sparse_base.hpt"),
}
REJECTED = {
    "feature": lambda index: index.update(requires=["from the future"]),
    "codec": lambda index: index["chunks"].update(codec=b"\xff\xff"),
    "dtype": lambda index: index["layouts"][0].update(dtype="from the future"),
    "algorithm": lambda index: index["layouts"][0].update(algo="from the future"),
    "node": lambda index: index["tree"][2].__setitem__(1, ["from the future", 1]),
}


def live(tensor):
    return hptio.Tensor.frombuffer(bytearray(tensor.data), tensor.dtype, tensor.shape)


def all_live(content):
    return {name: live(tensor) for name, tensor in content.items()}


def make_safetensors(folder):
    """With an order and a spacing that no writer would choose."""
    header = {
        "b.c": {"shape": [100], "dtype": "BF16", "data_offsets": [0, 200]},
        "__metadata__": {"format": "pt"},
        "a": {"dtype": "F32", "shape": [5, 7], "data_offsets": [200, 340]},
    }
    text = json.dumps(header, indent=1).encode() + b"   "
    data = len(text).to_bytes(8, "little") + text + SMALL["b.c"].data + SMALL["a"].data
    (folder / "base.safetensors").write_bytes(data)
    hptio.convert(folder / "base.safetensors", folder / "safetensors_header.hpt")


def make_tensors(folder):
    for name, (compress, base) in SAVES.items():
        hptio.save(
            all_live(CONTENTS[name]), folder / name, compress=compress, base=base and folder / base
        )
    for algo in LEVELS:
        with hptio.Writer(folder / f"levels_{algo}.hpt") as writer:
            for name, tensor in CONTENTS[f"levels_{algo}.hpt"].items():
                level, endian = name.split("_")
                writer.add(name, live(tensor), Compress(algo, level=int(level), endian=endian))
    hptio.save(all_live(CONTENTS["shards"]), folder / "shards", format="hpt", max_shard_size=200)


def make_packed(folder):
    source = folder.parent / "source"
    (source / "copy").mkdir(parents=True)
    (source / "config.json").write_bytes(tensors.PACKED_CONFIG)
    for name, content in tensors.PACKED.items():
        state = {key: live(tensor).torch() for key, tensor in content.items()}
        if name == "strided.pt":
            state = {key: tensor.T.contiguous().T for key, tensor in state.items()}
        save = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
        save(state, source / name)
        os.chmod(source / name, tensors.PACKED_MODE)
        os.utime(source / name, ns=(0, tensors.PACKED_MTIME))
    for name in tensors.PACKED_FOLDERS:
        hptio.pack(source, folder / name, compress=Compress(endian=name.removeprefix("packed_")))


def make_trees(folder):
    hptio.register(trees.Box, **trees.BOX)
    array = trees.ARRAY
    for name, tree in {
        "builtins": trees.builtins(array),
        "instances": trees.INSTANCES,
        "bare_tensor": array,
    }.items():
        hptio.save(tree, folder / f"tree_{name}.hpt", metadata=trees.METADATA)
        hptio.save(tree, folder / f"delta_{name}.hpt", base=folder / f"tree_{name}.hpt")
    hptio.save(trees.OUTLINED, folder / "outlined", format="hpt", max_shard_size=4)
    hptio.save(trees.STANDARD, folder / "tree_standard.hpt")
    of_torch = [torch.device("cuda", 1), torch.device("cpu"), torch.Size([2, 3])]
    hptio.save(of_torch, folder / "tree_standard_torch.hpt")
    key = jax.random.wrap_key_data(np.array([1, 2], np.uint32), impl="threefry2x32")
    for name, tree in {
        "hptio": [hptio.Tensor(array), hptio.DType("bfloat16")],
        "torch": [torch.tensor(array), torch.bfloat16],
        "jax": [jax.numpy.asarray(array), jax.numpy.asarray(1.5), key],
    }.items():
        hptio.save(tree, folder / f"framework_{name}.hpt")


def make_by_hand(folder):
    def write(name, data):
        (folder / name).write_bytes(data)

    small = saved(all_live(SMALL))
    write("reject_version.hpt", by_hand.with_version(small, 0xFFFF))
    for name, edit in REJECTED.items():
        write(f"reject_{name}.hpt", with_index(small, edit))

    hptio.save(
        all_live(SMALL), folder / "unknown_keys.hpt", base=folder / "delta_over_safetensors.hpt"
    )
    data = (folder / "unknown_keys.hpt").read_bytes()
    write("unknown_keys.hpt", with_index(data, by_hand.add_unknown_keys))

    for name, stored in by_hand.CHUNKS.items():
        write(name, by_hand.with_chunks_of(saved(all_live(CONTENTS[name])), [[(1, stored)]]))

    whole = CONTENTS["small_chunks.hpt"]["w"]
    parts = [whole.data[start : start + 4096] for start in range(0, len(whole.data), 4096)]
    files = [
        saved(live(Tensor(whole.dtype, (len(part) // 4,), part)), compress=algo)
        for part, algo in zip(
            parts, ["weights", "none", "zstd", "gzip", "deflate", "zlib"], strict=True
        )
    ]
    write(
        "small_chunks.hpt",
        by_hand.with_chunks_of(
            saved({"w": live(whole)}), [map(by_hand.only_chunk, files)], chunk_bytes=4096
        ),
    )

    name = "delta_sign_moved.hpt"
    hptio.save(all_live(CONTENTS[name]), folder / name, base=folder / "base.hpt")
    template = (folder / name).read_bytes()
    differences = [by_hand.difference(tensor, BASE[key]) for key, tensor in CONTENTS[name].items()]
    groups = [
        [(6, by_hand.only_chunk(saved(live(each), compress=FAST))[1])] for each in differences
    ]
    write(name, by_hand.with_chunks_of(template, groups, base=index_of(template)[1]["base"]))


def make_predicted(folder):
    def casts(leaf):
        return {name: leaf(name.split()[0], 0) for name in CONTENTS["predicted_casts.hpt"]}

    def layouts(leaf):
        columns = view(leaf("grid", 0), 160, (5, 5), (50, 2))
        return {
            "half of the average": leaf("average"),
            "average": leaf("turned"),
            "turned": view(leaf("grid", 0), 0, (50, 24), (1, 50)),
            "joined": ConcatPrediction((columns, Zeros(10), leaf("a", 1)), 5),
        }

    bases = [folder / "predicted_base.hpt", folder / "base.safetensors"]
    for make in casts, layouts:
        name = f"predicted_{make.__name__}.hpt"
        save_predicted(all_live(CONTENTS[name]), folder / name, make, bases)


def make_blocks(folder):
    """With llama.cpp's own quantisers, from its library `libggml-base.so`."""
    quantise = ctypes.CDLL("libggml-base.so").ggml_quantize_chunk
    quantise.argtypes = [
        ctypes.c_int,
        *[ctypes.c_void_p] * 2,
        *[ctypes.c_int64] * 3,
        ctypes.c_void_p,
    ]
    base = folder / "predicted_blocks_base.hpt"
    hptio.save(all_live(tensors.BLOCKS_BASE), base, compress="none")
    writer, sources = gguf.GGUFWriter(source := folder.parent / "model.gguf", "llama"), {}
    for (kind, block), dtype in zip(BLOCKS.items(), itertools.cycle(tensors.BLOCKS_BASE)):
        values = live(tensors.BLOCKS_BASE[dtype]).astype("float32").numpy()
        # From the weights themselves; from a float16 copy, by importance; and from a fine-tune.
        tuned = values * (1 + (below(9, values.size, 14).reshape(values.shape) - 4) / 64)
        ways = {"same": values, "weighted": values.astype("f2"), "tuned": tuned}
        for way, given in ways.items():
            type_, given = gguf.GGMLQuantizationType[kind], np.array(given, np.float32)
            out = np.zeros((20, 256 // block.values * block.nbytes), np.uint8)
            importance = np.array(below(9, 256, 15) + 1, np.float32)
            weights = importance.ctypes.data if way == "weighted" else None
            quantise(type_, given.ctypes.data, out.ctypes.data, 0, 20, 256, weights)
            writer.add_tensor(f"{kind}.{way}", out, raw_dtype=type_)
            sources[f"{kind}.{way}"] = dtype
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def named(names, placements, bases, workers):
        pairs = ((leaf.tensor, sources[each[0]]) for leaf, each in names.items() if each)
        return {t: ScoredPrediction(0, Leaf(0, name, bases[0].tensors[name])) for t, name in pairs}

    with (
        mock.patch("hptio.formats.hpt.framing.CHUNK_BYTES", 4096),
        mock.patch("hptio.formats.hpt.encoder.find_counterparts", named),
        mock.patch("hptio.formats.hpt.encoder.matches_within", lambda *_: {}),
    ):
        for name in tensors.BLOCK_FOLDERS:
            (folder / name).mkdir()
            compress = Compress(endian=name.rpartition("_")[2])
            hptio.pack(source, folder / name / "model.gguf.hpt", base=base, compress=compress)


def save_from_rank(rank, folder):
    state = {name: tensor.torch() for name, tensor in all_live(CONTENTS["ranks"]).items()}
    mesh = ranks.mesh_of(2, 2)
    state["grid"] = ranks.spread(state["grid"], mesh, Shard(0), Shard(1))
    state["rows"] = ranks.spread(state["rows"], mesh, Replicate(), Shard(0))
    hptio.distributed.save(state, folder)


def add_new(made):
    taken = {name.partition("/")[0] for name in pinned() | digests(FOLDER)}
    with PINS.open("a") as pins:
        for name, digest in digests(made).items():
            if name.partition("/")[0] not in taken:
                (FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(made / name, FOLDER / name)
                print(f"{digest}  {name}", file=pins)
                print("added", name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (made := Path(scratch, "made")).mkdir()
        for make in (make_safetensors, make_tensors, make_packed, make_trees, make_by_hand):
            make(made)
        make_predicted(made)
        if f"{tensors.BLOCK_FOLDERS[0]}/model.gguf.hpt" not in pinned():
            make_blocks(made)
        ranks.run(save_from_rank, 4, f"{made}/ranks")
        add_new(made)
