"""Spoiled envelopes, shared tensors and rescue records either read or raise our errors."""

import io
import random
import shutil
import struct
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hptio
from hptio import HptioError, LimitError
from hptio.runtime import _core
from tests.formats.test_fuzz import HPT_WORDS, ROUNDS, hpt_file, survives
from tests.support import index_of, mutation, with_index
from tests.support.excessive import with_packed_index
from tests.support.faults import SCALE
from tests.support.golden import FOLDER, tensors

PACKED = FOLDER / "packed_little"
NAMES = [f"{name}.hpt" for name in tensors.PACKED]
WORDS = [*HPT_WORDS, *NAMES, *(f"../{name}" for name in NAMES), "opaque", "config.json", "/", ".."]


@settings(max_examples=2 * ROUNDS)
@given(st.sampled_from(NAMES), st.sampled_from(["envelope", "shared", "chunks"]), st.data())
def test_the_index_of_a_packed_file(name, key, data):
    original = (PACKED / name).read_bytes()
    offset, index = index_of(original)
    mutation.in_values(data.draw, index.get(key, index), WORDS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(PACKED, Path(scratch, "packed"))
        hptio.unpack(folder, good := Path(scratch, "good"))
        (folder / name).write_bytes(with_packed_index(original[:offset], msgpack.packb(index)))
        survives(folder / name)
        with warnings.catch_warnings(action="ignore"), suppress(HptioError):
            hptio.unpack(folder, out := Path(scratch, "out"))
            for each in filter(lambda each: (out / each).exists(), tensors.PACKED):
                assert (out / each).read_bytes() == (good / each).read_bytes()
        assert {each.name for each in Path(scratch).iterdir()} <= {"packed", "good", "out"}


PREDICTED = [
    "predicted_layouts.hpt",
    "predicted_casts.hpt",
    f"{tensors.BLOCK_FOLDERS[0]}/model.gguf.hpt",
]
PREDICTION_WORDS = [*HPT_WORDS, "view", "concat", "zeros", "quantised", "Q8_0", "Q6_K", "grid", "a"]
PREDICTION_WORDS += [["zeros", 1200], ["tensor", None, 0, "bfloat16", 1200], "base.safetensors"]


@pytest.fixture(scope="module")
def golden_copy(tmp_path_factory):
    return shutil.copytree(FOLDER, tmp_path_factory.mktemp("golden") / "hpt")


def _contents(path):
    with hptio.open(path) as checkpoint:
        if original := checkpoint.envelope and checkpoint.envelope.original:
            return original.read(0, original.size)
        return [each.select(...).tobytes() for each in checkpoint.values()]


@settings(max_examples=3 * ROUNDS)
@given(name=st.sampled_from(PREDICTED), data=st.data())
def test_predictions_give_the_right_bytes_or_an_error(golden_copy, name, data):
    original = (FOLDER / name).read_bytes()
    offset, index = index_of(original)
    mutation.in_values(data.draw, index["base"], PREDICTION_WORDS)
    (golden_copy / name).write_bytes(with_packed_index(original[:offset], msgpack.packb(index)))
    with warnings.catch_warnings(action="ignore"), suppress(HptioError):
        assert _contents(golden_copy / name) == _contents(FOLDER / name)


@pytest.mark.parametrize("seed", range(4 * SCALE))
def test_flipped_bits_in_quantised_blocks(golden_copy, seed):
    data, name = bytearray((FOLDER / PREDICTED[2]).read_bytes()), PREDICTED[2]
    offsets = np.frombuffer(index_of(data)[1]["tensors"]["offset"], "<u8")
    data[random.Random(seed).choice(offsets[1:].tolist())] ^= 1 << seed % 8
    (golden_copy / name).write_bytes(data)
    with pytest.raises(hptio.CorruptError, match="checksum"):
        _contents(golden_copy / name)


@settings(max_examples=2 * ROUNDS)
@given(st.booleans(), st.data())
def test_rescue_records(by_value, data):
    original = hpt_file("auto", "little")
    size = struct.unpack_from("<I", original, 32)[0]
    body, rest = original[40 : 40 + size], original[16 + -(-(24 + size) // 64) * 64 : -9]
    if by_value:
        mutation.in_values(data.draw, fields := msgpack.unpackb(body), HPT_WORDS)
    body = msgpack.packb(fields) if by_value else mutation.in_bytes(data.draw, body)
    record = original[16:32] + struct.pack("<II", len(body), _core.crc32c(body)) + body
    cut = original[:16] + record + bytes(-len(record) % 64) + rest
    with warnings.catch_warnings(action="ignore"):
        try:
            hptio.convert(cut, out := io.BytesIO(), skip_damaged=True)
        except HptioError:
            return
    assert hptio.verify(out.getvalue()).tensors


def test_files_that_only_borrow_from_each_other_are_refused(tmp_path):
    data = (PACKED / "copy/pytorch_model.bin.hpt").read_bytes()
    pieces = index_of(data)[1]["envelope"]["pieces"]
    own = pieces["size"][:8]  # The shared tensor follows the first piece.
    for name, other in ("ab", "ba"):
        edit = {"files": [f"{other}.hpt"], "offset": own}
        (tmp_path / f"{name}.hpt").write_bytes(
            with_index(data, lambda i, e=edit: i["shared"].update(e))
        )
    with pytest.raises(LimitError, match="through which a shared tensor"):
        hptio.load(tmp_path / "a.hpt")
