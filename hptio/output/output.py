"""The writing half of `convert` and `merge`."""

import os
import posixpath
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves, tensors_of
from hptio.compress import Compress
from hptio.errors import Allow, FormatError
from hptio.folders.config import Configs
from hptio.folders.destination import Destination
from hptio.folders.inventory import Component, Inventory, take_inventory
from hptio.folders.options import SaveOptions
from hptio.folders.writing import dry_run, write
from hptio.formats.common.content import Content, checked_metadata
from hptio.formats.registry import SUFFIXES, TORCH_TAR
from hptio.output.companions import Carried, limits_from
from hptio.output.in_place import keep_beside_source
from hptio.output.inputs import Inputs, Load, OpenInput
from hptio.output.left_out import refuse_left_out
from hptio.output.omitted import require_whole
from hptio.output.patterns import ByGlob, CompressionRules, checking_patterns, require_match
from hptio.output.relinking import relinked
from hptio.schema.bases import as_base
from hptio.storage import platform
from hptio.storage.access import version_of
from hptio.storage.folder import LocalFolder, Src, StorageOptions, folder_at
from hptio.storage.publish.file import Dest
from hptio.storage.publish.locks import folder_lock
from hptio.storage.relative import is_same_file
from hptio.storage.stored import real_path
from hptio.storage.urls import as_path, is_url

#: What to write for an open component. The function opens further inputs.
Transform: TypeAlias = Callable[[Component, Checkpoint, OpenInput], Node]


@dataclass(frozen=True)
class Written:
    """What a command wrote. `nbytes` counts the raw tensors, and tied ones once."""

    tensors: int
    nbytes: int
    source_bytes: int
    stored_bytes: int
    seconds: float
    files: list[str]
    #: Only after a dry run: each tensor's name, dtype, shape, size and settings.
    plan: list[dict[str, Any]] | None = None


@dataclass(frozen=True, kw_only=True)
class OutputOptions(SaveOptions):
    level: ByGlob[int] = None
    endian: ByGlob[str] = None
    remove_metadata: Sequence[str] = ()
    force: bool = False
    dry_run: bool = False


class OutputKeywords(TypedDict, total=False):
    format: str | None
    compress: ByGlob[Compress | str]
    level: ByGlob[int]
    endian: ByGlob[str]
    max_shard_size: int | str | None
    metadata: Mapping[str, str] | None
    allow: Allow
    force: bool
    dry_run: bool
    durable: bool
    threads: int | None
    progress: bool
    storage_options: StorageOptions


def _exists(path: str, storage_options: StorageOptions) -> bool:
    if not is_url(path):
        return os.path.lexists(path)
    from hptio.storage.remote import store_at

    store, path = store_at(path, storage_options)
    return store.kind(path) is not None


def like_source(dest: Dest, src: Src, storage_options: StorageOptions) -> Dest:
    """A model's folder converts to a folder, unless `dest` is a file or is named like one."""
    if not isinstance(dest, str | os.PathLike):
        return dest
    path = as_path(dest)
    if path.lower().endswith(SUFFIXES + TORCH_TAR) or path.startswith("hf://"):
        return dest
    is_new_folder = folder_at(src, storage_options) and not _exists(path, storage_options)
    return platform.join(path, "") if is_new_folder else dest


def _plan(content: Content, component: Component) -> list[dict[str, Any]]:
    return [
        {"name": component.label(dotted(path))}
        | {"dtype": leaf.dtype, "shape": leaf.shape, "nbytes": leaf.nbytes}
        | content.settings.get(leaf, content.default)._asdict()
        for path, leaf in leaves(content.root)
        if isinstance(leaf, StoredTensor)
    ]


class Output:
    """Made before any source is opened, so that a wrong option fails at once."""

    def __init__(self, dest: Dest, options: OutputOptions) -> None:
        self._started, self.options = time.perf_counter(), options
        self._destination = Destination(dest, options, replace=options.force)
        self.folder = self._destination.folder
        self._rules = CompressionRules(
            self._destination.format, options.compress, options.level, options.endian
        )
        self._metadata = checked_metadata(options.metadata)
        self._edits_metadata = bool(self._metadata or options.remove_metadata)
        #: By path in the destination: content to write instead of a carried file's, or besides.
        self.replacements: dict[str, bytes] = {}
        self.configs = Configs()
        #: The number of each name's shard, where they are to be cut as another model's are.
        self.shards: Mapping[str, int] | None = None
        self._change = self._destination.transaction(any_format=True)
        if self._change and self.folder is None:
            self._change.check([self._destination.name])

    def locked(self) -> AbstractContextManager[None]:
        """Inside, no other command changes the folder, so that sources there may be read."""
        is_there = isinstance(self.folder, LocalFolder) and os.path.isdir(self.folder.name)
        if self.folder is None or not is_there or self.options.dry_run:
            return nullcontext()
        return folder_lock(self.folder.name)

    def models_of(self, tree: Inventory) -> list[Component]:
        """Those that are written. A single file takes only the folder's own."""
        return tree.models if self.folder else [tree.main]

    def follow(
        self, component: Component, source: Checkpoint, plain: Checkpoint | None, dtype: Any
    ) -> None:
        """Keeps config and metadata true, once `source` is expanded to `plain`, or is cast."""
        if plain is not None:
            source.metadata = plain.metadata
        if self.folder is not None:
            self.configs.follow(component.inside, source, dtype, plain is not None)

    def write(self, tree: Inventory, load: Load, transform: Transform, activity: str) -> Written:
        """Write what `transform` makes of each model, and carry the tree's other files along."""
        folder, options, change = self.folder, self.options, self._change
        carried = Carried(tree, folder)
        if folder is None:
            refuse_left_out(tree, options.allow)
        places = self._places(tree, carried)
        parts = []
        with ExitStack() as stack:
            if change:
                stack.enter_context(change)
                if folder and not options.dry_run:
                    change.depends_on(tree.versions)
            stack.enter_context(checking_patterns(options.allow, together=len(places) > 1))
            for component, place in places.items():
                with closing(Inputs(load, place)) as inputs:
                    if (source := inputs.open_or_carry(component, carried, len(places))) is None:
                        continue
                    self._depend_on_replaced(source, place)
                    root = transform(component, source, inputs.open)
                    require_whole(root, inputs.sources)
                    carried.add_companions(source)
                    is_changed = root is not source.root or self._edits_metadata
                    keep_beside_source(place, is_changed, carried.is_in_place)
                    content = self._content(root, source, place)
                    sizes = self._write(content, place, activity)
                    parts.append(self._part(component, content, source, sizes))
            if not parts:
                raise FormatError(f"none of the weights in {carried.origin_name} can be read")
            self.replacements = carried.follow(self.configs) | self.replacements
            carried.check_names([path for part in parts for path in part.files])
            if change and folder:
                change.check(carried.paths(self.replacements), carried.stale)
                if not options.dry_run:
                    with options.workers("Copying") as workers:
                        carried.copy(change, self.replacements, workers)
        return self._total(parts, carried.paths(self.replacements))

    def _places(self, tree: Inventory, carried: Carried) -> dict[Component, Destination]:
        base, places = as_base(self.options.base), {}
        bases = None if base is None else take_inventory(base, self.options.storage_options)
        for each in self.models_of(tree):
            base = bases.src_for(each) if bases else None
            places[each] = self._destination.for_model(each.name, each.inside, base)
            places[each].kept |= carried.weights[each.inside] if carried.is_in_place else set()
            places[each].limits += limits_from(tree.folder, [each.inside])
        # Which of a folder's weights are the source, and so stay, shows once it is open.
        if self._change and self.folder and tree.folder and not carried.is_in_place:
            heads = [place.path(place.whole_name) for place in places.values()]
            self._change.check([*heads, *carried.paths({})])
        return places

    def _depend_on_replaced(self, source: Checkpoint, place: Destination) -> None:
        """A file that is converted in place must not undo a save that comes meanwhile."""
        if self._change and self.folder is None and isinstance(place.home, LocalFolder):
            path = platform.join(place.home.name, place.name)
            if real_path(path) == real_path(source.name):
                is_read = any(is_same_file(place.home, place.name, f) for f in source.lineage.files)
                self._change.depends_on({path: version_of(path) if is_read else None})

    def _content(self, root: Node, source: Checkpoint, place: Destination) -> Content:
        options, metadata = self.options, dict(source.metadata)
        for key in options.remove_metadata:
            require_match(metadata.pop(key, None) is not None, f"there is no metadata key {key!r}")
        settings = self._rules.settings(root)
        # The old header would keep what was removed.
        header = source.safetensors_header if metadata == source.metadata else None
        content = Content(
            root,
            metadata | self._metadata,
            self._rules.default,
            settings,
            header,
            allow=options.allow,
            shards=self.shards,
        )
        storage = (options.base, options.compress, options.level, options.endian)
        if self._edits_metadata and all(x in (None, {}) for x in storage):
            return relinked(content, source, place)
        return content

    def _write(self, content: Content, place: Destination, activity: str) -> dict[str, int]:
        if self.options.dry_run:
            return dict.fromkeys(dry_run(content, place, self._change), 0)
        with self.options.workers(activity) as workers:
            return write(content, place, workers, self._change)

    def _part(
        self, component: Component, content: Content, source: Checkpoint, sizes: dict[str, int]
    ) -> Written:
        tensors = tensors_of(content.root)
        return Written(
            len(tensors),
            sum(tensor.nbytes for tensor in tensors),
            source.stored_bytes,
            sum(sizes.values()),
            0.0,
            [posixpath.join(component.inside, name) for name in sizes],
            _plan(content, component) if self.options.dry_run else None,
        )

    def _total(self, parts: list[Written], carried: list[str]) -> Written:
        return Written(
            sum(part.tensors for part in parts),
            sum(part.nbytes for part in parts),
            sum(part.source_bytes for part in parts),
            sum(part.stored_bytes for part in parts),
            time.perf_counter() - self._started,
            [path for part in parts for path in part.files] + carried,
            [row for part in parts for row in part.plan or ()] if self.options.dry_run else None,
        )
