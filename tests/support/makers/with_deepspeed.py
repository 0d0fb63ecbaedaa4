"""Trains a step under each stage of ZeRO on three ranks, and consolidates with `zero_to_fp32`."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

RANKS = 3
#: The stage, and whether the model is in bfloat16.
CASES = {"zero1": (1, False), "zero2": (2, True), "zero3": (3, True)}


class Model(nn.Module):
    """With a tie, buffers, frozen parameters, and sizes that the ranks do not divide."""

    def __init__(self):
        super().__init__()
        self.embed, self.frozen = nn.Embedding(7, 5), nn.Linear(5, 5).requires_grad_(False)
        self.hidden, self.head = nn.Linear(5, 5), nn.Linear(5, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("gain", torch.rand(5))
        self.register_buffer("positions", torch.arange(3))

    def forward(self, tokens):
        hidden = self.hidden(self.frozen(self.embed(tokens)))
        return self.head(hidden * self.gain.to(hidden.dtype)).float().mean()


def train(rank, store, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    import deepspeed

    # It would compile an extension.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    for name, (stage, is_half) in CASES.items():
        torch.manual_seed(stage)
        model = Model()
        trained = [each for each in model.parameters() if each.requires_grad]
        groups = [{"params": [each for each in trained if each.ndim == n]} for n in (2, 1)]
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "bf16": {"enabled": is_half},
            "zero_optimization": {"stage": stage, "sub_group_size": 10, "reduce_bucket_size": 999},
        }
        optimizer = torch.optim.AdamW(groups, lr=0.1)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(torch.tensor([rank, 5])))
        engine.step()
        engine.save_checkpoint(folder / name)


def make(folder):
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(train, (f"{meeting}/store", folder), RANKS)
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    for name in CASES:
        for script in (folder / name).glob("*.py"):
            script.unlink()
        state = get_fp32_state_dict_from_zero_checkpoint(str(folder / name))
        copies = {key: tensor.detach().clone() for key, tensor in state.items()}
        save_file(copies, folder / f"{name}.expected")


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    make(Path(sys.argv[1]))
