"""Loads with `decode="device"`: on a GPU where there is one, and always in the emulator."""

import os
import struct
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import hptio
from hptio.checkpoint import transfer
from hptio.checkpoint.transfer import read_into_tensors
from hptio.compress.codecs import Codec
from hptio.formats.hpt.tensor import HptTensor
from hptio.gpu import cuda, decoder, ring, self_check
from hptio.gpu.decoder import FLOATS, DecodeSteps
from hptio.runtime import _core
from hptio.runtime.workers import Workers
from tests.support import MIB, chunk_ranges, index_of, noise, saved, with_index
from tests.support.golden import FOLDER
from tests.support.golden.tensors import CONTENTS, PACKED, PACKED_FOLDERS

pytestmark = pytest.mark.posix("refused")
REAL = Path(__file__).parents[2] / "fixtures/weights/smollm2.safetensors"
ON_HOST = {Codec.zstd, Codec.gzip, Codec.deflate, Codec.zlib, Codec.entropy}


@pytest.fixture
def emulated(gpu, monkeypatch):
    """With small batches, and without the self-check, which has tests of its own."""
    monkeypatch.setattr(transfer, "passes_self_check", lambda device: True)
    monkeypatch.setattr(ring, "SLOT_BYTES", MIB)
    monkeypatch.setattr(decoder, "BATCH_BYTES", MIB)
    return gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Fails the test if the host is given a chunk that the device should decode."""
    if request.param == "cpu":
        request.getfixturevalue("emulated")
    upload = DecodeSteps.upload

    def checked(steps, values, source, start):
        if isinstance(source, HptTensor):
            assert source._chunks.codec[source._first + start // source.granule] in ON_HOST
        upload(steps, values, source, start)

    monkeypatch.setattr(DecodeSteps, "upload", checked)
    return request.param


def bits(tensors):
    return {
        name: (t.dtype, t.shape, hptio.Tensor(t.cpu()).tobytes()) for name, t in tensors.items()
    }


def codecs_of(data):
    return set(index_of(data)[1]["chunks"]["codec"])


def decoded(path, device, decode="device"):
    """As bytes, since torch lacks some of the dtypes."""
    with hptio.open(path) as checkpoint:
        tensors = dict(checkpoint.items())
        places = {
            n: torch.ones(t.nbytes, dtype=torch.uint8, device=device) for n, t in tensors.items()
        }
        read_into_tensors(((tensors[name], places[name]) for name in tensors), Workers(2), decode)
    return {name: place.cpu().numpy().tobytes() for name, place in places.items()}


@pytest.mark.parametrize("name", [name for name in CONTENTS if name != "no_tensors.hpt"])
def test_golden_files(device, name):
    assert decoded(FOLDER / name, device) == {key: t.data for key, t in CONTENTS[name].items()}


@pytest.mark.parametrize("folder", PACKED_FOLDERS)
def test_packed_files_and_the_tensors_that_they_share(device, folder):
    for path in (FOLDER / folder / f"{name}.hpt" for name in PACKED):
        assert decoded(path, device) == decoded(path, device, "host")


@pytest.mark.parametrize(
    ("dtype", "level"),
    [(torch.bfloat16, 1), (torch.bfloat16, 9), (torch.float16, 1), (torch.float32, 1)],
)
def test_real_weights(device, dtype, level):
    base, tuned = ({"w": each.to(dtype)} for each in safetensors.torch.load_file(REAL).values())
    for over, codec in (None, Codec.weights), (base, Codec.delta):
        data = saved(tuned, compress=hptio.Compress("weights", level=level), base=over)
        assert codecs_of(data) == {codec}
        assert bits(hptio.load(data, device=device, decode="device", base=over)) == bits(tuned)


@pytest.mark.network
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "timm/resnet18.a1_in1k"])
def test_whole_chunks_of_real_models(device, model):
    from huggingface_hub import hf_hub_download

    tensors = safetensors.torch.load_file(hf_hub_download(model, "model.safetensors"))
    some = {name: tensors[name] for name in sorted(tensors)[3::23]}
    assert bits(hptio.load(saved(some), device=device, decode="device")) == bits(some)


@pytest.mark.filterwarnings("ignore:.*cannot hold")
@pytest.mark.parametrize("dtype", FLOATS)
def test_casts_equal_those_of_the_host(device, dtype):
    tensors = {str(each): noise((1001,), each) for each in [*FLOATS, "float64", "int32"]}
    data = saved(tensors, compress=hptio.Compress("none", endian="big"))
    options = {"framework": "torch", "dtype": dtype, "allow": "overflow"}
    found = hptio.load(data, device=device, decode="device", **options)
    assert bits(found) == bits(hptio.load(data, **options))


def test_a_cast_that_overflows_warns_once(device, monkeypatch):
    monkeypatch.setattr("hptio.gpu.decoder.STEP_BYTES", 4096)
    data = saved({"w": torch.full((3000,), 1e9), "fine": torch.tensor([torch.inf, 1])})
    for source, dtype in (data, "float16"), (saved(torch.tensor([torch.inf])), "float8_e4m3fn"):
        with pytest.raises(hptio.SchemaError, match="--allow overflow"):
            hptio.load(source, device=device, decode="device", dtype=dtype)
    with pytest.warns(hptio.HptioWarning, match="'w' has values that float16") as caught:
        found = hptio.load(data, device=device, decode="device", dtype="float16", allow="overflow")
    assert len(caught) == 1 and found["w"].isinf().all()


def test_targets_that_the_kernels_cannot_fill_are_left_to_the_host(device):
    tensors = {name: torch.randn(40, 50) for name in ("plain", "strided", "misaligned")}
    target = {
        "plain": torch.empty(40, 50, device="meta"),
        "strided": torch.empty(50, 40, device=device).T,
        "misaligned": torch.empty(2001, device=device)[1:].view(40, 50),
    }
    hptio.load_into(target, saved(tensors), device=device, decode="device")
    assert bits(target) == bits(tensors)


def steps_of_training(device):
    old = {
        name: torch.randn(40_000 if name == "a" else 3000).mul(0.02).bfloat16() for name in "abcd"
    }
    new = {
        "a": (old["a"].float() + 1e-6 * torch.randn(40_000)).bfloat16(),
        "b": (old["b"].float() + 1e-3 * torch.randn(3000)).bfloat16(),
        "c": old["c"].clone(),
        "d": torch.randn(3000).bfloat16() * 99,
    }
    delta = saved(new, base=old)
    assert codecs_of(delta) >= {Codec.sparse, Codec.delta, Codec.unchanged}
    return {name: each.to(device) for name, each in old.items()}, new, delta


def test_a_delta_is_applied_to_weights_that_never_leave_the_device(device, monkeypatch):
    torch.manual_seed(0)
    model, new, delta = steps_of_training(device)
    monkeypatch.setattr(ring.StagingRing, "download", None)
    assert bits(hptio.load(delta, base=model, device=device, decode="device")) == bits(new)
    hptio.load_into(model, delta, base=model, decode="device")
    assert bits(model) == bits(new)


def test_nothing_is_patched_unless_all_can_be(device):
    torch.manual_seed(0)
    model, _, delta = steps_of_training(device)
    damaged = bytearray(delta)
    damaged[chunk_ranges(delta)[0][0] + 9] ^= 1
    before = bits(model)
    with pytest.raises(hptio.CorruptError, match=r"'a' is damaged.*checksum"):
        hptio.load_into(model, bytes(damaged), base=model, decode="device")
    assert bits(model) == before
    model["c"][-1] += 1
    before = bits(model)
    with pytest.raises(hptio.BaseMismatchError, match="in 'c'"):
        hptio.load_into(model, delta, base=model, decode="device")
    assert bits(model) == before


def test_a_hostile_chunk_is_corrupt(device):
    data = bytearray(saved({"w": torch.randn(9001)}))
    ((start, end),) = chunk_ranges(data)
    data[start + 1 : start + 5] = b"\xff" * 4
    crc = struct.pack("<I", _core.crc32c(data[start:end]))
    hostile = with_index(data, lambda index: index["chunks"].update(crc=crc))
    for file, verify in (hostile, True), (bytes(data), False):
        with pytest.raises(hptio.CorruptError, match="does not decode") as caught:
            hptio.load(file, device=device, decode="device", verify=verify)
        assert caught.value.tensors == ("w",)


@pytest.mark.parametrize("threads", [1, 3])
def test_buffers_are_bounded_and_reading_goes_on_while_kernels_are_queued(emulated, threads, path):
    tensors = {"w": torch.from_numpy(noise((9 * MIB + 3,), "uint8"))}
    hptio.save({"w": tensors["w"].numpy()}, path, compress="none")
    found = hptio.load(
        path, device="cpu", decode="device", threads=threads, direct=True, framework="torch"
    )
    assert bits(found) == bits(tensors)
    slots = 2 * threads * transfer._FOR_READING.size
    assert emulated.pinned_bytes == slots + decoder.LANES * decoder.TABLE_BYTES
    assert emulated.copied_by_core == tensors["w"].nbytes
    # For each of two lanes a wait, two kernels and a copy.
    assert emulated.most_in_flight >= 8


def test_tensors_of_all_sizes_and_codecs_in_many_batches(device, monkeypatch, path):
    monkeypatch.setattr(decoder, "BATCH_BYTES", MIB)
    monkeypatch.setattr(decoder, "TABLE_BYTES", 500)
    tensors = {str(n): torch.randn(n * n * 37 + 1).bfloat16() for n in range(25)}
    tensors["large"] = torch.from_numpy(noise((3 * MIB + 1,), "uint8"))
    with hptio.Writer(path) as writer:
        for number, (name, tensor) in enumerate(tensors.items()):
            writer.add(name, tensor, compress=["weights", "zstd", "none"][number % 3])
    assert bits(hptio.load(path, device=device, decode="device")) == bits(tensors)


def test_a_file_that_is_cut_short_meanwhile_is_corrupt(device, path):
    hptio.save({"w": torch.randn(9001)}, path)
    with hptio.open(path) as checkpoint, pytest.raises(hptio.CorruptError, match="cut short"):
        os.truncate(path, 5000)
        read_into_tensors(
            [(checkpoint["w"], torch.empty(9001, device=device))], Workers(2), "device"
        )


def test_without_room_on_the_device_the_host_decodes(emulated, monkeypatch):
    data, target = saved(torch.ones(9)), torch.zeros(9)
    monkeypatch.setattr(torch, "empty", mock.Mock(side_effect=torch.OutOfMemoryError))
    hptio.load_into(target, data, decode="device")
    assert (target.tolist(), emulated.launched) == ([1] * 9, [])


def test_no_kernel_is_left_in_flight_after_damage(emulated):
    data = bytearray(saved(torch.zeros(MIB), compress="none"))
    data[chunk_ranges(data)[0][0]] = 1
    with pytest.raises(hptio.CorruptError):
        hptio.load(bytes(data), device="cpu", decode="device", threads=2)
    assert not any(link.queue for link in emulated.links)


def test_kernels_come_after_the_work_that_the_caller_has_queued(emulated):
    data, tensor = saved(torch.ones(9)), torch.zeros(9)
    emulated.callers_work.append(lambda: tensor.fill_(2))
    hptio.load_into(tensor, data, decode="device")
    assert (tensor.tolist(), emulated.callers_work) == ([1] * 9, [])


@pytest.mark.parametrize(
    ("options", "compress", "is_ready", "is_on_device"),
    [
        ({"threads": 1}, "weights", True, True),
        ({"threads": 1, "decode": "host"}, "weights", True, False),
        ({"threads": 2}, "weights", True, False),
        ({"threads": 2, "dtype": "float16"}, "weights", True, True),
        ({"threads": 1}, hptio.Compress("weights", level=9), True, False),
        ({"threads": 1}, "zstd", True, False),
        ({"threads": 1}, "weights", False, False),
    ],
)
def test_auto_means_the_device_where_that_pays(
    emulated, monkeypatch, options, compress, is_ready, is_on_device
):
    tensor = torch.randn(9000)
    monkeypatch.setattr(transfer, "_AUTO_BYTES_FOR_THREAD", tensor.nbytes)
    monkeypatch.setattr(transfer, "_AUTO_CAST_BYTES", tensor.nbytes)
    monkeypatch.setattr(transfer, "are_kernels_compiled", lambda device: is_ready)
    found = hptio.load(saved(tensor, compress=compress), device="cpu", **options)
    assert torch.equal(found, tensor.to(found.dtype)) and bool(emulated.launched) == is_on_device


@pytest.mark.gpu
def test_auto_never_waits_for_the_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("HPTIO_CACHE", str(tmp_path))
    monkeypatch.setattr(self_check, "gpu", cuda.Gpu)  # As in a new process.
    for source in decoder.KERNELS.values():
        assert not self_check.are_kernels_compiled(torch.device("cuda", 0))
        cuda.cubin(source, cuda.gpu(0).arch)
    assert self_check.are_kernels_compiled(torch.device("cuda", 0))


def test_decode_is_checked():
    with pytest.raises(ValueError, match="decode must be"):
        hptio.load(saved(torch.ones(9)), decode="gpu")


@pytest.fixture
def first_use():
    self_check.find_failure.cache_clear()
    yield
    self_check.find_failure.cache_clear()


def test_the_self_check_runs_every_kernel_once_and_passes(gpu, first_use):
    data = saved(torch.ones(9))
    hptio.load(data, device="cpu", decode="device")
    assert gpu.launched == [*decoder.KERNELS, "check", "copy"]
    hptio.load(data, device="cpu", decode="device")
    assert len(gpu.launched) == len(decoder.KERNELS) + 4


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ('#include "task.cuh"\nKERNEL(copy, 0, 0)', "differs from the host on a copy"),
        ("#error", "could not compile"),
    ],
)
def test_a_device_that_fails_it_is_not_used(gpu, first_use, monkeypatch, source, message):
    copies = [case for case in self_check.cases() if case.action == "copy"]
    monkeypatch.setattr(self_check, "cases", lambda: copies)
    monkeypatch.setitem(decoder.KERNELS, "copy", source)
    with pytest.warns(hptio.HptioWarning, match=f"decoding on the host.*{message}"):
        found = hptio.load(saved(torch.ones(9)), device="cpu", decode="device")
    assert found.tolist() == [1] * 9
