"""Models on a Hub, a web server and an object store, all on loopback."""

import diffusers
import huggingface_hub
import pytest
import sentence_transformers
from transformers import AutoModelForCausalLM as Auto

import hptio
from tests.integrations import models
from tests.integrations.models import assert_bit_equal, embeddings, files_in, image, logits, packed
from tests.support.hub import Hub
from tests.support.servers import WebServer

needs_hub_1 = pytest.mark.skipif(
    "huggingface_hub.__version__.startswith('0.')", reason="hptio needs huggingface_hub 1"
)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
            # Before version 1, this module has copies of some.
            monkeypatch.setattr(f"huggingface_hub.file_download.{name}", value, raising=False)
        yield server


@pytest.fixture
def web():
    with WebServer() as server:
        yield server


def packed_llama(folder, seed, **options):
    hptio.save_pretrained(models.llama(seed), folder, **options)
    return files_in(folder)


def assert_is_llama(model, seed):
    assert_bit_equal(logits(model), logits(models.llama(seed)))
    assert model.generation_config.repetition_penalty == 1.25


@pytest.mark.parametrize("name", ["org/name", "hf://org/name"])
def test_the_hub_gives_only_what_the_model_needs(hub, tmp_path, name):
    files = packed_llama(tmp_path / "a", 0, max_shard_size="40KB")
    unused = ("pytorch_model.bin", "model.fp16.safetensors.hpt", "model.onnx", "sub/config.json")
    hub.push({**files, **dict.fromkeys(unused, b"?")})
    model = hptio.from_pretrained(Auto, name)
    assert_is_llama(model, 0)
    assert model.name_or_path == name and hub.downloads() == sorted(files)


def test_revisions_subfolders_and_the_librarys_keywords_for_the_hub(hub, tmp_path):
    hub.push(packed_llama(tmp_path / "a", 0))
    files = packed_llama(tmp_path / "b", 1)
    hub.push({f"sub/{name}": data for name, data in files.items()}, ref="v2")
    options = {"revision": "v2", "subfolder": "sub", "cache_dir": tmp_path / "own"}
    assert_is_llama(hptio.from_pretrained(Auto, "org/name", token="hf_dummy", **options), 1)
    assert all(each[2]["Authorization"] == "Bearer hf_dummy" for each in hub.requests)
    assert not (tmp_path / "cache").exists()
    hub.requests.clear()
    assert_is_llama(hptio.from_pretrained(Auto, "org/name", local_files_only=True, **options), 1)
    assert not hub.requests
    hptio.from_pretrained(Auto, "org/name", force_download=True, **options)
    assert hub.downloads() == [f"sub/{name}" for name in sorted(files)]
    assert_is_llama(hptio.from_pretrained(Auto, "hf://org/name@v2/sub"), 1)
    assert_is_llama(hptio.from_pretrained(Auto, "org/name"), 0)


def test_a_plain_repository_a_delta_over_it_and_an_adapter_for_that(hub, llama, tmp_path):
    hub.push(files_in(llama), "org/base")
    for name in ("org/base", "hf://org/base"):
        assert_is_llama(hptio.from_pretrained(Auto, name), 0)
    (tuned := models.llama(0)).model.norm.weight.data += 1
    hptio.save_pretrained(tuned, tmp_path / "delta", base="org/base")
    hub.push(files_in(tmp_path / "delta"), ref="v2")
    hub.push(files_in(tmp_path / "delta"))
    # Its base is in the cache, at the commit that it records.
    assert_bit_equal(logits(hptio.from_pretrained(Auto, "org/name")), logits(tuned))
    found = hptio.from_pretrained(Auto, "org/name", revision="v2", base="org/base")
    assert_bit_equal(logits(found), logits(tuned))
    adapted = models.lora(hptio.from_pretrained(Auto, "org/name", base="org/base"))
    hptio.save_pretrained(adapted, tmp_path / "adapter", save_embedding_layers=False)
    hub.push(files_in(tmp_path / "adapter"), "org/adapter")
    model = hptio.from_pretrained(Auto, "org/adapter", base="org/base")
    assert_bit_equal(logits(model), logits(adapted))


def test_a_repository_that_is_not_there_is_the_librarys_to_report(hub):
    with pytest.raises(OSError, match="not a valid model identifier"):
        hptio.from_pretrained(Auto, "org/absent")


@needs_hub_1
def test_a_hub_that_serves_files_but_no_listing(hub, tmp_path):
    hub.push(packed_llama(tmp_path / "a", 0, max_shard_size="40KB"))
    hub.trouble = lambda request: (403, {}) if "/api/" in request.path else None
    assert_is_llama(hptio.from_pretrained(Auto, "org/name"), 0)


def test_a_pipeline_on_the_hub(hub, pipeline, tmp_path):
    hptio.pack(models.copied(pipeline, tmp_path / "mixed") / "unet")
    hub.push(files_in(tmp_path / "mixed"))
    cls = diffusers.DiffusionPipeline
    pipe = hptio.from_pretrained(cls, "org/name")
    assert_bit_equal(image(pipe), image(cls.from_pretrained(pipeline)))


def serve(web, folder):
    web.files.update({f"model/{name}": data for name, data in files_in(folder).items()})
    return f"{web.url}/model"


def test_a_web_server(web, shards, tmp_path):
    url = serve(web, packed(shards, tmp_path / "packed"))
    model = hptio.from_pretrained(Auto, url)
    assert_is_llama(model, 0)
    assert model.name_or_path == url
    with pytest.raises(hptio.FormatError, match="holds no model"):
        hptio.from_pretrained(Auto, f"{web.url}/absent")


def test_parts_are_found_on_a_web_server_by_the_files_that_name_them(
    web, pipeline, embedder, tmp_path
):
    cls = diffusers.DiffusionPipeline
    pipe = hptio.from_pretrained(cls, serve(web, packed(pipeline, tmp_path / "a")))
    assert_bit_equal(image(pipe), image(cls.from_pretrained(pipeline)))
    web.files.clear()
    cls = sentence_transformers.SentenceTransformer
    model = hptio.from_pretrained(cls, serve(web, packed(embedder, tmp_path / "b")), device="cpu")
    assert_bit_equal(embeddings(model), embeddings(cls(str(embedder), device="cpu")))


def test_saving_to_a_store_again_and_again(tmp_path):
    import fsspec

    url = f"memory://{tmp_path.name}/model"
    for seed, size in enumerate(["40KB", "40KB", "1GB", "60KB"]):
        hptio.save_pretrained(models.llama(seed), url, max_shard_size=size)
        assert_is_llama(hptio.from_pretrained(Auto, url), seed)
        local = packed_llama(tmp_path / str(seed), seed, max_shard_size=size)
        assert len(fsspec.filesystem("memory").find(url)) == len(local)
    fsspec.filesystem("memory").rm(url, recursive=True)
