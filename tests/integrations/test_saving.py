import os

import diffusers
import pytest
import safetensors.torch
import sentence_transformers
import torch
from transformers import AutoModelForCausalLM as Auto

import hptio
from hptio.integrations.pretrained.proxy import ProxyFolder
from tests.integrations import models
from tests.integrations.models import assert_bit_equal, files_in, image, logits
from tests.support.faults import before_each_call

SHARDED = {"max_shard_size": "40KB"}


def assert_unpacks_as_stock(model, tmp_path, **options):
    model.save_pretrained(str(stock := tmp_path / "stock"), **options)
    hptio.save_pretrained(model, ours := tmp_path / "ours", **options)
    assert list(files_in(ours)) == list(files_in(models.packed(stock, tmp_path / "packed")))
    hptio.unpack(ours)
    assert files_in(ours) == files_in(stock)
    assert sorted(os.listdir(ours)) == sorted(os.listdir(stock))


@pytest.mark.parametrize("options", [{}, SHARDED, {"variant": "fp16", **SHARDED}], ids=str)
@pytest.mark.parametrize("make", [models.llama, models.mixtral])
def test_unpacking_gives_the_very_files_of_transformers(tmp_path, make, options):
    assert_unpacks_as_stock(make(), tmp_path, **options)


def test_and_of_diffusers(pipeline, tmp_path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(pipeline)
    assert_unpacks_as_stock(pipe, tmp_path, max_shard_size="100KB")


def test_and_of_sentence_transformers(embedder, tmp_path):
    model = sentence_transformers.SentenceTransformer(str(embedder), device="cpu")
    assert_unpacks_as_stock(model, tmp_path, create_model_card=False)


def test_and_of_peft_which_adds_to_a_model_card(tmp_path):
    for name in ("stock", "ours"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "README.md").write_text("Trained for a month.\n")
    assert_unpacks_as_stock(models.lora(models.llama()), tmp_path)
    assert "Trained for a month." in (tmp_path / "ours/README.md").read_text()


class Assorted:
    def save_pretrained(self, folder):
        dtypes = [torch.bool, torch.int8, torch.float8_e5m2, torch.bfloat16, torch.float16]
        dtypes += [torch.uint16, torch.float32, torch.int32, torch.complex64, torch.int64]
        tensors = {f"{n}é\n": torch.arange(6).view(2, 3).to(each) for n, each in enumerate(dtypes)}
        tensors["pairs"] = torch.arange(6, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
        tensors |= {"scalar": torch.tensor(1.5), "empty": torch.zeros(2, 0)}
        tensors |= {name: torch.arange(5000.0) for name in ("equal", "too")}
        for name, metadata in {"model": None, "adapter_model": {}}.items():
            os.makedirs(f"{folder}/{name}")
            safetensors.torch.save_file(tensors, f"{folder}/{name}/{name}.safetensors", metadata)


def test_and_of_safetensors_for_any_mixture_of_dtypes(tmp_path):
    assert_unpacks_as_stock(Assorted(), tmp_path)


def test_weights_that_torch_saved_are_packed_too(pipeline, tmp_path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(pipeline)
    hptio.save_pretrained(pipe, tmp_path, safe_serialization=False)
    assert (tmp_path / "unet/diffusion_pytorch_model.bin.hpt").exists()
    assert_bit_equal(image(hptio.from_pretrained(type(pipe), tmp_path)), image(pipe))


def test_no_unpacked_weights_reach_the_disk(tmp_path, temporaries):
    class Watched:
        def save_pretrained(self, folder):
            models.llama().save_pretrained(folder, **SHARDED)
            self.saw = {path.suffix for each in (tmp_path, temporaries) for path in each.rglob("*")}

    hptio.save_pretrained(watched := Watched(), tmp_path / "model")
    assert ".hpt" in watched.saw and ".safetensors" not in watched.saw


def test_a_delta_and_the_choice_of_compression(llama, tmp_path):
    model = models.llama()
    model.model.norm.weight.data += 0.5
    sizes = []
    for options in ({"base": llama}, {}, {"compress": "none"}):
        hptio.save_pretrained(model, tmp_path, **options)
        assert_bit_equal(logits(hptio.from_pretrained(Auto, tmp_path)), logits(model))
        sizes.append((tmp_path / "model.safetensors.hpt").stat().st_size)
    assert 10 * sizes[0] < sizes[1] < 0.95 * sizes[2]
    before = files_in(tmp_path)
    with pytest.raises(hptio.FormatError, match="needs as its base"):
        hptio.save_pretrained(model, tmp_path, base=tmp_path)
    assert files_in(tmp_path) == before


EARLIER = {
    "plain": lambda model, folder: model.save_pretrained(folder),
    "plain shards": lambda model, folder: model.save_pretrained(folder, **SHARDED),
    "packed": hptio.save_pretrained,
    "packed shards": lambda model, folder: hptio.save_pretrained(model, folder, **SHARDED),
}


@pytest.mark.parametrize("options", [{}, SHARDED], ids=["whole", "sharded"])
@pytest.mark.parametrize("earlier", EARLIER)
def test_at_every_step_of_a_second_save_one_whole_model_loads(tmp_path, earlier, options):
    old, new, folder = models.llama(0), models.llama(1), tmp_path / "model"
    old.config.save_pretrained(folder)
    (folder / "notes.txt").write_text("mine")
    EARLIER[earlier](old, folder)
    states = []

    def note(*args):
        """What a crash would leave."""
        names = [name for name in os.listdir(folder) if (folder / name).is_file()]
        names = [name for name in names if not name.endswith(".lock")]
        if (state := {name: (folder / name).read_bytes() for name in names}) not in states:
            states.append(state)

    with before_each_call(note, ["replace", "rename", "unlink", "link"]):
        hptio.save_pretrained(new, folder, **options)
    note()
    found = []
    for number, state in enumerate(states):
        (crashed := tmp_path / str(number)).mkdir()
        for name, data in state.items():
            (crashed / name).write_bytes(data)
        loaded = logits(hptio.from_pretrained(Auto, crashed))
        found.append([torch.equal(loaded, logits(each)) for each in (old, new)].index(True))
    assert found == sorted(found) and {*found} == {0, 1}
    hptio.save_pretrained(new, tmp_path / "fresh", **options)
    assert set(os.listdir(folder)) == {"notes.txt", *os.listdir(tmp_path / "fresh")}


def test_other_variants_stay(tmp_path):
    hptio.save_pretrained(models.llama(0), tmp_path)
    hptio.save_pretrained(models.llama(1), tmp_path, variant="ema", **SHARDED)
    hptio.save_pretrained(models.llama(2), tmp_path, **SHARDED)
    for seed, variant in [(1, "ema"), (2, None)]:
        model = hptio.from_pretrained(Auto, tmp_path, variant=variant)
        assert_bit_equal(logits(model), logits(models.llama(seed)))


def test_a_save_that_fails_or_is_refused_changes_nothing(tmp_path):
    class Failing:
        def save_pretrained(self, folder):
            models.llama(1).save_pretrained(folder)
            raise KeyboardInterrupt

    hptio.save_pretrained(model := models.llama(), tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        hptio.save_pretrained(Failing(), tmp_path)
    with pytest.raises(ValueError, match="push_to_hub"):
        hptio.save_pretrained(model, tmp_path, push_to_hub=True)
    with pytest.raises(NotADirectoryError):
        hptio.save_pretrained(model, tmp_path / "config.json")
    with pytest.raises(TypeError, match="has save_pretrained"):
        hptio.save_pretrained(model.state_dict(), tmp_path)
    assert files_in(tmp_path) == before and len(os.listdir(tmp_path)) == len(before)


def test_a_load_does_not_pair_the_old_config_with_weights_that_arrive_meanwhile(
    tmp_path, monkeypatch
):
    hptio.save_pretrained(models.llama(0), tmp_path)
    new, open_weights = models.llama(1), ProxyFolder.open_weights

    def late(*args):
        hptio.save_pretrained(new, tmp_path)
        return open_weights(*args)

    monkeypatch.setattr(ProxyFolder, "open_weights", late)
    with pytest.raises(hptio.CorruptError, match="changed while"):
        hptio.from_pretrained(Auto, tmp_path)
