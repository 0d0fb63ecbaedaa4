"""Folders that real libraries wrote, and real models: packed, mounted and given back."""

import filecmp
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch

import hptio
from benchmarks.ggufs import write_f16
from tests.commands.test_libraries import TOKENS, gpt2
from tests.packing.test_mount import mounted
from tests.packing.test_round_trip import round_trip
from tests.support import index_of, peak_mebibytes
from tests.support.folders import snapshot

SMOLLM = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def smollm():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(SMOLLM))


def test_a_diffusers_pipeline(tmp_path):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(4, block_out_channels=[16], norm_num_groups=4, **blocks)
    pipeline, source = diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler(10)), tmp_path / "in"
    pipeline.save_pretrained(source)
    pipeline.save_pretrained(source, safe_serialization=False)
    pipeline.to(torch.float16).save_pretrained(source, variant="fp16", max_shard_size="30KB")
    packed = round_trip(source, tmp_path)
    assert hptio.diff(source, packed).same and hptio.verify(packed).checksums
    assert not [each for each in packed.rglob("*") if each.suffix in (".bin", ".safetensors")]


@pytest.mark.filterwarnings("ignore::hptio.HptioWarning")
def test_a_trainers_output(tmp_path):
    import transformers

    arguments = transformers.TrainingArguments(
        tmp_path / "in", max_steps=2, save_steps=1, report_to=[], use_cpu=True, disable_tqdm=True
    )
    data = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 2
    (trainer := transformers.Trainer(gpt2(), arguments, train_dataset=data)).train()
    trainer.save_model()
    packed = round_trip(tmp_path / "in", tmp_path)
    assert (packed / "checkpoint-2/optimizer.pt.hpt").exists()
    assert hptio.diff(tmp_path / "in", packed).same


@pytest.mark.network
def test_a_snapshot_of_the_hub(tmp_path, smollm):
    hptio.pack(f"hf://{SMOLLM}", packed := tmp_path / "packed")
    hptio.unpack(packed, tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(shutil.copytree(smollm, tmp_path / "copy"))
    data = (packed / "model.safetensors.hpt").read_bytes()
    end, index = index_of(data)
    between = end - sum(memoryview(index["chunks"]["size"]).cast("I"))
    assert between < 0.0005 * len(data)


@pytest.mark.network
def test_both_formats_shrink_by_a_third(tmp_path, smollm):
    source = shutil.copytree(smollm, tmp_path / "in")
    torch.save(
        safetensors.torch.load_file(smollm / "model.safetensors"), source / "pytorch_model.bin"
    )
    files = hptio.pack(source, dry_run=True).files
    before, after = (
        sum(getattr(each, size) for each in files if each.action == "packed")
        for size in ("source_bytes", "stored_bytes")
    )
    assert after <= 0.67 * before
    round_trip(source, tmp_path)


@pytest.mark.network
def test_sentence_transformers_with_a_dense_module(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.append(modules.Dense(384, 32))
    model.save(str(tmp_path / "in"), create_model_card=False)
    round_trip(tmp_path / "in", tmp_path)
    back = SentenceTransformer(str(tmp_path / "back"), device="cpu")
    assert (back.encode(["a fox"]) == model.encode(["a fox"])).all()


@pytest.mark.network
@pytest.mark.parametrize("command", [hptio.pack, hptio.convert])
def test_transformers_through_the_mount(tmp_path, smollm, command):
    from transformers import AutoModelForCausalLM

    command(smollm, tmp_path / "small")
    with mounted(tmp_path / "small", tmp_path / "view"):
        found, expected = (
            AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits.detach()
            for folder in (tmp_path / "view", smollm)
        )
    assert torch.equal(found, expected)


@pytest.mark.network
@pytest.mark.skipif(not shutil.which("llama-simple"), reason="needs llama.cpp on the path")
@pytest.mark.parametrize("kind", ["F16", "Q4_K_M"])
def test_llama_cpp_through_the_mount(tmp_path, smollm, kind):
    def output(*command):
        return subprocess.run(command, capture_output=True, check=True).stdout

    write_f16(smollm, tmp_path / "whole.gguf")
    (source := tmp_path / "in").mkdir()
    output("llama-quantize", tmp_path / "whole.gguf", source / "model.gguf", kind)
    with mounted(round_trip(source, tmp_path), tmp_path / "view"):
        found, expected = (
            output(
                "llama-simple", "-m", folder / "model.gguf", "-n", "16", "The capital of France is"
            )
            for folder in (tmp_path / "view", source)
        )
    assert found == expected and len(found.split()) > 10


@pytest.mark.large
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_memory_does_not_grow_with_the_file(tmp_path, name):
    block = (torch.randn(2**24) * 0.02).bfloat16()
    long = torch.cat([block.roll(shift) for shift in range(36)])
    (source := tmp_path / "in").mkdir()
    hptio.save({"long": long, "again": long.clone()}, source / name, durable=False)
    assert os.path.getsize(source / name) > 2**31
    assert peak_mebibytes("pack", source, tmp_path / "out") < 256
    assert peak_mebibytes("unpack", tmp_path / "out") < 256
    assert filecmp.cmp(source / name, tmp_path / "out" / name, shallow=False)
    assert peak_mebibytes("pack", tmp_path / "out") < 256
