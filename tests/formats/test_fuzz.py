"""Spoiled files of every format, with their checksums repaired, either read or raise our errors.

HPTIO_FAULT_SCALE multiplies the number of rounds.
"""

import argparse
import enum
import io
import json
import pathlib
import pickle
import struct
import tempfile
import warnings
import zipfile
from collections import Counter, OrderedDict, defaultdict, namedtuple
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import gguf
import msgpack
import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hptio
from hptio import Compress, DType, HptioError, HptioWarning
from hptio.runtime import _core, limits
from tests.support import (
    ALGOS,
    MIB,
    excessive,
    index_of,
    mutation,
    noise,
    safetensors_bytes,
    saved,
    weights,
)
from tests.support.excessive import with_packed_index
from tests.support.faults import SCALE
from tests.support.foreign import FTZ_DTYPES, ftz_bytes, torch_bytes, write_gguf
from tests.support.fuzzing import survives
from tests.support.golden.trees import STANDARD
from tests.support.tensors import assert_same_state

ROUNDS = 80 * SCALE
fuzz = settings(max_examples=ROUNDS)

ARRAYS = {
    "a.0": weights((30, 20)),
    "a.1": np.arange(6, dtype=np.int16).reshape(2, 3),
    "scalar": np.array(True),
    mutation.ESCAPES: np.zeros((2, 0)),
}
PLAIN = [None, 1.5, 2**70, 1j, b"\xff", {1, (2, "x")}, Counter("ab"), defaultdict(list, {1: [2]})]
PLAIN += [np.float32(1), np.dtype("int8"), pathlib.PurePosixPath("a"), {np.int8(1): frozenset("a")}]
PLAIN += STANDARD


@dataclass
class Layer:
    weight: np.ndarray
    colour: enum.Enum


@cache
def hpt_file(algo, endian):
    state = OrderedDict(tied=ARRAYS["a.0"], half=weights(700, "bfloat16"))
    state._metadata = {"": {"version": 1}}
    layer = Layer(noise((600,), "float8_e5m2"), enum.Enum("Colour", "red").red)
    tree = [ARRAYS, state, layer, namedtuple("Pair", "a b")(1, 2), PLAIN]
    return saved(tree, compress=Compress(algo, endian=endian), metadata={"k": "v"})


hpt_files = st.builds(hpt_file, st.sampled_from(ALGOS), st.sampled_from(["little", "big"]))
HPT_WORDS = [*map(str, DType), *ALGOS, "big", "numpy", "torch", "hptio", "local", "numpy type"]
HPT_WORDS += ["tensor", "dict", "ordereddict", "counter", "defaultdict", "list", "tuple", "set"]
HPT_WORDS += ["int", "complex", "record", "namedtuple", "custom", "enum", "scalar", "dtype", "path"]
HPT_WORDS += [["tensor", 0], ["int", b"\1" * 2000], ["custom", mutation.ESCAPES, 1, []], b""]


@settings(max_examples=3 * ROUNDS)
@given(hpt_files, st.data())
def test_hpt_index_values(original, data):
    offset, index = index_of(original)
    mutation.in_values(data.draw, index, HPT_WORDS)
    survives(with_packed_index(original[:offset], msgpack.packb(index)))


@fuzz
@given(hpt_files, st.data())
def test_hpt_index_bytes(original, data):
    offset, _ = index_of(original)
    survives(
        with_packed_index(original[:offset], mutation.in_bytes(data.draw, original[offset:-32]))
    )


@fuzz
@given(st.sampled_from(ALGOS), st.sampled_from(["float32", "bfloat16", "int8"]), st.data())
def test_hpt_chunks(algo, dtype, data):
    original = saved((weights(3000) * 200).astype(DType(dtype).numpy), compress=algo)
    end, index = index_of(original)
    (start,) = struct.unpack("<Q", index["tensors"]["offset"])
    chunk = mutation.in_bytes(data.draw, original[start:end])
    index["chunks"]["size"] = struct.pack("<I", len(chunk))
    index["chunks"]["crc"] = struct.pack("<I", _core.crc32c(chunk))
    survives(with_packed_index(original[:start] + chunk, msgpack.packb(index)))


def _safetensors_parts():
    original = saved(ARRAYS, format="safetensors", metadata={"k": "v"})
    end = 8 + int.from_bytes(original[:8], "little")
    return original[8:end], original[end:]


def _as_the_library_reads(file):
    try:
        return {name: bytes(fields["data"]) for name, fields in safetensors.deserialize(file)}
    except safetensors.SafetensorError:
        return None


def agrees_with_the_library(file):
    """Only a stated limit may refuse what the library reads."""
    survives(file)
    expected = _as_the_library_reads(file)
    try:
        checkpoint = hptio.open(file)
    except (HptioError, HptioWarning) as refusal:  # The warning is of stray bytes.
        assert expected is None or isinstance(refusal, hptio.LimitError)
        return
    if expected is None:
        # We read more in one way: metadata may have values that are no strings.
        end = 8 + int.from_bytes(file[:8], "little")
        header = json.loads(file[8:end])
        assert header["__metadata__"] != checkpoint.metadata
        header["__metadata__"] = checkpoint.metadata
        expected = _as_the_library_reads(safetensors_bytes(header, file[end:]))
    assert expected is not None and expected.keys() == checkpoint.keys()
    for name, tensor in checkpoint.items():
        if tensor.dtype.kind != "packed":
            assert tensor.read().tobytes() == expected[name]


@fuzz
@given(st.data())
def test_safetensors_values(data):
    text, body = _safetensors_parts()
    header = json.loads(text)
    words = [*filter(None, (dtype.safetensors for dtype in DType)), "\ud800"]
    mutation.in_values(data.draw, header, words)
    agrees_with_the_library(safetensors_bytes(header, body))


@fuzz
@given(st.data())
def test_safetensors_bytes(data):
    text, body = _safetensors_parts()
    text = mutation.in_bytes(data.draw, text)
    agrees_with_the_library(excessive.safetensors(text) + body)


@cache
def torch_file(legacy, protocol, part):
    base = torch.arange(24.0).reshape(4, 6)
    state = OrderedDict(a=base, tied=base, turned=base.T[1:], wide=base[0].expand(3, 6))
    state._metadata = {"": {"version": 1}}
    lazy = torch.ones(2, dtype=torch.complex64).conj()
    newer = [] if legacy else [torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)]
    parts = [
        state,
        [
            torch.nn.Parameter(torch.ones(2)),
            lazy,
            *newer,
            torch.half,
            torch.Size([1]),
            torch.device("cuda", 1),
        ],
        {"plain": PLAIN, "unknown": argparse.Namespace(a=1)},
        [np.ones((2, 3), ">i2").T, np.ones((2, 1, 2)).transpose(1, 2, 0), np.float16(1)],
    ]
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": not legacy}
    return torch_bytes(parts[part], **options)


protocols, torch_parts = st.sampled_from([2, 0, 4, 5]), st.integers(0, 3)
methods = st.sampled_from([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])


@settings(max_examples=3 * ROUNDS)
@given(protocols, torch_parts, methods, st.data())
def test_torch_zip_pickles(protocol, part, method, data):
    members = mutation.members_of(torch_file(False, protocol, part))
    spoil = data.draw(st.sampled_from([mutation.in_pickle] * 3 + [mutation.in_bytes]))
    members["archive/data.pkl"] = spoil(data.draw, members["archive/data.pkl"])
    survives(mutation.zipped(members, method))


@settings(max_examples=3 * ROUNDS)
@given(st.data())
def test_a_state_dict_that_torch_still_reads_is_read_alike(data):
    base = torch.arange(24.0).reshape(4, 6)
    members = mutation.members_of(torch_bytes({"a": base, "turned": base.T[1:], "row": base[1]}))
    members["archive/data.pkl"] = mutation.in_numbers(data.draw, members["archive/data.pkl"])
    file = mutation.zipped(members)
    try:
        expected = torch.load(io.BytesIO(file), weights_only=True)
    except (RuntimeError, pickle.UnpicklingError):
        return
    if members["archive/data.pkl"].count(b"K\x18t") < 3:
        return  # torch believes the first length that a storage is declared with, and we do not.
    assert_same_state(hptio.load(file), expected)


@pytest.mark.parametrize("part", range(4))
def test_an_endless_tuple_in_place_of_each_value_of_a_pickle(monkeypatch, part):
    """Nothing may print, hash or compare a value before its size is known."""
    monkeypatch.setattr(limits, "REPEATED_VALUES", limits.REPEATED_VALUES._replace(most=100))
    members = mutation.members_of(torch_file(False, 2, part))
    codes = mutation.split_opcodes(members["archive/data.pkl"], pickles=1)
    for at in range(len(codes)):
        members["archive/data.pkl"] = b"".join([*codes[:at], b"0N" + b"2\x86" * 60, *codes[at:]])
        with suppress(HptioError), warnings.catch_warnings(action="ignore"):
            assert len(repr(hptio.open(mutation.zipped(members)).root)) < 16 * MIB


@fuzz
@given(protocols, torch_parts, st.data())
def test_legacy_torch_pickles(protocol, part, data):
    survives(mutation.in_pickle(data.draw, torch_file(True, protocol, part), pickles=5))


@fuzz
@given(st.booleans(), methods, st.data())
def test_numpy_headers(in_archive, method, data):
    fields = {"descr": ">f4", "fortran_order": data.draw(st.booleans()), "shape": [2, 3, 1]}
    mutation.in_values(data.draw, fields, ["<i2", "|O", "<U3", "|b1", "c8", "<M8[s]", "|V4", "\\"])
    text = repr({key: tuple(v) if isinstance(v, list) else v for key, v in fields.items()})
    if data.draw(st.booleans()):
        text = mutation.in_bytes(data.draw, text.encode()).decode("latin-1")
    file = excessive.npy(text) + bytes(range(24))
    survives(mutation.zipped({"x.npy": file}, method) if in_archive else file)


@cache
def ftz_file(algo, flat):
    arrays = {name: array for name, array in ARRAYS.items() if array.size and array.ndim}
    return saved(arrays if flat else [arrays, {"n": 1}], format="ftz", compress=algo)


ftz_files = st.builds(ftz_file, st.sampled_from(["none", "gzip", "zlib", "deflate"]), st.booleans())


@settings(max_examples=2 * ROUNDS)
@given(ftz_files, st.data())
def test_ftz_values(original, data):
    offset = int(original[10:30])
    document = json.loads(original[offset:])
    words = [*FTZ_DTYPES, "usize", "Big", "Gzip", "Zlib", "Deflate", "NoCompression"]
    mutation.in_values(data.draw, document, words)
    survives(ftz_bytes(document, original[30:offset]))


@cache
def gguf_file(endianess):
    def fields(writer):
        writer.add_custom_alignment(8)
        writer.add_array("tokens", ["é", mutation.ESCAPES])
        writer.add_array("nested", [[1, 2], [3]])

    blocks = noise((2, 18), "uint8"), gguf.GGMLQuantizationType.Q4_0
    with tempfile.TemporaryDirectory() as folder:
        path = pathlib.Path(folder, "x.gguf")
        write_gguf({"a": weights((2, 1)), "q": blocks}, path, fields, endianess=endianess)
        return path.read_bytes()


def numpy_file(save):
    file = io.BytesIO()
    save(file, ARRAYS["a.1"].T, **({} if save is np.save else {"b": np.ones(2)}))
    return file.getvalue()


WHOLE_FILES = {
    "gguf": st.sampled_from(gguf.GGUFEndian).map(gguf_file),
    "numpy": st.sampled_from([np.save, np.savez, np.savez_compressed]).map(numpy_file),
    "torch": st.builds(torch_file, st.booleans(), protocols, torch_parts),
    "ftz": ftz_files,
}


@pytest.mark.parametrize("format", WHOLE_FILES)
@settings(max_examples=2 * ROUNDS)
@given(st.data())
def test_any_bytes(format, data):
    survives(mutation.in_bytes(data.draw, data.draw(WHOLE_FILES[format])))
