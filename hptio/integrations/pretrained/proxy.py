"""A temporary folder that looks to a library like the unpacked model, but holds no weights.

Its files are links, or small copies. In the place of weights are placeholders, which safetensors
itself refuses, so that whatever bypasses hptio fails. Other packed files are unpacked only for a
model's own code, which may read them in any way.
"""

import os
import posixpath
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from functools import cache
from typing import Any, NamedTuple, Self

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.ranges import MIB
from hptio.errors import CorruptError, FormatError
from hptio.folders.index import ShardIndex
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.names import parse_name, unpacked
from hptio.folders.opening import open_checkpoint, open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.packed import original_name
from hptio.formats.common.writing import flatten
from hptio.formats.registry import HPT, SAFETENSORS
from hptio.integrations.pretrained.intercept import SAFE_OPEN
from hptio.integrations.pretrained.sources import (
    LoadRequest,
    ModelFolder,
    hub_url,
    is_unpacked,
    model_name,
)
from hptio.integrations.pretrained.tensor_file import FirstError, TensorFile
from hptio.packing.originals import write_original
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.access import version_of
from hptio.storage.folder import FileIn, LocalFolder, Src
from hptio.storage.hub import HubFolder
from hptio.storage.locating import locate
from hptio.storage.publish.folder import finish_pending_commit
from hptio.storage.publish.sinks import Sink
from hptio.storage.publish.temporaries import work_folder
from hptio.storage.stored import is_file, is_folder

_LIBRARIES = {"transformers", "diffusers", "sentence_transformers", "peft", "accelerate"}
_PLACEHOLDER = b"These weights can be read only during hptio.from_pretrained.\n"
_SHARDED_STEMS = ("model", "diffusion_pytorch_model")
# Repositories keep these beside a model, and none is worth a download.
_UNUSED_SUFFIXES = (
    *(".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".xml", ".mlmodel", ".pb"),
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".mp4", ".wav", ".flac", ".pdf", ".zip", ".tar"),
)


@cache
def _may_hold_paths(cls: Any) -> bool:
    """Whether a class is a torch module, or comes from one of the libraries."""
    modules = {str(each.__module__) for each in cls.__mro__}
    is_module = "torch.nn.modules.module" in modules
    return is_module or any(name.partition(".")[0] in _LIBRARIES for name in modules)


def _string_attributes(root: object) -> Iterator[tuple[dict[Any, Any], Any, str]]:
    """Yield each string in the libraries' objects, at any depth, with its dict and its key."""
    waiting, seen = [root], set()
    while waiting:
        node = waiting.pop()
        if id(node) in seen:
            continue
        seen.add(id(node))
        kind: Any = type(node)
        if _may_hold_paths(kind):
            waiting.append(getattr(node, "__dict__", None))
        if isinstance(node, list | tuple):
            waiting += node
        elif isinstance(node, dict):
            for key, value in list(dict.items(node)):
                if type(value) is str:
                    yield node, key, value
                else:
                    waiting.append(value)


class Placeholder(NamedTuple):
    """The weights that a placeholder file stands for."""

    model: Component
    #: The names of a shard's tensors, or None for the whole model.
    names: Collection[str] | None = None


class ProxyFolder:
    """The proxy of one `ModelFolder`. It is built on entering, and removed on leaving."""

    def __init__(self, source: ModelFolder, request: LoadRequest, first_error: FirstError) -> None:
        self.source, self._request, self._first_error = source, request, first_error
        self._temporary = ExitStack()
        top = platform.resolve(self._temporary.enter_context(work_folder()))
        self._remove = weakref.finalize(self, self._temporary.close)
        # transformers names the package of a model's own code after the folder.
        name = os.path.basename(os.path.abspath(source.name)) or "model"
        self.root = os.path.join(top, name)
        self.placeholders: dict[str, Placeholder] = {}
        #: The target of each link to a user's file or folder.
        self._links: dict[str, str] = {}
        self._checkpoints: dict[Component, Checkpoint] = {}
        self._open_files, self._lock = ExitStack(), threading.RLock()
        # The library reads a config first, and must get the weights that were saved with that.
        self._versions = {model: self._version(model) for model in source.models}

    def _version(self, model: Component) -> object:
        """Give a value that changes when a local model is replaced."""
        folder = self.source.folder
        if not isinstance(folder, LocalFolder):
            return None
        finish_pending_commit(os.path.join(folder.name, model.inside))
        return version_of(os.path.join(folder.name, model.path))

    def __enter__(self) -> Self:
        try:
            self._build()
        except BaseException:
            self._remove()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._open_files.close()
        finally:
            self._remove()

    def _build(self) -> None:
        """Add placeholders for the packed models, and links or copies for the other files."""
        source, is_local = self.source, isinstance(self.source.folder, LocalFolder)
        os.makedirs(self.root)
        unpacked_files = {
            m: set(m.files) for m in source.models if is_local and is_unpacked(m, source.folder)
        }
        for model in source.models:
            if model not in unpacked_files:
                self._add_placeholders(model)
        for path in source.extras:  # Before any folder is linked, so that these go into ours.
            self._add_extra(path)
        chosen = {(model.inside, model_name(model)): model for model in source.models}
        for path in source.paths:
            inside, name = posixpath.split(path)
            file = parse_name(name)
            if file and file.is_model and (owner := chosen.get((inside, file.model))):
                is_visible = path in unpacked_files.get(owner, ())
            else:
                is_unused = file or unpacked(name).lower().endswith(_UNUSED_SUFFIXES)
                is_visible = is_local or not is_unused
            if is_visible and not platform.name_fault(path):
                self._link_or_copy(path)
        if is_local:
            searched = {"", self._request.subfolder, *map(posixpath.dirname, source.extras)}
            for inside in sorted(searched):
                self._link_subfolders(inside)

    def _prepare_path(self, path: str) -> str:
        """Give the absolute path of a file in the proxy, and make its folder."""
        proxy_path = LocalFolder(self.root).path(path)
        os.makedirs(os.path.dirname(proxy_path), exist_ok=True)
        return proxy_path

    def write(self, path: str, data: bytes) -> None:
        """Write a file of the proxy's own. A link of that name goes, so the user's file is safe."""
        proxy_path = self._prepare_path(path)
        self._links.pop(os.path.normpath(proxy_path), None)
        with suppress(FileNotFoundError):
            os.unlink(proxy_path)
        with open(proxy_path, "xb") as file:
            file.write(data)

    def _link_or_copy(self, path: str) -> None:
        folder, proxy_path = self.source.folder, self._prepare_path(path)
        if os.path.lexists(proxy_path):
            return
        if isinstance(folder, LocalFolder):
            self._link(platform.absolute(folder.path(path)), proxy_path)
        elif isinstance(folder, HubFolder):
            self._link(os.path.abspath(folder.download(path)), proxy_path)
        else:
            self._copy(path)

    def _copy(self, path: str) -> None:
        with (
            closing(self.source.folder.open(path)) as source,
            open(self._prepare_path(path), "xb") as file,
        ):
            for start in range(0, source.size, 8 * MIB):
                file.write(source.read(start, 8 * MIB))

    def _add_extra(self, path: str) -> None:
        """Add a file as it was before it was packed or stored. `X` comes before `X.hpt`."""
        folder, original = self.source.folder, self._prepare_path(original_name(path))
        if os.path.lexists(original):
            return
        if path.endswith(HPT.suffix):
            options = LoadOptions(storage_options=self._request.storage_for(with_revision=False))
            with open_packed(locate(FileIn(folder, path)), options, lambda _: None) as packed:
                if packed.envelope:
                    with open(original, "xb") as file, Workers() as workers:
                        write_original(packed.envelope, Sink(file), workers)
                    return
        if folder.stored(path):
            self._copy(path)
        else:
            self._link_or_copy(path)

    def _link(self, target: str, proxy_path: str) -> None:
        platform.link_or_copy(target, proxy_path)
        self._links[os.path.normpath(proxy_path)] = target

    def _link_subfolders(self, inside: str) -> None:
        """Link the subfolders that were not searched for weights."""
        with suppress(OSError), os.scandir(os.path.join(self.source.folder.name, inside)) as found:
            for entry in found:
                if is_folder(entry):
                    self._link_or_copy(posixpath.join(inside, entry.name))

    def _add_placeholders(self, model: Component) -> None:
        """Write a placeholder for a model, or one for each shard and an index."""
        name = model_name(model)
        shards = self.shards_of(model) if name.stem in _SHARDED_STEMS else []
        files = {
            name.shard(SAFETENSORS, number, len(shards)): Placeholder(model, names)
            for number, names in enumerate(shards, 1)
        }
        if files:
            weight_map = {key: file for file, each in files.items() for key in each.names or ()}
            index = ShardIndex(weight_map, {}, {"metadata": {}})
            self.write(posixpath.join(model.inside, name.index_file(SAFETENSORS)), index.encode())
        for file, placeholder in (files or {name.file(SAFETENSORS): Placeholder(model)}).items():
            path = posixpath.join(model.inside, file)
            self.write(path, _PLACEHOLDER)
            self.placeholders[os.path.normpath(os.path.join(self.root, path))] = placeholder

    def shards_of(self, model: Component) -> list[list[str]]:
        """Give the tensors' names in each of a model's shards, or nothing if it has no index."""
        shards = defaultdict(list)
        if model.path.lower().endswith(".json"):
            for name, shard in ShardIndex.at(self.source.folder, model.path).weight_map.items():
                shards[shard].append(name)
        return [shards[shard] for shard in sorted(shards)]

    def _base_of(self, model: Component) -> Src | None:
        """Find a model's counterpart in the base that the caller gave, if any."""
        if (base := self._request.base) is None:
            return None
        base = hub_url(base)
        tree = take_inventory(base, self._request.storage_for(with_revision=False))
        return tree.src_for(model) or (base if model.inside == self._request.subfolder else None)

    def _checkpoint(self, model: Component) -> Checkpoint:
        """Open a model on its first use, and refuse one that has changed since it was listed."""
        if model not in self._checkpoints:
            options = self._request.storage_for(with_revision=False)
            load = LoadOptions(base=self._base_of(model), storage_options=options)
            checkpoint = open_checkpoint(FileIn(self.source.folder, model.path), load)
            if self._open_files.enter_context(checkpoint).omitted:
                raise FormatError(checkpoint.describe_omitted())
            if self._version(model) != self._versions[model]:
                raise CorruptError(f"{checkpoint.name} changed while it was being loaded")
            self._checkpoints[model] = checkpoint
        return self._checkpoints[model]

    def open_weights(self, placeholder: Placeholder, device: Any = "cpu") -> TensorFile:
        """Open the tensors that a placeholder stands for. A model's shards are opened together."""
        with self._lock, self._first_error:
            checkpoint = self._checkpoint(placeholder.model)
            tensors = flatten(checkpoint.root, "a state dict")
            if placeholder.names is not None:
                if not all(name in tensors for name in placeholder.names):
                    raise CorruptError(f"{checkpoint.name} changed while it was being loaded")
                tensors = {name: tensors[name] for name in placeholder.names}
            if device == "cpu":
                device = self._request.device or device
            decode = self._request.decode
            file = TensorFile(tensors, checkpoint.metadata, self._first_error, device, decode)
            return self._open_files.enter_context(file)

    def _safe_open(self, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        if placeholder := self.placeholders.get(os.path.normpath(filename)):
            return self.open_weights(placeholder, device)
        return SAFE_OPEN.__wrapped__(filename, framework, device, **kwargs)

    def redirect_safe_open(self) -> AbstractContextManager[None]:
        """Make the libraries' `safe_open` give the real weights for this folder's placeholders."""
        return SAFE_OPEN.redirect(self.root, self._safe_open)

    def with_source_name(self, text: str) -> str:
        """Replace this folder's path in a text by the name of the user's folder."""
        text = text.replace(os.path.join(self.root, ""), platform.join(self.source.name, ""))
        return text.replace(self.root, self.source.name)

    def restore_paths(self, loaded: object) -> None:
        """Make the paths that a loaded model remembers lead to the user's folder, and not here."""
        for holder, key, path in _string_attributes(loaded):
            if not path.startswith(self.root):
                continue
            if key == "safetensors_file" and os.path.normpath(path) in self.placeholders:
                raise FormatError(
                    f"disk offload would read {self.source.name} as safetensors files while the "
                    "model runs. Use `hptio mount` or `hptio unpack`, or a `device_map` without "
                    "'disk'"
                )
            target = self._links.get(os.path.normpath(path))
            if target and is_file(path):
                restored = target
            elif os.path.isfile(path):
                # The file exists only here, and a tokenizer copies it when it is saved.
                if self._remove.detach():
                    weakref.finalize(loaded, self._temporary.close)
                continue
            else:
                restored = self.with_source_name(path)
            # A config of diffusers forbids assignment.
            base_class = OrderedDict if isinstance(holder, OrderedDict) else dict
            base_class.__setitem__(holder, key, restored)
