"""Saves a checkpoint of transformers' trainer: staged in a hidden folder, then committed.

Frozen weights go into shards of their own, so that a checkpoint can hard-link those of the one
before. What the model says is frozen only decides the shards: a file is compared before it is
linked.
"""

import os
import stat
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from hptio.checkpoint import StoredTensor
from hptio.checkpoint.ranges import read_all
from hptio.checkpoint.scan import all_same_bits
from hptio.compress import Compress
from hptio.errors import HptioError
from hptio.folders.index import ShardIndex
from hptio.folders.names import ModelName, parse_name
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions, SaveOptions
from hptio.folders.packed import Digest, packed_name
from hptio.formats.common.raw import RawTensor
from hptio.formats.registry import SAFETENSORS
from hptio.integrations.pretrained.intercept import SERIALIZE_FILE
from hptio.integrations.pretrained.saving import tensor_from_spec, virtual_safetensors
from hptio.integrations.transformers import folders
from hptio.packing.saving import packed_folder
from hptio.runtime.workers import Workers
from hptio.storage import platform
from hptio.storage.folder import LocalFolder
from hptio.storage.publish.folder import staging_folder
from hptio.storage.source import BytesSource
from hptio.training.background import BackgroundJobs, save_async

_INDEX = ModelName().index_file(SAFETENSORS)
# With less than this share of frozen bytes, the files stay as the stock class cuts them.
_MIN_FROZEN_SHARE = 0.01


class _ShardContent(NamedTuple):
    """What one safetensors file holds."""

    tensors: dict[str, StoredTensor]
    metadata: dict[str, str] | None
    #: A hard link to a packed file that holds just that, and its digest.
    link: tuple[Path, Digest] | None = None


def untrained_tensors(model: Any, optimizer: Any) -> dict[str, str]:
    """Give "frozen" or "buffer" for each tensor that is not trained, by its saved name."""
    groups = optimizer.param_groups if optimizer else ()
    trained = {id(each) for group in groups for each in group["params"] if each.requires_grad}
    parameters = set(map(id, model.parameters()))
    kinds: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in trained and hasattr(tensor, "detach"):
            kinds["frozen" if id(tensor) in parameters else "buffer"][name] = tensor
    found = {name: kind for kind, tensors in kinds.items() for name in tensors}
    if isinstance(model, transformers.PreTrainedModel):
        # Saving renames and splits some weights. A wrong guess costs only disk space.
        for kind, tensors in kinds.items():
            with suppress(Exception):
                empty = {name: tensor.detach().to("meta") for name, tensor in tensors.items()}
                saved = transformers.core_model_loading.revert_weight_conversion(model, empty)
                found |= dict.fromkeys(saved, kind)
    return found


def _link_shards(previous: Path, into: Path, mode: int) -> Iterator[Path]:
    """Hard-link a checkpoint's shards into a folder, so that what is compared stays the same."""
    folder = LocalFolder(str(previous))
    if not folder.has(_INDEX):
        return
    for number, name in enumerate(ShardIndex.at(folder, _INDEX).shards):
        with suppress(OSError):
            path, link = previous / packed_name(name), into / f"linked-{number}.hpt"
            # Links share their permissions, and one that the user has changed is theirs.
            if os.lstat(path).st_mode == stat.S_IFREG | mode:
                platform.link(path, link)
                yield link


def _is_equal(ours: StoredTensor, theirs: StoredTensor) -> bool:
    with suppress(OSError, HptioError):
        return all_same_bits([(ours, theirs)])
    return False


def _reshard_frozen(
    shards: list[_ShardContent], kinds: dict[str, str], previous: Path | None, work: Path, mode: int
) -> list[_ShardContent] | None:
    """Give frozen weights their own shards, or None if too little is frozen.

    A shard that `previous` has already is linked from there, by way of the folder `work`.
    """
    tensors = {name: tensor for shard in shards for name, tensor in shard.tensors.items()}
    untrained = {name: tensor for name, tensor in tensors.items() if name in kinds}
    total = sum(tensor.nbytes for tensor in tensors.values())
    if sum(tensor.nbytes for tensor in untrained.values()) <= _MIN_FROZEN_SHARE * total:
        return None
    linked, unchanged, metadata = [], set[str](), shards[0].metadata
    for link in _link_shards(previous, work, mode) if previous else ():
        with suppress(OSError, HptioError), open_checkpoint(link, LoadOptions()) as old:
            if not old.envelope or old.dependencies.links or old.dependencies.base_files:
                continue
            same = {n for n in old if n in untrained and _is_equal(untrained[n], old[n])}
            same -= unchanged
            unchanged |= same
            if same and len(same) == len(old) and old.metadata == (metadata or {}):
                digest = Digest(old.envelope.sha256.hex(), is_packed=True)
                # This read checks the stored header, whose damage a link would inherit.
                old.envelope.original.read(0, old.envelope.original.ranges[0].size)
                taken = {name: tensors.pop(name) for name in old}
                linked.append(_ShardContent(taken, metadata, (link, digest)))
    # An untrained tensor that has changed may do so again, so it is kept from the unchanged ones.
    groups: dict[Hashable, _ShardContent] = {}
    for number, shard in enumerate(shards):
        for name in filter(tensors.__contains__, shard.tensors):
            key = number, kinds.get(name), name in unchanged
            groups.setdefault(key, _ShardContent({}, metadata)).tensors[name] = tensors[name]
    return [*linked, *groups.values()]


def _copy_tensors(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    with Workers(None) as workers:
        data = read_all(list(tensors.values()), workers)
    return {
        name: RawTensor(BytesSource(data[old]), 0, old.dtype, old.shape, old.nbytes)
        for name, old in tensors.items()
    }


class StagedCheckpoint:
    """A checkpoint before its commit: small files in a hidden folder, and tensors in memory."""

    def __init__(
        self, dest: Path, compress: Compress | str | None, base: Any, untrained: dict[str, str]
    ) -> None:
        """`untrained` is what `untrained_tensors` gave."""
        self._dest, self._compress, self._base, self._untrained = dest, compress, base, untrained
        self._cleanup = ExitStack()
        dest.parent.mkdir(parents=True, exist_ok=True)
        #: What the stock class takes for the run's folder, and for the checkpoint's in it.
        self.run = Path(self._cleanup.enter_context(staging_folder(str(dest.parent), durable=True)))
        self.folder, self._states_folder = self.run / dest.name, self.run / "new"
        self._weights: dict[str, _ShardContent] = {}

    def _serialize_file(self, tensor_dict: Any, filename: Any, metadata: Any = None) -> None:
        """Stand in for safetensors' `serialize_file`, and keep a copy of the tensors."""
        tensors = {name: tensor_from_spec(spec) for name, spec in tensor_dict.items()}
        name = platform.slashed(os.path.relpath(filename, self.folder))
        self._weights[name] = _ShardContent(_copy_tensors(tensors), metadata)

    @contextmanager
    def capture_weights(self) -> Iterator[None]:
        """Copy to memory what safetensors would write to the folder, within this context."""
        with ExitStack() as on_failure:
            on_failure.push(self._cleanup)
            with SERIALIZE_FILE.redirect(str(self.folder), self._serialize_file):
                yield
            on_failure.pop_all()

    def publish(
        self, states: dict[str, Any], jobs: BackgroundJobs, limit: int | None, best: str | None
    ) -> None:
        """Copy the states, given by the stems of their files, and commit in the background."""

        def finish() -> None:
            self._commit()
            folders.rotate(self._dest, limit, best, self._base)

        try:
            self._states_folder.mkdir()
            for stem, state in states.items():
                path = self._states_folder / f"{stem}.hpt"
                jobs.add(save_async(state, path, compress=self._compress))
        except BaseException:
            jobs.then(lambda: None, self._cleanup)
            raise
        jobs.then(finish, self._cleanup)

    def _separate_frozen(self, mode: int) -> None:
        """Reshard the model, and write its index. PEFT reads no shards, so adapters stay whole."""
        model, previous = ModelName(), folders.previous_checkpoint(self._dest)
        own = [name for name in self._weights if (file := parse_name(name)) and file.model == model]
        stock = [self._weights[name] for name in own]
        if not (shards := _reshard_frozen(stock, self._untrained, previous, self.run, mode)):
            return
        files = {model.shard(SAFETENSORS, n, len(shards)): s for n, s in enumerate(shards, 1)}
        self._weights = {name: s for name, s in self._weights.items() if name not in own} | files
        weight_map = {key: name for name, shard in files.items() for key in shard.tensors}
        size = sum(tensor.nbytes for shard in shards for tensor in shard.tensors.values())
        index = ShardIndex(dict(sorted(weight_map.items())), {}, {"metadata": {"total_size": size}})
        (self.folder / _INDEX).write_bytes(index.encode())

    def _commit(self) -> None:
        """Write the weights, and move all files to the destination, which keeps unrelated ones."""
        mode = self._states_folder.stat().st_mode & 0o666
        self._separate_frozen(mode)
        options = SaveOptions(compress=self._compress, base=self._base)
        with packed_folder(LocalFolder(str(self._dest)), options, any_format=True) as packed:
            for name in list(self._weights):
                tensors, metadata, link = self._weights.pop(name)
                if link:
                    packed.change.add_entry(packed_name(name), link[0].rename)
                    packed.change.digests[packed_name(name)] = link[1]
                else:
                    file = virtual_safetensors(tensors, metadata, name)
                    packed.pack(name, file, SAFETENSORS, mode)
            for state in self._states_folder.iterdir():
                packed.change.add_entry(state.name, state.rename)
            packed.add_tree(str(self.folder))
            for path in folders.stale_files(self._dest):
                packed.change.remove(path)
