"""GGUF, judged by the gguf package."""

import json

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

import hptio
from hptio import FormatError, HptioWarning
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions
from tests.cli.test_cli import run
from tests.support import bits, noise, saved, weights
from tests.support.foreign import write_gguf


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def blocks(kind, rows=3, per_row=2):
    return noise((rows, per_row * gguf.GGML_QUANT_SIZES[kind][1]), "uint8"), kind


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "kind", ["Q4_0", "Q5_1", "Q8_0", "Q2_K", "Q4_K", "Q6_K", "IQ2_XS", "MXFP4"]
)
def test_quantised_tensors_read_as_the_package_gives_them(path, kind):
    write_gguf({"q": blocks(Kind[kind], 301, 29 if kind == "Q8_0" else 2)}, path)
    (tensor,) = gguf.GGUFReader(path).tensors
    expected = gguf.dequantize(np.array(tensor.data), tensor.tensor_type)
    with open_checkpoint(path, LoadOptions(dequantize=True)) as checkpoint:
        np.testing.assert_array_equal(checkpoint["q"].read(), expected, strict=True)
        np.testing.assert_array_equal(checkpoint["q"][2:9:3, 5:41], expected[2:9:3, 5:41])


def test_without_the_flag_a_quantised_file_opens_but_does_not_read(path):
    write_gguf({"plain": weights(3), "blk.0.q": blocks(Kind.Q4_0)}, path)
    with hptio.open(path) as checkpoint:
        meta = checkpoint["blk.0.q"].meta
        assert (meta.shape, meta.algo, meta.stored_bytes) == ((3, 64), "Q4_0", 108)
        assert bits(checkpoint["plain"].read()) == bits(weights(3))
    with pytest.raises(FormatError, match=r"'blk\.0\.q' is quantised as Q4_0.*--dequantize"):
        hptio.load(path)


def test_a_type_that_the_package_cannot_dequantise_is_named(path):
    write_gguf({"q": blocks(Kind.Q8_K)}, path)
    with (
        open_checkpoint(path, LoadOptions(dequantize=True)) as file,
        pytest.raises(FormatError, match="Q8_K"),
    ):
        file["q"].read()


@pytest.mark.parametrize("endianess", list(gguf.GGUFEndian))
def test_metadata_alignment_and_byte_order(path, endianess):
    def fields(writer):
        writer.add_custom_alignment(128)
        writer.add_float32("eps", 0.5)
        writer.add_bool("flag", True)
        writer.add_array("tokens", ["é", "b"])
        writer.add_array("nested", [[1, 2], [3]])

    write_gguf({"a": weights(3), "b": weights((2, 5))}, path, fields, endianess=endianess)
    with hptio.open(path) as checkpoint:
        assert bits(checkpoint["b"].read()) == bits(weights((2, 5)))
        metadata = dict(checkpoint.metadata)
    assert metadata.pop("general.architecture") == "llama"
    assert {key: json.loads(value) for key, value in metadata.items()} == {
        "general.alignment": 128,
        "eps": 0.5,
        "flag": True,
        "tokens": ["é", "b"],
        "nested": [[1, 2], [3]],
    }


@pytest.mark.parametrize("alignment", [0, 12])
def test_an_alignment_that_the_specification_forbids(path, alignment):
    write_gguf({}, path, lambda writer: writer.add_uint32("general.alignment", alignment))
    with pytest.raises(ValueError, match="power of two"):
        gguf.GGUFReader(path)
    with pytest.raises(hptio.CorruptError, match="power of two"):
        hptio.open(path)


def test_any_multiple_of_8_is_an_alignment(path):
    def fields(writer):
        writer.data_alignment = 24
        writer.add_uint32("general.alignment", 24)

    write_gguf({"a": weights(3), "b": weights(5)}, path, fields)
    assert bits(hptio.load(path)["b"]) == bits(weights(5))


def test_123_tensors_are_not_taken_for_safetensors(path):
    write_gguf({str(number): weights(1) for number in range(ord("{"))}, path)
    assert len(hptio.load(path)) == 123


def test_a_part_of_a_split_model_loads_only_if_allowed(path):
    write_gguf({"a": weights(1)}, path, lambda writer: writer.add_uint16("split.count", 3))
    with pytest.warns(HptioWarning, match="one of 3 parts"):
        with pytest.raises(FormatError, match=r"(?s)one of 3 parts.*--allow drop"):
            hptio.load(path)
        assert list(hptio.load(path, allow="drop")) == ["a"]


def test_gguf_is_not_written(path):
    with pytest.raises(FormatError, match="does not write"):
        hptio.save({}, path)
    with pytest.raises(FormatError, match="does not write"):
        saved({}, format="gguf")


@pytest.mark.parametrize("is_packed", [False, True])
def test_info_gives_the_quantisation_and_its_size_but_not_the_vocabulary(path, is_packed):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list([f"token{n}" for n in range(5000)])
    writer.add_tensor("q", blocks(Kind.Q4_0)[0], raw_dtype=Kind.Q4_0)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    if is_packed:
        hptio.pack(path)
    text = run("info", path).stdout
    assert "108 B raw" in text and "192 Q4_0" in text and "float32" not in text and len(text) < 999
