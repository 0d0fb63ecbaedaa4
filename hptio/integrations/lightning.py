"""Lightning's checkpoints as `.hpt`, written in the background."""

import io
import os
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import fsspec
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO

from hptio.api.saving import save
from hptio.checkpoint.tree import Node, Tagged
from hptio.compress import Compress
from hptio.errors import FormatError, SchemaError, format_list, warn
from hptio.folders.opening import open_checkpoint
from hptio.folders.options import LoadOptions, SaveOptions
from hptio.folders.save_queue import absolute_location, wait_for_background
from hptio.folders.transaction import Transaction
from hptio.integrations.resuming import (
    base_to_resume,
    gather_rng_states,
    holds_base,
    restore_rng_states,
)
from hptio.schema import custom
from hptio.schema.builders import TensorBuilder
from hptio.schema.decode import Build, Decoder
from hptio.schema.matching import plan_load
from hptio.schema.records import argument_hint
from hptio.schema.sources import snapshot_base
from hptio.storage import platform
from hptio.storage.folder import LocalFolder, StorageOptions
from hptio.storage.stored import stored_at
from hptio.storage.urls import is_url
from hptio.training.background import BackgroundJobs, start_save

__all__ = ["CheckpointIO", "RandomStates", "load_from_checkpoint"]

T = TypeVar("T")
_Path = str | os.PathLike[str]
#: How a zip file and a pickle start.
_TORCH_MAGIC = (b"PK", b"\x80")
#: Beside hyperparameters that are an OmegaConf config, Lightning keeps that config's class.
_CONFIG_KEYS = {
    each.CHECKPOINT_HYPER_PARAMS_KEY: each.CHECKPOINT_HYPER_PARAMS_TYPE
    for each in (LightningModule, LightningDataModule)
}


def _is_stock(path: _Path) -> bool:
    """Whether a file is one of `torch.save`, which Lightning's own loader can read."""
    wait_for_background(path)
    if os.path.islink(path):
        wait_for_background(platform.resolve(path))
    if stored_at(path) and not os.path.isfile(path):  # Lightning's loader needs the mount.
        return False
    files, inside = fsspec.url_to_fs(os.fspath(path))
    return bool(files.cat_file(inside, 0, 2).startswith(_TORCH_MAGIC))


def _named_classes(node: Node) -> list[str]:
    """List the classes of the records, enums and modules in a tree, which `load` would lose."""
    if isinstance(node, Tagged):
        is_named = node.kind in ("record", "namedtuple", "enum") and not node.container_class
        return [node.tag] if is_named else _named_classes(node.value)
    if hasattr(node, "_metadata"):  # Only a module's state dict has that.
        return ["Module"]
    if not isinstance(node, dict | list | tuple | set | frozenset):
        return []
    children = node.values() if isinstance(node, dict) else node
    return [name for each in children for name in _named_classes(each)]


def _plan_hyperparameters(
    stored: Node, cls: type, given: Container[str], builder: TensorBuilder
) -> dict[str, Build]:
    """Plan the hyperparameters that are instances of the program's classes, by `__init__`."""
    decoder, builds = Decoder(builder), {}
    for name, node in stored.items() if isinstance(stored, dict) else ():
        if name in given or not (classes := _named_classes(node)):
            continue
        if (hint := argument_hint(cls, name)) is None:
            continue
        if hint.origin is Any:
            advice = "annotate that argument with its class, or pass it as a keyword"
            decoder.report((name,), f"holds a {classes[0]!r:.80}; {advice}")
        builds[name] = decoder.plan(node, hint, (name,))
    if decoder.problems:
        heading = f"the hyperparameters do not fit {cls.__name__}.__init__"
        raise SchemaError(format_list(heading, decoder.problems))
    return builds


def _load(
    path: _Path, map_location: Any, cls: Any = None, given: Container[str] = (), base: Any = None
) -> Any:
    """Load an `.hpt` checkpoint. With `cls`, give hyperparameters the types that it wants.

    The hyperparameters that are `given` by the caller are left untyped.
    """
    if not isinstance(map_location, str | torch.device | None):
        raise TypeError("map_location must be a device for an .hpt file, not a dict or a function")
    options = LoadOptions(device=map_location, base=base_to_resume(path, base))
    builder, builds = TensorBuilder(options), {}
    with open_checkpoint(path, options) as file:
        file.refuse_omitted(options.allow)
        build = plan_load(file, None, builder, options)
        if cls is not None and isinstance(file.root, dict):
            key = cls.CHECKPOINT_HYPER_PARAMS_KEY
            builds = _plan_hyperparameters(file.root.get(key), cls, given, builder)
        checkpoint, typed = builder.complete(
            lambda: (build(), {name: make() for name, make in builds.items()})
        )
    if typed:
        checkpoint[key].update(typed)
    for values, kind in _CONFIG_KEYS.items():
        if isinstance(checkpoint, dict) and custom.is_omegaconf(type(checkpoint.get(values))):
            checkpoint[kind] = type(checkpoint[values])
    return checkpoint


class CheckpointIO(TorchCheckpointIO):  # type: ignore[misc]
    """A plug-in that writes Lightning's checkpoints as `.hpt`, and also reads the stock ones.

    Args:
        background: Whether training goes on while a file is written. By default it does for the
            files of `ModelCheckpoint`, and `trainer.save_checkpoint` returns with its file there.
        base: As for `save`. Each file is a delta over it. One in memory is copied, and must be
            given again to resume.
        compress: As for `save`.

    Raises:
        SchemaError: From a save, if the checkpoint holds something that is not plain data.

    Example:
        >>> from lightning import Trainer
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from hptio.integrations.lightning import CheckpointIO
        >>> trainer = Trainer(plugins=[CheckpointIO()], max_steps=1, enable_progress_bar=False,
        ...                   enable_model_summary=False, logger=False)
        >>> trainer.fit(BoringModel())
        >>> hptio.open(trainer.checkpoint_callback.best_model_path).format
        'hpt'
    """

    def __init__(
        self,
        *,
        background: bool | None = None,
        base: Any = None,
        compress: Compress | str | None = None,
    ) -> None:
        super().__init__()
        self._background, self._compress = background, compress
        self._base, self._jobs = snapshot_base(base, None), BackgroundJobs()
        #: The step of the pending work, and the files that it writes or removes.
        self._step: object = None
        self._paths: set[str] = set()
        #: For each `ModelCheckpoint` that has saved, its last file if it wrote that, or else "".
        self._last_paths: dict[str, str] = {}

    def _can_save_in_background(self, checkpoint: Mapping[str, Any], path: str) -> bool:
        """Whether it is `ModelCheckpoint` that saves, and it won't look for the file too soon."""
        callbacks = checkpoint.get("callbacks")
        for key, state in callbacks.items() if isinstance(callbacks, Mapping) else ():
            if not (isinstance(state, Mapping) and "best_k_models" in state):
                continue
            last = state.get("last_model_path") or ""
            if path == last:
                self._last_paths[key] = last
                return True
            if path in (state.get("best_model_path"), *state["best_k_models"]):
                # With `save_last="link"` it links to the file at once, or copies it where it cannot
                # link. Its state hides that option, so its first save must show what it does.
                may_link = self._last_paths.get(key) != last
                self._last_paths.setdefault(key, "")
                # It tells apart the files of one name, by "-v1" and so on, only if it sees them.
                is_numbered = re.search(r"\d", re.sub(r"-v\d+\.", ".", os.path.basename(path)))
                return not may_link and bool(is_numbered or os.path.exists(path))
        return False

    def wait(self) -> None:
        """Wait until all files are written and removed. If that failed, raise its error, once."""
        self._jobs.wait()
        self._paths.clear()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: _Path, storage_options: StorageOptions = None
    ) -> None:
        path, step = os.fspath(path), checkpoint.get("global_step")
        checkpoint = {k: v for k, v in checkpoint.items() if not custom.is_omegaconf(v)}
        # The best and the last of one step are written side by side. No older copy stays in memory.
        if step is None or step != self._step or path in self._paths:
            self.wait()
        if not is_url(path):
            os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        background = self._background
        if background is None:
            background = self._can_save_in_background(checkpoint, path)
        options: Any = {"compress": self._compress, "storage_options": storage_options}
        options |= {"format": "hpt", "base": self._base}
        if background:
            self._step = step
            self._paths.add(path)
            self._jobs.add(start_save(checkpoint, path, SaveOptions(**options)))
        else:
            save(checkpoint, path, **options)

    def load_checkpoint(
        self, path: _Path, map_location: Any = "cpu", *args: Any, **kwargs: Any
    ) -> Any:
        self.wait()
        if _is_stock(path):
            return super().load_checkpoint(path, map_location, *args, **kwargs)
        return _load(path, map_location, base=self._base)

    def _remove(self, path: str) -> None:
        """Remove a checkpoint, unless it is a base or is write-protected."""
        if holds_base(path, self._base):
            return
        if is_url(path) or os.path.isdir(path):
            super().remove_checkpoint(path)
            return
        folder, name = os.path.split(path)
        try:
            with Transaction(LocalFolder(folder), durable=False, replaces_models=False) as change:
                change.remove(name)
        except (FormatError, PermissionError) as error:
            warn(f"{path} is kept beyond save_top_k: {error}")

    def remove_checkpoint(self, path: _Path) -> None:
        """Remove a file, once those that take its place are on the disk."""
        remove = partial(self._remove, absolute_location(path))
        if self._jobs.is_running():
            self._paths.add(os.fspath(path))
            self._jobs.then(remove)
        else:
            self.wait()
            remove()

    def teardown(self) -> None:
        self.wait()


class RandomStates(Callback):  # type: ignore[misc]
    """A callback that keeps each rank's random generators in the checkpoint, as Lightning does not.

    With it, dropout and shuffling go on after a resume as they would have without the break.

    Example:
        >>> from lightning import Trainer
        >>> from hptio.integrations.lightning import CheckpointIO, RandomStates
        >>> trainer = Trainer(plugins=[CheckpointIO()], callbacks=[RandomStates()])
    """

    _rank, _is_fitting = 0, False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._rank, self._is_fitting = trainer.global_rank, stage == "fit"

    def state_dict(self) -> dict[str, Any]:
        return {"ranks": gather_rng_states()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._is_fitting and self._rank < len(state_dict["ranks"]):
            restore_rng_states(state_dict["ranks"][self._rank])


_checkpoints_by_id: dict[int, Any] = {}


def _get_checkpoint(key: int) -> Any:
    return _checkpoints_by_id[key]


class _Reference:
    """Is pickled as a call that looks up a checkpoint in this process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_checkpoint, (id(self),)


@contextmanager
def _as_torch_file(checkpoint: Any) -> Iterator[io.BytesIO]:
    """Give a tiny file for which `torch.load` returns this very object, with no copy."""
    _checkpoints_by_id[id(reference := _Reference())] = checkpoint
    try:
        torch.save(reference, file := io.BytesIO())
        file.seek(0)
        # It stays allowed: another thread may be loading too, and it gives only these checkpoints.
        torch.serialization.add_safe_globals([_get_checkpoint])
        yield file
    finally:
        del _checkpoints_by_id[id(reference)]


def load_from_checkpoint(cls: type[T], path: _Path, map_location: Any = None, **kwargs: Any) -> T:
    """`cls.load_from_checkpoint`, which asks no plug-in, for files of `CheckpointIO` too.

    Args:
        cls: A `LightningModule` or a `LightningDataModule`.
        path: A path or a URL. A stock checkpoint goes to Lightning as it is.
        map_location: A device. By default the CPU.
        **kwargs: For Lightning, such as `strict` or a hyperparameter to change.

    Raises:
        CorruptError: If the file is damaged.
        SchemaError: If a hyperparameter is a module, or a dataclass or an enum whose class
            the annotation of its argument does not name.

    Example:
        >>> from lightning import Trainer
        >>> from lightning.pytorch.demos.boring_classes import BoringModel
        >>> from hptio.integrations.lightning import CheckpointIO, load_from_checkpoint
        >>> trainer = Trainer(plugins=[CheckpointIO()], barebones=True, max_steps=1)
        >>> trainer.fit(model := BoringModel())
        >>> trainer.save_checkpoint("model.ckpt")
        >>> load_from_checkpoint(BoringModel, "model.ckpt").layer.bias.equal(model.layer.bias)
        True
    """
    construct = cls.load_from_checkpoint  # type: ignore[attr-defined]
    if _is_stock(path):
        return construct(path, map_location=map_location, **kwargs)  # type: ignore[no-any-return]
    with _as_torch_file(_load(path, map_location, cls, kwargs)) as file:
        return construct(file, **kwargs)  # type: ignore[no-any-return]
