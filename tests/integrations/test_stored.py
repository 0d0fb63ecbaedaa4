"""Models whose weights are links into a store that is not mounted."""

import pytest
import transformers
from huggingface_hub import snapshot_download

import hptio
from tests.integrations import models
from tests.integrations.runs import losses_of, trainer_for
from tests.storage.conftest import pauses  # noqa: F401
from tests.storage.test_hub import hub  # noqa: F401
from tests.support.stored import store_file, stored_copy

CLS = transformers.AutoModelForCausalLM


@pytest.mark.parametrize("fixture", ["llama", "shards"])
def test_transformers(request, tmp_path, fixture):
    plain = request.getfixturevalue(fixture)
    model = hptio.from_pretrained(CLS, stored_copy(plain, tmp_path / "m", tmp_path / "store"))
    models.assert_bit_equal(models.logits(model), models.logits(CLS.from_pretrained(plain)))


def test_sentence_transformers(embedder, tmp_path):
    from sentence_transformers import SentenceTransformer

    stored = stored_copy(embedder, tmp_path / "m", tmp_path / "store")
    found = hptio.from_pretrained(SentenceTransformer, stored, device="cpu")
    expected = SentenceTransformer(str(embedder), device="cpu")
    models.assert_bit_equal(models.embeddings(found), models.embeddings(expected))


@pytest.mark.parametrize("name", ["org/name", "hf://org/name"])
def test_a_name_on_the_hub_needs_no_download(hub, llama, tmp_path, name):  # noqa: F811
    hub.push(models.files_in(llama))
    blob = (tmp_path / snapshot_download("org/name") / "model.safetensors").resolve()
    store_file(tmp_path / "store", blob)
    hub.requests.clear()
    model = hptio.from_pretrained(CLS, name)
    models.assert_bit_equal(models.logits(model), models.logits(CLS.from_pretrained(llama)))
    assert blob.is_symlink() and not hub.downloads()


def test_a_trainer_resumes(tmp_path, one_thread):
    losses = losses_of(trainer_for(tmp_path / "stock", cls=transformers.Trainer, max_steps=4))
    run = stored_copy(tmp_path / "stock", tmp_path / "run", tmp_path / "store")
    assert not (run / "checkpoint-2/optimizer.pt").exists()
    assert losses_of(trainer_for(run, max_steps=4), run / "checkpoint-2") == losses
