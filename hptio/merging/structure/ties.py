"""Names that a loaded model gives to one tensor, though its file may have only one of them."""

import re
from collections import defaultdict
from collections.abc import Mapping

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.blocks import all_same_bits
from hptio.folders.config import Config
from hptio.schema.values import MismatchError

_FLAG = "tie_word_embeddings"
_TEXT_SECTIONS = ("text_config", "decoder", "llm_config", "language_config")
_TABLE = re.compile(
    r"(?:[^\W\d]\w*\.)*(?:embed_tokens|wte|word_embeddings?|embed_in|shared|tok_embeddings"
    r"|tokens_embed|embeddings|w)\.weight"
)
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


def has_head(architecture: str) -> bool:
    """Whether a class of transformers predicts tokens."""
    return bool(_WITH_HEAD.search(architecture))


def _text_sections(config: Config) -> list[Config]:
    parts = (config.get(key) for key in _TEXT_SECTIONS)
    return [config, *(part for part in parts if isinstance(part, dict))]


def untie(config: Config) -> None:
    for part in _text_sections(config) if config else ():
        part[_FLAG] = False


def _main_table(tables: list[str]) -> str | None:
    for mark in ("shared.", "decoder.", "language_model.", "text_model.", ""):
        if len(marked := [name for name in tables if mark in name]) == 1:
            return marked[0]
    return None


class Ties:
    """`predicts` is whether the model is known to be used with a head that predicts tokens."""

    def __init__(self, tensors: Mapping[str, StoredTensor], config: Config, predicts: bool) -> None:
        self._tensors, sections = tensors, _text_sections(config)
        self._type = str(sections[-1].get("model_type", ""))
        flags = [part[_FLAG] for part in sections if _FLAG in part]
        self._is_declared_untied = bool(flags) and not any(flags)
        self._names_of: dict[StoredTensor, list[str]] = defaultdict(list)
        for name, tensor in tensors.items():
            self._names_of[tensor].append(name)
        self.tables = [n for n, t in tensors.items() if len(t.shape) == 2 and _TABLE.fullmatch(n)]
        #: Of those, the embedding of the tokens.
        self.table = _main_table(self.tables)
        #: The weight and the biases that give each token its score, in the file or not.
        self.head: list[str] = []
        #: Names that the file leaves out, and those that they stand for.
        self.implied: dict[str, str] = {}
        self._declared: list[list[str]] = []
        self._known: dict[str, list[str]] = {}
        self._lacks_head = predicts and not any(map(_HEAD.fullmatch, tensors))
        if self.table:
            self._find(self.table, predicts)

    def _find(self, table: str, predicts: bool) -> None:
        tables, biases = [table], []
        if f".{table}".endswith(".shared.weight"):
            for stack in (
                table.replace("shared.weight", each) for each in ("encoder.", "decoder.")
            ):
                if any(name.startswith(stack) for name in self._tensors):
                    tables.append(f"{stack}embed_tokens.weight")
        if module := self._head_module(table, predicts):
            outer = module.removesuffix(".decoder")
            biases = list(dict.fromkeys([f"{outer}.bias", f"{module}.bias"]))
            if self._type in ("esm", "gte") or not any(name in self._tensors for name in biases):
                biases = [name for name in biases if name in self._tensors]
            self.head = [f"{module}.weight", *biases]
        self._declared = [tables + self.head[:1], biases]
        for names in self._declared:
            held = [name for name in names if name in self._tensors]
            self.implied |= {name: held[0] for name in names if name not in held}

    def _head_module(self, table: str, predicts: bool) -> str | None:
        tensors, shape = self._tensors, self._tensors[table].shape
        for name, tensor in tensors.items():
            if tensor.shape[:1] == shape[:1] and _HEAD.fullmatch(name):
                return name.removesuffix(".weight")
        # A head with a bias leaves that behind, in BERT one module further out.
        for name, tensor in tensors.items():
            module = name.removesuffix(".bias")
            if tensor.shape == shape[:1] and module != name and f"{module}.weight" not in tensors:
                is_outer = any(
                    f"{module}.{n}.weight" in tensors for n in ("dense", "transform.dense")
                )
                head = f"{module}.decoder" if is_outer else module
                if _HEAD.fullmatch(f"{head}.weight"):
                    return head
        if not predicts:
            return None
        within = re.match(r"(|.*?\.)(?:model|transformer)\.", table)
        own = (head for start, head in _HEADS.items() if self._type.startswith(start))
        return (within[1] if within else "") + next(own, "lm_head")

    def tensor(self, name: str) -> StoredTensor:
        return self._tensors[self.implied.get(name, name)]

    def of(self, name: str) -> list[str]:
        """All names of the tensor, with this one. It may compare values, as a loader does."""
        if name in self.tables and self._lacks_head and not self.table:
            raise MismatchError(
                f"the head is tied to one of {self.tables}, and the files do not say to which"
            )
        if name not in self._known:
            tensor = self.tensor(name)
            names = [*self._names_of[tensor]]
            for declared in self._declared:
                if name in declared:
                    names += [n for n in declared if all_same_bits([(self.tensor(n), tensor)], 1)]
            if self._is_declared_untied and self.head and self.head[0] in self._tensors:
                names = [each for each in names if (each == self.head[0]) == (name == self.head[0])]
            self._known[name] = list(dict.fromkeys(names))
        return self._known[name]

    def check_parting(self, one: str, other: str) -> None:
        """Raises `MismatchError` unless the config can say that these two are no longer tied."""
        if one not in self.head and other not in self.head:
            raise MismatchError(f"{one!r} and {other!r} would differ, but are loaded as one tensor")
        if _ALWAYS_TIED.search(self._type):
            raise MismatchError(
                f"{one!r} and {other!r} would differ, but the config of a {self._type!r} model "
                "cannot untie them without changing what it computes"
            )
