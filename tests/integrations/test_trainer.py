"""The oracle is transformers' own Trainer."""

import errno
import os
import shutil
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

import hptio
from hptio import CorruptError, HptioWarning
from hptio.integrations.transformers.staging import StagedCheckpoint
from tests.integrations import models
from tests.support import ranks

pytest.importorskip("transformers")

from hptio.integrations.transformers import Seq2SeqTrainer
from tests.integrations.runs import At, llama, losses_of, names_in, trainer_for

STOCK = transformers.Trainer
slow = partial(pytest.param, marks=pytest.mark.large)


pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def stock(tmp_path_factory, one_thread):
    folder = tmp_path_factory.mktemp("stock")
    return folder, losses_of(trainer_for(folder, cls=STOCK))


@pytest.fixture(scope="module")
def ours(tmp_path_factory, one_thread):
    folder = tmp_path_factory.mktemp("ours")
    return folder, losses_of(trainer_for(folder))


def copy_of(run, tmp_path):
    return shutil.copytree(run[0], tmp_path / "run")


def assert_same_weights(found, expected):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_checkpoints_hold_what_the_stock_ones_do_and_no_pickle(stock, ours, tmp_path):
    assert ours[1] == stock[1]
    assert names_in(ours[0]) == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    found, expected = ours[0] / "checkpoint-4", stock[0] / "checkpoint-4"
    assert names_in(found) == [
        ".hptio.json",
        *("config.json", "generation_config.json", "model.safetensors.hpt", "optimizer.hpt"),
        *("rng_state.hpt", "scheduler.hpt", "trainer_state.json", "training_args.json"),
    ]
    states = hptio.load(found / "optimizer.hpt"), torch.load(expected / "optimizer.pt")
    torch.testing.assert_close(states[0]["state"], states[1]["state"], rtol=0, atol=0)
    hptio.unpack(found, tmp_path / "plain")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "plain" / name).read_bytes() == (expected / name).read_bytes()
    cls = transformers.AutoModelForCausalLM
    assert_same_weights(hptio.from_pretrained(cls, found), cls.from_pretrained(expected))


@pytest.mark.parametrize("source", ["ours", "stock", slow("packed")])
def test_a_resumed_run_has_the_same_losses(stock, ours, tmp_path, source):
    run = copy_of(ours if source == "ours" else stock, tmp_path)
    if source == "packed":
        hptio.pack(run)
    (run / "checkpoint-4" / "notes.txt").write_text("mine")
    assert losses_of(trainer_for(run), run / "checkpoint-2") == stock[1]
    assert names_in(run / "checkpoint-4") == sorted(
        [*names_in(ours[0] / "checkpoint-4"), "notes.txt"]
    )


@pytest.mark.parametrize(
    ("source", "file", "length"),
    [
        ("ours", "trainer_state.json", None),
        slow("ours", "optimizer.hpt", None),
        slow("ours", "rng_state.hpt", None),
        ("ours", "model.safetensors.hpt", 1000),
        slow("stock", "trainer_state.json", 100),
        ("stock", "optimizer.pt", 1000),
        slow("stock", "model.safetensors", None),
    ],
)
def test_a_checkpoint_that_was_cut_off_is_passed_over(stock, ours, tmp_path, source, file, length):
    run = copy_of(ours if source == "ours" else stock, tmp_path)
    path = run / "checkpoint-6" / file
    os.truncate(path, length) if length else path.unlink()
    with pytest.warns(HptioWarning, match="from .*checkpoint-4, and passing over checkpoint-6"):
        assert losses_of(trainer_for(run, save_strategy="no"), True) == stock[1]
    if file in ("optimizer.hpt", "rng_state.hpt"):  # They may have been removed on purpose.
        with pytest.warns(HptioWarning, match="only a model|has no rng_state"):
            trainer_for(run, save_strategy="no", max_steps=7).train(str(path.parent))
    else:
        with pytest.raises(ValueError, match="cannot resume from"):
            trainer_for(run).train(str(path.parent))


def test_damaged_weights_stop_the_resume(ours, tmp_path):
    path = copy_of(ours, tmp_path) / "checkpoint-6" / "model.safetensors.hpt"
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 256] = bytes(256)
    path.write_bytes(data)
    with pytest.raises(CorruptError):
        trainer_for(tmp_path / "run").train(True)


def test_training_goes_on_and_the_old_checkpoint_stays_until_the_new_is_whole(
    tmp_path, monkeypatch
):
    commit, may_go, seen = StagedCheckpoint._commit, threading.Event(), []

    def held(staged):
        assert staged.folder.name != "checkpoint-4" or may_go.wait(60)
        commit(staged)

    def look():
        seen.extend(name for name in names_in(tmp_path) if not name.startswith("."))
        may_go.set()

    monkeypatch.setattr(StagedCheckpoint, "_commit", held)
    trainer_for(tmp_path, callbacks=[At(5, look)], save_total_limit=1).train()
    assert (seen, names_in(tmp_path)) == (["checkpoint-2"], ["checkpoint-6"])


def test_a_failed_save_is_raised_and_costs_no_checkpoint(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "full")

    fill = At(5, lambda: monkeypatch.setattr("hptio.api.saving.write", full))
    trainer = trainer_for(
        tmp_path, callbacks=[fill], options={"background": False}, save_total_limit=1
    )
    with pytest.raises(OSError, match="full"):
        trainer.train()
    assert names_in(tmp_path) == ["checkpoint-4"]


def test_a_callback_finds_the_folder(tmp_path):
    class Upload(transformers.TrainerCallback):
        def on_save(self, args, state, control, **others):
            seen.append(names_in(tmp_path))

    seen = []
    trainer_for(tmp_path, callbacks=[Upload()], max_steps=2).train()
    assert seen == [["checkpoint-2"]]


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = models.llama(tie_word_embeddings=False)

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss}


# With these the best is the first, so it must outlive the rotation.
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
BEST |= {"metric_for_best_model": "loss", "greater_is_better": True, "label_names": ["labels"]}


@pytest.mark.parametrize(
    ("model", "limit"), [(llama, 1), (lambda: models.lora(llama()), 2), slow(Plain, 2)]
)
def test_the_best_is_kept_and_loaded_and_the_last_resumes(tmp_path, model, limit):
    options = {"model": model, "save_total_limit": limit, **BEST}
    expected = trainer_for(tmp_path / "stock", cls=STOCK, **options)
    losses = losses_of(expected)
    found = trainer_for(run := tmp_path / "ours", **options)
    assert losses_of(found) == losses
    assert found.state.best_model_checkpoint == str(run / "checkpoint-2")
    assert names_in(run) == names_in(tmp_path / "stock")
    assert not [*run.rglob("*.safetensors"), *run.rglob("*.bin")]
    assert_same_weights(found.model, expected.model)
    resumed = trainer_for(run, **options)
    assert losses_of(resumed, run / "checkpoint-2") == losses
    assert_same_weights(resumed.model, expected.model)


def test_a_model_whose_weights_are_renamed_on_saving_resumes(tmp_path):
    losses = losses_of(trainer_for(tmp_path, models.mixtral, max_steps=4))
    resumed = trainer_for(tmp_path, models.mixtral, max_steps=4)
    assert losses_of(resumed, tmp_path / "checkpoint-2") == losses


def test_only_the_model(tmp_path):
    trainer_for(tmp_path, save_only_model=True, max_steps=2).train()
    with pytest.warns(HptioWarning, match="holds only a model"):
        trainer_for(tmp_path, save_only_model=True, max_steps=3).train(True)


@pytest.mark.large
def test_seq2seq(tmp_path):
    def t5():
        torch.manual_seed(0)
        config = transformers.T5Config(
            vocab_size=128, d_model=8, d_ff=8, d_kv=4, num_layers=1, decoder_start_token_id=0
        )
        return transformers.T5ForConditionalGeneration(config)

    options = {"model": t5, "max_steps": 3, "predict_with_generate": True}
    losses = losses_of(trainer_for(tmp_path / "stock", cls=transformers.Seq2SeqTrainer, **options))
    trainer_for(tmp_path, cls=Seq2SeqTrainer, **options).train()
    resumed = trainer_for(tmp_path, cls=Seq2SeqTrainer, **options)
    assert losses_of(resumed, tmp_path / "checkpoint-2") == losses
    assert resumed.predict(resumed.eval_dataset).predictions.ndim == 2  # Tokens, not logits.
    assert (tmp_path / "checkpoint-2" / "optimizer.hpt").exists()


def test_pushing_checkpoints_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(STOCK, "init_hf_repo", lambda self: None)
    with pytest.raises(ValueError, match="push_to_hub"):
        trainer_for(tmp_path, push_to_hub=True)


def train_on_a_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    options = {"ddp_backend": "gloo", "save_total_limit": 2, **BEST}

    def differing(cls, name):
        reseed = At(0, lambda: torch.manual_seed(rank))
        return trainer_for(folder / name, callbacks=[reseed], **cls, **options)

    losses = losses_of(expected := differing({"cls": STOCK}, "stock"))
    found = differing({}, "ours")
    assert losses_of(found) == losses
    assert found.args.world_size == 2
    assert_same_weights(found.model, expected.model)
    assert names_in(folder / "ours") == ["checkpoint-2", "checkpoint-6"]
    for source in ("ours", "stock"):
        with mock.patch("hptio.integrations.resuming.load", wraps=hptio.load) as load:
            assert losses_of(differing({}, source), folder / source / "checkpoint-2") == losses
        assert load.call_args.kwargs == {"device": found.model.device}


@pytest.mark.large
def test_two_ranks(tmp_path):
    ranks.run(train_on_a_rank, 2, tmp_path)
