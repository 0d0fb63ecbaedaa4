"""Train a small transformer, stop at any step, and resume with the very same losses.

python examples/train.py run --stop 25
python examples/train.py run
"""

import argparse
import random

import numpy as np
import torch
from torch import nn

import hptio

VOCABULARY, WIDTH, CONTEXT, BATCH = 64, 32, 16, 8
STEPS, SAVE_EVERY = 60, 10


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.1, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        hidden = self.tokens(tokens) + 0.1 * self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def next_batch(data: np.random.Generator) -> torch.Tensor:
    """Rows that count upwards. NumPy picks their starts, and Python their length."""
    starts = data.integers(VOCABULARY, size=(BATCH, 1))
    return torch.from_numpy((starts + np.arange(random.randint(8, CONTEXT))) % VOCABULARY)


def train(folder: str, stop: int) -> None:
    torch.manual_seed(0)
    random.seed(0)
    data = np.random.default_rng(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=STEPS)
    step = 0

    with hptio.CheckpointManager(folder, keep=3) as manager:
        if manager.steps():
            state = manager.restore()
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            scheduler.load_state_dict(state["scheduler"])
            torch.set_rng_state(state["rng"]["torch"])
            data.bit_generator.state = state["rng"]["numpy"]
            random.setstate(state["rng"]["python"])
            step = state["step"]

        while step < stop:
            tokens = next_batch(data)
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            print(f"step {step}: loss {loss.item()!r}")

            if step % SAVE_EVERY == 0 or step == stop:
                state = {
                    "model": model.state_dict(),
                    "optimizer": optimizer.state_dict(),
                    "scheduler": scheduler.state_dict(),
                    "rng": {
                        "torch": torch.get_rng_state(),
                        "numpy": data.bit_generator.state,
                        "python": random.getstate(),
                    },
                    "step": step,
                }
                manager.save(step, state)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="for the checkpoints; the run in it is resumed")
    parser.add_argument("--stop", type=int, default=STEPS, help=f"the last step, at most {STEPS}")
    options = parser.parse_args()
    torch.set_num_threads(1)  # The order of a sum, and so its last bit, depends on the threads.
    train(options.folder, min(options.stop, STEPS))
