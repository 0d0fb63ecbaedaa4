"""What the mount shows. It is fixed at the start, and each file stays open until the end."""

import json
import os
import posixpath
import stat
from collections import defaultdict
from contextlib import ExitStack, closing
from typing import NamedTuple

from hptio.checkpoint.tree import is_flat
from hptio.errors import HptioError, warn
from hptio.folders.components import Component, find_components
from hptio.folders.names import parse
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import CommonOptions, LoadOptions
from hptio.folders.packed import original_name
from hptio.folders.shards import read_json
from hptio.formats.common.content import Content
from hptio.formats.registry import HPT, SAFETENSORS
from hptio.formats.safetensors.writer import as_source
from hptio.packing.bases import Bases
from hptio.packing.links import relinked
from hptio.packing.originals import find_packed
from hptio.packing.tree import FileTree
from hptio.storage.source import BytesSource, Source, open_path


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
    """Paths are relative, and the top is the empty one."""

    def __init__(self, src: str, options: CommonOptions, stack: ExitStack) -> None:
        self._tree = tree = FileTree.at(src, to_copy=True)
        self._options, self._stack, self._bases = options, stack, Bases(tree, options)
        self.entries = {path: self._entry(path, None) for path in tree.folders or [""]}
        packed, damaged, _ = find_packed(tree, options, stack)
        taken = {*tree.files, *tree.folders, *tree.links}
        # An original beside its packed form is as new, or newer.
        shown = {path for path in [*packed, *damaged] if original_name(path) not in taken}
        for path in shown:
            if found := packed.get(path):
                original, envelope = found.envelope.original, found.envelope
                entry = Entry(stat.S_IFREG | envelope.mode, envelope.mtime, original.size, original)
            else:
                warn(f"reading {original_name(path)} will fail: {damaged[path]}")
                entry = self._entry(path, damaged[path])
            self.entries[original_name(path)] = entry
        converted = self._add_models(src, taken - tree.links.keys() - shown, taken)
        for path in set(tree.files) - shown - converted:
            source = stack.enter_context(closing(open_path(tree.path(path))))
            self.entries[path] = self._entry(path, source)
        links = relinked(tree, shown, original_name, resuming=False)
        links |= relinked(tree, converted, _as_safetensors, resuming=False)
        for path, link in tree.links.items():
            path, (text, _) = links.get(path, (path, link))
            self.entries.setdefault(path, Entry(stat.S_IFLNK | 0o777, 0, len(text), text))
        self.children: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self.entries.keys() - {""}):
            self.children[posixpath.dirname(path)].append(posixpath.basename(path))

    def _entry(self, path: str, content: Source | HptioError | None) -> Entry:
        status = os.stat(self._tree.path(path) or ".")
        size = content.size if isinstance(content, Source) else status.st_size
        return Entry(status.st_mode, status.st_mtime_ns, size, content)

    def _add_models(self, src: str, plain: set[str], taken: set[str]) -> set[str]:
        """Shows as safetensors the models that were saved as .hpt. Returns their files."""
        models = find_components(src, None).components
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
            with closing(open_path(self._tree.path(path))) as source:
                index = read_json(source)
            index.pop("trailers", None)
            shards = index["weight_map"]
            index["weight_map"] = {name: _as_safetensors(shards[name]) for name in shards}
            files[path] = BytesSource(json.dumps(index, indent=2).encode())
        return files
