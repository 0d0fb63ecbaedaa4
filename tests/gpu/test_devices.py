"""The ring of pinned buffers: on a GPU where there is one, and always on a stand-in."""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import hptio
import hptio.distributed
import hptio.safetensors
from hptio import DType
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.checkpoint.ranges import TensorSource, read_all
from hptio.checkpoint.selection import Selection
from hptio.checkpoint.stored import SelectedTensor
from hptio.checkpoint.transfer import read_into_tensors
from hptio.distributed.reader import stored_shard
from hptio.gpu import decoder, ring
from hptio.integrations.resuming import load_optimizer
from hptio.runtime.workers import Workers
from hptio.tensor.interop.torch_shards import box_shape, box_slices
from tests.support import MIB, chunk_ranges, chunks_read, noise, run_python, saved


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
@pytest.mark.parametrize("is_file", [False, True])
def test_loading(device, threads, format, is_file, path):
    tensors = samples()
    data = saved(tensors, format=format)
    if is_file:
        path.write_bytes(data)
        data = path
    found = hptio.load(data, device=device, threads=threads)
    assert {tensor.device.type for tensor in found.values()} == {device}
    assert described(found) == described(tensors)

    for place in (device, "meta"):
        target = {name: torch.empty_like(t, device=place) for name, t in tensors.items()}
        hptio.load_into(target, data, device=device, threads=threads)
        assert described(target) == described(tensors)


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize("kind", ["model.hpt", "model.safetensors", "delta.hpt"])
def test_the_core_uploads_local_files_by_itself(device, monkeypatch, tmp_path, kind, direct):
    monkeypatch.setattr(decoder, "BATCH_BYTES", 5 * MIB)
    monkeypatch.setattr(ring.StagingRing, "upload", None)
    sizes = [1, 700_001, 3, 5_000_003, *range(1000, 90_000, 7001), 1 << 19]
    base = {str(n): torch.randn(size) for n, size in enumerate(sizes)}
    hptio.save(base, tmp_path / "base.hpt")
    tensors = {name: each + 1e-4 * (int(name) % 2) for name, each in base.items()}
    hptio.save(tensors, tmp_path / kind, base=tmp_path / "base.hpt" if "delta" in kind else None)
    found = hptio.load(tmp_path / kind, device=device, decode="host", threads=3, direct=direct)
    assert described(found) == described(tensors)


def test_targets_that_overlap_are_not_written_beyond(device, path):
    hptio.save({"a": torch.arange(3000.0)[1000:], "b": torch.arange(1500.0)}, path)
    memory = torch.full((3001,), -1.0, device=device)
    hptio.load_into({"a": memory[1000:3000], "b": memory[:1500]}, path)
    assert memory.tolist() == [*range(3000), -1]


def test_a_copy_that_the_driver_refuses_fails_the_load(gpu, path):
    hptio.save(torch.ones(9), path)
    gpu.status = 700
    with pytest.raises(RuntimeError, match="CUDA error 700"):
        hptio.load(path, device="cpu")


@pytest.mark.parametrize("is_strided", [False, True])
def test_a_transposed_tensor_is_read_once(device, is_strided):
    values, sizes = random_tensor((2500, 1031)), []

    class Counted(MemoryTensor):
        view = TensorSource.view

        def read_into(self, start, out, scratch):
            sizes.append(len(out))
            super().read_into(start, out, scratch)

    source = SelectedTensor(Counted(values, None), Selection.everything(values.shape).transposed())
    target = torch.empty(1031, 2500, 1 + is_strided, device=device)[..., 0]
    read_into_tensors([(source, target)], Workers(2), "auto")
    assert described({"": target}) == described({"": values.T})
    assert sum(sizes) == values.nbytes


def test_a_ranks_part_of_a_transposed_tensor_is_read_once(device, path):
    hptio.save({"w": (values := random_tensor((2500, 2048)))}, path, compress="none")
    turned = hptio.Remap({"w": hptio.Map("w", rearrange="a b -> b a")})
    target = torch.empty(1024, 2500, device=device)
    with hptio.open(path, remap=turned) as checkpoint, chunks_read() as sizes:
        read_into_tensors(
            [(stored_shard(checkpoint["w"], ((1024, 2048), (0, 2500))), target)], Workers(2), "auto"
        )
    assert described({"": target}) == described({"": values.T[1024:]})
    assert values.nbytes // 2 < sum(sizes) < 1.5 * values.nbytes


def test_a_device_implies_torch_where_nothing_else_decides(device):
    flat = saved({"w": np.ones(3)}, format="safetensors")
    assert hptio.load(flat, device=device)["w"].device.type == device
    assert type(hptio.load(flat, device="cpu", framework="numpy")["w"]) is np.ndarray
    assert type(hptio.load(saved(np.ones(3)), device="cpu")) is np.ndarray


def test_the_drop_in_takes_cuda_for_the_device_of_the_thread_that_opens(monkeypatch, path):
    hptio.save({"w": torch.ones(3)}, path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    with hptio.safetensors.safe_open(path, "pt", "cuda") as file:
        assert file._file.reader.options.device == torch.device("cuda", 3)


def test_the_ring_is_bounded_and_decoding_goes_on_while_copies_are_in_flight(gpu):
    data = saved(noise((12 * MIB,), "uint8"))
    hptio.load(data, framework="torch", device="cpu", threads=1)
    assert gpu.pinned_bytes == ring.SLOTS * ring.SLOT_BYTES
    assert gpu.most_in_flight == ring.SLOTS


def test_copies_come_after_the_work_that_the_caller_has_queued(gpu, path):
    tensor = torch.zeros(9)
    gpu.callers_work.append(lambda: tensor.fill_(1))
    data = saved(tensor)
    assert hptio.load(data).tolist() == [1] * 9
    gpu.callers_work.append(lambda: tensor.fill_(2))
    hptio.load_into(tensor, data)
    assert (tensor.tolist(), gpu.callers_work) == ([1] * 9, [])
    path.write_bytes(data)
    gpu.callers_work.append(lambda: tensor.fill_(3))
    hptio.load_into(tensor, path)
    assert (tensor.tolist(), gpu.callers_work, gpu.copied_by_core) == ([1] * 9, [], 36)


@pytest.mark.parametrize("is_file", [False, True])
def test_no_copy_is_left_in_flight_after_damage(gpu, is_file, path):
    data = bytearray(saved(torch.randn(3 * MIB)))
    data[chunk_ranges(data)[5][0] + 9] ^= 1
    path.write_bytes(data)
    with pytest.raises(hptio.CorruptError, match="checksum"):
        hptio.load(path if is_file else bytes(data), device="cpu")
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
@pytest.mark.parametrize("decode", ["host", "device"])
def test_a_load_waits_for_kernels_on_the_callers_stream(decode, path):
    hptio.save(values := torch.randn(MIB), path)
    hptio.load(path, device="cuda", decode=decode)  # The self-check would wait too.
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(MIB, device="cuda")
        torch.cuda._sleep(10**8)
        hptio.load_into(tensor.fill_(2), path, decode=decode)
        assert torch.equal(tensor.cpu(), values)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_load_goes_through_the_ring(device, monkeypatch, tmp_path):
    tensors = {name: torch.randn(700, 900) for name in ("plain", "cast", "strided")}
    hptio.distributed.save(tensors, tmp_path / "run")
    state = {
        "plain": torch.empty(700, 900, device=device),
        "cast": torch.empty(700, 900, device=device, dtype=torch.bfloat16),
        "strided": torch.empty(900, 700, device=device).T,
    }
    monkeypatch.setattr("hptio.distributed.reader._read_shard", None)
    monkeypatch.setattr("hptio.distributed.reader.run_reads", lambda reads, workers: None)
    hptio.distributed.load(state, tmp_path / "run")
    assert described(state) == described(tensors | {"cast": tensors["cast"].bfloat16()})


def test_the_ranks_of_a_job_read_their_optimizers_straight_to_the_device(device, monkeypatch, path):
    def stepped(optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        weight.grad = weight.detach() + 1
        optimizer.step()
        return weight

    used = torch.optim.AdamW([torch.randn(700, 900, device=device, requires_grad=True)])
    fresh = torch.optim.AdamW([stepped(used).detach().clone().requires_grad_()])
    hptio.save(used.state_dict(), path)
    on_host = mock.Mock(side_effect=read_all)
    monkeypatch.setattr("hptio.schema.builders.read_all", on_host)
    load_optimizer(fresh, path, rank_count=2)
    assert [call.args[0] for call in on_host.call_args_list] == [[]]
    assert fresh.state_dict()["state"][0]["step"].is_cpu
    assert torch.equal(stepped(fresh), stepped(used))


@pytest.mark.gpu
def test_sharded_tensors_under_nccl(tmp_path):
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/peers", world_size=1, rank=0)
    try:
        mesh, values = init_device_mesh("cuda", (1,)), torch.randn(700, 900, device="cuda")
        hptio.distributed.save({"w": distribute_tensor(values, mesh, [Shard(0)])}, tmp_path / "run")
        state = {"w": distribute_tensor(torch.zeros_like(values), mesh, [Shard(1)])}
        hptio.distributed.load(state, tmp_path / "run")
        assert torch.equal(state["w"].full_tensor(), values)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("box", [((0, 700), (450, 900)), ((349, 700), (0, 900)), ((3, 4), (5, 9))])
def test_a_box_of_a_tensor_fills_a_shard(device, box):
    values = random_tensor((700, 900))
    target = torch.empty(box_shape(box), device=device)
    read_into_tensors([(stored_shard(MemoryTensor(values, None), box), target)], Workers(2), "auto")
    assert described({"": target}) == described({"": values[box_slices(box)]})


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
