"""A folder whose files are packed as they are made, so that no original reaches the disk."""

import json
import os
import posixpath
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from hptio.checkpoint.assembled import Assembled
from hptio.checkpoint.envelope import Envelope
from hptio.checkpoint.ranges import MIB
from hptio.errors import warn
from hptio.folders.bases import Footprint, linked_base
from hptio.folders.components import Component, find_components
from hptio.folders.in_use import bases_in_use
from hptio.folders.model_folder import Slot
from hptio.folders.names import ModelName, parse, with_save_id
from hptio.folders.options import SaveOptions
from hptio.folders.packed import packed_name
from hptio.folders.splitting import encoded_index, with_shards_renamed
from hptio.folders.staging import NewModel, Staging, staging
from hptio.formats.packing import Packing, packable_format
from hptio.formats.registry import HPT, Format
from hptio.packing.equal import EqualTensors
from hptio.packing.originals import hashing
from hptio.packing.tree import FileTree
from hptio.runtime.workers import Workers
from hptio.schema.bases import as_base
from hptio.storage.folder import RemoteFolder, Src, WritableFolder
from hptio.storage.source import Source, open_path


class PackedFolder:
    """No file shares tensors with another, so that each model can be replaced by itself."""

    def __init__(self, folder: WritableFolder, content: Staging, options: SaveOptions) -> None:
        self._folder, self._content, self._options = folder, content, options
        self._settings = HPT.outermost(options.compress).settings
        base = as_base(options.base)
        self._bases = None if base is None else find_components(base, options.storage_options)
        self._has_base = False
        self._models: dict[tuple[str, ModelName], list[str]] = defaultdict(list)
        # No remote shard is ever overwritten, so an index can only name those of its own save.
        self._save_id = os.urandom(8).hex() if isinstance(folder, RemoteFolder) else None

    def _slot(self, inside: str, name: ModelName) -> Slot:
        return Slot(self._folder.at(inside) if inside else self._folder, name, HPT)

    def _stored_name(self, name: str) -> str:
        return with_save_id(name, self._save_id) if self._save_id else name

    def _base_of(self, path: str, name: ModelName) -> Src | None:
        component = Component(path, path, name, is_main="/" not in path)
        return self._bases.src_for(component) if self._bases else None

    def pack(self, path: str, source: Source, format: Format, mode: int) -> None:
        """`source` is what would have been written to `path`."""
        inside, name = posixpath.split(path)
        file, new = parse(name), packed_name(self._stored_name(name))
        slot = self._slot(inside, file.model if file else ModelName(name))
        packing = Packing.of(source, format)
        with ExitStack() as stack:
            workers, base = stack.enter_context(Workers(self._options.threads)), None
            if (over := self._base_of(path, slot.name)) is not None:
                footprint = Footprint(slot.folder, slot.earlier())
                options = self._options.storage_options
                base = stack.enter_context(linked_base(over, footprint, options))
            digest = stack.enter_context(hashing(source, workers, pretend=False))
            shares = EqualTensors().shares(new, source, packing.regions, workers)
            sink = stack.enter_context(self._content.new_file(posixpath.join(inside, new)))

            def seal(original: Assembled) -> Envelope:
                return Envelope(original, digest(), mode, time.time_ns())

            self._has_base |= packing.write(
                sink, workers, self._settings, seal, base=base, shares=shares
            )
        self._models[inside, slot.name].append(new)

    def _add_index(self, path: str, name: ModelName, text: bytes) -> None:
        if self._save_id:
            index = json.loads(text)
            names = {shard: self._stored_name(shard) for shard in index["weight_map"].values()}
            text = encoded_index(with_shards_renamed(index, names))
        with self._content.new_file(path) as sink:
            sink.write(text)
        self._models[posixpath.dirname(path), name].append(posixpath.basename(path))

    def add_tree(self, root: str) -> None:
        """The rest of the content, from a local folder. Any weights there are packed too."""
        tree, indexes = FileTree.at(root, to_copy=True), {}
        self._content.folders += tree.folders
        for path in [*tree.files, *filter(lambda p: os.path.isfile(tree.path(p)), tree.links)]:
            with closing(open_path(tree.path(path))) as source:
                file = parse(posixpath.basename(path))
                if file and file.kind == "index":
                    indexes[path] = file.model, source.read(0, source.size)
                elif file and file.is_model and (format := packable_format(source)):
                    self.pack(path, source, format, os.stat(source.name).st_mode & 0o777)
                else:
                    with self._content.new_file(path) as sink:
                        for start in range(0, source.size, MIB):
                            sink.write(source.read(start, MIB))
        for path, (name, text) in indexes.items():  # A model's head comes last.
            self._add_index(path, name, text)

    def finish(self) -> None:
        for (inside, name), files in self._models.items():
            slot = self._slot(inside, name)
            beside = [f for (home, _), each in self._models.items() if home == inside for f in each]
            slot.check(files, beside)
            Footprint(slot.folder, slot.earlier()).spare(bases_in_use(), "an open delta")
            self._content.announce(NewModel(inside, slot, files))
        if self._bases and self._models and not self._has_base:
            warn("no file has a counterpart in the base, so all are whole")


@contextmanager
def packed_folder(folder: WritableFolder, options: SaveOptions) -> Iterator[PackedFolder]:
    """On a clean exit, each new model replaces the earlier weights of its name, in any form."""
    with staging(folder, options.durable, replace=True) as content:
        yield (packed := PackedFolder(folder, content, options))
        packed.finish()
