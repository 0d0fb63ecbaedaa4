"""One rank of vLLM on a CPU, which loads models and saves what each then holds.

Arguments: the rank, the number of ranks, a work folder, and `format=folder` for each model.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

from hptio.formats.hpt.tensor import HptTensor


def count_reads(counts):
    """By wrapping what every read of a packed tensor asks first."""
    plan = HptTensor.plan

    def counted(tensor, start, out, fetch):
        counts.append(len(out))
        return plan(tensor, start, out, fetch)

    HptTensor.plan = counted


# On x86, vLLM insists on a build of Triton for CPUs, which only computing needs.
@mock.patch.object(CpuPlatform, "get_cpu_architecture", lambda *_: CpuArchEnum.ARM)
# As vLLM's own worker for CPUs does.
@mock.patch.object(torch.accelerator, "empty_cache", lambda: None)
def main(rank, ranks, work, *models):
    count_reads(counts := [])
    results = {}
    for model in models:
        load_format, folder = model.split("=")
        config = EngineArgs(
            folder,
            load_format=load_format,
            dtype="float32",
            tensor_parallel_size=int(ranks),
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=32,
        ).create_engine_config()
        with set_current_vllm_config(config):
            if not torch.distributed.is_initialized():
                store = Path(work, "store").as_uri()
                init_distributed_environment(int(ranks), int(rank), store, int(rank), "gloo")
                initialize_model_parallel(int(ranks))
            counts.clear()
            try:
                results[model] = get_model(vllm_config=config).state_dict(), sum(counts)
            except ValueError as error:
                results[model] = str(error), 0
    torch.save(results, Path(work, f"{rank}.pt"))


if __name__ == "__main__":
    main(*sys.argv[1:])
