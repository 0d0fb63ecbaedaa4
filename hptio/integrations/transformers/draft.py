"""A checkpoint on its way: small files in a hidden folder, and tensors in memory."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.reading import read_all
from hptio.compress import Compress
from hptio.folders.options import SaveOptions
from hptio.formats.common.raw import RawTensor
from hptio.formats.registry import SAFETENSORS
from hptio.integrations.pending import Pending
from hptio.integrations.pretrained.saving import stock_file, tensor_of
from hptio.integrations.pretrained.stand_ins import SERIALIZE_FILE
from hptio.integrations.transformers import folders
from hptio.packing.saving import packed_folder
from hptio.runtime.workers import Workers
from hptio.storage.folder import LocalFolder
from hptio.storage.publish.folder import staged
from hptio.storage.source import BytesSource, Source
from hptio.training.background import save_async


def _copies(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    with Workers(None) as workers:
        data = read_all(list(tensors.values()), workers)
    return {
        name: RawTensor(BytesSource(data[old]), 0, old.dtype, old.shape, old.nbytes)
        for name, old in tensors.items()
    }


class Draft:
    def __init__(self, dest: Path, compress: Compress | str | None) -> None:
        self._dest, self._compress = dest, compress
        self._cleanup = ExitStack()
        dest.parent.mkdir(parents=True, exist_ok=True)
        #: Stands for the run's folder, and `folder` for the checkpoint's in it.
        self.run = Path(self._cleanup.enter_context(staged(str(dest.parent), durable=True)))
        self.folder, self._new = self.run / dest.name, self.run / "new"
        self._weights: dict[str, Source] = {}

    def _serialize_file(self, tensor_dict: Any, filename: Any, metadata: Any = None) -> None:
        tensors = _copies({name: tensor_of(spec) for name, spec in tensor_dict.items()})
        name = os.path.relpath(filename, self.folder)
        self._weights[name] = stock_file(tensors, metadata, name)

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
            folders.rotate(self._dest, limit, best)

        try:
            self._new.mkdir()
            for stem, state in states.items():
                pending.add(save_async(state, self._new / f"{stem}.hpt", compress=self._compress))
        except BaseException:
            pending.then(lambda: None, self._cleanup)
            raise
        pending.then(finish, self._cleanup)

    def _commit(self) -> None:
        """A folder that exists keeps the files that are no part of a checkpoint."""
        mode = self._new.stat().st_mode & 0o666
        options = SaveOptions(compress=self._compress)
        with packed_folder(LocalFolder(str(self._dest)), options, any_format=True) as packed:
            for name in list(self._weights):
                packed.pack(name, self._weights.pop(name), SAFETENSORS, mode)
            for state in self._new.iterdir():
                packed.change.add_entry(state.name, state.rename)
            packed.add_tree(str(self.folder))
            for path in folders.stale_states(self._dest):
                packed.change.remove(path)
