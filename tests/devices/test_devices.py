"""The ring of pinned buffers: on a GPU where there is one, and always on a stand-in."""

import pytest
import torch

import hptio
from hptio import DType
from hptio.devices import ring
from tests.support import MIB, chunk_ranges, noise, run_python, saved


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("gpu")
    return request.param


def random_tensor(shape, dtype="float32", seed=0):
    return hptio.Tensor(noise(shape, dtype, seed)).torch()


def samples():
    dtypes = [dtype for dtype in DType if dtype.kind != "packed"]
    return {
        "large": random_tensor((2500, 1031)),
        "permuted": random_tensor((301, 7, 503), "bfloat16").permute(2, 0, 1),
        "scalar": torch.tensor(1.5),
        "empty": torch.ones(2, 0),
        **{str(dtype): random_tensor((5, 3), dtype).T for dtype in dtypes},
    }


def described(tensors):
    return {name: (t.dtype, t.shape, hptio.Tensor(t).tobytes()) for name, t in tensors.items()}


@pytest.mark.parametrize("threads", [1, 5])
def test_saving(device, threads, path):
    tensors = {name: tensor.to(device) for name, tensor in samples().items()}
    tensors |= {"tied": tensors["large"], "stepped": tensors["large"][5::3, ::2]}
    tensors["conjugate"] = torch.tensor([1 + 2j], device=device).conj()
    hptio.save_async(tensors, path, threads=threads).result()
    assert path.read_bytes() == saved(tensors, threads=threads)
    found = hptio.load(path)
    assert described(found) == described(tensors)
    assert found["tied"] is found["large"]


@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("format", ["hpt", "torch"])
def test_loading(device, threads, format):
    tensors = samples()
    data = saved(tensors, format=format)
    found = hptio.load(data, device=device, threads=threads)
    assert {tensor.device.type for tensor in found.values()} == {device}
    assert described(found) == described(tensors)

    for place in (device, "meta"):
        target = {name: torch.empty_like(t, device=place) for name, t in tensors.items()}
        hptio.load_into(target, data, device=device, threads=threads)
        assert described(target) == described(tensors)


def test_the_ring_is_bounded_and_decoding_goes_on_while_copies_are_in_flight(gpu):
    data = saved(noise((12 * MIB,), "uint8"))
    hptio.load(data, framework="torch", device="cpu", threads=1)
    assert gpu.pinned_bytes == ring.SLOTS * ring.SLOT_BYTES
    assert gpu.most_in_flight == ring.SLOTS


def test_copies_come_after_the_work_that_the_caller_has_queued(gpu):
    tensor = torch.zeros(9)
    gpu.callers_work.append(lambda: tensor.fill_(1))
    data = saved(tensor)
    assert hptio.load(data).tolist() == [1] * 9
    gpu.callers_work.append(lambda: tensor.fill_(2))
    hptio.load_into(tensor, data)
    assert (tensor.tolist(), gpu.callers_work) == ([1] * 9, [])


def test_no_copy_is_left_in_flight_after_damage(gpu):
    data = bytearray(saved(torch.randn(3 * MIB)))
    data[chunk_ranges(data)[5][0] + 9] ^= 1
    with pytest.raises(hptio.CorruptError):
        hptio.load(bytes(data), device="cpu")
    assert not any(link.queue for link in gpu.links)


def test_the_stand_in_exposes_a_missing_wait(gpu, monkeypatch):
    tensor = torch.arange(MIB)
    data = saved(tensor)
    monkeypatch.setattr(ring._Slot, "wait", lambda slot: None)
    loaded, resaved = hptio.load(data, device="cpu"), saved(tensor)
    for link in gpu.links:
        link.run_until(link.queued)
    assert not torch.equal(loaded, tensor)
    assert resaved != data


@pytest.mark.gpu
def test_a_save_waits_for_kernels_on_the_callers_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(MIB, device="cuda")
        torch.cuda._sleep(10**8)
        data = saved(tensor.add_(1))
    assert torch.equal(hptio.load(data), torch.ones(MIB))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_threads_make_no_context_on_another_gpu():
    run_python(
        "import io, torch, hptio\n"
        "torch.cuda.set_device(1)\n"
        "hptio.save(torch.ones(1 << 24, device='cuda'), io.BytesIO(), threads=4)\n"
        "assert not torch._C._cuda_hasPrimaryContext(0)",
        check=True,
    )


def test_a_delta_patches_its_base_on_the_device(device, monkeypatch):
    monkeypatch.setattr(ring, "SLOT_BYTES", MIB)  # Whole chunks, as in the real ring.
    model = {"w": random_tensor((1200, 1031), "bfloat16").to(device)}
    new = {"w": model["w"].clone()}
    new["w"][::7, ::50] = 1
    delta = saved(new, base=model)
    hptio.load_into(model, delta, base=model)
    assert described(model) == described(new)
    with pytest.raises(hptio.BaseMismatchError):
        hptio.load_into(model, delta, base=model)
