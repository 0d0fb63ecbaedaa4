"""What every format must do, judged by the other formats' own libraries."""

import gc
import io
import json
import warnings

import numpy as np
import pytest

import hptio
from hptio import CorruptError, FormatError, HptioWarning, LimitError
from tests.support import bits, noise, run_python, saved, weights
from tests.support.foreign import ALL, LIBRARIES, each

WRITABLE = [name for name, library in LIBRARIES.items() if library.read]
readable = pytest.mark.parametrize("source", LIBRARIES)
writable = pytest.mark.parametrize("target", WRITABLE)
pytestmark = pytest.mark.filterwarnings("ignore:Hpt cannot load empty tensors")


def samples(dtypes):
    arrays = {f"layer.{dtype}": noise((3, 5), dtype) for dtype in sorted(dtypes)}
    shapes = {"scalar": (), "none": (0,), "hollow": (2, 0), "deep": (1, 2, 1, 3), 'é/"(x)': (1,)}
    return arrays | {name: noise(shape, "float32") for name, shape in shapes.items()}


@pytest.fixture
def written(tmp_path):
    def write(source, arrays):
        LIBRARIES[source].write(arrays, tmp_path / "source")
        return tmp_path / "source"

    return write


@readable
@writable
def test_every_pair_keeps_every_bit(tmp_path, written, source, target):
    arrays = samples(LIBRARIES[source].dtypes & LIBRARIES[target].dtypes)
    arrays["several chunks"] = noise((301, 1999), "float32")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*holds no metadata.*general.architecture")
        hptio.convert(written(source, arrays), tmp_path / "out", format=target, durable=False)
    assert each(bits, LIBRARIES[target].read(tmp_path / "out")) == each(bits, arrays)


@readable
@pytest.mark.filterwarnings("ignore:npy holds no")
def test_every_format_converts_to_npy(tmp_path, written, source):
    array = noise((7, 3), "float16")
    hptio.convert(written(source, {"x": array}), tmp_path / "x.npy", durable=False)
    assert bits(np.load(tmp_path / "x.npy")) == bits(array)


@writable
def test_npy_converts_to_every_format(tmp_path, target):
    np.save(tmp_path / "x.npy", array := noise((7, 3), "float16"))
    with hptio.open(tmp_path / "x.npy") as source:
        hptio.save({"x": source.tree}, tmp_path / "out", format=target, durable=False)
    assert bits(LIBRARIES[target].read(tmp_path / "out")["x"]) == bits(array)


@readable
@pytest.mark.parametrize("how", ["path", "mapped", "bytes", "file object"])
def test_every_kind_of_source_loads(written, source, how):
    arrays = samples(LIBRARIES[source].dtypes)
    path = written(source, arrays)
    src = {"bytes": path.read_bytes(), "file object": io.BytesIO(path.read_bytes())}.get(how, path)
    loaded = hptio.load(src, framework="numpy", mmap=how == "mapped")
    assert each(bits, loaded) == each(bits, arrays)
    assert all(array.flags.writeable and array.flags.aligned for array in loaded.values())


@readable
def test_slices_are_numpys(written, source):
    array = noise((40, 90, 101), "int32")
    indices = np.s_[3, -1, ::-7, 5:5, 99:, (..., 4), (None, slice(30, 2, -3), 7), (1, 2, 3), ()]
    with hptio.open(written(source, {"x": array}), framework="numpy") as checkpoint:
        assert checkpoint.format == source.split()[-1]
        for index in indices:
            assert bits(checkpoint["x"][index]) == bits(array[index])


@readable
def test_every_truncation_is_refused(written, source):
    # 32 bytes each, so that GGUF ends with data and not with padding.
    data = written(source, {"a": weights(8), "b": weights((2, 4))}).read_bytes()
    for length in range(len(data)):
        with pytest.raises((CorruptError, FormatError)):
            hptio.load(data[:length])


@readable
def test_a_changed_byte_is_refused_harmless_or_beyond_any_checksum(written, source):
    arrays = {"a": weights(8), "b": weights((2, 4), seed=1)}
    data = written(source, arrays).read_bytes()
    checked = source in ("hpt", "torch", "npz", "deflated npz")
    refused = 0
    for at, mask in enumerate(np.random.default_rng(0).integers(1, 256, len(data))):
        damaged = bytearray(data)
        damaged[at] ^= mask
        try:
            with warnings.catch_warnings(action="ignore"):
                loaded = hptio.load(damaged, framework="numpy")
        except (CorruptError, FormatError, LimitError):
            refused += 1
        else:
            assert not checked or each(bits, loaded) == each(bits, arrays)
    assert refused > len(data) / 4


@readable
def test_verify_says_whether_there_were_checksums(written, source):
    verified = hptio.verify(written(source, {"x": weights(9)}))
    assert verified.checksums == (source not in ("safetensors", "legacy torch", "gguf"))


@pytest.mark.parametrize("source", LIBRARIES)
def test_no_tensor_waits_for_the_cycle_collector(written, source):
    path = written(source, {"x": weights(9)})
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        hptio.load(path, framework="numpy")
        gc.collect()
        stranded = [each for each in gc.garbage if isinstance(each, hptio.StoredTensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert stranded == []


@writable
def test_tied_tensors_load_under_every_name(tmp_path, target):
    tied = weights((3, 2))
    hptio.save({"a": tied, "b": tied}, tmp_path / "out", format=target, durable=False)
    assert each(bits, LIBRARIES[target].read(tmp_path / "out")) == dict.fromkeys("ab", bits(tied))


@writable
def test_a_pipe_takes_the_same_bytes_whatever_the_threads(target):
    class Pipe:
        data = b""

        def write(self, data):
            self.data += bytes(data[:100_000])
            return min(len(data), 100_000)

    arrays = {"a": weights(700_000), "b": weights(3)}
    hptio.save(arrays, pipe := Pipe(), format=target, threads=4)
    assert pipe.data == saved(arrays, format=target, threads=1)


@writable
def test_a_dtype_that_does_not_fit_is_refused_by_name(tmp_path, target):
    for dtype in ALL - LIBRARIES[target].dtypes:
        with pytest.raises(FormatError, match=f"'odd', which is {dtype}"):
            hptio.save({"odd": noise((2,), dtype)}, tmp_path / "out", format=target)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("target", ["torch", "npz", "npy", "ftz"])
def test_metadata_and_compression_that_do_not_fit_are_named(target):
    with pytest.warns(HptioWarning, match="left out: 'author'$"):
        saved(weights(2), format=target, metadata={"author": "x", "format": "pt"})
    with pytest.raises(FormatError, match="uncompressed"):
        saved(weights(2), format=target, compress="zstd")


@pytest.mark.parametrize(
    ("suffix", "format"),
    [*[(suffix, "torch") for suffix in ("pt", "PTH", "bin", "ckpt")], ("npz", "npz"), ("x", "hpt")],
)
def test_the_suffix_chooses_the_format(tmp_path, suffix, format):
    hptio.save({"x": weights(2)}, tmp_path / f"model.{suffix}", durable=False)
    assert hptio.verify(tmp_path / f"model.{suffix}").format == format


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        ("pytorch_model.bin model.safetensors", "model.safetensors"),
        ("pytorch_model.bin model.hpt flax.npz", "model.hpt"),
        ("pytorch_model.bin training_args.bin optimizer.pt openvino.bin", "pytorch_model.bin"),
        ("adapter_model.bin training_args.bin rng_state_0.pth", "adapter_model.bin"),
        ("weights.npz .hidden.pt", "weights.npz"),
    ],
)
def test_a_folder_gives_its_weights(tmp_path, names, chosen):
    for name in names.split():
        hptio.save({name: weights(1)}, tmp_path / name, durable=False)
    (tmp_path / "config.json").write_text(json.dumps({}))
    assert list(hptio.load(tmp_path)) == [chosen]


def test_unrelated_candidates_in_a_folder_are_listed(tmp_path):
    for name in ("a.pt", "b.npz"):
        hptio.save({}, tmp_path / name, durable=False)
    with pytest.raises(FormatError, match=r"(?s)several.*a\.pt.*b\.npz"):
        hptio.load(tmp_path)


def test_importing_hptio_imports_no_other_format():
    late = {
        "gguf",
        "pickletools",
        "hptio.formats.common.zip",
        "hptio.formats.torch",
        "hptio.formats.ftz",
    }
    assert run_python(f"import sys, hptio; print({late} & set(sys.modules))").stdout == "set()\n"
