"""What every format must do, judged by the other formats' own libraries."""

import gc
import io
import json
import warnings

import numpy as np
import pytest

import hptio
from hptio import CorruptError, FormatError, HptioWarning, LimitError
from hptio.checkpoint.tree import dotted, leaves
from tests.support import bits, noise, run_python, saved, weights
from tests.support.foreign import ALL, LIBRARIES, each

WRITABLE = [name for name, library in LIBRARIES.items() if library.read]
CHECKED = {"hpt", "torch", "module in torch", "torchscript", "nemo", "torch+gzip", "distcp"}
CHECKED |= {"npz", "deflated npz"}
EVERY_BYTE = {*WRITABLE, "legacy torch", "deflated npz", "gguf", "flax", "onnx", "object npy"}
QUICK = {"durable": False}
readable = pytest.mark.parametrize("source", LIBRARIES)
writable = pytest.mark.parametrize("target", WRITABLE)
pytestmark = pytest.mark.filterwarnings("ignore:Hpt cannot load empty tensors")


def samples(source, dtypes=ALL):
    library = LIBRARIES[source]
    arrays = {f"layer.{dtype}_": noise((3, 5), dtype) for dtype in sorted(dtypes & library.dtypes)}
    shapes = {"scalar": (), "none": (0,), "hollow": (2, 0), "deep": (1, 2, 1, 3)}
    shapes |= {'é/"(x)': (1,)} if library.any_name else {}
    return arrays | {name: noise(shape, "float32") for name, shape in shapes.items()}


def loaded(src, **options):
    """By dotted name, which is all that the formats agree on."""
    tree = hptio.load(src, framework="numpy", **options)
    return {dotted(path): leaf for path, leaf in leaves(tree)}


def spoiled(path, spoil, every_byte):
    """The checkpoint with each of its files spoiled in turn, at every byte or some 60 in all."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    for file in files:
        data = file.read_bytes()
        step = 1 if every_byte else len(data) * len(files) // 60 | 1
        for at in range(0, len(data), step):
            if path.is_dir():
                file.write_bytes(spoil(data, at))
            yield path if path.is_dir() else spoil(data, at)
        file.write_bytes(data)


@pytest.fixture
def written(tmp_path):
    def write(source, arrays):
        LIBRARIES[source].write(arrays, tmp_path / "source")
        return tmp_path / "source"

    return write


@readable
@writable
def test_every_pair_keeps_every_bit(tmp_path, written, source, target):
    arrays = samples(source, LIBRARIES[target].dtypes)
    arrays["several_chunks"] = noise((301, 1999), "float32")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*holds no metadata.*(architecture|.yaml|.json)")
        out = tmp_path / "out.bin"
        hptio.convert(written(source, arrays), out, format=target, allow="drop", **QUICK)
    found = {dotted(path): leaf for path, leaf in leaves(LIBRARIES[target].read(out))}
    assert each(bits, found) == each(bits, arrays)


@readable
@pytest.mark.filterwarnings("ignore:npy holds no")
def test_every_format_converts_to_npy(tmp_path, written, source):
    array = noise((7, 3), "float32")
    hptio.convert(written(source, {"x": array}), tmp_path / "x.npy", allow="drop", durable=False)
    assert bits(np.load(tmp_path / "x.npy")) == bits(array)


@writable
def test_npy_converts_to_every_format(tmp_path, target):
    np.save(tmp_path / "x.npy", array := noise((7, 3), "float16"))
    with hptio.open(tmp_path / "x.npy") as source:
        hptio.save({"x": source.tree}, tmp_path / "out", format=target, durable=False)
    assert bits(LIBRARIES[target].read(tmp_path / "out")["x"]) == bits(array)


@pytest.mark.parametrize(
    ("source", "how"),
    [
        (source, how)
        for source, library in LIBRARIES.items()
        for how in ["path", "mapped", "bytes", "file object"][: 2 if library.is_folder else 4]
    ],
)
def test_every_kind_of_source_loads(written, source, how):
    src = written(source, arrays := samples(source) | {"long": noise((3, 999), "float32")})
    if how in ("bytes", "file object"):
        src = src.read_bytes() if how == "bytes" else io.BytesIO(src.read_bytes())
    found = loaded(src, mmap=how == "mapped")
    assert each(bits, found) == each(bits, arrays)
    assert all(array.flags.writeable and array.flags.aligned for array in found.values())


@readable
def test_slices_are_numpys(written, source):
    array = noise((40, 90, 101), "float32")
    indices = np.s_[3, -1, ::-7, 5:5, 99:, (..., 4), (None, slice(30, 2, -3), 7), (1, 2, 3), ()]
    with hptio.open(written(source, {"x": array}), framework="numpy") as checkpoint:
        assert checkpoint.format == source.split()[-1]
        for index in indices:
            assert bits(checkpoint["x"][index]) == bits(array[index])


@readable
def test_every_truncation_is_refused(written, source):
    # 32 bytes each, so that GGUF ends with data and not with padding.
    path = written(source, {"a": weights(8), "b": weights((2, 4))})
    for src in spoiled(path, lambda data, length: data[:length], source in EVERY_BYTE):
        with pytest.raises((CorruptError, FormatError)):
            hptio.load(src)


@readable
def test_a_changed_byte_is_refused_harmless_or_beyond_any_checksum(written, source):
    arrays = {"a": weights(8), "b": weights((2, 4), seed=1)}
    checked = source in CHECKED - {"distcp", "torchscript"} or source.endswith("zstd")
    rng, outcomes = np.random.default_rng(0), []

    def spoil(data, at):
        return data[:at] + bytes([data[at] ^ rng.integers(1, 256)]) + data[at + 1 :]

    for src in spoiled(written(source, arrays), spoil, source in EVERY_BYTE):
        try:
            with warnings.catch_warnings(action="ignore"):
                found = loaded(src)
        except (CorruptError, FormatError, LimitError):
            outcomes.append("refused")
        else:
            outcomes.append("read")
            assert not checked or each(bits, found) == each(bits, arrays)
    # HDF5 is mostly unused room.
    share = 50 if "hdf5" in source or source == "keras" else 4
    assert outcomes.count("refused") > len(outcomes) / share


@readable
def test_verify_says_whether_there_were_checksums(written, source):
    verified = hptio.verify(written(source, {"x": weights(9)}))
    assert verified.checksums == (source in CHECKED or source == "ftz")


@pytest.mark.parametrize("source", LIBRARIES)
def test_no_tensor_waits_for_the_cycle_collector(written, source):
    path = written(source, {"x": weights(9)})
    gc.freeze()  # Far quicker than to collect what other tests have left.
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        hptio.load(path, framework="numpy")
        gc.collect()
        stranded = [each for each in gc.garbage if isinstance(each, hptio.StoredTensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.unfreeze()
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
    options = {"format": target, "metadata": {"author": "x", "format": "pt"}}
    with pytest.raises(FormatError, match=r"(?s)no place for 'author'.*--allow drop"):
        saved(weights(2), **options)
    with pytest.raises(FormatError, match="'author'"):
        hptio.Writer(io.BytesIO(), **options)
    with pytest.warns(HptioWarning, match="no place for 'author'$"):
        saved(weights(2), allow="drop", **options)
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
        "h5py",
        "onnx",
        "pickletools",
        "hptio.formats.containers.zip",
        "hptio.formats.torch",
        "hptio.formats.ftz",
    }
    assert run_python(f"import sys, hptio; print({late} & set(sys.modules))").stdout == "set()\n"
