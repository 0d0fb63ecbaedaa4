"""A temporary folder that looks to a library like the unpacked model, without the model's weights.

Its files are links, or small copies. In the place of weights are placeholders, which safetensors
itself refuses, so that whatever reads them past hptio fails. Only for a model's own code, which
may read in any way, are the other packed files unpacked.
"""

import os
import posixpath
import threading
import weakref
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack, closing, suppress
from typing import Any, NamedTuple, Self

from hptio.checkpoint import Checkpoint
from hptio.checkpoint.ranges import MIB
from hptio.errors import CorruptError, FormatError
from hptio.folders.index import ShardIndex
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.names import parse, unpacked
from hptio.folders.opening import open_checkpoint, open_packed
from hptio.folders.options import LoadOptions
from hptio.folders.packed import original_name
from hptio.formats.common.flat import flatten
from hptio.formats.registry import HPT, SAFETENSORS
from hptio.integrations.pretrained.handles import Failures, Handle
from hptio.integrations.pretrained.sources import Origin, Request, hub_url, is_plain, name_of
from hptio.integrations.pretrained.stand_ins import SAFE_OPEN
from hptio.packing.originals import write_original
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.access import version_of
from hptio.storage.folder import FileIn, LocalFolder, Src, locate
from hptio.storage.hub.folder import HubFolder
from hptio.storage.publish.file import Sink
from hptio.storage.publish.journal import settle
from hptio.storage.publish.temporaries import work_folder
from hptio.storage.stored import is_folder

_PLACEHOLDER = b"These weights can be read only during hptio.from_pretrained.\n"
_SHARDED_STEMS = ("model", "diffusion_pytorch_model")
# Repositories keep these beside a model, and none is worth a download.
_UNUSED = (
    *(".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".xml", ".mlmodel", ".pb"),
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".mp4", ".wav", ".flac", ".pdf", ".zip", ".tar"),
)


class Weights(NamedTuple):
    """What a placeholder stands for."""

    model: Component
    #: Those of a shard. None for all.
    names: Collection[str] | None = None


class Mirror:
    def __init__(self, origin: Origin, request: Request, failures: Failures) -> None:
        self.origin, self._request, self._failures = origin, request, failures
        self._top = ExitStack()
        top = platform.resolve(self._top.enter_context(work_folder()))
        self._remove = weakref.finalize(self, self._top.close)
        # transformers names the package of a model's own code after the folder.
        name = os.path.basename(os.path.abspath(origin.name)) or "model"
        self.root = os.path.join(top, name)
        self.weights: dict[str, Weights] = {}
        #: What each path that shows a user's own file or folder stands for.
        self.links: dict[str, str] = {}
        self._checkpoints: dict[Component, Checkpoint] = {}
        self._opened, self._lock = ExitStack(), threading.RLock()
        # The library reads a config first, and must get the weights that were saved with that.
        self._versions = {model: self._version(model) for model in origin.models}

    def _version(self, model: Component) -> object:
        if not isinstance(folder := self.origin.folder, LocalFolder):
            return None
        settle(os.path.join(folder.name, model.inside))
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
            self._opened.close()
        finally:
            self._remove()

    def outlast(self, owner: object) -> None:
        """Keep the files as long as `owner`, which refers to one that exists nowhere else."""
        if self._remove.detach():
            weakref.finalize(owner, self._top.close)

    def _build(self) -> None:
        origin, is_local = self.origin, isinstance(self.origin.folder, LocalFolder)
        os.makedirs(self.root)
        plain_files = {
            m: set(m.files) for m in origin.models if is_local and is_plain(m, origin.folder)
        }
        for model in origin.models:
            if model not in plain_files:
                self._add(model)
        for path in origin.extras:  # Before any folder is linked, so that these go into ours.
            self._add_extra(path)
        chosen = {(model.inside, name_of(model)): model for model in origin.models}
        for path in origin.paths:
            inside, name = posixpath.split(path)
            file = parse(name)
            if file and file.is_model and (owner := chosen.get((inside, file.model))):
                is_shown = path in plain_files.get(owner, ())
            else:
                is_shown = is_local or not (file or unpacked(name).lower().endswith(_UNUSED))
            if is_shown and not platform.name_fault(path):
                self._show(path)
        homes = {"", self._request.subfolder, *map(posixpath.dirname, origin.extras)}
        for home in sorted(homes) if is_local else ():
            self._link_the_rest(home)

    def _new(self, path: str) -> str:
        os.makedirs(os.path.dirname(there := LocalFolder(self.root).path(path)), exist_ok=True)
        return there

    def write(self, path: str, data: bytes) -> None:
        with suppress(FileNotFoundError):
            self.links.pop(os.path.normpath(self._new(path)), None)
            os.unlink(self._new(path))  # Or it would go through a link, into the user's file.
        with open(self._new(path), "xb") as file:
            file.write(data)

    def _show(self, path: str) -> None:
        folder = self.origin.folder
        if os.path.lexists(there := self._new(path)):
            return
        if isinstance(folder, LocalFolder):
            self._link(platform.absolute(folder.path(path)), there)
        elif isinstance(folder, HubFolder):
            self._link(os.path.abspath(folder.download(path)), there)
        else:
            self._copy(path)

    def _copy(self, path: str) -> None:
        with closing(self.origin.folder.open(path)) as source, open(self._new(path), "xb") as file:
            for start in range(0, source.size, 8 * MIB):
                file.write(source.read(start, 8 * MIB))

    def _add_extra(self, path: str) -> None:
        """Show a file as it was before it was packed or stored. `X` comes before `X.hpt`."""
        folder, original = self.origin.folder, self._new(original_name(path))
        if os.path.lexists(original):
            return
        if path.endswith(HPT.suffix):
            options = LoadOptions(storage_options=self._request.options(pinned=False))
            with open_packed(locate(FileIn(folder, path)), options, lambda _: None) as packed:
                if packed.envelope:
                    with open(original, "xb") as file, Workers() as workers:
                        write_original(packed.envelope, Sink(file), workers)
                    return
        (self._copy if folder.stored(path) else self._show)(path)

    def _link(self, target: str, there: str) -> None:
        platform.show(target, there)
        self.links[os.path.normpath(there)] = target

    def _link_the_rest(self, inside: str) -> None:
        """The subfolders that were not searched for weights."""
        with suppress(OSError), os.scandir(os.path.join(self.origin.folder.name, inside)) as found:
            for entry in found:
                if is_folder(entry):
                    self._show(posixpath.join(inside, entry.name))

    def _add(self, model: Component) -> None:
        name = name_of(model)
        shards = self.shards_of(model) if name.stem in _SHARDED_STEMS else []
        files = {
            name.shard(SAFETENSORS, number, len(shards)): Weights(model, names)
            for number, names in enumerate(shards, 1)
        }
        if files:
            weight_map = {key: file for file, each in files.items() for key in each.names or ()}
            index = ShardIndex(weight_map, {}, {"metadata": {}})
            self.write(posixpath.join(model.inside, name.index_file(SAFETENSORS)), index.encode())
        for file, weights in (files or {name.file(SAFETENSORS): Weights(model)}).items():
            self.write(path := posixpath.join(model.inside, file), _PLACEHOLDER)
            self.weights[os.path.normpath(os.path.join(self.root, path))] = weights

    def shards_of(self, model: Component) -> list[list[str]]:
        """The names in each. An index that cannot be read lists none, and opening it says why."""
        shards = defaultdict(list)
        if model.path.lower().endswith(".json"):
            for name, shard in ShardIndex.at(self.origin.folder, model.path).weight_map.items():
                shards[shard].append(name)
        return [shards[shard] for shard in sorted(shards)]

    def _base_of(self, model: Component) -> Src | None:
        if (base := self._request.base) is None:
            return None
        tree = take_inventory(base := hub_url(base), self._request.options(pinned=False))
        return tree.src_for(model) or (base if model.inside == self._request.subfolder else None)

    def _checkpoint(self, model: Component) -> Checkpoint:
        if model not in self._checkpoints:
            options = self._request.options(pinned=False)
            load = LoadOptions(base=self._base_of(model), storage_options=options)
            checkpoint = open_checkpoint(FileIn(self.origin.folder, model.path), load)
            if self._opened.enter_context(checkpoint).omitted:
                raise FormatError(checkpoint.describe_omitted())
            if self._version(model) != self._versions[model]:
                raise CorruptError(f"{checkpoint.name} changed while it was being loaded")
            self._checkpoints[model] = checkpoint
        return self._checkpoints[model]

    def handle(self, weights: Weights, device: Any = "cpu") -> Handle:
        """A model is opened when it is first asked for, with all its shards, which must agree."""
        with self._lock, self._failures:
            checkpoint = self._checkpoint(weights.model)
            tensors = flatten(checkpoint.root, "a state dict")
            if weights.names is not None:
                if not all(name in tensors for name in weights.names):
                    raise CorruptError(f"{checkpoint.name} changed while it was being loaded")
                tensors = {name: tensors[name] for name in weights.names}
            device = (self._request.device or device) if device == "cpu" else device
            decode = self._request.decode
            handle = Handle(tensors, checkpoint.metadata, self._failures, device, decode)
            return self._opened.enter_context(handle)

    def safe_open(self, filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        if weights := self.weights.get(os.path.normpath(filename)):
            return self.handle(weights, device)
        return SAFE_OPEN.__wrapped__(filename, framework, device, **kwargs)
