"""Deferred tensors against real ones."""

import random

import pytest
import torch

import hptio
from tests.support import MIB, CountingFile, saved


@pytest.fixture
def defer():
    module = pytest.importorskip("hptio.integrations.vllm_weights", exc_type=ModuleNotFoundError)

    def defer(tensor):
        file = CountingFile(saved({"w": tensor}, compress="none"))
        checkpoint = hptio.open(file)
        file.ranges.clear()
        return module.DeferredTensor.of(checkpoint["w"], checkpoint), file

    return defer


STEPS = [
    lambda w: w.narrow(0, 1, len(w) - 1),
    lambda w: torch.narrow(w, -1, 0, w.shape[-1] // 2),
    lambda w: w[..., ::2],
    lambda w: w[None],
    lambda w: w[-1],
    lambda w: w[[0, 0]],
    lambda w: w[torch.tensor([0])],
    lambda w: w.transpose(0, -1),
    lambda w: w.reshape(-1, 2),
    lambda w: w.view(2, -1),
    lambda w: w.view(torch.int16),
    lambda w: w.flatten(),
    lambda w: w.chunk(2, dim=-1)[-1],
    lambda w: torch.split(w, 3)[0],
    lambda w: w.unbind(0)[0],
    lambda w: w.contiguous(),
    lambda w: w.clone(),
    lambda w: w.data,
    lambda w: w.squeeze(),
    lambda w: w.to("cpu"),
    lambda w: w.float(),
    lambda w: w.mul_(2),
    lambda w: w.unsqueeze_(0),
    lambda w: w.copy_(torch.ones(w.shape)),
    lambda w: w.__setitem__(..., w.flip(0)) or w,
    lambda w: torch.cat([w, w]),
    lambda w: torch.tensor(w.tolist()),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_any_program_gives_what_it_does_on_a_real_tensor(defer, mode):
    for seed in range(150):
        rng, values = random.Random(seed), torch.arange(192).reshape(4, 6, 8).bfloat16()
        with mode():
            pairs = [(defer(values)[0], values.clone())]
            for step in rng.choices(STEPS, k=5):
                found, expected = rng.choice(pairs[-2:])
                try:
                    result = step(expected)
                except (RuntimeError, IndexError, TypeError):
                    continue
                pairs.append((step(found), result))
            # Earlier views too, which a later step may have written through.
            for found, expected in pairs:
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype), seed
                copied = torch.empty_like(expected).copy_(found)
                assert copied.flatten().tolist() == expected.flatten().tolist(), seed


@pytest.mark.parametrize(
    "share",
    [
        lambda w: w.narrow(0, 1024, 1024),
        lambda w: w.view(4, -1, 512).chunk(4)[1].squeeze(0),
        lambda w: w.T[:, 1024:2048].contiguous().T,
    ],
)
@pytest.mark.parametrize("put", [lambda a, b: a.copy_(b), lambda a, b: a.__setitem__(..., b)])
def test_a_copy_reads_only_its_rows(defer, share, put):
    values, target = torch.randn(4096, 512), torch.empty(1024, 512)
    deferred, file = defer(values)
    assert (deferred.device.type, deferred.ndim, deferred.is_contiguous()) == ("cpu", 2, True)
    put(target, share(deferred))
    assert torch.equal(target, values[1024:2048])
    assert file.bytes_read() == 2 * MIB


def test_it_cannot_become_a_parameters_memory_unread(defer):
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        torch.nn.Parameter(torch.zeros(2, 2)).data = defer(torch.ones(2, 2))[0]
