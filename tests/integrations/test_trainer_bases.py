"""What a run's checkpoints share: frozen shards with each other, or tensors with a base."""

import errno
import os
import shutil

import pytest
import torch
import transformers

import hptio
from hptio import BaseMismatchError, FormatError, HptioWarning
from tests.formats.test_bit_flips import flipped
from tests.integrations import models
from tests.integrations.runs import At, llama, losses_of, names_in, trainer_for
from tests.integrations.test_trainer import BEST, STOCK, Plain, assert_same_weights, slow

pytestmark = pytest.mark.usefixtures("one_thread")
MODEL = transformers.AutoModelForCausalLM


def last_layer_of(make):
    def model():
        made = make()
        for name, parameter in made.named_parameters():
            parameter.requires_grad_(".layers.1." in name)
        return made

    return model


FROZEN = last_layer_of(llama)


def shards_in(folder):
    """By its inode, the names of each one's tensors."""
    found = {}
    for path in folder.glob("model-*.hpt"):
        with hptio.open(path) as shard:
            found[path.stat().st_ino] = set(shard)
    return found


def shared(run, *steps):
    first, *others = (shards_in(run / f"checkpoint-{step}") for step in steps)
    return {n for at, names in first.items() if all(at in each for each in others) for n in names}


def assert_as_stock(folder, stock):
    found, expected = hptio.load(folder), hptio.load(stock)
    assert found.keys() == expected.keys()
    assert all(found[name].tobytes() == expected[name].tobytes() for name in found)


@pytest.mark.parametrize("make", [llama, slow(models.mixtral), slow(Plain)])
def test_frozen_weights_are_stored_once_and_each_folder_is_whole(tmp_path, make):
    options = {"model": last_layer_of(make), **BEST}
    losses = losses_of(expected := trainer_for(stock := tmp_path / "stock", cls=STOCK, **options))
    found = trainer_for(run := tmp_path / "ours", **options)
    assert losses_of(found) == losses
    frozen = {name for name in hptio.load(stock / "checkpoint-2") if ".layers.1." not in name}
    assert shared(run, 2, 4, 6) == frozen
    if make is not models.mixtral:  # The stock class does not load its experts.
        assert_same_weights(found.model, expected.model)
    assert_as_stock(found.state.best_model_checkpoint, expected.state.best_model_checkpoint)
    assert losses_of(trainer_for(run, **options), run / "checkpoint-2") == losses
    assert shared(run, 2, 4, 6) == frozen
    shutil.rmtree(run / "checkpoint-2")
    hptio.verify(run / "checkpoint-6")
    assert_as_stock(run / "checkpoint-6", stock / "checkpoint-6")
    if make is not Plain:
        hptio.unpack(run / "checkpoint-6")
        theirs = MODEL.from_pretrained(stock / "checkpoint-6")
        assert_same_weights(MODEL.from_pretrained(run / "checkpoint-6"), theirs)
        assert_same_weights(
            hptio.from_pretrained(MODEL, run / "checkpoint-4").lm_head, theirs.lm_head
        )


def test_a_frozen_weight_that_changes_is_saved_and_then_kept_apart(tmp_path):
    def run(folder, **options):
        def nudge():
            trainer.model.model.embed_tokens.weight.data[-1, -1] += 1

        trainer = trainer_for(folder, FROZEN, callbacks=[At(3, nudge), At(5, nudge)], **options)
        trainer.train()
        return folder

    stock, ours = run(tmp_path / "stock", cls=STOCK), run(tmp_path / "ours")
    for name in names_in(stock):
        assert_as_stock(ours / name, stock / name)
    assert "model.norm.weight" in shared(ours, 4, 6)
    assert "model.embed_tokens.weight" not in shared(ours, 4, 6) | shared(ours, 2, 4)


@pytest.mark.parametrize("obstacle", [slow("no links"), "damage", slow("write-protected")])
def test_a_shard_that_cannot_be_linked_is_written(tmp_path, monkeypatch, obstacle):
    def refuse(source, *args, **kwargs):
        if "checkpoint-2" in str(source):
            raise OSError(errno.EPERM, "no hard links")
        return link(source, *args, **kwargs)

    link = os.link
    trainer_for(tmp_path, FROZEN, max_steps=2).train()
    shard = max((tmp_path / "checkpoint-2").glob("model-*"), key=os.path.getsize)
    trainer = trainer_for(tmp_path, FROZEN, max_steps=4)
    acts = {
        "no links": lambda: monkeypatch.setattr(os, "link", refuse),
        "damage": flipped(shard, shard.stat().st_size // 2).__enter__,
        "write-protected": lambda: shard.chmod(0o444),
    }
    trainer.add_callback(At(3, acts[obstacle]))
    trainer.train(True)
    assert not shared(tmp_path, 2, 4)
    assert_same_weights(hptio.from_pretrained(MODEL, tmp_path / "checkpoint-4"), trainer.model)


@pytest.mark.parametrize("is_in_memory", [False, slow(True)])
def test_deltas_resume_and_give_the_best(tmp_path, is_in_memory):
    llama().save_pretrained(base := tmp_path / "base")
    losses = losses_of(expected := trainer_for(tmp_path / "stock", FROZEN, STOCK, **BEST))

    def trainer(base):
        model = FROZEN()
        options = {"base": model if is_in_memory else base}
        return trainer_for(tmp_path / "run", lambda: model, options=options, **BEST)

    found = trainer(base)
    assert losses_of(found) == losses
    assert_same_weights(found.model, expected.model)
    delta = tmp_path / "run" / "checkpoint-4" / "model.safetensors.hpt"
    assert delta.stat().st_size < 0.45 * (base / "model.safetensors").stat().st_size
    if not is_in_memory:
        assert_as_stock(delta.parent, tmp_path / "stock" / "checkpoint-4")
        with pytest.raises(FormatError, match="needs as its base"):
            hptio.save({"w": torch.ones(1)}, base / "model.safetensors")
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(BaseMismatchError):
        trainer_for(tmp_path / "run", FROZEN).train(str(delta.parent))
    assert losses_of(trainer(moved), delta.parent) == losses


@pytest.mark.parametrize("arguments", [{}, {**BEST, "greater_is_better": False}])
def test_rotation_spares_a_checkpoint_that_is_the_base(tmp_path, arguments):
    trainer_for(tmp_path, max_steps=2).train()
    options = {"base": (base := tmp_path / "checkpoint-2")}
    trainer = trainer_for(tmp_path, options=options, save_total_limit=1, **arguments)
    trainer.train(True)
    (last,) = set(tmp_path.iterdir()) - {base}
    assert_same_weights(hptio.from_pretrained(MODEL, last), trainer.model)
    with pytest.raises(FormatError, match="base"):
        trainer_for(tmp_path, options=options).train()


def test_the_end_of_training_spares_the_base_of_another_delta(tmp_path):
    def save_delta():
        trainer.wait()
        hptio.save(hptio.load(last), tmp_path / "delta.hpt", base=last)

    class Saving(transformers.TrainerCallback):
        def on_save(self, args, state, control, **others):
            if state.global_step == 4:
                save_delta()

    last = tmp_path / "run" / "checkpoint-4"
    trainer = trainer_for(
        last.parent, callbacks=[Saving()], max_steps=4, save_total_limit=1, **BEST
    )
    with pytest.warns(HptioWarning, match="kept beyond"):
        trainer.train()
    hptio.verify(tmp_path / "delta.hpt")


def test_a_missing_base_is_an_error_before_training(tmp_path):
    with pytest.raises(FileNotFoundError):
        trainer_for(tmp_path, options={"base": tmp_path / "absent"})
