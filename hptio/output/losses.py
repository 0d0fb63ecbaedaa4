"""Makes a command fail where it would silently lose weights.

That can happen in two ways. A single file as the destination leaves out a folder's other weights.
And a reader may have had to omit data: that goes through the edits as placeholders, so that the
command fails unless the user has excluded it.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.checkpoint import omitted_lines
from hptio.checkpoint.stored import UnreadableTensor
from hptio.checkpoint.tree import Node, Path, dict_like, dotted, leaves
from hptio.errors import Allow, FormatError, HptioError, format_list, parse_allow, refuse_unless
from hptio.folders.choosing import exports_among
from hptio.folders.inventory import Component, Inventory, Role
from hptio.folders.names import (
    RUNTIME_STEMS,
    STEP_ENTRY_FILE,
    is_document,
    is_export,
    is_training_state,
    keras_index_of,
    parse_name,
)
from hptio.formats.common.reading import NoArraysError, ReadOptions
from hptio.formats.registry import HEAD_BYTES, HPT, READABLE
from hptio.storage.folder import Folder

_MAX_LISTED = 20
#: Files that hold weights, or list some, and are no checkpoint by themselves.
_WEIGHTS_PART = re.compile(
    r"(.*/)?(\.zarray|zarr\.json|manifest\.ocdbt|shard-\d+-model-.*)"
    r"|.*\.(distcp|joblib|data-\d+-of-\d+)"
)
#: The files of ZeRO's ranks, of any step.
_ZERO = re.compile(r".*[_-](model|optim)_states\.pt(\.hpt)?")
#: What a usual model was made from: the files of ranks, a Trainer's steps, its maker's own format.
_MADE_FROM = re.compile(
    r"(pytorch_model_fsdp_\d+/|sharded/)?([^/]*\.distcp|shard-\d+-model-[^/]*)"
    r"|pytorch_model_fsdp(_\d+)?\.bin(\.hpt)?|(ocdbt\.process_\w+/)?manifest\.ocdbt"
    r"|checkpoint-\d+/.*|original/(consolidated|model)[.-][^/]*"
)
#: The same model, exported for another runtime.
_EXPORTED = re.compile(
    r"(onnx|openvino|coreml)/.*|(encoder_|decoder_|decoder_with_past_)?model[^/]*\.onnx(\.hpt)?"
)
_COMPRESSED = (".gz", ".zst")


def _holds_tensors(folder: Folder, path: str, has_weights_name: bool = True) -> bool:
    """Whether a file holds tensors. If its content does not tell, its name decides."""
    if path.endswith(_COMPRESSED):  # Looking inside would decompress all of it.
        name = posixpath.splitext(posixpath.basename(path))[0]
        return bool(parse_name(name)) or is_export(name)
    if path.endswith(HPT.suffix) or _WEIGHTS_PART.fullmatch(path):
        return True
    with closing(folder.open(path)) as source:
        head = source.read(0, HEAD_BYTES)
        format = next((each for each in READABLE if each.recognises(source, head)), None)
        if not format:
            return False
        if format.suffix in _COMPRESSED:
            return has_weights_name
        try:
            with format.parse(source, ReadOptions()) as checkpoint:
                return bool(len(checkpoint) or checkpoint.omitted)
        except (HptioError, ImportError) as error:
            return has_weights_name and not isinstance(error, NoArraysError)


def _is_same_model(main: Component, path: str) -> bool:
    """Whether a file is another form of the model that is read: a variant, a step or an export."""
    subfolder, name = posixpath.split(path)
    own = parse_name(posixpath.basename(main.path))
    if own is None:  # A checkpoint of several files, or an export.
        return bool(main.path and _ZERO.fullmatch(path))
    if own.model.is_usual and any(each.fullmatch(path) for each in (_ZERO, _MADE_FROM, _EXPORTED)):
        return True
    if STEP_ENTRY_FILE.fullmatch(path) and STEP_ENTRY_FILE.fullmatch(own.name):
        return True
    if subfolder:
        return False
    if file := parse_name(name):
        is_usual = own.model.is_usual and file.model.stem in ("consolidated", *RUNTIME_STEMS[1:])
        return file.model.stem == own.model.stem or is_usual
    stem = re.sub(r"-\d+-of-\d+$", "", name.partition(".")[0])
    return stem == own.model.stem or (own.model.is_usual and stem in RUNTIME_STEMS)


def _other_weights(tree: Inventory, folder: Folder) -> Iterator[str]:
    """The paths of the weights that are neither the folder's own model nor training state."""
    main = tree.main
    for each in tree.components:
        if each.is_main or each.role in (Role.COPY, Role.TRAINING_STATE):
            continue
        if _is_same_model(main, each.path):
            continue
        if each.is_certain or each.problem or _holds_tensors(folder, each.path):
            yield each.path
    for path in tree.others:
        subfolder, name = posixpath.split(path)
        is_read = not (main.path or subfolder)  # The folder's only export, with its shards.
        is_state = is_training_state(name.partition(".")[0])
        if is_read or is_state or "/." in f"/{subfolder}" or _is_same_model(main, path):
            continue
        has_name = bool(
            exports_among([name]) or keras_index_of(name) or _WEIGHTS_PART.fullmatch(path)
        )
        may_hold_tensors = has_name or "." not in name or not is_document(path)
        if may_hold_tensors and _holds_tensors(folder, path, has_name):
            yield path


def refuse_other_weights(tree: Inventory, allow: Allow) -> None:
    """Raise if the tree has weights besides its own model, unless they may be dropped."""
    top = [path for path in tree.others if "/" not in path]
    # If it has no model of its own, opening it says so.
    if tree.folder is None or not (tree.main.path or len(exports_among(top)) == 1):
        return
    if paths := list(map(repr, _other_weights(tree, tree.folder))):
        if len(paths) > _MAX_LISTED:
            paths[_MAX_LISTED:] = [f"and {len(paths) - _MAX_LISTED:,} more"]
        heading = f"one file holds one model, so these in {tree.folder.name} are left out"
        remedy = "Write to a folder, name the model's file"
        refuse_unless("drop", allow, format_list(heading, paths), remedy, FormatError)


class _OmittedTensor(UnreadableTensor):
    """The placeholder for weights that could not be read."""

    __slots__ = ()


class _OmittedValue(UnreadableTensor):
    """The placeholder for any other value that could not be read."""

    __slots__ = ()


def with_placeholders(root: Node, source: Checkpoint, allow: Allow) -> Node:
    """Move what `source` lists as omitted into the tree, as placeholders."""
    omitted: dict[Path, UnreadableTensor] = {
        p: _OmittedTensor(why) for p, why in source.omitted.items()
    }
    if "drop" not in parse_allow(allow):
        omitted |= {path: _OmittedValue(why) for path, why in source.omitted_values.items()}
    source.omitted = {}
    return _insert(root, omitted)


def _insert(node: Node, placeholders: Mapping[Path, UnreadableTensor]) -> Node:
    """A copy of the tree with placeholders at their paths, or beside a value that is there."""
    if not placeholders:
        return node
    if not isinstance(node, dict | list | tuple):
        node = {"": node}
    children: dict[Any, Node] = dict(node.items() if isinstance(node, dict) else enumerate(node))
    deeper: dict[Any, dict[Path, UnreadableTensor]] = defaultdict(dict)
    for path, placeholder in placeholders.items():
        if len(path) > 1 and isinstance(children.get(path[0]), dict | list | tuple):
            deeper[path[0]][path[1:]] = placeholder
            continue
        key = path[0] if len(path) == 1 else dotted(path)
        old = children.get(key)
        is_free = old is None or (isinstance(old, StoredTensor) and not old.nbytes)
        children[key if path and is_free else dotted((*path, "<attributes>"))] = placeholder
    for key, inner in deeper.items():
        children[key] = _insert(children[key], inner)
    if isinstance(node, dict):
        return dict_like(node, children.items())
    return type(node)(children.values()) if len(children) == len(node) else children


def refuse_missing_data(root: Node, sources: Sequence[Checkpoint]) -> None:
    """Raise if a tree that is about to be written lacks data. Errors name the first source."""
    for each in sources:
        if each.omitted:
            heading = f"{each.name} has weights that would be lost; convert it with --exclude first"
            raise FormatError(format_list(heading, omitted_lines(list(each.omitted.items()))))
    name = sources[0].name
    tensors = [pair for pair in leaves(root) if isinstance(pair[1], StoredTensor)]
    if weights := [(path, leaf.why) for path, leaf in tensors if isinstance(leaf, _OmittedTensor)]:
        heading = f"{name} has weights that would be lost; --exclude them to go on"
        raise FormatError(format_list(heading, omitted_lines(weights)))
    if values := [(path, leaf.why) for path, leaf in tensors if isinstance(leaf, _OmittedValue)]:
        problem = format_list(f"{name} has values that cannot be read", omitted_lines(values))
        refuse_unless("drop", (), problem, "Leave them out with --exclude", FormatError)
    are_empty = all(leaf.shape == (0,) for _, leaf in tensors)
    if are_empty and any(dotted(path).endswith(".weight") for path, _ in tensors):
        raise FormatError(
            f"{name} holds only empty placeholders, as a model that is saved under "
            "DeepSpeed ZeRO stage 3 does; convert the folder with the files of its ranks"
        )
