"""Sizes alone, over many models and over an optimizer's state."""

import codecs
import contextlib
import io
from collections.abc import Iterator

import torch

from benchmarks.contenders import Weights, enter
from benchmarks.method import insist, model_file, scratch_folder, table

NAMES = ["hptio", "hptio, level 9", "ZipNN, in memory", "lmz, file to file", "zstd -3, in memory"]
ADAM_MODEL, ADAM_STEPS = "distilbert/distilgpt2", 8


def _row(label: str, weights: Weights) -> list[str]:
    with scratch_folder() as folder:
        contenders = enter(weights, folder, NAMES)
        for name, contender in contenders.items():
            insist(contender.is_right(contender.load()), name)
        sizes = [f"{100 * c.stored_bytes() / weights.nbytes:.2f}" for c in contenders.values()]
    return [label, str(weights.dtype).removeprefix("torch."), *sizes]


def _adam_state() -> dict[str, Weights]:
    """Each moment, after a few steps of language modelling on the Zen of Python."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with contextlib.redirect_stdout(io.StringIO()):
        import this

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(ADAM_MODEL).train()
    text = codecs.decode(this.s, "rot13")
    tokens = AutoTokenizer.from_pretrained(ADAM_MODEL)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    for batch in tokens.tensor_split(ADAM_STEPS, dim=1):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return {
        moment: Weights({name: optimizer.state[p][moment] for name, p in model.named_parameters()})
        for moment in ("exp_avg", "exp_avg_sq")
    }


def report(models: list[str], *, adam: bool) -> Iterator[str]:
    """The sizes of many models, and of an optimizer's state.

    whisper-tiny holds float16 values, t5-small holds bfloat16 values, and gpt2 has mask buffers.
    The codec was not tuned to the rows from flan-t5-small on.
    """
    rows = [_row(model, Weights.read(model_file(model))) for model in models]
    if adam:
        rows += [
            _row(f"Adam's `{moment}`, {ADAM_STEPS} steps of {ADAM_MODEL}", weights)
            for moment, weights in _adam_state().items()
        ]
    yield table(
        "Per cent of the raw tensors",
        ["", "dtype", "hptio", "hptio, level 9", "ZipNN", "lmz", "zstd -3"],
        rows,
    )
