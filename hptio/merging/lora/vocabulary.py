"""What must follow when an adapter brings a vocabulary of its own."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.derived import MemoryTensor
from hptio.errors import SchemaError, listing, warn
from hptio.folders.config import Config, sections
from hptio.folders.plan import Present
from hptio.merging.structure.structure import Structure
from hptio.runtime import limits
from hptio.storage.folder import Folder

_WORDS = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|.*\.(model|spm|tiktoken)")
_TOKENIZER = re.compile(
    rf"{_WORDS.pattern}|merges\.txt|chat_template\.jinja"
    r"|(tokenizer_config|special_tokens_map|added_tokens)\.json"
)
_SIZE_KEYS = ("vocab_size", "decoder_vocab_size")
# BART's, which PEFT does not save. Resizing pads it with zeros.
_LOGITS_BIAS = "final_logits_bias"


def set_size(old: int, new: int, config: Config) -> None:
    for part in sections(config):
        part |= {key: new for key in _SIZE_KEYS if part.get(key) == old}


def sizes(base: Structure, changed: dict[str, StoredTensor]) -> tuple[int, int]:
    """The number of tokens before and after, if the table or the head is changed at all."""
    ends = [base.ties.table, *base.ties.head[:1]] if base.ties.table else []
    found = [changed[name].shape[0] for name in ends if name in changed and changed[name].shape]
    return (base.tensors[ends[0]].shape[0], found[0]) if found else (0, 0)


def resize(base: Structure, changed: dict[str, StoredTensor]) -> list[str]:
    """Brings `changed` in line with a resized table, and gives what does not fit."""
    (old, new), ties, problems = sizes(base, changed), base.ties, []
    for name in filter(changed.__contains__, base.names):
        before, after = ties.tensor(name).shape, changed[name].shape
        if after != before and not (before[:1] == (old,) and after == (new, *before[1:])):
            problems.append(f"{name!r} has the shape {after}, not {before}")
    if old == new:
        return problems
    problems += [
        f"the vocabulary goes from {old} to {new}, but the adapter has no such {name!r}"
        for name in [
            *(each for each in ties.tables if ties.tensor(each).shape[0] == old),
            *ties.head,
        ]
        if changed.get(name, ties.tensor(name)).shape[0] != new
    ]
    if (bias := base.tensors.get(_LOGITS_BIAS)) is not None and bias.shape == (1, old):
        padded = np.pad(np.asarray(bias)[:, :new], ((0, 0), (0, max(new - old, 0))))
        changed.setdefault(_LOGITS_BIAS, MemoryTensor(padded, bias.framework))
    if base.config and all(part.get("vocab_size") != old for part in sections(base.config)):
        problems.append(f"the vocabulary is resized, but config.json has no vocab_size of {old}")
    return problems


def _tokenizer(folder: Folder | None) -> dict[str, bytes]:
    if folder is None:
        return {}
    files = {}
    for name in filter(_TOKENIZER.fullmatch, folder.names()):
        with closing(folder.open(name)) as source:
            limits.INDEX_BYTES.check(source.size, source.name)
            files[name] = bytes(source.read(0, source.size))
    return files


def tokenizer_files(
    adapters: Sequence[Checkpoint], base: Checkpoint, dest: Folder | None, inside: str
) -> tuple[dict[str, bytes], list[str]]:
    """By path in `dest`: the adapters' files, and those of the base that they outdate."""
    if dest is None:
        return {}, []
    found = {each.name: files for each in adapters if (files := _tokenizer(each.folder))}
    own = _tokenizer(base.folder) if found else {}
    news = [files for files in found.values() if not files.items() <= own.items()]
    if not news:
        return {}, []
    files, *others = news
    if any(each != files for each in others):
        why = "these adapters bring different tokenizers; remove all but the one to keep"
        raise SchemaError(listing(why, list(found)))
    # Of a mixture, a loader might take the base's vocabulary or chat template.
    is_whole = any(map(_WORDS.fullmatch, files))

    def outdated(names: Sequence[str]) -> list[str]:
        return [n for n in names if is_whole and _TOKENIZER.fullmatch(n) and n not in files]

    if there := outdated(sorted(Present(dest.at(inside) if inside else dest).names)):
        why = f"{dest.name} holds files of another tokenizer than the adapter's; remove them first"
        raise SchemaError(listing(why, list(map(repr, there))))
    if stale := outdated(list(own)):
        warn(listing("the adapter's tokenizer replaces the base's, so these are left out", stale))
    path = partial(posixpath.join, inside)
    return {path(name): content for name, content in files.items()}, list(map(path, stale))
