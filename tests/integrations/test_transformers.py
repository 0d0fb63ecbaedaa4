import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from transformers import AutoModelForCausalLM as Auto

import hptio
from hptio.integrations.pretrained import intercept
from hptio.safetensors import reader
from tests.integrations import models
from tests.integrations.models import assert_bit_equal, copied, damage, logits, packed

#: A keyword that may be meant for the config rules transformers' hook out.
ROUTES = pytest.mark.parametrize("route", [{}, {"use_cache": False}], ids=["hook", "stand-in"])
needs_5 = pytest.mark.skipif("models.is_transformers4()", reason="needs transformers 5")


def assert_as_stock(plain, src, cls=Auto, ours=None, **options):
    stock = cls.from_pretrained(plain, **options)
    model = hptio.from_pretrained(cls, src, **options, **ours or {})
    assert type(model) is type(stock) and not model.training
    assert_bit_equal(logits(model), logits(stock))
    assert model.generation_config.to_dict() == stock.generation_config.to_dict()
    assert model.config.to_dict() == {**stock.config.to_dict(), "_name_or_path": str(src)}
    assert model.name_or_path == model.model.name_or_path == str(src)
    assert ties(model) == ties(stock)
    return model


def ties(model):
    return len(list(model.parameters())), len({each.data_ptr() for each in model.parameters()})


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def edit_weights(folder, edit):
    tensors = safetensors.torch.load((path := folder / "model.safetensors").read_bytes())
    edit(tensors)
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


@ROUTES
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": torch.bfloat16},
        {"dtype": "auto", "device_map": "cpu"},
        {"attn_implementation": "eager", "disable_mmap": False, "use_safetensors": True},
        {"disable_mmap": True},
    ],
    ids=str,
)
def test_options_work_as_in_the_library(llama, tmp_path, options, route):
    if models.is_transformers4():
        options = {key: value for key, value in options.items() if key != "disable_mmap"}
    model = assert_as_stock(llama, packed(llama, tmp_path / "packed"), **options, **route)
    assert model.generate(torch.tensor(models.IDS)).shape == (1, 8)


@ROUTES
def test_a_model_class_and_shards(shards, tmp_path, route):
    assert len(list(shards.glob("*.safetensors"))) > 2
    assert_as_stock(shards, packed(shards, tmp_path / "a"), transformers.LlamaForCausalLM, **route)
    hptio.pack(next(copied(shards, tmp_path / "mixed").glob("*00002-of*")))
    assert_as_stock(shards, tmp_path / "mixed", **route)


@needs_5
def test_the_public_hook_needs_no_interception(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(intercept.Interceptor, "redirect", None)
    for cls in (Auto, transformers.LlamaForCausalLM):
        assert_as_stock(llama, packed(llama, tmp_path / cls.__name__), cls, dtype="bfloat16")


@ROUTES
def test_mixtral_whose_experts_are_fused_as_they_load(tmp_path, route):
    models.mixtral().save_pretrained(plain := tmp_path / "plain")
    assert_as_stock(plain, packed(plain, tmp_path / "packed"), **route)


@ROUTES
@pytest.mark.parametrize("size", [None, "40KB"])
def test_what_convert_and_save_wrote(llama, tmp_path, size, route):
    hptio.convert(llama, f"{tmp_path}/converted/", max_shard_size=size)
    assert (tmp_path / "converted" / ("model.hpt.index.json" if size else "model.hpt")).exists()
    assert_as_stock(llama, tmp_path / "converted", **route)
    folder = copied(llama, tmp_path / "saved")
    (folder / "model.safetensors").unlink()
    hptio.save(models.llama().state_dict(), f"{folder}/", max_shard_size=size)
    assert_as_stock(llama, folder, **route)


@ROUTES
def test_a_delta_and_a_base_that_has_moved(llama, shards, tmp_path, route):
    tuned = models.llama()
    tuned.model.norm.weight.data += 0.5
    tuned.save_pretrained(plain := tmp_path / "plain")
    delta = packed(plain, tmp_path / "delta", base=packed(shards, tmp_path / "base"))
    assert_as_stock(plain, delta, **route)
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(hptio.BaseMismatchError):
        hptio.from_pretrained(Auto, delta, **route)
    assert_as_stock(plain, delta, ours={"base": tmp_path / "moved"}, **route)


@ROUTES
def test_subfolders_variants_and_relative_paths(tmp_path, monkeypatch, route):
    monkeypatch.chdir(tmp_path)
    for seed, (inside, variant) in enumerate([("", None), ("a/b", None), ("a/b", "fp16")]):
        size = "40KB" if variant else "1GB"
        models.llama(seed).save_pretrained(f"plain/{inside}", variant=variant, max_shard_size=size)
    hptio.pack("plain", "packed")
    for options in [{}, {"subfolder": "a/b"}, {"subfolder": "a/b/", "variant": "fp16"}]:
        assert_as_stock("plain", "packed", **options, **route)
    with pytest.raises(OSError, match=r"no file named \S*model.bf16\S*.* packed"):
        hptio.from_pretrained(Auto, "packed", variant="bf16", **route)
    monkeypatch.chdir("packed")
    assert_as_stock("../plain", ".", **route)


@ROUTES
def test_a_packed_bin_file(llama, tmp_path, route):
    torch.save(models.llama(1).state_dict(), copied(llama, tmp_path / "both") / "pytorch_model.bin")
    both = packed(tmp_path / "both", tmp_path / "packed")
    assert_as_stock(llama, both, **route)
    assert_as_stock(tmp_path / "both", both, use_safetensors=False, **route)


@ROUTES
def test_without_a_dtype_or_a_generation_config_in_the_folder(tmp_path, route):
    models.llama().half().save_pretrained(plain := tmp_path / "plain", max_shard_size="20KB")
    edit_json(plain / "config.json", dtype=None, repetition_penalty=1.5)
    (plain / "generation_config.json").unlink()
    model = assert_as_stock(plain, packed(plain, tmp_path / "packed"), dtype="auto", **route)
    assert model.dtype == torch.float16 and model.generation_config.repetition_penalty == 1.5


@needs_5
@ROUTES
def test_a_model_that_was_quantised_to_float8(tmp_path, route):
    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("proj.weight")]:
            rows, columns = tensors[name].shape
            tensors[name] = (tensors[name] * 100).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.rand(rows // 16, columns // 16) / 50

    models.llama().save_pretrained(plain := tmp_path / "plain")
    edit_weights(plain, quantise)
    scheme = {"quant_method": "fp8", "weight_block_size": [16, 16], "dequantize": True}
    edit_json(plain / "config.json", quantization_config=scheme)
    assert_as_stock(plain, packed(plain, tmp_path / "packed"), **route)


@ROUTES
def test_missing_unexpected_and_mismatched_tensors_are_the_librarys_to_report(
    llama, tmp_path, route
):
    def spoil(tensors):
        tensors["stray"] = tensors.pop("model.norm.weight")
        tensors["model.layers.0.input_layernorm.weight"] = torch.ones(3)

    edit_weights(plain := copied(llama, tmp_path / "plain"), spoil)
    folder = packed(plain, tmp_path / "packed")
    with pytest.raises(RuntimeError) as stock:
        Auto.from_pretrained(plain, **route)
    with pytest.raises(RuntimeError) as ours:
        hptio.from_pretrained(Auto, folder, **route)
    assert str(ours.value) == str(stock.value)
    options = {"ignore_mismatched_sizes": True, "output_loading_info": True, **route}
    model, info = hptio.from_pretrained(Auto, folder, **options)
    assert info == Auto.from_pretrained(plain, **options)[1]
    assert list(info["missing_keys"]) == ["model.norm.weight"] and info["mismatched_keys"]
    assert model.name_or_path == str(folder)


@ROUTES
def test_damage_raises(shards, tmp_path, route):
    shard = next(packed(shards, folder := tmp_path / "packed").glob("*00002-of*"))
    for harm in (damage, lambda path: os.truncate(path, 1000), os.unlink):
        harm(shard)
        with pytest.raises(hptio.CorruptError, match="00002-of"):
            hptio.from_pretrained(Auto, folder, **route)
    (folder / "model.safetensors.index.json").write_text("{")
    with pytest.raises(ValueError):
        hptio.from_pretrained(Auto, folder, **route)


ON_DISK = {"model.layers.1": "disk"} | dict.fromkeys(
    ["lm_head", *(f"model.{n}" for n in ("embed_tokens", "layers.0", "norm", "rotary_emb"))], "cpu"
)


@needs_5
def test_disk_offload_goes_to_the_offload_folder(llama, tmp_path):
    folder = packed(llama, tmp_path / "packed")
    with pytest.raises(ValueError, match="offload_folder"):
        hptio.from_pretrained(Auto, folder, device_map=ON_DISK)
    model = hptio.from_pretrained(Auto, folder, device_map=ON_DISK, offload_folder=tmp_path / "o")
    assert model.model.layers[1].mlp.up_proj.weight.is_meta
    assert_bit_equal(logits(model), logits(Auto.from_pretrained(llama)))


def test_disk_offload_that_would_read_the_files_later_is_refused(llama, tmp_path):
    with pytest.raises(hptio.FormatError, match="disk offload"):
        hptio.from_pretrained(
            Auto, packed(llama, tmp_path / "packed"), device_map=ON_DISK, use_cache=False
        )


def test_a_models_own_code_runs_only_when_it_is_trusted(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    (copied(llama, plain := tmp_path / "plain") / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Own(transformers.LlamaForCausalLM): pass\n"
    )
    edit_json(plain / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})
    folder = packed(plain, tmp_path / "packed")
    assert_as_stock(plain, folder)
    assert not (tmp_path / "ran").exists()
    # Trusted code registers itself with the Auto class.
    monkeypatch.setattr(Auto, "register", lambda *args, **options: None)
    model = hptio.from_pretrained(Auto, folder, trust_remote_code=True)
    assert type(model).__name__ == "Own" and (tmp_path / "ran").exists()
    assert_bit_equal(logits(model), logits(Auto.from_pretrained(llama)))


@pytest.mark.parametrize("packs_all", [True, False])
def test_a_models_own_code_finds_its_other_weights(llama, tmp_path, packs_all):
    class Own(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, path, **options):
            model = super().from_pretrained(path, **options)
            model.saw = models.files_in(Path(path))
            return model

    (copied(llama, folder := tmp_path / "model") / "codec").mkdir()
    (folder / "codec/config.json").write_text("{}")
    safetensors.torch.save_file({"gain": torch.ones(3)}, folder / "codec/model.safetensors")
    for name in "extra.pt", "optimizer.pt":
        torch.save({"gain": torch.ones(2)}, folder / name)
    plain = models.files_in(folder)
    hptio.pack(folder if packs_all else folder / "extra.pt")
    before = models.files_in(folder)
    model = hptio.from_pretrained(Own, folder)
    for name in "extra.pt", "codec/model.safetensors", "codec/config.json":
        assert model.saw[name] == plain[name]
    assert ("optimizer.pt" in model.saw) != packs_all and models.files_in(folder) == before
    assert_bit_equal(logits(model), logits(Auto.from_pretrained(llama)))


def test_a_class_with_a_from_pretrained_of_its_own_gets_a_folder(llama, tmp_path):
    class Own(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, path, **options):
            model = super().from_pretrained(path, **options)
            model.saw = os.listdir(path)
            return model

    assert "config.json" in assert_as_stock(llama, packed(llama, tmp_path / "packed"), Own).saw


@ROUTES
def test_many_batches_and_a_model_that_uses_few_of_them(shards, tmp_path, monkeypatch, route):
    monkeypatch.setattr(reader, "BATCH_BYTES", 4096)
    monkeypatch.setattr(reader, "AHEAD_BYTES", 20_000)
    assert_as_stock(shards, packed(shards, folder := tmp_path / "packed"), **route)
    for each in (copied(shards, tmp_path / "short"), folder):
        edit_json(each / "config.json", num_hidden_layers=1)
    assert_as_stock(tmp_path / "short", folder, **route)


def test_the_model_outlives_its_files_and_can_be_trained(llama, tmp_path):
    model = hptio.from_pretrained(Auto, folder := packed(llama, tmp_path / "packed"))
    shutil.rmtree(folder)
    stock, ids = Auto.from_pretrained(llama), torch.tensor(models.IDS)
    for each in (model, stock):
        each(ids, labels=ids).loss.backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    assert_bit_equal(logits(model), logits(stock))


def test_plain_folders_and_mistakes(llama, tmp_path):
    assert_as_stock(llama, llama)
    folder = packed(llama, tmp_path / "packed")
    with pytest.raises(hptio.FormatError, match="name the folder"):
        hptio.from_pretrained(Auto, folder / "model.safetensors.hpt")
    with pytest.raises(TypeError, match="expected a class"):
        hptio.from_pretrained(folder, Auto)
    with pytest.raises((OSError, ValueError), match="absent"):
        hptio.from_pretrained(Auto, tmp_path / "absent")
    (folder / "model.gguf.hpt").touch()
    with pytest.raises(hptio.FormatError, match="hptio mount"):
        hptio.from_pretrained(Auto, folder, gguf_file="model.gguf")
