"""The files in fixtures/hpt open for ever, in hptio and in a reader made from the specification."""

import ast
import functools
import itertools
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import hptio
from hptio.compress.codecs import BLOCKS, SOURCE_DTYPES, Codec
from hptio.compress.settings import LEVELS
from hptio.formats.hpt.index import OPAQUE
from hptio.formats.hpt.predictions import PREDICTIONS
from hptio.relatives.predictions import CASTABLE
from tests.support import assert_same, index_of, plain
from tests.support.golden import FOLDER, digests, pinned, tensors, trees
from tests.support.golden.tensors import CONTENTS
from tests.support.plain.tree import KINDS

EXPECTED = CONTENTS | trees.PLAIN_TREES
PACKED = list(itertools.product(tensors.PACKED_FOLDERS, tensors.PACKED))
BLOCK_FILES = [f"{folder}/model.gguf.hpt" for folder in tensors.BLOCK_FOLDERS]
REJECTED = ["version", "feature", "codec", "dtype", "algorithm", "node"]


def as_plain(tensor):
    return plain.Tensor(tensor.dtype.value, tensor.shape, tensor.tobytes())


@functools.cache
def read_plainly(name):
    """The tree, and what of the format was met."""
    met = set()
    if name == "shards":
        return plain.read_shards(FOLDER / name, met), met
    read = plain.read_ranks if name == "ranks" else plain.read_file
    return read(FOLDER / name, met).tree, met


def test_no_golden_file_has_changed():
    assert digests(FOLDER) == pinned()


def test_every_golden_file_is_read():
    rejected = {f"reject_{what}.hpt" for what in REJECTED}
    assert {name.partition("/")[0] for name in pinned()} == {
        *EXPECTED,
        *rejected,
        *tensors.PACKED_FOLDERS,
        *tensors.BLOCK_FOLDERS,
        "base.safetensors",
        "outlined",
    }


@pytest.mark.parametrize("name", CONTENTS)
def test_hptio_gives_the_tensors(isa, name):
    found = hptio.load(FOLDER / name, framework="hptio")
    assert [(key, as_plain(each)) for key, each in found.items()] == list(CONTENTS[name].items())


@pytest.mark.parametrize("name", EXPECTED)
def test_the_plain_reader_gives_the_same(name):
    assert_same(read_plainly(name)[0], EXPECTED[name])


@pytest.mark.parametrize("algo", LEVELS)
def test_settings_are_kept(algo):
    with hptio.open(FOLDER / f"levels_{algo}.hpt") as checkpoint:
        for name, tensor in checkpoint.items():
            assert (tensor.meta.algo, f"{tensor.meta.level}_{tensor.meta.endian}") == (algo, name)


@pytest.mark.parametrize("prefix", ["tree", "delta"])
def test_hptio_gives_the_trees(prefix):
    hptio.register(trees.Box, **trees.BOX)
    assert_same(hptio.load(FOLDER / f"{prefix}_instances.hpt", trees.Instances), trees.INSTANCES)
    assert_same(hptio.load(FOLDER / f"{prefix}_bare_tensor.hpt"), trees.ARRAY)
    assert_same(hptio.load(FOLDER / f"{prefix}_builtins.hpt"), trees.builtins(trees.ARRAY))


@pytest.mark.parametrize("read", [hptio.load, lambda path: plain.read_file(path, set()).tree])
def test_what_equality_overlooks(read):
    tree = read(FOLDER / "tree_builtins.hpt")
    assert tree["tied"] is tree["mappings"][-1]["z"]
    assert_same(tree["mappings"][-1]._metadata, trees.builtins(None)["mappings"][-1]._metadata)
    assert tuple(each.default_factory for each in tree["factories"]) == trees.FACTORIES


def test_shards_with_an_outline():
    assert_same(hptio.load(FOLDER / "outlined", trees.Outlined), trees.OUTLINED)
    assert list(plain.read_shards(FOLDER / "outlined", set())) == ["first", "rest.0"]


def test_standard_values():
    assert repr(hptio.load(FOLDER / "tree_standard.hpt")) == repr(trees.STANDARD)


def test_metadata():
    path = FOLDER / "tree_builtins.hpt"
    with hptio.open(path) as checkpoint:
        assert checkpoint.metadata == trees.METADATA
    assert plain.read_file(path, set()).index["metadata"] == trees.METADATA


def test_hptio_tensors():
    tensor, dtype = hptio.load(FOLDER / "framework_hptio.hpt")
    assert as_plain(tensor) == trees.TENSOR and dtype is hptio.DType.bfloat16


def test_torch_tensors():
    import torch

    expected = torch.tensor(trees.ARRAY)
    tensor, dtype = hptio.load(FOLDER / "framework_torch.hpt")
    torch.testing.assert_close(tensor, expected)
    assert dtype is torch.bfloat16
    others = [torch.device("cuda", 1), torch.device("cpu"), torch.Size([2, 3])]
    assert_same(hptio.load(FOLDER / "tree_standard_torch.hpt"), others)


def test_jax_arrays_and_keys():
    import jax

    key_data = jax.random.key_data
    array, weak, key = hptio.load(FOLDER / "framework_jax.hpt")
    assert isinstance(array, jax.Array) and not array.weak_type
    assert_same(np.asarray(array), trees.ARRAY)
    assert (weak.weak_type, weak.item()) == (True, 1.5)
    assert (str(key.dtype), key_data(key).tolist()) == ("key<fry>", [1, 2])


def test_a_safetensors_file_comes_back_byte_for_byte(tmp_path):
    kept, original = FOLDER / "safetensors_header.hpt", (FOLDER / "base.safetensors").read_bytes()
    hptio.convert(kept, tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == original
    header = original[8 : 8 + int.from_bytes(original[:8], "little")]
    assert plain.read_file(kept, set()).index["safetensors_header"] == header


@pytest.mark.parametrize(("folder", "file"), PACKED)
def test_a_packed_file_is_a_checkpoint_and_its_original(tmp_path, folder, file):
    path, expected = FOLDER / folder / f"{file}.hpt", tensors.PACKED[file]
    contents = plain.read_file(path, set())
    assert contents.tree == (None if file == "strided.pt" else expected)
    for src in (path, contents.original):
        found = hptio.load(src, framework="hptio")
        assert {name: as_plain(each) for name, each in found.items()} == expected
    hptio.unpack(FOLDER / folder, tmp_path / "out")
    status = (again := tmp_path / "out" / file).stat()
    assert again.read_bytes() == contents.original
    # Windows has no modes, and counts time in steps of 100 ns.
    mode, tick = (0o666, 100) if os.name == "nt" else (tensors.PACKED_MODE, 1)
    assert (status.st_mode & 0o777, status.st_mtime_ns) == (
        mode,
        tensors.PACKED_MTIME // tick * tick,
    )
    assert (tmp_path / "out/config.json").read_bytes() == tensors.PACKED_CONFIG


@pytest.mark.parametrize("name", BLOCK_FILES)
def test_quantised_blocks_give_their_original(isa, tmp_path, name):
    """Each reader checks the SHA-256 that the file records."""
    hptio.unpack(FOLDER / name, again := tmp_path / "model.gguf")
    assert again.read_bytes() == plain_original(name)


@functools.cache
def plain_original(name):
    return plain.read_file(FOLDER / name, set()).original


def test_blocks_are_read_by_their_tables():
    with hptio.open(FOLDER / "tables_of_blocks.hpt") as checkpoint:
        for name, expected in CONTENTS["tables_of_blocks.hpt"].items():
            for start in range(0, 4 * 32_768, 30_000):
                part = checkpoint[name][start : start + 20_000]
                assert part.tobytes() == expected.data[2 * start :][:40_000]


def test_records_stand_in_for_the_index(tmp_path):
    data, expected = (FOLDER / "records.hpt").read_bytes(), CONTENTS["records.hpt"]
    cut = data[: index_of(data)[0]]
    assert plain.read_records(cut) == {(name,): tensor for name, tensor in expected.items()}
    with pytest.warns(hptio.HptioWarning, match="cut short"):
        hptio.convert(cut, tmp_path / "rest.hpt", skip_damaged=True)
    assert plain.read_file(tmp_path / "rest.hpt", set()).tree == expected


@pytest.mark.parametrize("what", REJECTED)
def test_what_is_unknown_is_refused(what):
    path = FOLDER / f"reject_{what}.hpt"
    with pytest.raises(hptio.FormatError, match=f" uses .*{what} .*upgrade"):
        hptio.open(path)
    with pytest.raises(plain.UnknownError, match=what):
        plain.read_file(path, set())


def test_the_golden_files_cover_the_format():
    """Where hptio has a table, that is the measure: an addition to it needs a golden file."""
    met = defaultdict(set)
    for name in [*EXPECTED, *BLOCK_FILES, *(f"{folder}/{file}.hpt" for folder, file in PACKED)]:
        for topic, *details in read_plainly(name)[1]:
            met[topic].add(tuple(details))

    def every(*choices):
        return set(itertools.product(*choices))

    endians = ["little", "big"]
    blocks = every([0], [1, 2, 4, 8]) | every([16], [2, 4, 8])
    forms = blocks | every([32], [2, 4, 8])
    assert met["codec"] == every(Codec, endians)
    assert met["dtype"] == every([dtype.value for dtype in hptio.DType], endians)
    assert met["level"] == {
        (algo, level)
        for algo, (lowest, _, highest) in LEVELS.items()
        for level in range(lowest, highest + 1)
    }
    assert met["framework"] == every(["numpy", "torch", "jax", "hptio", None])
    assert met["node"] == every([*KINDS, type(None), bool, int, float, str, bytes])
    assert met["form"] == {(codec, *form) for codec in (1, 6) for form in forms} | every(
        [6], [48], [2, 4, 8]
    )
    assert met["mode"] == {(mode, *form) for mode in range(5) for form in blocks} | every(
        [5], [0], [1, 2]
    )
    assert met["cut"] == every([3, 4]) and met["mode inside a cut"] == every([2, 3])
    assert met["blocks listed"] == every([2, 18])
    assert met["inner mode"] == every([0, 1, 2, 4])
    assert met["flat"] == every(range(5))
    assert met["gap"] == every(["short", "long"])
    assert met["band"] == every([32, 48], range(16))
    assert met["sparse"] == {(7, True, False), (10, True, True), (7, False, True)}
    assert met["bridge"] == every([False, True])
    assert met["precision"] == every([9, 10, 11])
    assert met["starts within a row"] == every([False, True])
    assert met["chunk_bytes"] == every([4096, 1 << 20])
    assert met["shared"] == every(["own", "other"])
    assert met["feature"] == every([OPAQUE, PREDICTIONS])
    assert met["prediction"] == every(["tensor", "view", "concat", "zeros", "quantised"])
    assert met["cast"] >= set(itertools.permutations(CASTABLE, 2))
    assert met["source"] == every([None, 0, 1]) and met["bases"] == every([0, 1, 2])
    assert met["blocks"] == every(BLOCKS) and met["made of"] == every(SOURCE_DTYPES)
    assert met["quantised flag"] == every([1, 2, 4], [False, True])
    assert met["base"] == every([".hpt", ".safetensors"])
    assert (1,) in met["chunk"] & met["block"] & met["span"]


def test_the_plain_reader_imports_nothing_of_hptio():
    imported = set()
    for path in Path(plain.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.module.startswith(
                "tests.support.plain"
            ):
                imported.add(node.module)
    assert imported - sys.stdlib_module_names == {"msgpack", "numpy", "zstandard"}
