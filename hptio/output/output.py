"""Writes each model of a tree through a command's transform, and copies the other files along."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypedDict

from hptio.checkpoint import Checkpoint, StoredTensor
from hptio.checkpoint.tree import Node, dotted, leaves, tensors_of
from hptio.compress import Compress
from hptio.compress.settings import Settings
from hptio.errors import Allow, CorruptError, FormatError, warn
from hptio.folders.config import ConfigEdits
from hptio.folders.destination import Destination
from hptio.folders.inventory import Component, Inventory, take_inventory
from hptio.folders.options import LoadOptions, SaveOptions
from hptio.folders.plan import ExistingFiles
from hptio.folders.writing import dry_run, write
from hptio.formats.common.writing import Content, validate_metadata
from hptio.formats.registry import HPT, SAFETENSORS, SUFFIXES, TORCH_TAR
from hptio.output.losses import refuse_missing_data, refuse_other_weights
from hptio.output.patterns import ByGlob, CompressionRules, checking_patterns, require_match
from hptio.output.sidecars import SidecarFiles, access_limits
from hptio.schema.sources import as_base
from hptio.storage import platform
from hptio.storage.access import access_if_any, version_of
from hptio.storage.folder import LocalFolder, Src, StorageOptions
from hptio.storage.locating import folder_at, is_same_file, relative_path
from hptio.storage.publish.file import Dest
from hptio.storage.publish.locks import folder_lock
from hptio.storage.stored import real_path
from hptio.storage.urls import as_path, is_url

#: Gives the options with which to open a component.
OptionsFor: TypeAlias = Callable[[Component], LoadOptions]
#: Opens a further input, which stays open until the model is written.
OpenInput: TypeAlias = Callable[[Component], Checkpoint]
#: Gives the tree to write for a component and its open checkpoint.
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
    """The options of `save`, and those that only commands have."""

    level: ByGlob[int] = None
    endian: ByGlob[str] = None
    remove_metadata: Sequence[str] = ()
    force: bool = False
    dry_run: bool = False


class OutputKeywords(TypedDict, total=False):
    """The types of the `**options` that become `OutputOptions`."""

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
    from hptio.storage.remote import backend_at

    store, path = backend_at(path, storage_options)
    return store.kind(path) is not None


def destination_like_source(dest: Dest, src: Src, storage_options: StorageOptions) -> Dest:
    """Mark a new `dest` as a folder if `src` is one, unless it is named like a file."""
    if not isinstance(dest, str | os.PathLike):
        return dest
    path = as_path(dest)
    if path.lower().endswith(SUFFIXES + TORCH_TAR) or path.startswith("hf://"):
        return dest
    is_new_folder = folder_at(src, storage_options) and not _exists(path, storage_options)
    return platform.join(path, "") if is_new_folder else dest


class _Inputs:
    """The open checkpoints that one model is made from. Its destination protects them."""

    def __init__(self, options_for: OptionsFor, dest: Destination) -> None:
        self._options_for, self._dest, self._stack = options_for, dest, ExitStack()
        self.sources: list[Checkpoint] = []

    def open(self, component: Component) -> Checkpoint:
        source = self._stack.enter_context(component.open(self._options_for(component)))
        self._dest.keep_source(source, is_update=bool(component.path))
        self.sources.append(source)
        files = [file.name for file in source.dependencies.files if not is_url(file.name)]
        self._dest.limits += filter(None, map(access_if_any, files))
        return source

    def open_model(self, component: Component, is_only_model: bool) -> Checkpoint | None:
        """Open a model, or give None if it does not parse and may be copied as it is."""
        try:
            return self.open(component)
        except (FormatError, CorruptError) as error:
            if is_only_model or (component.is_main and component.is_certain):
                raise
            if component.is_certain and not self._options_for(component).salvage:
                remedy = "Move it away, or give `convert` --skip-damaged to copy it as it is"
                raise type(error)(f"{error}. {remedy}") from error
            warn(f"{component.path!r} is left as it is, since it cannot be read: {error}")
            return None

    def close(self) -> None:
        self._stack.close()


def _keep_source_beside_result(dest: Destination, is_changed: bool, is_in_place: bool) -> None:
    """Handle a model that is converted to another format in its own folder, where it stays.

    Raises if loaders would then take the source for weights that have changed.
    """
    if not (dest.kept_entry_files and dest.folder):
        return
    folder = dest.folder.name
    # Other loaders know no .hpt, and in place they get the new config.
    hides_source = dest.format is SAFETENSORS or (dest.format is HPT and not is_in_place)
    for source in dest.kept_entry_files:
        if is_changed and (source.is_preferred or not hides_source):
            raise FormatError(
                f"the source {source.name!r} would stay in {folder}, and loaders would take it for "
                "the changed weights; write to another folder, or replace it by giving the folder "
                "and its own format"
            )
        if source.is_preferred:
            warn(
                f"the source {source.name!r} stays in {folder}, and a load of the folder reads "
                "both until one is removed. To keep only a smaller form, use hptio pack"
            )
    if not is_changed:  # Its other formats stay too.
        files = ExistingFiles(dest.folder).models[dest.model]
        dest.kept |= {file.name for file in files if file.suffix not in dest.format.suffixes}


def _keep_as_delta(content: Content, source: Checkpoint, dest: Destination) -> Content:
    """If a delta is replaced by the same tensors, give them its base and its settings again."""
    dependencies, home = source.dependencies, dest.home
    if not (dependencies.links and content.root is source.root and dest.format is HPT and home):
        return content
    if dest.folder is None:
        is_replaced = is_same_file(home, dest.name, dependencies.files[0])
    else:
        is_same_folder = bool(source.folder and relative_path(home, source.folder) == ".")
        is_replaced = is_same_folder and not dest.kept
    if not is_replaced:
        return content
    metas = {tensor: tensor.meta for tensor in tensors_of(content.root)}
    settings = {t: Settings(meta.algo, meta.level, meta.endian) for t, meta in metas.items()}
    return replace(content, base=dependencies.links[0], settings=settings)


def _plan(content: Content, component: Component) -> list[dict[str, Any]]:
    """The rows of `Written.plan` for one model."""
    return [
        {"name": component.label(dotted(path))}
        | {"dtype": leaf.dtype, "shape": leaf.shape, "nbytes": leaf.nbytes}
        | content.settings.get(leaf, content.default)._asdict()
        for path, leaf in leaves(content.root)
        if isinstance(leaf, StoredTensor)
    ]


class Output:
    """The destination of a command. Make it first, so that a wrong option fails at once."""

    def __init__(self, dest: Dest, options: OutputOptions) -> None:
        self._started, self.options = time.perf_counter(), options
        self._destination = Destination(dest, options, replace=options.force)
        #: None if the destination is a single file.
        self.folder = self._destination.folder
        self._rules = CompressionRules(
            self._destination.format, options.compress, options.level, options.endian
        )
        self._metadata = validate_metadata(options.metadata)
        self._edits_metadata = bool(self._metadata or options.remove_metadata)
        #: By path in the destination: content to write instead of a copied file's, or besides.
        self.replacements: dict[str, bytes] = {}
        self.configs = ConfigEdits()
        #: The number of each name's shard, where they are to be cut as another model's are.
        self.shards: Mapping[str, int] | None = None
        self._change = self._destination.transaction(any_format=True)
        if self._change and self.folder is None:
            self._change.check([self._destination.name])

    def locked(self) -> AbstractContextManager[None]:
        """Lock an existing local folder against other commands, since sources may lie in it."""
        exists = isinstance(self.folder, LocalFolder) and os.path.isdir(self.folder.name)
        if self.folder is None or not exists or self.options.dry_run:
            return nullcontext()
        return folder_lock(self.folder.name)

    def models_of(self, tree: Inventory) -> list[Component]:
        """The models of a tree that are written. A single file takes only the folder's own."""
        return tree.models if self.folder else [tree.main]

    def update_config(
        self, component: Component, source: Checkpoint, dequantised: Checkpoint | None, dtype: Any
    ) -> None:
        """Make the config and the metadata fit a source that is dequantised, or cast to `dtype`."""
        if dequantised is not None:
            source.metadata = dequantised.metadata
        if self.folder is not None:
            self.configs.follow(component.inside, source, dtype, dequantised is not None)

    def write(
        self, tree: Inventory, options_for: OptionsFor, transform: Transform, progress_label: str
    ) -> Written:
        """Write what `transform` makes of each model, copy the tree's other files, and commit."""
        folder, options, change = self.folder, self.options, self._change
        sidecars = SidecarFiles(tree, folder)
        if folder is None:
            refuse_other_weights(tree, options.allow)
        destinations = self._destinations(tree, sidecars)
        parts = []
        with ExitStack() as stack:
            if change:
                stack.enter_context(change)
                if folder and not options.dry_run:
                    change.depends_on(tree.versions)
            stack.enter_context(checking_patterns(options.allow, defer=len(destinations) > 1))
            for component, dest in destinations.items():
                with closing(_Inputs(options_for, dest)) as inputs:
                    source = inputs.open_model(component, is_only_model=len(destinations) == 1)
                    if source is None:
                        sidecars.add_weights(component)
                        continue
                    self._guard_replaced_source(source, dest)
                    root = transform(component, source, inputs.open)
                    refuse_missing_data(root, inputs.sources)
                    sidecars.add_configs_beside(source)
                    is_changed = root is not source.root or self._edits_metadata
                    _keep_source_beside_result(dest, is_changed, sidecars.is_in_place)
                    parts.append(self._write_model(component, root, source, dest, progress_label))
            if not parts:
                name = tree.folder.name if tree.folder else "the source"
                raise FormatError(f"none of the weights in {name} can be read")
            files = [path for part in parts for path in part.files]
            self.replacements = sidecars.apply_config_edits(self.configs) | self.replacements
            sidecars.refuse_clashes(files)
            if change and folder:
                change.check(sidecars.paths(self.replacements), sidecars.stale)
                if not options.dry_run:
                    with options.workers("Copying") as workers:
                        sidecars.copy(change, self.replacements, workers)
        return Written(
            sum(part.tensors for part in parts),
            sum(part.nbytes for part in parts),
            sum(part.source_bytes for part in parts),
            sum(part.stored_bytes for part in parts),
            time.perf_counter() - self._started,
            files + sidecars.paths(self.replacements),
            [row for part in parts for row in part.plan or ()] if options.dry_run else None,
        )

    def _destinations(
        self, tree: Inventory, sidecars: SidecarFiles
    ) -> dict[Component, Destination]:
        """Where each model goes. Raises early if a file is in the way."""
        base, destinations = as_base(self.options.base), {}
        bases = None if base is None else take_inventory(base, self.options.storage_options)
        for model in self.models_of(tree):
            base = bases.src_for(model) if bases else None
            dest = destinations[model] = self._destination.for_model(model.name, model.inside, base)
            dest.limits += access_limits(tree.folder, model.inside)
            if sidecars.is_in_place:
                dest.kept |= sidecars.weights[model.inside]
        # In place, which of a folder's weights are the source, and so stay, shows once it is open.
        if self._change and self.folder and tree.folder and not sidecars.is_in_place:
            paths = [dest.path(dest.whole_name) for dest in destinations.values()]
            self._change.check([*paths, *sidecars.paths({})])
        return destinations

    def _guard_replaced_source(self, source: Checkpoint, dest: Destination) -> None:
        """Make the conversion of a file in place fail if a save replaces that file meanwhile."""
        if self._change and self.folder is None and isinstance(dest.home, LocalFolder):
            path = platform.join(dest.home.name, dest.name)
            if real_path(path) == real_path(source.name):
                is_read = any(
                    is_same_file(dest.home, dest.name, f) for f in source.dependencies.files
                )
                self._change.depends_on({path: version_of(path) if is_read else None})

    def _content(self, root: Node, source: Checkpoint, dest: Destination) -> Content:
        """The tree with its metadata and its compression settings."""
        options, metadata = self.options, dict(source.metadata)
        for key in options.remove_metadata:
            require_match(metadata.pop(key, None) is not None, f"there is no metadata key {key!r}")
        # The old header would keep what was removed.
        header = source.safetensors_header if metadata == source.metadata else None
        content = Content(
            root,
            metadata | self._metadata,
            self._rules.default,
            self._rules.settings(root),
            header,
            allow=options.allow,
            shards=self.shards,
        )
        encoding = (options.base, options.compress, options.level, options.endian)
        if self._edits_metadata and all(option in (None, {}) for option in encoding):
            return _keep_as_delta(content, source, dest)
        return content

    def _write_model(
        self, component: Component, root: Node, source: Checkpoint, dest: Destination, label: str
    ) -> Written:
        content = self._content(root, source, dest)
        if self.options.dry_run:
            sizes = dict.fromkeys(dry_run(content, dest, self._change), 0)
        else:
            with self.options.workers(label) as workers:
                sizes = write(content, dest, workers, self._change)
        tensors = tensors_of(root)
        return Written(
            len(tensors),
            sum(tensor.nbytes for tensor in tensors),
            source.stored_bytes,
            sum(sizes.values()),
            0.0,
            [dest.path(name) for name in sizes],
            _plan(content, component) if self.options.dry_run else None,
        )
