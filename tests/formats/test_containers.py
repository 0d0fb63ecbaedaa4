"""Checkpoints inside tar archives and compressed streams, and files that are only named."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib

import numpy as np
import pytest
import torch
import zstandard

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from tests.support import bits, mutation, saved, weights
from tests.support.foreign import LIBRARIES, each, torch_bytes
from tests.support.tensors import assert_same_state
from tests.support.writers import first_torch_members, tar_bytes

COMPRESSORS = {"gzip": gzip.compress, "zstd": zstandard.compress}


@pytest.mark.parametrize("wrapper", COMPRESSORS)
@pytest.mark.parametrize(
    "source", [name for name, each in LIBRARIES.items() if not (each.is_folder or "+" in name)]
)
def test_every_format_reads_inside_a_stream_of_several_frames(path, source, wrapper):
    LIBRARIES[source].write(arrays := {"x": weights((30, 20))}, path)
    data, compress = path.read_bytes(), COMPRESSORS[wrapper]
    with hptio.open(compress(data[:99]) + compress(data[99:]), framework="numpy") as checkpoint:
        assert checkpoint.format == f"{source.split()[-1]}+{wrapper}"
        assert each(bits, checkpoint) == each(bits, arrays)


def test_a_compressed_delta_finds_its_base(tmp_path):
    hptio.save({"x": weights(999)}, tmp_path / "base.hpt")
    hptio.save({"x": weights(999)}, delta := tmp_path / "delta.hpt", base=tmp_path / "base.hpt")
    delta.write_bytes(gzip.compress(delta.read_bytes()))
    assert bits(hptio.load(delta)["x"]) == bits(weights(999))


def test_streams_that_are_not_read_say_why():
    with pytest.raises(FormatError, match="compressed twice"):
        hptio.load(gzip.compress(zstandard.compress(saved(1))))
    wide = zstandard.ZstdCompressionParameters(window_log=30)
    stream = zstandard.ZstdCompressor(compression_params=wide).compressobj()
    with pytest.raises(FormatError, match="window over 128 MiB"):
        hptio.load(stream.compress(saved(1)) + stream.flush())


@pytest.mark.filterwarnings("ignore:.*(deprecated|TypedStorage)")
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_torchs_first_format_reads_as_torch_reads_it(path, format):
    whole = torch.randn(4, 6)
    state = {"whole": whole, "view": whole.T[1::2], "long": torch.arange(3)}
    data = tar_bytes(first_torch_members(state, list(state.values())), format=format)
    path.write_bytes(data)
    assert_same_state(hptio.load(data), torch.load(path, weights_only=False))


def test_nemo_archives_that_are_not_whole_say_so():
    ckpt, config = torch_bytes({"w": torch.ones(1)}), {"model_config.yaml": b""}
    ranks = {f"mp_rank_0{rank}/model_weights.ckpt": ckpt for rank in range(2)}
    with pytest.raises(FormatError, match="2 model-parallel ranks"):
        hptio.load(tar_bytes(config | ranks))
    with pytest.raises(FormatError, match="distributed checkpoint"):
        hptio.load(tar_bytes(config | {"model_weights/.metadata": b""}))
    with pytest.warns(HptioWarning, match=r"lm\.pt"):
        assert hptio.open(tar_bytes({"model_weights.ckpt": ckpt, "lm.pt": ckpt})).omitted
    damaged = bytearray(tar_bytes(config | {"model_weights.ckpt": ckpt}))
    damaged[600] ^= 1
    with pytest.raises(CorruptError, match="tar header"):
        hptio.load(damaged)


def exported():
    file = io.BytesIO()
    torch.export.save(torch.export.export(torch.nn.Linear(1, 1), (torch.ones(1),)), file)
    return file.getvalue()


OTHERS = {
    "TensorFlow Lite": lambda: b"\x1c\0\0\0TFL3" + bytes(88),
    "GGJT": lambda: b"tjgg\3" + bytes(91),
    "ExecuTorch": lambda: b"\x1c\0\0\0ET12" + bytes(88),
    "SavedModel": lambda: b"\x08\1\x12\x90\x4e\x0a\x80\2\x12\xf0\1" + bytes(88),
    "TensorFlow checkpoint": lambda: bytes(40) + (0xDB4775248B80FB57).to_bytes(8, "little"),
    "xz": lambda: lzma.compress(b"x"),
    "bzip2": lambda: bz2.compress(b"x"),
    "zlib": lambda: zlib.compress(b"x"),
    "tar archive.*'notes'": lambda: tar_bytes({"notes": b"x"}),
    "torch.package": lambda: mutation.zipped({"model/.data/extern_modules": b""}),
    "torch.export": exported,
    "several zip archives": lambda: torch_bytes(torch.ones(1)) * 3,
    "zip archives in a row": lambda: saved({"x": np.ones(1)}, format="npz") * 2,
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_format_that_is_not_read_is_named_and_not_called_damaged(name):
    with pytest.raises(FormatError, match=name) as refusal:
        hptio.load(OTHERS[name]())
    assert "damaged" not in str(refusal.value)


@pytest.mark.parametrize("format", ["onnx", "hdf5", "keras", "flax", "pickle", "gzip", "nemo"])
def test_a_format_that_is_only_read_cannot_be_asked_for(path, format):
    with pytest.raises(ValueError, match="format must be one of"):
        hptio.save({}, path, format=format)
