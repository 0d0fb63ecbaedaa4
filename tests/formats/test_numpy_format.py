"""NumPy's files, judged by NumPy."""

import io
import zipfile
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import hptio
from hptio import CorruptError, FormatError, HptioWarning
from hptio.formats.common import strided
from hptio.formats.containers.zip import CrcCheckedSource
from hptio.runtime.workers import Workers
from hptio.storage.source import BytesSource
from tests.support import (
    MIB,
    CountingFile,
    arrays,
    assert_same,
    bits,
    run_python,
    saved,
    views,
    weights,
)
from tests.support.foreign import NUMPY


def numpy_bytes(save, *args, **arrays):
    file = io.BytesIO()
    save(file, *args, **arrays)
    return file.getvalue()


@given(views(arrays(sorted(NUMPY))), st.sampled_from([(1, 0), (2, 0), (3, 0)]), st.booleans())
def test_any_array_reads_and_writes_as_numpy_does(array, version, deflate):
    npy = numpy_bytes(np.lib.format.write_array, array, version)
    npz = numpy_bytes(np.savez_compressed if deflate else np.savez, x=array)
    assert bits(hptio.load(npy)) == bits(hptio.load(npz)["x"]) == bits(array)
    assert bits(np.load(io.BytesIO(saved(array, format="npy")))) == bits(array)
    ours = saved({"x": array}, format="npz", compress="deflate" if deflate else None)
    assert bits(np.load(io.BytesIO(ours))["x"]) == bits(array)


def test_fortran_order_big_endian_and_deflated_at_once(monkeypatch):
    monkeypatch.setattr(strided, "BAND_BYTES", MIB // 4)
    array = np.arange(900_000).astype(">i4").reshape(30, 100, 300).T
    checkpoint = hptio.open(numpy_bytes(np.savez_compressed, x=array))
    meta = checkpoint["x"].meta
    assert (meta.algo, meta.endian) == ("deflate", "big") and meta.stored_bytes < meta.nbytes
    assert bits(checkpoint["x"][7:200:9, 5]) == bits(array[7:200:9, 5])
    assert bits(hptio.load(saved(checkpoint, threads=4))["x"]) == bits(array)


def test_deflated_ranges_a_little_out_of_order_take_linear_time():
    array = np.arange(24 * MIB // 4, dtype=np.int32) // 64
    data = saved({"x": array}, format="npz", compress=hptio.Compress("deflate", level=1))
    tensor = hptio.open(file := CountingFile(data))["x"]
    file.ranges.clear()
    found = memoryview(bytearray(array.nbytes))

    def read(number, scratch):
        tensor.read_into(number * MIB, found[number * MIB :][:MIB], scratch)

    with Workers(4) as workers:
        workers.run(read, [number ^ 3 for number in range(24)])
    assert found.obj == array.tobytes() and file.bytes_read() < 3 * len(data)


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300))), st.booleans())
def test_a_crc_is_compared_whatever_was_read_before(ranges, intact):
    data = weights(75).tobytes()
    member = CrcCheckedSource(BytesSource(data), zlib.crc32(data) ^ (not intact))
    try:
        for offset, size in [*ranges, (0, 300)]:
            member.read(offset, size)
    except CorruptError:
        assert not intact
    else:
        assert intact


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("mmap", [False, True])
def test_damage_to_the_data_is_found(tmp_path, save, mmap):
    data = bytearray(numpy_bytes(save, x=weights(100_000).view(np.uint8)))
    data[len(data) // 2] ^= 1
    (tmp_path / "x.npz").write_bytes(data)
    with pytest.raises(CorruptError, match=r"x\.npy"):
        hptio.load(tmp_path / "x.npz", mmap=mmap)


@pytest.mark.parametrize("array", [np.zeros(1, "i4,f4"), weights(2, "bfloat16")])
def test_an_array_of_anything_but_numbers_is_refused_and_costs_no_other(array):
    with pytest.warns(HptioWarning, match=r"'odd' \(an array of"):
        checkpoint = hptio.open(numpy_bytes(np.savez, odd=array, x=np.ones(1)))
    assert list(checkpoint) == ["x"] and list(checkpoint.omitted) == [("odd",)]
    with pytest.raises(FormatError, match="arrays of numbers"):
        hptio.load(numpy_bytes(np.save, array))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_of_objects_give_their_values(save):
    state = {"seed": None, "layers": {"w": weights((30, 40)).T}, "x": np.ones(1)}
    data = numpy_bytes(save, **state)
    expected = {
        k: v.item() if v.dtype == object else v
        for k, v in np.load(io.BytesIO(data), allow_pickle=True).items()
    }
    assert_same(hptio.load(data), expected)
    with pytest.raises(FormatError, match="holds no arrays"):
        hptio.load(numpy_bytes(np.save, np.array([{}])))


def test_text_and_other_files_are_reported():
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(FormatError, match=r"zip archive.*notes\.txt"):
        hptio.load(file.getvalue())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.npy", numpy_bytes(np.save, np.array(["cat"])))
        archive.writestr("x.npy", numpy_bytes(np.save, np.ones(1)))
    with pytest.warns(HptioWarning, match=r"'notes\.txt'.*'labels'"):
        assert list(hptio.load(file.getvalue())) == ["x"]


def test_an_empty_archive():
    assert hptio.load(numpy_bytes(np.savez)) == {}
    assert dict(np.load(io.BytesIO(saved({}, format="npz")))) == {}


@pytest.mark.parametrize("name", ["a\0b", "a.npy", "\udc80", "long" * 20_000], ids=range(4))
def test_names_that_numpy_would_misread_are_refused(name):
    with pytest.raises(FormatError, match="cannot hold these names"):
        saved({"a": np.ones(1), name: np.zeros(1)}, format="npz")


def test_npy_holds_one_tensor_and_no_name():
    with pytest.raises(FormatError, match="'a', 'b'"):
        saved({"a": np.ones(1), "b": np.ones(1)}, format="npy")
    with pytest.warns(HptioWarning, match="the name 'a'"):
        saved({"a": np.ones(1)}, format="npy")


def test_npy_gives_both_sizes_when_cut_short():
    data = numpy_bytes(np.save, weights(100))
    with pytest.raises(CorruptError, match=f"{len(data)} bytes, found 200"):
        hptio.load(data[:200])


@pytest.mark.large
@pytest.mark.parametrize("suffix", ["npz", "pt"])
def test_a_huge_transposed_tensor_converts_in_bounded_memory(tmp_path, suffix):
    import torch

    array = np.arange(2**28, dtype=np.int32).reshape(2**14, 2**14).T
    if suffix == "pt":
        torch.save({"x": torch.from_numpy(array)}, tmp_path / "x.pt")
    else:
        np.savez(tmp_path / "x.npz", x=array)
    code = f"""
import hptio, re
hptio.convert("x.{suffix}", "y.hpt", threads=16, durable=False)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    assert int(run_python(code, cwd=tmp_path).stdout) < 256 << 10
    with hptio.open(tmp_path / "y.hpt") as checkpoint:
        assert np.array_equal(checkpoint["x"][::97], array[::97])
