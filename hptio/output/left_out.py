"""The rule that weights which are neither read nor carried along make a conversion fail.

A folder as the destination gets every file that is not read, so only a single file leaves any out.
"""

import posixpath
import re
from collections.abc import Iterator
from contextlib import closing

from hptio.errors import Allow, FormatError, HptioError, listing, refuse_unless
from hptio.folders.choosing import exports_among
from hptio.folders.inventory import Component, Inventory, Role
from hptio.folders.names import (
    RUNTIME_STEMS,
    STEP_HEAD,
    is_document,
    is_export,
    is_training_state,
    keras_index_of,
    parse,
)
from hptio.formats.common.omissions import NoArraysError
from hptio.formats.common.options import ReadOptions
from hptio.formats.registry import HEAD_BYTES, HPT, READABLE
from hptio.storage.folder import Folder

_MOST_LISTED = 20
#: Files that hold weights, or head some, and are no checkpoint by themselves.
_PART = re.compile(
    r"(.*/)?(\.zarray|zarr\.json|manifest\.ocdbt|shard-\d+-model-.*)"
    r"|.*\.(distcp|joblib|data-\d+-of-\d+)"
)
#: The files of ZeRO's ranks, of any step.
_ZERO = re.compile(r".*[_-](model|optim)_states\.pt(\.hpt)?")
#: What a usual model was made from: the files of ranks, a Trainer's steps, its maker's own format.
_SOURCE = re.compile(
    r"(pytorch_model_fsdp_\d+/|sharded/)?([^/]*\.distcp|shard-\d+-model-[^/]*)"
    r"|pytorch_model_fsdp(_\d+)?\.bin(\.hpt)?|(ocdbt\.process_\w+/)?manifest\.ocdbt"
    r"|checkpoint-\d+/.*|original/(consolidated|model)[.-][^/]*"
)
#: The same model, exported for another runtime.
_EXPORTED = re.compile(
    r"(onnx|openvino|coreml)/.*|(encoder_|decoder_|decoder_with_past_)?model[^/]*\.onnx(\.hpt)?"
)
_COMPRESSED = (".gz", ".zst")


def _holds_tensors(folder: Folder, path: str, is_named: bool = True) -> bool:
    """If that cannot be told, a file may hold some if it `is_named` like weights."""
    if path.endswith(_COMPRESSED):  # Looking inside would decompress all of it.
        name = posixpath.splitext(posixpath.basename(path))[0]
        return bool(parse(name)) or is_export(name)
    if path.endswith(HPT.suffix) or _PART.fullmatch(path):
        return True
    with closing(folder.open(path)) as source:
        head = source.read(0, HEAD_BYTES)
        if not (format := next((each for each in READABLE if each.recognises(source, head)), None)):
            return False
        if format.suffix in _COMPRESSED:
            return is_named
        try:
            with format.parse(source, ReadOptions()) as checkpoint:
                return bool(len(checkpoint) or checkpoint.omitted)
        except (HptioError, ImportError) as error:
            return is_named and not isinstance(error, NoArraysError)


def _is_form_of(main: Component, path: str) -> bool:
    """Whether the model that is read stands for this file: its variant, step or export."""
    inside, name = posixpath.split(path)
    own = parse(posixpath.basename(main.path))
    if own is None:  # A set, or an export.
        return bool(main.path and _ZERO.fullmatch(path))
    if own.model.is_usual and any(each.fullmatch(path) for each in (_ZERO, _SOURCE, _EXPORTED)):
        return True
    if STEP_HEAD.fullmatch(path) and STEP_HEAD.fullmatch(own.name):
        return True
    if inside:
        return False
    if file := parse(name):
        is_usual = own.model.is_usual and file.model.stem in ("consolidated", *RUNTIME_STEMS[1:])
        return file.model.stem == own.model.stem or is_usual
    stem = re.sub(r"-\d+-of-\d+$", "", name.partition(".")[0])
    return stem == own.model.stem or (own.model.is_usual and stem in RUNTIME_STEMS)


def _left_out(tree: Inventory, folder: Folder) -> Iterator[str]:
    main = tree.main
    for each in tree.components:
        is_passed = each.is_main or each.role in (Role.COPY, Role.TRAINING_STATE)
        if is_passed or _is_form_of(main, each.path):
            continue
        if each.is_certain or each.trouble or _holds_tensors(folder, each.path):
            yield each.path
    for path in tree.others:
        inside, name = posixpath.split(path)
        is_read = not (main.path or inside)  # The folder's only export, with its shards.
        is_state = is_training_state(name.partition(".")[0])
        if is_read or is_state or "/." in f"/{inside}" or _is_form_of(main, path):
            continue
        is_named = bool(exports_among([name]) or keras_index_of(name) or _PART.fullmatch(path))
        may_hold = is_named or "." not in name or not is_document(path)
        if may_hold and _holds_tensors(folder, path, is_named):
            yield path


def refuse_left_out(tree: Inventory, allow: Allow) -> None:
    """Raise if the tree has weights besides its own model, unless they may be dropped."""
    top = [path for path in tree.others if "/" not in path]
    # If it has no model of its own, opening it says so.
    if tree.folder is None or not (tree.main.path or len(exports_among(top)) == 1):
        return
    if left := list(map(repr, _left_out(tree, tree.folder))):
        left[_MOST_LISTED:] = [f"and {n:,} more" for n in [len(left) - _MOST_LISTED] if n > 0]
        heading = f"one file holds one model, so these in {tree.folder.name} are left out"
        remedy = "Write to a folder, name the model's file"
        refuse_unless("drop", allow, listing(heading, left), remedy, FormatError)
