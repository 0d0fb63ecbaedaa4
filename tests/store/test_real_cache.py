"""Unchanged programs on a real Hub cache, before it is stored and then through the mount."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
from huggingface_hub import hf_hub_download, snapshot_download

import hptio
from benchmarks.ggufs import write_f16
from tests.integrations import models
from tests.store.test_mount import fuse  # noqa: F401
from tests.support import mounting, programs

pytestmark = pytest.mark.network
NEW = "timm/resnet18.a1_in1k"


def output(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def make_local_models(folder, scratch, chat):
    import peft

    (pipe := models.pipeline(scratch)).save_pretrained(folder / "pipeline")
    vae = {name: each * 1.1 for name, each in pipe.vae.state_dict().items()}
    safetensors.torch.save_file(vae, folder / "vae.safetensors")
    pipe.unet.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
    layers = peft.get_peft_model_state_dict(pipe.unet)
    pipe.save_lora_weights(folder, unet_lora_layers=layers, weight_name="lora.safetensors")
    if shutil.which("llama-simple"):
        write_f16(chat, whole := scratch / "whole.gguf")
        output("llama-quantize", whole, folder / "Q8_0.gguf", "Q8_0")
        output(
            "llama-gguf-split", "--split-max-tensors", 150, folder / "Q8_0.gguf", folder / "part"
        )


def blobs_in(cache):
    """Each changes if it is downloaded again."""
    return {path: path.lstat().st_ino for path in cache.glob("*/blobs/*")}


def test_unchanged_programs_give_equal_results(tmp_path, monkeypatch, fuse):  # noqa: F811
    cache, local, root = (tmp_path / name for name in ("hub", "local", "store"))
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HPTIO_STORE", str(root))
    patterns = ["*.json", "*.txt", "model.safetensors"]
    chat = snapshot_download(programs.CHAT, cache_dir=cache, allow_patterns=patterns)
    make_local_models(local, tmp_path, Path(chat))
    expected = json.loads(output(sys.executable, programs.__file__, local).splitlines()[-1])
    assert len(set(expected.values())) >= 6 and "Paris" in expected["pipeline"]

    print(output(sys.executable, "-m", "hptio", "store", "add", cache, local))
    suffixes = ".safetensors", ".onnx", ".gguf"
    entries = [*cache.glob("*/snapshots/**/*"), *local.rglob("*")]
    links = [path for path in entries if path.suffix in suffixes]
    assert len(links) >= 8 and not any(path.exists() for path in links)
    blobs = blobs_in(cache)
    assert hptio.load(f"hf://{programs.EMBEDDER}", storage_options={"hf": {"cache_dir": cache}})

    with mounting.mounted_store(root):
        found = json.loads(output(sys.executable, programs.__file__, local).splitlines()[-1])
        print(json.dumps(found, indent=1))
        assert found == expected and blobs_in(cache) == blobs

        new = Path(hf_hub_download(NEW, "model.safetensors", cache_dir=cache))
        data = new.read_bytes()
        output(sys.executable, "-m", "hptio", "store", "add", cache)
        assert new.resolve().is_relative_to(root / "view") and new.read_bytes() == data

        hf = sys.executable, "-m", "huggingface_hub.cli.hf"
        output(*hf, "cache", "rm", f"model/{programs.EMBEDDER}", "--yes")
        assert not list(cache.glob("models--sentence-transformers--*"))
    members = hptio.Store(root).list()
    assert [link.state for each in members for link in each.links].count("gone") == 1
    assert hptio.Store(root).verify().objects == len(members)
