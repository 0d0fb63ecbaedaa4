"""Jobs of several ranks, with gloo on loopback. They fork from one process that imported torch."""

import multiprocessing
import os
import tempfile
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor

import hptio

LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "no_proxy": "127.0.0.1",
}
_PRELOADED = [
    "pytest",
    "hptio.distributed",
    "torch.distributed.checkpoint.state_dict",
    "torch._dynamo",
]


def _run(job, rank, count, store, args):
    os.environ.update(LOOPBACK_ONLY)
    warnings.simplefilter("error", hptio.HptioWarning)
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=90), world_size=count, rank=rank
    )
    job(rank, *args)
    dist.barrier()
    dist.destroy_process_group()


def launch(job, count, *args):
    """Run `job(rank, *args)` on every rank, and return the exit codes."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=_run, args=(job, rank, count, f"{folder}/store", args))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        try:
            for process in ranks:
                process.join(180)
            return [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()


def run(job, count, *args):
    assert launch(job, count, *args) == [0] * count


def mesh_of(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def tensors(seed=0):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"even": (6, 12), "uneven": (7, 5), "one row": (1, 2), "empty": (0, 3)}
    found = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    found["cube"] = torch.randn(5, 4, 3, generator=generator).bfloat16()
    found["flags"] = torch.randn(3, 5, generator=generator) > 0
    found["complex"] = torch.randn(3, 2, generator=generator, dtype=torch.complex64)
    return found


def assert_equal(found, expected):
    """Of dicts of tensors, sharded or not."""
    assert list(found) == list(expected)
    for name, tensor in found.items():
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        assert tensor.dtype == expected[name].dtype, name
        assert torch.equal(tensor, expected[name]), name
