"""A checkpoint on its way: small files in a hidden folder, and tensors in memory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.reading import read_all
from hptio.compress import Compress
from hptio.folders.index import ShardIndex
from hptio.folders.names import ModelName, parse
from hptio.folders.options import SaveOptions
from hptio.folders.packed import packed_name
from hptio.formats.common.raw import RawTensor
from hptio.formats.registry import SAFETENSORS
from hptio.integrations.pending import Pending
from hptio.integrations.pretrained.saving import stock_file, tensor_of
from hptio.integrations.pretrained.stand_ins import SERIALIZE_FILE
from hptio.integrations.transformers import folders
from hptio.integrations.transformers.frozen import INDEX, Shard, with_frozen_apart
from hptio.packing.saving import packed_folder
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.folder import LocalFolder
from hptio.storage.publish.folder import staged
from hptio.storage.source import BytesSource
from hptio.training.background import save_async


def _copies(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    with Workers(None) as workers:
        data = read_all(list(tensors.values()), workers)
    return {
        name: RawTensor(BytesSource(data[old]), 0, old.dtype, old.shape, old.nbytes)
        for name, old in tensors.items()
    }


class Draft:
    def __init__(
        self, dest: Path, compress: Compress | str | None, base: Any, untrained: dict[str, str]
    ) -> None:
        """`untrained` has the tensors that may get shards of their own, each with its kind."""
        self._dest, self._compress, self._base, self._untrained = dest, compress, base, untrained
        self._cleanup = ExitStack()
        dest.parent.mkdir(parents=True, exist_ok=True)
        #: Stands for the run's folder, and `folder` for the checkpoint's in it.
        self.run = Path(self._cleanup.enter_context(staged(str(dest.parent), durable=True)))
        self.folder, self._new = self.run / dest.name, self.run / "new"
        self._weights: dict[str, Shard] = {}

    def _serialize_file(self, tensor_dict: Any, filename: Any, metadata: Any = None) -> None:
        tensors = _copies({name: tensor_of(spec) for name, spec in tensor_dict.items()})
        self._weights[platform.slashed(os.path.relpath(filename, self.folder))] = Shard(
            tensors, metadata
        )

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Meanwhile, what safetensors would write to the folder is copied instead."""
        with ExitStack() as on_failure:
            on_failure.push(self._cleanup)
            with SERIALIZE_FILE.serving(str(self.folder), self._serialize_file):
                yield
            on_failure.pop_all()

    def publish(
        self, states: dict[str, Any], pending: Pending, limit: int | None, best: str | None
    ) -> None:
        """Copy the states, by the stems of their files, and leave the rest to the background."""

        def finish() -> None:
            self._commit()
            folders.rotate(self._dest, limit, best, self._base)

        try:
            self._new.mkdir()
            for stem, state in states.items():
                pending.add(save_async(state, self._new / f"{stem}.hpt", compress=self._compress))
        except BaseException:
            pending.then(lambda: None, self._cleanup)
            raise
        pending.then(finish, self._cleanup)

    def _set_frozen_apart(self, mode: int) -> None:
        """Cut the model anew, and write its index. PEFT reads no shards, so adapters stay whole."""
        model, previous = ModelName(), folders.before(self._dest)
        own = [name for name in self._weights if (file := parse(name)) and file.model == model]
        stock = [self._weights[name] for name in own]
        if not (shards := with_frozen_apart(stock, self._untrained, previous, self.run, mode)):
            return
        files = {model.shard(SAFETENSORS, n, len(shards)): s for n, s in enumerate(shards, 1)}
        self._weights = {name: s for name, s in self._weights.items() if name not in own} | files
        weight_map = {key: name for name, shard in files.items() for key in shard.tensors}
        size = sum(tensor.nbytes for shard in shards for tensor in shard.tensors.values())
        index = ShardIndex(dict(sorted(weight_map.items())), {}, {"metadata": {"total_size": size}})
        (self.folder / INDEX).write_bytes(index.encode())

    def _commit(self) -> None:
        """A folder that exists keeps the files that are no part of a checkpoint."""
        mode = self._new.stat().st_mode & 0o666
        self._set_frozen_apart(mode)
        options = SaveOptions(compress=self._compress, base=self._base)
        with packed_folder(LocalFolder(str(self._dest)), options, any_format=True) as packed:
            for name in list(self._weights):
                tensors, metadata, link = self._weights.pop(name)
                if link:
                    packed.change.add_entry(packed_name(name), link[0].rename)
                    packed.change.digests[packed_name(name)] = link[1]
                else:
                    packed.pack(name, stock_file(tensors, metadata, name), SAFETENSORS, mode)
            for state in self._new.iterdir():
                packed.change.add_entry(state.name, state.rename)
            packed.add_tree(str(self.folder))
            for path in folders.stale_states(self._dest):
                packed.change.remove(path)
