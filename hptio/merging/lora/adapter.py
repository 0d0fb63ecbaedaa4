"""An adapter's tensors, sorted by what they do, whichever program wrote them."""

from dataclasses import dataclass, field

from hptio.checkpoint import StoredTensor
from hptio.merging.lora.settings import Settings


@dataclass
class Layer:
    """The tensors that adapt one module. Any may be missing from a file."""

    module: str
    is_embedding: bool = False
    #: As the settings know it, if not as `module`.
    own_name: str | None = None
    #: By role: A, B, and perhaps bias, magnitude (DoRA) and alpha (kohya).
    tensors: dict[str, StoredTensor] = field(default_factory=dict)


@dataclass
class Adapter:
    """Names are those of the model in memory."""

    name: str
    #: None for a file that has only tensors. Its products count in full, or by their own alpha.
    settings: Settings | None
    #: By the stem of their keys. A module has several if several of its parameters are adapted.
    layers: dict[str, Layer] = field(default_factory=dict)
    #: Parameters as training left them, under whatever names are tied to them.
    originals: dict[str, StoredTensor] = field(default_factory=dict)
    #: Those of `modules_to_save`, which are tied to nothing.
    copies: dict[str, StoredTensor] = field(default_factory=dict)
    #: New rows for some tokens, by module.
    tokens: dict[str, StoredTensor] = field(default_factory=dict)
    #: What cannot be applied, by the name of the parameter, with the reason.
    problems: dict[str, str] = field(default_factory=dict)

    def add(self, stem: str, layer: Layer, role: str, tensor: StoredTensor) -> None:
        tensors = self.layers.setdefault(stem, layer).tensors
        if role in tensors:
            self.problems[f"{layer.module}.weight"] = f"has its {role} twice"
        tensors[role] = tensor
