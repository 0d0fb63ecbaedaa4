"""The oracle is Lightning's own plug-in."""

import errno
import os
import pickle
import threading
from functools import partial
from unittest import mock

import pytest
import torch

import hptio
from hptio import SchemaError
from hptio.api import saving

pytest.importorskip("lightning")

from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.plugins.io import TorchCheckpointIO

from hptio.integrations.lightning import CheckpointIO, load_from_checkpoint
from tests.integrations.modules import EXTRA, Net, fit
from tests.support.ranks import LOOPBACK_ONLY

pytestmark = pytest.mark.usefixtures("one_thread")
TOP = {"monitor": "score", "save_top_k": 2}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {**TOP, "save_last": True},
        {**TOP, "save_last": "link"},
        {**TOP, "filename": "best"},
        {**TOP, "save_weights_only": True},
    ],
)
def test_the_same_files_are_kept(tmp_path, options):
    fit(stock := tmp_path / "stock", TorchCheckpointIO, **options)
    fit(ours := tmp_path / "ours", **options)
    assert names_in(ours) == names_in(stock)
    for name in names_in(stock):
        with hptio.open(ours / name) as checkpoint:
            assert checkpoint.format == "hpt"
        found, expected = hptio.load(ours / name), torch.load(stock / name, weights_only=False)
        assert found["loops"] == expected["loops"]
        assert_same(found["state_dict"], expected["state_dict"])


@pytest.mark.parametrize("first", [CheckpointIO, TorchCheckpointIO])
def test_a_resumed_run_has_the_same_losses(tmp_path, first):
    losses = fit(tmp_path / "whole", TorchCheckpointIO).model.losses
    fit(tmp_path, first, epochs=2, save_last=True)
    assert fit(tmp_path, resume="last", save_last=True).model.losses == losses[4:]


def test_training_goes_on_and_the_old_file_stays_until_the_new_is_whole(tmp_path, monkeypatch):
    write, may_go, seen = saving.write, threading.Event(), []

    def held(content, *rest):
        assert content.root["epoch"] != 1 or may_go.wait(60)
        write(content, *rest)

    def look(trainer, *rest):
        if trainer.global_step == 5:
            seen.extend(names_in(tmp_path))
            may_go.set()

    monkeypatch.setattr(saving, "write", held)
    fit(tmp_path, epochs=3, others=[LambdaCallback(on_train_batch_end=look)])
    assert (seen, names_in(tmp_path)) == (["epoch=0-step=2.ckpt"], ["epoch=2-step=6.ckpt"])


def test_a_failed_save_is_raised_and_costs_no_file(tmp_path, monkeypatch):
    write = saving.write

    def full(content, *rest):
        if content.root["epoch"]:
            raise OSError(errno.ENOSPC, "full")
        write(content, *rest)

    monkeypatch.setattr(saving, "write", full)
    with pytest.raises(OSError, match="full"):
        fit(tmp_path)
    assert names_in(tmp_path) == ["epoch=0-step=2.ckpt"]


def test_load_from_checkpoint(tmp_path):
    trainer = fit(tmp_path, epochs=1, model=(model := Net(3, EXTRA)))
    trainer.save_checkpoint(tmp_path / "new" / "mine.ckpt")
    assert names_in(tmp_path / "new") == ["mine.ckpt"]
    found = load_from_checkpoint(Net, tmp_path / "new" / "mine.ckpt")
    assert dict(found.hparams) == {"width": 3, "extra": EXTRA}
    assert_same(found.state_dict(), model.state_dict())
    best = trainer.checkpoint_callback.best_model_path
    assert load_from_checkpoint(Net, best, "cpu", extra=1).hparams.extra == 1
    stock = fit(tmp_path / "stock", TorchCheckpointIO, epochs=1)
    found = load_from_checkpoint(Net, stock.checkpoint_callback.best_model_path, weights_only=False)
    assert_same(found.state_dict(), stock.model.state_dict())


def test_what_only_a_pickle_could_hold_is_refused_by_name(tmp_path):
    with pytest.raises(SchemaError, match=r"hyper_parameters\.extra"):
        fit(tmp_path, epochs=1, model=Net(extra=abs))


def test_the_plug_in_goes_to_a_spawned_process_with_its_options(tmp_path):
    plugin = CheckpointIO(background=True, compress="zstd")
    plugin.save_checkpoint({"w": torch.ones(9)}, tmp_path / "a.ckpt")
    fit(tmp_path, partial(pickle.loads, pickle.dumps(plugin)), epochs=1, filename="b")
    assert_same(plugin.load_checkpoint(tmp_path / "a.ckpt"), {"w": torch.ones(9)})
    with hptio.open(tmp_path / "b.ckpt") as checkpoint:
        assert checkpoint["state_dict.layers.0.weight"].meta.algo == "zstd"


class Reseeded(Net):
    def on_train_epoch_start(self):
        if not self.current_epoch:
            torch.manual_seed(self.global_rank)


@pytest.mark.large
def test_two_ranks(tmp_path):
    with mock.patch.dict(os.environ, LOOPBACK_ONLY):
        fit(tmp_path, epochs=4, model=(whole := Reseeded()), ranks=2, save_top_k=-1)
        resume = tmp_path / "epoch=1-step=2.ckpt"
        fit(tmp_path, epochs=4, model=(resumed := Reseeded()), ranks=2, resume=resume, save_top_k=0)
    assert_same(resumed.state_dict(), whole.state_dict())


def half_frozen():
    torch.manual_seed(0)
    (model := Net(4096)).layers[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_deltas_resume(tmp_path, is_in_memory):
    hptio.save({"state_dict": half_frozen().state_dict()}, base := tmp_path / "base.safetensors")

    def run(name, base, **options):
        held = {"state_dict": (model := half_frozen()).state_dict()}
        plugin = partial(CheckpointIO, base=held if is_in_memory and base else base)
        return fit(tmp_path / name, plugin, model=model, save_last=True, **options).model.losses

    losses = run("whole", None)
    run("deltas", base, epochs=2)
    whole, delta = (tmp_path / name / "last.ckpt" for name in ("whole", "deltas"))
    assert delta.stat().st_size < whole.stat().st_size - 50_000
    assert run("deltas", base.rename(tmp_path / "moved"), resume="last") == losses[4:]


def test_rotation_spares_a_base(tmp_path):
    first = fit(tmp_path, epochs=1, model=half_frozen()).checkpoint_callback.best_model_path
    fit(tmp_path, partial(CheckpointIO, base=first), epochs=3, resume=first, model=half_frozen())
    assert names_in(tmp_path) == ["epoch=0-step=2.ckpt", "epoch=2-step=6.ckpt"]
    with pytest.warns(hptio.HptioWarning, match="kept beyond save_top_k"):
        CheckpointIO().remove_checkpoint(first)
    load_from_checkpoint(Net, tmp_path / "epoch=2-step=6.ckpt")
