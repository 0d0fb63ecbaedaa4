"""A folder whose files are packed as they are made, so that no original reaches the disk."""

import os
import posixpath
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from hptio.errors import warn
from hptio.folders.bases import linked_base
from hptio.folders.index import ShardIndex
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.manifest import Digest
from hptio.folders.names import ModelName, parse
from hptio.folders.options import SaveOptions
from hptio.folders.packed import packed_name
from hptio.folders.transaction import Transaction
from hptio.formats.packing import Packing, packable_format
from hptio.formats.registry import HPT, Format
from hptio.packing.originals import write_packed
from hptio.runtime.workers import Workers
from hptio.schema.bases import as_base
from hptio.storage.digests import sha256_of
from hptio.storage.folder import WritableFolder
from hptio.storage.listing import scan
from hptio.storage.source import BytesSource, Source, open_path


class PackedFolder:
    def __init__(self, change: Transaction, options: SaveOptions) -> None:
        self.change, self._options = change, options
        self._settings = HPT.outermost(options.compress).settings
        base = as_base(options.base)
        self._bases = None if base is None else take_inventory(base, options.storage_options)
        #: For each packed file, whether it is a delta.
        self.deltas: list[bool] = []

    def pack(self, path: str, source: Source, format: Format, mode: int) -> None:
        """`source` is what would have been written to `path`."""
        (inside, name), change = posixpath.split(path), self.change
        file, new = parse(name), posixpath.join(inside, packed_name(change.shard_name(name)))
        model = Component(path, path, file.model if file else ModelName(name), is_main=not inside)
        with ExitStack() as stack:
            workers, base = stack.enter_context(Workers(self._options.threads)), None
            if self._bases and (over := self._bases.src_for(model)) is not None:
                home, options = change.folder.at(inside), self._options.storage_options
                change.add_base(
                    [new], base := stack.enter_context(linked_base(over, home, options))
                )
            change.check([new])
            with change.new_file(new) as sink:
                packing, now = Packing.of(source, format), time.time_ns()
                digest, needed = write_packed(
                    packing, sink, workers, self._settings, mode, now, bases=[base] if base else []
                )
        change.digests[new] = digest
        self.deltas.append(bool(needed))

    def add_tree(self, root: str) -> None:
        """The rest of the content, from a local folder. Any weights there are packed too."""
        tree, change = scan(root, lambda link, is_inside: True), self.change
        for path in tree.folders:
            change.add_folder(path)
        for path in tree.files:
            with closing(open_path(tree.path(path))) as source:
                file = parse(posixpath.basename(path))
                if file and file.is_model and (format := packable_format(source)):
                    self.pack(path, source, format, os.stat(source.name).st_mode & 0o777)
                    continue
                if file and file.kind == "index":
                    index = ShardIndex.read(source)
                    if (renamed := index.renamed(change.shard_name)) != index:
                        source = BytesSource(renamed.encode())
                with change.new_file(path) as sink:
                    change.digests[path] = Digest(sha256_of(source, sink.write))


@contextmanager
def packed_folder(
    folder: WritableFolder, options: SaveOptions, any_format: bool = False
) -> Iterator[PackedFolder]:
    """On a clean exit, each new model replaces the earlier weights of its name, packed or not."""
    with Transaction(
        folder, durable=options.durable, any_format=any_format, writes_manifests=True
    ) as change:
        yield (packed := PackedFolder(change, options))
        if options.base is not None and packed.deltas and not any(packed.deltas):
            warn("no file gains from a counterpart in the base, so all are whole")
