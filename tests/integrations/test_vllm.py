"""vLLM's own models hold the same parameters after `--load-format hpt` as after its own loader."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch

import hptio
from tests.integrations import models
from tests.support.servers import HOST

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="make test-vllm")

ON_THIS_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
}


def load_on_ranks(ranks, work, *folders):
    """For each rank and folder: the parameters or an error's text, and the bytes that were read."""
    names = [f"{'hpt' if any(each.glob('*.hpt')) else 'auto'}={each}" for each in folders]
    command = [sys.executable, "-m", "tests.integrations.vllm_rank"]
    environment = os.environ | ON_THIS_CPU | {"VLLM_CACHE_ROOT": str(work / "cache")}
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks), work, *names], env=environment)
        for rank in range(ranks)
    ]
    assert [each.wait() for each in processes] == [0] * ranks
    return [list(torch.load(work / f"{rank}.pt").values()) for rank in range(ranks)]


def assert_same(found, expected):
    assert found.keys() == expected.keys() and any(each.numel() for each in expected.values())
    assert all(torch.equal(found[name], expected[name]) for name in expected)


def test_one_rank(tmp_path):
    plain, base, cut = (tmp_path / name for name in ("plain", "base", "cut"))
    model = models.llama(hidden_size=128)
    model.save_pretrained(plain, max_shard_size="200KB")
    models.llama(1, hidden_size=128).save_pretrained(base)
    hptio.convert(plain, f"{cut}/", exclude="*.1.mlp.down_proj.weight")
    packed = models.packed(plain, tmp_path / "packed")
    delta = models.packed(plain, tmp_path / "delta", base=base)
    [[(stock, _), *ours, (refusal, _)]] = load_on_ranks(1, tmp_path, plain, packed, delta, cut)
    for parameters, _ in ours:
        assert_same(parameters, stock)
    assert "layers.1.mlp.down_proj.weight" in refusal


def test_each_of_two_ranks_reads_its_share(tmp_path):
    model = models.llama(hidden_size=128, vocab_size=32768)
    model.save_pretrained(plain := tmp_path / "plain")
    whole = sum(each.nbytes for each in model.parameters())
    packed = models.packed(plain, tmp_path / "packed")
    for (stock, _), (parameters, read) in load_on_ranks(2, tmp_path, plain, packed):
        assert_same(parameters, stock)
        assert 0.45 * whole < read < 0.6 * whole
