"""Errors, other formats, stale files and reading ahead."""

import os
import pkgutil
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import hptio
import hptio.safetensors
from hptio.safetensors import SafetensorError, reader, safe_open
from hptio.safetensors.numpy import load, load_file, save, save_file
from tests.support import assert_same, run_python, weights
from tests.support.descriptors import open_count

TENSORS = {f"layer.{n}": weights((50, 20), seed=n) for n in range(40)}


def closed(package):
    with package.safe_open("good", "np") as file:
        pass
    return file


MISTAKES = {
    "absent": lambda p: p.safe_open("absent", "np"),
    "absent, loaded": lambda p: p.numpy.load_file("absent"),
    "empty": lambda p: p.safe_open("empty", "np"),
    "a web page": lambda p: p.numpy.load_file("page"),
    "cut short": lambda p: p.numpy.load_file("cut"),
    "bad header": lambda p: p.safe_open("garbled", "np"),
    "bytes for a name": lambda p: p.safe_open(b"good", "np"),
    "a number for a name": lambda p: p.safe_open(3, "np"),
    "a name for bytes": lambda p: p.numpy.load("good"),
    "no bytes": lambda p: p.numpy.load(b""),
    "framework": lambda p: p.safe_open("good", "keras"),
    "backend": lambda p: p.safe_open("good", "np", backend="aio"),
    "NumPy on a device": lambda p: p.safe_open("good", "np", "cuda"),
    "no such device": lambda p: p.safe_open("good", "pt", "abacus"),
    "a negative device": lambda p: p.safe_open("good", "pt", -1),
    "no such tensor": lambda p: p.safe_open("good", "np").get_tensor("w"),
    "no such slice": lambda p: p.safe_open("good", "np").get_slice("w"),
    "no such row": lambda p: p.safe_open("good", "np").get_slice("layer.0")[50],
    "closed": lambda p: closed(p).keys(),
    "no such folder": lambda p: p.numpy.save_file(TENSORS, "absent/model"),
    "onto a folder": lambda p: p.numpy.save_file(TENSORS, "."),
    "dtype": lambda p: p.numpy.save({"w": np.ones(1, complex)}),
    "dtype, into .hpt": lambda p: p.numpy.save_file({"w": np.array(["a"])}, "model.hpt"),
    "metadata": lambda p: p.numpy.save(TENSORS, {"step": 7}),
    "a number for a key": lambda p: p.numpy.save({0: np.ones(1)}),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises_what_the_library_raises(mistake, tmp_path, monkeypatch):
    if "pt" in mistake.__code__.co_consts:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    good = safetensors.numpy.save(TENSORS)
    files = {"good": good, "empty": b"", "page": b"<html>" * 9, "cut": good[:-1]}
    files["garbled"] = good.replace(b"shape", b"shope", 1)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises((SafetensorError, OSError, TypeError)) as expected:
        mistake(safetensors)
    with pytest.raises(expected.type) as found:
        mistake(hptio.safetensors)
    assert found.type is expected.type
    assert sorted(os.listdir()) == sorted(files)


def test_damage_fails_only_the_reads_that_meet_it(path):
    hptio.save(TENSORS, path, compress="none")
    data = bytearray(path.read_bytes())
    data[data.index(TENSORS["layer.25"].tobytes()) + 9] ^= 1
    path.write_bytes(data)
    file = safe_open(path, "np")
    for name in file.offset_keys():
        if name != "layer.25":
            assert_same(file.get_tensor(name), TENSORS[name])
            continue
        with pytest.raises(SafetensorError, match=r"layer\.25") as caught:
            file.get_tensor(name)
        assert isinstance(caught.value.__cause__, hptio.CorruptError)
    for read in (file.get_tensors, lambda: file.get_slice("layer.25")[:2], lambda: load(data)):
        with pytest.raises(SafetensorError):
            read()


@pytest.mark.parametrize("name", ["a.npz", "a.pt", "a.hpt", "a.ftz", "shards/", "delta.hpt"])
def test_any_format_is_read(name, tmp_path):
    hptio.save(dict.fromkeys(TENSORS, weights((50, 20))), base := tmp_path / "base.hpt")
    options = {"shards/": {"max_shard_size": 50_000}, "delta.hpt": {"base": base}}.get(name, {})
    hptio.save(TENSORS, f"{tmp_path}/{name}", **options)
    assert_same(load_file(tmp_path / name), TENSORS)


def test_a_tree_gives_dotted_names_and_reports_what_is_no_tensor(path):
    hptio.save({"layers": [np.ones(2)], "step": 7}, path)
    with pytest.warns(hptio.HptioWarning, match="step"):
        assert list(load_file(path)) == ["layers.0"]
    hptio.save({"a.b": np.ones(1), "a": {"b": np.zeros(1)}}, path)
    with pytest.raises(SafetensorError, match=r"a\.b"):
        load_file(path)


def test_a_save_hides_a_stale_packed_file_and_deletes_nothing(tmp_path):
    save_file({"w": np.zeros(3)}, path := tmp_path / "model.safetensors")
    hptio.pack(path)
    assert os.listdir(tmp_path) == ["model.safetensors.hpt"]
    save_file({"w": np.ones(3)}, path)
    for src in (path, tmp_path):
        assert_same(load_file(src), {"w": np.ones(3)})
    assert_same(load_file(f"{path}.hpt"), {"w": np.zeros(3)})


def test_views_and_ties_are_saved_by_their_values():
    w = np.arange(6, dtype=">f4").reshape(2, 3)
    tensors = {"w": w, "tied": w, "transposed": w.T, "reversed": w[::-1]}
    packed = {name: np.ascontiguousarray(each, "<f4") for name, each in tensors.items()}
    assert save(tensors) == safetensors.numpy.save(packed)


def test_the_reserved_name_is_refused(path):
    with pytest.raises(SafetensorError, match="__metadata__"):
        save_file({"__metadata__": np.ones(1)}, path)


def test_the_file_stays_open_just_as_long_as_something_can_read_it(path):
    save_file(TENSORS, path)
    before = open_count()
    with safe_open(path, "np") as file:
        part = file.get_slice("layer.3")
    save_file({}, path)
    assert_same(part[2:], TENSORS["layer.3"][2:])
    del part
    assert open_count() == before


def test_a_mapped_tensor_keeps_its_values_when_its_file_is_saved_over(tmp_path):
    pytest.importorskip("torch")
    save_file(TENSORS, path := tmp_path / "model.safetensors")
    tensor = safe_open(path, "pt").get_tensor("layer.7")
    assert os.name == "nt" or str(path) in open("/proc/self/maps").read()  # noqa: SIM115
    save_file({"w": np.zeros(1)}, path)
    assert_same(tensor.numpy(), TENSORS["layer.7"])


@pytest.fixture
def loads(monkeypatch):
    """The number of tensors in each load."""
    sizes, real = [], reader._load_distinct

    def counting(tensors, options):
        sizes.append(len(tensors))
        return real(tensors, options)

    monkeypatch.setattr(reader, "_load_distinct", counting)
    monkeypatch.setattr(reader, "BATCH_BYTES", 10 * TENSORS["layer.0"].nbytes)
    return sizes


@pytest.mark.parametrize("order", ["keys", "offset_keys"])
def test_a_loop_in_order_reads_in_bounded_batches(order, loads, path):
    hptio.save(TENSORS, path)
    file = safe_open(path, "np")
    for name in getattr(file, order)():
        assert_same(file.get_tensor(name), TENSORS[name])
    # Both orders start alike, so the first guess may be wrong.
    assert sum(loads) <= len(TENSORS) + 1
    assert len(loads) < max(loads) == 10


@pytest.mark.parametrize("share", [0.05, 0.5, 0.8])
def test_a_loop_that_skips_reads_at_most_twice_what_it_takes(share, loads, path):
    hptio.save(TENSORS, path)
    file, rng = safe_open(path, "np"), random.Random(1)
    taken = [file.get_tensor(name) for name in sorted(TENSORS) if rng.random() < share]
    assert 0 < sum(loads) <= 2 * len(taken)


def test_threads_may_share_a_file(path):
    hptio.save(TENSORS, path)
    file, names = safe_open(path, "np"), sorted(TENSORS) * 5
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(file.get_tensor, names)), [TENSORS[name] for name in names])


def test_the_numpy_part_imports_neither_torch_nor_jax(path):
    code = """
import sys, numpy
from hptio.safetensors.numpy import load_file, save_file
save_file({"w": numpy.ones(2)}, sys.argv[1])
print(load_file(sys.argv[1])["w"], {"torch", "jax"} & set(sys.modules))
"""
    assert run_python(code, path).stdout == "[1. 1.] set()\n"


def test_raw_memory_is_written_and_read_as_by_the_library(tmp_path):
    arrays = {"w": weights((3, 2)), "n": np.arange(3), "none": np.ones((0, 2), np.uint8)}
    specs = {
        name: hptio.safetensors.TensorSpec(
            dtype=each.dtype.name, shape=each.shape, data_ptr=each.ctypes.data, data_len=each.nbytes
        )
        for name, each in arrays.items()
    }
    expected = safetensors.serialize(specs, {"a": "b"})
    for name in "a.hpt", "a.safetensors":
        hptio.safetensors.serialize_file(specs, tmp_path / name, {"a": "b"})
        found = hptio.safetensors.deserialize((tmp_path / name).read_bytes())
        assert dict(found) == dict(safetensors.deserialize(expected))
    assert (tmp_path / name).read_bytes() == expected


@pytest.mark.parametrize("package", [safetensors, hptio.safetensors])
def test_slices_at_the_edges_are_the_librarys(package, tmp_path):
    save_file({"w": weights((3, 2))}, path := tmp_path / "a.safetensors")
    part = package.safe_open(path, "np").get_slice("w")
    assert part[[]].shape == (0, 2) and part[:3, :2].shape == (3, 2)
    for index in np.s_[:4], np.s_[..., :3]:
        with pytest.raises(SafetensorError):
            part[index]


def test_a_meta_tensor_raises_the_librarys_class():
    torch = pytest.importorskip("torch")
    for home in "safetensors.torch", "hptio.safetensors.torch":
        with pytest.raises(NotImplementedError):
            pytest.importorskip(home).save({"w": torch.empty(2, device="meta")})


def test_every_public_name_of_the_library_is_there():
    def modules(package):
        return {each.name for each in pkgutil.iter_modules(package.__path__) if each.name[0] != "_"}

    assert modules(safetensors) <= modules(hptio.safetensors)
    names = {name for name in vars(safetensors) if name[0] != "_"} - modules(safetensors)
    assert names <= set(hptio.safetensors.__all__)
    assert hptio.safetensors._safe_open_handle is safetensors._safe_open_handle
