"""How long a checkpoint holds up transformers' Trainer and Lightning, and the room it takes."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import hptio
from benchmarks.method import SETTINGS, insist, scratch_folder, table

TOKENS = torch.arange(1000, 1016)


class _Clock:
    """A checkpoint follows every step. The disk then comes to rest, outside the time blocked."""

    def __init__(self, wait: Callable[[], object] = lambda: None) -> None:
        self.wait = wait
        self.blocked: list[float] = []
        self.durable: list[float] = []
        self._started: float | None = None

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> None:
        if self._started is not None:
            self.blocked.append(time.perf_counter() - self._started)
            self.wait()
            os.sync()
            self.durable.append(time.perf_counter() - self._started)


def _steps() -> int:
    """The first checkpoint is not counted, and no step follows the last."""
    return SETTINGS.counted + 2


def _model(name: str) -> torch.nn.Module:
    import transformers

    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def _with_trainer(name: str, folder: Path, is_ours: bool) -> _Clock:
    import transformers

    from hptio.integrations.transformers import Trainer

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *args: object, **others: object) -> None:
            clock.start()

        def on_step_begin(self, *args: object, **others: object) -> None:
            clock.stop()

    arguments = transformers.TrainingArguments(
        str(folder),
        max_steps=_steps(),
        save_steps=1,
        save_total_limit=1,
        per_device_train_batch_size=1,
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"input_ids": TOKENS, "labels": TOKENS}] * _steps()
    cls = Trainer if is_ours else transformers.Trainer
    trainer = cls(model := _model(name), arguments, train_dataset=data, callbacks=[Timing()])
    trainer.remove_callback(transformers.PrinterCallback)
    clock = _Clock(trainer.wait) if is_ours else _Clock()
    trainer.train()
    saved = hptio.load(folder / f"checkpoint-{_steps()}", framework="torch")
    _check(model, saved, cls.__module__)
    return clock


def _with_lightning(name: str, folder: Path, is_ours: bool) -> _Clock:
    import lightning
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
    from lightning.pytorch.plugins import TorchCheckpointIO

    from hptio.integrations.lightning import CheckpointIO

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.inner = _model(name).train()

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            return self.inner(batch, labels=batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 5e-5, fused=True)

    plugin = CheckpointIO() if is_ours else TorchCheckpointIO()
    clock = _Clock(plugin.teardown)
    timing = LambdaCallback(
        on_train_batch_end=lambda *_: clock.start(), on_train_batch_start=lambda *_: clock.stop()
    )
    lightning.Trainer(
        plugins=[plugin],
        callbacks=[timing, saving := ModelCheckpoint(folder, every_n_train_steps=1)],
        max_steps=_steps(),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module := Module(), torch.utils.data.DataLoader([TOKENS] * _steps()))
    with hptio.open(saving.best_model_path) as checkpoint:
        saved = {key: checkpoint[f"state_dict.{key}"][...] for key in module.state_dict()}
    _check(module, saved, type(plugin).__name__)
    return clock


def _check(model: torch.nn.Module, saved: dict[str, torch.Tensor], name: str) -> None:
    insist(all(saved[key].equal(value.cpu()) for key, value in model.named_parameters()), name)


def _report(title: str, name: str, run: Callable[[str, Path, bool], _Clock]) -> Iterator[str]:
    results = {}
    for contender, is_ours in {"stock": False, "hptio": True}.items():
        with scratch_folder(on_disk=True) as folder:
            clock = run(name, folder, is_ours)
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        results[contender] = statistics.median(clock.blocked[1:]), clock.durable[1:], size
    stock = results["stock"][0]
    yield table(
        f"One checkpoint of {title}, {name} in float32 with AdamW",
        ["", "Blocked, s", "Of stock", "Until on the disk, s", "MB"],
        [
            [
                contender,
                f"{blocked:.2f}",
                f"{blocked / stock:.2f}x",
                f"{statistics.median(durable):.2f}",
                f"{size / 1e6:.0f}",
            ]
            for contender, (blocked, durable, size) in results.items()
        ],
    )


def _three_checkpoints(name: str, folder: Path, contender: str) -> list[float]:
    """The bytes of their weights, each file counted once; of the model; and of its last layer."""
    import transformers

    from hptio.integrations.transformers import Trainer

    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    layers = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
    layers[-1].requires_grad_(True)
    arguments = transformers.TrainingArguments(
        str(folder), max_steps=3, save_steps=1, report_to=[], disable_tqdm=True, learning_rate=1e-3
    )
    cls = transformers.Trainer if contender == "stock" else Trainer
    options = {"base": name} if "base" in contender else {}
    data = [{"input_ids": TOKENS, "labels": TOKENS}]
    trainer = cls(model, arguments, train_dataset=data, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    _check(model, hptio.from_pretrained(type(model), folder / "checkpoint-3").state_dict(), name)
    files = {each.st_ino: each.st_size for each in map(os.stat, folder.glob("*/model*"))}
    sizes = (sum(each.nbytes for each in part.parameters()) for part in (model, layers[-1]))
    return [sum(files.values()), *sizes]


def report_frozen(name: str) -> str:
    """The room that checkpoints take when most of the weights are frozen."""
    rows = []
    for contender in "stock", "hptio", "hptio, with the model as base":
        with scratch_folder(on_disk=True) as folder:
            stored, weights, layer = _three_checkpoints(name, folder, contender)
        ratios = (f"{stored / each:.3f}x" for each in (weights, weights + 2 * layer))
        rows.append([contender, f"{stored / 1e6:.1f}", *ratios])
    return table(
        f"The weights in three checkpoints of `Trainer`, {name} with its last layer training",
        ["", "MB", "Of the weights", "Of the weights and what changed"],
        rows,
    )


def report_trainer(name: str) -> Iterator[str]:
    """How long a checkpoint holds up transformers' `Trainer`.

    A checkpoint follows each step of a real run, and one is kept. The time blocked runs from the
    end of a step to the start of the next. It is the median of three, after one that is not
    counted. The disk comes to rest before each step, as it does between real checkpoints. The stock
    class does not wait for the disk, and hptio does so in the background. On a CPU, the background
    takes cores from the steps that it overlaps.
    """
    return _report("`Trainer`", name, _with_trainer)


def report_lightning(name: str) -> Iterator[str]:
    """How long a checkpoint holds up Lightning, by the method of the suite `trainer`."""
    return _report("Lightning", name, _with_lightning)
