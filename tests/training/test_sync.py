import re

import torch

from examples import sync


def test_the_worker_computes_what_the_trainer_does_from_small_messages(capsys):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        sync.main(steps=2)
    finally:
        torch.set_num_threads(threads)
    shares = re.findall(r"\((.*)%\); the logits are the same", capsys.readouterr().out)
    whole, *deltas = map(float, shares)
    assert whole > 50 and len(deltas) == 2 and max(deltas) < 2
