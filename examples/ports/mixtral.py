"""Mixtral in torch, with each layer's experts stacked in two tensors.

python -m examples.ports.mixtral FOLDER
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn
from torch.nn import functional

import hptio
from examples.ports.llama_torch import Args, Transformer
from hptio import Map

RULES = Path(__file__).with_name("mixtral.json")


@dataclass(kw_only=True)
class MixtralArgs(Args):
    n_experts: Annotated[int, Map(config="num_local_experts")]
    top_k: Annotated[int, Map(config="num_experts_per_tok")]


class Experts(nn.Module):
    def __init__(self, args: MixtralArgs) -> None:
        super().__init__()
        self.top_k = args.top_k
        self.router = nn.Linear(args.dim, args.n_experts, bias=False)
        self.w13 = nn.Parameter(torch.empty(args.n_experts, args.dim, 2 * args.hidden_dim))
        self.w2 = nn.Parameter(torch.empty(args.n_experts, args.hidden_dim, args.dim))

    def forward(self, x: Tensor) -> Tensor:
        scores, chosen = self.router(x).topk(self.top_k)
        shares = x.new_zeros(*x.shape[:-1], len(self.w2)).scatter(-1, chosen, scores.softmax(-1))
        gate, up = torch.einsum("btd,edh->bteh", x, self.w13).chunk(2, -1)
        return torch.einsum("bte,bteh,ehd->btd", shares, functional.silu(gate) * up, self.w2)


def load(source: str | Path) -> Transformer:
    with torch.device("meta"):
        model = Transformer(MixtralArgs.from_safetensors(source), Experts)
    hptio.load_into(model, source, remap=RULES)
    return model


if __name__ == "__main__":
    print(load(*sys.argv[1:])(torch.tensor([[1, 2, 3]])).argmax(-1))
