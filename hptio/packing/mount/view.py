"""What the mount shows. It is fixed at the start, and each file stays open until the end."""

import errno
import os
import posixpath
import stat
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from typing import NamedTuple

from hptio.checkpoint.tree import is_flat
from hptio.errors import CorruptError, HptioError, warn
from hptio.folders.choosing import check_forms
from hptio.folders.index import ShardIndex
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.names import is_config, parse, unpacked
from hptio.folders.opening import open_checkpoint, read_in
from hptio.folders.options import CommonOptions, LoadOptions
from hptio.folders.packed import original_name, packed_name
from hptio.formats.common.content import Content
from hptio.formats.registry import HPT, SAFETENSORS
from hptio.formats.safetensors.writer import as_source
from hptio.packing.bases import Bases
from hptio.packing.links import relinked
from hptio.packing.origin import LocalOrigin
from hptio.packing.originals import opened_original
from hptio.packing.unpack import original_mode, to_unpack
from hptio.storage.folder import LocalFolder
from hptio.storage.source import BytesSource, Source
from hptio.storage.stored import status_of

_MOST_HELD_BYTES = 1 << 20


class Entry(NamedTuple):
    #: With the bits that say whether it is a file, a folder or a link.
    mode: int
    mtime: int
    size: int
    #: A file's bytes or why they cannot be had, or a link's text.
    content: Source | HptioError | str | None = None


def _as_safetensors(path: str) -> str:
    """Of a file, a shard or an index."""
    folder, name = posixpath.split(path)
    before, suffix, after = name.rpartition(HPT.suffix)
    return posixpath.join(folder, before + SAFETENSORS.suffix + after) if suffix else path


class View:
    """The `Files` of a packed folder."""

    lifetime = 86_400

    def __init__(self, src: str, options: CommonOptions, stack: ExitStack) -> None:
        self._origin = LocalOrigin(src)
        tree, survey = self._origin.list(follows_out=True)
        self._tree = tree
        self._options, self._stack, self._bases = options, stack, Bases(src, tree, options)
        self.entries = {path: self._entry(path, None) for path in tree.folders or [""]}
        taken, lost = {*tree.files, *tree.folders, *tree.links}, survey.lost()
        damaged: dict[str, HptioError] = {
            path: CorruptError(lost[path]) for path in lost if path in taken
        }
        for path, error in survey.damaged.items():
            if not survey.was_copied(path) and (unpacked(path) != path or not tree.folders):
                damaged[path] = error
        shown = {
            path for path in [*to_unpack(survey), *damaged] if original_name(path) not in taken
        }
        for path in shown:
            self.entries[original_name(path)] = self._original(path, damaged.get(path))
        converted = self._add_models(src, taken - tree.links.keys() - shown, taken)
        for path in set(tree.files) - shown - converted:
            self.entries[path] = self._plain(path, has_rival=packed_name(path) in survey.packed)
        links = relinked(
            tree, {path: original_name(path) for path in shown}, original_name, resuming=False
        )
        links |= relinked(
            tree,
            {path: _as_safetensors(path) for path in converted},
            _as_safetensors,
            resuming=False,
        )
        for path, link in tree.links.items():
            path, (_, text, _) = links.get(path, (path, link))
            self.entries.setdefault(path, Entry(stat.S_IFLNK | 0o777, 0, len(text), text))
        self._modes: dict[str, dict[str, int]] = defaultdict(dict)
        for path in sorted(self.entries.keys() - {""}):
            self._modes[posixpath.dirname(path)][posixpath.basename(path)] = self.entries[path].mode

    def entry(self, path: str) -> Entry:
        if path not in self.entries:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return self.entries[path]

    def modes_in(self, path: str) -> dict[str, int]:
        return self._modes.get(path, {})

    def source(self, path: str) -> Source:
        if not isinstance(content := self.entries[path].content, Source):
            raise HptioError(str(content))
        return content

    def open(self, path: str) -> None:
        pass

    def release(self, path: str) -> None:
        pass

    def _original(self, path: str, damage: HptioError | None) -> Entry:
        if damage:
            warn(f"reading {original_name(path)} will fail: {damage}")
            return self._entry(path, damage)
        where, base = self._tree.path(path), self._bases.of(path)
        opened = opened_original(self._origin.locate(path), base, self._options.storage_options)
        envelope = self._stack.enter_context(opened)
        mode = stat.S_IFREG | original_mode(envelope.mode, os.stat(where).st_mode)
        return Entry(mode, envelope.mtime, envelope.original.size, envelope.original)

    def _plain(self, path: str, has_rival: bool) -> Entry:
        home, name = LocalFolder(os.path.dirname(self._tree.path(path))), os.path.basename(path)
        try:
            read = partial(read_in, home, LoadOptions())
            check_forms(home, [(name, packed_name(name))] * has_rival, read)
        except HptioError as error:
            warn(f"reading {path} will fail: {error}")
            return self._entry(path, error)
        source = self._stack.enter_context(closing(home.open(name)))
        # Editors write over a config where it lies, which would change it under its readers.
        if is_config(name) and source.size <= _MOST_HELD_BYTES:
            source = BytesSource(source.read(0, source.size))
        return self._entry(path, source)

    def _entry(self, path: str, content: Source | HptioError | None) -> Entry:
        status = status_of(self._tree.path(path) or ".")
        size = content.size if isinstance(content, Source) else status.st_size
        return Entry(status.st_mode, status.st_mtime_ns, size, content)

    def _add_models(self, src: str, plain: set[str], taken: set[str]) -> set[str]:
        """Shows as safetensors the models that were saved as .hpt. Returns their files."""
        models = take_inventory(src, None).components
        if not self._tree.folders:
            models = [Component(src, name, files=[name]) for name in self._tree.files]
        converted: set[str] = set()
        for model in models:
            head = parse(posixpath.basename(model.path))
            is_free = self.entries.keys().isdisjoint(
                names := set(map(_as_safetensors, model.files))
            )
            is_ours = head and head.suffix == HPT.suffix and plain.issuperset(model.files)
            if head and is_ours and is_free and taken.isdisjoint(names):
                try:
                    files = self._converted(model, is_sought=head.model.is_usual)
                except HptioError as error:
                    warn(f"{model.path} is shown as it is: {error}")
                    continue
                for path, source in files.items():
                    self.entries[_as_safetensors(path)] = self._entry(path, source)
                converted |= files.keys()
        return converted

    def _converted(self, model: Component, is_sought: bool) -> dict[str, Source]:
        base, storage_options = self._bases.of(model.path), self._options.storage_options
        options = LoadOptions(base=base, storage_options=storage_options)
        files: dict[str, Source] = {}
        for path in model.files:
            checkpoint = self._stack.enter_context(open_checkpoint(self._tree.path(path), options))
            if checkpoint.envelope or not (is_sought or is_flat(checkpoint.root)):
                return {}  # Such as a training state, of which safetensors holds only a part.
            if path.endswith(HPT.suffix):
                header = checkpoint.safetensors_header
                content = Content(checkpoint.root, checkpoint.metadata, safetensors_header=header)
                files[path] = as_source(content, checkpoint.name)
                continue
            checkpoint.close()  # It has shown that the shards belong together.
            index = ShardIndex.at(LocalFolder(self._tree.root), path)._replace(trailers={})
            files[path] = BytesSource(index.renamed(_as_safetensors).encode())
        return files
