"""Follows an adapter that brings its own vocabulary: resized tensors, config and tokenizer."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import closing
from functools import partial

import numpy as np

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.in_memory import MemoryTensor
from hptio.errors import SchemaError, format_list, warn
from hptio.folders.config import Config, sections
from hptio.folders.plan import ExistingFiles
from hptio.merging.lora.base_weights import BaseWeights
from hptio.runtime import limits
from hptio.storage.folder import Folder

_VOCABULARY = re.compile(r"tokenizer\.json|tekken\.json|vocab\.(json|txt)|.*\.(model|spm|tiktoken)")
_TOKENIZER = re.compile(
    rf"{_VOCABULARY.pattern}|merges\.txt|chat_template\.jinja"
    r"|(tokenizer_config|special_tokens_map|added_tokens)\.json"
)
_SIZE_KEYS = ("vocab_size", "decoder_vocab_size")
# BART's, which PEFT does not save. Resizing pads it with zeros.
_LOGITS_BIAS = "final_logits_bias"


def set_vocab_size(old: int, new: int, config: Config) -> None:
    for part in sections(config):
        part |= {key: new for key in _SIZE_KEYS if part.get(key) == old}


def vocab_sizes(base: BaseWeights, changed: dict[str, StoredTensor]) -> tuple[int, int]:
    """Give the number of tokens before and after, or zeros if embedding and head stay."""
    names = [base.ties.embedding, *base.ties.head[:1]] if base.ties.embedding else []
    found = [changed[name].shape[0] for name in names if name in changed and changed[name].shape]
    return (base.tensors[names[0]].shape[0], found[0]) if found else (0, 0)


def apply_resize(base: BaseWeights, changed: dict[str, StoredTensor]) -> list[str]:
    """Bring `changed` in line with a resized embedding, and list what does not fit."""
    old, new = vocab_sizes(base, changed)
    ties, problems = base.ties, []
    for name in filter(changed.__contains__, base.names):
        before, after = ties.tensor(name).shape, changed[name].shape
        if after != before and not (before[:1] == (old,) and after == (new, *before[1:])):
            problems.append(f"{name!r} has the shape {after}, not {before}")
    if old == new:
        return problems
    embeddings = [name for name in ties.embeddings if ties.tensor(name).shape[0] == old]
    problems += [
        f"the vocabulary goes from {old} to {new}, but the adapter has no resized {name!r}"
        for name in [*embeddings, *ties.head]
        if changed.get(name, ties.tensor(name)).shape[0] != new
    ]
    bias = base.tensors.get(_LOGITS_BIAS)
    if bias is not None and bias.shape == (1, old):
        padded = np.pad(np.asarray(bias)[:, :new], ((0, 0), (0, max(new - old, 0))))
        changed.setdefault(_LOGITS_BIAS, MemoryTensor(padded, bias.framework))
    if base.config and all(part.get("vocab_size") != old for part in sections(base.config)):
        problems.append(f"the vocabulary is resized, but config.json has no vocab_size of {old}")
    return problems


def _read_tokenizer(folder: Folder | None) -> dict[str, bytes]:
    """Read the tokenizer's files in a folder, by name."""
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
    """Give the adapters' tokenizer files, and the base's that they outdate, by path in `dest`."""
    if dest is None:
        return {}, []
    found = {each.name: files for each in adapters if (files := _read_tokenizer(each.folder))}
    own = _read_tokenizer(base.folder) if found else {}
    differing = [files for files in found.values() if not files.items() <= own.items()]
    if not differing:
        return {}, []
    files, *others = differing
    if any(each != files for each in others):
        why = "these adapters bring different tokenizers; remove all but the one to keep"
        raise SchemaError(format_list(why, list(found)))
    # From a mixture of both, a loader might take the base's vocabulary or chat template.
    is_whole = any(map(_VOCABULARY.fullmatch, files))

    def outdated(names: Sequence[str]) -> list[str]:
        return [n for n in names if is_whole and _TOKENIZER.fullmatch(n) and n not in files]

    if present := outdated(sorted(ExistingFiles(dest.at(inside) if inside else dest).names)):
        why = f"{dest.name} holds files of another tokenizer than the adapter's; remove them first"
        raise SchemaError(format_list(why, list(map(repr, present))))
    if stale := outdated(list(own)):
        warn(
            format_list("the adapter's tokenizer replaces the base's, so these are left out", stale)
        )
    path = partial(posixpath.join, inside)
    return {path(name): content for name, content in files.items()}, list(map(path, stale))
