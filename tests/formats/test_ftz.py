"""Hpt's format, judged by files that Hpt wrote and by what its readers demand."""

import hashlib
import json
import zlib
from dataclasses import dataclass, make_dataclass
from functools import reduce
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest

import hptio
from hptio import Compress, CorruptError, FormatError, HptioWarning, LimitError, Savable
from tests.support import assert_same, bits, noise, saved, weights
from tests.support.foreign import FTZ_DTYPES, each, ftz_bytes, ftz_record, read_as_hpt_would

FIXTURES = Path(__file__).parents[2] / "fixtures" / "ftz"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text("utf-8"))


def child(node, key):
    return node[int(key) if isinstance(node, list) else key]


@pytest.mark.parametrize("name", EXPECTED)
def test_hpts_own_files_read_and_convert(name):
    with hptio.open(FIXTURES / name) as checkpoint:
        assert list(checkpoint) == [tensor["name"] for tensor in EXPECTED[name]["tensors"]]
        for expected in EXPECTED[name]["tensors"]:
            tensor = checkpoint[expected["name"]]
            assert tensor.dtype == FTZ_DTYPES[expected["dtype"].replace("size", "64")]
            assert list(tensor.shape) == expected["shape"]
            assert hashlib.sha256(tensor.read().tobytes()).hexdigest() == expected["sha256"]
            assert (tensor.meta.endian == "big") == (expected["endian"] == "Big")
        for path, value in EXPECTED[name]["values"].items():
            assert_same(reduce(child, path.split("."), checkpoint.tree), value)
        again = saved(checkpoint, format="ftz", compress=Compress("gzip", level=1))
    assert (b'"compress_algo"' in again) == (EXPECTED[name]["flavour"] == "saver")
    assert_same(read_as_hpt_would(again), hptio.load(FIXTURES / name))


@dataclass
class Layer:
    weight: Annotated[np.ndarray, Compress("zlib")]
    bias: np.ndarray | None


@dataclass
class Early(Savable):
    name: str
    layers: list[Layer]
    eps: float


def test_a_struct_loads_into_a_savable_and_saves_as_one(tmp_path):
    net = Early.load(FIXTURES / "02_early_struct_endian.ftz")
    assert (net.name, net.eps, net.layers[1].bias) == ("early", 0.001, None)
    assert net.layers[0].weight[0].tolist() == [-28.75, -27, -25.25]
    net.save(tmp_path / "x.ftz")
    assert_same(Early.load(tmp_path / "x.ftz"), net)
    assert Early.read_meta(tmp_path / "x.ftz").layers[0].weight.algo == "zlib"


@pytest.mark.parametrize("algo", ["none", "gzip", "deflate", "zlib"])
def test_chunks_hold_whole_rows(algo):
    arrays = {"rows": weights((3, 100, 1001)), "long": weights((2, 300_000)), 'é"(': np.array(1.5)}
    data = saved(arrays, format="ftz", compress=Compress(algo, level=0))
    assert each(bits, read_as_hpt_would(data)) == each(bits, arrays) == each(bits, hptio.load(data))
    assert hptio.verify(data).checksums == (algo in ("gzip", "zlib"))


def test_the_quirks_of_old_versions():
    raw = np.arange(4, dtype=np.int32).tobytes()
    deflated = zlib.compress(raw, wbits=-15)
    document = {
        "x": ftz_record([4], "I32", [[0, 30, 16, 16]]),
        "narrow": ftz_record([4], "isize", [[0, 46, 16, 16]]),
        "mislabelled": ftz_record([4], "i32", [[0, 62, len(deflated), 16]], "Zlib"),
        "repeated": ftz_record([4], "i32", [[0, 62 + len(deflated), 16, 16]]),
    }
    document["x"]["shape"], document["x"]["strides"] = [2, 2], [2, 1]
    text = json.dumps(document).replace('"repeated"', '"x"').replace("narrow", "tab\t")
    loaded = hptio.load(ftz_bytes(text, raw + raw + deflated + raw))
    assert_same(loaded, dict.fromkeys(["x", "tab\t", "mislabelled"], np.arange(4, dtype=np.int32)))


def test_a_value_without_tensors(tmp_path):
    (tmp_path / "x.ftz").write_text('{"shape":[1],"dtype":"f32"}')
    value = hptio.load(tmp_path / "x.ftz")
    assert value == {"shape": [1], "dtype": "f32"} == read_as_hpt_would(saved(value, format="ftz"))


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (b"FASTTENSORFASTTENSORHPLACEHOLD1234", CorruptError, "never finished"),
        (ftz_bytes({"x": {"shapf": [1]}}, b"1"), CorruptError, "expected a chunk at 30"),
        (ftz_bytes(ftz_record([2], "u8", [[0, 30, 1, 1]]), b"1"), CorruptError, "disagree"),
        (ftz_bytes(ftz_record([1], "Mine", [[0, 30, 1, 1]]), b"1"), FormatError, "mine"),
        (
            ftz_bytes(ftz_record([9999], "u8", [[0, 30, 1, 9999]], "Gzip"), b"1"),
            CorruptError,
            "inf",
        ),
        (ftz_bytes("[" * 100 + "]" * 100), LimitError, "nesting"),
    ],
)
def test_bad_files_are_explained(data, error, message):
    with pytest.raises(error, match=message):
        hptio.load(data)


def test_the_checksum_in_a_gzip_stream_is_compared():
    data = bytearray(saved({"x": weights(999)}, format="ftz", compress=Compress("gzip", level=0)))
    data[500] ^= 1
    with pytest.raises(CorruptError, match="incorrect data check"):
        hptio.load(data)


def test_what_json_or_hpt_cannot_hold_is_named():
    tree = {"nan": float("nan"), "bytes": b"", "state": {0: 1}, "n": np.int8(3), "big": 2**64}
    with pytest.raises(
        FormatError, match=r"(?s)null for 'nan', 'bytes', 'big', 'inf'.*--allow drop"
    ):
        saved(tree | {"inf": np.float32("inf")}, format="ftz")
    with pytest.warns(HptioWarning, match=r"null for 'nan'|'state\.0' as a string") as caught:
        found = read_as_hpt_would(saved(tree, format="ftz", allow="drop"))
    assert len(caught) == 2
    assert found == {"nan": None, "bytes": None, "state": {"0": 1}, "n": 3, "big": None}
    with pytest.warns(HptioWarning, match="Hpt cannot load bool.*'0'"):
        saved([noise((2,), "bool")], format="ftz")
    with pytest.warns(HptioWarning, match="Hpt cannot load empty.*'x'"):
        saved({"x": np.ones((0, 2))}, format="ftz")
    with pytest.raises(FormatError, match="'0'"):
        saved({0: 1, "0": 2}, format="ftz")
    with pytest.raises(FormatError, match=r"'x'.*taken for a tensor"):
        saved({"x": ftz_record([1], "u8", [])}, format="ftz")


def test_half_precision_fields_are_bits():
    file = FIXTURES / "08_v0_1_3_struct_half_scalars.ftz"
    halves = make_dataclass("Halves", [("h", np.float16), ("b", hptio.DType.bfloat16.numpy.type)])
    assert vars(hptio.load(file, halves)) == {"h": 1.5, "b": -2}
    with pytest.raises(hptio.SchemaError, match="bits of a half"):
        hptio.load(file, make_dataclass("Wide", [("h", float)]))


def test_halves_are_written_as_hpt_writes_them_and_come_back():
    halves = {"h": np.float16(1.5), "more": [hptio.DType.bfloat16.numpy.type(-2)]}
    data = saved({"w": weights(2), **halves}, format="ftz")
    assert b'"h":15872,"more":[49152]' in data
    assert_same(hptio.load(data), {"w": weights(2), **halves})
    assert_same(hptio.load(saved(halves, format="ftz")), halves)
    with pytest.raises(hptio.FormatError, match="halves from integers"):
        saved(halves["more"], format="ftz")


def test_a_conversion_keeps_the_flavour_and_the_names_of_types(tmp_path):
    struct = make_dataclass("Linear", [("weight", np.ndarray)])(weights((2, 2)))
    for edit, key in ({"dtype": "float16"}, "compression_algo"), ({"rename": {"^": "a."}}, "name"):
        hptio.convert(saved(struct, format="ftz"), out := tmp_path / "a.ftz", force=True, **edit)
        assert f'"{key}":'.encode() in out.read_bytes()
    hptio.convert(FIXTURES / "04_v0_1_2_saver_dtypes.ftz", out, force=True)
    assert b'"dtype":"isize"' in out.read_bytes() and b'"dtype":"i64"' in out.read_bytes()
