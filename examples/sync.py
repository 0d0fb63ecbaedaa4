"""Send a trainer's weights to an inference worker after every step, as what has changed.

python examples/sync.py
"""

import argparse
import io
import multiprocessing
from multiprocessing.connection import Connection

import torch
from torch import nn

import hptio

VOCABULARY, WIDTH = 2048, 256
PROMPT = torch.arange(16)


def policy() -> nn.Module:
    return nn.Sequential(
        nn.Embedding(VOCABULARY, WIDTH),
        nn.Linear(WIDTH, 4 * WIDTH),
        nn.GELU(),
        nn.Linear(4 * WIDTH, VOCABULARY),
    )


@torch.no_grad()
def answer(model: nn.Module) -> list[list[float]]:
    return model(PROMPT).tolist()


def work(trainer: Connection) -> None:
    """The first message is a whole checkpoint, and each later one patches the model in place."""
    torch.set_num_threads(1)
    model = policy().bfloat16()
    while message := trainer.recv_bytes():
        hptio.load_into(model, message, base=model)
        trainer.send(answer(model))


def train(worker: Connection, steps: int) -> None:
    torch.manual_seed(0)
    master, served = policy(), policy().bfloat16()
    optimizer = torch.optim.AdamW(master.parameters(), lr=1e-6)
    previous = None
    for step in range(steps + 1):
        weights = {name: tensor.bfloat16() for name, tensor in master.state_dict().items()}
        hptio.save(weights, message := io.BytesIO(), base=previous)
        worker.send_bytes(message.getvalue())
        previous = weights

        served.load_state_dict(weights)
        verdict = "the same" if worker.recv() == answer(served) else "DIFFERENT"
        share = message.tell() / sum(tensor.nbytes for tensor in weights.values())
        print(f"step {step}: sent {message.tell():,} bytes ({share:.2%}); the logits are {verdict}")

        tokens = torch.randint(VOCABULARY, (64,))
        nn.functional.cross_entropy(master(tokens), (tokens + 1) % VOCABULARY).backward()
        optimizer.step()
        optimizer.zero_grad()
    worker.send_bytes(b"")


def main(steps: int) -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    worker = context.Process(target=work, args=(theirs,), daemon=True)
    worker.start()
    theirs.close()  # So that a worker's end is an error here, and no endless wait.
    train(ours, steps)
    worker.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=5)
    torch.set_num_threads(1)  # The order of a sum, and so its last bit, depends on the threads.
    main(parser.parse_args().steps)
