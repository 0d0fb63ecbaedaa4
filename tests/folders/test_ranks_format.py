"""Folders of ranks, made here from the text of docs/reference/format.md. NumPy is the oracle."""

import itertools
import struct

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import hptio
from hptio.commands.info import summarise
from hptio.runtime._core import crc32c
from tests.support import assert_same, chunk_ranges, chunks_read, run_python, weights

MIB = 1 << 20
SAVE = bytes(range(8))
ARRAYS = {"a": weights((7, 5, 3)), "scalar": np.array(2.5), "empty": np.empty((2, 0), "int8")}
CUTS = {"a": [[3, 3, 1], [2, 3], [3]], "scalar": [], "empty": [[2], []]}


def file_of(folder, rank, save=SAVE):
    return folder / f"rank-{rank:05}-{save.hex()}.hpt"


def write_manifest(folder, fields, version=1):
    body = msgpack.packb(fields)
    header = struct.pack("<8sIQI", b"\x89HPR\r\n\x1a\n", version, len(body), crc32c(body))
    (folder / "ranks.manifest").write_bytes(header + struct.pack("<I", crc32c(header)) + body)


def write_folder(folder, arrays=ARRAYS, cuts=CUTS, count=2, save=SAVE):
    """The pieces are dealt out in turn. Returns the manifest's fields."""
    folder.mkdir(exist_ok=True)
    files, tensors, turns = [{} for _ in range(count)], [], itertools.cycle(range(count))
    for name, array in arrays.items():
        edges = [itertools.pairwise([0, *itertools.accumulate(axis)]) for axis in cuts[name]]
        ranks = []
        for box in itertools.product(*edges):
            ranks.append(next(turns))
            files[ranks[-1]][f"{name}{box}"] = array[(*(slice(*ends) for ends in box), ...)]
        tensors.append(
            {
                "dtype": array.dtype.name,
                "framework": "numpy",
                "cuts": cuts[name],
                "ranks": np.array(ranks, "<u4").tobytes(),
            }
        )
    for rank, pieces in enumerate(files):
        metadata = {"save": save.hex(), "rank": str(rank)}
        path = file_of(folder, rank, save)
        hptio.save(pieces, path, compress="none", metadata=metadata, durable=False)
    fields = {
        "requires": [],
        "metadata": {},
        "save": save,
        "trailers": [file_of(folder, rank, save).read_bytes()[-32:] for rank in range(count)],
        "tensors": tensors,
        "tree": ["dict", list(arrays), [["tensor", n] for n in range(len(arrays))], None],
    }
    write_manifest(folder, fields)
    return fields


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_folder(folder)
    return folder


def test_every_tool_reads_whole_tensors(intact, tmp_path):
    assert_same(hptio.load(intact), ARRAYS)
    assert_same(hptio.load(intact / "ranks.manifest", mmap=True), ARRAYS)
    assert hptio.verify(intact).checksums
    hptio.convert(intact, tmp_path / "whole.npz")
    assert_same(dict(np.load(tmp_path / "whole.npz")), ARRAYS)
    info = summarise(intact)
    assert info["stored_bytes"] == sum(file.stat().st_size for file in intact.iterdir())
    assert [row["stored_bytes"] for row in info["tensors"]] == [420, 8, 0]


def test_torch_is_not_needed(intact):
    code = "import sys, hptio; hptio.load(sys.argv[1]); print('torch' in sys.modules)"
    assert run_python(code, intact).stdout == "False\n"


@settings(max_examples=200)
@given(st.data())
def test_slices_are_numpys(intact, data):
    name = data.draw(st.sampled_from(["a", "a", "a", "scalar", "empty"]))
    index = data.draw(basic_indices(ARRAYS[name].shape, allow_newaxis=True))
    with hptio.open(intact) as checkpoint:
        assert_same(checkpoint[name][index], ARRAYS[name][index])


@pytest.fixture
def fetched():
    with chunks_read() as sizes:
        yield sizes


def test_columns_cost_only_their_chunks(tmp_path, fetched):
    array = np.arange(4 * MIB, dtype="int32").reshape(4096, 1024)
    write_folder(tmp_path, {"a": array}, {"a": [[4096], [128] * 8]}, 8)
    with hptio.open(tmp_path) as checkpoint:
        assert_same(checkpoint["a"][:100, 130:140], array[:100, 130:140])
    assert fetched == [MIB]
    fetched.clear()
    # Writers ask for a mebibyte at a time, and each of those crosses all eight pieces.
    hptio.convert(tmp_path, tmp_path / "whole.npz", threads=1)
    assert sum(fetched) == array.nbytes
    assert_same(np.load(tmp_path / "whole.npz")["a"], array)


def test_large_uneven_pieces(tmp_path):
    array = np.arange(3001 * 1003, dtype="int32").reshape(3001, 1003)
    write_folder(tmp_path, {"a": array}, {"a": [[1501, 1500], [500, 500, 3]]}, 3)
    assert_same(hptio.load(tmp_path)["a"], array)
    hptio.convert(tmp_path, tmp_path / "whole.npz")
    assert_same(np.load(tmp_path / "whole.npz")["a"], array)


def test_an_open_checkpoint_outlasts_its_files(tmp_path):
    write_folder(tmp_path)
    with hptio.open(tmp_path) as checkpoint:
        for file in tmp_path.iterdir():
            file.unlink()
        assert_same(checkpoint["a"].read(), ARRAYS["a"])


def test_no_other_file_can_stand_in(tmp_path):
    cuts = {"a": [[2, 2]]}
    folder, stale, altered = (tmp_path / name for name in ("folder", "stale", "altered"))
    write_folder(folder, {"a": np.zeros(4)}, cuts)
    write_folder(stale, {"a": np.ones(4)}, cuts, save=bytes(8))
    write_folder(altered, {"a": np.ones(4)}, cuts)
    target = file_of(folder, 1)
    others = [file_of(folder, 0), file_of(stale, 1, bytes(8)), file_of(altered, 1)]
    for data in [*(other.read_bytes() for other in others), target.read_bytes()[:-1], b""]:
        target.write_bytes(data)
        with pytest.raises(hptio.CorruptError, match="not what rank 1 wrote"):
            hptio.open(folder)
    target.unlink()
    with pytest.raises(hptio.CorruptError, match="the file of rank 1"):
        hptio.open(folder)


def test_a_damaged_piece_is_named(tmp_path):
    write_folder(tmp_path)
    data = bytearray(file_of(tmp_path, 1).read_bytes())
    data[chunk_ranges(data)[0][0]] ^= 1
    file_of(tmp_path, 1).write_bytes(data)
    with pytest.raises(hptio.CorruptError) as caught:
        hptio.verify(tmp_path)
    assert caught.value.tensors == ("a",)


def test_every_byte_of_the_manifest_is_checked(tmp_path):
    write_folder(tmp_path)
    path = tmp_path / "ranks.manifest"
    data = path.read_bytes()
    flipped = (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(len(data)))
    for damaged in [*flipped, *(data[:size] for size in range(1, len(data), 7)), data + b"\0"]:
        path.write_bytes(damaged)
        with pytest.raises(hptio.CorruptError):
            hptio.open(tmp_path)


def ranks(*numbers):
    return np.array(numbers, "<u4").tobytes()


@pytest.mark.parametrize(
    ("top", "tensor", "error", "message"),
    [
        ({"save": b"../../x"}, {}, hptio.CorruptError, "has 7 bytes"),
        ({"save": "../../xy"}, {}, hptio.CorruptError, "expected bytes"),
        ({"trailers": [b""] * 2}, {}, hptio.CorruptError, "wrong size"),
        ({"tree": ["tensor", 3]}, {}, hptio.CorruptError, "malformed"),
        ({"tree": ["rope"]}, {}, hptio.FormatError, "upgrade"),
        ({"requires": ["later"]}, {}, hptio.FormatError, "upgrade"),
        ({}, {"dtype": "float4_e2m1fn_x2"}, hptio.FormatError, "upgrade"),
        ({}, {"dtype": "int32"}, hptio.CorruptError, "expected a int32 piece"),
        ({}, {"ranks": ranks(0, 1, 0, 1, 0)}, hptio.CorruptError, "needs 6 pieces"),
        ({}, {"ranks": ranks(0, 1, 0, 1, 0, 2)}, hptio.CorruptError, "rank 2, of 2"),
        ({}, {"ranks": ranks(0, 0, 0, 1, 0, 1)}, hptio.CorruptError, "not what rank 0 wrote"),
        ({}, {"cuts": [[3, 1, 3], [2, 3], [3]]}, hptio.CorruptError, r"shape \(1, 2, 3\)"),
        ({}, {"cuts": [[3, 4, 0], [2, 3], [3]]}, hptio.CorruptError, "empty"),
        ({}, {"cuts": [[2**60] * 3, [2, 3], [3]]}, hptio.LimitError, "the limit"),
    ],
)
def test_a_manifest_that_misdescribes_its_files(tmp_path, top, tensor, error, message):
    fields = write_folder(tmp_path)
    fields["tensors"][0] |= tensor
    write_manifest(tmp_path, fields | top)
    with pytest.raises(error, match=message):
        hptio.open(tmp_path)


def test_later_keys_are_ignored_and_later_versions_refused(tmp_path):
    fields = write_folder(tmp_path)
    write_manifest(tmp_path, fields | {"later": 1})
    assert_same(hptio.load(tmp_path), ARRAYS)
    write_manifest(tmp_path, fields, version=2)
    with pytest.raises(hptio.FormatError, match=r"version 2.*upgrade"):
        hptio.open(tmp_path)


def test_the_files_of_an_unfinished_save_are_never_taken_for_weights(tmp_path):
    write_folder(tmp_path, count=1)
    manifest = (tmp_path / "ranks.manifest").read_bytes()
    (tmp_path / "ranks.manifest").unlink()
    with pytest.raises(hptio.FormatError, match="never finished"):
        hptio.open(tmp_path)
    with pytest.raises(hptio.FormatError, match="name the folder"):
        hptio.open(manifest)
    hptio.save({"b": np.ones(2)}, tmp_path)
    assert list(hptio.load(tmp_path)) == ["b"]
