"""Finds a model's tied weights, such as its embedding and its head. A file may have only one."""

import re
from collections import defaultdict
from collections.abc import Mapping

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.scan import all_same_bits
from hptio.folders.config import Config
from hptio.schema.values import MismatchError

_TIE_FLAG = "tie_word_embeddings"
#: The parts of a config that describe its text model.
_TEXT_SECTIONS = ("text_config", "decoder", "llm_config", "language_config")
_EMBEDDING = re.compile(
    r"(?:[^\W\d]\w*\.)*(?:embed_tokens|wte|word_embeddings?|embed_in|shared|tok_embeddings"
    r"|tokens_embed|embeddings|w)\.weight"
)
#: The weight of a head that predicts tokens.
_HEAD = re.compile(
    r"(?:[^\W\d]\w*\.)*(?:\w*lm_head|embed_out|proj_out|output_projection|vocab_projector"
    r"|(?:predictions|lm_head)\.decoder)\.weight|(?:decoder|head|output)\.weight"
)
_WITH_HEAD = re.compile("CausalLM|LMHead|DoubleHeads|MaskedLM|ConditionalGeneration|MTModel")
#: By the start of the model's type, the heads that are not called `lm_head` in a file.
_HEADS = {
    "whisper": "proj_out",
    "moonshine": "proj_out",
    "cohere_asr": "proj_out",
    "biogpt": "output_projection",
    "trocr": "output_projection",
    "gpt_neox": "embed_out",
    "rwkv": "head",
    "t5gemma": "lm_head.out_proj",
}
# In these the flag is ignored, or also scales what goes into the head.
_ALWAYS_TIED = re.compile("t5|switch_transformers|udop|pop2piano|vilt")


def has_lm_head(architecture: str) -> bool:
    """Whether a class of transformers predicts tokens."""
    return bool(_WITH_HEAD.search(architecture))


def _text_sections(config: Config) -> list[Config]:
    parts = (config.get(key) for key in _TEXT_SECTIONS)
    return [config, *(part for part in parts if isinstance(part, dict))]


def untie(config: Config) -> None:
    """Set `tie_word_embeddings` to false in a config."""
    for part in _text_sections(config) if config else ():
        part[_TIE_FLAG] = False


def _token_embedding(embeddings: list[str]) -> str | None:
    """Choose the embedding of the tokens among several by its name, if that is clear."""
    for mark in ("shared.", "decoder.", "language_model.", "text_model.", ""):
        marked = [name for name in embeddings if mark in name]
        if len(marked) == 1:
            return marked[0]
    return None


class TiedWeights:
    """The tied names of a checkpoint. `uses_lm_head` is whether it is known to predict tokens."""

    def __init__(
        self, tensors: Mapping[str, StoredTensor], config: Config, uses_lm_head: bool
    ) -> None:
        self._tensors, sections = tensors, _text_sections(config)
        self._type = str(sections[-1].get("model_type", ""))
        flags = [part[_TIE_FLAG] for part in sections if _TIE_FLAG in part]
        self._is_declared_untied = bool(flags) and not any(flags)
        self._names_of: dict[StoredTensor, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            self._names_of[tensor].append(name)
        matrices = [name for name, tensor in tensors.items() if len(tensor.shape) == 2]
        self.embeddings = list(filter(_EMBEDDING.fullmatch, matrices))
        self.embedding = _token_embedding(self.embeddings)
        #: The weight and the biases that give each token its score, in the file or not.
        self.head: list[str] = []
        #: For each tied name that the file leaves out, the name that the file has.
        self.implied: dict[str, str] = {}
        #: The groups of names that a loader ties.
        self._declared: list[list[str]] = []
        self._tied_to: dict[str, list[str]] = {}
        self._lacks_head = uses_lm_head and not any(map(_HEAD.fullmatch, tensors))
        if self.embedding:
            self._find_declared(self.embedding, uses_lm_head)

    def _find_declared(self, embedding: str, uses_lm_head: bool) -> None:
        """Find the names that a loader would tie to the embedding, and to the head's bias."""
        embeddings, biases = [embedding], []
        if f".{embedding}".endswith(".shared.weight"):
            for side in ("encoder.", "decoder."):
                stack = embedding.replace("shared.weight", side)
                if any(name.startswith(stack) for name in self._tensors):
                    embeddings.append(f"{stack}embed_tokens.weight")
        if module := self._head_module(embedding, uses_lm_head):
            outer = module.removesuffix(".decoder")
            biases = list(dict.fromkeys([f"{outer}.bias", f"{module}.bias"]))
            if self._type in ("esm", "gte") or not any(name in self._tensors for name in biases):
                biases = [name for name in biases if name in self._tensors]
            self.head = [f"{module}.weight", *biases]
        self._declared = [embeddings + self.head[:1], biases]
        for names in self._declared:
            held = [name for name in names if name in self._tensors]
            self.implied |= {name: held[0] for name in names if name not in held}

    def _head_module(self, embedding: str, uses_lm_head: bool) -> str | None:
        """Give the name of the module that predicts tokens, whether or not the file has it."""
        tensors, shape = self._tensors, self._tensors[embedding].shape
        for name, tensor in tensors.items():
            if tensor.shape[:1] == shape[:1] and _HEAD.fullmatch(name):
                return name.removesuffix(".weight")
        # A head whose weight is left out may still have its bias, in BERT one module further out.
        for name, tensor in tensors.items():
            module = name.removesuffix(".bias")
            if tensor.shape == shape[:1] and module != name and f"{module}.weight" not in tensors:
                is_outer = any(
                    f"{module}.{n}.weight" in tensors for n in ("dense", "transform.dense")
                )
                head = f"{module}.decoder" if is_outer else module
                if _HEAD.fullmatch(f"{head}.weight"):
                    return head
        if not uses_lm_head:
            return None
        within = re.match(r"(|.*?\.)(?:model|transformer)\.", embedding)
        own = (head for start, head in _HEADS.items() if self._type.startswith(start))
        return (within[1] if within else "") + next(own, "lm_head")

    def tensor(self, name: str) -> StoredTensor:
        """Give the tensor of a name, even one that the file leaves out."""
        return self._tensors[self.implied.get(name, name)]

    def tied_to(self, name: str) -> list[str]:
        """Give all names of this name's tensor. It may compare values, as a loader does."""
        if name in self.embeddings and self._lacks_head and not self.embedding:
            raise MismatchError(
                f"the head is tied to one of {self.embeddings}, and the files do not say to which"
            )
        if name not in self._tied_to:
            tensor = self.tensor(name)
            names = [*self._names_of[tensor]]
            for declared in self._declared:
                if name in declared:
                    names += [n for n in declared if all_same_bits([(self.tensor(n), tensor)], 1)]
            if self._is_declared_untied and self.head and self.head[0] in self._tensors:
                # The config parts the head from the others, even if the file ties them.
                names = [each for each in names if (each == self.head[0]) == (name == self.head[0])]
            self._tied_to[name] = list(dict.fromkeys(names))
        return self._tied_to[name]

    def check_can_untie(self, one: str, other: str) -> None:
        """Raise `MismatchError` unless the config can say that these two are no longer tied."""
        if one not in self.head and other not in self.head:
            raise MismatchError(f"{one!r} and {other!r} would differ, but are loaded as one tensor")
        if _ALWAYS_TIED.search(self._type):
            raise MismatchError(
                f"{one!r} and {other!r} would differ, but the config of a {self._type!r} model "
                "cannot untie them without changing what it computes"
            )
