"""`hf://` sources, through the Hub's real client and a Hub on loopback."""

import json
import os
from pathlib import Path

import pytest
from huggingface_hub import HfFileSystem, constants, errors, hf_hub_download, scan_cache_dir
from safetensors import safe_open

import hptio
from hptio.storage.hub import snapshot
from hptio.storage.locating import locate
from tests.support import assert_same, run_python, saved, weights
from tests.support.hub import Hub
from tests.support.servers import HOST

URL, INDEX = "hf://org/name", "model.safetensors.index.json"
OLD, NEW = ({name: weights((9,), seed=seed) for name in "ab"} for seed in (0, 1))


def single(model, name="model.safetensors", format="safetensors"):
    return {name: saved(model, format=format)}


def sharded(model):
    names = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    files = {names[n]: saved({n: model[n]}, format="safetensors") for n in model}
    return {**files, INDEX: json.dumps({"weight_map": names}).encode()}


def assert_loads(url, model, **options):
    assert_same(dict(hptio.load(url, framework="numpy", **options)), model)


@pytest.fixture
def hub(monkeypatch, tmp_path, pauses):
    with Hub() as server:
        monkeypatch.setenv("no_proxy", HOST)
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client has pauses too.
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
            # Before version 1, this module has copies of some.
            monkeypatch.setattr(f"huggingface_hub.file_download.{name}", value, raising=False)
        yield server


@pytest.fixture(params=["HF_HUB_OFFLINE", "drop", (503, {})], ids=str)
def go_offline(request, hub, monkeypatch):
    if request.param == "HF_HUB_OFFLINE":
        return lambda: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return lambda: setattr(hub, "trouble", lambda _: request.param)


def api_answers(status):
    return lambda request: (status, {}) if request.path.startswith("/api/") else None


@pytest.mark.parametrize("api", [None, 404, 429])
def test_a_push_in_mid_read_is_not_seen(hub, api):
    hub.push({**sharded(OLD), "config.json": b"old"})

    def push_after_the_first_download(request):
        if hub.downloads() and len(hub.commits) == 1:
            hub.push({**sharded(NEW), "config.json": b"new"})
        return api and api_answers(api)(request)

    hub.trouble = push_after_the_first_download
    with hptio.open(URL, framework="numpy") as checkpoint:
        assert_same({name: checkpoint[name].read() for name in checkpoint}, OLD)
        assert checkpoint.folder.open("config.json").read(0, 9) == b"old"
    assert_loads(URL, NEW)


def test_a_conversion_takes_its_companions_from_the_same_commit(hub, tmp_path):
    hub.push({**single(OLD), "config.json": b"{}"})
    hub.trouble = lambda _: hub.downloads() and hub.push({**single(NEW), "config.json": b"[]"})
    hptio.convert(URL, f"{tmp_path}/out/")
    assert_loads(tmp_path / "out", OLD)
    assert (tmp_path / "out/config.json").read_bytes() == b"{}"


@pytest.mark.parametrize(
    "form",
    [
        *("org/name/w", "models/org/name/w", "datasets/org/name/w", "spaces/org/name@v1.0/w"),
        *("org/name@refs/pr/3/w", "org/name@refs%2Fpr%2F3/w", "org/name@a%2Fb/sub.v1/w"),
        *("datasets/org/name@refs/convert/parquet/w", "org/name/a b@1%20.bin"),
    ],
)
def test_a_url_means_what_it_means_to_hffilesystem(hub, form):
    for repo in ("org/name", "datasets/org/name", "spaces/org/name"):
        for ref in ("main", "v1.0", "refs/pr/3", "a/b", "refs/convert/parquet"):
            names = ("w", "sub.v1/w", "a b@1%20.bin")
            hub.push({name: f"{repo} {ref} {name}".encode() for name in names}, repo, ref)
    meant = HfFileSystem(endpoint=hub.url, skip_instance_cache=True).resolve_path(form)
    prefix = "" if meant.repo_type == "model" else f"{meant.repo_type}s/"
    expected = f"{prefix}{meant.repo_id} {meant.revision} {meant.path_in_repo}"
    assert locate(f"hf://{form}").source.read(0, 99).decode() == expected


def test_folders_commits_and_repositories_without_an_owner(hub):
    files = {**single(OLD), **single(NEW, "v1.5/model.safetensors")}
    commit = hub.push(files)
    hub.push({})
    hub.push(files, "gpt2")
    for root in (f"{URL}@{commit}", "hf://gpt2", "hf://gpt2@main"):
        for path, model in [("", OLD), ("/", OLD), ("/model.safetensors", OLD), ("/v1.5", NEW)]:
            assert_loads(root + path, model)


@pytest.mark.parametrize(
    ("url", "kind"),
    [
        (f"{URL}/absent.bin", FileNotFoundError),
        (f"{URL}/absent", FileNotFoundError),
        (f"{URL}@absent", errors.RevisionNotFoundError),
        ("hf://org/absent", errors.RepositoryNotFoundError),
        *((bad, ValueError) for bad in ("hf://", f"{URL}/../x", f"{URL}@..%2Fx", f"{URL}@")),
    ],
)
def test_what_is_not_there(hub, pauses, url, kind):
    hub.push(single(OLD))
    with pytest.raises(kind):
        hptio.load(url)
    assert not pauses and not hub.downloads()


@pytest.mark.parametrize("api", [None, 404])
@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("model.safetensors", "safetensors"),
        ("model.safetensors.hpt", "hpt"),
        ("pytorch_model.bin", "torch"),
        ("pytorch_model.bin.hpt", "hpt"),
    ],
)
def test_only_the_weights_are_downloaded_and_then_found_offline(
    hub, monkeypatch, api, name, format
):
    rival = {"pytorch_model.bin": b"?", "consolidated.safetensors": b"?"} if name[0] == "m" else {}
    hub.push({**rival, **single(OLD, name, format), "onnx/model.bin": b"?"})
    hub.trouble = api_answers(api) if api else hub.trouble
    assert_loads(URL, OLD)
    assert hub.downloads() == [name]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads(URL, OLD)


def test_a_cached_bin_is_found_offline(hub, go_offline):
    hub.push({**single(OLD, "pytorch_model.bin", "torch"), **single(NEW, "other/model.bin")})
    hf_hub_download("org/name", "pytorch_model.bin")
    go_offline()
    assert_loads(URL, OLD)
    with pytest.raises(ConnectionError, match="cannot be listed"):
        hptio.load(f"{URL}/other")
    with pytest.raises(FileNotFoundError, match="not in the cache"):
        hptio.load(f"{URL}/other/model.bin")
    with pytest.raises(OSError):
        hptio.load("hf://org/other")


def test_offline_the_cache_stands_in_for_the_listing(hub, go_offline):
    hub.push({**single(OLD, "net.safetensors"), "README.md": b""}, ref="refs/pr/1")
    assert_loads(url := f"{URL}@refs/pr/1", OLD)
    go_offline()
    with pytest.warns(hptio.HptioWarning, match="only its files in the cache"):
        assert_loads(url, OLD)


def test_asking_for_a_shard_that_is_packed_costs_no_request(hub, go_offline):
    hub.push({"shard.safetensors.hpt": saved(OLD)})
    for _ in range(2):
        folder = locate(URL).folder
        folder.open("shard.safetensors.hpt").close()
        hub.requests.clear()
        assert not folder.has("shard.safetensors") and folder.has("shard.safetensors.hpt")
        with pytest.raises(FileNotFoundError):
            folder.open("shard.safetensors")
        assert not hub.requests
        go_offline()


@pytest.mark.parametrize("trouble", ["drop", "cut", (429, {}), (503, {})], ids=str)
def test_every_request_is_made_again(hub, trouble):
    hub.push(sharded(OLD))
    hub.trouble = lambda request: (
        trouble
        if sum(each[:2] == hub.requests[-1][:2] for each in hub.requests) == 1
        and "org/name" in request.path
        else None
    )
    assert_loads(URL, OLD)


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_model_is_read_from_the_cache_after_a_new_commit(hub, status):
    hub.push({**sharded(OLD), "README.md": b"old"})
    snapshot(URL)
    hub.push({**sharded(NEW), "README.md": b"new"})
    refusal = status, {"X-Error-Code": "GatedRepo"}
    hub.trouble = lambda r: refusal if "/resolve/" in r.path and "README" not in r.path else None
    with pytest.warns(hptio.HptioWarning, match="newer commit"):
        assert locate(f"{URL}/README.md").source.read(0, 9) == b"old"
        assert_loads(URL, OLD)
    hub.trouble = lambda _: None
    assert_loads(URL, NEW)


@pytest.mark.parametrize("headers", [{"Retry-After": "40"}, {"RateLimit": '"api";r=0;t=40'}])
def test_the_hub_is_waited_for_as_it_asks(hub, pauses, headers):
    hub.push(single(OLD))
    hub.trouble = lambda _: None if pauses else (429, headers)
    assert_loads(URL, OLD)
    assert len(pauses) == 1 and pauses[0] > 40


def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(hub):
    hub.push({**single(OLD), "config.json": b"{}"})
    folder = locate(URL).folder
    hub.trouble = lambda _: "drop"
    with pytest.raises(ConnectionError, match=r"config\.json"):
        folder.open("config.json")


def test_a_snapshot_has_every_file_and_suits_the_client(hub, monkeypatch):
    files = {**single(OLD), ".gitattributes": b"*", "sub/deep/empty": b""}
    commit = hub.push(files)
    assert locate(URL).folder.walk() == sorted(files)
    assert os.listdir(snapshot(f"{URL}/sub")) == ["deep"] and len(hub.downloads()) <= 1
    local = Path(snapshot(URL))
    assert local.name == commit
    assert {name: (local / name).read_bytes() for name in files} == files
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert hf_hub_download("org/name", "model.safetensors") == snapshot(f"{URL}/model.safetensors")


def test_a_large_repository_is_listed_whole(hub):
    hub.push({**{f"logs/{number}": b"" for number in range(1100)}, **single(OLD, "net.st")})
    assert len(locate(URL).folder.walk()) == 1101
    assert_loads(f"{URL}/net.st", OLD)


def test_options_of_another_store_do_not_reach_the_hub(hub):
    hub.push(single(OLD))
    with Hub() as other:
        other.push(single(NEW))
        assert_loads(URL, OLD, storage_options={"endpoint": other.url, "token": "session"})
        assert not other.requests
        assert not any(headers["Authorization"] for *_, headers in hub.requests)
        other.push(single(NEW))
        ours = {"endpoint": other.url, "token": "hf_x"}
        for options in (ours, {"hf": ours, "token": "session"}):
            assert_loads(URL, NEW, storage_options=options)
        assert {headers["Authorization"] for *_, headers in other.requests} == {"Bearer hf_x"}


def test_the_environment_names_the_hub(hub, tmp_path):
    hub.push(sharded(OLD))
    others = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    env = {**others, "HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home")}
    env["HF_HUB_DISABLE_SYMLINKS"] = str(int(os.name == "nt"))  # Wine only pretends to make them.
    code = "import sys, hptio; hptio.convert(*sys.argv[1:])"
    assert run_python(code, URL, tmp_path / "out.hpt", env=env).returncode == 0
    assert_loads(tmp_path / "out.hpt", OLD)


@pytest.mark.network
def test_the_real_hub(monkeypatch):
    url = "hf://HuggingFaceTB/SmolLM2-135M"
    local = Path(snapshot(url))
    assert {"config.json", "model.safetensors"} <= set(locate(url).folder.walk())
    assert snapshot(f"{url}@{local.name}/config.json") == str(local / "config.json")
    with pytest.raises(FileNotFoundError):
        hptio.load(f"{url}/absent.safetensors")
    with safe_open(local / "model.safetensors", "torch") as file:
        norm = file.get_tensor("model.norm.weight").float().numpy()
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        for form in (url, url.replace("//", "//models/") + "@main/model.safetensors"):
            with hptio.open(form, framework="numpy") as checkpoint:
                assert_same(checkpoint["model.norm.weight"].read().astype("float32"), norm)


def test_packed_shards_are_found_through_an_index_that_names_the_originals(hub, web, monkeypatch):
    shards = zip(sharded(OLD), OLD, strict=False)
    files = {f"{shard}.hpt": saved({name: OLD[name]}) for shard, name in shards}
    web.files = files = {**files, INDEX: sharded(OLD)[INDEX]}
    assert_loads(f"{web.url}/", OLD)
    hub.push({**files, "consolidated.safetensors.hpt": b"?"})
    assert_loads(URL, OLD)
    assert hub.downloads() == sorted(files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_loads(URL, OLD)
