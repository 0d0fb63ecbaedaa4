"""The writing half of `convert` and `merge`."""

import os
import posixpath
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypedDict

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves, tensors_of
from hptio.compress import Compress
from hptio.compress.settings import Settings
from hptio.errors import CorruptError, FormatError, listing, warn
from hptio.files.components import Component, Tree, find_components
from hptio.files.destination import Destination
from hptio.files.in_use import bases_in_use
from hptio.files.options import LoadOptions, SaveOptions
from hptio.files.staging import Staging, exists, staging
from hptio.files.writing import rehearse, write
from hptio.formats.common.content import Content, checked_metadata
from hptio.formats.registry import HPT, SUFFIXES
from hptio.storage.folder import Src, StorageOptions, folder_at
from hptio.storage.publish.file import Dest
from hptio.storage.relative import is_same_file
from hptio.storage.remote import store_at
from hptio.storage.urls import as_path, is_url
from hptio.tools.companions import Carried
from hptio.tools.patterns import ByGlob, CompressionRules, matched_together, warn_unless

#: How to open a component.
Load: TypeAlias = Callable[[Component], LoadOptions]
#: What to write for an open component. What it opens on the stack stays open until then.
Transform: TypeAlias = Callable[[Component, Checkpoint, ExitStack], Node]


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
    force: bool
    dry_run: bool
    durable: bool
    threads: int | None
    progress: bool
    storage_options: StorageOptions


def _exists(path: str, storage_options: StorageOptions) -> bool:
    if not is_url(path):
        return os.path.lexists(path)
    store, path = store_at(path, storage_options)
    return store.kind(path) is not None


def like_source(dest: Dest, src: Src, storage_options: StorageOptions) -> Dest:
    """A model's folder converts to a folder, unless `dest` is a file or is named like one."""
    if not isinstance(dest, str | os.PathLike):
        return dest
    path = as_path(dest)
    if path.lower().endswith(SUFFIXES) or path.startswith("hf://"):
        return dest
    is_new_folder = folder_at(src, storage_options) and not _exists(path, storage_options)
    return os.path.join(path, "") if is_new_folder else dest


def _plan(content: Content, component: Component) -> list[dict[str, Any]]:
    return [
        {"name": component.label(dotted(path))}
        | {"dtype": leaf.dtype, "shape": leaf.shape, "nbytes": leaf.nbytes}
        | content.settings.get(leaf, content.default)._asdict()
        for path, leaf in leaves(content.root)
        if isinstance(leaf, StoredTensor)
    ]


def _relinked(content: Content, source: Checkpoint) -> Content:
    """Stored as the source is: over the same base, and with the same settings."""
    metas = {tensor: tensor.meta for tensor in tensors_of(content.root)}
    settings = {t: Settings(meta.algo, meta.level, meta.endian) for t, meta in metas.items()}
    return replace(content, base=source.lineage.links[0], settings=settings)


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
        #: By path in the destination: content to write instead of a carried file's, or besides.
        self.replacements: dict[str, bytes] = {}
        self._parts: list[Written] = []
        if self.folder is None:
            self._refuse(self._destination.replaced())

    def _refuse(self, existing: list[str]) -> None:
        if existing and not self.options.force:
            raise exists(existing[0])

    def models_of(self, tree: Tree) -> list[Component]:
        """Those that are written. A single file takes only the folder's own."""
        return tree.models if self.folder else [tree.main]

    def write(self, tree: Tree, load: Load, transform: Transform, activity: str) -> Written:
        """Write what `transform` makes of each model, and carry the tree's other files along."""
        models, folder = self.models_of(tree), self.folder
        bases = self._bases()
        places = {
            each: self._destination.for_model(
                each.name, each.inside, bases.src_for(each) if bases else None
            )
            for each in models
        }
        carried = Carried(tree, folder)
        if tree.folder:  # A file may lie in the folder itself, which is known once it is open.
            self._refuse([path for place in places.values() for path in place.replaced()])
            self._refuse(carried.existing())
        with ExitStack() as stack:
            new = None
            if folder and not self.options.dry_run:
                new = stack.enter_context(staging(folder, self.options.durable, self.options.force))
            stack.enter_context(matched_together() if len(models) > 1 else nullcontext())
            for component, place in places.items():
                with ExitStack() as opened:
                    if (source := _opened(component, load, carried, len(models))) is None:
                        continue
                    root = transform(component, opened.enter_context(source), opened)
                    carried.add_companions(source)
                    self._spare(source, place, list(places.values()), carried)
                    self._write(component, root, source, place, carried, new, activity)
            if not self._parts:
                raise FormatError(f"none of the weights in {carried.origin_name} can be read")
            written = self._total(carried.paths(self.replacements))
            if new:
                with self.options.workers("Copying") as workers:
                    carried.copy(new, self.replacements, workers)
        carried.report_left_out()
        return replace(written, seconds=time.perf_counter() - self._started)

    def _bases(self) -> Tree | None:
        base = self.options.base
        return None if base is None else find_components(base, self.options.storage_options)

    def _spare(
        self, source: Checkpoint, place: Destination, places: list[Destination], carried: Carried
    ) -> None:
        place.spare_source(source, is_update=carried.is_in_place)
        if not carried.is_from_folder:
            self._refuse(place.replaced() + carried.existing())
        if needed := source.lineage.base_files + bases_in_use():
            for footprint in [*(each.footprint() for each in places), carried.footprint()]:
                footprint.spare(needed)

    def _only_edits_metadata(self, root: Node, source: Checkpoint, place: Destination) -> bool:
        """Whether a delta is rewritten in place for no other reason."""
        options, home = self.options, place.home
        if not (source.lineage.links and root is source.root and place.format is HPT and home):
            return False
        settings = (options.base, options.compress, options.level, options.endian)
        if any(each not in (None, {}) for each in settings):
            return False
        return bool(self._metadata or options.remove_metadata) and any(
            is_same_file(home, name, source.lineage.files[0]) for name in place.footprint().names
        )

    def _write(
        self,
        component: Component,
        root: Node,
        source: Checkpoint,
        place: Destination,
        carried: Carried,
        new: Staging | None,
        activity: str,
    ) -> None:
        metadata = dict(source.metadata)
        for key in self.options.remove_metadata:
            warn_unless(metadata.pop(key, None) is not None, f"there is no metadata key {key!r}")
        settings = self._rules.settings(root)
        # The old header would keep what was removed.
        header = source.safetensors_header if metadata == source.metadata else None
        content = Content(root, metadata | self._metadata, self._rules.default, settings, header)
        if self._only_edits_metadata(root, source, place):
            content = _relinked(content, source)
        expected = carried.neighbours(component, place)
        if self.options.dry_run:
            sizes = dict.fromkeys(rehearse(content, place, expected), 0)
        else:
            with self.options.workers(activity) as workers:
                sizes = write(content, place, workers, new, expected)
        tensors = tensors_of(root)
        self._parts.append(
            Written(
                len(tensors),
                sum(tensor.nbytes for tensor in tensors),
                source.stored_bytes,
                sum(sizes.values()),
                0.0,
                [posixpath.join(place.inside, name) for name in sizes],
                _plan(content, component) if self.options.dry_run else None,
            )
        )

    def _total(self, carried: list[str]) -> Written:
        parts = self._parts
        files = [path for part in parts for path in part.files]
        if clashes := sorted(set(files) & set(carried)):
            raise FormatError(
                listing("converted weights would take the name of other files", clashes)
            )
        return Written(
            sum(part.tensors for part in parts),
            sum(part.nbytes for part in parts),
            sum(part.source_bytes for part in parts),
            sum(part.stored_bytes for part in parts),
            0.0,
            files + carried,
            [row for part in parts for row in part.plan or ()] if self.options.dry_run else None,
        )


def _opened(component: Component, load: Load, carried: Carried, models: int) -> Checkpoint | None:
    """Weights that do not parse are carried as they are, unless they are what was asked for."""
    try:
        return component.open(load(component))
    except (FormatError, CorruptError) as error:
        if models == 1 or (component.is_main and component.is_certain):
            raise
        warn(f"{component.path!r} is left as it is, since it cannot be read: {error}")
        carried.add(component)
        return None
