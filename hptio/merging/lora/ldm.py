"""One spelling for the modules of Stable Diffusion, whose U-Net goes by two sets of names.

Dots are underscores here, since that is all that kohya's files keep.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

_ENDS = {
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding_linear_1",
    "time_embed_2": "time_embedding_linear_2",
    "label_emb_0_0": "add_embedding_linear_1",
    "label_emb_0_2": "add_embedding_linear_2",
}
_IN_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}
_MIDDLE = {"0": "resnets_0", "1": "attentions_0", "2": "resnets_1"}


def _as_in_diffusers(name: str, layers_per_block: int) -> str:
    if found := re.fullmatch(r"middle_block_([012])_(.+)", name):
        return f"mid_block_{_MIDDLE[found[1]]}_{_IN_RESNET.get(found[2], found[2])}"
    if not (found := re.fullmatch(r"(in|out)put_blocks_(\d{1,4})_([012])_(.+)", name)):
        return _ENDS.get(name, name)
    side, number, place, rest = found.groups()
    # On the way down, the first is the input's convolution.
    block, layer = divmod(int(number) - (side == "in"), layers_per_block + 1)
    way = "down" if side == "in" else "up"
    if rest in ("op", "conv"):
        return f"{way}_blocks_{block}_{way}samplers_0_conv"
    kind = "resnets" if place == "0" else "attentions"
    return f"{way}_blocks_{block}_{kind}_{layer}_{_IN_RESNET.get(rest, rest)}"


def _layers_per_block(modules: list[str]) -> int:
    # The last resnet of the first block, or the downsampler after it.
    resnets = (re.match(r"down_blocks\.0\.resnets\.(\d{1,4})\.", each) for each in modules)
    samplers = (re.fullmatch(r"input_blocks\.(\d{1,4})\.0\.op", each) for each in modules)
    return max((int(each[1]) + 1 for each in resnets if each), default=0) or min(
        (max(int(each[1]) - 1, 1) for each in samplers if each), default=2
    )


class Modules:
    """Those of a base that lie under `root`."""

    def __init__(self, names: Iterable[str], root: str) -> None:
        modules = [
            name[len(root) : -len(".weight")]
            for name in names
            if name.startswith(root) and name.endswith(".weight")
        ]
        self._layers_per_block = _layers_per_block(modules)
        self._by_spelling: dict[str, list[str]] = defaultdict(list)
        for module in modules:
            self._by_spelling[self._spelling(module)].append(root + module)

    def _spelling(self, module: str) -> str:
        flat = module.replace(".", "_").removeprefix("text_model_")
        return _as_in_diffusers(flat, self._layers_per_block)

    def named(self, module: str) -> list[str]:
        return self._by_spelling.get(self._spelling(module), [])
