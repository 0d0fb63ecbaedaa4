"""Writes a new folder in packed form, so that no original reaches the disk."""

import os
import posixpath
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from hptio.errors import warn
from hptio.folders.bases import linked_base
from hptio.folders.index import ShardIndex
from hptio.folders.inventory import Component, take_inventory
from hptio.folders.names import ModelName, parse_name
from hptio.folders.options import SaveOptions
from hptio.folders.packed import Digest, packed_name
from hptio.folders.transaction import Transaction
from hptio.formats.packing import Packing, packable_format
from hptio.formats.registry import HPT, Format
from hptio.packing.originals import write_packed
from hptio.runtime.workers import Workers
from hptio.schema.sources import as_base
from hptio.storage.folder import WritableFolder
from hptio.storage.listing import scan
from hptio.storage.source import BytesSource, Source, open_path, sha256_of


class PackedFolder:
    """Adds files to a transaction, and packs the weights among them on the way."""

    def __init__(self, change: Transaction, options: SaveOptions) -> None:
        self.change, self._options = change, options
        self._settings = HPT.default_compression(options.compress).settings
        base = as_base(options.base)
        self._bases = None if base is None else take_inventory(base, options.storage_options)
        #: For each packed file, whether it is a delta.
        self.are_deltas: list[bool] = []

    def pack(self, path: str, source: Source, format: Format, mode: int) -> None:
        """Write the packed form of the file that `path` would be, whose bytes `source` has."""
        change, options = self.change, self._options
        subfolder, name = posixpath.split(path)
        new_path = posixpath.join(subfolder, packed_name(change.shard_name(name)))
        model_name = file.model if (file := parse_name(name)) else ModelName(name)
        model = Component(path, path, model_name, is_main=not subfolder)
        with Workers(options.threads) as workers, ExitStack() as stack:
            bases = []
            if self._bases and (src := self._bases.src_for(model)) is not None:
                base = linked_base(src, change.folder.at(subfolder), options.storage_options)
                bases.append(stack.enter_context(base))
                change.add_base([new_path], bases[0])
            change.check([new_path])
            with change.new_file(new_path) as sink:
                packing, now = Packing.of(source, format), time.time_ns()
                digest, needed = write_packed(
                    packing, sink, workers, self._settings, mode, now, bases=bases
                )
        change.digests[new_path] = digest
        self.are_deltas.append(bool(needed))

    def add_tree(self, root: str) -> None:
        """Add all that a local folder holds. Any weights there are packed too."""
        tree, change = scan(root, lambda link, is_inside: True), self.change
        for path in tree.folders:
            change.add_folder(path)
        for path in tree.files:
            with closing(open_path(tree.path(path))) as source:
                file = parse_name(posixpath.basename(path))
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
    """Write into a folder. On a clean exit, each new model replaces the earlier one of its name."""
    with Transaction(
        folder, durable=options.durable, any_format=any_format, writes_manifests=True
    ) as change:
        packed = PackedFolder(change, options)
        yield packed
        if options.base is not None and packed.are_deltas and not any(packed.are_deltas):
            warn("no file gains from a counterpart in the base, so all are whole")
