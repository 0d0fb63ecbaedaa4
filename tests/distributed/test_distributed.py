"""Real jobs. The oracles are torch's own `distribute_tensor` and `full_tensor`."""

import collections
import os
import random
import signal
from unittest import mock

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import hptio
import hptio.distributed as hd
from hptio.storage.folder import LocalFolder
from tests.support import assert_same, chunks_read
from tests.support.ranks import LOOPBACK_ONLY, assert_equal, launch, mesh_of, run, spread, tensors
from tests.support.servers import KEY, SECRET, s3_server

# The ranks are new processes, which would fail where this one skips.
pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

MIB = 1 << 20
PLAIN = {
    "keys": {0: "int", "0": "str", (1, 2): None},
    "nested": [(1, 2.5), {}, [], (), {"deep": {}}],
    "odd": (2**100, float("nan"), -0.0, b"\0", True, np.float32(1.5), {1, 2}),
    "counter": collections.Counter({3: 1}),
    "python": random.Random(0).getstate(),
    "numpy": np.random.RandomState(0).get_state(),
}


def sharded(mesh, *placements, seed=0):
    return {name: spread(each, mesh, *placements) for name, each in tensors(seed).items()}


def large():
    return torch.randn(6144, 1024, generator=torch.Generator().manual_seed(1))


def save_by_two(rank, folder):
    mesh = mesh_of()
    tied = spread(tensors()["uneven"], mesh, Shard(0))
    state = {
        "model": sharded(mesh, Shard(0)),
        "tied": [tied, tied.detach()],
        "copies": {name: torch.full((MIB // 4,), float(ord(name))) for name in "abcd"},
        "large": spread(large(), mesh, Shard(0)),
        "stages": {f"stage{rank}": torch.tensor(rank)},
        "plain": PLAIN,
    }
    hd.save(state, folder, compress="none", metadata={"run": "first"})


@pytest.fixture(scope="module")
def by_two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks") / "step"
    run(save_by_two, 2, folder)
    return folder


def test_two_ranks_write_two_files_with_no_pickle_and_no_second_copy(by_two):
    *files, manifest = sorted(by_two.iterdir())
    assert manifest.name == "ranks.manifest"
    assert [hptio.verify(file).format for file in files] == ["hpt", "hpt"]
    # Half of the large tensor and half of the replicas each.
    assert [file.stat().st_size // MIB for file in files] == [14, 14]


def test_the_folder_loads_as_whole_tensors(by_two):
    state = hptio.load(by_two)
    assert_equal(state["model"], tensors())
    assert state["tied"][0] is state["tied"][1]
    assert_equal(state["stages"], {"stage0": torch.tensor(0), "stage1": torch.tensor(1)})
    assert_same(state["plain"], PLAIN)
    with hptio.open(by_two) as checkpoint:
        assert checkpoint.metadata == {"run": "first"}


def load_resharded(rank, folder, axis):
    state = {"model": sharded(mesh_of(), Shard(axis), seed=1), "plain": None}
    targets = dict(state["model"])
    hd.load(state, folder)
    assert list(state) == ["model", "plain"]
    assert_equal(targets, tensors())
    assert_same(state["plain"], PLAIN)


@pytest.mark.parametrize("count", [1, 3])
def test_saved_by_two_and_loaded_on_another_axis(by_two, count):
    run(load_resharded, count, by_two, 1)


def test_loading_without_a_process_group(by_two):
    state = {"model": tensors(1)}
    hd.load(state, by_two)
    assert_equal(state["model"], tensors())


def load_counting(rank, folder):
    mesh = mesh_of()
    state = {"large": spread(torch.zeros(6144, 1024), mesh, Shard(0))}
    with (
        chunks_read() as fetched,
        mock.patch.object(LocalFolder, "open", autospec=True, side_effect=LocalFolder.open) as open,
    ):
        hd.load(state, folder)
    assert torch.equal(state["large"].to_local(), large().chunk(3)[rank])
    assert sum(fetched) == 8 * MIB
    opened = [call.args[1][:10] for call in open.call_args_list if call.args[1].endswith(".hpt")]
    assert opened == [["rank-00000"], ["rank-00000", "rank-00001"], ["rank-00001"]][rank]

    # Columns lie in every chunk, and still none is read twice.
    state = {"large": spread(torch.zeros(6144, 1024), mesh, Shard(1))}
    with chunks_read() as fetched:
        hd.load(state, folder)
    assert torch.equal(state["large"].to_local(), large().chunk(3, 1)[rank])
    assert sum(fetched) == 24 * MIB


def test_resharding_reads_only_the_files_and_chunks_that_it_needs(by_two):
    run(load_counting, 3, by_two)


def reshard_on_two_axes(rank, folder):
    square, line = mesh_of(2, 2), mesh_of()
    layouts = [
        (square, Shard(0), Shard(1)),
        (square, Replicate(), Shard(1)),
        (square, Shard(0), Shard(0)),
        (line, Shard(1)),
        (square, Replicate(), Replicate()),
    ]
    for saved, loaded in zip(layouts, layouts[1:] + layouts[:1], strict=True):
        hd.save(sharded(*saved), folder, durable=False)
        assert_equal(hptio.load(folder), tensors())
        state = sharded(*loaded, seed=1)
        hd.load(state, folder)
        assert_equal(state, tensors())

    # As FSDP shards over tensor parallelism.
    values = torch.arange(16.0).reshape(8, 2)
    strided = spread(values, square, _StridedShard(0, split_factor=2), Shard(0))
    pair = DeviceMesh("cpu", [1, 3])
    hd.save({"strided": strided, "pair": spread(values, pair, Shard(0))}, folder)
    assert_equal(hptio.load(folder), {"strided": values, "pair": values})

    # Shards that form no grid, like bricks in a wall.
    rows, columns = [np.s_[:3, :1], np.s_[3:, :1], np.s_[:5, 1:], np.s_[5:, 1:]][rank]
    brick, corner = values[rows, columns].clone(), [rows.start or 0, columns.start or 0]
    shard = sharded_tensor.Shard.from_tensor_and_offsets(brick, corner, rank)
    wall = sharded_tensor.init_from_local_shards([shard], *values.shape)
    hd.save({"wall": wall}, folder)
    assert_equal(hptio.load(folder), {"wall": values})
    brick.zero_()
    hd.load({"wall": wall}, folder)
    assert torch.equal(brick, values[rows, columns])


def test_meshes_of_two_dimensions(tmp_path):
    run(reshard_on_two_axes, 4, tmp_path)


def training_job(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 1))
    fully_shard(model, mesh=mesh_of())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def train(model, optimizer, scheduler, steps):
    losses = []
    for step in steps:
        batch = torch.randn(4, 5, generator=torch.Generator().manual_seed(step))
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses


def resume(rank, folder):
    model, optimizer, scheduler = job = training_job(0)
    train(*job, range(2))
    weights, moments = get_state_dict(model, optimizer)
    hd.save({"model": weights, "optimizer": moments, "scheduler": scheduler}, folder / "named")
    hd.save({"model": model, "optimizer": optimizer}, folder / "numbered")
    assert list(hptio.load(folder / "numbered")["optimizer"]["state"]) == [0, 1, 2, 3]
    unbroken = train(*job, range(2, 6))

    model, optimizer, scheduler = job = training_job(1)
    with pytest.raises(hptio.SchemaError, match=r"'optimizer\.state'.*get_state_dict"):
        hd.load({"optimizer": optimizer}, folder / "numbered")
    weights, moments = get_state_dict(model, optimizer)
    hd.load({"model": weights, "optimizer": moments, "scheduler": scheduler}, folder / "named")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    assert train(*job, range(2, 6)) == unbroken


def test_a_sharded_run_resumes_exactly(tmp_path):
    run(resume, 2, tmp_path)


def save_in_background(rank, folder):
    mesh, planner = mesh_of(), hd.SavePlanner()
    writer = hd.StorageWriter(folder / "unused")
    for seed, kind in enumerate([*AsyncCheckpointerType] * 2):
        state = {"model": sharded(mesh, Shard(1), seed=seed), "plain": PLAIN}
        future = dcp.async_save(
            state,
            checkpoint_id=folder / kind.value,
            storage_writer=writer,
            planner=planner,
            async_checkpointer_type=kind,
        )
        state["model"]["even"].to_local().zero_()
        assert future.result().state_dict_metadata["model.even"].size == (6, 12)
        reader = hd.StorageReader(folder / kind.value)
        state = {"model": sharded(mesh, Shard(0), seed=9), "plain": None}
        dcp.load(state, storage_reader=reader, planner=hd.LoadPlanner())
        assert_equal(state["model"], tensors(seed))
        assert_same(state["plain"], PLAIN)


def test_async_save_in_a_thread_and_in_a_process(tmp_path):
    run(save_in_background, 2, tmp_path)
    assert [len(os.listdir(folder)) for folder in tmp_path.iterdir()] == [3, 3]


def save_seed(rank, folder, seed):
    hd.save(sharded(mesh_of(), Shard(0), seed=seed), folder)


def die_in_mid_save(rank, folder, moment):
    def die(*args, **kwargs):
        os.kill(os.getpid(), signal.SIGKILL)

    victim, target = {
        "with its file half written": (1, "hptio.formats.hpt.writer.HptWriter.finish"),
        "before the commit": (0, "hptio.folders.ranks.manifest.Manifest.encode"),
    }[moment]
    if rank == victim:
        mock.patch(target, die).start()
    save_seed(rank, folder, 1)


@pytest.mark.parametrize("moment", ["with its file half written", "before the commit"])
def test_a_killed_rank_leaves_the_previous_checkpoint(tmp_path, moment):
    run(save_seed, 2, tmp_path, 0)
    assert sorted(launch(die_in_mid_save, 2, tmp_path, moment)) == [-signal.SIGKILL, 1]
    assert len(os.listdir(tmp_path)) > 3
    assert_equal(hptio.load(tmp_path), tensors(0))

    (tmp_path / "notes.txt").touch()
    hd.save(tensors(2), tmp_path)
    assert [name[:5] for name in sorted(os.listdir(tmp_path))] == ["notes", "rank-", "ranks"]
    assert_equal(hptio.load(tmp_path), tensors(2))


def make_mistakes(rank, folder):
    mesh, good = mesh_of(), folder / "good"
    save_seed(rank, good, 0)
    before = sorted(os.listdir(good))
    rows = spread(torch.ones(4, 2), mesh, Shard(0))
    lopsided = DTensor.from_local(
        torch.ones(1 + 2 * rank), mesh, [Shard(0)], shape=(4,), stride=(1,)
    )
    for state, message in [
        ({"step": rank}, "'step': rank 0 has the int 0, and rank 1 has the int 1"),
        ({"a": [1, True][rank]}, "rank 1 has the bool"),
        ({"a": torch.ones(rank + 1)}, r"rank 1 has a float32 tensor of shape \(2,\)"),
        ({"a": rows} if rank else {}, r"do not make up the shape \(4, 2\), at \[0:2, 0:2\]"),
        ({"a": {"b": print if rank else 0}}, r"cannot save 'a\.b'"),
        ({"a": DTensor.from_local(torch.ones(2), mesh, [Partial()])}, "'a': it holds partial"),
        ({"a": spread(torch.ones(8), mesh, _StridedShard(0, split_factor=2))}, "interleaves"),
        ({"a": lopsided}, r"expected a local shard of shape \(2,\)"),
    ]:
        with pytest.raises(hptio.SchemaError, match=message):
            hd.save(state, good)
    assert sorted(os.listdir(good)) == before

    with pytest.raises(hptio.CorruptError, match="one shared folder"):
        hd.save({"a": rows}, folder / f"disk{rank}")
    assert not (folder / "disk0/ranks.manifest").exists()

    expert = torch.zeros(3 * MIB)
    expert[-1] = rank
    state = {"rng": torch.tensor([rank]), "a": rows, "same": torch.ones(MIB), "expert": expert}
    with pytest.raises(hptio.SchemaError, match=r"differ between ranks.*: 'rng', 'expert'\n"):
        hd.save(state, good)
    assert sorted(os.listdir(good)) == before
    if rank:
        hd.save(state, folder / "other", allow="drop")
    else:
        with pytest.warns(hptio.HptioWarning, match="differ between ranks"):
            hd.save(state, folder / "other", allow="drop")
    lowest = hptio.load(folder / "other")
    assert lowest["rng"] == 0 and not lowest["expert"].any()

    hd.save({"a": rows}, folder / "third")
    with pytest.raises(hptio.CorruptError, match="different checkpoints"):
        hd.load({"a": rows}, folder / ["other", "third"][rank])

    # One rank's mismatch stops all before anything changes.
    state = {"even": torch.zeros(6, 12 + rank)}
    with pytest.raises(hptio.SchemaError, match=r"shape \(6, 13\), found"):
        hd.load(state, good)
    assert not state["even"].any()
    dist.barrier()


def test_mistakes_are_errors_on_every_rank(tmp_path):
    run(make_mistakes, 2, tmp_path)


def save_twice_to_a_store(rank, url, options):
    for seed in range(2):
        hd.save(sharded(mesh_of(), Shard(0), seed=seed), url, storage_options=options)
    state = sharded(mesh_of(), Shard(1))
    hd.load(state, url, storage_options=options)
    assert_equal(state, tensors(1))


def test_ranks_write_to_an_object_store(tmp_path):
    with mock.patch.dict(os.environ, LOOPBACK_ONLY), s3_server(tmp_path) as endpoint:
        options = {"endpoint_url": endpoint, "key": KEY, "secret": SECRET}
        store = fsspec.filesystem("s3", **options)
        store.mkdir("ranks")
        run(save_twice_to_a_store, 2, "s3://ranks/step", options)
        assert len(store.ls("ranks/step", refresh=True)) == 3
        assert_equal(hptio.load("s3://ranks/step", storage_options=options), tensors(1))
